"""The decoder's kernels in NumPy, for one whole sequence without a cache. They need no back end and no device."""

from typing import NamedTuple

import numpy as np

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.attention import Attention
from orchestrator.checkpoints.delta_net import L2_EPSILON, DeltaNet
from orchestrator.checkpoints.weight_specs import Matmul, Norm, Vector
from workers.model import decoder
from workers.model.adapters import Updates
from workers.model.rotary import Rotary
from workers.model.routing import choose_experts, sigmoid
from workers.model.weights import Layer, Weights

_OUTPUTS_AT_ONCE = 256
"""A matrix is widened to float32 this many rows at a time."""


class _Matrix(NamedTuple):
    spec: Matmul
    weight: np.ndarray
    bias: np.ndarray | None


class _Values(NamedTuple):
    spec: Vector
    values: np.ndarray


class NumpyStaging:
    def matrix(self, spec: Matmul, weight: np.ndarray, bias: np.ndarray | None) -> _Matrix:
        return _Matrix(spec, weight.copy(), bias)

    def vector(self, spec: Vector, values: np.ndarray) -> _Values:
        return _Values(spec, values)


class NumpyStep:
    """It computes in float32, and rounds to `dtype` wherever a back end holds a value in its compute dtype."""

    def __init__(
        self, model: Architecture, tokens: list[int], updates: Updates, dtype: str, replayed: np.ndarray | None = None
    ) -> None:
        """`replayed` is like `StepResult.routed_experts`. Its experts take the place of those that are chosen."""
        self._replayed = replayed
        self._model, self._tokens, self._updates, self._dtype = model, tokens, updates, dtype
        self.routed_experts: dict[int, np.ndarray] = {}
        """For each layer with experts that has run, those that each token chose."""
        self._cos, self._sin = np.split(Rotary(model).rotations(np.arange(len(tokens))), 2, axis=-1)

    def logprobs(self, weights: Weights) -> np.ndarray:
        """Row i is the distribution of the token after token i."""
        hidden = self.embed(weights.embedding)
        for index, layer in enumerate(weights.layers):
            hidden = decoder.run_layer(self, hidden, layer, index)
        logits = self.linear(self.norm(hidden, weights.final_norm), weights.head).astype(np.float64)
        return np.asarray(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))

    def embed(self, table: _Matrix) -> np.ndarray:
        return table.weight[self._tokens].astype(np.float32) * self._model.embedding_scale

    def norm(self, rows: np.ndarray, weight: _Values) -> np.ndarray:
        assert isinstance(weight.spec, Norm)
        squares = (rows * rows).mean(-1, keepdims=True)
        return np.where(np.isfinite(squares), rows / np.sqrt(squares + weight.spec.epsilon) * weight.values, np.nan)

    def linear(self, rows: np.ndarray, matrix: _Matrix, which: int | tuple[()] = ()) -> np.ndarray:
        """`which` picks one matrix of a stack."""
        rows, weight = self._rounded(rows), matrix.weight[which]
        pieces = np.array_split(weight, -(-len(weight) // _OUTPUTS_AT_ONCE))
        sums = np.concatenate([rows @ piece.astype(np.float32, copy=False).T for piece in pieces], axis=1)
        for first, a, b in self._updates.get(matrix.spec.lora_target, ()):
            reduced = self._rounded(rows @ self._rounded(a[which]).T)
            sums[:, first : first + b.shape[-2]] += reduced @ self._rounded(b[which]).T
        return sums if matrix.bias is None else sums + matrix.bias[which]

    def add_linear(self, residual: np.ndarray, rows: np.ndarray, matrix: _Matrix) -> np.ndarray:
        return np.asarray(residual + self.linear(rows, matrix))

    def gated_linear(self, rows: np.ndarray, matrix: _Matrix, which: int | tuple[()] = ()) -> np.ndarray:
        gate, up = np.split(self.linear(rows, matrix, which), 2, axis=-1)
        if clamp := matrix.spec.clamp:
            gate = np.minimum(gate, clamp.limit)
            return np.asarray(gate * sigmoid(clamp.alpha * gate) * (up.clip(-clamp.limit, clamp.limit) + 1))
        return np.asarray(gate * sigmoid(gate) * up)

    def head_linear(self, rows: np.ndarray, stack: _Matrix) -> np.ndarray:
        heads = enumerate(np.split(rows, stack.spec.count, axis=1))
        return np.concatenate([self.linear(inputs, stack, head) for head, inputs in heads], axis=1)

    def add_experts(
        self,
        residual: np.ndarray,
        rows: np.ndarray,
        logits: np.ndarray,
        shared: np.ndarray | None,
        index: int,
        layer: Layer,
    ) -> np.ndarray:
        router = self._model.router
        assert router
        choice_bias = layer["choice_bias"].values if router.choice_bias else None
        experts, weights = choose_experts(router, logits, choice_bias)
        self.routed_experts[index], sums = experts, residual.copy()
        if self._replayed is not None:  # No score is above 1, so this bias decides.
            is_replayed = (self._replayed[:, index, :, None] == np.arange(router.num_experts)).any(1)
            experts, weights = choose_experts(router, logits, np.float32(4) * is_replayed)
        for expert in np.unique(experts).tolist():
            chosen, ranks = np.nonzero(experts == expert)
            inner = self.gated_linear(rows[chosen], layer["experts_gate_up"], expert)
            sums[chosen] += weights[chosen, ranks, None] * self.linear(inner, layer["experts_down"], expert)
        if shared is not None:
            sums += shared * sigmoid(logits[:, -1:]) if logits.shape[1] > router.num_experts else shared
        return sums

    def attend(self, qkv: np.ndarray, index: int, layer: Layer) -> np.ndarray:
        spec = self._model.layers[index].attention
        assert isinstance(spec, Attention)
        bounds = np.cumsum([spec.num_heads * spec.output_gate, spec.num_heads, spec.num_kv_heads])
        gates, queries, keys, values = np.split(self._heads(qkv, spec), bounds)
        if spec.qk_norm:
            queries, keys = self.norm(queries, layer["query_norm"]), self.norm(keys, layer["key_norm"])
        mixed = self._mix(self._rotate(queries, spec), self._rotate(keys, spec), values, spec, layer)
        return np.hstack(list(mixed * sigmoid(gates) if spec.output_gate else mixed))

    def attend_latent(self, queries: np.ndarray, latent: np.ndarray, index: int, layer: Layer) -> np.ndarray:
        spec = self._model.layers[index].attention
        assert isinstance(spec, Attention)
        turning, rest = np.split(self._heads(latent, spec), [spec.rotary_dim], axis=-1)
        keys = self._rotate(np.concatenate([turning, self.norm(rest, layer["latent_norm"])], axis=-1), spec)
        return np.hstack(list(self._mix(self._rotate(self._heads(queries, spec), spec), keys, keys, spec, layer)))

    def recur(self, projected: np.ndarray, index: int, layer: Layer) -> np.ndarray:
        net, length = self._model.layers[index].attention, len(projected)
        assert isinstance(net, DeltaNet)
        heads, width = net.num_value_heads, net.num_key_heads * net.key_dim
        inputs, z, b, a = np.split(projected, [net.channels, -2 * heads, -heads], axis=1)
        inputs, taps = np.pad(inputs, ((net.taps - 1, 0), (0, 0))), layer["convolution"].values.reshape(net.taps, -1)
        mixed = np.sum([inputs[tap : tap + length] * taps[tap] for tap in range(net.taps)], axis=0)
        paired, values = np.split(mixed * sigmoid(mixed), [2 * width], axis=1)
        paired, values = paired.reshape(length, 2, -1, net.key_dim), values.reshape(length, heads, -1)
        paired = (paired / np.sqrt((paired * paired).sum(-1, keepdims=True) + L2_EPSILON)).repeat(net.group, axis=2)
        decays = np.exp(-np.exp(layer["a_log"].values) * np.logaddexp(0, a + layer["dt_bias"].values))
        state, results = np.zeros((heads, net.key_dim, net.value_dim), np.float32), []
        for (query, key), value, decay, rate in zip(paired, values, decays, sigmoid(b), strict=True):
            state *= decay[:, None, None]
            state += key[..., None] * (rate[:, None] * (value - np.vecmat(key, state)))[:, None]
            results.append(np.vecmat(query * net.key_dim**-0.5, state))
        return np.asarray(self.norm(np.array(results), layer["state_norm"]).reshape(z.shape) * z * sigmoid(z))

    def _heads(self, rows: np.ndarray, spec: Attention) -> np.ndarray:
        return self._rounded(rows).reshape(len(rows), -1, spec.head_dim).swapaxes(0, 1)

    def _mix(
        self, queries: np.ndarray, keys: np.ndarray, values: np.ndarray, spec: Attention, layer: Layer
    ) -> np.ndarray:
        length = queries.shape[1]
        seen = np.tri(length, dtype=bool) & ~np.tri(length, k=-(spec.window or length), dtype=bool)
        scores = np.where(seen, queries @ keys.repeat(spec.group, 0).mT * spec.score_scale, -np.inf)
        sinks = layer["sinks"].values[:, None, None] if spec.sinks else np.float32(-np.inf)
        peaks = np.maximum(scores.max(-1, keepdims=True), sinks)
        totals = (shares := np.exp(scores - peaks)).sum(-1, keepdims=True) + np.exp(sinks - peaks)
        return np.asarray(self._rounded(shares) @ values.repeat(spec.group, 0) / totals)

    def _rotate(self, heads: np.ndarray, spec: Attention) -> np.ndarray:
        if spec.rotates:
            low, high, rest = np.split(heads, [spec.rotary_dim // 2, spec.rotary_dim], axis=-1)
            heads = np.concatenate([low * self._cos - high * self._sin, high * self._cos + low * self._sin, rest], -1)
        return self._rounded(heads)

    def _rounded(self, values: np.ndarray) -> np.ndarray:
        return values.astype(self._dtype).astype(np.float32)
