"""Paged attention.

A layer's pool is [blocks, kv_heads, 2, block_size * head_dim]. Keys are stored as [head_dim, block_size] and values as
[block_size, head_dim], so both products run along vectors with no sum across lanes. A vector may reach past the end
of its row; those lanes are computed and thrown away, which is what lets any block size and head size work.

A task is one KV head of a few neighbouring rows. Rows whose tables begin with the same blocks, as the samples of a group
and the tokens of a prompt do, read those blocks once for all their queries. Each query still adds its terms in order of
position, so its bits do not depend on its neighbours.
"""

import math

import numpy as np

from workers.model.kernels.cpu.dense import normalise
from workers.model.kernels.cpu.simd import (
    Floats,
    Ints,
    doubles,
    exp,
    floats,
    ints,
    kernel,
    lane_max,
    lane_sum,
    larger,
    load,
    skip,
    splat,
    store,
)
from workers.model.kernels.cpu.target import LANES, STRIP_ROWS, STRIPS
from workers.model.kernels.cpu.tiles import add_strips, new_offsets, new_tile

_WIDTH = STRIPS * LANES
_LINE = 16
"""float32 values in a cache line."""
_MOST_ROWS, _MOST_QUERIES = 8, 64
"""Of a task. Beyond these, a block is read seldom enough and the scores only crowd the cache."""

_Blocks = tuple[Floats, int, int, int]
"""One head's keys or values: where block 0 starts, the distance between blocks, the block size and the head size."""
_Places = tuple[Ints, Ints, int]
"""A batch's positions and tables, and the address of its blocks."""
_Stretch = tuple[Ints, int, int, int]
"""Some positions of a table: it, the first one's block, the end, and the offset of the block that is read after."""


@kernel
def _rotate(head: Floats, head_dim: int, rotation: Floats, norm_weight: int, epsilon: float) -> None:
    if norm_weight:
        normalise(head, head, floats(norm_weight), head_dim, epsilon)
    half = head_dim // 2
    whole = half - half % LANES
    for k in range(0, whole, LANES):
        lows, highs, cosines, sines = load(head, k), load(head, half + k), load(rotation, k), load(rotation, half + k)
        store(head, k, lows * cosines - highs * sines)
        store(head, half + k, highs * cosines + lows * sines)
    for k in range(whole, half):
        low, high, cosine, sine = head[k], head[half + k], rotation[k], rotation[half + k]
        head[k], head[half + k] = low * cosine - high * sine, high * cosine + low * sine


