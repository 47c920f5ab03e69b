"""Kernels by which ranks gather rows. They use the counters and slots of `exchange.SharedMemory` in the same way.

A gather is three jobs: `offer`, `meet`, and then `collect` or `add_up`. Their sizes count bytes, since a rank's
columns may end in the middle of a word.
"""

from workers.backends.cpu.simd import copy_bytes, fetch_add, floats, ints, kernel, wait_for
from workers.backends.exchange import COUNTER_STRIDE

_Memory = tuple[int, ...]
"""The rank, the number of ranks, the addresses of the counters and of the slots, and the size of a slot."""


@kernel
def _slot(memory: _Memory, owner: int, has_met: int) -> int:
    """Jobs are recorded and run again, so they find out only now which of the two slots is in use."""
    rank, ranks, counters, slots, size = memory
    return int(slots + ((ints(counters)[rank * COUNTER_STRIDE] - has_met) % 2 * ranks + owner) * size)


@kernel
def offer(task: int, memory: _Memory, rows: int, span: int, source: int, stride: int, size: int) -> None:
    slot = _slot(memory, memory[0], 0)
    for row in range(task * span, min((task + 1) * span, rows)):
        copy_bytes(slot + row * size, source + 4 * row * stride, size)


@kernel
def meet(rank: int, ranks: int, counters: int) -> None:
    count = fetch_add(ints(counters), rank * COUNTER_STRIDE, 1) + 1
    for other in range(ranks):
        wait_for(ints(counters), other * COUNTER_STRIDE, count)


@kernel
def collect(task: int, memory: _Memory, rows: int, span: int, target: int, stride: int, bounds: int) -> None:
    """Put the ranks' columns side by side. `bounds` is the address of where each rank's begin, and the last's end."""
    for owner in range(memory[1]):
        slot, first = _slot(memory, owner, 1), ints(bounds)[owner]
        size = ints(bounds)[owner + 1] - first
        for row in range(task * span, min((task + 1) * span, rows)):
            copy_bytes(target + 4 * row * stride + first, slot + row * size, size)


@kernel
def add_up(
    task: int, memory: _Memory, rows: int, span: int, target: int, stride: int, size: int, first: int, width: int
) -> None:
    """Take `width` floats from byte `first` on, of whole rows that are zero on all ranks but one."""
    for row in range(task * span, min((task + 1) * span, rows)):
        sums = floats(target + 4 * row * stride)
        for owner in range(memory[1]):
            values = floats(_slot(memory, owner, 1) + row * size + first)
            for k in range(width):
                sums[k] = sums[k] + values[k] if owner else values[k]
