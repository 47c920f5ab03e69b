"""An engine without a model, so that dozens of workers fit on one machine. Each step sleeps, and draws zeros."""

import time
from collections.abc import Sequence
from pathlib import Path

from orchestrator.protocol.rollouts import Rollout
from orchestrator.protocol.samples import Chunk, Sample
from orchestrator.settings import EngineSettings
from workers.scheduling.stats import EngineStats

STEP = 0.05


class LightEngine:
    max_model_len = 1_000_000

    def __init__(self, settings: EngineSettings, base: Path) -> None:
        self._left: dict[str, tuple[int, int]] = {}
        self._version, self._commit, self._generated = "", 0, 0

    @property
    def has_work(self) -> bool:
        return bool(self._left)

    def stats(self) -> EngineStats:
        return EngineStats(running=sum(n for n, _ in self._left.values()), generated_tokens=self._generated)

    def load(self, folder: Path) -> Path:
        return folder

    def swap(self, weights: Path, version: str, commit: int, *, keep_kv: bool) -> None:
        self._version, self._commit = version, commit

    def add(self, rollout_id: str, rollout: Rollout, saved: Sequence[Sample]) -> None:
        self._left[rollout_id] = rollout.n, (rollout.max_tokens or 1) - len(saved[0].token_ids)

    def drop(self, rollout_id: str) -> None:
        self._left.pop(rollout_id, None)

    def step(self) -> dict[str, list[Chunk]]:
        time.sleep(STEP)
        token = Chunk(0, [0], [0.0], [], self._version, self._commit)
        chunks = {
            name: [token._replace(sample=index, finish_reason="length" if left == 1 else None) for index in range(n)]
            for name, (n, left) in self._left.items()
        }
        self._generated += self.stats().running
        self._left = {name: (n, left - 1) for name, (n, left) in self._left.items() if left > 1}
        return chunks

    def release(self, *, weights: bool, kv_cache: bool) -> None:
        """It holds no memory."""

    def restore_kv(self) -> None:
        """It holds no memory."""
