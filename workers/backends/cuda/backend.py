"""The cuda back end's side of the interface."""

import gc
import math
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate

import numpy as np

from orchestrator.errors import StartupError, UpdateRefused
from workers.backends.allocators import Buffer
from workers.backends.cuda.adapters import pack_adapter, packed_bytes, plan_adapters
from workers.backends.cuda.attention import plan_attention
from workers.backends.cuda.calls.recorder import Addresses
from workers.backends.cuda.device import Device
from workers.backends.cuda.launch import Launch, Pointer, aligned
from workers.backends.cuda.recurrence import plan_recurrence
from workers.backends.cuda.reservations import Reservation
from workers.backends.cuda.staging import SCRATCH_BYTES, CudaStaging, DeviceCopy
from workers.backends.cuda.step import Part, every_step
from workers.backends.cuda.timing import tune
from workers.backends.cuda.transfers import Transfers
from workers.backends.cuda.tuning import Tuning
from workers.backends.cuda.workspace import Layout, graph_rows
from workers.backends.setup import CUDA_LIMITS, Setup
from workers.model.adapters import Adapter, Updates
from workers.model.batch import Batch
from workers.model.draws import Drawn, Draws, mask_words
from workers.model.interface import Memory, Pending, Precision, QueueDraws, StepResult
from workers.model.patching import Patching
from workers.model.rotary import Rotary
from workers.model.weights import Weights
from workers.scheduling.pools import Pools

_USABLE_SHARE = 0.9
"""The default pool leaves a tenth of the spare memory to the driver, and to other programs."""
_ADAPTERS_SHARE = 0.1
"""Without --weights-memory, this much of what the pool could take is kept for adapters."""


