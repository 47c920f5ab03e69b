"""An engine without a model whose steps can be counted across workers, since all of them step on the same ticks."""

import json
import os
import random
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.gpu_pace import ColumnEngine
from orchestrator.protocol.rollouts import Rollout
from orchestrator.protocol.samples import SavedSample
from orchestrator.settings import EngineSettings
from workers.engine import EngineStats
from workers.engine.output import SampleKey
from workers.model.weights import NamedTensors

STEP_SECONDS = 0.025


def tick() -> int:
    return int(time.monotonic() / STEP_SECONDS)


def length_of(max_tokens: int, seed: int, sample: int) -> int:
    """A seed of 0 gives `max_tokens`. Any other gives lognormal lengths, with a median of a quarter of that."""
    share = random.Random(f"{seed} {sample}").lognormvariate(0, 0.6) / 4 if seed else 1
    return max(1, round(max_tokens * min(share, 1)))


def fitting(lengths: Iterable[int], slots: int, kv_tokens: int) -> int:
    """Return how many sequences of these lengths can run, from the first on."""
    count = 0
    for length in lengths:
        kv_tokens -= length + 1
        if count == slots or kv_tokens < 0:
            break
        count += 1
    return count


class CountingEngine(ColumnEngine):
    """It has a KV pool, and preempts its youngest sequences for free. Each step adds a line to a file."""

    def __init__(self, settings: EngineSettings, base: Path) -> None:
        super().__init__(settings, base)
        self._blocks = settings.num_kv_blocks or 2**20
        self._steps = Path(f"steps-{os.getpid()}.jsonl").open("a", buffering=1)  # noqa: SIM115
        self._priorities: dict[str, int] = {}

    def load(self, tensors: NamedTensors, *, known_finite: bool = False) -> list[str]:
        while Path(os.environ["STEERING"], "hold_load").exists():
            time.sleep(0.01)
        return super().load(tensors)

    def add(self, rollout_id: str, rollout: Rollout, saved: Sequence[SavedSample] = (), lane: str = "") -> None:
        before, self._priorities[rollout_id] = len(self._sequences), rollout.priority
        super().add(rollout_id, rollout, saved, lane)
        for one in self._sequences[before:]:
            one.max_tokens = length_of(one.max_tokens, rollout.seed or 0, one.key[1])

    def stats(self) -> EngineStats:
        running = self._running()
        waiting = len(self._sequences) - len(running)
        return EngineStats(
            running=len(running),
            waiting=waiting,
            kv_blocks_used=sum(one.prompt_length + one.length for one in running) // self.block_size,
            kv_blocks_total=self._blocks,
            generated_tokens=self._generated,
            starved=waiting > 0 and len(running) < self.max_num_seqs,
        )

    def waiting(self) -> dict[SampleKey, int]:
        if not self.stats().starved:
            return super().waiting()
        return {one.key: one.prompt_length + one.length for one in self._sequences[len(self._running()) :]}

    def _running(self) -> list[Any]:
        lengths = (one.prompt_length + one.length for one in self._sequences)
        return self._sequences[: fitting(lengths, self.max_num_seqs, self._blocks * self.block_size)]

    def _advance(self) -> list[Any]:
        end = tick() + 1
        time.sleep(max(end * STEP_SECONDS - time.monotonic(), 0))
        running, before = self._running(), len(self._sequences)
        for place, sequence in enumerate(self._sequences):
            sequence.has_slot = place < len(running)
            sequence.length += sequence.has_slot
        self._sequences = [sequence for sequence in self._sequences if sequence.length < sequence.max_tokens]
        self._generated += len(running)
        priority = min((self._priorities[one.key[0]] for one in running), default=0)
        print(json.dumps([end, before - len(self._sequences), priority]), file=self._steps)
        return running
