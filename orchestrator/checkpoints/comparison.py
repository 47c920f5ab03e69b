"""Compares two sets of weights in one pass, which gives a delta and the checksums of both."""

import math
import threading
from collections.abc import Callable, Mapping
from typing import BinaryIO, NamedTuple

import numpy as np

from orchestrator.checkpoints.canonical import Checksum, is_sha256
from orchestrator.checkpoints.delta import BASE_KEY, RESULT_KEY, Record, entry_parts
from orchestrator.checkpoints.derived import BASE_FIELD
from orchestrator.checkpoints.shard import safetensors_header
from orchestrator.checkpoints.tensors import Tensors, all_finite, bits, byte_size, in_parallel
from orchestrator.errors import InvalidCheckpoint

_PROBES = 5


class Compared(NamedTuple):
    checksum: str
    has_changes: bool


def write_delta(
    file: BinaryIO, new: Tensors, base: Tensors, base_checksum: str, count: Callable[[int], None]
) -> Compared | None:
    """Write the delta from `base` to `new`, and tell `count` the size of each piece that has been compared.

    `None` means that the file is useless, and that the weights should go whole: too much has changed, or a value is not
    finite. This raises unless `base` has its checksum. Only a SHA-256 is left for the caller to verify.
    """
    if any(tensor.dtype != base[name].dtype for name, tensor in new.items()) or _looks_dense(new, base):
        return None
    budget = _Budget(sum(math.prod(tensor.shape) for tensor in new.values()))
    new_sum, base_sum = Checksum(new), Checksum(base)

    def compare(name: str) -> list[np.ndarray]:
        records = []
        for after, before in zip(new[name].pieces(), base[name].pieces(), strict=True):
            base_sum.add(name, before)
            positions = _true_positions(bits(after) != bits(before))
            budget.spend(len(after), len(positions))
            values = bits(after).take(positions).view(after.dtype)
            if len(values) and not all_finite(values):
                budget.give_up()
            new_sum.add(name, after)
            records.append(Record.of(positions, values))
            count(after.nbytes)
        return entry_parts(records) if any(len(record.gaps) for record in records) else []

    def header(sizes: Mapping[str, int], length: int = 0) -> bytes:
        entries = {name: ("U8", (size,), size) for name, size in sizes.items()}
        return safetensors_header(entries, {BASE_KEY: base_checksum, RESULT_KEY: new_sum.hexdigest()}, length)

    # The header is written last, in room for the longest that it could be, so the changes need not wait in memory.
    room, sizes = file.seek(len(header({name: 2 * byte_size(tensor) + 16 for name, tensor in new.items()}))), {}
    try:
        with in_parallel(compare, new) as entries:
            for name, parts in zip(new, entries, strict=True):
                if parts:
                    sizes[name] = sum(file.write(part.data) for part in parts)
    except _NoDelta:
        return None
    if not is_sha256(base_checksum) and base_sum.hexdigest() != base_checksum:
        raise InvalidCheckpoint(f"the base is damaged: its checksum is not {base_checksum}", BASE_FIELD)
    file.seek(0)
    file.write(header(sizes, room))
    return Compared(new_sum.hexdigest(), bool(sizes))


def _looks_dense(new: Tensors, base: Tensors) -> bool:
    """Return whether a few matrices from all over the model have each changed in most places, as in float32."""
    matrices = [name for name, tensor in new.items() if len(tensor.shape) > 1]
    for name in matrices[len(matrices) // (2 * _PROBES) :: max(len(matrices) // _PROBES, 1)]:
        after, before = (bits(next(side[name].pieces())) for side in (new, base))
        if 2 * np.count_nonzero(after != before) < len(after):
            return False
    return True


def _true_positions(mask: np.ndarray) -> np.ndarray:
    """Do what `flatnonzero` does, in little over half its time if a few percent are true.

    NumPy scans so sparse a mask with a branch that it keeps mispredicting. The mask of its 64-bit words, and the words
    that have something true, are both dense enough for its loop without branches.
    """
    if len(mask) % 8:
        return np.flatnonzero(mask)
    words = mask.view(np.uint64)
    (chosen,) = (words != 0).nonzero()
    (within,) = words.take(chosen).view(bool).nonzero()
    positions: np.ndarray = chosen.take(within >> 3)
    positions <<= 3
    positions |= within & 7
    return positions


class _NoDelta(Exception):
    """The comparison has been given up."""


class _Budget:
    """Allows a tenth of the values seen so far to differ, so that a dense step is given up early.

    A further 4% of all the values may differ anywhere, since a step may rewrite a few tensors and leave the rest.
    """

    def __init__(self, total: int) -> None:
        self._left = total / 25
        self._lock = threading.Lock()

    def spend(self, seen: int, changed: float) -> None:
        with self._lock:
            self._left += seen / 10 - changed
            if self._left < 0:
                self._left = -math.inf  # The other threads stop too.
                raise _NoDelta

    def give_up(self) -> None:
        self.spend(0, math.inf)
