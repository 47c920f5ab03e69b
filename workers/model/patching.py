"""Stages a version as a copy of loaded weights in which only the changed values are written anew.

A back end only says where each value of an array lies. The specs say which value of a checkpoint that is, so the copy
gets the bits that loading the whole version would give it.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.changes import Change, Changes
from orchestrator.checkpoints.tensors import in_parallel
from orchestrator.checkpoints.weight_specs import Grid, Places, Vector, WeightSpec
from workers.model.weights import Staging, Weights

Edit = tuple[Grid, Change]
"""New values of a tensor, and where that tensor lies in a staged array."""


class ArrayCopy(NamedTuple):
    """One array of a staged weight, which has its memory but no values yet."""

    places: Places
    fill: Callable[[Iterable[Edit]], None]
    """Copies the original's values, and makes the edits in turn, in the array's own type. Any thread may call it."""


class Patching(NamedTuple):
    """A staging that copies loaded weights, which it only reads."""

    staging: Staging
    copy: Callable[[WeightSpec], tuple[Any, list[ArrayCopy]]]
    """Returns what `Staging.matrix` or `vector` would, and its arrays: the values, and then any bias."""


def patch_weights(patching: Patching, changes: Changes, architecture: Architecture, threads: int) -> Weights:
    # Memory is taken in the order of a whole load, so that it fits into the chunks that earlier weights have left.
    copies = {spec: patching.copy(spec) for spec in architecture.weights()}

    def fill(spec: WeightSpec) -> None:
        for array, is_bias in zip(copies[spec][1], (False, True), strict=False):
            array.fill(_edits(spec, array.places, changes, is_bias))

    with in_parallel(fill, copies, threads) as results:
        list(results)
    return Weights.of(architecture, {spec: staged for spec, (staged, _) in copies.items()}, patching.staging)


def _edits(spec: WeightSpec, places: Places, changes: Changes, is_bias: bool) -> Iterator[Edit]:
    if isinstance(spec, Vector):
        # A vector is small, and a norm's values are computed. No weight is NaN, so that marks the unchanged ones.
        values = np.full(math.prod(spec.shape), np.nan, np.float32)
        for change in changes(spec.name):
            values[change.first + change.positions] = change.values
        arranged = spec.arranged({spec.name: values.reshape(spec.shape)})
        positions = np.flatnonzero(~np.isnan(arranged))
        yield Grid(places.outputs, places.inputs), Change(0, positions, arranged[positions])
        return
    for name, grid in spec.grids(places, is_bias).items():
        for change in changes(name):
            yield grid, change
