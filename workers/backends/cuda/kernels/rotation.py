"""Normalises and rotates queries in place, and keys on their way into the pool.

A pool is [blocks, layers, kv_heads, 2, block_size, head_dim], with keys before values. A layer of latent attention has
only keys. A kernel is given the address of its layer in block 0, and `BLOCK_STRIDE` values lie between two blocks.

A head has the two halves that rotate, of `HALF` values each, and then the rest.
"""

import triton
import triton.language as tl

from workers.backends.cuda.kernels.rows import norm_scale


@triton.jit
def rotate_and_store(
    row_count: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    block_tables: tl.tensor,
    rotations: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    pool: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    ROW_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    PADDED_REST: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    IS_LATENT: tl.constexpr,
    HAS_NORM: tl.constexpr,
    EPSILON: tl.constexpr,
    ROTATES: tl.constexpr,
    TILE_HEADS: tl.constexpr,
) -> None:
    """A row of `queries` is `ROW_HEADS` heads from the next. So is one of `keys`, whose values follow it.

    In latent attention a row of `keys` is one head instead, and only the rest of that head is normalised.
    """
    ALL_HEADS: tl.constexpr = HEADS + (1 if IS_LATENT else 2 * KV_HEADS)
    REST: tl.constexpr = HEAD_DIM - 2 * HALF
    index = (tl.program_id(0) * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None]
    row, head = (index // ALL_HEADS).to(tl.int64), index % ALL_HEADS
    real, is_query, is_value = row < tl.load(row_count), head < HEADS, head >= HEADS + KV_HEADS
    in_keys = keys + (row * (1 if IS_LATENT else ROW_HEADS) + head - HEADS) * HEAD_DIM
    source = tl.where(is_query, queries + (row * ROW_HEADS + head) * HEAD_DIM, in_keys)
    dims, rest_dims = tl.arange(0, PADDED_HALF)[None, :], 2 * HALF + tl.arange(0, PADDED_REST)[None, :]
    mask, rest_mask = real & (dims < HALF), real & (rest_dims < HEAD_DIM)
    if IS_LATENT or not HAS_NORM:
        rest_mask &= ~is_query
    low = tl.load(source + dims, mask, 0.0).to(tl.float32)
    high = tl.load(source + HALF + dims, mask, 0.0).to(tl.float32)
    if REST:
        rest = tl.load(source + rest_dims, rest_mask, 0.0).to(tl.float32)

    if IS_LATENT:
        scale = norm_scale(tl.sum(rest * rest, 1) / REST + EPSILON)[:, None]
        rest = rest * scale * tl.load(key_norm + rest_dims - 2 * HALF, rest_dims < HEAD_DIM, 0.0)
    elif HAS_NORM:
        squares = tl.sum(low * low + high * high, 1)
        if REST:
            squares += tl.sum(rest * rest, 1)
        scale = tl.where(is_value, 1.0, norm_scale(squares / HEAD_DIM + EPSILON)[:, None])
        weight = tl.where(is_query, query_norm, key_norm)
        low = low * scale * tl.load(weight + dims, mask & ~is_value, 1.0)
        high = high * scale * tl.load(weight + HALF + dims, mask & ~is_value, 1.0)
        if REST:
            rest = rest * scale * tl.load(weight + rest_dims, rest_mask & ~is_value, 1.0)
    position = tl.load(positions + row, real, 0)
    if ROTATES:
        rotation = rotations + position * (2 * HALF) + dims
        cos, sin = tl.load(rotation, mask & ~is_value, 1.0), tl.load(rotation + HALF, mask & ~is_value, 0.0)
        low, high = low * cos - high * sin, high * cos + low * sin

    block = tl.load(block_tables + tl.load(table_starts + row, real, 0) + position // BLOCK_SIZE, real, 0)
    page = tl.where(is_value, 2 * (head - HEADS - KV_HEADS) + 1, 2 * (head - HEADS))
    in_pool = pool + block.to(tl.int64) * BLOCK_STRIDE + (page * BLOCK_SIZE + position % BLOCK_SIZE) * HEAD_DIM
    target = tl.where(is_query, source, in_pool)
    tl.debug_barrier()  # Several threads may have loaded a value that one of them now overwrites.
    tl.store(target + dims, low.to(pool.dtype.element_ty), mask)
    tl.store(target + HALF + dims, high.to(pool.dtype.element_ty), mask)
    if REST:
        tl.store(target + rest_dims, rest.to(pool.dtype.element_ty), rest_mask)
