"""Kernels that unpack what the ranks have gathered. `parts` has each rank's rows, for all the rows of the grid."""

import triton
import triton.language as tl


@triton.jit
def join(
    row_count: tl.tensor,
    bounds: tl.tensor,
    parts: tl.tensor,
    target: tl.tensor,
    WIDTH: tl.constexpr,
    WIDEST: tl.constexpr,
    UNIT: tl.constexpr,
    SLOTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """Put the ranks' columns side by side. Each part has room for rows of `WIDEST`, and programs of its own."""
    rank = tl.program_id(2)
    # Every bound is a multiple of `UNIT`. Rounding tells the compiler so, and it can then move 16 bytes at a time.
    first = tl.load(bounds + rank) // UNIT * UNIT
    width = tl.load(bounds + rank + 1) // UNIT * UNIT - first
    rows = (tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    columns = (tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS))[None, :]
    mask = (rows < tl.load(row_count) * SLOTS) & (columns < width)
    part = parts + rank.to(tl.int64) * tl.num_programs(0) * (TILE_ROWS * WIDEST)
    tl.store(target + (rows * WIDTH + first + columns), tl.load(part + (rows * width + columns), mask), mask)


@triton.jit
def add_up(
    row_count: tl.tensor,
    parts: tl.tensor,
    target: tl.tensor,
    RANKS: tl.constexpr,
    WIDTH: tl.constexpr,
    FIRST: tl.constexpr,
    OWN: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """Take `OWN` columns from `FIRST` on, of whole rows that are zero on all ranks but one."""
    rows = (tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    columns = (tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS))[None, :]
    mask = (rows < tl.load(row_count)) & (columns < OWN)
    sums = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for rank in tl.static_range(RANKS):
        sums += tl.load(parts + ((rank * tl.num_programs(0) * TILE_ROWS + rows) * WIDTH + FIRST + columns), mask, 0.0)
    tl.store(target + (rows * OWN + columns), sums, mask)
