"""Kernels that treat each row by itself. A program takes `TILE_ROWS` rows, each padded to `PADDED` values."""

import triton
import triton.language as tl


@triton.jit
def gather(
    row_count: tl.tensor,
    indices: tl.tensor,
    last_drawn: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    SCALE: tl.constexpr,
    FIRST: tl.constexpr,
    END: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> None:
    """Copy the rows that `indices` names, times `SCALE`. The index `-1 - i` stands for `last_drawn[i]`.

    With an `END`, the source has only the rows from `FIRST` up to there. Any other is another rank's, and gets zeros.
    """
    rows, columns = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS), tl.arange(0, PADDED)[None, :]
    real = rows < tl.load(row_count)
    index = tl.load(indices + rows, real, 0)
    index = tl.where(index < 0, tl.load(last_drawn - 1 - index, index < 0, 0), index)
    mask = real[:, None] & (columns < WIDTH)
    held = mask
    if END is not None:
        held &= ((index >= FIRST) & (index < END))[:, None]
        index -= FIRST
    values = tl.load(source + index.to(tl.int64)[:, None] * WIDTH + columns, held, 0.0)
    tl.store(target + rows.to(tl.int64)[:, None] * WIDTH + columns, values.to(tl.float32) * SCALE, mask)


@triton.jit
def sigmoid(values: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-values))


@triton.jit
def norm_scale(squares: tl.tensor) -> tl.tensor:
    return tl.where(squares < float("inf"), tl.rsqrt(squares), float("nan"))


@triton.jit
def norm(
    row_count: tl.tensor,
    source: tl.tensor,
    weight: tl.tensor,
    target: tl.tensor,
    EPSILON: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> None:
    rows, columns = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS), tl.arange(0, PADDED)[None, :]
    mask = (rows < tl.load(row_count))[:, None] & (columns < WIDTH)
    offsets = rows.to(tl.int64)[:, None] * WIDTH + columns
    values = tl.load(source + offsets, mask, 0.0)
    scale = norm_scale(tl.sum(values * values, 1) / WIDTH + EPSILON)
    scaled = values * scale[:, None] * tl.load(weight + columns, columns < WIDTH, 0.0)
    tl.store(target + offsets, scaled.to(target.dtype.element_ty), mask)


@triton.jit
def copy_blocks(
    pair_count: tl.tensor,
    pairs: tl.tensor,
    pool: tl.tensor,
    PIECES: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Copy KV blocks of `PIECES * WIDTH` values, a piece in each program. `pairs` has each source and target."""
    piece = tl.program_id(0)
    for pair in range(tl.program_id(1), tl.load(pair_count), tl.num_programs(1)):
        source = pool + (tl.load(pairs + 2 * pair).to(tl.int64) * PIECES + piece) * WIDTH
        target = pool + (tl.load(pairs + 2 * pair + 1).to(tl.int64) * PIECES + piece) * WIDTH
        for start in range(0, WIDTH, TILE):
            offsets = start + tl.arange(0, TILE)
            tl.store(target + offsets, tl.load(source + offsets, offsets < WIDTH), offsets < WIDTH)
