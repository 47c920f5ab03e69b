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
    names = architecture.tensor_shapes().keys()
    stacked_weights, stacked_biases = _Stacker(), _Stacker()

    def take(name: str) -> np.ndarray:
        if architecture.rope_interleaved and name.split(".")[-2] in ("q_proj", "k_proj", "q_norm", "k_norm"):
            return rotary.pairs_apart(tensor(name), architecture.head_dim)
        return tensor(name)

    def matrix(*modules: str, gated: bool = False) -> Matrix:
        weight = stacked_weights([take(f"{module}.weight") for module in modules])
        has_bias = f"{modules[0]}.bias" in names
        bias = stacked_biases([take(f"{module}.bias") for module in modules]) if has_bias else None
        return staging.matrix(weight, bias, gated=gated)

    def vector(module: str) -> Vector:
        return staging.vector(take(f"{module}.weight"))

    def layer(name: str) -> Layer:
        attention, mlp = f"{name}.self_attn", f"{name}.mlp"
        return Layer(
            attention_norm=vector(f"{name}.input_layernorm"),
            qkv=matrix(f"{attention}.q_proj", f"{attention}.k_proj", f"{attention}.v_proj"),
            query_norm=vector(f"{attention}.q_norm") if architecture.qk_norm else None,
            key_norm=vector(f"{attention}.k_norm") if architecture.qk_norm else None,
            output=matrix(f"{attention}.o_proj"),
            mlp_norm=vector(f"{name}.post_attention_layernorm"),
            gate_up=matrix(f"{mlp}.gate_proj", f"{mlp}.up_proj", gated=True),
            down=matrix(f"{mlp}.down_proj"),
        )

    embedding = matrix(EMBEDDING.removesuffix(".weight"))
    layers = tuple(layer(f"model.layers.{index}") for index in range(architecture.num_layers))
    final_norm = vector("model.norm")
    head = embedding if architecture.tied_embeddings else matrix(OUTPUT_HEAD.removesuffix(".weight"))
    return Weights(embedding, layers, final_norm, head, staging)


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
