"""Paged attention with stock operators. A slot of a pool has a token's keys and then its values, or only its latent."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from orchestrator.checkpoints.attention import Attention
from workers.backends.paddle_tensors import Tensor, paddle
from workers.model.batch import Batch

ToDevice = Callable[[np.ndarray], Tensor]

_GATHERED_TOKENS = 16_384
"""Attention copies the KV that it reads, so this bounds its working memory."""


class _Group(NamedTuple):
    """Consecutive sequences with equally many rows, which attend together over KV padded to the longest."""

    first_row: int
    sequences: int
    rows_each: int
    slots: Tensor
    mask: Tensor


class PagedAttention:
    """It serves one batch, in every layer that has this spec."""

    def __init__(self, spec: Attention, batch: Batch, block_size: int, to_device: ToDevice) -> None:
        self._spec, self._batch, self._block_size, self._to_device = spec, batch, block_size, to_device
        self._new_slots = to_device(self._slots(batch.table_starts, batch.positions))
        self._groups = [self._group(starts, rows_each) for starts, rows_each in _alike_sequences(batch)]

    def __call__(self, queries: Tensor, stored: Tensor, pool: Tensor, sinks: Tensor | None) -> Tensor:
        """`queries` and `stored` are [rows, heads, head_dim]. `stored` has what goes into each row's slot."""
        spec, kv_heads, head_dim = self._spec, self._spec.num_kv_heads, self._spec.head_dim
        pool = pool.reshape([-1, *stored.shape[1:]])
        paddle.scatter_(pool, self._new_slots, stored)
        outputs = []
        for first, sequences, rows_each, slots, mask in self._groups:
            context = paddle.gather(pool, slots).reshape([sequences, -1, *stored.shape[1:]]).transpose([0, 2, 1, 3])
            keys, values = paddle.chunk(context, 2, axis=1) if stored.shape[1] > kv_heads else (context, context)
            asking = queries[first : first + sequences * rows_each].reshape([sequences, rows_each, kv_heads, -1])
            asking = asking.transpose([0, 2, 1, 3]).reshape([sequences, kv_heads, -1, head_dim]) * spec.score_scale
            scores = paddle.matmul(asking, keys, transpose_y=True) + mask
            if sinks is None:
                shares = paddle.nn.functional.softmax(scores)
            else:
                more = sinks.reshape([1, kv_heads, -1, 1]).tile([sequences, 1, rows_each, 1])
                shares = paddle.nn.functional.softmax(paddle.concat([scores, more], axis=-1))[..., :-1]
            mixed = paddle.matmul(shares, values).reshape([sequences, kv_heads, rows_each, -1]).transpose([0, 2, 1, 3])
            outputs.append(mixed.reshape([sequences * rows_each, -1]))
        return paddle.concat(outputs)

    def _slots(self, starts: np.ndarray, positions: np.ndarray) -> np.ndarray:
        tables = self._batch.window_tables if self._spec.window else self._batch.block_tables
        index, offset = np.divmod(positions, self._block_size)
        return np.asarray(tables[starts + index].astype(np.int64) * self._block_size + offset)

    def _group(self, starts: list[int], rows_each: int) -> _Group:
        positions = self._batch.positions[np.add.outer(starts, np.arange(rows_each))]
        window = self._spec.window or positions.max() + 1
        firsts, lasts = np.maximum(positions[:, :1] + 1 - window, 0), positions[:, -1:]
        context = firsts + np.arange((lasts - firsts).max() + 1)
        # Padding repeats the sequence's own last slot. An unwritten one could hold NaN, which no mask removes.
        slots = self._slots(self._batch.table_starts[starts][:, None], np.minimum(context, lasts))
        distances = positions[:, None, :, None] - context[:, None, None]
        mask = np.where((distances >= 0) & (distances < window), np.float32(0), np.float32(-np.inf))
        on_device = map(self._to_device, (slots.ravel(), mask.repeat(self._spec.group, axis=2)))
        return _Group(starts[0], len(starts), rows_each, *on_device)


def _alike_sequences(batch: Batch) -> Iterator[tuple[list[int], int]]:
    """The first rows of each run of sequences that can attend together, and how many rows each of them has."""
    starts: list[int] = []
    rows_each = longest = 0
    for start, end in pairwise(batch.bounds.tolist()):
        length = int(batch.positions[end - 1]) + 1
        if starts and (end - start != rows_each or (len(starts) + 1) * max(longest, length) > _GATHERED_TOKENS):
            yield starts, rows_each
            starts, longest = [], 0
        starts.append(start)
        rows_each, longest = end - start, max(longest, length)
    yield starts, rows_each
