"""A sparse update on its way to the ranks. Each patches its own parts, and is sent only the changes in them."""

import math
from collections.abc import Iterable
from functools import partial

import numpy as np

from orchestrator.checkpoints.changes import Change
from orchestrator.checkpoints.weight_specs import Grid, Matmul, Places, WeightSpec
from workers.backends.ranks.staging import RanksStaging
from workers.model.patching import ArrayCopy, Edit, Patching
from workers.model.share import Part

_ABSENT = -1 << 60
"""The place of what a rank does not have. It stays negative when other places are added to it."""


def patching(staging: RanksStaging, base_key: int) -> Patching | None:
    """`None` means that some rank cannot copy its part where it is."""
    found: list[list[list[Places]] | None] = staging.ask("begin_patching", [(base_key,)] * staging.ranks)
    places = [own for own in found if own is not None]

    def copy(spec: WeightSpec) -> tuple[None, list[ArrayCopy]]:
        arrays = zip(*(own[staging.indexes[spec]] for own in places), strict=True)
        return None, [_array_copy(staging, spec, array, each) for array, each in enumerate(arrays)]

    return Patching(staging, copy) if len(places) == len(found) else None


def _array_copy(staging: RanksStaging, spec: WeightSpec, array: int, places: tuple[Places, ...]) -> ArrayCopy:
    """The places that it gives are codes, from which a matrix, an output and an input can be read back.

    Each of the three counts from 1, since a grid's rows name only some of them and its columns the others.
    """
    sizes = (spec.count or 1, spec.outputs) if isinstance(spec, Matmul) else (1, spec.size)
    shape = [size + 1 for size in (*sizes, len(places[0].inputs))]
    codes = Places(*(np.arange(1, size) * math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape)))
    tables = list(map(partial(_tables, shape), staging.parts(spec), places))

    def fill(edits: Iterable[Edit]) -> None:
        each: list[list[Edit]] = [[] for _ in tables]
        last = None
        for grid, change in edits:
            if grid is not last:  # A tensor's pieces have one grid.
                last, grids = grid, [Grid(*(_decoded(side, own) for side in grid)) for own in tables]
            for own_edits, own_grid in zip(each, grids, strict=True):
                if len((own_change := _held(change, own_grid)).positions):
                    own_edits.append((own_grid, own_change))
        staging.ask("fill", ((staging.indexes[spec], array, own_edits) for own_edits in each))

    return ArrayCopy(codes, fill)


def _tables(shape: list[int], part: Part, places: Places) -> list[np.ndarray]:
    """For each axis of the whole weight, where a rank has each index. The first entry is for an unnamed axis."""
    held = (part.matrices or range(shape[0] - 1), np.concatenate(part.outputs), range(shape[2] - 1))
    tables = [np.full(size, _ABSENT) for size in shape]
    for table, indexes, own in zip(tables, held, places, strict=True):
        table[0], table[1 + np.asarray(indexes)] = 0, own
    return tables


def _decoded(codes: np.ndarray, tables: list[np.ndarray]) -> np.ndarray:
    indexes = np.unravel_index(np.maximum(codes, 0), list(map(len, tables)))
    return np.where(codes < 0, _ABSENT, sum(table[index] for table, index in zip(tables, indexes, strict=True)))


def _held(change: Change, grid: Grid) -> Change:
    """The positions rise, so those of each row are a run. Only a transposed tensor is divided by its columns."""
    (first, positions, values), width = change, len(grid.columns)
    if not len(positions):
        return change
    top, bottom = (first + positions[[0, -1]]) // width
    runs = np.diff(positions.searchsorted(np.arange(top, bottom + 2) * width - first))
    is_held = (grid.rows[top : bottom + 1] >= 0).repeat(runs)
    if grid.columns.min() < 0:
        is_held &= grid.columns[(first + positions) % width] >= 0
    return Change(first, positions[is_held], values[is_held])
