"""Turns a result back into the log that it was built from, so that a task can go on from there.

A result may have been saved, read again or edited, so everything that a worker or the archive relies on is checked.
"""

from typing import Annotated, Any, Self

import numpy as np
from pydantic import ConfigDict, Field, model_validator

from orchestrator.errors import InvalidRequest
from orchestrator.protocol.columns import BASIC, COLUMNS, EXPERTS, ID, TOP, asked_in, numbers
from orchestrator.protocol.experts import ExpertShape
from orchestrator.protocol.log_format import LogWriter, Origin, Rows
from orchestrator.protocol.rollouts import Label, Rollout, RunNumber
from orchestrator.protocol.samples import FinishReason, StopReason, can_go_on
from orchestrator.protocol.tokens import Tokens
from orchestrator.protocol.validation import Checked

_Commit = Annotated[int, Field(ge=0, lt=2**53)]


class _Part(Checked):
    model_config = ConfigDict(extra="ignore")


class _Weights(_Part):
    version: Label
    run: RunNumber = 0


class _Span(_Weights):
    start: int
    end: int
    stale_kv: bool = False


class _PromptScores(_Weights):
    logprobs: Any
    top_logprobs: Any


class _Sample(_Part):
    """The token columns are its extra fields, which each column checks for itself."""

    model_config = ConfigDict(extra="allow")

    weight_versions: list[_Span]
    finish_reason: FinishReason
    stop_reason: StopReason = None

    @model_validator(mode="after")
    def _spans_are_contiguous(self) -> Self:
        starts = [0, *(span.end for span in self.weight_versions)]
        if any(not start == span.start < span.end for start, span in zip(starts, self.weight_versions, strict=False)):
            raise ValueError("weight_versions: the spans must cover each token once, in order")
        return self

    @property
    def length(self) -> int:
        return self.weight_versions[-1].end if self.weight_versions else 0

    def tokens(self, rollout: Rollout, vocab_size: int, experts: ExpertShape | None) -> Tokens:
        given, wanted = self.model_extra or {}, dict.fromkeys(BASIC, 1) | dict(asked_in(rollout) if self.length else ())
        columns = {}
        for name, value in wanted.items():
            if name == EXPERTS.name:
                assert experts
                prompt_rows = len(rollout.prompt_token_ids) - rollout.routed_experts_start
                columns[name] = EXPERTS.parse_rows(given.get(name), self.length, prompt_rows, experts)
            else:
                columns[name] = COLUMNS[name].parse(given.get(name), self.length, value, vocab_size)
        return Tokens(columns)


class _Continuation(_Part):
    commits: tuple[list[_Commit | None], _Commit] | None = None
    """The commit of each sample's first token, and that of the rollout's last."""


class AbortedResult(_Part):
    samples: list[_Sample]
    prompt_logprobs: _PromptScores | None = None
    continuation: _Continuation

    @property
    def first_span(self) -> _Span | None:
        return next((span for sample in self.samples for span in sample.weight_versions), None)

    def entries(
        self, rollout: Rollout, vocab_size: int, commit: int, experts: ExpertShape | None = None
    ) -> list[bytes]:
        """`commit` is the current one of the rollout's policy. It stands in for those that the result does not give."""
        if len(self.samples) != rollout.n:
            raise InvalidRequest(f"it has {len(self.samples)} samples, and its rollout had {rollout.n}; keep them all")
        log = LogWriter(asked_in(rollout))
        if rollout.prompt_logprobs is not None and self.samples[0].length:
            self._write_prompt_scores(log, rollout, vocab_size)
        tokens = [sample.tokens(rollout, vocab_size, experts) for sample in self.samples]
        for index, span, drawn_at in self._in_order_of_commits(commit):
            origin, part = Origin(span.version, drawn_at, span.run), tokens[index][span.start : span.end]
            if part.experts and part.experts.prompt is not None:
                log.add_prompt_experts(origin, part.experts.prompt)
            log.add(origin, Rows(part, index, span.stale_kv), 0, len(part))
        for index, sample in enumerate(self.samples):
            if not can_go_on(sample.finish_reason, sample.stop_reason):
                log.end(Origin("", commit), (index, sample.finish_reason, sample.stop_reason))
        return log.take()

    def _in_order_of_commits(self, current: int) -> list[tuple[int, _Span, int]]:
        """Return each span between its sample's index and its commit.

        A lag needs only the commits of first tokens and of the last token, so every later span gets the latter.
        """
        firsts, last = self.continuation.commits or ([], current)
        known, last = dict(enumerate(firsts)), min(last, current)
        spans = [
            (index, span, last if span.start or (first := known.get(index)) is None else min(first, last))
            for index, sample in enumerate(self.samples)
            for span in sample.weight_versions
        ]
        return sorted(spans, key=lambda one: one[2])

    def _write_prompt_scores(self, log: LogWriter, rollout: Rollout, vocab_size: int) -> None:
        if (scores := self.prompt_logprobs) is None:
            raise InvalidRequest("it lacks its prompt_logprobs")
        length = len(rollout.prompt_token_ids)
        columns = {"token_ids": np.zeros(length, ID), "logprobs": numbers("prompt_logprobs", scores.logprobs, length)}
        if rollout.prompt_logprobs:
            columns[TOP.name] = TOP.parse(scores.top_logprobs, length, rollout.prompt_logprobs, vocab_size)
        log.add_prompt_scores(Origin(scores.version, 0, scores.run), Tokens(columns)[1:])
