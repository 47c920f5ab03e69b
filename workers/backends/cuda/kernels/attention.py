"""Paged attention, with one kernel for decoding and for prefill.

`rotation.py` gives the pool's layout. In latent attention a head has `LEAD` rotated values and then the latent, which
is also the value. The two parts are padded separately. In other attention `LEAD` is 0.

A query's context is divided into splits of `SPLIT` positions. Each split's softmax is computed on its own, and the
splits are then folded together in order. In a long prefill one program computes and folds them all. In decoding and in
a short tail, each split has a program of its own and `finish` folds them. Both use `_fold`, and folding with an empty
result changes no bit, so a query's result is the same either way. For that reason too, a window may skip the
splits and the tiles of keys that lie behind it, so long as the others keep their boundaries.
"""

import math

import triton
import triton.language as tl

from workers.backends.cuda.kernels.rows import sigmoid

_EMPTY = tl.constexpr(-1e30)
"""The peak score of a result that has seen no key. Minus infinity would give NaN when two such results meet."""
_LOG2_E = tl.constexpr(math.log2(math.e))
_LAST_POSITION = tl.constexpr(2**31 - 1)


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
    split_partials: tl.tensor,
    all_queries: tl.tensor,
    pool: tl.tensor,
    partial_sums: tl.tensor,
    partial_totals: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    ROW_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    LEAD: tl.constexpr,
    PADDED_LEAD: tl.constexpr,
    PADDED: tl.constexpr,
    SLICE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    SPLIT: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    """Compute partial results for one KV head. `SCALE` includes the factor that turns exp into exp2.

    That head's queries are numbered row by row. A task is four numbers: its first query, how many it has, its first
    split and the split after its last. Its queries belong to one sequence, or to neighbours that share that split.
    Row r's result goes to partial `split_partials[r]` plus the first split.

    The sums of a wide head do not fit in the registers, so a program takes only `SLICE` of the values. The grid's axes
    are the slices of each KV head, programs that take the tasks in turn, and the tiles of a task.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    SLICES: tl.constexpr = PADDED // SLICE
    WIDTH: tl.constexpr = HEAD_DIM - LEAD
    TO_VALUES: tl.constexpr = LEAD if LEAD else BLOCK_SIZE * HEAD_DIM
    kv_head, dims = tl.program_id(0) // SLICES, tl.arange(0, PADDED)[None, :]
    value_dims = tl.program_id(0) % SLICES * SLICE + tl.arange(0, SLICE)[None, :]
    lead_dims = tl.arange(0, PADDED_LEAD)[None, :]
    pool += kv_head * (2 * BLOCK_SIZE * HEAD_DIM)
    skipped = tl.program_id(2) * TILE_QUERIES
    for task in range(tl.load(task_range) + tl.program_id(1), tl.load(task_range + 1), tl.num_programs(1)):
        first, count = tl.load(tasks + 4 * task), tl.load(tasks + 4 * task + 1)
        first_split, end_split = tl.load(tasks + 4 * task + 2), tl.load(tasks + 4 * task + 3)
        real, row, head = _task_queries(tasks + 4 * task, kv_head, GROUP, TILE_QUERIES)
        position = tl.load(positions + row, real, 0)
        last_position = tl.load(positions + (first + tl.minimum(count, skipped + TILE_QUERIES) - 1) // GROUP)
        length = tl.where(skipped < count, tl.minimum(last_position + 1, end_split * SPLIT), 0)
        earliest = first_split * SPLIT
        if WINDOW:
            earliest = tl.maximum(earliest, tl.min(tl.where(real, position, _LAST_POSITION), 0) - (WINDOW - 1))
        table = block_tables + tl.load(table_starts + first // GROUP)
        in_queries = all_queries + (row * ROW_HEADS + head).to(tl.int64)[:, None] * HEAD_DIM
        queries = tl.load(in_queries + LEAD + dims, real[:, None] & (dims < WIDTH), 0.0)
        if LEAD:
            lead_queries = tl.load(in_queries + lead_dims, real[:, None] & (lead_dims < LEAD), 0.0)

        all_peak, all_total, all_sums = _empty(TILE_QUERIES, SLICE)
        for split_start in range(earliest // SPLIT * SPLIT, length, SPLIT):
            peak, total, sums = _empty(TILE_QUERIES, SLICE)
            first_key = tl.maximum(split_start, earliest // TILE_KEYS * TILE_KEYS) if WINDOW else split_start
            for start in range(first_key, tl.minimum(split_start + SPLIT, length), TILE_KEYS):
                key = start + tl.arange(0, TILE_KEYS)
                # A slot that was never written, or has been freed, may hold NaN. Even a weight of zero would spread it.
                held = key < length
                if WINDOW:
                    held &= key >= earliest
                block = tl.load(table + key // BLOCK_SIZE, held, 0)
                in_pool = pool + (block.to(tl.int64) * BLOCK_STRIDE + key % BLOCK_SIZE * HEAD_DIM)[:, None]
                scores = tl.dot(queries, tl.trans(tl.load(in_pool + LEAD + dims, held[:, None] & (dims < WIDTH), 0.0)))
                if LEAD:
                    lead_keys = tl.load(in_pool + lead_dims, held[:, None] & (lead_dims < LEAD), 0.0)
                    scores = tl.dot(lead_queries, tl.trans(lead_keys), scores)
                seen = key[None, :] <= position[:, None]
                if WINDOW:
                    seen &= key[None, :] > position[:, None] - WINDOW
                scores = tl.where(seen, scores * SCALE, float("-inf"))
                new_peak = tl.maximum(peak, tl.max(scores, 1))
                weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
                values = tl.load(in_pool + TO_VALUES + value_dims, held[:, None] & (value_dims < WIDTH), 0.0)
                sums = tl.dot(weights.to(values.dtype), values, sums * decay[:, None])
                peak, total = new_peak, total * decay + tl.sum(weights, 1)
            all_peak, all_total, all_sums = _fold(all_peak, all_total, all_sums, peak, total, sums)

        # The task is read again, since keeping these through the loop would take more registers than there are.
        real, row, head = _task_queries(tasks + 4 * task, kv_head, GROUP, TILE_QUERIES)
        partial = (tl.load(split_partials + row, real, 0) + first_split) * HEADS + head
        if tl.program_id(0) % SLICES == 0:
            tl.store(partial_totals + 2 * partial, all_peak, real)
            tl.store(partial_totals + 2 * partial + 1, all_total, real)
        tl.store(partial_sums + partial.to(tl.int64)[:, None] * PADDED + value_dims, all_sums, real[:, None])


@triton.jit
def finish(
    row_count: tl.tensor,
    first_partials: tl.tensor,
    partial_sums: tl.tensor,
    partial_totals: tl.tensor,
    sinks: tl.tensor,
    gates: tl.tensor,
    target: tl.tensor,
    HEADS: tl.constexpr,
    ROW_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    LEAD: tl.constexpr,
    PADDED_LEAD: tl.constexpr,
    PADDED: tl.constexpr,
    SLICE: tl.constexpr,
    HAS_SINKS: tl.constexpr,
    HAS_GATES: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_STAGES: tl.constexpr,
) -> None:
    """Fold each query's partial results in order, and divide. Row r has those from `first_partials[r]` to the next."""
    index = tl.program_id(0) * TILE_HEADS + tl.arange(0, TILE_HEADS)
    row, head, dims = index // HEADS, index % HEADS, tl.program_id(1) * SLICE + tl.arange(0, SLICE)[None, :]
    real = row < tl.load(row_count)
    first = tl.load(first_partials + row, real, 0)
    count = tl.load(first_partials + row + 1, real, 0) - first
    peak, total, sums = _empty(TILE_HEADS, SLICE)
    for part in tl.range(tl.max(count, 0), num_stages=TILE_STAGES):
        partial, present = (first + part) * HEADS + head, part < count
        part_peak = tl.load(partial_totals + 2 * partial, present, _EMPTY)
        part_total = tl.load(partial_totals + 2 * partial + 1, present, 0.0)
        part_sums = tl.load(partial_sums + partial.to(tl.int64)[:, None] * PADDED + dims, present[:, None], 0.0)
        peak, total, sums = _fold(peak, total, sums, part_peak, part_total, part_sums)
    if HAS_SINKS:  # A sink comes last, since a prefill has folded its splits already.
        _, zeros, no_sums = _empty(TILE_HEADS, SLICE)
        peak, total, sums = _fold(peak, total, sums, tl.load(sinks + head) * _LOG2_E, zeros + 1, no_sums)
    attended, mask = sums / total[:, None], real[:, None] & (dims < HEAD_DIM - LEAD)
    if HAS_GATES:
        in_gates = gates + (row * ROW_HEADS + head).to(tl.int64)[:, None] * HEAD_DIM + dims
        attended *= sigmoid(tl.load(in_gates, mask, 0.0).to(tl.float32))
    in_target = target + index.to(tl.int64)[:, None] * HEAD_DIM
    tl.store(in_target + LEAD + dims, attended.to(target.dtype.element_ty), mask)
    if LEAD:
        lead_dims, zero = tl.arange(0, PADDED_LEAD)[None, :], tl.zeros((), tl.float32).to(target.dtype.element_ty)
        tl.store(in_target + lead_dims, zero, real[:, None] & (lead_dims < LEAD) & (tl.program_id(1) == 0))
