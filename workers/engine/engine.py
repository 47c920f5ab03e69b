"""One model replica. A step is: plan, run, record."""

import time
from collections import abc
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.protocol.samples import Chunk, Sample
from workers.backends import host, open_backend
from workers.engine.capacity import check_length, plan_capacity
from workers.engine.output import Ending, SampleKey, StepOutput
from workers.engine.runner import NOTHING_DRAWN, Runner, RunningStep
from workers.engine.sampling import Penalties, sample_settings
from workers.engine.scoring import Scoring
from workers.engine.stopping import Stopping, StopStrings, load_tokenizer
from workers.model.draws import Drawn
from workers.model.weights import Weights
from workers.scheduling.scheduler import Scheduler
from workers.scheduling.sequence import Sequence
from workers.scheduling.stats import EngineStats

if TYPE_CHECKING:
    from orchestrator.protocol.rollouts import Rollout
    from orchestrator.settings import EngineSettings
    from workers.model.loading import StoredVersion


@dataclass(slots=True)
class _OpenRollout:
    request: "Rollout"
    stopping: Stopping
    unfinished: dict[int, Sequence] = field(default_factory=dict)


@dataclass(slots=True)
class _OpenSample:
    key: SampleKey
    rollout: _OpenRollout
    stop_strings: StopStrings | None
    first_commit: int | None
    quiet_until: int = 0
    """While the sequence is shorter than this, a new token needs no attention unless it is an end token."""


