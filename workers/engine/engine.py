"""One model replica. A step is: plan, run, record."""

import math
import time
from collections import abc
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.protocol.samples import Sample
from workers.backends import host, open_backend
from workers.engine.capacity import check_length, plan_capacity
from workers.engine.constraints import Allowed, Constraint
from workers.engine.lanes import LoadedLane
from workers.engine.masks import Masks
from workers.engine.output import Ending, SampleKey, StepOutput
from workers.engine.protocol import EngineProtocol
from workers.engine.runner import NOTHING_DRAWN, Runner, RunningStep
from workers.engine.sampling import Penalties, sample_settings
from workers.engine.scoring import Rescoring, Scoring
from workers.engine.stopping import Stopping, StopStrings, load_tokenizer, model_end_tokens
from workers.model import loading
from workers.model.adapters import Adapter
from workers.model.draws import Drawn
from workers.model.loading import NamedTensors
from workers.model.trial import TRIAL_BLOCK, trial_batch, trial_tokens
from workers.model.weights import Weights
from workers.scheduling.scheduler import Scheduler
from workers.scheduling.sequence import Sequence
from workers.scheduling.stats import EngineStats

if TYPE_CHECKING:
    from orchestrator.protocol.rollouts import Rollout
    from orchestrator.settings import EngineSettings
    from orchestrator.text.grammars import Grammar, Grammars


@dataclass(slots=True)
class _OpenRollout:
    request: "Rollout"
    lane: str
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


