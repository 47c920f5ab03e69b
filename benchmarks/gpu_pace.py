"""An engine without a model that draws tokens at a GPU's pace: 20,000 a second from 256 sequences.

`ChunkEngine` has the interface of release 0.1.0 and imports only what that release has, so it runs under both.
`ColumnEngine` draws the same tokens through `step_columns`. $TOKENS_PER_SECOND sets another pace.
"""

import json
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.protocol.rollouts import Rollout
from orchestrator.protocol.samples import Chunk, Sample
from orchestrator.settings import EngineSettings
from workers.scheduling.stats import EngineStats

FULL_BATCH = 256
PERIOD = 1009
"""A sample's tokens and log-probabilities repeat after this many, so that they come from a table."""
MAX_ALTERNATIVES = 128


def table(vocab_size: int) -> tuple[np.ndarray, np.ndarray]:
    """The ids and log-probabilities of each place: the drawn token, and then its alternatives."""
    random = np.random.default_rng(0)
    ids = np.array([random.choice(vocab_size - 3, MAX_ALTERNATIVES, replace=False) + 3 for _ in range(PERIOD)])
    logprobs = -random.random((PERIOD, MAX_ALTERNATIVES)).cumsum(axis=1)
    return ids.astype(np.int32), logprobs


def places(sample: int, positions: Any) -> Any:
    """The rows of the table that a sample draws at these positions. It draws the first token of each row."""
    return (positions + 61 * sample) % PERIOD


@dataclass(slots=True)
class _Sequence:
    key: tuple[str, int]
    length: int
    max_tokens: int
    width: int


class ChunkEngine:
    def __init__(self, settings: EngineSettings, base: Path) -> None:
        self.max_model_len = settings.max_model_len or 1_000_000
        self._slots = settings.max_num_seqs
        self._ids, self._logprobs = table(json.loads((base / "config.json").read_text())["vocab_size"])
        rows = zip(self._ids.tolist(), self._logprobs.tolist(), strict=True)
        self._pairs = [list(zip(*row, strict=True)) for row in rows]
        self._sequences: list[_Sequence] = []
        self._version, self._commit, self._generated = "", 0, 0
        self._step_seconds, self._step_at = FULL_BATCH / float(os.environ.get("TOKENS_PER_SECOND", 20_000)), 0.0
        self._own_cpu, self._cpu_log = 0.0, os.environ.get("ENGINE_CPU_LOG")

    @property
    def has_work(self) -> bool:
        return bool(self._sequences)

    def stats(self) -> EngineStats:
        running = min(len(self._sequences), self._slots)
        return EngineStats(running=running, waiting=len(self._sequences) - running, generated_tokens=self._generated)

    def load(self, folder: Path) -> Path:
        return folder

    def swap(self, weights: Path, version: str, commit: int, *, keep_kv: bool) -> None:
        self._version, self._commit = version, commit

    def add(self, rollout_id: str, rollout: Rollout, saved: Sequence[Sample]) -> None:
        max_tokens = rollout.max_tokens or self.max_model_len - len(rollout.prompt_token_ids)
        self._sequences += [
            _Sequence((rollout_id, index), len(sample.token_ids), max_tokens, rollout.logprobs)
            for index, sample in enumerate(saved)
            if sample.finish_reason is None
        ]

    def drop(self, rollout_id: str) -> None:
        self._sequences = [sequence for sequence in self._sequences if sequence.key[0] != rollout_id]

    def step(self) -> dict[str, list[Chunk]]:
        began = time.thread_time()
        chunks: dict[str, list[Chunk]] = {}
        for sequence in self._advance():
            (rollout_id, index), width = sequence.key, sequence.width
            pairs = self._pairs[places(index, sequence.length - 1)]
            tops, ending = (
                [pairs[:width]] if width else [],
                "length" if sequence.length >= sequence.max_tokens else None,
            )
            chunk = Chunk(index, [pairs[0][0]], [pairs[0][1]], tops, self._version, self._commit, False, ending)
            chunks.setdefault(rollout_id, []).append(chunk)
        self._count_cpu(began)
        return chunks

    def release(self, *, weights: bool, kv_cache: bool) -> None:
        """It holds no memory."""

    def restore_kv(self) -> None:
        """It holds no memory."""

    def _advance(self) -> list[_Sequence]:
        """Wait until a GPU would have finished the step, and return the sequences that gain a token."""
        self._step_at = max(self._step_at + self._step_seconds, time.monotonic())
        time.sleep(max(self._step_at - time.monotonic(), 0))
        running = self._sequences[: self._slots]
        for sequence in running:
            sequence.length += 1
        self._sequences = [sequence for sequence in self._sequences if sequence.length < sequence.max_tokens]
        self._generated += len(running)
        return running

    def _count_cpu(self, began: float) -> None:
        """Keep a total of the CPU time of the steps, which a benchmark subtracts from that of the process."""
        self._own_cpu += time.thread_time() - began
        if self._cpu_log and not self._sequences:
            Path(self._cpu_log).write_text(str(self._own_cpu))


class ColumnEngine(ChunkEngine):
    def step_columns(self) -> Any:
        from workers.engine.output import StepOutput  # The release has neither of these.
        from workers.model.draws import Drawn

        began = time.thread_time()
        running = self._advance()
        rows = np.array([places(sequence.key[1], sequence.length - 1) for sequence in running], np.int64)
        width = max((sequence.width for sequence in running), default=0)
        ids, logprobs = self._ids[:, : max(width, 1)][rows], self._logprobs[:, : max(width, 1)][rows]
        drawn = Drawn(ids[:, 0], logprobs[:, 0], ids[:, :width], logprobs[:, :width])
        keys = [sequence.key for sequence in running]
        endings: Any = {one.key: ("length", None) for one in running if one.length >= one.max_tokens}
        self._count_cpu(began)
        return StepOutput(self._version, self._commit, keys, drawn, [False] * len(keys), endings, {})
