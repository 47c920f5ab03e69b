"""An engine without a model that draws tokens at a GPU's pace: 20,000 a second from 256 sequences.

$TOKENS_PER_SECOND sets another pace.
"""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.errors import InvalidRequest
from orchestrator.protocol.experts import pack_rows
from orchestrator.protocol.rollouts import Rollout
from orchestrator.protocol.samples import SavedSample
from orchestrator.settings import EngineSettings
from workers.backends.setup import DEFAULT_LIMITS
from workers.engine import EngineProtocol, EngineStats, StepOutput
from workers.engine.masks import Masks
from workers.engine.output import Ending, SampleKey
from workers.model.draws import Drawn
from workers.model.weights import NamedTensors

FULL_BATCH = 256
PERIOD = 1009
"""A sample's tokens and log-probabilities repeat after this many, so that they come from a table."""
MAX_TOP_LOGPROBS = 128


def table(vocab_size: int) -> tuple[np.ndarray, np.ndarray]:
    """The ids and log-probabilities of each place: the drawn token, and then the other top ones."""
    random = np.random.default_rng(0)
    ids = np.array([random.choice(vocab_size - 3, MAX_TOP_LOGPROBS, replace=False) + 3 for _ in range(PERIOD)])
    logprobs = -random.random((PERIOD, MAX_TOP_LOGPROBS)).cumsum(axis=1)
    return ids.astype(np.int32), logprobs


def places(sample: int, positions: Any) -> Any:
    """The rows of the table that a sample draws at these positions. It draws the first token of each row."""
    return (positions + 61 * sample) % PERIOD


def expert_table(layers: int, top_k: int, num_experts: int) -> np.ndarray:
    """The packed routed experts of each position, which repeat as the tokens do."""
    places = np.arange(PERIOD)[:, None, None] + np.arange(layers)[:, None] + np.arange(top_k)
    return pack_rows(places % num_experts, num_experts)


@dataclass(slots=True)
class _Sequence:
    key: SampleKey
    length: int
    max_tokens: int
    width: int
    has_masks: bool
    prompt_length: int
    prompt_experts: np.ndarray | None
    """It is set if the rollout asked for routed experts."""
    has_slot: bool = False
    """As in the real engine, a sequence takes a free slot only when a step begins."""