class Engine(EngineProtocol):
    """The built-in engine. `EngineProtocol` documents its methods."""

    def __init__(self, settings: "EngineSettings", base: Path) -> None:
        self._settings = settings
        self.architecture = architecture = Architecture.from_folder(base)
        check_length(settings, architecture.max_positions)
        self.backend = backend = open_backend(settings, architecture, base)
        self.dtype, self.is_bit_exact, self.block_size = backend.dtype, backend.is_bit_exact, backend.block_size
        memory = backend.memory()
        capacity = plan_capacity(settings, architecture.max_positions, backend.block_size, memory)
        self.weights_memory = memory.weights
        self.max_model_len = capacity.max_model_len
        self._runner = Runner(backend)
        self._tokenizer = load_tokenizer(base)
        self._scheduler = Scheduler(
            num_blocks=capacity.num_blocks,
            block_size=backend.block_size,
            max_num_seqs=settings.max_num_seqs,
            token_budget=settings.max_num_batched_tokens,
            first_block=TRIAL_BLOCK + 1,
        )
        self.lanes = {"": LoadedLane()}
        self._rollouts: dict[str, _OpenRollout] = {}
        self._samples: dict[Sequence, _OpenSample] = {}
        self._unchecked: list[Sequence] = []
        """Sequences that may have to end without another token. Steps check only these, since the queue can be long."""
        self._ahead: RunningStep | None = None
        """The next step, which the device is already running."""
        self._kv_wait_ms = 0.0
        self._awaiting_kv: set[Sequence] = set()
        self._has_kv = False
        self.restore_kv()

    @property
    def has_work(self) -> bool:
        return bool(self._samples)

    @property
    def kv_wait_ms(self) -> float:
        return self._kv_wait_ms

    def stats(self) -> EngineStats:
        return self._scheduler.stats()

    def load(self, tensors: NamedTensors, *, known_finite: bool = False) -> Weights:
        try:
            return loading.load_weights(tensors, self.architecture, self.backend, known_finite=known_finite)
        finally:
            host.trim_heap()

    def load_adapter(self, tensors: NamedTensors) -> Adapter:
        return loading.load_adapter(tensors, self.architecture, self.backend)

    def overflows_on_host(self, tensors: NamedTensors, adapter: NamedTensors, *, known_finite: bool) -> bool:
        updates = loading.read_updates(adapter, self.architecture)
        return loading.overflows(tensors, updates, self.architecture, self.backend, known_finite=known_finite)

    def overflows(self, weights: Weights, adapter: Adapter | None) -> bool | None:
        """Try staged weights on a few tokens, between two steps. `None` means that the device cannot run them now."""
        if not self._has_kv:
            return None
        self._abandon_step_ahead()
        most = min(self.backend.block_size, self._settings.max_num_batched_tokens, self.max_model_len)
        batch = trial_batch(trial_tokens(self.architecture.vocab_size)[:most], adapted=adapter is not None)
        drawn = self.backend.try_batch(batch, weights, [adapter] if adapter else [])
        return None if drawn is None else not all(map(math.isfinite, drawn[0].logprobs))

    def compile_grammar(self, rollout: "Rollout") -> "Grammar | None":
        return self._grammars.compile(rollout.structured_outputs) if rollout.structured_outputs else None

    def bytes_for(self, stored_size: int, *, is_adapter: bool) -> int:
        return (self.backend.bytes_for_adapter if is_adapter else self.backend.bytes_for_weights)(stored_size)

    def assign(
        self, lane: str, weights: Weights, adapter: Adapter | None, version: str, commit: int, *, keep_kv: bool
    ) -> LoadedLane:
        """Make or change one lane. The sequences and cached blocks of other lanes stay as they are.

        Returns what the lane had, so that the caller chooses which thread pays for freeing it.
        """
        old = self.lanes.get(lane, LoadedLane())
        self._serve(self.lanes | {lane: LoadedLane(weights, adapter, version, commit)})
        interrupted = self._awaiting_kv.union(self._scheduler.running)
        self._scheduler.invalidate(lane, keep_kv=keep_kv)
        self._awaiting_kv, self._kv_wait_ms = interrupted.difference(self._scheduler.running), 0.0
        self._unchecked += [sequence for sequence in self._samples if sequence.lane == lane]
        return old

    def unassign(self, lane: str) -> LoadedLane:
        """Remove a lane other than the default one, and return what it had. Its rollouts must have gone first."""
        if not lane or lane not in self.lanes:
            raise ValueError(f"lane {lane!r} cannot be removed, since it is the default lane or was never assigned")
        if self.rollouts_of(lane):
            raise ValueError(f"lane {lane!r} cannot be removed while it has rollouts")
        old = self.lanes[lane]
        self._serve({name: other for name, other in self.lanes.items() if name != lane})
        self._scheduler.invalidate(lane, keep_kv=False)
        return old

    def rollouts_of(self, lane: str) -> list[str]:
        return [name for name, rollout in self._rollouts.items() if rollout.lane == lane]

    def add(self, rollout_id: str, rollout: "Rollout", saved: abc.Sequence[Sample] = (), lane: str = "") -> None:
        """`rollout` must fit and have a seed. `saved`, if given, is its `n` samples as another worker left them.

        Raises `InvalidRequest`, and changes nothing, if its `structured_outputs` cannot be compiled.
        """
        if rollout_id in self._rollouts:
            raise ValueError(f"rollout {rollout_id} is in this engine already")
        if lane not in self.lanes:
            raise ValueError(f"rollout {rollout_id} is for lane {lane!r}, which has not been assigned")
        if not self._samples:  # Every sample of the step ahead has ended.
            self._abandon_step_ahead()
        prompt, runner = rollout.prompt_token_ids, self._runner
        opened = _OpenRollout(rollout, lane, Stopping(rollout, self.architecture, self.max_model_len, self._tokenizer))
        constraint = self._constraint(rollout, opened.stopping)
        settings = sample_settings(rollout, self.architecture.vocab_size)
        salt = (rollout.cache_salt or "").encode(errors="surrogatepass")
        for index, sample in enumerate(saved or [Sample()] * rollout.n):
            if sample.finish_reason is not None:
                continue
            sequence = Sequence([*prompt, *sample.token_ids], len(prompt), salt, lane=lane)
            output = sequence.tokens[len(prompt) :]
            strings = opened.stopping.watch(output)
            runner.settings[sequence] = settings[index]
            if rollout.return_sampling_mask:
                runner.masked.add(sequence)
            if constraint:
                runner.allowed[sequence] = Allowed(constraint, sequence)
            self._renew_penalties(sequence, opened)
            if rollout.prompt_logprobs is not None and index == 0 and not output:
                scoring = runner.scoring[sequence] = self._scoring(rollout, settings[0], opened.stopping)
                sequence.scoring, sequence.scored_from = True, scoring.first_position
            opened.unfinished[index] = sequence
            self._rollouts[rollout_id] = opened
            self._samples[sequence] = _OpenSample((rollout_id, index), opened, strings, sample.first_commit)
            self._scheduler.add(sequence)
            if output or constraint or sample.first_commit is not None:
                self._unchecked.append(sequence)

    def drop(self, rollout_id: str) -> None:
        if rollout := self._rollouts.get(rollout_id):
            for sequence in list(rollout.unfinished.values()):
                self._forget(sequence)

    def release(self, *, weights: bool, kv_cache: bool) -> None:
        """Give memory back. Sequences stay, and are recomputed if their KV went.

        Once the weights have gone, a lane must be assigned again before it can step.
        """
        if not (weights or kv_cache):
            return
        self._abandon_step_ahead()
        if weights:
            self._serve({name: lane._replace(weights=None, adapter=None) for name, lane in self.lanes.items()})
        if kv_cache:
            for lane in self.lanes:
                self._scheduler.invalidate(lane, keep_kv=False)
            self.backend.release_kv()
            self._has_kv = False
        self.backend.trim()

    def restore_kv(self) -> None:
        if not self._has_kv:
            self.backend.allocate_kv(self._scheduler.pool.end)
            self._has_kv = True

    @cached_property
    def _grammars(self) -> "Grammars":
        from orchestrator.text.grammars import Grammars  # An engine that meets no grammar runs without llguidance.

        assert self._tokenizer is not None
        ends = model_end_tokens(self.architecture, self._tokenizer)
        return Grammars(self._tokenizer, self.architecture.vocab_size, ends)

    def _constraint(self, rollout: "Rollout", stopping: Stopping) -> Constraint | None:
        grammar = self.compile_grammar(rollout)
        if not (grammar or rollout.allowed_token_ids):
            return None
        return Constraint(rollout, grammar, stopping, self.architecture.vocab_size)

    def _scoring(self, rollout: "Rollout", settings: bytes, stopping: Stopping) -> Scoring:
        if rollout.rescore:
            return Rescoring(rollout, settings, partial(self._constraint, stopping=stopping), stopping.forbidden_early)
        return Scoring(rollout.prompt_token_ids, rollout.prompt_logprobs or 0)

    def _serve(self, lanes: dict[str, LoadedLane]) -> None:
        self._abandon_step_ahead()
        self.backend.serve(*dict.fromkeys(lane.weights for lane in lanes.values() if lane.weights))
        self.lanes = lanes

    def step_columns(self) -> StepOutput:
        default = self.lanes[""]
        if default.weights is None or not self._has_kv:
            raise RuntimeError("the engine cannot step without its weights and its KV pool")
        versions = {name: (lane.version, lane.commit) for name, lane in self.lanes.items()}
        output = StepOutput(versions, [], NOTHING_DRAWN, [], None, {}, {}, [])
        unchecked, self._unchecked = self._unchecked, []
        if overdue := {one: end for one in unchecked if one in self._samples and (end := self._overdue(one))}:
            for sequence, ending in overdue.items():
                self._end(sequence, ending, output)

        began = time.monotonic()
        running = self._ahead or self._start(None)
        if running is None:
            return output
        # A prompt that is still unfinished has filled the running step. So only a waiting one makes the next larger.
        next_rows = self._settings.max_num_batched_tokens if self._scheduler.waiting else len(self._scheduler.running)
        run_ahead = self._runner.may_run_ahead(running, next_rows)
        self._ahead = self._start(running) if run_ahead else None
        drawn, overflowed = running.wait()
        if self._awaiting_kv:
            self._kv_wait_ms = round(self._kv_wait_ms + (time.monotonic() - began) * 1000, 3)
            self._awaiting_kv.difference_update(running.drawing)
        output = self._record(running, drawn, overflowed, output)
        if overflowed:
            self._retry_or_drop(overflowed, output)
        return output

    def _retry_or_drop(self, overflowed: set[Sequence], output: StepOutput) -> None:
        """A sequence may only have met another's NaN in a shared prefix, so it is computed once more without sharing.

        Attention gives a later token of the same step a weight of zero, through which NaN still reaches earlier KV.
        """
        self._abandon_step_ahead()
        for sequence in reversed([sequence for sequence in self._samples if sequence in overflowed]):
            if sample := self._samples.get(sequence):
                rollout_id = sample.key[0]
                # No text is encoded with this first byte, so no request has this salt.
                private = b"\xff" + rollout_id.encode()
                if sequence.salt == private:
                    output.overflowed.append(rollout_id)
                    self.drop(rollout_id)
                else:
                    self._scheduler.restart(sequence, private)

    def _start(self, running: RunningStep | None) -> RunningStep | None:
        plan = self._scheduler.plan(running.plan if running else None)
        return self._runner.start(plan, self.lanes, running) if plan.work else None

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
        lag, commit = sample.rollout.request.max_version_lag, self.lanes[sequence.lane].commit
        if lag is not None and sample.first_commit is not None and commit - sample.first_commit > lag:
            return "abort", "stale"
        allowed = self._runner.allowed.get(sequence)
        return allowed.dead_end if allowed else None

    def _record(self, running: RunningStep, drawn: Drawn, overflowed: set[Sequence], output: StepOutput) -> StepOutput:
        plan, drawing, stale_kv = running.plan, running.drawing, running.stale_kv
        bits = drawn.mask_bits
        # A step that was started ahead may hold sequences that have ended or been dropped since.
        if overflowed or not all(map(self._samples.__contains__, drawing)):
            kept = set(filter(self._samples.__contains__, drawing)) - overflowed
            rows = [row for row, sequence in enumerate(drawing) if sequence in kept]
            plan = plan._replace(draws=tuple(plan.draws[row] for row in rows))
            drawing, stale_kv, drawn = [drawing[row] for row in rows], [stale_kv[row] for row in rows], drawn.take(rows)
            bits = None if bits is None else bits[[sequence in kept for sequence in running.masked]]
        if bits is not None and len(bits):
            output = output._replace(masks=Masks.from_bits(bits, [one in self._runner.masked for one in drawing]))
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
            sample.first_commit = self.lanes[sequence.lane].commit
        if scoring := runner.scoring.pop(sequence, None):
            output.prompt_scores[sample.key[0]] = scoring.scores
        ending, allowed = rollout.stopping.after(token_id, length, sample.stop_strings), runner.allowed.get(sequence)
        if allowed and allowed.is_closing:
            ending = rollout.stopping.closed_by(token_id)
        elif allowed and not (ending or allowed.is_fixed):
            allowed.update()
            ending = allowed.dead_end
        if ending:
            self._end(sequence, ending, output)
        elif length == rollout.request.min_tokens:
            self._renew_penalties(sequence, rollout)
        elif penalties := runner.penalties.get(sequence):
            penalties.count(token_id)
        elif sample.stop_strings is None and (allowed is None or allowed.is_fixed):
            sample.quiet_until = sequence.prompt_length + rollout.stopping.max_tokens

    def _renew_penalties(self, sequence: Sequence, rollout: _OpenRollout) -> None:
        self._runner.penalties.pop(sequence, None)
        # A constraint applies `min_tokens` itself, because it alone knows whether anything else is left to draw.
        forbidden = frozenset() if sequence in self._runner.allowed else rollout.stopping.forbidden_early
        if penalties := Penalties.of(rollout.request, sequence, forbidden):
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
