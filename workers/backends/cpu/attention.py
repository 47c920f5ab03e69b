"""Paged attention over the pool that kv.py describes.

A task is one KV head of a few neighbouring rows. Rows whose tables begin with the same blocks, as the samples of a
group and the tokens of a prompt do, read those blocks once for all their queries. Each query still adds its terms in
order of position, so its bits do not depend on its neighbours.

A vector may reach past the end of its row. Those lanes are computed and thrown away, which is what lets any block size
and head size work.
"""

import math

import numpy as np

from workers.backends.cpu.pairs import put, put_one
from workers.backends.cpu.rows import put_run, sigmoid
from workers.backends.cpu.simd import (
    Floats,
    Ints,
    address_of,
    exp,
    floats,
    ints,
    kernel,
    lane_max,
    lane_sum,
    larger,
    load,
    prefetch,
    real,
    skip,
    splat,
    store,
)
from workers.backends.cpu.strips import add_values, multiply_keys, new_integers
from workers.backends.cpu.target import LANES, LINE, SLOWEST_PACE, STRIP_ROWS, STRIPS
from workers.backends.cpu.target import STRIPS_WIDTH as _WIDTH

_MOST_ROWS, _MOST_QUERIES = 8, 64
"""A task takes at most this many rows and queries. More would save few reads, and their scores would fill the cache."""
NO_WINDOW = 1 << 62
_MIXED_POSITIONS = 64
"""Values are read about this many positions at a time, which stay in the first-level cache for all the queries."""
_MOST_AHEAD = 1 << 16
"""Prefetching runs at most this many words ahead of reading."""

_Shape = tuple[int, int, int]
"""The block size, the head size, and the values in a word."""
_BatchArrays = tuple[Ints, Ints, int]
"""A batch's positions and tables, and the address of its blocks."""
_Reads = tuple[Floats, int, int, Ints]
"""What a task reads: the pool, the address and length of a list of offsets in it, and how far prefetching has got.

The list has the keys of the shared blocks, then those of each row's own blocks, and then the values in the same order.
"""
_Scores = tuple[Floats, int, int, int]
"""Some queries' scores for a run of positions: the first, the stride, and the numbers of queries and positions."""


