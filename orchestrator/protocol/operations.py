"""The Celery tasks by name, their queues, and the arguments of the control operations."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, field_validator, model_validator

from orchestrator.errors import InvalidRequest
from orchestrator.protocol.rollouts import (
    MAX_SAMPLES,
    Arguments,
    Flag,
    Integer,
    Label,
    Name,
    Number,
    Priority,
    Rollout,
    RunNumber,
    Tags,
    WeightsChoice,
)
from orchestrator.protocol.token_ids import TokenIds

ROLLOUTS = "rollouts"
CONTROL = "control"
CONTINUED = "rollouts.continued"
"""The queue of rollouts that lost their worker. It is read before `ROLLOUTS`, and also during a `wait` pause."""
ENDED = "control.ended"
"""The queue of tasks that were aborted, revoked or timed out, or that kept crashing engines.

The coordinator writes their records, runs their Celery callbacks and reports them to Flower.
"""
SCORES = "control.scores"
"""The queue of `record_scores` and `score`. The coordinator reads it last, so that they hold up no operation."""
QUEUES = (CONTROL, ENDED, SCORES, CONTINUED, ROLLOUTS)

GENERATE = "regatta.generate"
PAUSE = "regatta.pause"
RESUME = "regatta.resume"
UPDATE_WEIGHTS = "regatta.update_weights"
ROLLBACK = "regatta.rollback"
ABORT = "regatta.abort"
SLEEP = "regatta.sleep"
WAKEUP = "regatta.wakeup"
PIN = "regatta.pin"
UNPIN = "regatta.unpin"
RETAIN = "regatta.retain"
RELEASE = "regatta.release"
MAKE_POLICY = "regatta.make_policy"
DROP_POLICY = "regatta.drop_policy"
TAKE_OVER = "regatta.take_over"
AUDIT = "regatta.audit"
RECORD_SCORES = "regatta.record_scores"
SCORE = "regatta.score"

DEFAULT_TIMEOUT = 600.0
MAX_TIMEOUT = 86_400.0
MAX_SCORED_IN_A_TASK = 2**15
"""The most ids in a task of `score`. Its result must fit in one call to Redis."""

PauseMode = Literal["abort", "keep", "wait"]
KvPolicy = Literal["recompute", "keep"]
SleepTag = Literal["weight", "kv_cache"]
ScoreName = Annotated[str, Field(min_length=1, max_length=200)]


def _left_out_while(default: Any) -> Any:
    """A field that is not dumped at its default, so that it does not change what an idempotency key stands for."""
    return Field(default=default, exclude_if=lambda value: value is default)


class Operation(Arguments):
    timeout: Number = Field(default=DEFAULT_TIMEOUT, gt=0, le=MAX_TIMEOUT)
    """Seconds to wait for the operation. If it has not taken effect by then, it never will."""
    sender_run: RunNumber | None = _left_out_while(None)
    """The run that the sender belongs to. The operation is refused in any other."""
    run: RunNumber | None = _left_out_while(None)
    """The run that made `version`, by default the last that used its label. Otherwise it is `sender_run`."""

    @property
    def run_names_a_version(self) -> bool:
        return False

    @property
    def senders_run(self) -> int | None:
        return self.run if self.sender_run is None and not self.run_names_a_version else self.sender_run

    @model_validator(mode="after")
    def _has_one_sender(self) -> Self:
        if not self.run_names_a_version and self.run not in (None, self.senders_run):
            raise ValueError("sender_run: here `run` is the sender's run too, and the two disagree")
        return self


class PolicyOperation(Operation):
    """An operation that can name a policy. These are all the arguments of `resume` and `take_over`."""

    policy: Name | None = _left_out_while(None)
    """The policy to act on. Without it, a pause, resume, abort or audit reaches all, and the rest the default one."""


class Pause(PolicyOperation):
    mode: PauseMode = "abort"
    """`abort` ends the rollouts, `keep` freezes them, and `wait` lets those that have begun finish."""
    clear_cache: Flag = True
    """False, with mode `keep`, makes `kv_cache: "keep"` the default of the served model's next update in the pause."""


