"""The portable back end's side of the interface."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from orchestrator.checkpoints.weight_specs import Matmul, Places, Vector, WeightSpec
from workers.backends import host
from workers.backends.allocators import PaddleAllocator
from workers.backends.geometry import FULL, WINDOWED, KvGeometry
from workers.backends.host_arrays import HostArray, copies_of
from workers.backends.memory import Arena, reserve
from workers.backends.paddle_tensors import Tensor, as_tensor, paddle
from workers.backends.portable.step import Linear, PortableStep, Values
from workers.backends.setup import Setup
from workers.model import decoder
from workers.model.adapters import Adapter, Updates, most_growth
from workers.model.batch import Batch
from workers.model.draws import Drawn
from workers.model.interface import Memory, Pending, QueueDraws
from workers.model.patching import ArrayCopy, Patching
from workers.model.rotary import Rotary
from workers.model.weights import Weights
from workers.scheduling.pools import Pools

_GPU_POOL_SHARE = 0.6
"""Of the memory that the weights leave on a GPU, the pool takes this much. A step's activations need the rest."""


class PortableStaging:
    def __init__(self, backend: "PortableBackend") -> None:
        self._backend = backend
        self._arena = Arena()
        self._arrays: dict[WeightSpec, list[HostArray]] = {}

    def matrix(self, spec: Matmul, weight: np.ndarray, bias: np.ndarray | None) -> Linear:
        placed = self._place(spec, weight, Places.in_order(spec.count, spec.outputs, spec.inputs))
        biases = None if bias is None else self._place(spec, bias, Places.in_order(spec.count, spec.outputs))
        return Linear(spec, placed, biases)

    def vector(self, spec: Vector, values: np.ndarray) -> Values:
        return Values(spec, self._place(spec, values, Places.in_order(1, len(values))))

    def copy(self, original: "PortableStaging", spec: WeightSpec) -> tuple[Any, list[ArrayCopy]]:
        self._arrays[spec], copies = copies_of(original._arrays[spec], self._arena)
        values, *bias = (as_tensor(array.values) for array in self._arrays[spec])
        if isinstance(spec, Vector):
            return Values(spec, values), copies
        return Linear(spec, values, bias[0] if bias else None), copies

    def _place(self, spec: WeightSpec, values: np.ndarray, places: Places) -> Tensor:
        if not self._backend.on_host:
            return self._backend.to_device(values.astype(np.float32))
        array = HostArray(self._arena.widened(values), places)
        self._arrays.setdefault(spec, []).append(array)
        return as_tensor(array.values)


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
        self.on_host = setup.device == "cpu"
        self._rotary = Rotary(self.architecture)
        self._geometry = KvGeometry(self.architecture, self.block_size, self.dtype)
        self._pools: list[Tensor] = []
        """For each layer, [blocks or states, values]."""
        self._setup = setup
        self._allocator = PaddleAllocator(setup.device)
        self._place = self._allocator.place
        paddle.base.core.set_num_threads(setup.threads)

    def memory(self) -> Memory:
        units = self._geometry.unit_bytes
        if self.on_host:
            return self._setup.memory_with_two_copies(host.available_memory(), self.dtype, units, host.POOL_SHARE)
        free, _total = paddle.cuda.mem_get_info(self._place.get_device_id())
        return self._setup.memory_with_two_copies(int(free), self.dtype, units, _GPU_POOL_SHARE)

    def begin_staging(self) -> PortableStaging:
        return PortableStaging(self)

    def begin_patching(self, base: Weights) -> Patching | None:
        assert isinstance(base.staging, PortableStaging)
        staging = self.begin_staging()
        return Patching(staging, partial(staging.copy, base.staging)) if self.on_host else None

    def stage_adapter(self, updates: Updates) -> Adapter:
        def place(array: np.ndarray) -> Tensor:
            return as_tensor(np.array(array, order="C")) if self.on_host else self.to_device(array)

        staged = {
            target: [(slice(first, first + b.shape[-2]), place(a), place(b)) for first, a, b in parts]
            for target, parts in updates.items()
        }
        return Adapter(frozenset(updates), staged)

    def bytes_for(self, stored_size: int, *, is_adapter: bool) -> int:
        return int(stored_size * most_growth(self.architecture)) if is_adapter else self._setup.weight_bytes(self.dtype)

    def serve(self, *bases: Weights) -> None:
        """This back end holds no weights between steps."""

    def to_device(self, array: np.ndarray) -> Tensor:
        return paddle.to_tensor(array, place=self._place)

    def allocate_kv(self, counts: Pools) -> None:
        shapes = zip(map(counts.__getitem__, self._geometry.layer_pools), self._geometry.layer_values, strict=True)
        self._pools = [
            as_tensor(reserve(shape)) if self.on_host else paddle.empty(shape, "float32", device=self._place)
            for shape in shapes
        ]

    def release_kv(self) -> None:
        self._pools = []

    def trim(self) -> None:
        self._allocator.trim()

    def try_batch(self, batch: Batch, weights: Weights, adapters: Sequence[Adapter] = ()) -> list[Drawn]:
        return self.run(batch, weights, adapters)().drawn

    def run(self, batch: Batch, weights: Weights, adapters: Sequence[Adapter] = ()) -> Pending:
        step = PortableStep(
            self.architecture, self._rotary, self._pools, self.block_size, self.to_device, batch, adapters
        )
        decoder.run_head(step, weights, decoder.run_layers(step, weights), batch.draws)
        copies = {FULL: batch.copies, WINDOWED: batch.window_copies}
        for kind, pool in zip(self._geometry.layer_pools, self._pools, strict=True):
            if pairs := copies.get(kind):
                sources, targets = map(self.to_device, np.array(pairs).T.copy())
                paddle.scatter_(pool, targets, paddle.gather(pool, sources))
        return step.result

    def begin(self, batch: Batch, weights: Weights, adapters: Sequence[Adapter] = ()) -> QueueDraws:
        """This back end has no queue, so it computes nothing until the draws are known."""
        return lambda draws: self.run(batch._replace(draws=draws), weights, adapters)
