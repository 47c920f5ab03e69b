"""Paged attention, with one kernel for decoding and for prefill.

The pool is [blocks, layers, kv_heads, 2, block_size, head_dim], with keys before values. A kernel is given the address
of its layer in block 0, and `BLOCK_STRIDE` values lie between two blocks.

A query's context is divided into splits of `SPLIT` positions. Each split's softmax is computed on its own, and the
splits are then folded together in order. In a long prefill one program computes and folds them all. In decoding and in
a short tail, each split has a program of its own and `finish` folds them. Both use `_fold`, and folding with an empty
result changes no bit, so a query's result is the same either way.
"""

import triton
import triton.language as tl

from workers.backends.cuda.kernels.rows import norm_scale

_EMPTY = tl.constexpr(-1e30)
"""The peak score of a result that has seen no key. Minus infinity would give NaN when two such results meet."""


@triton.jit
def rotate_and_store(
    row_count: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    block_tables: tl.tensor,
    rotations: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    qkv: tl.tensor,
    pool: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    HAS_NORM: tl.constexpr,
    EPSILON: tl.constexpr,
    ROTATES: tl.constexpr,
    TILE_HEADS: tl.constexpr,
) -> None:
    """Normalise and rotate queries in place, and keys on their way into the pool. Values are only stored."""
    HALF: tl.constexpr = HEAD_DIM // 2
    index = (tl.program_id(0) * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None]
    row, head = index // (HEADS + 2 * KV_HEADS), index % (HEADS + 2 * KV_HEADS)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    real, dims = row < tl.load(row_count), tl.arange(0, PADDED // 2)[None, :]
    mask = real & (dims < HALF)
    in_qkv = qkv + index.to(tl.int64) * HEAD_DIM + dims
    low, high = tl.load(in_qkv, mask, 0.0).to(tl.float32), tl.load(in_qkv + HALF, mask, 0.0).to(tl.float32)

    if HAS_NORM:
        scale = norm_scale(tl.sum(low * low + high * high, 1) / HEAD_DIM + EPSILON)[:, None]
        low = tl.where(is_value, low, low * scale * _norm_weight(query_norm, key_norm, is_query, dims, dims < HALF))
        high_weight = _norm_weight(query_norm, key_norm, is_query, HALF + dims, dims < HALF)
        high = tl.where(is_value, high, high * scale * high_weight)
    position = tl.load(positions + row, real, 0)
    if ROTATES:
        rotation = rotations + position * HEAD_DIM + dims
        cos, sin = tl.load(rotation, mask & ~is_value, 1.0), tl.load(rotation + HALF, mask & ~is_value, 0.0)
        low, high = low * cos - high * sin, high * cos + low * sin
    new_low, new_high = low.to(qkv.dtype.element_ty), high.to(qkv.dtype.element_ty)

    tl.store(in_qkv, new_low, mask & is_query)
    tl.store(in_qkv + HALF, new_high, mask & is_query)
    block = tl.load(block_tables + tl.load(table_starts + row, real, 0) + position // BLOCK_SIZE, real, 0)
    page = tl.where(is_value, 2 * (head - HEADS - KV_HEADS) + 1, 2 * (head - HEADS))
    in_pool = pool + block.to(tl.int64) * BLOCK_STRIDE + (page * BLOCK_SIZE + position % BLOCK_SIZE) * HEAD_DIM + dims
    tl.store(in_pool, new_low, mask & ~is_query)
    tl.store(in_pool + HALF, new_high, mask & ~is_query)


@triton.jit
def _norm_weight(
    query_norm: tl.tensor, key_norm: tl.tensor, is_query: tl.tensor, dims: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    for_queries = tl.load(query_norm + dims, mask, 0.0).to(tl.float32)
    return tl.where(is_query, for_queries, tl.load(key_norm + dims, mask, 0.0).to(tl.float32))


@triton.jit
def _fold(
    peak: tl.tensor, total: tl.tensor, sums: tl.tensor, peak_2: tl.tensor, total_2: tl.tensor, sums_2: tl.tensor
) -> tl.tensor:
    """Join two partial results. Each is a peak score, a sum of weights relative to it, and the weighted values."""
    new_peak = tl.maximum(peak, peak_2)
    scale, scale_2 = tl.exp2(peak - new_peak), tl.exp2(peak_2 - new_peak)
    return new_peak, total * scale + total_2 * scale_2, sums * scale[:, None] + sums_2 * scale_2[:, None]


@triton.jit
def _empty(ROWS: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    return tl.full((ROWS,), _EMPTY, tl.float32), tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, PADDED), tl.float32)


@triton.jit
def _task_queries(task: tl.tensor, kv_head: tl.tensor, GROUP: tl.constexpr, TILE_QUERIES: tl.constexpr) -> tl.tensor:
    """For each place in the tile: whether it holds a query, and that query's row and head."""
    lanes = tl.program_id(2) * TILE_QUERIES + tl.arange(0, TILE_QUERIES)
    query = tl.load(task, volatile=True) + lanes
    return lanes < tl.load(task + 1, volatile=True), query // GROUP, kv_head * GROUP + query % GROUP


@triton.jit
def attend(
    task_range: tl.tensor,
    tasks: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    block_tables: tl.tensor,
    first_partials: tl.tensor,
    qkv: tl.tensor,
    pool: tl.tensor,
    partial_sums: tl.tensor,
    partial_totals: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    SCALE: tl.constexpr,
    SPLIT: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    """Compute partial results for one KV head. `SCALE` includes the factor that turns exp into exp2.

    That head's queries are numbered row by row. A task is four numbers: its first query, how many it has, its first
    split and the split after its last. Its queries belong to one sequence, or to neighbours that share that split.
    The grid's axes are KV heads, programs that take the tasks in turn, and the tiles of a task.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, dims = tl.program_id(0), tl.arange(0, PADDED)[None, :]
    pool += kv_head * (2 * BLOCK_SIZE * HEAD_DIM)
    skipped = tl.program_id(2) * TILE_QUERIES
    for task in range(tl.load(task_range) + tl.program_id(1), tl.load(task_range + 1), tl.num_programs(1)):
        first, count = tl.load(tasks + 4 * task), tl.load(tasks + 4 * task + 1)
        first_split, end_split = tl.load(tasks + 4 * task + 2), tl.load(tasks + 4 * task + 3)
        real, row, head = _task_queries(tasks + 4 * task, kv_head, GROUP, TILE_QUERIES)
        position = tl.load(positions + row, real, 0)
        last_position = tl.load(positions + (first + tl.minimum(count, skipped + TILE_QUERIES) - 1) // GROUP)
        length = tl.where(skipped < count, tl.minimum(last_position + 1, end_split * SPLIT), 0)
        table = block_tables + tl.load(table_starts + first // GROUP)
        in_qkv = qkv + (row * (HEADS + 2 * KV_HEADS) + head).to(tl.int64)[:, None] * HEAD_DIM + dims
        queries = tl.load(in_qkv, real[:, None] & (dims < HEAD_DIM), 0.0)

        all_peak, all_total, all_sums = _empty(TILE_QUERIES, PADDED)
        for split_start in range(first_split * SPLIT, length, SPLIT):
            peak, total, sums = _empty(TILE_QUERIES, PADDED)
            for start in range(split_start, tl.minimum(split_start + SPLIT, length), TILE_KEYS):
                key = start + tl.arange(0, TILE_KEYS)
                block = tl.load(table + key // BLOCK_SIZE, key < length, 0)
                in_pool = pool + (block.to(tl.int64) * BLOCK_STRIDE + key % BLOCK_SIZE * HEAD_DIM)[:, None] + dims
                # A slot that was never written may hold NaN, which even a weight of zero would spread.
                written = (key < length)[:, None] & (dims < HEAD_DIM)
                scores = tl.dot(queries, tl.trans(tl.load(in_pool, written, 0.0))) * SCALE
                scores = tl.where(key[None, :] <= position[:, None], scores, float("-inf"))
                new_peak = tl.maximum(peak, tl.max(scores, 1))
                weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
                values = tl.load(in_pool + BLOCK_SIZE * HEAD_DIM, written, 0.0)
                sums = tl.dot(weights.to(values.dtype), values, sums * decay[:, None])
                peak, total = new_peak, total * decay + tl.sum(weights, 1)
            all_peak, all_total, all_sums = _fold(all_peak, all_total, all_sums, peak, total, sums)

        # The task is read again, since keeping these through the loop would take more registers than there are.
        real, row, head = _task_queries(tasks + 4 * task, kv_head, GROUP, TILE_QUERIES)
        partial = (tl.load(first_partials + row, real, 0) + first_split) * HEADS + head
        tl.store(partial_totals + 2 * partial, all_peak, real)
        tl.store(partial_totals + 2 * partial + 1, all_total, real)
        tl.store(partial_sums + partial.to(tl.int64)[:, None] * PADDED + dims, all_sums, real[:, None])


@triton.jit
def finish(
    row_count: tl.tensor,
    first_partials: tl.tensor,
    partial_sums: tl.tensor,
    partial_totals: tl.tensor,
    target: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_STAGES: tl.constexpr,
) -> None:
    """Fold each query's partial results in order, and divide. Row r has those from `first_partials[r]` to the next."""
    index, dims = tl.program_id(0) * TILE_HEADS + tl.arange(0, TILE_HEADS), tl.arange(0, PADDED)[None, :]
    row, head = index // HEADS, index % HEADS
    real = row < tl.load(row_count)
    first = tl.load(first_partials + row, real, 0)
    count = tl.load(first_partials + row + 1, real, 0) - first
    peak, total, sums = _empty(TILE_HEADS, PADDED)
    for part in tl.range(tl.max(count, 0), num_stages=TILE_STAGES):
        partial, present = (first + part) * HEADS + head, part < count
        part_peak = tl.load(partial_totals + 2 * partial, present, _EMPTY)
        part_total = tl.load(partial_totals + 2 * partial + 1, present, 0.0)
        part_sums = tl.load(partial_sums + partial.to(tl.int64)[:, None] * PADDED + dims, present[:, None], 0.0)
        peak, total, sums = _fold(peak, total, sums, part_peak, part_total, part_sums)
    attended = (sums / total[:, None]).to(target.dtype.element_ty)
    tl.store(target + index.to(tl.int64)[:, None] * HEAD_DIM + dims, attended, real[:, None] & (dims < HEAD_DIM))
