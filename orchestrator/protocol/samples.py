"""How a sample ends, which weights drew it, and what is left of it for the worker that goes on with it."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, NotRequired

from typing_extensions import TypedDict

FinishReason = Literal["stop", "length", "abort"]
StopReason = int | str | None

_LASTING_ABORTS = ("stale", "sampling_mask", "constraint", "grammar")
"""These causes lie in the rollout's own limits, so they would end a continued sample again."""


def can_go_on(finish_reason: FinishReason | None, stop_reason: StopReason) -> bool:
    return finish_reason == "abort" and stop_reason not in _LASTING_ABORTS


class Span(TypedDict):
    """Consecutive tokens that one version drew."""

    version: str
    """The version's label."""
    start: int
    """The index of its first token."""
    end: int
    """The index after its last token."""
    stale_kv: NotRequired[bool]
    """It is set if the tokens were drawn on KV from earlier weights, after an update with `kv_cache="keep"`."""
    run: NotRequired[int]
    """The run that made the version, unless that is 0. Each take-over of a policy begins a run."""


def add_span(spans: list[Span], span: Span) -> None:
    """Append a span, or lengthen the last one if it has the same weights. No existing span is changed in place."""
    if spans and all(spans[-1].get(name) == span.get(name) for name in ("version", "run", "stale_kv")):
        spans[-1] = spans[-1] | {"end": span["end"]}
    else:
        spans.append(span)


class SavedSample(NamedTuple):
    """What an engine needs in order to go on with a sample."""

    token_ids: Sequence[int] = ()
    finish_reason: FinishReason | None = None
    first_commit: int | None = None
    """The commit from which `max_version_lag` counts."""
