"""Sampling masks as a packed column: for each token, the ids that could have been drawn."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

_ALWAYS_LISTED = 64
"""A mask of up to this many ids is never a bitmap, so that ordinary masks are packed without a loop in Python."""


def _bounds(sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], sizes.cumsum(dtype=np.int64)])


@dataclass(slots=True)
class PackedMasks:
    """A mask is its ascending ids, one in each word, or a bitmap if that takes fewer words than it has ids."""

    WORD = np.dtype("<u4")

    counts: np.ndarray
    """The number of ids in each mask."""
    bounds: np.ndarray
    """Where each mask starts in `words`, and then where the last one ends."""
    words: np.ndarray

    @classmethod
    def of_sizes(cls, counts: np.ndarray, sizes: np.ndarray, words: np.ndarray) -> "PackedMasks":
        return cls(counts.astype(np.int64), _bounds(sizes), words)

    @classmethod
    def pack(cls, ids: np.ndarray, bounds: np.ndarray) -> "PackedMasks":
        """Mask i has the ascending `ids[bounds[i] : bounds[i + 1]]`."""
        counts = np.diff(bounds)
        sizes, parts, done = counts.copy(), [], 0
        for row in np.flatnonzero(counts > _ALWAYS_LISTED).tolist():
            start, end = bounds[row : row + 2]
            size = ids[end - 1] // 32 + 1
            if size < counts[row]:
                bits = np.zeros(32 * size, np.bool_)
                bits[ids[start:end]] = True
                parts += [ids[done:start].astype(cls.WORD), np.packbits(bits, bitorder="little").view(cls.WORD)]
                sizes[row], done = size, end
        return cls.of_sizes(counts, sizes, np.concatenate([*parts, ids[done:].astype(cls.WORD)]))

    @classmethod
    def join(cls, parts: Sequence["PackedMasks"]) -> "PackedMasks":
        columns = zip(*((part.counts, part.sizes, part.words) for part in parts), strict=True)
        return cls.of_sizes(*map(np.concatenate, columns))

    @property
    def shape(self) -> tuple[int, ...]:
        """Like any column, it has a row for each token. A mask counts as one cell."""
        return self.counts.shape

    @property
    def sizes(self) -> np.ndarray:
        """The number of words in each mask."""
        sizes: np.ndarray = self.bounds[1:] - self.bounds[:-1]  # Each step calls this, and `np.diff` is slower.
        return sizes

    def __getitem__(self, rows: slice) -> "PackedMasks":
        start, end, _ = rows.indices(len(self.counts))
        bounds = self.bounds[start : max(start, end) + 1]
        return PackedMasks(self.counts[rows], bounds - bounds[0], self.words[bounds[0] : bounds[-1]])

    def take(self, rows: np.ndarray) -> "PackedMasks":
        sizes = self.sizes[rows]
        bounds = _bounds(sizes)
        places = np.repeat(self.bounds[rows] - bounds[:-1], sizes) + np.arange(bounds[-1])
        return PackedMasks(self.counts[rows], bounds, self.words[places])

    def tolist(self) -> list[list[int]]:
        """Most of a trajectory's masks are empty, and those need no array."""
        masks: list[list[int]] = [[] for _ in range(len(self.counts))]
        rows = np.flatnonzero(self.counts)
        for row, mask in zip(rows.tolist(), self.take(rows).unpack(), strict=True):
            masks[row] = mask.tolist()
        return masks

    def unpack(self) -> list[np.ndarray]:
        """The ids of each mask."""
        masks = [self.words[start:end] for start, end in pairwise(self.bounds.tolist())]
        for row in np.flatnonzero(self.sizes < self.counts).tolist():
            masks[row] = np.flatnonzero(np.unpackbits(masks[row].view(np.uint8), bitorder="little"))
        return masks