@kernel
def rotate_and_store(
    task: int,
    qkv: int,
    stride: int,
    rows: int,
    positions: int,
    tables: int,
    blocks: int,
    pool: int,
    block_size: int,
    kv_heads: int,
    group: int,
    head_dim: int,
    rotations: int,
    query_norm: int,
    key_norm: int,
    epsilon: int,
) -> None:
    head, row = task // rows, task % rows
    heads, rotation = skip(floats(qkv), row * stride), skip(floats(rotations), row * head_dim)
    for query in range(head * group, (head + 1) * group):
        _rotate(skip(heads, query * head_dim), head_dim, rotation, query_norm, doubles(epsilon)[0])
    key = skip(heads, (kv_heads * group + head) * head_dim)
    value = skip(key, kv_heads * head_dim)
    _rotate(key, head_dim, rotation, key_norm, doubles(epsilon)[0])

    position = ints(positions)[row]
    block, slot = ints(blocks)[ints(tables)[row] + position // block_size], position % block_size
    keys = skip(floats(pool), (block * kv_heads + head) * 2 * block_size * head_dim)
    values = skip(keys, (block_size + slot) * head_dim)
    for k in range(head_dim):
        keys[k * block_size + slot] = key[k]
        values[k] = value[k]


@kernel
def _clear(tile: Floats, count: int) -> None:
    for k in range(0, count * _WIDTH, LANES):
        store(tile, k, splat(0.0))


@kernel
def _score(scores: Floats, stride: int, queries: Floats, count: int, stretch: _Stretch, keys: _Blocks) -> None:
    table, index, length, following = stretch
    base, block_stride, block_size, head_dim = keys
    tile, offsets, targets = new_tile(), new_offsets(), new_offsets()
    slot, started = 0, False
    while not started or targets[STRIPS] < length:  # Each turn finds the strips of the next, to prefetch them.
        for strip in range(STRIPS):
            offsets[strip], targets[strip] = offsets[STRIPS + strip], targets[STRIPS + strip]
            position = index * block_size + slot
            offsets[STRIPS + strip] = table[index] * block_stride + slot if position < length else following
            targets[STRIPS + strip] = min(position, length)
            slot += LANES
            if slot >= block_size:
                index, slot = index + 1, 0
        for first in range(0, count if started else 0, STRIP_ROWS):
            some = min(STRIP_ROWS, count - first)
            _clear(tile, some)
            add_strips(tile, some, skip(queries, first * head_dim), head_dim, head_dim, base, offsets, block_size)
            for query in range(some):
                for strip in range(STRIPS):  # in order, so that each overwrites the spare lanes of the one before
                    vector = load(tile, query * _WIDTH + strip * LANES)
                    store(scores, (first + query) * stride + targets[strip], vector)
        started = True


@kernel
def _exponentiate(scores: Floats, length: int, scale: float) -> float:
    """A softmax in place but for its division; returns the divisor."""
    store(scores, length, splat(-np.inf))
    peaks = splat(-np.inf)
    for k in range(0, length, LANES):
        peaks = larger(peaks, load(scores, k))
    peak, sums = splat(lane_max(peaks)), splat(0.0)
    for k in range(0, length, LANES):
        weights = exp((load(scores, k) - peak) * splat(scale))
        store(scores, k, weights)
        sums = sums + weights
    total: float = lane_sum(sums)
    return total


@kernel
def _mix(
    sums: Floats, height: int, scores: Floats, stride: int, count: int, stretch: _Stretch, values: _Blocks
) -> None:
    """Adds the weighted values to `count` rows of `sums[head_dim / _WIDTH, height, _WIDTH]`."""
    table, first_block, length, following = stretch
    base, block_stride, block_size, head_dim = values
    offsets, end = new_offsets(), (length + block_size - 1) // block_size
    for index in range(first_block, end):
        start, ahead = index * block_size, table[index + 1] * block_stride if index + 1 < end else following
        depth = min(block_size, length - start)
        for column in range(0, head_dim, _WIDTH):
            for strip in range(STRIPS):
                offsets[strip] = table[index] * block_stride + column + strip * LANES
                offsets[STRIPS + strip] = ahead + column + strip * LANES
            for first in range(0, count, STRIP_ROWS):
                tile, weights = skip(sums, column * height + first * _WIDTH), skip(scores, first * stride + start)
                add_strips(tile, min(STRIP_ROWS, count - first), weights, stride, depth, base, offsets, head_dim)


@kernel
def _divide(outputs: Floats, sums: Floats, height: int, head_dim: int, total: float) -> None:
    whole = head_dim - head_dim % LANES
    for k in range(0, whole, LANES):
        store(outputs, k, load(sums, k // _WIDTH * _WIDTH * height + k % _WIDTH) / splat(total))
    for k in range(whole, head_dim):
        outputs[k] = sums[k // _WIDTH * _WIDTH * height + k % _WIDTH] / total


@kernel
def _neighbours(row: int, end: int, places: _Places, block_size: int) -> tuple[int, int]:
    """How many rows from `row` on should attend together, and how many whole blocks they share."""
    positions, tables, blocks = places
    table, count, shared = ints(blocks + 8 * tables[row]), 1, (positions[row] + 1) // block_size
    for other in range(row + 1, end):
        common, most = 0, min(shared, (positions[other] + 1) // block_size)
        while common < most and table[common] == ints(blocks)[tables[other] + common]:
            common += 1
        if common * count <= shared * (count - 1):  # The reads saved with the other row, and without it.
            break
        count, shared = count + 1, common
    return count, shared


@kernel
def _stretch(row: int, own: int, together: int, shared: int, places: _Places, keys: _Blocks) -> _Stretch:
    """What row `row + own` has beyond the shared blocks, or those blocks themselves if `own` is -1."""
    (positions, tables, blocks), (_, block_stride, block_size, _) = places, keys
    after = row + min(own + 1, together - 1)
    following = ints(blocks)[tables[after] + min(shared, positions[after] // block_size)] * block_stride
    if own < 0:
        return ints(blocks + 8 * tables[row]), 0, shared * block_size, following
    return ints(blocks + 8 * tables[row + own]), shared, positions[row + own] + 1, following


@kernel
def attend(
    task: int,
    scratch: Floats,
    qkv: int,
    stride: int,
    rows: int,
    positions: int,
    tables: int,
    blocks: int,
    pool: int,
    block_size: int,
    kv_heads: int,
    group: int,
    head_dim: int,
    target: int,
    target_stride: int,
    span: int = 1,
) -> None:
    """`span` is the number of rows in a task."""
    span = max(span, 1)
    head, part = divmod(task, (rows + span - 1) // span)
    row, end = part * span, min((part + 1) * span, rows)
    block_floats = block_size * head_dim
    keys = (skip(floats(pool), 2 * head * block_floats), 2 * kv_heads * block_floats, block_size, head_dim)
    values = (skip(keys[0], block_floats), keys[1], block_size, head_dim)
    columns = (head_dim + _WIDTH - 1) // _WIDTH
    places = (ints(positions), ints(tables), blocks)
    while row < end:
        together, shared = _neighbours(row, end, places, block_size)
        count, lasts, longest = together * group, ints(positions + 8 * row), 0
        sums = scratch
        queries = skip(sums, count * columns * _WIDTH)
        totals = skip(queries, count * columns * _WIDTH)
        scores = skip(totals, (count // _LINE + 1) * _LINE)
        for own in range(together):
            longest = max(longest, lasts[own] + 1)
            source = skip(floats(qkv), (row + own) * stride + head * group * head_dim)
            for k in range(0, group * head_dim, LANES):
                store(queries, own * group * head_dim + k, load(source, k))
        apart = ((longest // _LINE + 2) | 1) * _LINE

        for own in range(-1, together):
            first, some = (0, count) if own < 0 else (own * group, group)
            stretch = _stretch(row, own, together, shared, places, keys)
            _score(skip(scores, first * apart), apart, skip(queries, first * head_dim), some, stretch, keys)
        for query in range(count):
            length = lasts[query // group] + 1
            totals[query] = _exponentiate(skip(scores, query * apart), length, 1 / math.sqrt(head_dim))
        _clear(sums, count * columns)
        for own in range(-1, together):
            first, some = (0, count) if own < 0 else (own * group, group)
            stretch = _stretch(row, own, together, shared, places, keys)
            _mix(skip(sums, first * _WIDTH), count, skip(scores, first * apart), apart, some, stretch, values)
        for query in range(count):
            outputs = (row + query // group) * target_stride + (head * group + query % group) * head_dim
            _divide(skip(floats(target), outputs), skip(sums, query * _WIDTH), count, head_dim, totals[query])
        row += together


def rows_per_task(rows: int, kv_heads: int, group: int, threads: int) -> int:
    """As many as leave each thread a task and a half."""
    return max(1, min(_MOST_ROWS, _MOST_QUERIES // group, 2 * rows * kv_heads // (3 * threads)))


def scratch_floats(longest: int, queries: int = _MOST_QUERIES, head_dim: int = 256) -> int:
    """What `attend` needs on each thread."""
    return _LINE + queries * (2 * (head_dim + _WIDTH) + 1 + longest + 3 * _LINE)
