"""Scratch memory on which any launch of a step can be tried: noise for weights and activations, and a made-up batch."""

from collections.abc import Callable, Iterable
from functools import cache, partial

import numpy as np

from orchestrator.checkpoints.weight_specs import LowRank
from workers.backends.allocators import Buffer
from workers.backends.cuda.adapters import pack_adapter, plan_adapters
from workers.backends.cuda.attention import plan_attention, prefill_rows
from workers.backends.cuda.calls.recorder import Addresses, Recorder
from workers.backends.cuda.device import Device
from workers.backends.cuda.kernels import trials
from workers.backends.cuda.launch import Launch, Pointer, aligned
from workers.backends.cuda.recurrence import plan_recurrence
from workers.backends.cuda.step import Part
from workers.backends.cuda.transfers import Transfers
from workers.backends.cuda.tuning import Tuning
from workers.backends.cuda.workspace import Layout
from workers.backends.setup import ITEM_BYTES
from workers.model.adapters import Adapter, Updates
from workers.model.batch import NO_STATE, AdaptedRows, Batch
from workers.scheduling.pools import Pools

_RANK, _ADAPTED_RUNS, _LONG_SPLITS = 16, 16, 32
_SHORTEST_TAIL = 20
"""One sequence has at least this many rows, so that attention's tile has queries in every warp."""


class Bench:
    def __init__(self, device: Device, layout: Layout, tuning: Tuning, allocate: Callable[[int], Buffer]) -> None:
        self._device, self._layout, self._tuning, self._transfers = device, layout, tuning, Transfers(device)
        self._grid = (8 * tuning.processors, 1, 1)
        # Trials only read the weights and the pools, so the same noise serves as all of them.
        noise_bytes = max(layout.offsets.size, *layout.kv.unit_bytes)
        self._units = Pools(*(noise_bytes // max(size, 1) for size in layout.kv.unit_bytes))
        packed = pack_adapter(_random_updates(layout), layout.architecture.lora_targets, layout.dtype)
        sizes = (noise_bytes, layout.workspace_bytes, len(packed), 8 * (1 + self._grid[0]))
        noise, workspace, adapter, scratch = self._buffers = [allocate(size) for size in sizes]
        self.addresses = Addresses(noise.address, workspace.address, Pools(*[noise.address] * 3))
        self._arrays, self._count = layout.pointers(workspace.address), Pointer(scratch.address, "int64")
        self._names = {pointer: name for name, pointer in self._arrays.items()}
        self._adapter = Adapter(frozenset(), adapter)
        device.write(adapter.address, packed)
        self._write(lora_targets=np.arange(len(layout.architecture.lora_targets)))
        self._fill(Pointer(noise.address, layout.dtype), noise_bytes // ITEM_BYTES[layout.dtype])
        self.refill(pointer for pointer in self._arrays.values() if pointer.dtype in (layout.dtype, "float32"))

    def prepare(self, part: Part, step: Recorder) -> None:
        """Give the part as many rows as it can have, all with an adapter."""
        layout = self._layout
        rows = min(part.height, layout.max_draws if part.name == "head" else layout.max_rows)
        length = -(-rows // min(_ADAPTED_RUNS, layout.max_sequences))
        runs = [AdaptedRows(0, start, min(start + length, rows)) for start in range(0, rows, length)]
        self._write(**plan_adapters(runs, [self._adapter]))
        if part.name == "head":
            self._write(draw_counts=np.array([rows, rows, 0]))
            return
        batch, model = self._batch(rows), layout.architecture
        self._write(batch_counts=np.array([rows]), **plan_attention(batch, layout, self._tuning))
        if layout.kv.unit_bytes.states:
            self._write(**plan_recurrence(batch))
        if router := model.router:  # Each row has other experts, as if the router were balanced.
            ranked = np.random.default_rng(0).random((rows, 1, router.num_experts)).argsort()
            self._write(routed_experts=ranked[..., : router.top_k].repeat(len(model.layers), axis=1))
        if step.listings:
            self._run_all([launch for launches in step.listings.values() for launch in launches])

    def refill(self, arrays: Iterable[Pointer]) -> None:
        for array in arrays:
            self._fill(array, self._layout.arrays[self._names[array]][1])

    def digest(self, arrays: Iterable[Pointer]) -> bytes:
        self._transfers.reset()
        found = []
        for array in arrays:
            words = aligned(self._layout.arrays[self._names[array]][1] * ITEM_BYTES[array.dtype]) // 4
            self._run(trials.digest, words, Pointer(array.address, "int32"), self._count.skip(1))
            found.append(self._transfers.download(self._count.skip(1), self._grid[:1]))
        self._device.mark()()
        return b"".join(digests.tobytes() for digests in found)

    def _batch(self, rows: int) -> Batch:
        """As many sequences as possible decode, each over more than two splits. The other rows are a prefill."""
        layout, longest = self._layout, self._layout.max_length
        prefill = prefill_rows(layout, self._tuning) if layout.architecture.attentions else rows + 1
        tail = prefill if rows >= prefill else _SHORTEST_TAIL
        sequences = max(min(layout.max_sequences, rows - tail + 1), -(-rows // longest))
        counts = 1 + np.clip(rows - sequences - np.arange(sequences) * (longest - 1), 0, longest - 1)
        lengths = np.minimum(counts + 9 * self._tuning.split // 4, longest)
        # Only a context of many splits shows whether `finish` gains from fetching them ahead.
        lengths[sequences // 2] = min(counts[sequences // 2] + _LONG_SPLITS * self._tuning.split, longest)
        bounds, blocks = np.concatenate([[0], counts.cumsum()]), -(-lengths // layout.block_size)
        positions = np.arange(rows) + (lengths - bounds[1:]).repeat(counts)
        units, starts = np.arange(blocks.sum()), (blocks.cumsum() - blocks).repeat(counts)
        return Batch(np.zeros(rows, np.int64), positions, units % self._units.blocks, starts, bounds, ())._replace(
            window_tables=units % self._units.window_blocks,
            state_sources=np.arange(sequences) % self._units.states,
            state_targets=np.full(rows, NO_STATE),
        )

    def _write(self, **arrays: np.ndarray) -> None:
        for name, values in arrays.items():
            self._transfers.upload(self._arrays[name], values)
        self._device.mark()()

    def _fill(self, target: Pointer, count: int) -> None:
        self._run(trials.fill, count, target)

    def _run(self, kernel: object, count: int, *pointers: Pointer) -> None:
        self._transfers.upload(self._count, np.array([count]))
        self._run_all([Launch(kernel, self._grid, (self._count, *pointers), {"TILE": 2048}, warps=8)])

    def _run_all(self, launches: list[Launch]) -> None:
        graph = self._device.capture(launches)
        graph()
        self._device.mark()()


def _random_updates(layout: Layout) -> Updates:
    """Stacks of one shape share their arrays, which would otherwise take gigabytes."""
    noise, updates = np.random.default_rng(0).uniform(-0.1, 0.1, 9973).astype(np.float32), {}
    single = partial(np.resize, noise)
    shared = cache(single)
    for spec in layout.architecture.lora_targets:
        array, stack = (shared, (spec.count,)) if spec.count else (single, ())
        a, outputs = array((*stack, _RANK, spec.inputs)), [module.outputs for module in spec.modules]
        updates[spec.lora_target] = tuple(
            LowRank(sum(outputs[:index]), a, array((*stack, count, _RANK))) for index, count in enumerate(outputs)
        )
    return updates