class ColumnEngine(EngineProtocol):
    """It reads every version that it is given and keeps none. A token's sampling mask holds only that token."""

    def __init__(self, settings: EngineSettings, base: Path) -> None:
        self.dtype, self.is_bit_exact, self.block_size = settings.compute, False, settings.block_size
        self.max_model_len, self.weights_memory = settings.max_model_len or 1_000_000, 0
        self.max_num_seqs = settings.max_num_seqs or DEFAULT_LIMITS.max_num_seqs
        self.max_num_batched_tokens = settings.max_num_batched_tokens or DEFAULT_LIMITS.max_num_batched_tokens
        model = Architecture.from_folder(base)
        self._ids, self._logprobs = table(model.vocab_size)
        self._experts = expert_table(*model.expert_shape or (0, 0, 1))
        self._sequences: list[_Sequence] = []
        self._versions: dict[str, tuple[str, int]] = {}
        self._generated = 0
        self._step_seconds, self._step_at = FULL_BATCH / float(os.environ.get("TOKENS_PER_SECOND", 20_000)), 0.0
        self._own_cpu, self._cpu_log = 0.0, os.environ.get("ENGINE_CPU_LOG")

    @property
    def has_work(self) -> bool:
        return bool(self._sequences)

    def stats(self) -> EngineStats:
        running = min(len(self._sequences), self.max_num_seqs)
        return EngineStats(running=running, waiting=len(self._sequences) - running, generated_tokens=self._generated)

    def bytes_for(self, stored_size: int, *, is_adapter: bool) -> int:
        return 0

    def load(self, tensors: NamedTensors, *, known_finite: bool = False) -> list[str]:
        return [name for name, _ in tensors]

    def load_adapter(self, tensors: NamedTensors) -> list[str]:
        return self.load(tensors)

    def overflows(self, weights: object, adapter: object) -> bool:
        return False

    def overflows_on_host(self, tensors: NamedTensors, adapter: NamedTensors, *, known_finite: bool) -> bool:
        self.load(tensors)
        return False

    def assign(self, lane: str, weights: object, adapter: object, version: str, commit: int, *, keep_kv: bool) -> None:
        self._versions[lane] = version, commit

    def unassign(self, lane: str) -> None:
        del self._versions[lane]

    def compile_grammar(self, rollout: Rollout) -> None:
        """`add` refuses every constraint."""

    def add(self, rollout_id: str, rollout: Rollout, saved: Sequence[SavedSample] = (), lane: str = "") -> None:
        if rollout.is_constrained or rollout.rescore:
            raise InvalidRequest("an engine without a model cannot apply a constraint or score a sample again")
        prompt, experts = len(rollout.prompt_token_ids), None
        if rollout.return_routed_experts:
            experts = self._experts[np.arange(rollout.routed_experts_start, prompt) % PERIOD]
        max_tokens = rollout.max_tokens or self.max_model_len - prompt
        asked = max_tokens, rollout.logprobs, rollout.return_sampling_mask, prompt, experts
        self._sequences += [
            _Sequence((rollout_id, index), len(sample.token_ids), *asked)
            for index, sample in enumerate(saved or [SavedSample()] * rollout.n)
            if sample.finish_reason is None
        ]

    def drop(self, rollout_id: str) -> None:
        self._sequences = [sequence for sequence in self._sequences if sequence.key[0] != rollout_id]

    def waiting(self) -> dict[SampleKey, int]:
        return {one.key: one.prompt_length + one.length for one in self._sequences if not one.has_slot}

    def withdraw(self, key: SampleKey) -> None:
        self._sequences = [sequence for sequence in self._sequences if sequence.key != key]

    def step_columns(self) -> StepOutput:
        began = time.thread_time()
        running = self._advance()
        rows = np.array([places(sequence.key[1], sequence.length - 1) for sequence in running], np.int64)
        width = max((sequence.width for sequence in running), default=0)
        ids, logprobs = self._ids[:, : max(width, 1)][rows], self._logprobs[:, : max(width, 1)][rows]
        drawn = Drawn(ids[:, 0], logprobs[:, 0], ids[:, :width], logprobs[:, :width])
        keys, asked = [one.key for one in running], [one.has_masks for one in running]
        masks = Masks(drawn.token_ids[asked], np.cumsum([0, *asked])) if any(asked) else None
        endings: dict[SampleKey, Ending] = {
            one.key: ("length", None) for one in running if one.length >= one.max_tokens
        }
        output = StepOutput(dict(self._versions), keys, drawn, [False] * len(keys), masks, endings, {}, [])
        if prompts := {row: one.prompt_experts for row, one in enumerate(running) if one.prompt_experts is not None}:
            experts = self._experts[[(one.prompt_length + one.length - 2) % PERIOD for one in running]]
            firsts = {row: rows for row, rows in prompts.items() if running[row].length == 1}
            output = output._replace(experts=experts, prompt_experts=firsts)
        self._count_cpu(began)
        return output

    def release(self, *, weights: bool, kv_cache: bool) -> None:
        """It holds no memory."""

    def restore_kv(self) -> None:
        """It holds no memory."""

    def _advance(self) -> list[_Sequence]:
        """Wait until a GPU would have finished the step, and return the sequences that gain a token."""
        self._step_at = max(self._step_at + self._step_seconds, time.monotonic())
        time.sleep(max(self._step_at - time.monotonic(), 0))
        running = self._sequences[: self.max_num_seqs]
        for sequence in running:
            sequence.length, sequence.has_slot = sequence.length + 1, True
        self._sequences = [sequence for sequence in self._sequences if sequence.length < sequence.max_tokens]
        self._generated += len(running)
        return running

    def _count_cpu(self, began: float) -> None:
        """Keep a total of the CPU time of the steps, which a benchmark subtracts from that of the process."""
        self._own_cpu += time.thread_time() - began
        if self._cpu_log and not self._sequences:
            Path(self._cpu_log).write_text(str(self._own_cpu))
