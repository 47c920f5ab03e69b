"""Rotates queries and keys, and stores keys and values in the pool.

A layer's pool is [blocks, kv_heads, 2, words]. Keys are stored as [head_dim, block_size] and values as
[block_size, head_dim], so both of attention's matmuls run along vectors with no sum across lanes. In bfloat16, two
neighbouring rows of such a block share a row of words, which is why the block size must then be even.
"""

from workers.backends.cpu.pairs import store_half
from workers.backends.cpu.rows import normalise
from workers.backends.cpu.simd import Floats, doubles, floats, ints, kernel, load, prefetch, skip, store
from workers.backends.cpu.target import LANES, LINE


@kernel
def _rotate(head: Floats, head_dim: int, rotations: int, row: int, norm_weight: int, epsilon: float) -> None:
    if norm_weight:
        normalise(head, head, floats(norm_weight), head_dim, epsilon, 1)
    if not rotations:
        return
    half, rotation = head_dim // 2, skip(floats(rotations), row * head_dim)
    whole = half - half % LANES
    for k in range(0, whole, LANES):
        lows, highs, cosines, sines = load(head, k), load(head, half + k), load(rotation, k), load(rotation, half + k)
        store(head, k, lows * cosines - highs * sines)
        store(head, half + k, highs * cosines + lows * sines)
    for k in range(whole, half):
        low, high, cosine, sine = head[k], head[half + k], rotation[k], rotation[half + k]
        head[k], head[half + k] = low * cosine - high * sine, high * cosine + low * sine


@kernel
def rotate_and_store(
    task: int,
    qkv: int,
    stride: int,
    rows: int,
    positions: int,
    tables: int,
    blocks: int,
    pool: int,
    block_size: int,
    kv_heads: int,
    group: int,
    head_dim: int,
    per_word: int,
    span: int,
    rotations: int,
    query_norm: int,
    key_norm: int,
    epsilon: int,
) -> None:
    block_words = block_size * head_dim // per_word

    def place(row: int, head: int) -> tuple[Floats, int]:
        index, slot = divmod(ints(positions)[row], block_size)
        return skip(floats(pool), (ints(blocks)[ints(tables)[row] + index] * kv_heads + head) * 2 * block_words), slot

    piece, head = divmod(task, kv_heads)
    for row in range(piece * span, min((piece + 1) * span, rows)):
        is_last = row + 1 == rows or ints(tables)[row + 1] != ints(tables)[row]
        # A key goes into as many cache lines as it has words, and a store waits for each. So the next row's are
        # fetched now, and so are its heads, which another core may have written.
        if is_last and row + 1 < rows:
            keys, slot = place(row + 1, head)
            for k in range(head_dim // per_word):
                prefetch(skip(keys, k * block_size + slot))
            for k in range(0, head_dim, LINE):
                prefetch(skip(keys, block_words + slot // per_word * head_dim + k))
        heads = skip(floats(qkv), (row + 1) * stride)
        for k in range(0, head_dim, LINE):
            for query in range(head * group, (head + 1) * group):
                prefetch(skip(heads, query * head_dim + k))
            prefetch(skip(heads, (kv_heads * group + head) * head_dim + k))
            prefetch(skip(heads, (kv_heads * group + kv_heads + head) * head_dim + k))

        heads = skip(floats(qkv), row * stride)
        for query in range(head * group, (head + 1) * group):
            _rotate(skip(heads, query * head_dim), head_dim, rotations, row, query_norm, doubles(epsilon)[0])
        key = skip(heads, (kv_heads * group + head) * head_dim)
        value = skip(key, kv_heads * head_dim)
        _rotate(key, head_dim, rotations, row, key_norm, doubles(epsilon)[0])

        keys, slot = place(row, head)
        values = skip(keys, block_words + slot // per_word * head_dim)
        if per_word == 1:
            for k in range(head_dim):
                keys[k * block_size + slot] = key[k]
                values[k] = value[k]
        else:
            for k in range(0, head_dim, 2):
                store_half(skip(keys, k // 2 * block_size + slot), 0, key[k])
                store_half(skip(keys, k // 2 * block_size + slot), 1, key[k + 1])
            # Attention reads a sequence's last pair whole, and what an earlier sequence left there may not be finite.
            if is_last and slot % 2 == 0:
                for k in range(head_dim):
                    values[k] = 0.0
            for k in range(head_dim):
                store_half(skip(values, k), slot % 2, value[k])
