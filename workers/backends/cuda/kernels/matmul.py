"""The matmuls, with one matrix or with a stack of them, and the gate of an MLP."""

import triton
import triton.language as tl

from workers.backends.cuda.kernels.rows import sigmoid

REPLACE, ADD, GATE = (tl.constexpr(number) for number in range(3))
"""What a matmul does with its sums."""


@triton.jit
def matmul(
    row_count: tl.tensor,
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    target: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    ACTION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    """One tile of `source @ weight.T`. Each output has one float32 sum, which takes the inputs in order.

    A gated weight alternates gate and `up` outputs, so both halves of a pair end up in one thread.
    """
    # Programs that run together share a few tiles of rows and of the weight, which then stay in the L2 cache.
    first_row = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * TILE_ROWS
    tile = tl.program_id(1)
    rows_left = tl.load(row_count) - first_row
    if rows_left > 0:
        rows, outputs = tl.arange(0, TILE_ROWS), tl.arange(0, TILE_OUTPUTS)
        real_rows, real_outputs = rows < rows_left, tile * TILE_OUTPUTS + outputs < OUTPUTS
        source += first_row.to(tl.int64) * INPUTS
        weight += tile.to(tl.int64) * (TILE_OUTPUTS * INPUTS)
        target += first_row.to(tl.int64) * (OUTPUTS // 2 if ACTION == GATE else OUTPUTS)
        if ACTION == ADD:
            places, mask = _places(target, rows, real_rows, tile, OUTPUTS, TILE_OUTPUTS)
            sums = tl.load(places, mask, 0.0)
        else:
            sums = tl.zeros((TILE_ROWS, TILE_OUTPUTS), tl.float32)
        sums = _add_products(sums, source, rows, real_rows, weight, outputs, real_outputs, INPUTS, TILE_INPUTS)
        if HAS_BIAS:
            sums += tl.load(bias + tile * TILE_OUTPUTS + outputs, real_outputs, 0.0)[None, :]
        _store(sums, target, rows, real_rows, tile, OUTPUTS, ACTION, ALPHA, LIMIT)


@triton.jit
def stack_matmul(
    counts: tl.tensor,
    lists: tl.tensor,
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    target: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    ACTION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    COUNT: tl.constexpr,
    PADDED_COUNT: tl.constexpr,
    CAPACITY: tl.constexpr,
    SPREAD: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    """Multiply each pair in the lists of `experts.group` by its matrix. A matrix whose list is empty is not read.

    Pair p reads row `p // SPREAD` of `source`, and writes row p of `target`. The programs take the tiles in turn.
    """
    COLUMNS: tl.constexpr = (OUTPUTS + TILE_OUTPUTS - 1) // TILE_OUTPUTS
    matrices, outputs = tl.arange(0, PADDED_COUNT), tl.arange(0, TILE_OUTPUTS)
    row_tiles = (tl.load(counts + matrices, matrices < COUNT, 0) + (TILE_ROWS - 1)) // TILE_ROWS
    ends = tl.cumsum(row_tiles, 0)
    for item in range(tl.program_id(0), tl.sum(row_tiles, 0) * COLUMNS, tl.num_programs(0)):
        row_tile, tile = item // COLUMNS, item % COLUMNS
        matrix = tl.sum((ends <= row_tile).to(tl.int32), 0)
        places = (row_tile - tl.max(tl.where(ends <= row_tile, ends, 0), 0)) * TILE_ROWS + tl.arange(0, TILE_ROWS)
        real_pairs, real_outputs = places < tl.load(counts + matrix), tile * TILE_OUTPUTS + outputs < OUTPUTS
        pairs = tl.load(lists + matrix * CAPACITY + places, real_pairs, 0)
        first_output = matrix.to(tl.int64) * OUTPUTS + tile * TILE_OUTPUTS
        # The weight is the left operand, because only the right one can have as few as 16 rows on Hopper without
        # changing the instruction.
        sums = _add_products(
            tl.zeros((TILE_OUTPUTS, TILE_ROWS), tl.float32),
            weight + first_output * INPUTS,
            outputs,
            real_outputs,
            source,
            (pairs // SPREAD).to(tl.int64),
            real_pairs,
            INPUTS,
            TILE_INPUTS,
        )
        if HAS_BIAS:
            sums += tl.load(bias + first_output + outputs, real_outputs, 0.0)[:, None]
        _store(tl.trans(sums), target, pairs.to(tl.int64), real_pairs, tile, OUTPUTS, ACTION, ALPHA, LIMIT)


@triton.jit
def gate(
    row_count: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    OUTPUTS: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    SLOTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
) -> None:
    """What a matmul does for `GATE`, as a kernel of its own, so that adapters can add to the sums first."""
    rows = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    real_rows = rows < tl.load(row_count) * SLOTS
    places, mask = _places(source, rows, real_rows, tl.program_id(1), OUTPUTS, TILE_OUTPUTS)
    _store(tl.load(places, mask, 0.0), target, rows, real_rows, tl.program_id(1), OUTPUTS, GATE, ALPHA, LIMIT)


@triton.jit
def _add_products(
    sums: tl.tensor,
    left: tl.tensor,
    left_rows: tl.tensor,
    real_left: tl.tensor,
    right: tl.tensor,
    right_rows: tl.tensor,
    real_right: tl.tensor,
    INPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> tl.tensor:
    """`sums + left[left_rows] @ right[right_rows].T`."""
    inputs = tl.arange(0, TILE_INPUTS)
    for start in range(0, INPUTS, TILE_INPUTS):
        left_mask, right_mask = real_left[:, None], real_right[None, :]
        if INPUTS % TILE_INPUTS:
            left_mask = real_left[:, None] & (start + inputs < INPUTS)[None, :]
            right_mask = real_right[None, :] & (start + inputs < INPUTS)[:, None]
        lefts = tl.load(left + start + (left_rows[:, None] * INPUTS + inputs[None, :]), left_mask, 0.0)
        rights = tl.load(right + start + (right_rows[None, :] * INPUTS + inputs[:, None]), right_mask, 0.0)
        if rights.dtype == tl.float32:  # Plain TF32 would keep only 11 bits of a router's weights.
            sums = tl.dot(lefts.to(tl.float32), rights, sums, input_precision="tf32x3")
        else:
            sums = tl.dot(lefts, rights, sums)
    return sums


@triton.jit
def _store(
    sums: tl.tensor,
    target: tl.tensor,
    rows: tl.tensor,
    real_rows: tl.tensor,
    tile: tl.tensor,
    OUTPUTS: tl.constexpr,
    ACTION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    if ACTION == GATE:
        places, mask = _places(target, rows, real_rows, tile, OUTPUTS // 2, sums.shape[1] // 2)
        tl.store(places, _gated(sums, ALPHA, LIMIT).to(target.dtype.element_ty), mask)
    else:
        places, mask = _places(target, rows, real_rows, tile, OUTPUTS, sums.shape[1])
        tl.store(places, sums.to(target.dtype.element_ty), mask)


@triton.jit
def _gated(sums: tl.tensor, ALPHA: tl.constexpr, LIMIT: tl.constexpr) -> tl.tensor:
    """`ALPHA` and `LIMIT` are those of the matmul's `Clamp`, or `None`."""
    gates, ups = tl.split(tl.reshape(sums, (sums.shape[0], sums.shape[1] // 2, 2)))
    if LIMIT is None:
        gated = gates / (1 + tl.exp(-gates)) * ups
    else:
        # Unlike `tl.minimum`, a comparison lets NaN through.
        gates = tl.where(gates > LIMIT, LIMIT, gates)
        ups = tl.where(ups > LIMIT, LIMIT, tl.where(ups < -LIMIT, -LIMIT, ups))
        gated = gates * sigmoid(gates * ALPHA) * (ups + 1)
    return gated


@triton.jit
def _places(
    target: tl.tensor, rows: tl.tensor, real_rows: tl.tensor, tile: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """Where a tile of these rows' columns lies in `target`, and which of those places exist."""
    columns = (tl.arange(0, TILE) + tile * TILE)[None, :]
    return target + (rows[:, None] * WIDTH + columns), real_rows[:, None] & (columns < WIDTH)
