"""What the archive keeps of a rollout, and the bytes in which it keeps that."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import TypeAdapter
from xxhash import xxh3_64_hexdigest

from orchestrator.protocol import earlier_formats
from orchestrator.protocol.columns import BASIC, COLUMNS, ID
from orchestrator.protocol.rollouts import Rollout
from orchestrator.protocol.samples import FinishReason, Span, StopReason
from orchestrator.protocol.tokens import NO_TOKENS, Segment, Tokens

EVICTED = "", b""
"""The settings and columns of a row whose tokens have been evicted."""
PREVIEW_TOKENS = 48

Kind = Literal["episodes", "groups"]
"""What a row holds if it is not a rollout."""
Scores = Mapping[str, Sequence[float]]
"""For each name, one number for each sample."""


def key_of(kind: Kind | None, name: str) -> str | bytes:
    """Return a row's id in the table. No text equals a blob, so no rollout can take an episode's id."""
    return f"{kind}:{name}".encode(errors="replace") if kind else name


def mean(numbers: Sequence[float]) -> float:
    """The mean of any finite numbers is finite, even if their sum is not."""
    return min(max(numbers), max(min(numbers), 2 * math.fsum(number / (2 * len(numbers)) for number in numbers)))


@dataclass(frozen=True, kw_only=True)
class _Facts:
    id: str
    """The id of its first task."""
    task_id: str | None = None
    """The id of the task that ended it last, if that is another."""
    leg: int = 0
    """How many times it has been continued."""
    accepted_at: float | None = None
    """When that task was accepted, which tells two uses of one id apart."""
    ended_at: float
    """Seconds since 1970."""
    policy: str
    """The name by which users knew its policy. For the default policy, that is the served model's name."""
    policy_id: str = ""
    """A policy's name may be dropped and used afresh. Its id tells the two apart, and is empty for the default one."""
    store_id: str = ""
    """The version store in which its labels name weights."""
    request_id: str | None = None
    """The id that its HTTP reply had. All the prompts of a request share one."""
    tags: Mapping[str, str] = field(default_factory=dict)
    episode: str | None = None
    session_id: str | None = None
    """The session that it was sent with, unless it is an episode's turn."""
    arithmetic: str | None = None
    """The compute dtype that drew it, if its worker named one."""
    version_lag: int | None = None
    """The number of commits between its first token and its last."""
    error: str | None = None
    """Why it failed. A failed rollout has no samples."""

    @property
    def task(self) -> str:
        return self.task_id or self.id

    def facts(self) -> dict[str, Any]:
        return {one.name: getattr(self, one.name) for one in fields(_Facts)}


class Outline(NamedTuple):
    """A sample without its tokens."""

    length: int
    weight_versions: Sequence[Span]
    finish_reason: FinishReason | None
    stop_reason: StopReason


class Sums(NamedTuple):
    """What rollouts add to the health of their version."""

    rollouts: int
    samples: int
    """Those that were not aborted. An aborted sample's length says nothing about the policy."""
    length: int
    cut_off: int
    tokens: int
    negative_logprob: float
    groups: int
    alike: int
    with_lag: int
    lag: int


@dataclass(frozen=True, kw_only=True)
class Heading(_Facts):
    """A rollout, an episode or a group without its tokens and settings. It is cheap to read however long those are."""

    prompt_length: int
    prompt_digest: str | None = None
    """This finds the rollouts that have the same prompt. Archive formats 1 to 3 have none."""
    samples: Sequence[Outline]
    sums: Sums | None = None
    """The sums are kept so that they can be taken back if the rollout is continued. Archive format 1 has none."""
    kind: Kind | None = None
    group: str | None = None
    index: int | None = None
    """An episode's place in its group."""
    group_size: int | None = None
    unanswered: Sequence[str] | None = None
    """The turns whose replies this episode's agent never got."""
    expired: bool | None = None
    """Whether the coordinator ended this episode, because nobody else had."""
    turns: int | None = None
    drawn_digest: int | None = None
    """This identifies the tokens of an episode that drew some and was not cut short."""
    episodes: Sequence[str] | None = None
    """A group's episodes, in the order of its `samples`."""

    @property
    def key(self) -> str | bytes:
        return key_of(self.kind, self.id)

    def pack(self) -> str:
        return _as_json({name: value for name, value in vars(self).items() if value is not None})

    @staticmethod
    def unpack(text: str) -> "Heading":
        """Every field is checked, so that damage shows here and not where the field is used."""
        return _HEADING.validate_json(text, extra="forbid")