class _VersionChange(PolicyOperation):
    version: Label | None = None
    """The label. An update's default is the next free integer, and a rollback's is the version before."""
    verify_checksum: Flag = True
    """Whether workers that read the store check the weights against their checksum. Downloads are always checked."""
    kv_cache: KvPolicy | None = None
    """`recompute`, the default, computes running samples' KV again. `keep` does not, and marks them `stale_kv`."""


class UpdateWeights(_VersionChange):
    model_path: str | None = Field(default=None, min_length=1, max_length=4096, pattern=r"^[^\x00]+$")
    """A checkpoint, delta or adapter on the coordinator's disk. The default is `version` in `--weights-dir`."""
    upload: str | None = Field(default=None, pattern=r"^[0-9a-f]{32}$")
    """The id of a checkpoint that was uploaded to the API."""
    merged: Flag = False
    """The checkpoint is a PEFT model after `merge_adapter()`, whose `lora_*` tensors may be dropped."""
    delta: Flag = _left_out_while(True)
    """False stores whole weights whole, however few of their values differ from the served version's."""
    relabel: Flag = False
    """Gives the served weights the label `version`, and reads nothing."""
    reload: Flag = False
    """Reads again the folder that the served version came from. If it came from none, nothing changes."""
    base: Label | None = _left_out_while(None)
    """The full version that an adapter lies over: one of this policy's, or else one of the default policy's."""
    base_run: RunNumber | None = _left_out_while(None)
    """The run that made `base`, by default the last that used its label."""
    on_demand: Flag = _left_out_while(False)
    """Lets the fleet drop the policy that this makes, once there are several newer ones of its kind."""
    abort_all: Flag = _left_out_while(False)
    """Aborts the rollouts just before the commit, and so only if the weights are accepted."""
    serve: Flag = _left_out_while(True)
    """False only stores the weights, as a retained version that no worker loads."""

    @model_validator(mode="after")
    def _stores_without_other_effects(self) -> Self:
        for name in () if self.serve else ("relabel", "reload", "on_demand", "abort_all", "kv_cache"):
            if getattr(self, name):
                raise ValueError(f"{name}: it is for weights that are served, and `serve` is false")
        return self

    @model_validator(mode="after")
    def _names_a_checkpoint(self) -> Self:
        if self.model_path is not None and self.upload is not None:
            raise ValueError("give model_path or upload, not both")
        if self.base is None and self.base_run is not None:
            raise ValueError("base_run: it says which base is meant, so give that too")
        if self.relabel or self.reload:
            if self.base is not None:
                raise ValueError("base: relabel and reload keep the base that the policy has")
            if self.model_path is not None or self.upload is not None or (self.relabel and self.reload):
                raise ValueError("give only one of model_path, upload, relabel and reload")
            if self.relabel != (self.version is not None):
                raise ValueError("relabel needs a version, and reload takes none")
        elif self.model_path is None and self.version is None and self.upload is None:
            raise ValueError("give model_path, or a version that names a folder in --weights-dir")
        return self


class Rollback(_VersionChange):
    @property
    def run_names_a_version(self) -> bool:
        return self.version is not None


class PinVersion(PolicyOperation):
    """The arguments of `pin`, `unpin`, `retain` and `release`. `run` says which version is meant."""

    version: Label
    """The version's label."""

    @property
    def run_names_a_version(self) -> bool:
        return True


class Audit(PolicyOperation):
    """`policy`, `version` and `run` choose what to check. Each that is left out means all."""

    version: Label | None = None
    """Only the tokens that versions of this label drew are checked."""
    last: Integer = Field(default=200, ge=1, le=100_000)
    """How many of the newest matching rollouts to check."""
    tolerance: Number | None = Field(default=None, ge=0)
    """The largest difference that passes. By default it is 0, unless a worker's back end is not bit-exact."""
    patience: Number = Field(default=15.0, ge=0)
    """Seconds to wait for a fleet that is paused, asleep, without workers or busy with updates."""

    @property
    def run_names_a_version(self) -> bool:
        return True


class MakePolicy(PolicyOperation):
    policy: Name
    """The policy to make. If it exists, it stays as it is."""


class DropPolicy(PolicyOperation):
    policy: Name
    """The policy to remove."""


