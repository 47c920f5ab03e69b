"""Adds each row's LoRA update to a matmul's result: `shrink` multiplies by A, and `expand` by B.

A task is up to `TILE_ROWS` neighbouring rows with one adapter: its first row, its number of rows and the adapter's
address. An adapter begins with a table that has `MOST_MODULES` entries for each LoRA target, one for each
adapted module.

A has few rows and many inputs, so `shrink` divides the inputs into pieces that each have a program, and `expand` adds
the pieces in order. They follow from the matmul's shape alone, so a row's bits do not depend on the rest of its batch.
"""

import triton
import triton.language as tl

MOST_MODULES, MOST_RANKS = 3, 128
ENTRY = ("rank", "a", "b", "outputs", "first_column")
"""The int64 fields of an entry. A spare entry has rank 0. `a` and `b` are offsets in bytes from the adapter's start."""
PADDING = 8
"""A is [rank, inputs]. B is [rank, outputs], with zeros at both ends so that it starts and ends at a multiple of this
among the matmul's outputs. Where two modules alternate, `first_column` is 0 or 1."""

_MOST_MODULES, _MOST_RANKS, _PADDING = (tl.constexpr(number) for number in (MOST_MODULES, MOST_RANKS, PADDING))
_ENTRY_SIZE = tl.constexpr(len(ENTRY))
_RANK, _A, _B, _OUTPUTS, _FIRST_COLUMN = (tl.constexpr(number) for number in range(len(ENTRY)))


def pieces(inputs: int) -> tuple[int, int]:
    """How many pieces a matmul's inputs are divided into, and their length. There are at most eight."""
    length = 256 * -(-inputs // (8 * 256))
    return -(-inputs // length), length


@triton.jit
def shrink(
    task_count: tl.tensor,
    tasks: tl.tensor,
    lora_target: tl.tensor,
    source: tl.tensor,
    reduced: tl.tensor,
    INPUTS: tl.constexpr,
    PIECES: tl.constexpr,
    PIECE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_RANKS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    """`reduced` is [rows, `MOST_MODULES`, `PIECES`, `MOST_RANKS`]. The grid's axes are pieces, tasks and modules."""
    piece, module = tl.program_id(0), tl.program_id(2)
    rows, inputs = tl.arange(0, TILE_ROWS)[:, None], piece * PIECE + tl.arange(0, TILE_INPUTS)
    for task in range(tl.program_id(1), tl.load(task_count), tl.num_programs(1)):
        first_row, row_count, adapter, entries = _read_task(tasks, task, lora_target)
        entry = entries + module * _ENTRY_SIZE
        rank = tl.load(entry + _RANK).to(tl.int32)
        a, x = _array_at(adapter + tl.load(entry + _A), source), source + first_row * INPUTS
        for first_rank in range(0, rank, TILE_RANKS):
            ranks = first_rank + tl.arange(0, TILE_RANKS)[None, :]
            sums = tl.zeros((TILE_ROWS, TILE_RANKS), tl.float32)
            for start in range(0, PIECE, TILE_INPUTS):
                left_mask, right_mask = rows < row_count, ranks < rank
                if INPUTS % PIECE:
                    left_mask &= (start + inputs < INPUTS)[None, :]
                    right_mask &= (start + inputs < INPUTS)[:, None]
                left = tl.load(x + start + (rows * INPUTS + inputs[None, :]), left_mask, 0.0)
                right = tl.load(a + start + (ranks * INPUTS + inputs[:, None]), right_mask, 0.0)
                sums = tl.dot(left, right, sums)
            tl.store(_reduced_at(reduced, first_row, rows, module, piece, PIECES) + ranks, sums, rows < row_count)


@triton.jit
def expand(
    task_count: tl.tensor,
    tasks: tl.tensor,
    lora_target: tl.tensor,
    reduced: tl.tensor,
    target: tl.tensor,
    like_weights: tl.tensor,
    WIDTH: tl.constexpr,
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
    rows, ranks = tl.arange(0, TILE_ROWS)[:, None], tl.arange(0, TILE_RANKS)
    for task in range(tl.program_id(1), tl.load(task_count), tl.num_programs(1)):
        first_row, row_count, adapter, entries = _read_task(tasks, task, lora_target)
        sums, all_ranks = tl.zeros((TILE_ROWS, TILE_OUTPUTS), tl.float32), tl.zeros((), tl.int32)
        for module in range(MODULES):
            entry = entries + module * _ENTRY_SIZE
            first_column = tl.load(entry + _FIRST_COLUMN).to(tl.int32)
            # Rounding these to the padding tells the compiler that it may load 16 bytes at a time.
            first = tl.program_id(0) * TAKEN - first_column // _PADDING * _PADDING
            width = tl.load(entry + _OUTPUTS).to(tl.int32) // _PADDING * _PADDING
            rank = tl.where((first < width) & (first + TAKEN > 0), tl.load(entry + _RANK).to(tl.int32), 0)
            b, outputs = _array_at(adapter + tl.load(entry + _B), like_weights), first + tl.arange(0, TAKEN)[None, :]
            # `shrink` has written whole tiles of ranks, with zeros beyond the last.
            for start in range(0, rank, TILE_RANKS):
                left = tl.zeros((TILE_ROWS, TILE_RANKS), tl.float32)
                # With `static_range`, Triton would send each piece through shared memory before adding it.
                for piece in range(PIECES):
                    places = _reduced_at(reduced, first_row, rows, module, piece, PIECES) + start + ranks[None, :]
                    left += tl.load(places, rows < row_count, 0.0)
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
            mask = (rows < row_count) & (columns < WIDTH)
            tl.store(in_target, (tl.load(in_target, mask, 0.0).to(tl.float32) + sums).to(target.dtype.element_ty), mask)


@triton.jit
def _read_task(tasks: tl.tensor, task: tl.tensor, lora_target: tl.tensor) -> tl.tensor:
    """Its first row, its number of rows, its adapter's address, and that adapter's entries for this LoRA target."""
    fields = tasks + 3 * task
    adapter = tl.load(fields + 2)
    entries = adapter.to(tl.pointer_type(tl.int64)) + tl.load(lora_target) * _MOST_MODULES * _ENTRY_SIZE
    return tl.load(fields), tl.load(fields + 1).to(tl.int32), adapter, entries


@triton.jit
def _array_at(address: tl.tensor, like: tl.tensor) -> tl.tensor:
    return tl.multiple_of(address.to(tl.pointer_type(like.dtype.element_ty)), 16)


@triton.jit
def _reduced_at(
    reduced: tl.tensor, first_row: tl.tensor, rows: tl.tensor, module: tl.tensor, piece: tl.tensor, PIECES: tl.constexpr
) -> tl.tensor:
    ROW: tl.constexpr = _MOST_MODULES * PIECES * _MOST_RANKS
    return reduced + first_row * ROW + (rows * ROW + (module * PIECES + piece) * _MOST_RANKS)
