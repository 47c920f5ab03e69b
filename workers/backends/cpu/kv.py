"""Rotates queries and keys, and stores keys and values in the pool.

A layer's pool is [blocks, kv_heads, 2, words]. Keys are stored as [head_dim, block_size] and values as
[block_size, head_dim], so both of attention's matmuls run along vectors with no sum across lanes. In bfloat16, two
neighbouring rows of such a block share a row of words, which is why the block size must then be even. A latent
is stored in both ways.
"""

from workers.backends.cpu.pairs import store_half
from workers.backends.cpu.rows import normalise
from workers.backends.cpu.simd import Floats, floats, ints, kernel, load, prefetch, real, skip, store
from workers.backends.cpu.target import LANES, LINE


@kernel
def _rotate(head: Floats, rotary_dim: int, rotations: int, row: int) -> None:
    half, rotation = rotary_dim // 2, skip(floats(rotations), row * rotary_dim)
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
    queries: int,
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
    new_keys: int,
    keys_stride: int,
    values_after: int,
    rotations: int,
    rotary_dim: int,
    query_norm: int,
    key_norm: int,
    unnormed: int,
    epsilon: int,
) -> None:
    """Each value is `values_after` words after its key. The norm of a key leaves out its first `unnormed` values."""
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
        heads = skip(floats(queries), row * stride + head * group * head_dim)
        key = skip(floats(new_keys), row * keys_stride + head * head_dim)
        value = skip(key, values_after)
        for k in range(0, head_dim, LINE):
            for query in range(group):
                prefetch(skip(heads, stride + query * head_dim + k))
            prefetch(skip(key, keys_stride + k))
            prefetch(skip(value, keys_stride + k))

        for query in range(group + 1):
            own, weight = (skip(heads, query * head_dim), query_norm) if query < group else (key, key_norm)
            if weight:
                normed = skip(own, unnormed)
                normalise(normed, normed, floats(weight), head_dim - unnormed, real(epsilon), 1)
            _rotate(own, rotary_dim, rotations, row)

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
