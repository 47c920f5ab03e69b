"""Reads a checkpoint into a back end, and checks that its values survive the back end's precision."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.tensors import all_finite
from orchestrator.errors import InvalidCheckpoint, UpdateRefused
from workers.model.adapters import Adapter, Updates, group_by_site
from workers.model.host_trial import HostStaging, overflows_on_host
from workers.model.interface import Backend, Precision
from workers.model.weights import Weights, WeightsReader, build_weights

NamedTensors = Iterable[tuple[str, np.ndarray]]


def load_weights(
    source: NamedTensors, architecture: Architecture, backend: Backend, *, known_finite: bool = False
) -> Weights:
    with _refusing_when_short("weights"), _reading(source, architecture, backend.precision, known_finite) as tensor:
        return build_weights(tensor, architecture, backend.begin_staging())


def load_adapter(source: NamedTensors, architecture: Architecture, backend: Backend) -> Adapter:
    with _refusing_when_short("adapter"), np.errstate(over="ignore", invalid="ignore"):
        updates = read_updates(source, architecture)
        return Adapter(frozenset(updates), backend.stage_adapter(updates))


def read_updates(source: NamedTensors, architecture: Architecture) -> Updates:
    with np.errstate(over="ignore", invalid="ignore"):
        updates = group_by_site(dict(source), architecture)
    if not all(all_finite(part.a) and all_finite(part.b) for parts in updates.values() for part in parts):
        raise InvalidCheckpoint("the adapter has a value that is NaN or infinite once it is scaled")
    return updates


def overflows(
    source: NamedTensors, updates: Updates, architecture: Architecture, backend: Backend, *, known_finite: bool = False
) -> bool:
    """Try the weights, and raise as `load_weights` would, but hold one layer at a time and nothing on the device."""
    with _refusing_when_short("weights"), _reading(source, architecture, backend.precision, known_finite) as tensor:
        reader = WeightsReader(tensor, architecture, HostStaging())
        return overflows_on_host(reader, architecture, updates, backend.dtype)


@contextmanager
def _reading(
    source: NamedTensors, architecture: Architecture, precision: Precision, finite: bool
) -> Iterator[Callable[[str], np.ndarray]]:
    """Yield a function that gives each tensor, once, by its name."""
    tensors = iter(source)
    read_ahead: dict[str, np.ndarray] = {}

    def tensor(name: str) -> np.ndarray:
        # Reading stops at the tensor that is needed, so little more than one matrix is ever held twice.
        while name not in read_ahead:
            read_ahead.update([next(tensors)])
        return _converted(name, read_ahead.pop(name), precision, finite)

    yield tensor
    next(tensors, None)  # At its end, the reader checks that what it read was whole and unchanged.


@contextmanager
def _refusing_when_short(what: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise UpdateRefused(f"too little memory to stage the {what}") from None
    except OSError as error:
        raise UpdateRefused(f"cannot stage the {what}: {error}") from None


def _converted(name: str, stored: np.ndarray, precision: Precision, finite: bool) -> np.ndarray:
    array, dtype = stored, precision.matrices if stored.ndim == 2 else precision.vectors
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
    return array
