"""The shapes of what a trainer passes in and gets back. Results are plain dicts, as Celery and HTTP deliver them."""

from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

from orchestrator.ledger.backlog import ArchiveState
from orchestrator.protocol.episodes import Branched
from orchestrator.protocol.operations import KvPolicy, PauseMode, SleepTag
from orchestrator.protocol.samples import FinishReason, Span, StopReason

Result = dict[str, Any]
TopLogprobs = list[tuple[int, float]]


class PromptScores(TypedDict):
    """The model's own log-probabilities of a prompt, all from one version."""

    logprobs: list[float | None]
    """One for each token. The first is `None`."""
    top_logprobs: list[TopLogprobs]
    """A list for each token, of which the first is empty. There are no lists if `prompt_logprobs` is 0."""
    version: str
    """The label of the weights that scored it."""
    run: NotRequired[int]
    """The run that made that version, unless that is 0."""


class SampleResult(TypedDict):
    token_ids: list[int]
    logprobs: list[float]
    top_logprobs: list[TopLogprobs]
    weight_versions: list[Span]
    finish_reason: FinishReason
    stop_reason: StopReason
    sampling_mask: NotRequired[list[list[int]]]


class RolloutResult(TypedDict):
    id: str
    prompt_token_ids: list[int]
    samples: list[SampleResult]
    prompt_logprobs: NotRequired[PromptScores | None]
    """Only if it was asked for. `None` if the rollout was aborted before its first token."""
    continuation: NotRequired[dict[str, Any]]
    """Only if an aborted sample can go on: the rollout's fields and seed, which `continue_rollout` needs."""


class RolloutFilters(TypedDict, total=False):
    """The fields of `orchestrator.archive.query.Query`. Here `limit` counts over all pages, and has no default."""

    policy: str | None
    version: str | int | None
    run: int | None
    finish_reason: str | None
    episode: str | None
    request_id: str | None
    sort: str | None
    order: str
    after: str | None
    limit: int | None


class ArchivedSample(SampleResult):
    text: NotRequired[str]
    pieces: NotRequired[list[str]]
    length: NotRequired[int]
    """How many tokens it had, if they have been evicted."""


class ArchivedRollout(TypedDict):
    id: str
    tags: dict[str, str]
    policy: str
    ended_at: float
    episode: str | None
    request_id: str | None
    error: str | None
    scores: dict[str, list[float]]
    tokens_evicted: bool
    """If so, its settings, prompt and tokens are empty."""
    settings: dict[str, Any]
    prompt_length: NotRequired[int]
    prompt: NotRequired[str]
    prompt_pieces: NotRequired[list[str]]
    prompt_token_ids: list[int]
    samples: list[ArchivedSample]


class EpisodeAddress(TypedDict):
    id: str
    base_url: str


class TurnResult(TypedDict):
    """`start` and `end` enclose the turn's drawn tokens in its trajectory."""

    start: int
    end: int
    finish_reason: FinishReason
    stop_reason: StopReason
    task_id: str


class Trajectory(TypedDict):
    token_ids: list[int]
    loss_mask: list[int]
    logprobs: list[float]
    """A token that has no loss here has 0."""
    weight_versions: list[Span]
    turns: list[TurnResult]
    branched: Branched | None
    """Why this trajectory began, or `None` for the first."""


class EpisodeResult(TypedDict):
    id: str
    policy: str | None
    tags: dict[str, str]
    max_version_lag: int | None
    running_turns: int
    trajectories: list[Trajectory]


class _State(TypedDict):
    paused: bool
    pause_mode: PauseMode | None
    asleep: list[SleepTag]
    version: str
    epoch: int
    workers: list[Mapping[str, Any]]


class StateResult(_State):
    """The fleet after a pause, resume, sleep or wake-up. If that named a policy, the pause and version are its own."""

    policy: NotRequired[str]
    aborted: NotRequired[int]
    overtaken: NotRequired[bool]


class TakeOverResult(_State):
    """`version` and `version_run` name the weights that the policy serves until its next update.

    If the name has no policy yet, they are `None`, as are `policy_id` and `checksum`.
    """

    policy: str
    policy_id: str | None
    run: int
    version_run: int | None
    checksum: str | None
    base: str | None
    aborted: int


class PolicyStatus(TypedDict):
    policy: str
    version: str
    run: int
    version_run: int
    """The run that made the served version."""
    base: str | None
    rank: int | None
    paused: bool
    pause_mode: PauseMode | None
    pins: list[Mapping[str, Any]]


class Status(_State):
    policies: list[PolicyStatus]
    model: str
    max_model_len: int
    problem: str | None
    queued: int
    generated_tokens: int
    archive: ArchiveState
    progress: list[Mapping[str, Any]]
    """The phase and bytes of each long upload, update or load that is under way."""


class UpdateResult(TypedDict):
    """The optional fields are absent if the fleet was already serving these weights."""

    version: str
    checksum: str
    changed: bool
    paused: bool
    workers: list[Mapping[str, Any]]
    policy: str
    created: bool
    """Whether this update made the policy."""
    run: int
    base: NotRequired[str]
    """For an adapter, the label of the full version under it."""
    previous_version: NotRequired[str | None]
    kv_cache: NotRequired[KvPolicy]
    delta: NotRequired[bool]
    """Whether the version is stored as a delta."""
    stored_bytes: NotRequired[int]
    ingest_ms: NotRequired[float]
    stage_ms: NotRequired[float]


class AbortResult(TypedDict):
    aborted: int
    req_ids: list[str]


class DropResult(TypedDict):
    policy: str
    run: int
    """The run in which an update will make the policy again."""
    unfinished: int
    """The number of its rollouts that a pause or a sleep holds. They finish on their weights afterwards."""
    workers: list[Mapping[str, Any]]


class PinResult(TypedDict):
    policy: str
    version: str
    run: int
    pinned: bool
    workers: list[Mapping[str, Any]]
    changed: NotRequired[bool]
    unfinished: NotRequired[int]