class CudaBackend:
    max_overlap_rows = math.inf
    is_bit_exact = False
    """Only the check at start can show this of a device."""
    kernel_check: str | None = None

    def __init__(self, setup: Setup, device: Device) -> None:
        self.device = device
        self.layout = layout = Layout.of(setup)
        self.dtype, self.block_size, self.limits = layout.dtype, layout.block_size, setup.limits(CUDA_LIMITS)
        self.precision = Precision(self.dtype, may_round=setup.asked_dtype is not None)
        self._weight_bytes = layout.offsets.size
        self._settings, self._asked_budget = setup.settings, setup.asked_weights_memory(self._weight_bytes)
        if setup.shared_memory:
            device.join_ranks(setup.shared_memory, 4 * layout.arrays["parts"][1] // setup.ranks)
        self._reservation = Reservation(device.id)
        self._reservation.reserve(fixed=(self._asked_budget or self._weight_bytes) + layout.workspace_bytes, pool=0)
        self.tuning = self._tune()
        self._graph_bytes = self._measure_graphs()
        self._served: dict[Weights, Buffer] = {}
        self._spare_pinned: list[np.ndarray] = []
        """The buffer of the last update that went through the host. Pinning takes seconds, so the next reuses it."""
        self._pool: Buffer | None = None
        self._workspace: Buffer | None = None
        self._pools = Pools(0)
        """Where each kind of cached state starts in `_pool`, as an address."""
        self.arrays: dict[str, Pointer] = {}
        self._graphs: dict[tuple[Buffer, Part], Callable[[], None]] = {}
        self._transfers = deque(Transfers(device) for _ in range(2))
        """One serves the step that is running, and the other the step that overlaps it."""

    def memory(self) -> Memory:
        self.device.trim()
        with self._reservation.exclusive():
            others = self._reservation.others()
            free = self.device.free_memory() - others.still_to_take
        copy, budget = self._weight_bytes + self._graph_bytes, self._asked_budget
        fixed = max(budget or 0, copy) + self.layout.workspace_bytes
        # Workers that have not started yet are counted too, so all pools are shares of the same amount.
        unstarted = max(self._settings.device_workers - others.workers, 1)
        pool = int(_USABLE_SHARE * (free + others.pools - fixed * unstarted))
        on_host = 0
        if budget is None:
            if pool >= 2 * self._weight_bytes:  # Then it is worth leaving room to stage an update on the device.
                pool -= self._weight_bytes
            else:
                on_host = copy
            adapters = int(_ADAPTERS_SHARE * max(pool, 0))
            pool, budget = pool - adapters, 2 * copy + int(adapters * self._settings.memory_share)
        purpose = "the weights and a step's working memory"
        return Memory(free, fixed, purpose, self.layout.kv.unit_bytes, pool, budget, on_host)

    def begin_staging(self) -> CudaStaging:
        # The first weights are part of this worker's reservation, and have no others to take the place of.
        if buffer := self._allocate_for_staging(self._weight_bytes, is_reserved=not self._served):
            return CudaStaging(self.device, self.layout.offsets, buffer)
        if not self._served:
            raise UpdateRefused(self._too_little_memory("the weights", self._weight_bytes))
        pinned = self._spare_pinned.pop() if self._spare_pinned else self.device.pinned(self._weight_bytes)
        return CudaStaging(self.device, self.layout.offsets, pinned)

    def begin_patching(self, base: Weights) -> Patching | None:
        """A version that has to be staged on the host is loaded whole."""
        original = base.staging.on_device if isinstance(base.staging, CudaStaging) else None
        scratch = original and self._allocate_for_staging(SCRATCH_BYTES, is_reserved=False)
        if original and scratch and (buffer := self._allocate_for_staging(self._weight_bytes, is_reserved=False)):
            copy = DeviceCopy(self.device, self.layout.offsets, buffer, original, scratch)
            return Patching(CudaStaging(self.device, self.layout.offsets, buffer), copy.of)
        return None

    def stage_adapter(self, updates: Updates) -> Adapter:
        packed = pack_adapter(updates, self.layout.architecture.lora_targets, self.dtype)
        if (buffer := self._allocate_for_staging(len(packed), is_reserved=False)) is None:
            raise UpdateRefused(self._too_little_memory("the adapter", len(packed)))
        self.device.write(buffer.address, packed)
        return Adapter(frozenset(updates), buffer)

    def bytes_for(self, stored_size: int, *, is_adapter: bool) -> int:
        if is_adapter:
            return packed_bytes(stored_size, self.layout.architecture, self.dtype)
        return self._weight_bytes + self._graph_bytes  # Graphs name the addresses of weights, so each base has its own.

    def serve(self, *bases: Weights) -> None:
        leaving = [weights for weights in self._served if weights not in bases]
        self._served = {weights: self._put_on_device(weights, leaving) for weights in bases}
        self._graphs = {key: graph for key, graph in self._graphs.items() if key[0] in self._served.values()}

    def allocate_kv(self, counts: Pools) -> None:
        layout = self.layout
        sizes = (aligned(count * size) for count, size in zip(counts, layout.kv.unit_bytes, strict=True))
        *starts, pool_bytes = accumulate(sizes, initial=0)
        self._reservation.reserve(fixed=self._reservation.fixed, pool=pool_bytes)
        try:
            with self._reservation.exclusive():
                self._workspace, self._pool = self._allocate(layout.workspace_bytes), self._allocate(pool_bytes)
        except MemoryError:
            raise StartupError(self._too_little_memory("the KV pool", layout.workspace_bytes + pool_bytes)) from None
        self.arrays = layout.pointers(self._workspace.address)
        self._pools = Pools(*(self._pool.address + start for start in starts))
        constants = {
            "rotations": Rotary(layout.architecture).rotations(np.arange(layout.max_length)),
            "rank_bounds": np.array(list(layout.bounds), np.int32),
            "lora_targets": np.arange(layout.arrays["lora_targets"][1], dtype=np.int32),
        }
        if layout.architecture.router:  # Nothing writes the entries of a layer without experts.
            constants["routed_experts"] = np.full(layout.arrays["routed_experts"][1], -1, np.int16)
        for name, values in constants.items():
            if values.size:
                self.device.write(self.arrays[name].address, values)

    def release_kv(self) -> None:
        self._graphs.clear()
        self._pool = self._workspace = None

    def trim(self) -> None:
        self.device.trim()

    def can_try(self, weights: Weights) -> bool:
        assert isinstance(weights.staging, CudaStaging)
        return weights.staging.on_device is not None

    def try_batch(self, batch: Batch, weights: Weights, adapters: Sequence[Adapter] = ()) -> list[Drawn] | None:
        if not self.can_try(weights):
            return None
        served = tuple(self._served)
        self.serve(*served, weights)
        try:
            return self.run(batch, weights, adapters)().drawn
        finally:
            self.serve(*served)

    def run(self, batch: Batch, weights: Weights, adapters: Sequence[Adapter] = ()) -> Pending:
        return self.begin(batch, weights, adapters)(batch.draws)

    def begin(self, batch: Batch, weights: Weights, adapters: Sequence[Adapter] = ()) -> QueueDraws:
        self._transfers.rotate()
        self._transfers[0].reset()
        model, rows = self.layout.architecture, len(batch.positions)
        self._upload(
            batch_counts=np.array([rows, len(batch.copies), len(batch.window_copies)]),
            token_ids=batch.token_ids,
            copies=np.array(batch.copies if self.layout.kv.unit_values.blocks else ()),
            window_copies=np.array(batch.window_copies),
            **plan_attention(batch, self.layout, self.tuning),
            **(plan_recurrence(batch) if len(batch.state_sources) else {}),
            **(plan_adapters(batch.adapters, adapters) if batch.adapters else {}),
        )
        self._replay(Part("layers", graph_rows(rows), bool(batch.adapters)), weights)
        if batch.copies or batch.window_copies:
            self._replay(Part("copies", 0), weights)
        routing = None
        if batch.returns_routing and model.router:
            shape = (rows, len(model.layers), model.router.top_k)
            routing = self._transfers[0].download(self.arrays["routed_experts"], shape)
        return partial(self._queue_draws, batch, weights, adapters, routing)

    def _queue_draws(
        self,
        batch: Batch,
        weights: Weights,
        adapters: Sequence[Adapter],
        routing: np.ndarray | None,
        all_draws: tuple[Draws, ...],
    ) -> Pending:
        results = [self._draw(batch, draws, weights, adapters) for draws in all_draws]
        wait = self.device.mark()

        def collect() -> StepResult:
            wait()
            drawn = [Drawn.from_pairs(pairs, None if bits is None else bits.copy()) for pairs, bits in results]
            return StepResult(drawn, None if routing is None else routing.copy())

        return collect

    def _draw(
        self, batch: Batch, draws: Draws, weights: Weights, adapters: Sequence[Adapter]
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Once the step has been waited for, the result is what `Drawn.from_pairs` takes."""
        model, count, num_top = self.layout.architecture, len(draws.table), draws.num_top_logprobs
        adapted = any(model.head.lora_target in adapter.lora_targets for adapter in adapters)
        if adapted:
            self._upload(**plan_adapters(batch.picked_adapters(draws), adapters))
        self._upload(
            draw_counts=np.array([len(draws.logit_rows), count, num_top]),
            logit_rows=draws.logit_rows,
            draws=draws.table.view(np.float64),
            penalised_ids=draws.penalised_ids,
            penalty_amounts=draws.penalty_amounts,
            allowed_bits=draws.allowed_bits.view(np.int32),
        )
        self._replay(Part("head", graph_rows(count), adapted), weights)
        download, masks = self._transfers[0].download, (draws.num_masks, mask_words(model.vocab_size))
        pairs = download(self.arrays["results"], (count, 1 + num_top, 2))
        return pairs, download(self.arrays["mask_bits"], masks) if draws.num_masks else None

    def _upload(self, **arrays: np.ndarray) -> None:
        for name, values in arrays.items():
            if not values.size:
                continue
            if values.size > self.layout.arrays[name][1]:
                raise ValueError(f"a step's {name} do not fit in the room that the engine's settings give them")
            self._transfers[0].upload(self.arrays[name], values)

    def launches(self, part: Part, weights: Weights) -> list[Launch]:
        assert self._workspace and self._pool
        addresses = Addresses(self._served[weights].address, self._workspace.address, self._pools)
        return part.step(self.layout, self.tuning, addresses, weights).launches

    def _replay(self, part: Part, weights: Weights) -> None:
        key = self._served[weights], part
        if key not in self._graphs:
            self._graphs[key] = self.device.capture(self.launches(part, weights))
        self._graphs[key]()

    def _tune(self) -> Tuning:
        """The trials borrow the memory that is reserved for the weights and the workspace."""

        def allocate(size: int) -> Buffer:
            with self._reservation.exclusive():
                return self._allocate(size)

        if self.device.tuning == self.device.tuning.untimed():
            return self.device.tuning
        # Workers that share the device would spoil each other's timing. The later ones find the result in the cache.
        with self._reservation.exclusive(f"timing-{self.device.id}"):
            tuning = tune(self.device, self.layout, allocate)
            gc.collect()  # The traceback of a candidate's error is in a cycle, and holds the trials' memory.
            with self._reservation.exclusive():
                self.device.trim()
        return tuning

    def _measure_graphs(self) -> int:
        """Load every kernel, and return what all the graphs take together. Kernels allocate nothing as they run."""
        graphs = [step.kernels for step in every_step(self.layout, self.tuning).values()]
        self.device.load([launch for launches in graphs for launch in launches])
        with self._reservation.exclusive():
            before = self.device.free_memory()
            captured = [self.device.capture(launches) for launches in graphs]
            self.device.mark()()
            taken = before - self.device.free_memory()
            captured.clear()
        return max(taken, 0)

    def _put_on_device(self, weights: Weights, leaving: list[Weights]) -> Buffer:
        """Weights that were staged on the host take the place of some that no lane uses any more, if there are any."""
        staging = weights.staging
        assert isinstance(staging, CudaStaging)
        if staging.on_device is None:
            if staging.pinned is None:
                raise RuntimeError("a later version was copied over these weights; load them again")
            if leaving and isinstance(replaced := leaving.pop().staging, CudaStaging):
                staging.on_device, replaced.on_device = replaced.on_device, None
            staging.on_device = staging.on_device or self._allocate(self._weight_bytes)
            self.device.queue_upload(staging.on_device.address, staging.pinned)
            self.device.mark()()
            self._spare_pinned[:], staging.pinned = [staging.pinned], None
        return staging.on_device

    def _allocate_for_staging(self, size: int, *, is_reserved: bool) -> Buffer | None:
        """Return `None` if there is no room. This worker's own pool counts as taken while it sleeps."""
        self.device.trim()
        with suppress(MemoryError), self._reservation.exclusive():
            asleep = 0 if self._pool else self._reservation.pool + self.layout.workspace_bytes
            spare = self.device.free_memory() - self._reservation.others().still_to_take - asleep - self._graph_bytes
            if is_reserved or size <= spare:
                return self._allocate(size)
        return None

    def _allocate(self, size: int) -> Buffer:
        buffer = self.device.allocate(size)
        self._reservation.hold(size, buffer)
        return buffer

    def _too_little_memory(self, purpose: str, size: int) -> str:
        free = self.device.free_memory()
        return f"too little memory on the GPU for {purpose}: {size >> 20:,} MiB is needed, {free >> 20:,} MiB is free"
