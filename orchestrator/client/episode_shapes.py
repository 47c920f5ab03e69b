"""The shapes of an episode's options, its address and its trajectories."""

from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

from orchestrator.protocol.episodes import Branched
from orchestrator.protocol.samples import FinishReason, Span, StopReason


class EpisodeAddress(TypedDict):
    """A new episode."""

    id: str
    """The trainer reads, ends and scores the episode by this."""
    base_url: str
    """The address for the agent's OpenAI client. It holds a secret that allows only this episode's turns."""


class EpisodeOptions(TypedDict, total=False):
    """What a trainer decides for every turn of an episode."""

    policy: str | None
    """The policy that draws the turns."""
    sampling: Mapping[str, Any] | None
    """Sampling fields, each of which wins over what the agent sends."""
    weight_version: str | int | None
    """The served version or a pinned one, which then draws every turn."""
    run: int | None
    """The run that made `weight_version`, if it is not the newest version with that label."""
    max_version_lag: int | None
    """It counts from the episode's first token. Beyond it, turns end as `abort`, `stale`."""
    priority: int | None
    """The priority of every turn. Lower starts first."""
    tags: Mapping[str, str] | None
    """The archive finds the episode and its turns by these."""


class EpisodeGroup(TypedDict):
    """New episodes for one task, which are compared as a rollout's samples are."""

    group: str
    """The group's id."""
    episodes: list[EpisodeAddress]


class TurnResult(TypedDict):
    """One turn of a trajectory."""

    start: int
    """The index of its first drawn token in the trajectory."""
    end: int
    """The index after its last drawn token."""
    finish_reason: FinishReason
    """A turn with tool calls ends as `stop`."""
    stop_reason: StopReason
    """As in a sample."""
    task_id: str
    """The id of its rollout."""
    sampling: dict[str, Any] | None
    """The sampling fields that drew it, with its `seed` and `logprobs_mode`. An earlier release's turn has none."""


class Trajectory(TypedDict):
    """One sequence of an episode's tokens to train on."""

    token_ids: list[int]
    """The prompt of its last turn, what that turn drew, and the template's closing tokens if it did not draw them."""
    loss_mask: list[int]
    """1 on the tokens that its turns drew. A token has its loss in one trajectory, or in none if it is unanswered."""
    logprobs: list[float]
    """Each drawn token's log-probability, and 0 elsewhere."""
    sampling_mask: NotRequired[list[list[int]]]
    """For each token, the ids that could have been drawn. It is empty outside the turns that kept masks."""
    routed_experts: NotRequired[list[list[list[int]]]]
    """As in a sample. A row is from the first turn that computed its token, and is -1 if no turn did."""
    messages: list[dict[str, Any]]
    """The chat that its last turn was sent, and that turn's reply."""
    weight_versions: list[Span]
    """Spans over the drawn tokens."""
    turns: list[TurnResult]
    """The turns that drew them."""
    branched: Branched | None
    """Why this trajectory began, or `None` for the first.

    `retry`: an earlier turn had the same prompt. `branch`: other messages followed a turn that had been continued
    already. `history`: the agent changed or dropped a message. `template`: the template renders the same messages anew.
    `tools`: the template's arguments changed. `unanswered`: the agent never got the reply's end.
    """


class EpisodeResult(TypedDict):
    """An episode's trajectories, with its `id` and the options that it began with."""

    id: str
    policy: str | None
    tags: dict[str, str]
    max_version_lag: int | None
    priority: int | None
    sampling: dict[str, Any]
    weight_version: str | None
    run: int | None
    group: str | None
    index: int
    """Its place in its group."""
    messages: list[dict[str, Any]]
    """The chat of the latest answered turn, with its reply, in the form of chat completions."""
    tools: list[dict[str, Any]] | None
    """The tools of that turn."""
    running_turns: int
    """The number of turns that have not ended, and so are left out."""
    trajectories: list[Trajectory]
    """Which of them has a turn can change until the episode ends."""
