"""Adds each row's LoRA update to a matmul's result: `shrink` multiplies by A, and `expand` by B.

A task is up to `TILE_ROWS` neighbouring rows with one adapter: its first row, its number of rows and the adapter's
address. An adapter begins with a table that has `MOST_MODULES` entries for each LoRA target, one for each
adapted module. The tiles never change, so a row's bits do not depend on the rest of its task.
"""

import triton
import triton.language as tl

MOST_MODULES, MOST_RANKS = 3, 128
ENTRY = ("rank", "a", "b", "outputs", "first_column")
"""The int64 fields of an entry. A spare entry has rank 0. `a` and `b` are offsets in bytes from the adapter's start."""
PADDING = 8
"""A is [rank, inputs]. B is [rank, outputs], and each of its rows is padded to a multiple of this."""

_MOST_MODULES, _MOST_RANKS, _PADDING = (tl.constexpr(number) for number in (MOST_MODULES, MOST_RANKS, PADDING))
_ENTRY_SIZE = tl.constexpr(len(ENTRY))
_RANK, _A, _B, _OUTPUTS, _FIRST_COLUMN = (tl.constexpr(number) for number in range(len(ENTRY)))


@triton.jit
def shrink(
    task_count: tl.tensor,
    tasks: tl.tensor,
    lora_target: tl.tensor,
    source: tl.tensor,
    reduced: tl.tensor,
    INPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_RANKS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    """`reduced` is [rows, `MOST_MODULES`, `MOST_RANKS`]. The grid's axes are tasks, tiles of ranks and modules."""
    rows, inputs = tl.arange(0, TILE_ROWS)[:, None], tl.arange(0, TILE_INPUTS)
    ranks = tl.program_id(1) * TILE_RANKS + tl.arange(0, TILE_RANKS)[None, :]
    for task in range(tl.program_id(0), tl.load(task_count), tl.num_programs(0)):
        first_row, row_count, adapter, entry = _read_task(tasks, task, lora_target)
        rank = tl.load(entry + _RANK).to(tl.int32)
        if tl.program_id(1) * TILE_RANKS < rank:
            a, x = _array_at(adapter + tl.load(entry + _A), source), source + first_row * INPUTS
            sums = tl.zeros((TILE_ROWS, TILE_RANKS), tl.float32)
            for start in range(0, INPUTS, TILE_INPUTS):
                left_mask, right_mask = rows < row_count, ranks < rank
                if INPUTS % TILE_INPUTS:
                    left_mask &= (start + inputs < INPUTS)[None, :]
                    right_mask &= (start + inputs < INPUTS)[:, None]
                left = tl.load(x + start + (rows * INPUTS + inputs[None, :]), left_mask, 0.0)
                right = tl.load(a + start + (ranks * INPUTS + inputs[:, None]), right_mask, 0.0)
                sums = tl.dot(left, right, sums)
            tl.store(
                _reduced_at(reduced, first_row + rows) + ranks, sums.to(reduced.dtype.element_ty), rows < row_count
            )


@triton.jit
def expand(
    task_count: tl.tensor,
    tasks: tl.tensor,
    lora_target: tl.tensor,
    reduced: tl.tensor,
    target: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_RANKS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
) -> None:
    """A module's outputs lie `STRIDE` columns apart in `target`. The grid's axes are tasks, outputs and modules."""
    rows, ranks = tl.arange(0, TILE_ROWS)[:, None], tl.arange(0, TILE_RANKS)
    outputs = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[None, :]
    for task in range(tl.program_id(0), tl.load(task_count), tl.num_programs(0)):
        first_row, row_count, adapter, entry = _read_task(tasks, task, lora_target)
        rank, output_count = tl.load(entry + _RANK).to(tl.int32), tl.load(entry + _OUTPUTS).to(tl.int32)
        if tl.program_id(1) * TILE_OUTPUTS < output_count:
            b, padded = _array_at(adapter + tl.load(entry + _B), reduced), tl.cdiv(output_count, _PADDING) * _PADDING
            sums = tl.zeros((TILE_ROWS, TILE_OUTPUTS), tl.float32)
            # `shrink` has written whole tiles of ranks, with zeros beyond the last.
            for start in range(0, rank, TILE_RANKS):
                left = tl.load(_reduced_at(reduced, first_row + rows) + start + ranks[None, :], rows < row_count, 0.0)
                taken = start + ranks[:, None]
                right = tl.load(b + taken * padded + outputs, (taken < rank) & (outputs < padded), 0.0)
                sums = tl.dot(left, right, sums)
            places = target + (first_row * WIDTH + tl.load(entry + _FIRST_COLUMN)) + (rows * WIDTH + outputs * STRIDE)
            mask = (rows < row_count) & (outputs < output_count)
            tl.store(places, (tl.load(places, mask, 0.0).to(tl.float32) + sums).to(target.dtype.element_ty), mask)


@triton.jit
def _read_task(tasks: tl.tensor, task: tl.tensor, lora_target: tl.tensor) -> tl.tensor:
    """Its first row, its number of rows, its adapter's address, and that adapter's entry for this program's module."""
    fields = tasks + 3 * task
    adapter = tl.load(fields + 2)
    entry = (
        adapter.to(tl.pointer_type(tl.int64)) + (tl.load(lora_target) * _MOST_MODULES + tl.program_id(2)) * _ENTRY_SIZE
    )
    return tl.load(fields), tl.load(fields + 1).to(tl.int32), adapter, entry


@triton.jit
def _array_at(address: tl.tensor, like: tl.tensor) -> tl.tensor:
    return tl.multiple_of(address.to(tl.pointer_type(like.dtype.element_ty)), 16)


@triton.jit
def _reduced_at(reduced: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return reduced + (rows * _MOST_MODULES + tl.program_id(2)) * _MOST_RANKS
