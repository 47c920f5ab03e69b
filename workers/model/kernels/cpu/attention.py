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
    prefetch,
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
def _fetch(start: Floats, first: int, end: int) -> None:
    for k in range(first, end, _LINE):
        prefetch(skip(start, k))


@kernel
def _score(
    scores: Floats, stride: int, queries: Floats, count: int, index: int, length: int, table: Ints, keys: _Blocks
) -> None:
    """For the positions from the start of block `index` up to `length`."""
    base, block_stride, block_size, head_dim = keys
    tile, offsets, targets = new_tile(), new_offsets(), new_offsets()
    tiles = (count + STRIP_ROWS - 1) // STRIP_ROWS
    pace = (_WIDTH * head_dim + tiles - 1) // tiles
    slot = 0
    while index * block_size + slot < length:
        for strip in range(STRIPS):
            position = index * block_size + slot
            offsets[strip] = table[index] * block_stride + slot if position < length else offsets[0]
            targets[strip] = min(position, length)
            slot += LANES
            if slot >= block_size:
                index, slot = index + 1, 0
        ahead = skip(base, table[min(index, (length - 1) // block_size)] * block_stride + slot * head_dim)
        for done in range(tiles):
            first, some = done * STRIP_ROWS, min(STRIP_ROWS, count - done * STRIP_ROWS)
            _fetch(ahead, done * pace, (done + 1) * pace)
            _clear(tile, some)
            add_strips(tile, some, skip(queries, first * head_dim), head_dim, head_dim, base, offsets, block_size)
            for query in range(some):
                for strip in range(STRIPS):  # in order, so that each overwrites the spare lanes of the one before
                    vector = load(tile, query * _WIDTH + strip * LANES)
                    store(scores, (first + query) * stride + targets[strip], vector)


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
    sums: Floats,
    height: int,
    scores: Floats,
    stride: int,
    count: int,
    first_block: int,
    length: int,
    table: Ints,
    values: _Blocks,
) -> None:
    """Adds the same positions' values, weighted, to `count` rows of `sums[head_dim / _WIDTH, height, _WIDTH]`."""
    base, block_stride, block_size, head_dim = values
    offsets, last = new_offsets(), (length - 1) // block_size
    pace = (block_size * _WIDTH + count - 1) // count
    for index in range(first_block, last + 1):
        start, ahead = index * block_size, skip(base, table[min(index + 1, last)] * block_stride)
        depth = min(block_size, length - start)
        for column in range(0, head_dim, _WIDTH):
            for strip in range(STRIPS):
                offsets[strip] = table[index] * block_stride + column + strip * LANES
            for first in range(0, count, STRIP_ROWS):
                some = min(STRIP_ROWS, count - first)
                _fetch(skip(ahead, column * block_size), first * pace, (first + some) * pace)
                tile, weights = skip(sums, column * height + first * _WIDTH), skip(scores, first * stride + start)
                add_strips(tile, some, weights, stride, depth, base, offsets, head_dim)


@kernel
def _neighbours(row: int, end: int, positions: Ints, tables: Ints, blocks: Ints, block_size: int) -> tuple[int, int]:
    """How many rows from `row` on should attend together, and how many whole blocks they share."""
    count, shared = 1, (positions[row] + 1) // block_size
    for other in range(row + 1, end):
        common, most = 0, min(shared, (positions[other] + 1) // block_size)
        while common < most and blocks[tables[row] + common] == blocks[tables[other] + common]:
            common += 1
        if common * count <= shared * (count - 1):  # The reads saved with the other row, and without it.
            break
        count, shared = count + 1, common
    return count, shared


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
    while row < end:
        together, shared = _neighbours(row, end, ints(positions), ints(tables), ints(blocks), block_size)
        count, lengths, longest = together * group, ints(positions + 8 * row), 0
        sums = scratch
        queries = skip(sums, count * columns * _WIDTH)
        totals = skip(queries, count * columns * _WIDTH)
        scores = skip(totals, (count // _LINE + 1) * _LINE)
        for own in range(together):
            longest = max(longest, lengths[own] + 1)
            source = skip(floats(qkv), (row + own) * stride + head * group * head_dim)
            for k in range(0, group * head_dim, LANES):
                store(queries, own * group * head_dim + k, load(source, k))
        score_stride = (longest // _LINE + 2 | 1) * _LINE

        table = ints(blocks + 8 * ints(tables)[row])
        _score(scores, score_stride, queries, count, np.int64(0), shared * block_size, table, keys)
        for own in range(together):
            first, length, own_table = own * group, lengths[own] + 1, ints(blocks + 8 * ints(tables)[row + own])
            own_scores, own_queries = skip(scores, first * score_stride), skip(queries, first * head_dim)
            _score(own_scores, score_stride, own_queries, group, shared, length, own_table, keys)
            for query in range(first, first + group):
                totals[query] = _exponentiate(skip(scores, query * score_stride), length, 1 / math.sqrt(head_dim))

        _clear(sums, count * columns)
        _mix(sums, count, scores, score_stride, count, np.int64(0), shared * block_size, table, values)
        for own in range(together):
            first, length, own_table = own * group, lengths[own] + 1, ints(blocks + 8 * ints(tables)[row + own])
            own_sums, own_scores = skip(sums, first * _WIDTH), skip(scores, first * score_stride)
            _mix(own_sums, count, own_scores, score_stride, group, shared, length, own_table, values)
            for query in range(group):
                outputs = skip(floats(target), (row + own) * target_stride + (head * group + query) * head_dim)
                for column in range(0, head_dim, _WIDTH):
                    for k in range(min(_WIDTH, head_dim - column)):
                        outputs[column + k] = own_sums[column * count + query * _WIDTH + k] / totals[first + query]
        row += together


def rows_per_task(rows: int, kv_heads: int, group: int, threads: int) -> int:
    """As many as leave each thread a task and a half."""
    return max(1, min(_MOST_ROWS, _MOST_QUERIES // group, 2 * rows * kv_heads // (3 * threads)))


def scratch_floats(longest: int, queries: int = _MOST_QUERIES, head_dim: int = 256) -> int:
    """What `attend` needs on each thread."""
    return _LINE + queries * (2 * (head_dim + _WIDTH) + 1 + longest + 3 * _LINE)
