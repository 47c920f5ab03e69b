"""What a rollout produces: chunks of new tokens, and the samples that they add up to."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple, NotRequired

from typing_extensions import TypedDict

FinishReason = Literal["stop", "length", "abort"]
StopReason = int | str | None
TopLogprobs = list[tuple[int, float]]

_LASTING_ABORTS = ("stale", "sampling_mask", "constraint", "grammar")
"""These causes lie in the rollout's own limits, so they would end a continued sample again."""


def can_go_on(finish_reason: FinishReason | None, stop_reason: StopReason) -> bool:
    return finish_reason == "abort" and stop_reason not in _LASTING_ABORTS


class PromptScores(TypedDict):
    """The model's own log-probabilities of a prompt, all from one version. Its first token has none."""

    logprobs: list[float | None]
    top_logprobs: list[TopLogprobs]
    """One list per token, of which the first is empty. There are no lists if `prompt_logprobs` is 0."""
    version: str
    run: NotRequired[int]


class Chunk(NamedTuple):
    """Consecutive new tokens of one sample, all from one version. A chunk that only ends a sample has none."""

    sample: int
    token_ids: list[int]
    logprobs: list[float]
    top_logprobs: list[TopLogprobs]
    """A list per token, most likely first; empty unless the rollout set `logprobs`."""
    version: str
    commit: int
    """The number of commits that the fleet had made when these tokens were drawn. `max_version_lag` compares it."""
    stale_kv: bool = False
    finish_reason: FinishReason | None = None
    stop_reason: StopReason = None
    """The stop token or string that matched, or the cause of an abort."""
    prompt_scores: PromptScores | None = None
    """The prompt's scores come with the first token of sample 0, if the rollout set `prompt_logprobs`."""


class Span(TypedDict):
    version: str
    start: int
    end: int
    stale_kv: NotRequired[bool]
    run: NotRequired[int]
    """The run that made the version, unless that is 0. Each take-over of a policy begins a run."""


@dataclass
class Sample:
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[TopLogprobs] = field(default_factory=list)
    weight_versions: list[Span] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    stop_reason: StopReason = None
    first_commit: int | None = field(default=None, compare=False, repr=False)
    prompt_scores: PromptScores | None = field(default=None, compare=False, repr=False)
    num_mask_ids: int = field(default=0, compare=False, repr=False)
    """Sample 0 counts the ids in the saved sampling masks of its whole rollout."""

    def extend(self, chunk: Chunk) -> None:
        self.finish_reason, self.stop_reason = chunk.finish_reason, chunk.stop_reason
        if not chunk.token_ids:
            return
        start = len(self.token_ids)
        self.token_ids += chunk.token_ids
        self.logprobs += chunk.logprobs
        self.top_logprobs += chunk.top_logprobs
        if self.first_commit is None:
            self.first_commit, self.prompt_scores = chunk.commit, chunk.prompt_scores
        last = self.weight_versions[-1] if self.weight_versions else None
        if last and (last["version"], last.get("stale_kv", False)) == (chunk.version, chunk.stale_kv):
            last["end"] = len(self.token_ids)
            return
        span = Span(version=chunk.version, start=start, end=len(self.token_ids))
        if chunk.stale_kv:
            span["stale_kv"] = True
        self.weight_versions.append(span)

    def to_json(self) -> dict[str, Any]:
        return {one.name: getattr(self, one.name) for one in fields(self) if one.compare}


def assemble(n: int, chunks: Iterable[Chunk]) -> list[Sample]:
    samples = [Sample() for _ in range(n)]
    for chunk in chunks:
        samples[chunk.sample].extend(chunk)
    return samples
