"""The portable back end's side of the interface."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from orchestrator.checkpoints.layers import Matmul, Norm
from workers.backends import host
from workers.backends.allocators import PaddleAllocator
from workers.backends.geometry import KvGeometry
from workers.backends.memory import Arena, reserve
from workers.backends.paddle_tensors import Tensor, as_tensor, paddle
from workers.backends.portable.sampler import sample
from workers.backends.setup import Setup
from workers.model import decoder
from workers.model.adapters import Adapter, Updates
from workers.model.batch import Batch
from workers.model.draws import Drawn, Draws
from workers.model.interface import Memory, Pending, QueueDraws
from workers.model.rotary import Rotary
from workers.model.weights import Weights

_GPU_POOL_SHARE = 0.6
"""Of the memory that the weights leave on a GPU, the pool takes this much. A step's activations need the rest."""
_GATHERED_TOKENS = 16_384
"""Attention copies the KV that it reads, so this bounds its working memory."""


class Linear(NamedTuple):
    spec: Matmul
    weight: Tensor
    bias: Tensor | None


class _Group(NamedTuple):
    """Consecutive sequences with equally many rows, which attend together over KV padded to the longest."""

    first_row: int
    sequences: int
    rows_each: int
    slots: Tensor
    masks: dict[int, Tensor]
    """The causal mask for each `Attention.group` of the model."""


class PortableStaging:
    def __init__(self, backend: "PortableBackend") -> None:
        self._backend = backend
        self._arena = Arena()

    def matrix(self, spec: Matmul, weight: np.ndarray, bias: np.ndarray | None) -> Linear:
        return Linear(spec, self._place(weight), None if bias is None else self._place(bias))

    def vector(self, spec: Norm, values: np.ndarray) -> Tensor:
        return self._place(values)

    def _place(self, values: np.ndarray) -> Tensor:
        if self._backend.on_host:
            return as_tensor(self._arena.widened(values))
        return self._backend.to_device(values.astype(np.float32))


class PortableBackend:
    dtype = "float32"
    is_bit_exact = False
    kernel_check: str | None = None
    max_overlap_rows: float = 0

    def __init__(self, setup: Setup) -> None:
        self.architecture = setup.architecture
        self.block_size = setup.settings.block_size
        self.precision = setup.float32_precision()
        self.limits = setup.limits()
        self.rotary = Rotary(self.architecture)
        self.on_host = setup.device == "cpu"
        self.kv: list[Tensor] = []
        """For each layer, [slots, 2 * kv_heads, head_dim]: the keys, then the values."""
        self._setup = setup
        self._allocator = PaddleAllocator(setup.device)
        self._place = self._allocator.place
        paddle.base.core.set_num_threads(setup.threads)

    def memory(self) -> Memory:
        block = KvGeometry(self.architecture, self.block_size, self.dtype).block_bytes
        if self.on_host:
            return self._setup.memory_with_two_copies(host.available_memory(), self.dtype, block, host.POOL_SHARE)
        free, _total = paddle.cuda.mem_get_info(self._place.get_device_id())
        return self._setup.memory_with_two_copies(int(free), self.dtype, block, _GPU_POOL_SHARE)

    def begin_staging(self) -> PortableStaging:
        return PortableStaging(self)

    def stage_adapter(self, updates: Updates) -> Adapter:
        def place(array: np.ndarray) -> Tensor:
            return as_tensor(np.array(array, order="C")) if self.on_host else self.to_device(array)

        staged = {
            target: [(slice(first, first + len(b)), place(a), place(b)) for first, a, b in parts]
            for target, parts in updates.items()
        }
        return Adapter(frozenset(updates), staged)

    def bytes_for(self, stored_size: int, *, is_adapter: bool) -> int:
        return stored_size if is_adapter else self._setup.weight_bytes(self.dtype)

    def serve(self, *bases: Weights) -> None:
        """This back end holds no weights between steps."""

    def to_device(self, array: np.ndarray) -> Tensor:
        return paddle.to_tensor(array, place=self._place)

    def allocate_kv(self, num_blocks: int) -> None:
        attentions = (layer.attention for layer in self.architecture.layers)
        shapes = [(num_blocks * self.block_size, 2 * spec.num_kv_heads, spec.head_dim) for spec in attentions]
        self.kv = [
            as_tensor(reserve(shape)) if self.on_host else paddle.empty(shape, "float32", device=self._place)
            for shape in shapes
        ]

    def release_kv(self) -> None:
        self.kv = []

    def trim(self) -> None:
        self._allocator.trim()

    def try_batch(self, batch: Batch, weights: Weights, adapters: Sequence[Adapter] = ()) -> list[Drawn]:
        return self.run(batch, weights, adapters)()

    def run(self, batch: Batch, weights: Weights, adapters: Sequence[Adapter] = ()) -> Pending:
        step = PortableStep(self, batch, adapters)
        decoder.run_head(step, weights, decoder.run_layers(step, weights), batch.draws)
        for blocks in batch.copies:
            sources, targets = (self.to_device(np.arange(self.block_size) + self.block_size * one) for one in blocks)
            for layer in self.kv:
                paddle.scatter_(layer, targets, paddle.gather(layer, sources))
        return lambda: step.drawn

    def begin(self, batch: Batch, weights: Weights, adapters: Sequence[Adapter] = ()) -> QueueDraws:
        """This back end has no queue, so it computes nothing until the draws are known."""
        return lambda draws: self.run(batch._replace(draws=draws), weights, adapters)


