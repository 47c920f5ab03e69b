"""For each token of a step, the ids that could have been drawn."""

from typing import NamedTuple

import numpy as np


class Masks(NamedTuple):
    ids: np.ndarray
    """The rows' ids end to end, as int32. Each row's are ascending."""
    bounds: np.ndarray
    """Row i has the ids from `bounds[i]` up to `bounds[i + 1]`. It has none if its rollout did not ask for them."""

    @classmethod
    def from_bits(cls, bits: np.ndarray, asked: list[bool]) -> "Masks":
        """`bits` is as in `Drawn.mask_bits`, and has a row for each true entry of `asked`."""
        # After truncation nearly all words are zero, so only the others are taken apart.
        places = np.flatnonzero(bits != 0)
        rows, words = np.divmod(places, bits.shape[1])
        kept = np.unpackbits(bits.reshape(-1)[places].view(np.uint8), bitorder="little").view(bool).reshape(-1, 32)
        ids = np.add.outer(32 * words.astype(np.int32), np.arange(32, dtype=np.int32))[kept]
        counts = np.zeros(1 + len(asked), np.int64)
        counts[1:][asked] = np.bincount(rows, kept.sum(axis=1), len(bits))
        return cls(ids, counts.cumsum())
