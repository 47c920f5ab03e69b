"""Adds each row's LoRA update to a matmul's result: `shrink` multiplies by A, and `expand` by B.

A task is up to `TILE_ROWS` neighbouring rows with one adapter: its first row, its number of rows, the adapter's address
and 0. For a stack it is a part of one of the lists of `experts.group` instead, and ends with that list's matrix.
An adapter begins with a table that has `MOST_MODULES` entries for each LoRA target, one for each adapted module.

A has few rows and many inputs, so `shrink` divides the inputs into pieces that each have a program, and `expand` adds
the pieces in order. They follow from the matmul's shape alone, so a row's bits do not depend on the rest of its batch.
"""

import triton
import triton.language as tl

from orchestrator.checkpoints.weight_specs import Matmul
from workers.model.adapters import MOST_MODULES

MOST_RANKS = 128
ENTRY = ("rank", "a", "b", "outputs", "first_column")
"""The int64 fields of an entry. A spare entry has rank 0. `a` and `b` are offsets in bytes from the adapter's start."""
PADDING = 8
"""A is [rank, inputs]. B is [rank, outputs], with zeros at both ends so that it starts and ends at a multiple of this
among the matmul's outputs. Where two modules alternate, `first_column` is 0 or 1. A stack has an A and a B for each
matrix."""

_MOST_MODULES, _MOST_RANKS, _PADDING = (tl.constexpr(number) for number in (MOST_MODULES, MOST_RANKS, PADDING))
_ENTRY_SIZE = tl.constexpr(len(ENTRY))
_RANK, _A, _B, _OUTPUTS, _FIRST_COLUMN = (tl.constexpr(number) for number in range(len(ENTRY)))


