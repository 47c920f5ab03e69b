"""The decoder in NumPy, for one whole sequence without a cache. The check at start compares the kernels with it."""

from typing import Any

import ml_dtypes  # noqa: F401  (It teaches NumPy the name bfloat16.)
import numpy as np

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.layers import Matmul, Norm
from workers.model import decoder
from workers.model.adapters import Updates
from workers.model.rotary import Rotary
from workers.model.weights import Weights


class ReferenceStaging:
    def matrix(self, spec: Matmul, weight: np.ndarray, bias: np.ndarray | None) -> Any:
        return spec, weight.astype(np.float32), 0 if bias is None else bias.astype(np.float32)

    def vector(self, spec: Norm, values: np.ndarray) -> np.ndarray:
        return values.astype(np.float32)


class Reference:
    """It computes in float32, and rounds to `dtype` wherever the kernels hold a value in their compute dtype."""

    def __init__(self, model: Architecture, updates: Updates, dtype: str) -> None:
        self._model, self._updates, self._dtype = model, updates, dtype

    def logprobs(self, weights: Weights, tokens: list[int]) -> np.ndarray:
        """Row i is the distribution of the token after `tokens[i]`."""
        hidden = weights.embedding[1][tokens]
        for index, layer in enumerate(weights.layers):
            hidden = decoder.run_layer(self, hidden, layer, index)
        logits = self.linear(self.norm(hidden, weights.final_norm), weights.head).astype(np.float64)
        return np.asarray(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))

    def norm(self, rows: Any, weight: np.ndarray) -> Any:
        return rows / np.sqrt((rows * rows).mean(-1, keepdims=True) + self._model.rms_norm_eps) * weight

    def linear(self, rows: Any, matrix: Any) -> Any:
        (spec, weight, bias), rows = matrix, self._round(rows)
        sums = rows @ weight.T + bias
        for first, a, b in self._updates.get(spec.lora_target, ()):
            sums[:, first : first + len(b)] += self._round(rows @ self._round(a).T) @ self._round(b).T
        return sums

    def add_linear(self, residual: Any, rows: Any, matrix: Any) -> Any:
        return residual + self.linear(rows, matrix)

    def gated_linear(self, rows: Any, matrix: Any) -> Any:
        gate, up = np.split(self.linear(rows, matrix), 2, axis=1)
        return gate / (1 + np.exp(-gate)) * up

    def attend(self, qkv: Any, layer: int, query_norm: np.ndarray | None, key_norm: np.ndarray | None) -> Any:
        spec, length = self._model.layers[layer].attention, len(qkv)
        heads = self._round(qkv).reshape(length, -1, spec.head_dim).swapaxes(0, 1)
        queries, keys, values = np.split(heads, [spec.num_heads, spec.num_heads + spec.num_kv_heads])
        queries, keys = self._rotate(queries, query_norm, spec.rotates), self._rotate(keys, key_norm, spec.rotates)
        scores = queries @ keys.repeat(spec.group, 0).swapaxes(1, 2) * spec.head_dim**-0.5
        scores = np.where(np.tri(length, dtype=bool), scores, -np.inf)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = self._round(shares) @ values.repeat(spec.group, 0) / shares.sum(-1, keepdims=True)
        return mixed.swapaxes(0, 1).reshape(length, -1)

    def _rotate(self, heads: np.ndarray, norm: np.ndarray | None, rotates: bool) -> np.ndarray:
        heads = heads if norm is None else self.norm(heads, norm)
        if rotates:
            cos, sin = np.split(Rotary(self._model).rotations(np.arange(heads.shape[1])), 2, axis=1)
            low, high = np.split(heads, 2, axis=2)
            heads = np.concatenate([low * cos - high * sin, high * cos + low * sin], axis=2)
        return self._round(heads)

    def _round(self, values: np.ndarray) -> np.ndarray:
        return values.astype(self._dtype).astype(np.float32)