@kernel
def _pace(tiles: int) -> int:
    """How many words to prefetch for each term of a sum, when this many tiles of queries read the same blocks.

    Prefetching is faster than reading, so it builds a lead for the blocks that only one row reads. But prefetches that
    come faster than memory answers them stall the core, so the pace falls as the number of tiles grows.
    """
    return max(LINE // ((tiles + 1) // 2), SLOWEST_PACE)


@kernel
def _ahead(reads: _Reads, unread: int, words: int, shape: _Shape) -> Floats:
    """Where the next tile should prefetch its `words` from. `unread` is the first entry of the list that is not in use.

    If there is nothing to fetch, that is a block which is in use, and so in the cache.
    """
    (pool, offsets, length, fetched), (block_size, head_dim, per_word) = reads, shape
    entry, done = (fetched[0], fetched[1]) if fetched[0] >= unread else (unread, 0)
    block_words = block_size * head_dim >> (per_word - 1)
    if entry >= length or (entry - unread) * block_words > _MOST_AHEAD:
        return skip(pool, ints(offsets)[unread - 1])
    further = done + words
    fetched[0], fetched[1] = (entry, further) if further < block_words else (entry + 1, 0)
    return skip(pool, ints(offsets)[entry] + done)


@kernel
def _score(scores: _Scores, queries: Floats, reads: _Reads, entry: int, shape: _Shape) -> int:
    """Multiply the queries by the keys from `entry` of the list on. Returns the entry after the last that it read."""
    (first, stride, count, length), (pool, listed, _, _), (block_size, head_dim, per_word) = scores, reads, shape
    offsets, positions = new_integers(), new_integers()
    tiles, terms = (count + STRIP_ROWS - 1) // STRIP_ROWS, head_dim >> (per_word - 1)
    start = slot = 0
    unread, pace = entry, _pace(tiles)
    while start + slot < length:
        for strip in range(STRIPS):  # Each strip's scores overwrite the spare lanes of the one before it.
            if start + slot < length:
                offsets[strip], positions[strip], unread = ints(listed)[entry] + slot, start + slot, entry + 1
                slot += LANES
                if slot >= block_size:
                    entry, start, slot = entry + 1, start + block_size, 0
            else:
                offsets[strip], positions[strip] = offsets[0], length
        query = 0
        for done in range(tiles):
            some = (count - query) // (tiles - done)
            ahead = _ahead(reads, unread, terms * pace, shape), _ahead(reads, unread, terms * pace, shape)
            target, source = skip(first, query * stride), skip(queries, query * terms)
            multiply_keys(
                target, stride, positions, source, some, terms, per_word, pool, offsets, block_size, ahead, pace
            )
            query += some
    return unread


@kernel
def _exponentiate(
    scores: Floats, seen: tuple[int, int, int], scale: float, sink: float, reads: _Reads, entry: int, shape: _Shape
) -> float:
    """Take a softmax in place, without its final division, and return the divisor.

    `seen` has the first and the end of the scores that count, and how far the others must become zeros. Vectors are
    counted from the first, so the sum does not depend on where the task began to read. The values from `entry` of
    the list on are needed next, and are prefetched meanwhile.
    """
    (block_size, head_dim, per_word), (first, length, padded) = shape, seen
    lines = min(length // LANES * 2, block_size * head_dim // LINE >> (per_word - 1))
    ahead = _ahead(reads, entry, lines * LINE, shape)
    store(scores, length, splat(-np.inf))
    peaks = splat(-np.inf)
    for k in range(first, length, LANES):
        peaks = larger(peaks, load(scores, k))
    peak, sums = lane_max(peaks), splat(0.0)
    for k in range(first, length, LANES):
        weights = exp((load(scores, k) - splat(peak)) * splat(scale))
        put(scores, k, weights, per_word)
        line = (k - first) // LANES * 2
        if line < lines:
            prefetch(skip(ahead, line * LINE))
            prefetch(skip(ahead, (line + 1) * LINE))
        sums = sums + weights
    for k in range(length, max(padded, length + per_word - 1), LANES):
        put(scores, k, splat(0.0), per_word)
    for k in range(first):
        put_one(scores, k, 0.0, per_word)
    total: float = lane_sum(sums) + (math.exp(sink - peak * scale) if sink > -np.inf else 0.0)
    return total


@kernel
def _mix(sums: Floats, height: int, weights: _Scores, reads: _Reads, entry: int, shape: _Shape) -> int:
    """Add the weighted values to the queries' rows of `sums[head_dim / _WIDTH, height, _WIDTH]`, as `_score` reads."""
    (first, stride, count, length), (pool, listed, _, _), (block_size, head_dim, per_word) = weights, reads, shape
    tiles, block_terms = (count + STRIP_ROWS - 1) // STRIP_ROWS, block_size >> (per_word - 1)
    all_terms, at_once = (length + per_word - 1) >> (per_word - 1), max(_MIXED_POSITIONS // block_size, 1) * block_terms
    pace = _pace(tiles)
    for start in range(0, all_terms, at_once):
        terms, offsets, query = min(at_once, all_terms - start), ints(listed + 8 * entry), 0
        entry += (terms + block_terms - 1) // block_terms
        for done in range(tiles):
            some, source = (count - query) // (tiles - done), skip(first, query * stride + start)
            for column in range(0, head_dim, _WIDTH):
                tile, values = skip(sums, column * height + query * _WIDTH), skip(pool, column)
                ahead = _ahead(reads, entry, terms * pace, shape), _ahead(reads, entry, terms * pace, shape)
                add_values(
                    tile, source, stride, some, terms, per_word, values, offsets, block_terms, head_dim, ahead, pace
                )
            query += some
    return entry


@kernel
def _divide(outputs: Floats, first: int, sums: Floats, height: int, total: float, gates: int, shape: _Shape) -> None:
    """`gates` is the address of the row's output gates, or 0."""
    _, head_dim, per_word = shape
    for k in range(0, head_dim, LANES):
        own = skip(sums, k // _WIDTH * _WIDTH * height + k % _WIDTH)
        mixed = load(own, 0) / splat(total)
        store(own, 0, mixed * sigmoid(load(floats(gates), first + k)) if gates else mixed)
        put_run(outputs, first + k, own, min(head_dim - k, LANES), per_word)


@kernel
def _neighbours(row: int, end: int, arrays: _BatchArrays, block_size: int, window: int) -> tuple[int, int]:
    """How many rows from `row` on should attend together, and how many positions they share.

    The rows of one sequence share all its positions, and each gives no weight to those after its own. Different
    sequences share only while their windows still reach their starts.
    """
    positions, tables, blocks = arrays
    table, count, shared = ints(blocks + 8 * tables[row]), 1, (positions[row] + 1) // block_size
    while row + count < end and tables[row + count] == tables[row]:
        count += 1
    for other in range(row + 1, end if count == 1 else row):
        common, most = 0, min(shared, (positions[other] + 1) // block_size)
        while (
            max(positions[row], positions[other]) < window
            and common < most
            and table[common] == ints(blocks)[tables[other] + common]
        ):
            common += 1
        if common * count <= shared * (count - 1):  # Adding the row would not increase the reads that are saved.
            break
        count, shared = count + 1, common
    last = row + count - 1
    return count, positions[last] + 1 if tables[last] == tables[row] else shared * block_size


@kernel
def _segment(part: int, lasts: Ints, together: int, base: int, shared: int) -> tuple[int, int, int, int]:
    """Part 0 is the context that the rows share, and part r + 1 is the rest of row r's context.

    Returns its first row, its number of rows, its first position counted from `base`, and its number of positions.
    """
    if part == 0:
        return 0, together, 0, shared - base
    return part - 1, 1, shared - base, max(lasts[part - 1] + 1 - shared, 0)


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
    per_word: int,
    span: int,
    target: int,
    target_stride: int,
    scale: int,
    window: int,
    sinks: int,
    gates: int,
) -> None:
    """`span` is the number of rows in a task. Tasks are in the order of their rows, as a matmul's bands are."""
    piece, head = divmod(task, kv_heads)
    row, end = piece * span, min((piece + 1) * span, rows)
    shape, terms = (block_size, head_dim, per_word), head_dim // per_word
    padded_dim, fetched = head_dim + -head_dim % _WIDTH, new_integers()
    while row < end:
        together, shared = _neighbours(row, end, (ints(positions), ints(tables), blocks), block_size, window)
        base = max(ints(positions)[row] + 1 - window, 0) // block_size * block_size
        count, lasts, longest = together * group, ints(positions + 8 * row), 0
        sums = scratch
        queries = skip(sums, count * padded_dim)
        totals = skip(queries, count * padded_dim)
        scores = skip(totals, (count // LINE + 1) * LINE)
        for own in range(together):
            longest = max(longest, lasts[own] + 1 - base)
            source = skip(floats(qkv), (row + own) * stride + head * group * head_dim)
            for k in range(0, group * head_dim, LANES):
                put(queries, own * group * head_dim + k, load(source, k), per_word)
        apart = ((longest // LINE + 2) | 1) * LINE

        offsets, listed = address_of(skip(scores, count * apart)), 0
        for part in range(together + 1):
            own, _, start, length = _segment(part, lasts, together, base, shared)
            table = ints(blocks + 8 * (ints(tables)[row + own] + (base + start) // block_size))
            for index in range((length + block_size - 1) // block_size):
                ints(offsets)[listed] = (table[index] * kv_heads + head) * 2 * block_size * terms
                listed += 1
        for index in range(listed):
            ints(offsets)[listed + index] = ints(offsets)[index] + block_size * terms
        reads, entry = (floats(pool), offsets, 2 * listed, fetched), 0
        fetched[0] = fetched[1] = 0

        for part in range(together + 1):
            own, some, start, length = _segment(part, lasts, together, base, shared)
            run = (skip(scores, own * group * apart + start), apart, some * group, length)
            entry = _score(run, skip(queries, own * group * terms), reads, entry, shape)
        for query in range(count):
            length = lasts[query // group] + 1
            seen = (max(length - window, 0) - base, length - base, shared - base)
            sink = floats(sinks)[head * group + query % group] if sinks else -np.inf
            totals[query] = _exponentiate(skip(scores, query * apart), seen, real(scale), sink, reads, entry, shape)

        for k in range(0, count * padded_dim, LANES):
            store(sums, k, splat(0.0))
        for part in range(together + 1):
            own, some, start, length = _segment(part, lasts, together, base, shared)
            run = (skip(scores, own * group * apart + start // per_word), apart, some * group, length)
            entry = _mix(skip(sums, own * group * _WIDTH), count, run, reads, entry, shape)
        for query in range(count):
            outputs = skip(floats(target), (row + query // group) * target_stride)
            first = (head * group + query % group) * head_dim
            own_gates = gates + 4 * (row + query // group) * stride if gates else 0
            _divide(outputs, first, skip(sums, query * _WIDTH), count, totals[query], own_gates, shape)
        row += together


def rows_per_task(rows: int, kv_heads: int, group: int, threads: int) -> int:
    """Rows are grouped so that every thread still gets about 1.5 tasks."""
    return max(1, min(_MOST_ROWS, _MOST_QUERIES // group, 2 * rows * kv_heads // (3 * threads)))


def scratch_floats(longest: int, queries: int, head_dim: int) -> int:
    """What `attend` needs on each thread, for a task of this many queries: sums, queries, scores and its reads."""
    return LINE + queries * (2 * (head_dim + _WIDTH) + 1 + 5 * longest + 3 * LINE)
