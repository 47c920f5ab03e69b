"""The shapes of what a trainer passes in and gets back. Results are plain dicts, as Celery and HTTP deliver them."""

from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

from orchestrator.ledger.backlog import ArchiveState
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
    """One sample of a rollout."""

    token_ids: list[int]
    """The output, with the end token if the model drew one."""
    logprobs: list[float]
    """Each token's log-probability, by default in the distribution that it was drawn from; see `logprobs_mode`."""
    top_logprobs: list[TopLogprobs]
    """For each token, `[id, logprob]` pairs with the likeliest first. It is empty unless `logprobs` was above 0."""
    weight_versions: list[Span]
    """Spans that cover each token once."""
    finish_reason: FinishReason
    """An aborted sample has the tokens that it had drawn."""
    stop_reason: StopReason
    """The stop token or string that matched, or the cause of an abort, such as `stale` or `timeout`."""
    sampling_mask: NotRequired[list[list[int]]]
    """Only with `return_sampling_mask`: for each token, the ascending ids that could have been drawn."""
    routed_experts: NotRequired[list[list[list[int]]]]
    """Only with `return_routed_experts`: as [tokens, layers, k], from `routed_experts_start` to the last token but one.

    The prompt counts, and a dense layer has -1. A sample without tokens has no rows. A large result makes these lists
    only when they are read, which `pad` and `continue_rollout` never do.
    """


class RolloutResult(TypedDict):
    """A prompt and its samples."""

    id: str
    """The id by which the archive, `record_scores` and `abort` know the rollout."""
    prompt_token_ids: list[int]
    """The prompt as the model saw it."""
    samples: list[SampleResult]
    """The `n` samples."""
    prompt_logprobs: NotRequired[PromptScores | None]
    """Only if it was asked for. `None` if the rollout was aborted before its first token."""
    continuation: NotRequired[dict[str, Any]]
    """Only if an aborted sample can go on: the rollout's fields and seed, which `continue_rollout` needs."""


class RolloutFilters(TypedDict, total=False):
    """The filters and the order of `list_rollouts`."""

    policy: str | None
    """A policy's name. A client that has a policy lists only that one, unless this is `None`."""
    version: str | int | None
    """Some token is from a version with this label."""
    run: int | None
    """Some token is from a version of this run."""
    finish_reason: str | None
    """Some sample ended with `stop`, `length` or `abort`. `error` lists the rollouts that failed."""
    episode: str | None
    """The turns of the episode with this id."""
    session_id: str | None
    """The rollouts that were sent with this session id."""
    same_prompt_as: str | None
    """The rollouts that have the same prompt as the one with this id."""
    request_id: str | None
    """The rollouts of the HTTP reply with this id."""
    sort: str | None
    """A score's name, for the lowest mean first, or `-name` for the highest. Rollouts without it come last."""
    order: str
    """`oldest` first, which is the default, or `newest`."""
    after: str | None
    """A rollout's id. The list goes on from there."""
    limit: int | None
    """The most rollouts in all. By default there is no limit."""


class ArchivedSample(SampleResult):
    """A sample as in its result, but without top log-probabilities, sampling masks and routed experts."""

    text: NotRequired[str]
    """Only with `text=True`."""
    pieces: NotRequired[list[str]]
    """The text of each token. Only `read_rollout` gives it, with `text=True`."""
    length: NotRequired[int]
    """How many tokens it had, if they have been evicted."""


class ArchivedRollout(TypedDict):
    """A rollout as the archive keeps it."""

    id: str
    """Its result's `id`. If a later rollout has taken that, it has a suffix such as `~7`."""
    tags: dict[str, str]
    """As they were submitted."""
    policy: str
    """The name of its policy."""
    ended_at: float
    """Seconds since 1970."""
    episode: str | None
    """The id of the episode whose turn it was."""
    session_id: str | None
    """The session that it was sent with, unless it is an episode's turn."""
    request_id: str | None
    """The id of its HTTP reply."""
    error: str | None
    """Why it failed. A failed rollout has no samples."""
    scores: dict[str, list[float]]
    """For each name, a number for each sample."""
    tokens_evicted: bool
    """Whether the archive was full and kept only its outline. Its settings, ids and text are then empty."""
    settings: dict[str, Any]
    """Every sampling field, with the `seed` and `logprobs_mode` that applied. `arithmetic` is its compute dtype."""
    prompt_length: NotRequired[int]
    """Only if its tokens have been evicted."""
    prompt: NotRequired[str]
    """Only with `text=True`. Special tokens are spelled out."""
    prompt_pieces: NotRequired[list[str]]
    """The text of each prompt token. Only `read_rollout` gives it, with `text=True`."""
    prompt_token_ids: list[int]
    """The prompt as the model saw it."""
    samples: list[ArchivedSample]
    """Its samples, bit for bit."""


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
    """The number of rollouts that a pause ended."""
    overtaken: NotRequired[bool]
    """Whether a later operation has undone this one."""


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
    """A policy's served version, its pause and its pins."""

    policy: str
    version: str
    run: int
    """The run in force. Each take-over begins one."""
    version_run: int
    """The run that made the served version."""
    base: str | None
    """For an adapter, the label of the full version under it."""
    rank: int | None
    paused: bool
    pause_mode: PauseMode | None
    pins: list[Mapping[str, Any]]


class Status(_State):
    """The fleet's state. `version` is the default policy's, and `paused` is the whole fleet's."""

    policies: list[PolicyStatus]
    model: str
    max_model_len: int
    problem: str | None
    """Why the fleet cannot serve, or `None`."""
    queued: int
    """The number of rollouts that wait for a worker."""
    generated_tokens: int
    archive: ArchiveState
    progress: list[Mapping[str, Any]]
    """The phase and bytes of each long upload, update or load that is under way."""


class UpdateResult(TypedDict):
    """The outcome of an update or a rollback. Optional fields are absent if these weights were served already."""

    version: str
    """The label that is served now, or with `serve=False`, the one that was stored."""
    checksum: str
    changed: bool
    """False if this version was served already."""
    paused: bool
    workers: list[Mapping[str, Any]]
    """Each worker's outcome, with its staging and stall times."""
    policy: str
    created: bool
    """Whether this update made the policy."""
    run: int
    """The run that made the version."""
    base: NotRequired[str]
    """For an adapter, the label of the full version under it."""
    previous_version: NotRequired[str | None]
    kv_cache: NotRequired[KvPolicy]
    delta: NotRequired[bool]
    """Whether the version is stored as a delta."""
    stored_bytes: NotRequired[int]
    """The version's size in the store."""
    ingest_ms: NotRequired[float]
    stage_ms: NotRequired[float]
    retained: NotRequired[bool]
    """Only with `serve=False`."""


class AbortResult(TypedDict):
    """The number and the ids of the rollouts that an abort ended."""

    aborted: int
    req_ids: list[str]


class DropResult(TypedDict):
    """The outcome of `drop_policy`."""

    policy: str
    run: int
    """The run in which an update will make the policy again."""
    unfinished: int
    """The number of its rollouts that a pause or a sleep holds. They finish on their weights afterwards."""
    workers: list[Mapping[str, Any]]


class RetainResult(TypedDict):
    """The outcome of `retain` or `release`."""

    policy: str
    version: str
    run: int
    retained: bool


class PinResult(TypedDict):
    """The outcome of `pin` or `unpin`."""

    policy: str
    version: str
    run: int
    pinned: bool
    workers: list[Mapping[str, Any]]
    changed: NotRequired[bool]
    unfinished: NotRequired[int]
    """After `unpin`, the number of the version's rollouts that a pause or a sleep holds."""
