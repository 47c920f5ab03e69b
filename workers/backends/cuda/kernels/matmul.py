"""The matmul, and the gate of an MLP."""

import triton
import triton.language as tl

REPLACE, ADD, GATE = (tl.constexpr(number) for number in range(3))
"""What `matmul` does with its sums."""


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
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    """One tile of `source @ weight.T`. Each output has one float32 sum, which takes the inputs in order.

    A gated weight alternates gate and `up` outputs, so both halves of a pair end up in one thread.
    """
    # Programs that run together share a few tiles of rows and of the weight, which then stay in the L2 cache.
    first_row = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * TILE_ROWS
    first_output = tl.program_id(1) * TILE_OUTPUTS
    rows_left = tl.load(row_count) - first_row
    if rows_left > 0:
        rows, outputs, inputs = tl.arange(0, TILE_ROWS), tl.arange(0, TILE_OUTPUTS), tl.arange(0, TILE_INPUTS)
        real_rows = (rows < rows_left)[:, None]
        real_outputs = (first_output + outputs < OUTPUTS)[None, :]
        source += first_row.to(tl.int64) * INPUTS
        weight += first_output.to(tl.int64) * INPUTS
        if ACTION == ADD:
            places, mask = _places(target, first_row, real_rows, OUTPUTS, TILE_OUTPUTS)
            sums = tl.load(places, mask, 0.0)
        else:
            sums = tl.zeros((TILE_ROWS, TILE_OUTPUTS), tl.float32)
        for start in range(0, INPUTS, TILE_INPUTS):
            left_mask, right_mask = real_rows, real_outputs
            if INPUTS % TILE_INPUTS:
                left_mask = real_rows & (start + inputs < INPUTS)[None, :]
                right_mask = real_outputs & (start + inputs < INPUTS)[:, None]
            left = tl.load(source + start + (rows[:, None] * INPUTS + inputs[None, :]), left_mask, 0.0)
            right = tl.load(weight + start + (outputs[None, :] * INPUTS + inputs[:, None]), right_mask, 0.0)
            sums = tl.dot(left, right, sums)

        if HAS_BIAS:
            sums += tl.load(bias + first_output + outputs[None, :], real_outputs, 0.0).to(tl.float32)
        if ACTION == GATE:
            places, mask = _places(target, first_row, real_rows, OUTPUTS // 2, TILE_OUTPUTS // 2)
            tl.store(places, _gated(sums).to(target.dtype.element_ty), mask)
        else:
            places, mask = _places(target, first_row, real_rows, OUTPUTS, TILE_OUTPUTS)
            tl.store(places, sums.to(target.dtype.element_ty), mask)


@triton.jit
def gate(
    row_count: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    OUTPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
) -> None:
    """What `matmul` does for `GATE`, as a kernel of its own, so that adapters can add to the sums first."""
    first_row = tl.program_id(0) * TILE_ROWS
    real_rows = (first_row + tl.arange(0, TILE_ROWS) < tl.load(row_count))[:, None]
    places, mask = _places(source, first_row, real_rows, OUTPUTS, TILE_OUTPUTS)
    values = _gated(tl.load(places, mask, 0.0))
    places, mask = _places(target, first_row, real_rows, OUTPUTS // 2, TILE_OUTPUTS // 2)
    tl.store(places, values.to(target.dtype.element_ty), mask)


@triton.jit
def _gated(sums: tl.tensor) -> tl.tensor:
    gates, ups = tl.split(tl.reshape(sums, (sums.shape[0], sums.shape[1] // 2, 2)))
    return gates / (1 + tl.exp(-gates)) * ups


@triton.jit
def _places(
    target: tl.tensor, first_row: tl.tensor, real_rows: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """Where this program's tile lies in `target`, and which of those places exist."""
    columns = (tl.program_id(1) * TILE + tl.arange(0, TILE))[None, :]
    offsets = tl.arange(0, real_rows.shape[0])[:, None] * WIDTH + columns
    return target + first_row.to(tl.int64) * WIDTH + offsets, real_rows & (columns < WIDTH)
