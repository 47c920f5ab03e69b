"""Finds machine code that overwrites a register which an asynchronous matrix instruction may still be reading.

Before CUDA 13.3, NVIDIA's assembler could produce such code for Hopper from correct PTX. Its results are then wrong.
"""

import re

_LINE = re.compile(r"^(\.L_\w+):|/\*[0-9a-f]{4,}\*/\s+(@\S+ )?\s*([\w.]+) ?(.*?) ?;", re.MULTILINE)
_OLDEST = 8
"""No wait leaves this many groups running, so older groups need not be told apart."""


def _written(opcode, operands):
    first = re.match(r"(?:U?P\w, )?R(\d+)", operands)
    if not first or opcode.startswith(("BAR", "WARPSYNC", "FCHK")):
        return set()
    if tile := re.match(r"HGMMA\.64x(\d+)", opcode):
        count = int(tile[1]) // 2
    elif re.search(r"\.128|^LDSM.*\.4$", opcode):
        count = 4
    else:
        count = 2 if re.search(r"\.64|\.WIDE|^LDSM.*\.2$|^CS2R$|^D(ADD|MUL|FMA)|^[FI]2[FI]\.[FSU]64", opcode) else 1
    return set(range(int(first[1]), int(first[1]) + count))


def overwritten_inputs(code):
    """Follow every path through the output of `nvdisasm`, and return the instructions at fault."""
    lines = _LINE.findall(code)
    labels = {line[0]: at for at, line in enumerate(lines) if line[0]}
    # A state has a line, the first of four registers that are being read, and how many groups have ended since.
    waiting = [
        (at + 1, int(read[1]), int("gsb0" in operands))
        for at, (_, _, opcode, operands) in enumerate(lines)
        if opcode.startswith("HGMMA") and (read := re.match(r"R\d+, R(\d+)", operands))
    ]
    seen, faults = set(), set()
    while waiting:
        at, first, groups = state = waiting.pop()
        if state in seen or at == len(lines):
            continue
        seen.add(state)
        _, guard, opcode, operands = lines[at]
        if opcode.startswith("WARPGROUP.DEPBAR") and not guard and groups > int(operands.split()[-1], 16):
            continue
        if _written(opcode, operands) & set(range(first, first + 4)):
            faults.add(f"{opcode} {operands}")
        groups = min(groups + (opcode.startswith("HGMMA") and "gsb0" in operands), _OLDEST)
        if opcode.startswith(("BRA", "CALL")):
            waiting += [(labels[label], first, groups) for label in re.findall(r"\.L_\w+", operands)]
        if guard or not (opcode == "EXIT" or (opcode == "BRA" and "," not in operands)):
            waiting.append((at + 1, first, groups))
    return sorted(faults)