class Engine:
    """`load` may be called from any thread. Everything else belongs to one thread."""

    def __init__(self, settings: "EngineSettings", base: Path) -> None:
        """`base` holds the configuration and the tokenizer. Weights come through `load` and `swap`."""
        self._settings = settings
        self.architecture = architecture = Architecture.from_folder(base)
        check_length(settings, architecture.max_positions)
        self.backend = backend = open_backend(settings, architecture, base)
        self.dtype = backend.dtype
        capacity = plan_capacity(settings, architecture.max_positions, backend.block_size, backend.memory())
        self.max_model_len = capacity.max_model_len
        self._runner = Runner(backend)
        self._tokenizer = load_tokenizer(base)
        self._scheduler = Scheduler(
            num_blocks=capacity.num_blocks,
            block_size=backend.block_size,
            max_num_seqs=settings.max_num_seqs,
            token_budget=settings.max_num_batched_tokens,
        )
        self._weights: Weights | None = None
        self._version, self._commit = "", 0
        self._rollouts: dict[str, _OpenRollout] = {}
        self._samples: dict[Sequence, _OpenSample] = {}
        self._unchecked: list[Sequence] = []
        """Sequences that may have to end without another token. Steps check only these, since the queue can be long."""
        self._ahead: RunningStep | None = None
        """The next step, which the device is already running."""
        self.kv_wait_ms = 0.0
        """The time that steps have taken since the last swap, until every sample that it interrupted drew again."""
        self._awaiting_kv: set[Sequence] = set()
        self._has_kv = False
        self.restore_kv()

    @property
    def has_work(self) -> bool:
        return bool(self._samples)

    def stats(self) -> EngineStats:
        return self._scheduler.stats()

    def load(self, folder: "Path | StoredVersion") -> Weights:
        """Stage a checkpoint. This changes nothing in the engine, so steps may go on meanwhile."""
        from workers.model.loading import load_weights  # An engine that reads no file runs without ml_dtypes.

        try:
            return load_weights(folder, self.architecture, self.backend)
        finally:
            host.trim_heap()

    def swap(self, weights: Weights, version: str, commit: int, *, keep_kv: bool) -> Weights | None:
        """Returns the old weights, so that the caller chooses which thread pays for freeing them."""
        self._abandon_step_ahead()
        self.backend.serve(weights)
        old, self._weights = self._weights, weights
        self._version, self._commit = version, commit
        interrupted = self._awaiting_kv.union(self._scheduler.running)
        self._scheduler.invalidate(keep_kv=keep_kv)
        self._awaiting_kv, self.kv_wait_ms = interrupted.difference(self._scheduler.running), 0.0
        self._unchecked = list(self._samples)
        return old

    def add(self, rollout_id: str, rollout: "Rollout", saved: abc.Sequence[Sample] = ()) -> None:
        """`rollout` must fit and have a seed. `saved`, if given, is its `n` samples as another worker left them."""
        if rollout_id in self._rollouts:
            raise ValueError(f"rollout {rollout_id} is in this engine already")
        if not self._samples:  # Every sample of the step ahead has ended.
            self._abandon_step_ahead()
        prompt, runner = rollout.prompt_token_ids, self._runner
        opened = _OpenRollout(rollout, Stopping(rollout, self.architecture, self.max_model_len, self._tokenizer))
        settings = sample_settings(rollout, self.architecture.vocab_size, self._settings.logprobs_mode)
        salt = (rollout.cache_salt or "").encode(errors="surrogatepass")
        for index, sample in enumerate(saved or [Sample()] * rollout.n):
            if sample.finish_reason is not None:
                continue
            sequence = Sequence([*prompt, *sample.token_ids], len(prompt), salt)
            output = sequence.tokens[len(prompt) :]
            strings = opened.stopping.watch(output)
            runner.settings[sequence] = settings[index]
            self._renew_penalties(sequence, opened)
            if rollout.prompt_logprobs is not None and index == 0 and not output:
                sequence.scoring = True
                runner.scoring[sequence] = Scoring(prompt, rollout.prompt_logprobs)
            opened.unfinished[index] = sequence
            self._rollouts[rollout_id] = opened
            self._samples[sequence] = _OpenSample((rollout_id, index), opened, strings, sample.first_commit)
            self._scheduler.add(sequence)
            if output:
                self._unchecked.append(sequence)

    def drop(self, rollout_id: str) -> None:
        if rollout := self._rollouts.get(rollout_id):
            for sequence in list(rollout.unfinished.values()):
                self._forget(sequence)

    def step(self) -> dict[str, list[Chunk]]:
        """Run one step, and return its new chunks by rollout id. After an exception the engine must not be used."""
        return self._step(run_ahead=False).chunks()

    def step_columns(self) -> StepOutput:
        """Like `step`, but returns columns. It may also start the next step, which a rollout added later misses."""
        return self._step(run_ahead=True)

    def release(self, *, weights: bool, kv_cache: bool) -> None:
        """Give memory back. Sequences stay, and are recomputed if their KV went."""
        if not (weights or kv_cache):
            return
        self._abandon_step_ahead()
        if weights:
            self._weights = None
            self.backend.serve(None)
        if kv_cache:
            self._scheduler.invalidate(keep_kv=False)
            self.backend.release_kv()
            self._has_kv = False
        self.backend.trim()

    def restore_kv(self) -> None:
        if not self._has_kv:
            self.backend.allocate_kv(self._scheduler.pool.total)
            self._has_kv = True

    def _step(self, *, run_ahead: bool) -> StepOutput:
        if self._weights is None or not self._has_kv:
            raise RuntimeError("the engine cannot step without its weights and its KV pool")
        output = StepOutput(self._version, self._commit, [], NOTHING_DRAWN, [], {}, {})
        unchecked, self._unchecked = self._unchecked, []
        for sequence in unchecked:
            if sequence in self._samples and (ending := self._overdue(sequence)):
                self._end(sequence, ending, output)

        began = time.monotonic()
        running = self._ahead or self._start(None)
        if running is None:
            return output
        # A prompt that is still unfinished has filled the running step. So only a waiting one makes the next larger.
        next_rows = self._settings.max_num_batched_tokens if self._scheduler.waiting else len(self._scheduler.running)
        run_ahead = run_ahead and self._runner.may_run_ahead(max(running.rows, next_rows))
        self._ahead = self._start(running) if run_ahead else None
        drawn = running.wait()
        if self._awaiting_kv:
            self.kv_wait_ms = round(self.kv_wait_ms + (time.monotonic() - began) * 1000, 3)
            self._awaiting_kv.difference_update(running.drawing)
        return self._record(running, drawn, output)

    def _start(self, running: RunningStep | None) -> RunningStep | None:
        after = running.plan if running else None
        plan = self._scheduler.plan(after)
        assert self._weights is not None
        return self._runner.start(plan, self._weights, after) if plan.work else None

    def _abandon_step_ahead(self) -> None:
        """Throw away its tokens. Random numbers have no state, so a sample that goes on loses none of them."""
        if ahead := self._ahead:
            self._ahead = None
            ahead.abandon()
            self._scheduler.abandon(ahead.plan)

    def _overdue(self, sequence: Sequence) -> Ending | None:
        sample = self._samples[sequence]
        # The worker that began this sample may have had a longer max_model_len.
        if len(sequence.tokens) - sequence.prompt_length >= sample.rollout.stopping.max_tokens:
            return "length", None
        lag = sample.rollout.request.max_version_lag
        if lag is not None and sample.first_commit is not None and self._commit - sample.first_commit > lag:
            return "abort", "stale"
        return None

    def _record(self, running: RunningStep, drawn: Drawn, output: StepOutput) -> StepOutput:
        plan, drawing, stale_kv = running.plan, running.drawing, running.stale_kv
        # A step that was started ahead may hold sequences that have ended or been dropped since.
        if not all(map(self._samples.__contains__, drawing)):
            rows = [row for row, sequence in enumerate(drawing) if sequence in self._samples]
            plan = plan._replace(draws=tuple(plan.draws[row] for row in rows))
            drawing, stale_kv, drawn = [drawing[row] for row in rows], [stale_kv[row] for row in rows], drawn.take(rows)
        token_ids = drawn.token_ids.tolist()
        self._scheduler.commit(plan, token_ids)
        for sequence, token_id in zip(drawing, token_ids, strict=True):
            sample = self._samples[sequence]
            output.samples.append(sample.key)
            if len(sequence.tokens) >= sample.quiet_until or token_id in sample.rollout.stopping.end_tokens:
                self._examine(sequence, sample, token_id, output)
        return output._replace(drawn=drawn, stale_kv=stale_kv)

    def _examine(self, sequence: Sequence, sample: _OpenSample, token_id: int, output: StepOutput) -> None:
        """Do what a sample's newest token calls for."""
        rollout, runner = sample.rollout, self._runner
        length = len(sequence.tokens) - sequence.prompt_length
        if sample.first_commit is None:
            sample.first_commit = self._commit
        if scoring := runner.scoring.pop(sequence, None):
            output.prompt_scores[sample.key[0]] = scoring.scores
        if ending := rollout.stopping.after(token_id, length, sample.stop_strings):
            self._end(sequence, ending, output)
        elif length == rollout.request.min_tokens:
            self._renew_penalties(sequence, rollout)
        elif penalties := runner.penalties.get(sequence):
            penalties.count(token_id)
        elif sample.stop_strings is None:
            sample.quiet_until = sequence.prompt_length + rollout.stopping.max_tokens

    def _renew_penalties(self, sequence: Sequence, rollout: _OpenRollout) -> None:
        self._runner.penalties.pop(sequence, None)
        if penalties := Penalties.of(rollout.request, sequence, rollout.stopping.forbidden_early):
            self._runner.penalties[sequence] = penalties

    def _end(self, sequence: Sequence, ending: Ending, output: StepOutput) -> None:
        output.endings[self._samples[sequence].key] = ending
        self._forget(sequence)

    def _forget(self, sequence: Sequence) -> None:
        self._scheduler.remove(sequence)
        self._runner.forget(sequence)
        self._awaiting_kv.discard(sequence)
        sample = self._samples.pop(sequence)
        rollout_id, index = sample.key
        del sample.rollout.unfinished[index]
        if not sample.rollout.unfinished:
            del self._rollouts[rollout_id]
