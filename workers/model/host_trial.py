"""A trial in NumPy, for an engine that has no memory to try weights in. It holds one layer at a time."""

import math
from typing import Any, NamedTuple

import numpy as np

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.layers import Matmul, Norm, WeightSpec
from workers.model import decoder
from workers.model.adapters import Updates
from workers.model.rotary import Rotary
from workers.model.trial import trial_tokens
from workers.model.weights import NamedTensors, stage

_OUTPUTS_AT_ONCE = 256
"""A matrix is widened to float32 this many rows at a time."""


class _Matrix(NamedTuple):
    spec: Matmul
    weight: np.ndarray
    bias: np.ndarray | None


class _HostStaging:
    def matrix(self, spec: Matmul, weight: np.ndarray, bias: np.ndarray | None) -> _Matrix:
        return _Matrix(spec, weight.copy(), None if bias is None else bias.astype(np.float32))

    def vector(self, spec: Norm, values: np.ndarray) -> np.ndarray:
        return values.astype(np.float32)


def overflows_on_host(source: NamedTensors, model: Architecture, updates: Updates, dtype: str) -> bool:
    """`dtype` is the engine's compute dtype, whose range may be less than float32's."""
    arriving, step = stage(source, model, _HostStaging()), _HostStep(model, updates, dtype)
    staged: dict[WeightSpec, Any] = {}

    def take(spec: WeightSpec) -> Any:
        while spec not in staged:
            staged.update([next(arriving)])
        return staged.pop(spec)

    with np.errstate(all="ignore"):
        hidden = step.embed(embedding := take(model.embedding))
        for index, layer in enumerate(model.layer_weights):
            hidden = decoder.run_layer(step, hidden, {role: take(spec) for role, spec in layer.items()}, index)
        normed = step.norm(hidden, take(model.final_norm))
        logits = step.linear(normed, embedding if model.tied_embeddings else take(model.head))
    staged.update(arriving)  # A source verifies what it gave only once it is read to its end.
    return not np.isfinite(logits).all()


class _HostStep:
    def __init__(self, architecture: Architecture, updates: Updates, dtype: str) -> None:
        self._model, self._updates, self._dtype = architecture, updates, dtype
        self._tokens = trial_tokens(architecture.vocab_size)
        self._cos, self._sin = np.split(Rotary(architecture).rotations(np.arange(len(self._tokens))), 2, axis=-1)

    def embed(self, table: _Matrix) -> np.ndarray:
        return table.weight[self._tokens].astype(np.float32)

    def norm(self, rows: np.ndarray, weight: np.ndarray) -> np.ndarray:
        squares = (rows * rows).mean(-1, keepdims=True)
        return np.where(np.isfinite(squares), rows / np.sqrt(squares + self._model.rms_norm_eps) * weight, np.nan)

    def linear(self, rows: np.ndarray, matrix: _Matrix) -> np.ndarray:
        rows, pieces = self._rounded(rows), np.array_split(matrix.weight, -(-len(matrix.weight) // _OUTPUTS_AT_ONCE))
        sums = np.concatenate([rows @ piece.astype(np.float32, copy=False).T for piece in pieces], axis=1)
        for first, a, b in self._updates.get(matrix.spec.lora_target, ()):
            sums[:, first : first + len(b)] += self._rounded(rows @ a.T) @ self._rounded(b).T
        return sums if matrix.bias is None else sums + matrix.bias

    def add_linear(self, residual: np.ndarray, rows: np.ndarray, matrix: _Matrix) -> np.ndarray:
        return np.asarray(residual + self.linear(rows, matrix))

    def gated_linear(self, rows: np.ndarray, matrix: _Matrix) -> np.ndarray:
        gate, up = np.split(self.linear(rows, matrix), 2, axis=-1)
        return np.asarray(gate / (1 + np.exp(-gate)) * up)

    def attend(
        self, qkv: np.ndarray, layer: int, query_norm: np.ndarray | None, key_norm: np.ndarray | None
    ) -> np.ndarray:
        spec = self._model.layers[layer].attention
        heads = self._rounded(qkv).reshape(len(qkv), -1, spec.head_dim).swapaxes(0, 1)
        queries, keys, values = np.split(heads, [spec.num_heads, spec.num_heads + spec.num_kv_heads])
        queries, keys = self._rotate(queries, query_norm, spec.rotates), self._rotate(keys, key_norm, spec.rotates)
        scores = queries @ keys.repeat(spec.group, 0).mT
        scores = np.where(np.tri(len(qkv), dtype=bool), scores / math.sqrt(spec.head_dim), -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        mixed: np.ndarray = weights / weights.sum(-1, keepdims=True) @ values.repeat(spec.group, 0)
        return mixed.swapaxes(0, 1).reshape(len(qkv), -1)

    def _rotate(self, heads: np.ndarray, norm: np.ndarray | None, rotates: bool) -> np.ndarray:
        heads = heads if norm is None else self.norm(heads, norm)
        if not rotates:
            return heads
        low, high = np.split(heads, 2, axis=-1)
        return np.concatenate([low * self._cos - high * self._sin, high * self._cos + low * self._sin], axis=-1)

    def _rounded(self, values: np.ndarray) -> np.ndarray:
        return values.astype(self._dtype).astype(np.float32)
