"""Staged arrays in the host's memory, and patched copies of them."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
from numba import njit, uint64

from orchestrator.checkpoints.tensors import bits
from orchestrator.checkpoints.weight_specs import Places
from workers.backends.memory import Arena
from workers.model.patching import ArrayCopy, Edit


class HostArray(NamedTuple):
    values: np.ndarray
    places: Places


def copies_of(originals: list[HostArray], arena: Arena) -> tuple[list[HostArray], list[ArrayCopy]]:
    arrays = [HostArray(arena.take(values.shape, values.dtype), places) for values, places in originals]
    pairs = zip(arrays, originals, strict=True)
    return arrays, [ArrayCopy(new.places, partial(_fill, new.values, old.values)) for new, old in pairs]


def _fill(target: np.ndarray, original: np.ndarray, edits: Iterable[Edit]) -> None:
    flat = bits(target).reshape(-1)
    flat[:] = bits(original).reshape(-1)
    for (rows, columns), (first, positions, values) in edits:
        _scatter(flat, rows, columns, first, positions, bits(values.astype(target.dtype, copy=False)))


@njit(nogil=True)  # type: ignore[misc, untyped-decorator, unused-ignore]
def _scatter(
    target: np.ndarray, rows: np.ndarray, columns: np.ndarray, first: int, positions: np.ndarray, values: np.ndarray
) -> None:
    """The positions rise, so each one's row is found without a division."""
    width = len(columns)
    row = first // width
    start = row * width - first
    for index in range(len(positions)):
        while positions[index] >= start + width:
            row, start = row + 1, start + width
        if rows[uint64(row)] >= 0:
            target[uint64(rows[uint64(row)] + columns[uint64(positions[index] - start)])] = values[index]


with suppress(RuntimeError):  # Numba raises if it has no folder that it can write to.
    _scatter.enable_caching()
