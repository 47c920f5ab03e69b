"""One version's weights, and how a checkpoint's tensors are grouped into them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from orchestrator.checkpoints.architecture import EMBEDDING, OUTPUT_HEAD, Architecture
from workers.model import rotary
from workers.model.interface import Matrix, Staging, Vector


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Vector
    qkv: Matrix
    query_norm: Vector | None
    key_norm: Vector | None
    output: Matrix
    mlp_norm: Vector
    gate_up: Matrix
    down: Matrix


@dataclass(frozen=True, eq=False, slots=True, weakref_slot=True)
class Weights:
    embedding: Matrix
    layers: tuple[Layer, ...]
    final_norm: Vector
    head: Matrix
    """With tied embeddings this is `embedding` itself, so the two cannot differ."""
    staging: Staging
    """What laid these out, and knows where they are."""


def build_weights(tensor: Callable[[str], np.ndarray], architecture: Architecture, staging: Staging) -> Weights:
    """`tensor` is called once with each name of `architecture.tensor_shapes()`, in roughly that order."""
    reader = WeightsReader(tensor, architecture, staging)
    embedding = reader.embedding()
    layers = tuple(map(reader.layer, range(architecture.num_layers)))
    return Weights(embedding, layers, reader.final_norm(), reader.head(embedding), staging)


class WeightsReader:
    """Stages the parts of `Weights` one at a time."""

    def __init__(self, tensor: Callable[[str], np.ndarray], architecture: Architecture, staging: Staging) -> None:
        self._tensor, self._architecture, self._staging = tensor, architecture, staging
        self._names = architecture.tensor_shapes().keys()
        self._stacked_weights, self._stacked_biases = _Stacker(), _Stacker()

    def embedding(self) -> Matrix:
        return self._matrix(EMBEDDING.removesuffix(".weight"))

    def layer(self, index: int) -> Layer:
        name, matrix, vector = f"model.layers.{index}", self._matrix, self._vector
        attention, mlp, has_norms = f"{name}.self_attn", f"{name}.mlp", self._architecture.qk_norm
        return Layer(
            attention_norm=vector(f"{name}.input_layernorm"),
            qkv=matrix(f"{attention}.q_proj", f"{attention}.k_proj", f"{attention}.v_proj"),
            query_norm=vector(f"{attention}.q_norm") if has_norms else None,
            key_norm=vector(f"{attention}.k_norm") if has_norms else None,
            output=matrix(f"{attention}.o_proj"),
            mlp_norm=vector(f"{name}.post_attention_layernorm"),
            gate_up=matrix(f"{mlp}.gate_proj", f"{mlp}.up_proj", gated=True),
            down=matrix(f"{mlp}.down_proj"),
        )

    def final_norm(self) -> Vector:
        return self._vector("model.norm")

    def head(self, embedding: Matrix) -> Matrix:
        return embedding if self._architecture.tied_embeddings else self._matrix(OUTPUT_HEAD.removesuffix(".weight"))

    def _take(self, name: str) -> np.ndarray:
        if self._architecture.rope_interleaved and name.split(".")[-2] in ("q_proj", "k_proj", "q_norm", "k_norm"):
            return rotary.pairs_apart(self._tensor(name), self._architecture.head_dim)
        return self._tensor(name)

    def _matrix(self, *modules: str, gated: bool = False) -> Matrix:
        weight = self._stacked_weights([self._take(f"{module}.weight") for module in modules])
        has_bias = f"{modules[0]}.bias" in self._names
        bias = self._stacked_biases([self._take(f"{module}.bias") for module in modules]) if has_bias else None
        return self._staging.matrix(weight, bias, gated=gated)

    def _vector(self, module: str) -> Vector:
        return self._staging.vector(self._take(f"{module}.weight"))


class _Stacker:
    """Joins arrays along their first axis. Each result takes the last one's memory, since fresh pages are slow."""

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
