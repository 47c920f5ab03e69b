"""What a worker's consumer and its engine process say to each other.

An engine that cannot start, and would fail the same way again, also sends a `StartupError`.
"""

from dataclasses import dataclass, field

from orchestrator.errors import RegattaError
from orchestrator.protocol.experts import ExpertShape
from orchestrator.protocol.rollouts import Rollout
from orchestrator.protocol.samples import SavedSample
from orchestrator.settings import ConnectionSettings, EngineSettings, WorkerSettings


@dataclass(frozen=True)
class Startup:
    """The consumer's first message."""

    worker_id: str
    redis_url: str
    connection: ConnectionSettings
    worker: WorkerSettings
    engine: EngineSettings


@dataclass(frozen=True)
class Job:
    """A claimed part of a rollout. It is identified by its claim id, since one task may come to an engine twice."""

    task_id: str
    claim_id: str
    rollout: Rollout
    lane: str
    """The id of the policy or pin that the rollout names. A name may be used again, and an id is not."""
    saved: list[SavedSample]
    """The samples of other parts count as finished."""
    log_length: int
    needs_isolation: bool
    num_mask_ids: int = 0
    """The number of ids in the sampling masks that the log has already."""
    part: int = 0
    subqueue: str = "0:"
    """Its priority and its policy, by which slots are shared."""
    compiled: object = None
    """This keeps the rollout's grammar alive, so that the engine's loop never has to compile it again."""

    @property
    def unfinished(self) -> list[int]:
        """The indexes of the samples that have not ended."""
        return [index for index, sample in enumerate(self.saved) if sample.finish_reason is None]


@dataclass(frozen=True)
class Ping:
    """A heartbeat that both sides send.

    Without it, the engine requeues its rollouts and the consumer kills the engine.
    """


@dataclass(frozen=True)
class Limits:
    vocab_size: int
    max_model_len: int
    has_tokenizer: bool
    dtype: str
    experts: ExpertShape | None = None


@dataclass(frozen=True)
class FreeSlots:
    """The engine tells the consumer how much more work it can take, and from which queues."""

    queues: tuple[str, ...] = ()
    free: int = 0
    """The number of further sequences that the engine can run."""
    received: int = 0
    """The number of sequences received so far. From it the consumer works out how many are still in the pipe."""
    held: dict[str, int] = field(default_factory=dict)
    """The number of its unfinished sequences, by subqueue."""


@dataclass(frozen=True)
class Done:
    """The engine has finished with these claims: all their tokens are saved, or the claims were lost or refused."""

    claim_ids: list[str]
    refusal: RegattaError | None = None
    """Why the engine cannot run their rollouts."""
