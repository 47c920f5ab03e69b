"""A gated delta net with stock operators. A state has every head's S, and then the convolution's last inputs."""

import numpy as np

from orchestrator.checkpoints.delta_net import L2_EPSILON, DeltaNet
from workers.backends.paddle_tensors import Tensor, paddle
from workers.backends.portable.attention import ToDevice
from workers.model.batch import NO_STATE, Batch
from workers.model.weights import Layer


def recur(net: DeltaNet, layer: Layer, projected: Tensor, pool: Tensor, batch: Batch, to_device: ToDevice) -> Tensor:
    """Return `query @ S` as [rows, heads, value_dim]. Round i takes row i of every sequence that has so many."""
    functional, heads = paddle.nn.functional, net.num_value_heads
    inputs, _, b, a = paddle.split(projected, [net.channels, -1, heads, heads], axis=1)
    decays = paddle.exp(-paddle.exp(layer["a_log"].values) * functional.softplus(a + layer["dt_bias"].values))
    rates, taps = functional.sigmoid(b), layer["convolution"].values.reshape([net.taps, -1])

    counts = np.diff(batch.bounds)
    order = np.argsort(-counts, kind="stable")  # The sequences that are left are then always the first ones.
    sources, size = batch.state_sources[order], heads * net.key_dim * net.value_dim
    saved = paddle.gather(pool, to_device(np.maximum(sources, 0)))
    saved = paddle.where(to_device(sources[:, None] == NO_STATE), paddle.zeros_like(saved), saved)
    state, tail = saved[:, :size].reshape([0, heads, net.key_dim, -1]), saved[:, size:]
    results, places = [], []
    for offset in range(counts.max()):
        places.append(rows := batch.bounds[order[counts[order] > offset]] + offset)
        left, picked = len(rows), to_device(rows)
        recent = paddle.concat([tail[:left], paddle.gather(inputs, picked)], axis=1)
        mixed, tail = functional.silu((recent.reshape([left, net.taps, -1]) * taps).sum(1)), recent[:, net.channels :]
        paired, value = paddle.split(mixed, [-1, heads * net.value_dim], axis=1)
        paired = paired.reshape([left, -1, 1, net.key_dim])
        paired = paired * paddle.rsqrt((paired * paired).sum(-1, keepdim=True) + L2_EPSILON)
        query, key = paddle.chunk(paired.repeat_interleave(net.group, axis=1), 2, axis=1)
        decay, rate = (paddle.gather(values, picked).reshape([left, heads, 1, 1]) for values in (decays, rates))
        state = state[:left] * decay
        change = rate * (value.reshape([left, heads, 1, -1]) - paddle.matmul(key, state))
        state = state + key.reshape([left, heads, -1, 1]) * change
        results.append(paddle.matmul(query * net.key_dim**-0.5, state).squeeze(2))
        if len(kept := np.flatnonzero(batch.state_targets[rows] != NO_STATE)):
            whole = paddle.gather(paddle.concat([state.reshape([left, -1]), tail], axis=1), to_device(kept))
            paddle.scatter_(pool, to_device(batch.state_targets[rows[kept]]), whole)
    return paddle.gather(paddle.concat(results), to_device(np.concatenate(places).argsort()))
