"""One version's weights, and how a source's tensors are staged in the order in which they come."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.weight_specs import Matmul, Vector, WeightSpec
from orchestrator.errors import InvalidCheckpoint

NamedTensors = Iterable[tuple[str, np.ndarray]]
"""A source of a version, such as the store. It gives each tensor once, under its canonical name, in its own order.

An array may be kept for a while, so the source must not write to it again.
"""
Matrix = Any
"""A matmul's spec, weight and bias, in the back end's own layout."""
Values = Any
"""A vector's spec and values, in the back end's own layout."""
Layer = Mapping[str, Any]
"""A layer's matrices and vectors, by the roles that its `LayerSpec` gives them."""


class Staging(Protocol):
    """Lays out one version's weights, in any order. It runs on a loading thread, while the version before is served.

    It must copy what it keeps of an array, whose memory may be used again once the call has returned.
    """

    def matrix(self, spec: Matmul, weight: np.ndarray, bias: np.ndarray | None) -> Matrix:
        """The arrays are as `Matmul.arranged` gives them. `bias` is float32."""

    def vector(self, spec: Vector, values: np.ndarray) -> Values:
        """`values` is flat, and float32."""


@dataclass(frozen=True, eq=False, slots=True, weakref_slot=True)
class Weights:
    embedding: Matrix
    layers: tuple[Layer, ...]
    final_norm: Values
    head: Matrix
    """With tied embeddings this is `embedding` itself, so the two cannot differ."""
    staging: Staging | None
    """The staging that laid these weights out, and that owns their memory."""

    @classmethod
    def of(cls, model: Architecture, staged: Mapping[WeightSpec, Any], staging: Staging | None) -> "Weights":
        layers = tuple({role: staged[spec] for role, spec in layer.items()} for layer in model.layer_weights)
        head = staged[model.embedding if model.tied_embeddings else model.head]
        return cls(staged[model.embedding], layers, staged[model.final_norm], head, staging)


def stage(source: NamedTensors, architecture: Architecture, staging: Staging) -> Iterator[tuple[WeightSpec, Any]]:
    """Stage and yield each weight as soon as all of its tensors have come."""
    missing: dict[str, list[WeightSpec]] = {}  # Latent attention makes two weights of one tensor.
    for spec in architecture.weights():
        for name in spec.shapes:
            missing.setdefault(name, []).append(spec)
    waiting: dict[str, np.ndarray] = {}
    join = _Stacker()

    def staged(spec: WeightSpec) -> Any:
        if isinstance(spec, Vector):
            return staging.vector(spec, spec.arranged(waiting))
        return staging.matrix(spec, *spec.arranged(waiting, join))

    for name, array in source:
        if (specs := missing.pop(name, None)) is None:
            raise InvalidCheckpoint(f"tensor {name} is unexpected, or came twice")
        if array.shape != (shapes := specs[0].shapes)[name]:
            raise InvalidCheckpoint(f"tensor {name} has shape {list(array.shape)}, not {list(shapes[name])}")
        waiting[name] = array
        del array  # Once it is staged, its memory is free for the next tensor.
        if waiting.keys() >= shapes.keys():
            ready = [(spec, staged(spec)) for spec in specs]
            for used in shapes:
                del waiting[used]
            yield from ready
    if missing:
        raise InvalidCheckpoint(f"missing tensor {next(iter(missing))}")


def build_weights(source: NamedTensors, architecture: Architecture, staging: Staging) -> Weights:
    return Weights.of(architecture, dict(stage(source, architecture, staging)), staging)


class _Stacker:
    """Joins arrays along their first axis. Each result reuses the last one's memory, since fresh pages are slow."""

    def __init__(self) -> None:
        self._memory = np.empty(0, np.uint8)

    def __call__(self, parts: list[np.ndarray]) -> np.ndarray:
        if len(parts) == 1:
            return parts[0]
        if len({part.dtype for part in parts}) > 1:
            parts = [part.astype(np.float32) for part in parts]
        size, shape = sum(part.nbytes for part in parts), (sum(map(len, parts)), *parts[0].shape[1:])
        if size > len(self._memory):
            self._memory = np.empty(size, np.uint8)
        return np.concatenate(parts, out=np.ndarray(shape, parts[0].dtype, self._memory))
