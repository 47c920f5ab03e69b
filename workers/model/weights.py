"""One version's weights, and the builder into which a source pushes its tensors."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.layers import Matmul, Module, Norm, WeightSpec
from orchestrator.errors import InvalidCheckpoint
from workers.model import rotary

Matrix = Any
"""A matmul's spec, weight and bias, in the back end's own layout."""
Vector = Any
"""A norm's weight, in the back end's own layout."""
Layer = Mapping[str, Any]
"""A layer's matrices and vectors, by the roles that its `LayerSpec` gives them."""


class Staging(Protocol):
    """Lays out one version's weights, in any order. It runs on a loading thread, while the version before is served.

    It must copy what it keeps of an array, whose memory may be used again once the call has returned.
    """

    def matrix(self, spec: Matmul, weight: np.ndarray, bias: np.ndarray | None) -> Matrix:
        """`weight` is [outputs, inputs], with the rows of one module after those of the one before."""

    def vector(self, spec: Norm, values: np.ndarray) -> Vector: ...


@dataclass(frozen=True, eq=False, slots=True, weakref_slot=True)
class Weights:
    embedding: Matrix
    layers: tuple[Layer, ...]
    final_norm: Vector
    head: Matrix
    """With tied embeddings this is `embedding` itself, so the two cannot differ."""
    staging: Staging | None
    """The staging that laid these weights out, and that owns their memory."""

    @classmethod
    def of(cls, model: Architecture, staged: Mapping[WeightSpec, Any], staging: Staging | None) -> "Weights":
        layers = tuple({role: staged[spec] for role, spec in layer.items()} for layer in model.layer_weights)
        head = staged[model.embedding if model.tied_embeddings else model.head]
        return cls(staged[model.embedding], layers, staged[model.final_norm], head, staging)


class WeightsBuilder:
    """Takes a version's tensors in any order, and stages each weight as soon as all of its tensors have come."""

    def __init__(self, architecture: Architecture, staging: Staging) -> None:
        self.staged: dict[WeightSpec, Any] = {}
        self._architecture, self._staging = architecture, staging
        self._missing = {name: spec for spec in architecture.weights() for name in spec.shapes}
        self._waiting: dict[str, np.ndarray] = {}
        """The tensors that are stacked with others that have not come yet."""
        self._stack_weights, self._stack_biases = _Stacker(), _Stacker()

    def push(self, name: str, array: np.ndarray) -> None:
        """The array may be kept for a while, so the caller must not write to it again."""
        if (spec := self._missing.pop(name, None)) is None:
            raise InvalidCheckpoint(f"tensor {name} is unexpected, or came twice")
        if array.shape != (shapes := spec.shapes)[name]:
            raise InvalidCheckpoint(f"tensor {name} has shape {list(array.shape)}, not {list(shapes[name])}")
        self._waiting[name] = array
        if self._waiting.keys() >= shapes.keys():
            self.staged[spec] = self._stage(spec)

    def finish(self) -> Weights:
        if self._missing:
            raise self.missing_error()
        return Weights.of(self._architecture, self.staged, self._staging)

    def missing_error(self) -> InvalidCheckpoint:
        return InvalidCheckpoint(f"missing tensor {next(iter(self._missing))}")

    def _stage(self, spec: WeightSpec) -> Any:
        if isinstance(spec, Norm):
            return self._staging.vector(spec, self._take(spec.module, "weight"))
        weight = self._stack_weights([self._take(module, "weight") for module in spec.modules])
        bias = self._stack_biases([self._take(module, "bias") for module in spec.modules]) if spec.bias else None
        return self._staging.matrix(spec, weight, bias)

    def _take(self, module: Module, kind: str) -> np.ndarray:
        return rotary.deinterleaved(self._waiting.pop(f"{module.name}.{kind}"), module)


def build_weights(source: Iterable[tuple[str, np.ndarray]], architecture: Architecture, staging: Staging) -> Weights:
    builder = WeightsBuilder(architecture, staging)
    for name, array in source:
        builder.push(name, array)
        del array  # Its memory is then free for the next tensor.
    return builder.finish()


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