def pieces(spec: Matmul) -> tuple[int, int]:
    """How many pieces a matmul's inputs are divided into, and their length. A stack has enough tasks with one."""
    length = 256 * -(-spec.inputs // (256 if spec.count else 8 * 256))
    return -(-spec.inputs // length), length


@triton.jit
def list_tasks(
    run_count: tl.tensor,
    runs: tl.tensor,
    list_ends: tl.tensor,
    task_count: tl.tensor,
    tasks: tl.tensor,
    COUNT: tl.constexpr,
    PADDED_COUNT: tl.constexpr,
    CAPACITY: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> None:
    """Make a stack's tasks, in one program. A run is a first row, the row after the last, and an adapter's address.

    A list is in the order of the rows, so a run's pairs are neighbours in it.
    """
    matrices, total = tl.arange(0, PADDED_COUNT), tl.zeros((), tl.int32)
    exists, lists = matrices < COUNT, matrices * CAPACITY
    for run in range(tl.load(run_count)):
        first_row, end_row = tl.load(runs + 3 * run), tl.load(runs + 3 * run + 1)
        first = tl.load(list_ends + lists + first_row - 1, exists & (first_row > 0), 0)
        count = tl.load(list_ends + lists + end_row - 1, exists, 0) - first
        tiles = (count + (TILE_ROWS - 1)) // TILE_ROWS
        first_task = total + tl.cumsum(tiles, 0) - tiles
        for tile in range(tl.max(tiles, 0)):
            fields = tasks + 4 * (first_task + tile)
            tl.store(fields, lists + first + tile * TILE_ROWS, tile < tiles)
            tl.store(fields + 1, tl.minimum(count - tile * TILE_ROWS, TILE_ROWS), tile < tiles)
            tl.store(fields + 2, tl.load(runs + 3 * run + 2), tile < tiles)
            tl.store(fields + 3, matrices, tile < tiles)
        total += tl.sum(tiles, 0)
    tl.store(task_count, total)


@triton.jit
def shrink(
    task_count: tl.tensor,
    tasks: tl.tensor,
    lora_target: tl.tensor,
    lists: tl.tensor,
    source: tl.tensor,
    reduced: tl.tensor,
    INPUTS: tl.constexpr,
    IS_STACK: tl.constexpr,
    SPREAD: tl.constexpr,
    MODULES: tl.constexpr,
    PIECES: tl.constexpr,
    PIECE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_RANKS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    """`reduced` is [rows, `MODULES`, `PIECES`, `MOST_RANKS`]. The grid's axes are pieces, tasks and modules."""
    piece, module = tl.program_id(0), tl.program_id(2)
    inputs = piece * PIECE + tl.arange(0, TILE_INPUTS)
    for task in range(tl.program_id(1), tl.load(task_count), tl.num_programs(1)):
        adapter, entries, matrix = _read_task(tasks, task, lora_target)
        first_row, rows, real = _task_rows(tasks, task, lists, IS_STACK, TILE_ROWS)
        entry = entries + module * _ENTRY_SIZE
        rank = tl.load(entry + _RANK).to(tl.int32)
        a, x = _array_at(adapter + tl.load(entry + _A), source), source + first_row * INPUTS
        if IS_STACK:
            a += matrix * rank * INPUTS
        for first_rank in range(0, rank, TILE_RANKS):
            ranks = first_rank + tl.arange(0, TILE_RANKS)[None, :]
            sums = tl.zeros((TILE_ROWS, TILE_RANKS), tl.float32)
            for start in range(0, PIECE, TILE_INPUTS):
                left_mask, right_mask = real, ranks < rank
                if INPUTS % PIECE:
                    left_mask &= (start + inputs < INPUTS)[None, :]
                    right_mask &= (start + inputs < INPUTS)[:, None]
                left = tl.load(x + start + (rows // SPREAD * INPUTS + inputs[None, :]), left_mask, 0.0)
                right = tl.load(a + start + (ranks * INPUTS + inputs[:, None]), right_mask, 0.0)
                sums = tl.dot(left, right, sums)
            tl.store(_reduced_at(reduced, first_row, rows, module, piece, MODULES, PIECES) + ranks, sums, real)


@triton.jit
def expand(
    task_count: tl.tensor,
    tasks: tl.tensor,
    lora_target: tl.tensor,
    lists: tl.tensor,
    reduced: tl.tensor,
    target: tl.tensor,
    like_weights: tl.tensor,
    WIDTH: tl.constexpr,
    IS_STACK: tl.constexpr,
    MODULES: tl.constexpr,
    STRIDE: tl.constexpr,
    PIECES: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_RANKS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
) -> None:
    """A module's outputs lie `STRIDE` columns apart in `target`. The grid's axes are tiles of `target` and tasks.

    A program adds the update of every module that reaches into its tile, and the others' columns gain only zeros.
    """
    TAKEN: tl.constexpr = TILE_OUTPUTS // STRIDE
    ranks = tl.arange(0, TILE_RANKS)
    for task in range(tl.program_id(1), tl.load(task_count), tl.num_programs(1)):
        adapter, entries, matrix = _read_task(tasks, task, lora_target)
        first_row, rows, real = _task_rows(tasks, task, lists, IS_STACK, TILE_ROWS)
        sums, all_ranks = tl.zeros((TILE_ROWS, TILE_OUTPUTS), tl.float32), tl.zeros((), tl.int32)
        for module in range(MODULES):
            entry = entries + module * _ENTRY_SIZE
            first_column = tl.load(entry + _FIRST_COLUMN).to(tl.int32)
            # Rounding these to the padding tells the compiler that it may load 16 bytes at a time.
            first = tl.program_id(0) * TAKEN - first_column // _PADDING * _PADDING
            width = tl.load(entry + _OUTPUTS).to(tl.int32) // _PADDING * _PADDING
            rank = tl.where((first < width) & (first + TAKEN > 0), tl.load(entry + _RANK).to(tl.int32), 0)
            b, outputs = _array_at(adapter + tl.load(entry + _B), like_weights), first + tl.arange(0, TAKEN)[None, :]
            if IS_STACK:
                b += matrix * rank * width
            # `shrink` has written whole tiles of ranks, with zeros beyond the last.
            for start in range(0, rank, TILE_RANKS):
                left = tl.zeros((TILE_ROWS, TILE_RANKS), tl.float32)
                # With `static_range`, Triton would send each piece through shared memory before adding it.
                for piece in range(PIECES):
                    places = (
                        _reduced_at(reduced, first_row, rows, module, piece, MODULES, PIECES) + start + ranks[None, :]
                    )
                    left += tl.load(places, real, 0.0)
                taken = start + ranks[:, None]
                right = tl.load(b + (taken * width + outputs), (taken < rank) & (outputs >= 0) & (outputs < width), 0.0)
                if STRIDE == 2:
                    zeros = tl.zeros(right.shape, right.dtype)
                    pairs = tl.join(
                        tl.where(first_column == 0, right, zeros), tl.where(first_column == 0, zeros, right)
                    )
                    right = tl.reshape(pairs, (TILE_RANKS, TILE_OUTPUTS))
                sums = tl.dot(left.to(right.dtype), right, sums)
            all_ranks += rank
        if all_ranks > 0:
            columns = tl.program_id(0) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[None, :]
            in_target = target + first_row * WIDTH + (rows * WIDTH + columns)
            mask = real & (columns < WIDTH)
            tl.store(in_target, (tl.load(in_target, mask, 0.0).to(tl.float32) + sums).to(target.dtype.element_ty), mask)


@triton.jit
def _read_task(tasks: tl.tensor, task: tl.tensor, lora_target: tl.tensor) -> tl.tensor:
    """Its adapter's address, that adapter's entries for this LoRA target, and its matrix."""
    adapter = tl.load(tasks + 4 * task + 2)
    entries = adapter.to(tl.pointer_type(tl.int64)) + tl.load(lora_target) * _MOST_MODULES * _ENTRY_SIZE
    return adapter, entries, tl.load(tasks + 4 * task + 3)


@triton.jit
def _task_rows(
    tasks: tl.tensor, task: tl.tensor, lists: tl.tensor, IS_STACK: tl.constexpr, TILE_ROWS: tl.constexpr
) -> tl.tensor:
    """A row from which to count, each place's row counted from there, and whether the place holds one."""
    first, rows = tl.load(tasks + 4 * task), tl.arange(0, TILE_ROWS)[:, None]
    real = rows < tl.load(tasks + 4 * task + 1).to(tl.int32)
    if IS_STACK:
        rows = tl.load(lists + first + rows, real, 0).to(tl.int64)
        first = tl.zeros((), tl.int64)
    return first, rows, real


@triton.jit
def _array_at(address: tl.tensor, like: tl.tensor) -> tl.tensor:
    return tl.multiple_of(address.to(tl.pointer_type(like.dtype.element_ty)), 16)


@triton.jit
def _reduced_at(
    reduced: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    module: tl.tensor,
    piece: tl.tensor,
    MODULES: tl.constexpr,
    PIECES: tl.constexpr,
) -> tl.tensor:
    ROW: tl.constexpr = MODULES * PIECES * _MOST_RANKS
    return reduced + first_row * ROW + (rows * ROW + (module * PIECES + piece) * _MOST_RANKS)
