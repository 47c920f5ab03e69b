"""What the fleet should be doing, and what each worker says that it is doing."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from orchestrator.protocol.operations import KvPolicy, PauseMode, SleepTag
from orchestrator.protocol.progress import Progress

WorkerState = Literal["starting", "serving", "paused", "asleep", "draining"]
Stamp = tuple[int, int]
"""(generation, epoch). The epoch grows with each write, the generation each time Redis is rebuilt from the store."""


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class StoredFile(_Record):
    folder: str
    size: int
    digest: str
    """The hash of the file's own bytes."""


class StoredWeights(_Record):
    """Weights in the version store. The fields that store format 1 lacks are left out while they are empty."""

    folder: str
    checksum: str
    """SHA-256 of the canonical file, in hex. It is empty while an update is still computing it."""
    size: int
    """The bytes of the canonical file, even if only a delta is stored."""
    digest: str | None = Field(default=None, exclude_if=lambda value: not value)
    """XXH3-128 of the canonical file, by which every read is verified."""
    chain: list[StoredFile] = Field(default=[], exclude_if=lambda value: not value)
    """For a delta: a whole file, and then the deltas to apply to it in turn. The last is in `folder`."""
    alias: str | None = Field(default=None, exclude_if=lambda value: not value)
    """The number that slime gave these weights, by which its next delta names them."""
    rank: int | None = Field(default=None, exclude_if=lambda value: not value)
    """Only an adapter has this: the largest rank of its layers."""

    @property
    def files(self) -> list[StoredFile]:
        return self.chain or [StoredFile(folder=self.folder, size=self.size, digest=self.digest or self.checksum)]


class Version(StoredWeights):
    label: str
    created_at: float
    parent: str | None = None
    """The label that was being served when this version arrived: where a rollback goes by default."""
    source: str | None = Field(default=None, exclude_if=lambda value: not value)
    """The whole checkpoint that it was read from by path, which a reload reads again."""


class Staging(_Record):
    """The update in progress. Its folder is safe from pruning; workers load it once `version` is set."""

    operation: str
    attempt: str
    folder: str
    version: Version | None = None
    verify_checksum: bool = True


class FleetState(_Record):
    """What the fleet should be doing.

    Workers read all of it, so a repeated, late or missed notification is harmless.
    """

    store_id: str
    generation: int = 0
    epoch: int = 0
    version: Version
    commit: int = 0
    kv_cache: KvPolicy = "recompute"
    """How the last commit treats the KV of unfinished rollouts."""
    kept: list[Version]
    next_number: int = 1
    """Where the search for a free integer label starts."""
    staging: Staging | None = None
    pause: PauseMode | None = None
    pause_order: int = 0
    """The acceptance order of the last pause or resume, so that an earlier one that runs late cannot undo it."""
    next_kv_cache: KvPolicy = "recompute"
    asleep: list[SleepTag] = []
    sleep_order: int = 0

    @property
    def stamp(self) -> Stamp:
        return self.generation, self.epoch

    @property
    def admits(self) -> Literal["all", "continued", "none"]:
        """Which queued rollouts a worker may take."""
        if self.asleep or self.pause in ("abort", "keep"):
            return "none"
        return "continued" if self.pause == "wait" else "all"

    def summary(self) -> dict[str, Any]:
        return {
            "paused": self.pause is not None,
            "pause_mode": self.pause,
            "asleep": self.asleep,
            "version": self.version.label,
            "epoch": self.epoch,
        }


class StageOutcome(_Record):
    attempt: str
    stage_ms: float
    error: str | None = None


class WorkerReport(_Record):
    id: str
    pid: int
    state: WorkerState = "starting"
    stamp: Stamp = (-1, -1)
    """The fleet state that is in force on this worker."""
    version: str | None = None
    loading: str | None = None
    """The store folder that the worker is loading weights from."""
    staged: StageOutcome | None = None
    stall_ms: float | None = None
    """How long the last swap of weights kept the engine from stepping."""
    kv_wait_ms: float | None = None
    """How long the samples that the last swap interrupted have waited for their KV, if the engine says."""
    progress: Progress | None = None
    """How far the worker has got with fetching or loading weights."""
    max_model_len: int | None = None
    dtype: str | None = None
    """The type of the engine's arithmetic, such as "float32", or `None` if the engine does not say."""
    logprobs_mode: str | None = None
    running: int = 0
    waiting: int = 0
    peak_running: int = 0
    preemptions: int = 0
    kv_blocks_used: int = 0
    kv_blocks_total: int = 0
    counters: dict[str, int] = {}
    """Counts since the worker last joined. They are added to the fleet's totals when it leaves."""

    def follows(self, stamp: Stamp) -> bool:
        """Return whether the worker has applied the state `stamp`, or a later one.

        A starting worker counts as having done so, because it reads the state again before its first step.
        """
        return self.state == "starting" or self.stamp >= stamp

    def summary(self) -> dict[str, Any]:
        return self.model_dump(exclude={"stamp", "loading", "staged", "counters"})


class ModelInfo(_Record):
    name: str
    vocab_size: int
    max_positions: int
    has_tokenizer: bool
    weights_dir: str | None = None
    """The only folder that updates by path may read, if the coordinator has one."""
    store_dir: str | None = None
    """Where the coordinator has its version store. A trainer on the same host writes state dicts straight into it."""
