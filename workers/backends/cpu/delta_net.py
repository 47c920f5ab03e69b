"""The kernel of a gated delta net. A task takes one sequence's rows through one key head and its value heads.

A state has a part for each key head. That has each value head's S in strips of [key_dim, STRIPS_WIDTH], and then the
convolution's last inputs. A row of those has the query, the key and the values, each padded to whole vectors or strips.
Padding holds whatever lay beside the real channels, and never reaches a result.
"""

import math

import numpy as np

from orchestrator.checkpoints.delta_net import L2_EPSILON, DeltaNet
from workers.backends.cpu.rows import normalise, put_run, sigmoid, sum_of_squares
from workers.backends.cpu.simd import (
    Floats,
    floats,
    ints,
    kernel,
    load,
    multiply_add,
    prefetch,
    prefetch_to_write,
    real,
    skip,
    splat,
    store,
)
from workers.backends.cpu.target import LANES, LINE, STRIPS_WIDTH


def _head_sizes(key_dim: int, value_dim: int, group: int) -> tuple[int, int, int, int]:
    """A padded key, a padded value, a row of the convolution's inputs, and all the S of one key head."""
    key, value = key_dim + -key_dim % LANES, value_dim + -value_dim % STRIPS_WIDTH
    return key, value, 2 * key + group * value, group * key_dim * value


_compiled_head_sizes = kernel(_head_sizes)


def state_words(net: DeltaNet) -> int:
    *_, width, matrices = _head_sizes(net.key_dim, net.value_dim, net.group)
    return net.num_key_heads * (matrices + (net.taps - 1) * width)


def scratch_floats(net: DeltaNet) -> int:
    """What `recur` needs on each thread: a key head's S, the convolution's inputs and outputs, and a result."""
    *_, width, matrices = _head_sizes(net.key_dim, net.value_dim, net.group)
    return matrices + (net.taps + 2) * width


@kernel
def _convolve(
    target: Floats, recent: Floats, width: int, inputs: Floats, weights: Floats, channels: int, taps: int, size: int
) -> None:
    """Convolve `size` channels and apply SiLU. `recent` has the earlier inputs, and moves on by one token."""
    for k in range(0, size, LANES):
        store(recent, (taps - 1) * width + k, load(inputs, k))
        total = load(recent, k) * load(weights, k)
        for tap in range(1, taps):
            earlier = load(recent, tap * width + k)
            store(recent, (tap - 1) * width + k, earlier)
            total = multiply_add(earlier, load(weights, tap * channels + k), total)
        store(target, k, total * sigmoid(total))


@kernel
def _set_length(vector: Floats, size: int, length: float) -> None:
    scale = splat(length / math.sqrt(sum_of_squares(vector, size) + L2_EPSILON))
    for k in range(0, size, LANES):
        store(vector, k, load(vector, k) * scale)


@kernel
def _update_strip(
    result: Floats, new: Floats, old: Floats, query: Floats, key: Floats, value: Floats, rule: tuple[float, float, int]
) -> None:
    """Take a token into one strip of S. `new` may be `old`. The four vectors of a strip are written out by name."""
    decay, rate, key_dim = splat(rule[0]), splat(rule[1]), rule[2]
    a = b = c = d = splat(0.0)
    for i in range(key_dim):
        row, factor = skip(old, i * STRIPS_WIDTH), splat(key[i])
        for line in range(0, STRIPS_WIDTH, LINE):
            prefetch_to_write(skip(new, i * STRIPS_WIDTH + line))
        a, b = multiply_add(factor, load(row, 0), a), multiply_add(factor, load(row, LANES), b)
        c, d = multiply_add(factor, load(row, 2 * LANES), c), multiply_add(factor, load(row, 3 * LANES), d)
    change_a, change_b = rate * (load(value, 0) - decay * a), rate * (load(value, LANES) - decay * b)
    change_c, change_d = rate * (load(value, 2 * LANES) - decay * c), rate * (load(value, 3 * LANES) - decay * d)

    a = b = c = d = splat(0.0)
    for i in range(key_dim):
        row, target, factor = skip(old, i * STRIPS_WIDTH), skip(new, i * STRIPS_WIDTH), splat(key[i])
        for line in range(0, STRIPS_WIDTH, LINE):  # Decoding is limited by memory, and the next strip follows this one.
            prefetch(skip(row, key_dim * STRIPS_WIDTH + line))
        store(target, 0, multiply_add(factor, change_a, decay * load(row, 0)))
        store(target, LANES, multiply_add(factor, change_b, decay * load(row, LANES)))
        store(target, 2 * LANES, multiply_add(factor, change_c, decay * load(row, 2 * LANES)))
        store(target, 3 * LANES, multiply_add(factor, change_d, decay * load(row, 3 * LANES)))
        factor = splat(query[i])
        a, b = multiply_add(factor, load(target, 0), a), multiply_add(factor, load(target, LANES), b)
        c, d = multiply_add(factor, load(target, 2 * LANES), c), multiply_add(factor, load(target, 3 * LANES), d)
    store(result, 0, a)
    store(result, LANES, b)
    store(result, 2 * LANES, c)
    store(result, 3 * LANES, d)