_HEADING = TypeAdapter(Heading)


@dataclass(frozen=True, kw_only=True, eq=False)
class EndedRollout(_Facts):
    settings: Mapping[str, Any]
    """Its sampling and routing, without defaults. They include the `seed` and the `logprobs_mode` that applied."""
    prompt_token_ids: np.ndarray
    samples: Sequence[Segment] = ()
    """Only their basic columns are stored."""
    evicted: Heading | None = None
    """What is left of it if its tokens have been evicted. Its settings, prompt and samples are then empty."""

    def rollout(self) -> Rollout:
        """The request that draws these samples."""
        return earlier_formats.stored_rollout({**self.settings, "prompt_token_ids": self.prompt_token_ids})

    def heading(self) -> Heading:
        outlines = [Outline(len(tokens), *ending) for tokens, *ending in self.samples]  # type: ignore[arg-type]
        ids = np.ascontiguousarray(self.prompt_token_ids, ID)
        prompt: dict[str, Any] = {"prompt_length": len(ids), "prompt_digest": xxh3_64_hexdigest(ids.data)}
        return self.evicted or Heading(**self.facts(), **prompt, samples=outlines, sums=self._sums())

    def _sums(self) -> Sums | None:
        samples, settings = self.samples, self.settings
        if not samples or (settings.get("max_tokens") == 1 and settings.get("prompt_logprobs") is not None):
            return None  # It failed, or only scored its prompt.
        finished = [sample for sample in samples if sample.finish_reason != "abort"]
        logprobs = np.concatenate([sample.tokens.logprobs for sample in samples])
        logprobs = logprobs[np.isfinite(logprobs)]
        is_group = len(finished) == len(samples) > 1
        first = samples[0].tokens.token_ids
        return Sums(
            rollouts=1,
            samples=len(finished),
            length=sum(len(sample.tokens) for sample in finished),
            cut_off=sum(sample.finish_reason == "length" for sample in finished),
            tokens=len(logprobs),
            negative_logprob=0.0 - float(logprobs.sum()),
            groups=int(is_group),
            alike=int(is_group and all(np.array_equal(sample.tokens.token_ids, first) for sample in samples[1:])),
            with_lag=int(self.version_lag is not None),
            lag=self.version_lag or 0,
        )

    def pack(self) -> tuple[str, bytes]:
        """Return its settings, and its columns: the prompt's ids, and then each column of all its samples."""
        columns = [np.ascontiguousarray(self.prompt_token_ids, ID)]
        for name in BASIC:
            columns += [np.ascontiguousarray(one.tokens.columns[name], COLUMNS[name].dtype) for one in self.samples]
        return _as_json(self.settings), b"".join(column.data for column in columns)

    @classmethod
    def unpack(cls, heading: Heading, settings: str, columns: bytes) -> Self:
        if (settings, columns) == EVICTED:
            empty = [Segment(NO_TOKENS, *sample[1:]) for sample in heading.samples]
            return cls(**heading.facts(), settings={}, prompt_token_ids=np.empty(0, ID), samples=empty, evicted=heading)
        prompt = np.frombuffer(columns, ID, heading.prompt_length)
        tokens = Tokens.unpack(memoryview(columns)[prompt.nbytes :], sum(sample.length for sample in heading.samples))
        samples, start = [], 0
        for sample in heading.samples:
            samples.append(Segment(tokens[start : start + sample.length], *sample[1:]))
            start += sample.length
        return cls(**heading.facts(), settings=json.loads(settings), prompt_token_ids=prompt, samples=samples)


def _as_json(document: object) -> str:
    """An error may quote a file name that is not valid Unicode. Such characters become question marks."""
    text = json.dumps(document, ensure_ascii=False, separators=(",", ":"), default=dict)
    return text.encode(errors="replace").decode()
