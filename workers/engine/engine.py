"""One model replica: its back end, its memory, and the weights of each lane."""

import math
from collections import abc
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.changes import Changes
from orchestrator.protocol.samples import SavedSample
from workers.backends import host
from workers.backends.table import open_backend
from workers.engine.capacity import check_length, plan_capacity
from workers.engine.experts import ExpertCache
from workers.engine.lanes import LoadedLane
from workers.engine.output import SampleKey, StepOutput
from workers.engine.protocol import EngineProtocol
from workers.engine.runner import Runner
from workers.engine.samples import OpenSamples
from workers.engine.speculation import Speculation
from workers.engine.stepper import Stepper
from workers.engine.stopping import load_tokenizer
from workers.model import loading
from workers.model.adapters import Adapter
from workers.model.trial import TRIAL_BLOCK, trial_batch, trial_tokens
from workers.model.weights import NamedTensors, Weights
from workers.scheduling.scheduler import Scheduler
from workers.scheduling.stats import EngineStats

if TYPE_CHECKING:
    from orchestrator.protocol.rollouts import Rollout
    from orchestrator.settings import EngineSettings
    from orchestrator.text.grammars import Grammar


class Engine(EngineProtocol):
    """The built-in engine. `EngineProtocol` documents its methods."""

    def __init__(self, settings: "EngineSettings", base: Path) -> None:
        self.architecture = architecture = Architecture.from_folder(base)
        check_length(settings, architecture.max_positions)
        self.backend = backend = open_backend(settings, architecture, base)
        self.dtype, self.is_bit_exact, self.block_size = backend.dtype, backend.is_bit_exact, backend.block_size
        self.max_num_seqs, self.max_num_batched_tokens = backend.limits
        self.kernel_check = backend.kernel_check
        memory = backend.memory()
        pools, self.max_model_len = plan_capacity(settings, architecture, backend, memory)
        self.weights_memory, self.staging_only_memory = memory.weights, memory.staging_only
        self._scheduler = Scheduler(
            num_blocks=pools.blocks,
            block_size=backend.block_size,
            max_num_seqs=self.max_num_seqs,
            token_budget=self.max_num_batched_tokens,
            first_block=TRIAL_BLOCK + 1,
            window=architecture.window,
            num_window_blocks=pools.window_blocks,
            num_states=pools.states,
            has_full_attention=memory.units.blocks > 0,
        )
        self.lanes = {"": LoadedLane()}
        """The samples and the stepper read this, so it is only ever changed in place."""
        self._experts = ExpertCache(architecture, self._scheduler.cache.pool.end, backend.block_size)
        runner, tokenizer = Runner(backend, self._experts), load_tokenizer(base)
        self._threads = threads = settings.threads or host.default_threads(settings.cpu_share)
        speculation = Speculation(self.max_num_seqs if settings.speculation == "auto" else 0)
        self._samples = OpenSamples(
            self._scheduler, runner, speculation, self.lanes, architecture, tokenizer, self.max_model_len, threads
        )
        self._stepper = Stepper(self._scheduler, runner, speculation, self._samples, self.lanes)
        self._has_kv = False
        self.restore_kv()

    @property
    def has_work(self) -> bool:
        return bool(self._samples.by_sequence)

    def stats(self) -> EngineStats:
        stats = self._scheduler.stats()
        waiting = len(self._samples.by_sequence) - stats.running  # An audit may wait outside the scheduler.
        return stats._replace(waiting=waiting, kv_wait_ms=self._stepper.kv_wait_ms)

    def load(self, tensors: NamedTensors, *, known_finite: bool = False) -> Weights:
        try:
            return loading.load_weights(tensors, self.architecture, self.backend, known_finite=known_finite)
        finally:
            host.trim_heap()

    def patch(self, weights: Weights, changes: Changes) -> Weights | None:
        if type(self).load is not Engine.load and type(self).patch is Engine.patch:
            return None  # A subclass does something of its own to the tensors, which a patch would leave out.
        return loading.load_changes(weights, changes, self.architecture, self.backend, self._threads)

    def load_adapter(self, tensors: NamedTensors) -> Adapter:
        return loading.load_adapter(tensors, self.architecture, self.backend)

    def overflows_on_host(self, tensors: NamedTensors, adapter: NamedTensors, *, known_finite: bool) -> bool:
        return loading.overflows(tensors, adapter, self.architecture, self.backend, known_finite=known_finite)

    def overflows(self, weights: Weights, adapter: Adapter | None) -> bool | None:
        if not self._has_kv:
            return None
        self._stepper.roll_back_overlapped()
        most = min(self.backend.block_size, self.max_num_batched_tokens, self.max_model_len)
        tokens = trial_tokens(self.architecture.vocab_size)[:most]
        batch = trial_batch(tokens, adapter is not None, self._scheduler.cache.sizes)
        drawn = self.backend.try_batch(batch, weights, [adapter] if adapter else [])
        return None if drawn is None else not all(map(math.isfinite, drawn[0].logprobs))

    def compile_grammar(self, rollout: "Rollout") -> "Grammar | None":
        return self._samples.compile_grammar(rollout)

    def bytes_for(self, stored_size: int, *, is_adapter: bool) -> int:
        return self.backend.bytes_for(stored_size, is_adapter=is_adapter)

    def assign(
        self, lane: str, weights: Weights, adapter: Adapter | None, version: str, commit: int, *, keep_kv: bool
    ) -> LoadedLane:
        old = self.lanes.get(lane, LoadedLane())
        self._serve(self.lanes | {lane: LoadedLane(weights, adapter, version, commit)})
        self._stepper.change_weights(lane, keep_kv=keep_kv)
        return old

    def unassign(self, lane: str) -> LoadedLane:
        if not lane or lane not in self.lanes:
            raise ValueError(f"lane {lane!r} cannot be removed, since it is the default lane or was never assigned")
        if self._samples.uses(lane):
            raise ValueError(f"lane {lane!r} cannot be removed while it has rollouts")
        old = self.lanes[lane]
        self._serve({name: other for name, other in self.lanes.items() if name != lane})
        self._scheduler.invalidate(lane, keep_kv=False)
        return old

    def add(self, rollout_id: str, rollout: "Rollout", saved: abc.Sequence[SavedSample] = (), lane: str = "") -> None:
        if not self.has_work:  # The overlapped step has only ended samples, so this rollout need not wait for it.
            self._stepper.roll_back_overlapped()
        self._samples.add(rollout_id, rollout, saved, lane)

    def drop(self, rollout_id: str) -> None:
        self._samples.drop(rollout_id)

    def waiting(self) -> dict[SampleKey, int]:
        return self._samples.waiting()

    def withdraw(self, key: SampleKey) -> None:
        self._samples.withdraw(key)

    def step_columns(self) -> StepOutput:
        if self.lanes[""].weights is None or not self._has_kv:
            raise RuntimeError("the engine cannot step without its weights and its KV pool")
        return self._stepper.step()

    def release(self, *, weights: bool, kv_cache: bool) -> None:
        if not (weights or kv_cache):
            return
        self._stepper.roll_back_overlapped()
        if weights:
            self._serve({name: lane._replace(weights=None, adapter=None) for name, lane in self.lanes.items()})
        if kv_cache:
            for lane in self.lanes:
                self._scheduler.invalidate(lane, keep_kv=False)
            self.backend.release_kv()
            self._experts.release()
            self._has_kv = False
        self.backend.trim()
        host.trim_heap()

    def restore_kv(self) -> None:
        if not self._has_kv:
            self.backend.allocate_kv(self._scheduler.cache.sizes)
            self._has_kv = True

    def _serve(self, lanes: dict[str, LoadedLane]) -> None:
        self._stepper.roll_back_overlapped()
        self.backend.serve(*dict.fromkeys(lane.weights for lane in lanes.values() if lane.weights))
        self.lanes.clear()
        self.lanes.update(lanes)
