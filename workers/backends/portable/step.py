"""One step of the portable back end. Each call computes at once, with stock operators."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.attention import Attention
from orchestrator.checkpoints.delta_net import DeltaNet
from orchestrator.checkpoints.weight_specs import Matmul, Norm, Vector
from workers.backends.paddle_tensors import Tensor, paddle
from workers.backends.portable import delta_net
from workers.backends.portable.attention import PagedAttention, ToDevice
from workers.backends.portable.sampler import sample
from workers.model.adapters import Adapter
from workers.model.batch import Batch
from workers.model.draws import Drawn, Draws
from workers.model.interface import StepResult
from workers.model.rotary import Rotary
from workers.model.routing import choose_experts
from workers.model.weights import Layer


class Linear(NamedTuple):
    spec: Matmul
    weight: Tensor
    bias: Tensor | None


class Values(NamedTuple):
    spec: Vector
    values: Tensor


class PortableStep:
    def __init__(
        self,
        model: Architecture,
        rotary: Rotary,
        pools: list[Tensor],
        block_size: int,
        to_device: ToDevice,
        batch: Batch,
        adapters: Sequence[Adapter],
    ) -> None:
        self._model, self._pools, self._to_device, self._batch = model, pools, to_device, batch
        self._drawn: list[Drawn] = []
        self._routing = None
        if batch.returns_routing and model.router:
            self._routing = np.full((len(batch.positions), len(model.layers), model.router.top_k), -1, np.int16)
        self._updates = [adapter.staged for adapter in adapters]
        self._adapters = batch.adapters
        """The adapters of the rows that matmuls are given: the batch's, and then those of the latest `pick`."""
        self._cos, self._sin = map(to_device, np.split(rotary.rotations(batch.positions)[:, None], 2, axis=-1))
        self._attention = {spec: PagedAttention(spec, batch, block_size, to_device) for spec in model.attentions}

    def result(self) -> StepResult:
        return StepResult(self._drawn, self._routing)

    def embed(self, table: Linear) -> Tensor:
        return paddle.gather(table.weight, self._to_device(self._batch.token_ids)) * self._model.embedding_scale

    def norm(self, rows: Tensor, weight: Values) -> Tensor:
        assert isinstance(weight.spec, Norm)
        squares = (rows * rows).mean(-1, keepdim=True) + weight.spec.epsilon
        # The difference turns infinity into NaN.
        return rows * (paddle.rsqrt(squares) + (squares - squares)) * weight.values

    def linear(self, rows: Tensor, matrix: Linear, which: int | None = None, of: np.ndarray | None = None) -> Tensor:
        """`which` picks one matrix of a stack. If `rows` are only some of the batch's, `of` lists those in order."""

        def picked(tensor: Tensor) -> Tensor:
            return tensor if which is None else tensor[which]

        sums = paddle.matmul(rows, picked(matrix.weight), transpose_y=True)
        for adapter, *bounds in self._adapters:
            start, end = bounds if of is None else of.searchsorted(bounds).tolist()
            for outputs, a, b in self._updates[adapter].get(matrix.spec.lora_target, ()) if start < end else ():
                reduced = paddle.matmul(rows[start:end], picked(a), transpose_y=True)
                sums[start:end, outputs] += paddle.matmul(reduced, picked(b), transpose_y=True)
        return sums if matrix.bias is None else sums + picked(matrix.bias)

    def add_linear(self, residual: Tensor, rows: Tensor, matrix: Linear) -> Tensor:
        return residual + self.linear(rows, matrix)

    def gated_linear(self, rows: Tensor, matrix: Linear) -> Tensor:
        return _gated(self.linear(rows, matrix), matrix.spec)

    def head_linear(self, rows: Tensor, stack: Linear) -> Tensor:
        heads = enumerate(paddle.chunk(rows, stack.spec.count, axis=1))
        return paddle.concat([self.linear(inputs, stack, head) for head, inputs in heads], axis=1)

    def add_experts(
        self, residual: Tensor, rows: Tensor, logits: Tensor, shared: Tensor | None, index: int, layer: Layer
    ) -> Tensor:
        router, gate_up = self._model.router, layer["experts_gate_up"]
        assert router
        choice_bias = layer["choice_bias"].values.numpy() if router.choice_bias else None
        experts, weights = choose_experts(router, logits.numpy(), choice_bias)
        if self._routing is not None:
            self._routing[:, index] = experts
        results = []
        for expert in np.unique(experts).tolist():
            chosen = np.nonzero(experts == expert)[0].copy()
            sums = self.linear(paddle.gather(rows, self._to_device(chosen)), gate_up, expert, chosen)
            results.append(self.linear(_gated(sums, gate_up.spec), layer["experts_down"], expert, chosen))
        places = self._to_device(experts.argsort(axis=None, kind="stable").argsort())
        by_row = paddle.gather(paddle.concat(results), places).reshape([*experts.shape, -1])
        residual = residual + (by_row * self._to_device(weights[..., None])).sum(1)
        if shared is None:
            return residual
        has_gate = logits.shape[1] > router.num_experts
        return residual + (shared * paddle.nn.functional.sigmoid(logits[:, -1:]) if has_gate else shared)

    def attend(self, qkv: Tensor, index: int, layer: Layer) -> Tensor:
        spec = self._model.layers[index].attention
        assert isinstance(spec, Attention)
        sizes = [spec.num_heads] * (1 + spec.output_gate) + [spec.num_kv_heads] * 2
        *gates, queries, keys, values = paddle.split(qkv.reshape([0, -1, spec.head_dim]), sizes, axis=1)
        if spec.qk_norm:
            queries, keys = self.norm(queries, layer["query_norm"]), self.norm(keys, layer["key_norm"])
        stored, sinks = paddle.concat([self._rotate(keys, spec), values], axis=1), layer.get("sinks")
        mixed = self._attention[spec](self._rotate(queries, spec), stored, self._pools[index], sinks and sinks.values)
        return mixed * paddle.nn.functional.sigmoid(gates[0].reshape(mixed.shape)) if gates else mixed

    def attend_latent(self, queries: Tensor, latent: Tensor, index: int, layer: Layer) -> Tensor:
        spec = self._model.layers[index].attention
        assert isinstance(spec, Attention)
        turning, rest = paddle.split(latent.unsqueeze(1), [spec.rotary_dim, spec.unrotated], axis=-1)
        keys = self._rotate(paddle.concat([turning, self.norm(rest, layer["latent_norm"])], axis=-1), spec)
        queries = self._rotate(queries.reshape([0, -1, spec.head_dim]), spec)
        return self._attention[spec](queries, keys, self._pools[index], None)

    def recur(self, projected: Tensor, index: int, layer: Layer) -> Tensor:
        net = self._model.layers[index].attention
        assert isinstance(net, DeltaNet)
        results = delta_net.recur(net, layer, projected, self._pools[index], self._batch, self._to_device)
        z = projected[:, net.channels : -2 * net.num_value_heads]
        return self.norm(results, layer["state_norm"]).reshape(z.shape) * paddle.nn.functional.silu(z)

    def pick(self, rows: Tensor, draws: Draws) -> Tensor:
        self._adapters = self._batch.picked_adapters(draws)
        return paddle.gather(rows, self._to_device(draws.logit_rows))

    def draw(self, rows: Tensor, head: Linear, draws: Draws) -> None:
        self._drawn.append(sample(self.linear(rows, head).numpy(), draws))

    def _rotate(self, heads: Tensor, spec: Attention) -> Tensor:
        if not spec.rotates:
            return heads
        sizes = [spec.rotary_dim // 2] * 2 + [spec.unrotated] * bool(spec.unrotated)
        low, high, *rest = paddle.split(heads, sizes, axis=-1)
        return paddle.concat([low * self._cos - high * self._sin, high * self._cos + low * self._sin, *rest], axis=-1)


def _gated(sums: Tensor, spec: Matmul) -> Tensor:
    gate, up = paddle.chunk(sums, 2, axis=-1)
    if spec.clamp is None:
        return paddle.nn.functional.silu(gate) * up
    alpha, limit = spec.clamp
    gate = paddle.where(gate > limit, paddle.full_like(gate, limit), gate)
    return gate * paddle.nn.functional.sigmoid(alpha * gate) * (up.clip(-limit, limit) + 1)
