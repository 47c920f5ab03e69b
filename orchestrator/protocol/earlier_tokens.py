"""Turns a result back into the log that it was built from, so that a task can go on from there.

A result may have been saved, read again or edited, so everything that a worker or the archive relies on is checked.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from pydantic import ConfigDict, Field, model_validator

from orchestrator.errors import InvalidRequest
from orchestrator.protocol.columns import Scored
from orchestrator.protocol.log_format import LogWriter, Source, pack_rows
from orchestrator.protocol.masks import PackedMasks
from orchestrator.protocol.rollouts import Label, Rollout, RunNumber
from orchestrator.protocol.samples import FinishReason, StopReason, can_go_on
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
    """The columns are left to NumPy, which checks them without an object for each token."""

    token_ids: Any
    logprobs: Any
    top_logprobs: Any = ()
    sampling_mask: Any = ()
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


class _Continuation(_Part):
    commits: tuple[list[_Commit | None], _Commit] | None = None
    """The commit of each sample's first token, and that of the rollout's last."""


class EarlierTokens(_Part):
    samples: list[_Sample]
    prompt_logprobs: _PromptScores | None = None
    continuation: _Continuation

    @property
    def first_span(self) -> _Span | None:
        return next((span for sample in self.samples for span in sample.weight_versions), None)

    def entries(self, rollout: Rollout, vocab_size: int, commit: int) -> list[bytes]:
        """`commit` is the current one of the rollout's policy. It stands in for those that the result does not give."""
        if len(self.samples) != rollout.n:
            raise InvalidRequest(f"it has {len(self.samples)} samples, and its rollout had {rollout.n}; keep them all")
        log = LogWriter(rollout.logprobs, has_masks=rollout.return_sampling_mask)
        if rollout.prompt_logprobs is not None and self.samples[0].length:
            self._write_prompt_scores(log, rollout, vocab_size)
        columns = [_columns(sample, rollout, vocab_size) for sample in self.samples]
        for block in sorted(self._blocks(commit), key=lambda block: block.commit):
            span, tokens = block.span, columns[block.sample][block.span.start : block.span.end]
            arrays = tokens.token_ids, tokens.logprobs, tokens.top_ids, tokens.top_logprobs
            rows = pack_rows(arrays, tokens.width, block.sample, span.stale_kv, tokens.masks)
            log.add_rows(Source(span.version, block.commit, span.run), tokens.width, rows)
            if tokens.masks:
                log.add_masks(tokens.masks.words)
        for index, sample in enumerate(self.samples):
            if not can_go_on(sample.finish_reason, sample.stop_reason):
                log.end(Source("", commit), (index, sample.finish_reason, sample.stop_reason))
        return log.take()

    def _blocks(self, current: int) -> list["_Block"]:
        """A lag needs only the commits of first tokens and of the last token, so every later span gets the latter."""
        firsts, last = self.continuation.commits or ([], current)
        known, last = dict(enumerate(firsts)), min(last, current)
        return [
            _Block(index, span, last if span.start or (first := known.get(index)) is None else min(first, last))
            for index, sample in enumerate(self.samples)
            for span in sample.weight_versions
        ]

    def _write_prompt_scores(self, log: LogWriter, rollout: Rollout, vocab_size: int) -> None:
        if (scores := self.prompt_logprobs) is None:
            raise InvalidRequest("it lacks its prompt_logprobs")
        length, width = len(rollout.prompt_token_ids), min(rollout.prompt_logprobs or 0, vocab_size)
        logprobs = _array("prompt_logprobs", scores.logprobs, np.float64, length)
        top_ids, top_logprobs = _top_logprobs(scores.top_logprobs, length, width, vocab_size)
        rows = pack_rows([np.zeros(length - 1, np.int32), logprobs[1:], top_ids[1:], top_logprobs[1:]], width)
        log.add_prompt_scores(Source(scores.version, 0, scores.run), width, rows)


class _Block(NamedTuple):
    sample: int
    span: _Span
    commit: int


def _columns(sample: _Sample, rollout: Rollout, vocab_size: int) -> Scored:
    length = sample.length
    ids = _ids("token_ids", _array("token_ids", sample.token_ids, np.float64, length), vocab_size)
    logprobs = _array("logprobs", sample.logprobs, np.float64, length)
    if not np.isfinite(logprobs).all():
        raise InvalidRequest("logprobs: each must be a finite number")
    top = _top_logprobs(sample.top_logprobs, length, min(rollout.logprobs, vocab_size), vocab_size)
    if not rollout.return_sampling_mask:
        return Scored(ids, logprobs, *top)
    counts, flat = _ragged("sampling_mask", sample.sampling_mask, length)
    mask_ids = _ids("sampling_mask", _array("sampling_mask", flat, np.float64, len(flat)), vocab_size)
    bounds = np.concatenate([[0], counts.cumsum()])
    if not np.isin(np.flatnonzero(np.diff(mask_ids) <= 0) + 1, bounds).all():
        raise InvalidRequest("sampling_mask: each must have ascending ids")
    return Scored(ids, logprobs, *top, PackedMasks.pack(mask_ids, bounds))


def _top_logprobs(lists: object, length: int, width: int, vocab_size: int) -> tuple[np.ndarray, np.ndarray]:
    ids, logprobs = np.zeros((length, width), np.int32), np.full((length, width), -np.inf)
    if width and length:
        counts, flat = _ragged("top_logprobs", lists, length)
        if counts.max() > width:
            raise InvalidRequest(f"top_logprobs: a token has at most {width}")
        if flat:
            pairs, filled = _array("top_logprobs", flat, np.float64, len(flat), 2), np.arange(width) < counts[:, None]
            ids[filled], logprobs[filled] = _ids("top_logprobs", pairs[:, 0], vocab_size), pairs[:, 1]
    return ids, logprobs


def _ragged(name: str, lists: Any, length: int) -> tuple[np.ndarray, Sequence[object]]:
    """Return the length of each list, and their items end to end."""
    try:
        return _array(name, list(map(len, lists)), np.int64, length), list(chain.from_iterable(lists))
    except TypeError:
        raise InvalidRequest(f"{name}: must have a list for each token") from None


def _array(name: str, values: object, kind: type, *shape: int) -> np.ndarray:
    try:
        array: np.ndarray = np.asarray(values, kind)
    except (TypeError, ValueError, OverflowError):
        raise InvalidRequest(f"{name}: must be numbers") from None
    if array.shape != shape:
        raise InvalidRequest(f"{name}: must have one entry for each token, as weight_versions counts them")
    return array


def _ids(name: str, numbers: np.ndarray, vocab_size: int) -> np.ndarray:
    if not ((numbers >= 0) & (numbers < vocab_size) & (numbers == numbers.round())).all():
        raise InvalidRequest(f"{name}: an id is outside the vocabulary of {vocab_size} tokens")
    return numbers.astype(np.int32)
