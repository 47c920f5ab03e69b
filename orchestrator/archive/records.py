"""What the archive keeps of a rollout, and the bytes in which it keeps that."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, Self

import numpy as np
from pydantic import TypeAdapter

from orchestrator.protocol.columns import Run, Scored
from orchestrator.protocol.rollouts import Rollout
from orchestrator.protocol.samples import FinishReason, Span, StopReason

ID, LOGPROB = np.dtype("<i4"), np.dtype("<f8")

Scores = Mapping[str, Sequence[float]]
"""For each name, one number for each sample."""


def mean(numbers: Sequence[float]) -> float:
    """The mean of any finite numbers is finite, even if their sum is not."""
    return min(max(numbers), max(min(numbers), 2 * math.fsum(number / (2 * len(numbers)) for number in numbers)))


@dataclass(frozen=True, kw_only=True)
class _Facts:
    id: str
    """The id of its task."""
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
    arithmetic: str | None = None
    """The type in which its worker computed, if the worker named one."""
    version_lag: int | None = None
    """The number of commits between its first token and its last."""
    error: str | None = None
    """Why it failed. A failed rollout has no samples."""

    def facts(self) -> dict[str, Any]:
        return {one.name: getattr(self, one.name) for one in fields(_Facts)}


class Outline(NamedTuple):
    """A sample without its tokens."""

    length: int
    weight_versions: Sequence[Span]
    finish_reason: FinishReason | None
    stop_reason: StopReason


@dataclass(frozen=True, kw_only=True)
class Heading(_Facts):
    """A rollout without its tokens and settings, which is cheap to read however long the rollout is."""

    prompt_length: int
    samples: Sequence[Outline]

    def pack(self) -> str:
        known = {name: value for name, value in self.facts().items() if value is not None}
        return _as_json(known | {"prompt_length": self.prompt_length, "samples": self.samples})

    @staticmethod
    def unpack(text: str) -> "Heading":
        """Every field is checked, so that damage shows here and not where the field is used."""
        return _HEADING.validate_json(text, extra="forbid")


_HEADING = TypeAdapter(Heading)


@dataclass(frozen=True, kw_only=True, eq=False)
class EndedRollout(_Facts):
    settings: Mapping[str, Any]
    """The fields of its `Rollout` that differ from their defaults, without the prompt and the tags.

    They include the `seed` and the `logprobs_mode` that really applied.
    """
    prompt_token_ids: np.ndarray
    samples: Sequence[Run] = ()
    """Their alternatives and sampling masks are not stored."""

    def rollout(self) -> Rollout:
        """The request that draws these samples."""
        return Rollout.parse({**self.settings, "prompt_token_ids": self.prompt_token_ids.tolist()})

    def heading(self) -> Heading:
        outlines = [Outline(len(tokens), *ending) for tokens, *ending in self.samples]  # type: ignore[arg-type]
        return Heading(**self.facts(), prompt_length=len(self.prompt_token_ids), samples=outlines)

    def pack(self) -> tuple[str, bytes]:
        """Return its settings, and its columns: the prompt's ids, each sample's ids, and each sample's logprobs."""
        ids = [self.prompt_token_ids, *(sample.tokens.token_ids for sample in self.samples)]
        columns = [np.ascontiguousarray(column, ID) for column in ids]
        columns += [np.ascontiguousarray(sample.tokens.logprobs, LOGPROB) for sample in self.samples]
        return _as_json(self.settings), b"".join(column.data for column in columns)

    @classmethod
    def unpack(cls, heading: Heading, settings: str, columns: bytes) -> Self:
        ids = np.frombuffer(columns, ID, heading.prompt_length + sum(sample.length for sample in heading.samples))
        logprobs = np.frombuffer(columns, LOGPROB, offset=ids.nbytes)
        prompt, drawn = ids[: heading.prompt_length], ids[heading.prompt_length :]
        tokens = Scored(drawn, logprobs, np.empty((len(drawn), 0), ID), np.empty((len(drawn), 0)))
        samples, start = [], 0
        for sample in heading.samples:
            samples.append(Run(tokens[start : start + sample.length], *sample[1:]))
            start += sample.length
        return cls(**heading.facts(), settings=json.loads(settings), prompt_token_ids=prompt, samples=samples)


def _as_json(document: object) -> str:
    """An error may quote a file name that is not valid Unicode. Such characters become question marks."""
    text = json.dumps(document, ensure_ascii=False, separators=(",", ":"), default=dict)
    return text.encode(errors="replace").decode()