@kernel
def recur(
    task: int,
    scratch: Floats,
    projected: int,
    stride: int,
    target: int,
    target_stride: int,
    bounds: int,
    sources: int,
    targets: int,
    pool: int,
    key_heads: int,
    group: int,
    key_dim: int,
    value_dim: int,
    taps: int,
    convolution: int,
    a_log: int,
    dt_bias: int,
    norm_weight: int,
    epsilon: int,
    per_word: int,
) -> None:
    """`bounds`, `sources` and `targets` are the batch's. A state that no row saves lives only in the scratch memory."""
    sequence, head = divmod(task, key_heads)
    key_width, value_width, width, matrices = _compiled_head_sizes(key_dim, value_dim, group)
    tail, heads = (taps - 1) * width, key_heads * group
    channels = 2 * key_heads * key_dim + heads * value_dim
    recent = skip(scratch, matrices)
    mixed = skip(recent, taps * width)
    result = skip(mixed, width)
    own_part, state_size = skip(floats(pool), head * (matrices + tail)), key_heads * (matrices + tail)

    if ints(sources)[sequence] < 0:
        old = scratch
        for k in range(0, matrices + tail, LANES):
            store(scratch, k, splat(0.0))
    else:
        old = skip(own_part, ints(sources)[sequence] * state_size)
        put_run(recent, 0, skip(old, matrices), tail, 1)

    for row in range(ints(bounds)[sequence], ints(bounds)[sequence + 1]):
        inputs, new = skip(floats(projected), row * stride), scratch
        for part in range(2 + group):
            if part < 2:
                place, channel, size = part * key_width, (part * key_heads + head) * key_dim, key_dim
            else:
                place, size = 2 * key_width + (part - 2) * value_width, value_dim
                channel = 2 * key_heads * key_dim + (head * group + part - 2) * value_dim
            weights = skip(floats(convolution), channel)
            own = skip(mixed, place), skip(recent, place), width
            _convolve(*own, skip(inputs, channel), weights, channels, taps, size)
        query, key = mixed, skip(mixed, key_width)
        _set_length(query, key_dim, 1 / math.sqrt(key_dim))
        _set_length(key, key_dim, 1.0)
        if ints(targets)[row] >= 0:
            new = skip(own_part, ints(targets)[row] * state_size)
            put_run(new, matrices, recent, tail, 1)

        gates = skip(inputs, channels + heads * value_dim)
        for member in range(group):
            index, values = head * group + member, skip(mixed, 2 * key_width + member * value_width)
            step = np.float64(gates[heads + index] + floats(dt_bias)[index])
            softplus = max(step, 0.0) + math.log1p(math.exp(-abs(step)))
            decay = math.exp(-math.exp(floats(a_log)[index]) * softplus)
            rule = decay, 1 / (1 + math.exp(-np.float64(gates[index]))), key_dim
            for column in range(0, value_width, STRIPS_WIDTH):
                strip = (member * value_width + column) * key_dim
                states = skip(new, strip), skip(old, strip)
                _update_strip(skip(result, column), *states, query, key, skip(values, column), rule)
            normalise(result, result, floats(norm_weight), value_dim, real(epsilon), 1)
            for k in range(0, value_dim, LANES):
                z = load(inputs, channels + index * value_dim + k)
                store(result, k, load(result, k) * (z * sigmoid(z)))
            put_run(skip(floats(target), row * target_stride), index * value_dim, result, value_dim, per_word)
        old = new
