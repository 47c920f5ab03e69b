"""How the ranks of one worker exchange activations. They only ever gather, so no sum depends on their number."""

import ctypes
import mmap
import os
import time
from typing import Protocol

import numpy as np

COUNTER_STRIDE = 16
"""The ranks' counters are this many int64 apart, so that no two share a pair of cache lines."""


class Exchange(Protocol):
    def gather(self, source: int, target: int, size: int) -> None:
        """Put the `size` bytes that each rank has at `source` end to end at `target`, in the order of the ranks."""


def new_memory() -> int:
    """Open a file for `SharedMemory`. It has no name that others could open, and goes with its last process."""
    descriptor = os.memfd_create("regatta-ranks")
    os.fchmod(descriptor, 0o600)
    return descriptor


class SharedMemory:
    """Each rank has a counter of its gathers, and two slots, which it uses in turn.

    It fills a slot, raises its counter, waits for the others' counters, and reads their slots. No rank can come back to
    a slot before all have read it, since the gather in between waits for them.
    """

    def __init__(self, descriptor: int, rank: int, ranks: int) -> None:
        self.rank, self.ranks, self._descriptor = rank, ranks, descriptor
        self._header = _in_pages(8 * COUNTER_STRIDE * ranks)

    def reserve(self, size: int) -> None:
        """Make each slot hold `size` bytes, which all ranks must agree on. A page costs nothing until it is written."""
        self.slot_size = _in_pages(size)
        total = self._header + 2 * self.ranks * self.slot_size
        os.ftruncate(self._descriptor, total)
        self._mapping = mmap.mmap(self._descriptor, total)
        self._counters = np.frombuffer(self._mapping, np.int64, COUNTER_STRIDE * self.ranks)[::COUNTER_STRIDE]
        self.counters = self._counters.ctypes.data
        self.slots = self.counters + self._header
        """The address of the ranks' first slots, which their second ones follow."""

    def release(self) -> None:
        """Give the slots' pages back, while no rank is in a step."""
        self._mapping.madvise(mmap.MADV_REMOVE, self._header)

    def gather(self, source: int, target: int, size: int) -> None:
        """The cpu back end does the same in its kernels, without returning to Python."""
        assert size <= self.slot_size
        count = int(self._counters[self.rank])
        slots = self.slots + count % 2 * self.ranks * self.slot_size
        ctypes.memmove(slots + self.rank * self.slot_size, source, size)
        self._counters[self.rank] = count + 1
        while self._counters.min() <= count:
            time.sleep(5e-4)
        for rank in range(self.ranks):
            ctypes.memmove(target + rank * size, slots + rank * self.slot_size, size)

    def introduce(self, own: bytes) -> list[bytes]:
        """Return a short message of each rank, padded with zeros. It comes in place of `reserve`."""
        self.reserve(size := mmap.PAGESIZE)
        source, target = ctypes.create_string_buffer(own, size), ctypes.create_string_buffer(self.ranks * size)
        self.gather(ctypes.addressof(source), ctypes.addressof(target), size)
        return [target.raw[rank * size :][:size] for rank in range(self.ranks)]


def _in_pages(size: int) -> int:
    return size + -size % mmap.PAGESIZE
