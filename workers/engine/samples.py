"""The unfinished samples in an engine: how one begins, what each new token means for it, and how it ends."""

import threading
from collections import abc
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from typing import TYPE_CHECKING

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.protocol.samples import SavedSample
from workers.engine.constraints import Allowed, Constraint
from workers.engine.experts import EXPERTS_SALT
from workers.engine.lanes import LoadedLane
from workers.engine.output import Ending, SampleKey, StepOutput
from workers.engine.runner import Runner
from workers.engine.sampling import Penalties, sample_settings
from workers.engine.scoring import Rescoring, Scoring
from workers.engine.speculation import Speculation
from workers.engine.stopping import Stopping, StopStrings, model_end_tokens
from workers.scheduling.scheduler import OnToken, Scheduler
from workers.scheduling.sequence import Sequence

if TYPE_CHECKING:
    from orchestrator.protocol.rollouts import Rollout
    from orchestrator.text.grammars import Grammar, Grammars
    from orchestrator.text.tokenizer import Tokenizer

PRIVATE_SALT = b"\xff"
"""It begins the salt of a sequence that has overflowed. No text is encoded with this byte, so no request has it."""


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


class OpenSamples:
    """It enters each sample's sequence in the scheduler and the runner, and takes it out of both when it ends."""

    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        speculation: Speculation,
        lanes: abc.Mapping[str, LoadedLane],
        architecture: Architecture,
        tokenizer: "Tokenizer | None",
        max_model_len: int,
        threads: int,
    ) -> None:
        self.by_sequence: dict[Sequence, _OpenSample] = {}
        self._scheduler, self._runner, self._speculation, self._lanes = scheduler, runner, speculation, lanes
        self._architecture, self._tokenizer, self._max_model_len = architecture, tokenizer, max_model_len
        self._threads, self._making_grammars = threads, threading.Lock()
        self._rollouts: dict[str, _OpenRollout] = {}
        self._unchecked: list[Sequence] = []
        """Sequences that may have to end without another token. Steps check only these, since the queue can be long."""

    def compile_grammar(self, rollout: "Rollout") -> "Grammar | None":
        if grammar := self._grammar(rollout):
            grammar.expect(rollout.n)
        return grammar

    def add(self, rollout_id: str, rollout: "Rollout", saved: abc.Sequence[SavedSample], lane: str) -> None:
        if rollout_id in self._rollouts:
            raise ValueError(f"rollout {rollout_id} is in this engine already")
        if lane not in self._lanes:
            raise ValueError(f"rollout {rollout_id} is for lane {lane!r}, which has not been assigned")
        prompt, runner = rollout.prompt_token_ids, self._runner
        stopping = Stopping(rollout, self._architecture, self._max_model_len, self._tokenizer)
        opened, constraint = _OpenRollout(rollout, stopping), self._constraint(rollout, stopping)
        settings = sample_settings(rollout, self._architecture.vocab_size)
        salt = (rollout.cache_salt or "").encode(errors="surrogatepass")
        if rollout.return_routed_experts:
            salt = EXPERTS_SALT + salt
        for index, sample in enumerate(saved or [SavedSample()] * rollout.n):
            if sample.finish_reason is not None:
                continue
            sequence = Sequence([*prompt, *sample.token_ids], len(prompt), lane, salt, rollout.priority)
            output = sequence.tokens[len(prompt) :]
            strings = stopping.watch(output)
            runner.settings[sequence] = settings[index]
            if rollout.return_sampling_mask:
                runner.masked.add(sequence)
            if rollout.return_routed_experts:
                runner.experts_start[sequence] = rollout.routed_experts_start
            if constraint:
                runner.allowed[sequence] = Allowed(constraint, sequence, rollout.min_tokens)
                runner.slow_masks.enter(runner.allowed[sequence])
            self._renew_penalties(sequence, opened)
            scoring = None
            if rollout.prompt_logprobs is not None and index == 0 and not output:
                scoring = (
                    Rescoring(rollout, settings[0], constraint, stopping.forbidden_early)
                    if rollout.rescore
                    else Scoring(list(prompt), rollout.prompt_logprobs)
                )
            opened.unfinished[index] = sequence
            self._rollouts[rollout_id] = opened
            self.by_sequence[sequence] = _OpenSample((rollout_id, index), opened, strings, sample.first_commit)
            if constraint and isinstance(scoring, Rescoring):
                runner.slow_masks.begin_audit(sequence, scoring)
            else:
                self._schedule(sequence, scoring)
            if output or sample.first_commit is not None:
                self._unchecked.append(sequence)
        if opened.unfinished:
            self._speculation.enter(list(opened.unfinished.values()))

    def drop(self, rollout_id: str) -> None:
        if rollout := self._rollouts.get(rollout_id):
            for sequence in list(rollout.unfinished.values()):
                self._forget(sequence)

    def waiting(self) -> dict[SampleKey, int]:
        return {self.by_sequence[sequence].key: len(sequence.tokens) for sequence in self._scheduler.waiting}

    def withdraw(self, key: SampleKey) -> None:
        self._forget(self._rollouts[key[0]].unfinished[key[1]])

    def uses(self, lane: str) -> bool:
        return any(sequence.lane == lane for sequence in self.by_sequence)

    def recheck(self, lane: str) -> None:
        """The lane has a new version, which may put its samples beyond their `max_version_lag`."""
        self._unchecked += [sequence for sequence in self.by_sequence if sequence.lane == lane]

    def schedule_audits(self) -> None:
        for sequence, scoring in self._runner.slow_masks.take_ready_audits():
            self._schedule(sequence, scoring)

    def end_overdue(self, output: StepOutput) -> None:
        """End the samples that may not draw another token."""
        unchecked, self._unchecked = self._unchecked, []
        for sequence in unchecked:
            if sequence in self.by_sequence and (ending := self._overdue(sequence)):
                self.end(sequence, ending, output)

    def most_of_draft(self, sequence: Sequence, draft: list[int]) -> int:
        """Return how many tokens of a draft the sequence may try."""
        rollout, length = self.by_sequence[sequence].rollout, len(sequence.tokens) - sequence.prompt_length
        if sequence.scoring or sequence.salt.startswith(PRIVATE_SALT):
            return 0
        # All of a step's draws lie on one side of `min_tokens`, and none follows a token that may end the sample.
        least, most = rollout.request.min_tokens, rollout.stopping.max_tokens
        draft = draft[: max((min(least, most) if length < least else most) - length - 1, 0)]
        draft = list(takewhile(lambda token_id: token_id not in rollout.stopping.possible_ends, draft))
        allowed = self._runner.allowed.get(sequence)
        return self._runner.slow_masks.most_of_draft(allowed, draft) if allowed and draft else len(draft)

    def recorder(self, output: StepOutput, cut_short: abc.Mapping[Sequence, int]) -> OnToken:
        """Return the function for `Scheduler.commit` that notes each accepted token, and any ending, in `output`."""
        samples, add_row = self.by_sequence, output.samples.append

        def record(sequence: Sequence, token_id: int) -> bool:
            sample, length = samples[sequence], len(sequence.tokens)
            add_row(sample.key)
            is_quiet = length < sample.quiet_until and token_id not in sample.rollout.stopping.possible_ends
            return (is_quiet or self._examine(sequence, sample, token_id, output)) and length != cut_short.get(sequence)

        return record

    def end(self, sequence: Sequence, ending: Ending, output: StepOutput) -> None:
        output.endings[self.by_sequence[sequence].key] = ending
        self._forget(sequence)

    @cached_property
    def _grammars(self) -> "Grammars":
        from orchestrator.text.grammars import Grammars  # An engine that meets no grammar runs without llguidance.

        assert self._tokenizer is not None
        ends = model_end_tokens(self._architecture, self._tokenizer)
        return Grammars(self._tokenizer, self._architecture.vocab_size, ends, self._threads)

    def _grammar(self, rollout: "Rollout") -> "Grammar | None":
        if not rollout.structured_outputs:
            return None
        with self._making_grammars:
            grammars = self._grammars
        return grammars.compile(rollout.structured_outputs)

    def _constraint(self, rollout: "Rollout", stopping: Stopping) -> Constraint | None:
        grammar = self._grammar(rollout)
        if not (grammar or rollout.allowed_token_ids):
            return None
        return Constraint(rollout, grammar, stopping, self._architecture.vocab_size)

    def _schedule(self, sequence: Sequence, scoring: Scoring | None) -> None:
        if scoring:
            self._runner.scoring[sequence] = scoring
            sequence.scoring, sequence.scored_from = True, scoring.first_position
        self._scheduler.add(sequence)

    def _overdue(self, sequence: Sequence) -> Ending | None:
        sample = self.by_sequence[sequence]
        # The worker that began this sample may have had a longer max_model_len.
        if len(sequence.tokens) - sequence.prompt_length >= sample.rollout.stopping.max_tokens:
            return "length", None
        lag, commit = sample.rollout.request.max_version_lag, self._lanes[sequence.lane].commit
        if lag is not None and sample.first_commit is not None and commit - sample.first_commit > lag:
            return "abort", "stale"
        return None

    def _examine(self, sequence: Sequence, sample: _OpenSample, token_id: int, output: StepOutput) -> bool:
        """Do what a sample's newest token calls for, and return whether the sample goes on."""
        rollout, runner = sample.rollout, self._runner
        length = len(sequence.tokens) - sequence.prompt_length
        if sample.first_commit is None:
            sample.first_commit = self._lanes[sequence.lane].commit
        if scoring := runner.scoring.pop(sequence, None):
            output.prompt_scores[sample.key[0]] = scoring.scores
        ending = rollout.stopping.after(token_id, length, sample.stop_strings)
        if (allowed := runner.allowed.get(sequence)) and allowed.is_closing:
            ending = rollout.stopping.closed_by(token_id)
        if ending:
            self.end(sequence, ending, output)
            return False
        least, most = rollout.request.min_tokens, rollout.stopping.max_tokens
        if length == least:
            self._renew_penalties(sequence, rollout)
        if sample.stop_strings is None:
            sample.quiet_until = sequence.prompt_length + (least if length < least < most else most)
        return True

    def _renew_penalties(self, sequence: Sequence, rollout: _OpenRollout) -> None:
        self._runner.penalties.pop(sequence, None)
        # A constraint applies `min_tokens` itself, because it alone knows whether anything else is left to draw.
        forbidden = frozenset() if sequence in self._runner.allowed else rollout.stopping.forbidden_early
        if penalties := Penalties.of(rollout.request, sequence, forbidden):
            self._runner.penalties[sequence] = penalties

    def _forget(self, sequence: Sequence) -> None:
        if sequence in self._runner.slow_masks.audits:
            self._runner.slow_masks.abandon_audit(sequence)
        else:
            self._scheduler.remove(sequence)
        self._runner.forget(sequence)
        self._speculation.forget(sequence)
        sample = self.by_sequence.pop(sequence)
        rollout_id, index = sample.key
        del sample.rollout.unfinished[index]
        if not sample.rollout.unfinished:
            del self._rollouts[rollout_id]
