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
        # After a cut nearly all words are zero, so only the others are taken apart.
        places = np.flatnonzero(bits != 0)
        rows, words = np.divmod(places, bits.shape[1])
        found = np.flatnonzero(np.unpackbits(bits.reshape(-1)[places].view(np.uint8), bitorder="little").view(bool))
        ids = (32 * words[found >> 5] + (found & 31)).astype(np.int32)
        starts = found.searchsorted(32 * rows.searchsorted(np.arange(len(bits) + 1)))
        return cls(ids, starts[np.cumsum([0, *asked])].astype(np.int64))
