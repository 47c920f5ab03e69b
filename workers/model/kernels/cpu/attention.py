"""Paged attention.

A layer's pool is [blocks, kv_heads, 2, block_size * head_dim]. Keys are stored as [head_dim, block_size] and values as
[block_size, head_dim], so both products run along vectors with no sum across lanes. A vector may reach past the end
of its row; those lanes are computed and thrown away, which is what lets any block size and head size work.

A task is one KV head of one row. Tasks go head by head, so the samples of a group follow one another on one thread and
find their shared prefix in its cache.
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
def _score(
    scores: Floats,
    stride: int,
    queries: Floats,
    count: int,
    length: int,
    keys: Floats,
    table: Ints,
    block_stride: int,
    block_size: int,
    head_dim: int,
) -> None:
    tile, offsets, targets = new_tile(), new_offsets(), new_offsets()
    index = slot = 0
    while index * block_size + slot < length:
        for strip in range(STRIPS):
            position = index * block_size + slot
            offsets[strip] = table[index] * block_stride + slot if position < length else offsets[0]
            targets[strip] = min(position, length)
            slot += LANES
            if slot >= block_size:
                index, slot = index + 1, 0
        _clear(tile, count)
        add_strips(tile, count, queries, head_dim, head_dim, keys, offsets, block_size)
        for query in range(count):
            for strip in range(STRIPS):  # in order, so that each overwrites the spare lanes of the one before
                store(scores, query * stride + targets[strip], load(tile, query * _WIDTH + strip * LANES))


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
) -> None:
    head, row = task // rows, task % rows
    length, table = ints(positions)[row] + 1, ints(blocks + 8 * ints(tables)[row])
    keys = skip(floats(pool), head * 2 * block_size * head_dim)
    values, block_stride = skip(keys, block_size * head_dim), kv_heads * 2 * block_size * head_dim
    totals, scores, score_stride = scratch, skip(scratch, 2 * LANES), (length // LANES + 2) * LANES
    tile, offsets = new_tile(), new_offsets()
    for first in range(head * group, (head + 1) * group, STRIP_ROWS):
        count = min(STRIP_ROWS, (head + 1) * group - first)
        queries = skip(floats(qkv), row * stride + first * head_dim)
        _score(scores, score_stride, queries, count, length, keys, table, block_stride, block_size, head_dim)
        for query in range(count):
            totals[query] = _exponentiate(skip(scores, query * score_stride), length, 1 / math.sqrt(head_dim))

        for column in range(0, head_dim, _WIDTH):
            _clear(tile, count)
            for index in range((length + block_size - 1) // block_size):
                for strip in range(STRIPS):
                    offsets[strip] = table[index] * block_stride + column + strip * LANES
                start = index * block_size
                depth = min(block_size, length - start)
                add_strips(tile, count, skip(scores, start), score_stride, depth, values, offsets, head_dim)
            for query in range(count):
                outputs = skip(floats(target), row * target_stride + (first + query) * head_dim + column)
                for k in range(min(_WIDTH, head_dim - column)):
                    outputs[k] = tile[query * _WIDTH + k] / totals[query]


def scratch_floats(longest: int) -> int:
    """What `attend` needs on each thread."""
    return 2 * LANES + STRIP_ROWS * (longest + 2 * LANES)
