"""Loads a source's tensors into a back end, and checks that they survive the back end's precision."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import starmap

import numpy as np

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.changes import Change, Changes
from orchestrator.checkpoints.tensors import all_finite
from orchestrator.checkpoints.weight_specs import Matmul
from orchestrator.errors import InvalidCheckpoint, UpdateRefused
from workers.model.adapters import Adapter, Updates, group_by_target
from workers.model.host_trial import overflows_on_host
from workers.model.interface import Backend, Precision
from workers.model.patching import patch_weights
from workers.model.weights import NamedTensors, Weights, build_weights


def load_weights(source: NamedTensors, architecture: Architecture, backend: Backend, *, known_finite: bool) -> Weights:
    """`known_finite` says that the source raises unless it gave values that have been found finite before."""
    with _refusing_when_short("weights"):
        tensors = _in_precision(source, architecture, backend, known_finite)
        return build_weights(tensors, architecture, backend.begin_staging())


def load_changes(
    base: Weights, changes: Changes, architecture: Architecture, backend: Backend, threads: int
) -> Weights | None:
    convert = _converter(architecture, backend, known_finite=True)

    def in_precision(name: str) -> Iterator[Change]:
        for first, positions, values in changes(name):
            if len(values):
                yield Change(first, positions, convert(name, values)[1])

    with _refusing_when_short("weights"):
        patching = backend.begin_patching(base)
        return patch_weights(patching, in_precision, architecture, threads) if patching else None


def load_adapter(source: NamedTensors, architecture: Architecture, backend: Backend) -> Adapter:
    with _refusing_when_short("adapter"), np.errstate(over="ignore", invalid="ignore"):
        return backend.stage_adapter(_read_updates(source, architecture))


def _read_updates(source: NamedTensors, architecture: Architecture) -> Updates:
    with np.errstate(over="ignore", invalid="ignore"):
        updates = group_by_target(dict(source), architecture)
    if not all(all_finite(part.a) and all_finite(part.b) for parts in updates.values() for part in parts):
        raise InvalidCheckpoint("the adapter has a value that is NaN or infinite once it is scaled")
    return updates


def overflows(
    source: NamedTensors, adapter: NamedTensors, architecture: Architecture, backend: Backend, *, known_finite: bool
) -> bool:
    """Try the weights, and raise as `load_weights` would, but hold one layer at a time and nothing on the device."""
    with _refusing_when_short("weights"):
        updates = _read_updates(adapter, architecture)
        tensors = _in_precision(source, architecture, backend, known_finite)
        return overflows_on_host(tensors, architecture, updates, backend.dtype)


def _in_precision(source: NamedTensors, model: Architecture, backend: Backend, known_finite: bool) -> NamedTensors:
    return starmap(_converter(model, backend, known_finite), source)


def _converter(
    model: Architecture, backend: Backend, known_finite: bool
) -> Callable[[str, np.ndarray], tuple[str, np.ndarray]]:
    matmuls = (spec for spec in model.weights() if isinstance(spec, Matmul) and not spec.keeps_type)
    matrices = {name for spec in matmuls for name in spec.shapes if not name.endswith("bias")}
    return partial(_converted, matrices=matrices, precision=backend.precision, finite=known_finite)


@contextmanager
def _refusing_when_short(what: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise UpdateRefused(f"too little memory to stage the {what}") from None
    except OSError as error:
        raise UpdateRefused(f"cannot stage the {what}: {error}") from None


def _converted(
    name: str, stored: np.ndarray, matrices: set[str], precision: Precision, finite: bool
) -> tuple[str, np.ndarray]:
    array, dtype = stored, precision.matrices if name in matrices else None
    if dtype is not None and stored.dtype != dtype:
        with np.errstate(over="ignore"):
            array = stored.astype(np.float32, copy=False).astype(dtype, copy=False)
    if not (finite and array is stored) and not all_finite(array):
        raise InvalidCheckpoint(f"tensor {name} has a value that is NaN or infinite as {array.dtype}")
    if not (array is stored or precision.may_round or np.array_equal(array.astype(stored.dtype), stored)):
        raise UpdateRefused(
            f"tensor {name} is {stored.dtype}, and this worker would have to round it to {dtype}: "
            f"publish {dtype}, or start the worker with --dtype {dtype} or --kernels portable"
        )
    return name, array