class PortableStep:
    def __init__(self, backend: PortableBackend, batch: Batch, adapters: Sequence[Adapter] = ()) -> None:
        self.drawn: list[Drawn] = []
        self._backend = backend
        self._architecture = backend.architecture
        self._batch = batch
        self._updates = [adapter.staged for adapter in adapters]
        self._adapters = batch.adapters
        """The adapters of the rows that matmuls are given: the batch's, and then those of the latest `pick`."""
        rotations = backend.rotary.rotations(batch.positions)
        self._cos, self._sin = paddle.chunk(backend.to_device(rotations[:, None]), 2, axis=-1)
        self._new_slots = backend.to_device(self._slots(batch.table_starts, batch.positions))
        self._groups = [self._group(starts, rows_each) for starts, rows_each in _alike_sequences(batch)]

    def embed(self, table: Linear) -> Tensor:
        return paddle.gather(table.weight, self._backend.to_device(self._batch.token_ids))

    def norm(self, rows: Tensor, weight: Tensor) -> Tensor:
        squares = (rows * rows).mean(-1, keepdim=True) + self._architecture.rms_norm_eps
        return rows * (paddle.rsqrt(squares) + (squares - squares)) * weight  # The difference turns infinity into NaN.

    def linear(self, rows: Tensor, matrix: Linear) -> Tensor:
        sums = paddle.matmul(rows, matrix.weight, transpose_y=True)
        for adapter, start, end in self._adapters:
            for outputs, a, b in self._updates[adapter].get(matrix.spec.lora_target, ()):
                reduced = paddle.matmul(rows[start:end], a, transpose_y=True)
                sums[start:end, outputs] += paddle.matmul(reduced, b, transpose_y=True)
        return sums if matrix.bias is None else sums + matrix.bias

    def add_linear(self, residual: Tensor, rows: Tensor, matrix: Linear) -> Tensor:
        return residual + self.linear(rows, matrix)

    def gated_linear(self, rows: Tensor, matrix: Linear) -> Tensor:
        gate, up = paddle.chunk(self.linear(rows, matrix), 2, axis=-1)
        return paddle.nn.functional.silu(gate) * up

    def attend(self, qkv: Tensor, layer: int, query_norm: Tensor | None, key_norm: Tensor | None) -> Tensor:
        spec = self._architecture.layers[layer].attention
        heads, kv_heads, head_dim = spec.num_heads, spec.num_kv_heads, spec.head_dim
        queries, keys, values = paddle.split(qkv.reshape([0, -1, head_dim]), [heads, kv_heads, kv_heads], axis=1)
        queries = self._rotate(queries, query_norm, spec.rotates) * head_dim**-0.5
        keys, kv = self._rotate(keys, key_norm, spec.rotates), self._backend.kv[layer]
        paddle.scatter_(kv, self._new_slots, paddle.concat([keys, values], axis=1))

        outputs = []
        for first, sequences, rows_each, slots, masks in self._groups:
            context = paddle.gather(kv, slots).reshape([sequences, -1, 2 * kv_heads, head_dim])
            keys, values = paddle.chunk(context.transpose([0, 2, 1, 3]), 2, axis=1)
            asking = queries[first : first + sequences * rows_each].reshape([sequences, rows_each, kv_heads, -1])
            asking = asking.transpose([0, 2, 1, 3]).reshape([sequences, kv_heads, -1, head_dim])
            scores = paddle.matmul(asking, keys, transpose_y=True)
            mixed = paddle.matmul(paddle.nn.functional.softmax(scores + masks[spec.group]), values)
            mixed = mixed.reshape([sequences, kv_heads, rows_each, -1]).transpose([0, 2, 1, 3])
            outputs.append(mixed.reshape([sequences * rows_each, -1]))
        return paddle.concat(outputs)

    def pick(self, rows: Tensor, draws: Draws) -> Tensor:
        self._adapters = self._batch.picked_adapters(draws)
        return paddle.gather(rows, self._backend.to_device(draws.logit_rows))

    def draw(self, rows: Tensor, head: Linear, draws: Draws) -> None:
        self.drawn.append(sample(self.linear(rows, head).numpy(), draws))

    def _rotate(self, heads: Tensor, norm: Tensor | None, rotates: bool) -> Tensor:
        heads = heads if norm is None else self.norm(heads, norm)
        if not rotates:
            return heads
        low, high = paddle.chunk(heads, 2, axis=-1)
        return paddle.concat([low * self._cos - high * self._sin, high * self._cos + low * self._sin], axis=-1)

    def _slots(self, tables: np.ndarray, positions: np.ndarray) -> np.ndarray:
        index, offset = np.divmod(positions, self._backend.block_size)
        return np.asarray(self._batch.block_tables[tables + index].astype(np.int64) * self._backend.block_size + offset)

    def _group(self, starts: list[int], rows_each: int) -> _Group:
        positions = self._batch.positions[np.add.outer(starts, np.arange(rows_each))]
        context = np.arange(positions.max() + 1)
        # Padding repeats the sequence's own last slot. An unwritten one could hold NaN, which no mask removes.
        slots = self._slots(self._batch.table_starts[starts][:, None], np.minimum(context, positions[:, -1:]))
        mask = np.where(context <= positions[:, None, :, None], np.float32(0), np.float32(-np.inf))
        to_device, groups = self._backend.to_device, {spec.group for spec in self._architecture.attentions}
        masks = {group: to_device(mask.repeat(group, axis=2)) for group in groups}
        return _Group(starts[0], len(starts), rows_each, to_device(slots.ravel()), masks)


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
