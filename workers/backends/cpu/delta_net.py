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
    Vector,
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

_RUN = 16
"""Up to this many tokens go through one strip after another, so that a strip stays in the first-level cache."""
_Four = tuple[Vector, Vector, Vector, Vector]
"""One row of a strip."""


def _head_sizes(key_dim: int, value_dim: int, group: int) -> tuple[int, int, int, int]:
    """A padded key, a padded value, a row of the convolution's inputs, and all the S of one key head."""
    key, value = key_dim + -key_dim % LANES, value_dim + -value_dim % STRIPS_WIDTH
    return key, value, 2 * key + group * value, group * key_dim * value


_compiled_head_sizes = kernel(_head_sizes)


def state_words(net: DeltaNet) -> int:
    *_, width, matrices = _head_sizes(net.key_dim, net.value_dim, net.group)
    return net.num_key_heads * (matrices + (net.taps - 1) * width)


def scratch_floats(net: DeltaNet) -> int:
    """What `recur` needs on each thread: a key head's S, the convolution's inputs, and a run of its outputs."""
    *_, width, matrices = _head_sizes(net.key_dim, net.value_dim, net.group)
    return matrices + (net.taps + _RUN) * width + 2 * _RUN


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
def _load(row: Floats) -> _Four:
    return load(row, 0), load(row, LANES), load(row, 2 * LANES), load(row, 3 * LANES)


@kernel
def _store(row: Floats, four: _Four) -> None:
    store(row, 0, four[0])
    store(row, LANES, four[1])
    store(row, 2 * LANES, four[2])
    store(row, 3 * LANES, four[3])


@kernel
def _times(factor: float, four: _Four) -> _Four:
    return splat(factor) * four[0], splat(factor) * four[1], splat(factor) * four[2], splat(factor) * four[3]


@kernel
def _add_times(sums: _Four, factor: float, four: _Four) -> _Four:
    x = splat(factor)
    low = multiply_add(x, four[0], sums[0]), multiply_add(x, four[1], sums[1])
    return (*low, multiply_add(x, four[2], sums[2]), multiply_add(x, four[3], sums[3]))


@kernel
def _update_strip(
    new: Floats, old: Floats, mixed: Floats, place: int, rules: Floats, count: int, sizes: tuple[int, int, int]
) -> None:
    """Take a run of tokens into one strip of S. `new` may be `old`. `rules` has each token's decay and rate.

    A token's values are at `place` in its row of `mixed`, and its results overwrite them. One pass updates the strip,
    and multiplies it by this token's query and the next one's key. Those sums have the same order wherever a run ends.
    """
    (key_dim, key_width, width), zeros = sizes, (splat(0.0), splat(0.0), splat(0.0), splat(0.0))
    recalled = zeros
    for i in range(key_dim):
        for line in range(0, STRIPS_WIDTH, LINE):
            prefetch_to_write(skip(new, i * STRIPS_WIDTH + line))
        recalled = _add_times(recalled, mixed[key_width + i], _load(skip(old, i * STRIPS_WIDTH)))
    for token in range(count):
        query, decay = skip(mixed, token * width), rules[2 * token]
        key, values = skip(query, key_width), skip(query, place)
        next_key = skip(key, width if token + 1 < count else 0)
        change = _times(rules[2 * token + 1], _add_times(_load(values), -decay, recalled))
        source, recalled, result = new if token else old, zeros, zeros
        for i in range(key_dim):
            if token == 0:  # Decoding is limited by memory, and the next strip follows this one.
                for line in range(0, STRIPS_WIDTH, LINE):
                    prefetch(skip(old, (key_dim + i) * STRIPS_WIDTH + line))
            row = _add_times(_times(decay, _load(skip(source, i * STRIPS_WIDTH))), key[i], change)
            _store(skip(new, i * STRIPS_WIDTH), row)
            result, recalled = _add_times(result, query[i], row), _add_times(recalled, next_key[i], row)
        _store(values, result)


@kernel
def _set_rule(rule: Floats, a: float, b: float, a_log: float, dt_bias: float) -> None:
    step = np.float64(a + dt_bias)
    softplus = max(step, 0.0) + math.log1p(math.exp(-abs(step)))
    rule[0], rule[1] = math.exp(-math.exp(a_log) * softplus), 1 / (1 + math.exp(-np.float64(b)))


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
    rules = skip(mixed, _RUN * width)
    own_part, state_size = skip(floats(pool), head * (matrices + tail)), key_heads * (matrices + tail)

    if ints(sources)[sequence] < 0:
        old = scratch
        for k in range(0, matrices + tail, LANES):
            store(scratch, k, splat(0.0))
    else:
        old = skip(own_part, ints(sources)[sequence] * state_size)
        put_run(recent, 0, skip(old, matrices), tail, 1)

    first, last = ints(bounds)[sequence], ints(bounds)[sequence + 1]
    while first < last:
        count = 1
        while count < min(_RUN, last - first) and ints(targets)[first + count - 1] < 0:
            count += 1
        for token in range(count):
            inputs, outputs = skip(floats(projected), (first + token) * stride), skip(mixed, token * width)
            for part in range(2 + group):
                if part < 2:
                    place, channel, size = part * key_width, (part * key_heads + head) * key_dim, key_dim
                else:
                    place, size = 2 * key_width + (part - 2) * value_width, value_dim
                    channel = 2 * key_heads * key_dim + (head * group + part - 2) * value_dim
                own = skip(outputs, place), skip(recent, place), width, skip(inputs, channel)
                _convolve(*own, skip(floats(convolution), channel), channels, taps, size)
            _set_length(outputs, key_dim, 1 / math.sqrt(key_dim))
            _set_length(skip(outputs, key_width), key_dim, 1.0)
        new, saved = scratch, ints(targets)[first + count - 1]
        if saved >= 0:
            new = skip(own_part, saved * state_size)
            put_run(new, matrices, recent, tail, 1)

        for member in range(group):
            index, place = head * group + member, 2 * key_width + member * value_width
            for token in range(count):
                b = skip(floats(projected), (first + token) * stride + channels + heads * value_dim + index)
                _set_rule(skip(rules, 2 * token), b[heads], b[0], floats(a_log)[index], floats(dt_bias)[index])
            for column in range(0, value_width, STRIPS_WIDTH):
                strip, sizes = (member * value_width + column) * key_dim, (key_dim, key_width, width)
                _update_strip(skip(new, strip), skip(old, strip), mixed, place + column, rules, count, sizes)
            for token in range(count):
                result = skip(mixed, token * width + place)
                z = skip(floats(projected), (first + token) * stride + channels + index * value_dim)
                normalise(result, result, floats(norm_weight), value_dim, real(epsilon), 1)
                for k in range(0, value_dim, LANES):
                    store(result, k, load(result, k) * (load(z, k) * sigmoid(load(z, k))))
                outputs = skip(floats(target), (first + token) * target_stride)
                put_run(outputs, index * value_dim, result, value_dim, per_word)
        old, first = new, first + count
