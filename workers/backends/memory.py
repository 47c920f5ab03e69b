"""Host memory for Paddle tensors that costs nothing until it is written, and really goes back when it is dropped.

Paddle's own CPU allocator is `malloc`, which keeps freed memory for the process and does not ask for huge pages.
"""

import math
import mmap
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import ClassVar

import numpy as np
import numpy.typing as npt

from orchestrator.checkpoints.tensors import DTYPES
from orchestrator.errors import UpdateRefused
from workers.backends import host

BFLOAT16 = DTYPES["BF16"]
MIB = 1 << 20
SLACK = 4096
"""Readable bytes after every array, because a vector load may run past the last element."""

_HUGE_PAGE = 2 * MIB
_LARGEST_CHUNK = 64 * MIB
_CACHE_LINE = 64


def reserve(shape: tuple[int, ...]) -> np.ndarray:
    """Return float32 zeros, in a mapping of their own."""
    count = math.prod(shape)
    return np.frombuffer(_new_mapping(_mapped_size(4 * count)), np.float32, count).reshape(shape)


def _mapped_size(size: int) -> int:
    size += SLACK
    # Linux aligns a mapping to huge pages only if its size is a multiple of one.
    return size + -size % _HUGE_PAGE if size >= _HUGE_PAGE else size


def _new_mapping(size: int) -> mmap.mmap:
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


class Arena:
    """Lays out one version's weights end to end, and refuses before the machine runs out of memory.

    Writing to fresh pages is several times slower than to used ones. So the mappings of dropped weights go to the
    newest arena, which keeps up to its own size of them for the next update. They go back to the system when that
    arena is dropped too, as in a sleep.
    """

    _newest: ClassVar[Callable[[], "Arena | None"]] = lambda: None

    def __init__(self) -> None:
        self._rest = np.empty(0, np.uint8)
        self._chunk, self._size = MIB, 0
        self._spare: list[mmap.mmap] = []
        if before := Arena._newest():
            self._spare, before._spare = before._spare, []
        Arena._newest = weakref.ref(self)

    def take(self, shape: tuple[int, ...], dtype: npt.DTypeLike) -> np.ndarray:
        """Return an array with any content."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > len(self._rest):
            self._chunk = min(2 * self._chunk, _LARGEST_CHUNK)
            self._rest = self._next_chunk(max(size, self._chunk - SLACK))
        taken, self._rest = self._rest[:size], self._rest[size + -size % _CACHE_LINE :]
        return taken.view(dtype).reshape(shape)

    def widened(self, values: np.ndarray) -> np.ndarray:
        """Return a float32 copy."""
        copy = self.take(values.shape, np.float32)
        copy[...] = values
        return copy

    def _next_chunk(self, size: int) -> np.ndarray:
        mapped = _mapped_size(size)
        mapping = next((spare for spare in self._spare if len(spare) == mapped), None)
        if mapping is None:
            self._spare.clear()  # These weights have another layout, so the rest would not fit either.
        else:
            self._spare.remove(mapping)
        available = host.available_memory()
        if (size if mapping is None else 0) + _LARGEST_CHUNK > available:
            raise UpdateRefused(f"too little memory to stage the weights: {available // MIB} MiB is left")
        mapping = _new_mapping(mapped) if mapping is None else mapping
        self._size += mapped
        chunk = np.frombuffer(mapping, np.uint8, size)
        weakref.finalize(chunk, _keep_for_reuse, mapping)  # Every view of the chunk keeps it alive.
        return chunk


def _keep_for_reuse(mapping: mmap.mmap) -> None:
    if (newest := Arena._newest()) and len(mapping) + sum(map(len, newest._spare)) <= newest._size:
        newest._spare.append(mapping)