class Abort(PolicyOperation):
    req_ids: list[Annotated[str, Field(min_length=1, max_length=1024)]] | None = Field(default=None, max_length=100_000)
    """The ids of tasks or of HTTP replies. Unknown and finished ones are skipped."""
    abort_all: Flag = False
    """Aborts every rollout."""
    tags: Annotated[Tags, Field(min_length=1)] | None = _left_out_while(None)
    """Aborts only the rollouts that have all these tags."""

    @model_validator(mode="after")
    def _names_something(self) -> Self:
        if self.req_ids is None and not self.abort_all and self.policy is None and self.tags is None:
            raise ValueError("give req_ids or abort_all, or a policy or tags")
        return self


class Sleep(Operation):
    """The arguments of both `sleep` and `wakeup`."""

    tags: list[SleepTag] = Field(default=["weight", "kv_cache"], min_length=1)
    """Which memory is freed, or taken again."""

    @field_validator("tags", mode="before")
    @classmethod
    def _split_at_commas(cls, tags: object) -> object:
        return [tag.strip() for tag in tags.split(",")] if isinstance(tags, str) else tags


class RecordScores(Operation):
    id: str = Field(min_length=1, max_length=1024)
    """A rollout's id, the id of its HTTP reply, or an episode's id."""
    scores: dict[ScoreName, Annotated[list[Number], Field(min_length=1, max_length=MAX_SAMPLES)]] = Field(
        min_length=1, max_length=64
    )
    run: None = _left_out_while(None)
    """Scores name no version, and their sender gives `sender_run`."""

    @field_validator("scores", mode="wrap")
    @classmethod
    def _names_the_bad_score(cls, given: object, check: ValidatorFunctionWrapHandler) -> dict[str, list[float]]:
        try:
            scores: dict[str, list[float]] = check(given)
        except ValidationError as error:  # The message begins with the name, which may be what is too long.
            raise ValueError(InvalidRequest.from_validation(error).message[-400:]) from None
        for name in scores:
            if name.startswith("-") or not name.isprintable():
                raise ValueError(f"a name must be printable, and may not begin with a minus sign: {name!r}")
        return scores


class ScoreOptions(WeightsChoice):
    """Under which weights, and at which temperature, `score` takes its log-probabilities."""

    temperature: Number = Field(default=1.0, ge=0)
    """Divides the logits. 0 counts as 1, as it does in a greedy sample's log-probabilities."""
    priority: Priority = 0
    """The priority of the rows, as of rollouts. Lower starts first."""
    timeout: Number | None = Field(default=None, gt=0, le=MAX_TIMEOUT)
    """Seconds to wait for all the rows."""


class Score(ScoreOptions):
    token_ids: list[TokenIds]
    """The rows. They may differ in length."""
    loss_mask: list[list[bool]] | None = None
    """For each row, which of its tokens to score. The default is all but the first."""

    @model_validator(mode="after")
    def _masks_fit_their_rows(self) -> Self:
        if self.loss_mask is not None and list(map(len, self.loss_mask)) != list(map(len, self.token_ids)):
            raise ValueError("loss_mask: it must have the shape of token_ids")
        return self


class ScoreTask(Score):
    @model_validator(mode="after")
    def _fits_in_a_record(self) -> Self:
        if sum(map(len, self.token_ids)) > MAX_SCORED_IN_A_TASK:
            raise ValueError(f"token_ids: a task takes {MAX_SCORED_IN_A_TASK} ids; split them, or use client.score")
        return self


ARGUMENTS: dict[str, type[Arguments]] = {
    GENERATE: Rollout,
    PAUSE: Pause,
    RESUME: PolicyOperation,
    UPDATE_WEIGHTS: UpdateWeights,
    ROLLBACK: Rollback,
    ABORT: Abort,
    SLEEP: Sleep,
    WAKEUP: Sleep,
    PIN: PinVersion,
    UNPIN: PinVersion,
    RETAIN: PinVersion,
    RELEASE: PinVersion,
    MAKE_POLICY: MakePolicy,
    DROP_POLICY: DropPolicy,
    TAKE_OVER: PolicyOperation,
    AUDIT: Audit,
    RECORD_SCORES: RecordScores,
    SCORE: ScoreTask,
}


OWN_QUEUES = {GENERATE: ROLLOUTS, RECORD_SCORES: SCORES, SCORE: SCORES}
"""The tasks that do not go to `CONTROL`."""


def queue_for(task: str) -> str:
    return OWN_QUEUES.get(task, CONTROL)
