"""The decoder's kernels in NumPy, for one whole sequence without a cache. They need no back end and no device."""

from typing import NamedTuple

import numpy as np

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.layers import Matmul, Norm
from workers.model import decoder
from workers.model.adapters import Updates
from workers.model.rotary import Rotary
from workers.model.weights import Weights

_OUTPUTS_AT_ONCE = 256
"""A matrix is widened to float32 this many rows at a time."""


class _Matrix(NamedTuple):
    spec: Matmul
    weight: np.ndarray
    bias: np.ndarray | None


class NumpyStaging:
    def matrix(self, spec: Matmul, weight: np.ndarray, bias: np.ndarray | None) -> _Matrix:
        return _Matrix(spec, weight.copy(), None if bias is None else bias.astype(np.float32))

    def vector(self, spec: Norm, values: np.ndarray) -> np.ndarray:
        return values.astype(np.float32)


class NumpyStep:
    """It computes in float32, and rounds to `dtype` wherever a back end holds a value in its compute dtype."""

    def __init__(self, model: Architecture, tokens: list[int], updates: Updates, dtype: str) -> None:
        self._model, self._tokens, self._updates, self._dtype = model, tokens, updates, dtype
        self._cos, self._sin = np.split(Rotary(model).rotations(np.arange(len(tokens))), 2, axis=-1)

    def logprobs(self, weights: Weights) -> np.ndarray:
        """Row i is the distribution of the token after token i."""
        hidden = self.embed(weights.embedding)
        for index, layer in enumerate(weights.layers):
            hidden = decoder.run_layer(self, hidden, layer, index)
        logits = self.linear(self.norm(hidden, weights.final_norm), weights.head).astype(np.float64)
        return np.asarray(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))

    def embed(self, table: _Matrix) -> np.ndarray:
        return table.weight[self._tokens].astype(np.float32)

    def norm(self, rows: np.ndarray, weight: np.ndarray) -> np.ndarray:
        squares = (rows * rows).mean(-1, keepdims=True)
        return np.where(np.isfinite(squares), rows / np.sqrt(squares + self._model.rms_norm_eps) * weight, np.nan)

    def linear(self, rows: np.ndarray, matrix: _Matrix) -> np.ndarray:
        rows, pieces = self._rounded(rows), np.array_split(matrix.weight, -(-len(matrix.weight) // _OUTPUTS_AT_ONCE))
        sums = np.concatenate([rows @ piece.astype(np.float32, copy=False).T for piece in pieces], axis=1)
        for first, a, b in self._updates.get(matrix.spec.lora_target, ()):
            sums[:, first : first + len(b)] += self._rounded(rows @ self._rounded(a).T) @ self._rounded(b).T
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
        scores = np.where(np.tri(len(qkv), dtype=bool), scores * spec.head_dim**-0.5, -np.inf)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        mixed: np.ndarray = self._rounded(shares) @ values.repeat(spec.group, 0) / shares.sum(-1, keepdims=True)
        return mixed.swapaxes(0, 1).reshape(len(qkv), -1)

    def _rotate(self, heads: np.ndarray, norm: np.ndarray | None, rotates: bool) -> np.ndarray:
        heads = heads if norm is None else self.norm(heads, norm)
        if rotates:
            low, high = np.split(heads, 2, axis=-1)
            heads = np.concatenate([low * self._cos - high * self._sin, high * self._cos + low * self._sin], axis=-1)
        return self._rounded(heads)

    def _rounded(self, values: np.ndarray) -> np.ndarray:
        return values.astype(self._dtype).astype(np.float32)
