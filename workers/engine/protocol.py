"""What a worker asks of the class that `--engine` names."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from orchestrator.checkpoints.changes import Changes
from workers.engine.output import SampleKey, StepOutput
from workers.model.weights import NamedTensors
from workers.scheduling.stats import EngineStats

if TYPE_CHECKING:
    from orchestrator.protocol.rollouts import Rollout
    from orchestrator.protocol.samples import SavedSample
    from orchestrator.settings import EngineSettings


class EngineProtocol(Protocol):
    """An engine serves lanes. A lane is a policy or a pinned version, and the default policy's lane has the empty id.

    A worker calls `load`, `patch`, `load_adapter`, `overflows_on_host` and `compile_grammar` from other threads while
    steps go on. It calls everything else from one thread. It treats loaded weights and adapters as opaque.
    """

    dtype: str
    """The compute dtype. A rollout that has begun moves only between engines with the same one."""
    is_bit_exact: bool
    """Whether a token's log-probability has the same bits in any batch."""
    kernel_check: str | None = None
    """What the engine found as it checked its kernels, in a sentence for the worker's status."""
    block_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    """The engine chooses each of these three that the settings leave as `None`."""
    weights_memory: int
    """The bytes that all loaded weights and adapters may take together. The worker keeps to this."""
    staging_only_memory: int = 0
    """How many of those bytes can hold a staged version, but not one that is served."""

    def __init__(self, settings: "EngineSettings", base: Path) -> None:
        """`base` holds the model's configuration and tokenizer, but no weights."""

    @property
    def has_work(self) -> bool: ...

    def stats(self) -> EngineStats: ...

    def bytes_for(self, stored_size: int, *, is_adapter: bool) -> int:
        """Return how much of `weights_memory` a stored version of this size takes once it is loaded."""

    def load(self, tensors: NamedTensors, *, known_finite: bool = False) -> Any:
        """Stage full weights. Read `tensors` to its end, where it raises an error if the version is damaged."""

    def patch(self, weights: Any, changes: Changes) -> Any:
        """Stage a copy of loaded weights with these changes, with the bits that `load` would give. `weights` must stay.

        An engine that returns `None`, or has no such method, is given the whole version to `load`.
        """
        return None

    def load_adapter(self, tensors: NamedTensors) -> Any: ...

    def overflows(self, weights: Any, adapter: Any) -> bool | None:
        """Try staged weights on a few tokens. `None` means that the device cannot run them now."""

    def overflows_on_host(self, tensors: NamedTensors, adapter: NamedTensors, *, known_finite: bool) -> bool:
        """Try a version without the device, and keep nothing of it. `adapter` is empty if the version has none."""

    def assign(self, lane: str, weights: Any, adapter: Any, version: str, commit: int, *, keep_kv: bool) -> object:
        """Create or change one lane. Return what it had, so that the caller chooses which thread frees that."""

    def unassign(self, lane: str) -> object:
        """Remove a lane other than the default one, and return what it had. Its rollouts must have gone first."""

    def compile_grammar(self, rollout: "Rollout") -> object:
        """Compile and cache the rollout's grammar, so that `add` does not wait for it."""

    def add(self, rollout_id: str, rollout: "Rollout", saved: Sequence["SavedSample"] = (), lane: str = "") -> None:
        """`rollout` must fit and have a seed. `saved`, if given, is its `n` samples as another worker left them.

        An engine refuses a rollout by raising `InvalidRequest` before it has changed anything.
        """

    def drop(self, rollout_id: str) -> None:
        """Forget a rollout. An unknown id is ignored."""

    def waiting(self) -> dict[SampleKey, int]:
        """Return the samples that have no slot, in the order in which they would start, with their sequences' lengths.

        The worker may move these to other workers. An engine that lists none keeps all that it is given.
        """
        return {}

    def withdraw(self, key: SampleKey) -> None:
        """Forget one of the samples that `waiting` has just listed."""

    def step_columns(self) -> StepOutput:
        """Run one step. After an exception the engine is not used again."""

    def release(self, *, weights: bool, kv_cache: bool) -> None:
        """Give memory back, and keep the rollouts. Once the weights have gone, each lane is assigned again."""

    def restore_kv(self) -> None:
        """Allocate the KV pool, unless it is there."""
