"""A trial in NumPy, for an engine that has no memory to try weights in. It holds one layer at a time."""

import math
from typing import NamedTuple

import numpy as np

from orchestrator.checkpoints.architecture import Architecture
from workers.model import decoder
from workers.model.adapters import LowRank, Updates, head_site
from workers.model.rotary import Rotary
from workers.model.trial import trial_tokens
from workers.model.weights import WeightsReader

_OUTPUTS_AT_ONCE = 256
"""A matrix is widened to float32 this many rows at a time."""


class _Matrix(NamedTuple):
    weight: np.ndarray
    bias: np.ndarray | None
    updates: tuple[LowRank, ...] = ()


class HostStaging:
    def matrix(self, weight: np.ndarray, bias: np.ndarray | None, *, gated: bool = False) -> _Matrix:
        return _Matrix(weight.copy(), None if bias is None else bias.astype(np.float32))

    def vector(self, values: np.ndarray) -> np.ndarray:
        return values.astype(np.float32)


def overflows_on_host(reader: WeightsReader, architecture: Architecture, updates: Updates, dtype: str) -> bool:
    """`reader` has a `HostStaging`. `dtype` is the engine's compute dtype, whose range may be less than float32's."""
    step, embedding = _HostStep(architecture, updates, dtype), reader.embedding()
    with np.errstate(all="ignore"):
        hidden = step.embed(embedding)
        for index in range(architecture.num_layers):
            hidden = decoder.run_layer(step, hidden, reader.layer(index), index, updates)
        normed = step.norm(hidden, reader.final_norm())
        logits = step.linear(normed, step.adapted(reader.head(embedding), head_site(architecture.num_layers)))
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

    def adapted(self, matrix: _Matrix, site: int) -> _Matrix:
        return matrix._replace(updates=self._updates.get(site, ()))

    def linear(self, rows: np.ndarray, matrix: _Matrix) -> np.ndarray:
        rows, pieces = self._rounded(rows), np.array_split(matrix.weight, -(-len(matrix.weight) // _OUTPUTS_AT_ONCE))
        product = np.concatenate([rows @ piece.astype(np.float32, copy=False).T for piece in pieces], axis=1)
        for first, a, b in matrix.updates:
            product[:, first : first + len(b)] += self._rounded(rows @ a.T) @ self._rounded(b).T
        return product if matrix.bias is None else product + matrix.bias

    def add_linear(self, residual: np.ndarray, rows: np.ndarray, matrix: _Matrix) -> np.ndarray:
        return np.asarray(residual + self.linear(rows, matrix))

    def gated_linear(self, rows: np.ndarray, matrix: _Matrix) -> np.ndarray:
        gate, up = np.split(self.linear(rows, matrix), 2, axis=-1)
        return np.asarray(gate / (1 + np.exp(-gate)) * up)

    def attend(
        self, qkv: np.ndarray, layer: int, query_norm: np.ndarray | None, key_norm: np.ndarray | None
    ) -> np.ndarray:
        model, group = self._model, self._model.num_heads // self._model.num_kv_heads
        heads = self._rounded(qkv).reshape(len(qkv), -1, model.head_dim).swapaxes(0, 1)
        queries, keys, values = np.split(heads, [model.num_heads, model.num_heads + model.num_kv_heads])
        scores = self._rotate(queries, query_norm, layer) @ self._rotate(keys, key_norm, layer).repeat(group, 0).mT
        scores = np.where(np.tri(len(qkv), dtype=bool), scores / math.sqrt(model.head_dim), -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        mixed: np.ndarray = weights / weights.sum(-1, keepdims=True) @ values.repeat(group, 0)
        return mixed.swapaxes(0, 1).reshape(len(qkv), -1)

    def _rotate(self, heads: np.ndarray, norm: np.ndarray | None, layer: int) -> np.ndarray:
        heads = heads if norm is None else self.norm(heads, norm)
        if layer in self._model.unrotated_layers:
            return heads
        low, high = np.split(heads, 2, axis=-1)
        return np.concatenate([low * self._cos - high * self._sin, high * self._cos + low * self._sin], axis=-1)

    def _rounded(self, values: np.ndarray) -> np.ndarray:
        return values.astype(self._dtype).astype(np.float32)
