"""What the fleet should be doing, and what each worker says that it is doing."""

from collections.abc import Mapping, Sequence
from operator import not_
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from orchestrator.errors import UpdateRefused
from orchestrator.protocol import earlier_formats
from orchestrator.protocol.experts import ExpertShape
from orchestrator.protocol.policies import (
    DEFAULT,
    MAX_LANES,
    MAX_RETAINED,
    Admits,
    ImplicitPin,
    Lane,
    Pausable,
    Policy,
    TemporaryPin,
    Vacancy,
    owner_key,
    policy_key,
)
from orchestrator.protocol.progress import Progress
from orchestrator.protocol.rollouts import LogprobsMode
from orchestrator.protocol.weights import Record, Version

WorkerState = Literal["starting", "serving", "paused", "asleep", "draining"]
REMEMBERED_VACANCIES = 64
Stamp = tuple[int, int]
"""(generation, epoch). The epoch grows with each write, the generation each time Redis is rebuilt from the store."""


class Staging(Record):
    """A version on its way to the workers. Its folder is safe from pruning; workers load it once `version` is set."""

    operation: str
    attempt: str
    folder: str
    version: Version | None = None
    verify_checksum: bool = True
    lane: str = DEFAULT
    """The id of the lane that will serve it, which may be a new one."""
    kind: Literal["update", "pin", "audit"] = "update"


class FleetState(Pausable):
    """What the fleet should be doing.

    Workers read all of it, so a repeated, late or missed notification is harmless.
    """

    store_id: str
    generation: int = 0
    epoch: int = 0
    policies: dict[str, Policy]
    """By name, oldest first."""
    retired: list[Lane] = Field(default=[])
    """Dropped policies and pins. They take no new rollouts, and stay loaded until their last one has ended."""
    held: list[ImplicitPin] = Field(default=[], exclude_if=not_)
    """Versions that were still in use without a pin when their policy moved on, in the order of their turns."""
    dropped: dict[str, Vacancy] = Field(default={})
    """The latest names that have no policy now. The journal has them all."""
    take_overs: int = 0
    staging: Staging | None = None
    temporary_pin: TemporaryPin | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_earlier_formats(cls, fields: Any) -> Any:
        return earlier_formats.fleet_state(fields)

    @property
    def stamp(self) -> Stamp:
        return self.generation, self.epoch

    @property
    def version(self) -> Version:
        return self.policies[DEFAULT].version

    @property
    def commit(self) -> int:
        return self.policies[DEFAULT].commit

    @property
    def lanes(self) -> list[Lane]:
        """Everything that an engine must serve. An audit's temporary pin is not among them."""
        return [lane for policy in self.policies.values() for lane in policy.lanes] + self.retired

    @property
    def implicit_pins(self) -> list[ImplicitPin]:
        return self.held + [policy.implicit_pin for policy in self.policies.values()]

    @property
    def folders(self) -> set[str]:
        """The store's folders that must stay."""
        versions = [version for policy in self.policies.values() for version in policy.stored]
        versions += [lane.version for lane in (*self.lanes, *self.held)]
        versions += [other.version for other in (self.staging, self.temporary_pin) if other and other.version]
        folders = {folder for version in versions for folder in version.folders}
        return folders | {self.staging.folder} if self.staging else folders

    def stays_plain(self, staging: Staging | None) -> bool:
        """Return whether the default policy's full weights are all that is served, before `staging` and after it."""
        adds_more = staging is not None and (staging.lane != DEFAULT or bool(staging.version and staging.version.base))
        return len(self.lanes) == 1 and not self.version.base and not adds_more

    def adapters_under(self, key: str) -> list[str]:
        """Return the keys of the policies that were loaded at this one's address."""
        return [other for other, policy in self.policies.items() if owner_key(other, policy.id) == key]

    def key_above(self, key: str) -> str:
        """Return the policy whose weights and runs this one follows: that of its address, or else the default one."""
        owner = key in self.policies and owner_key(key, self.policies[key].id)
        return owner if owner and owner in self.policies else DEFAULT

    def ids_under(self, key: str) -> list[str]:
        """Return the ids of a policy and of the adapters under it, with those that are unloaded but have rollouts."""
        ids = [self.policies[one].id for one in (key, *self.adapters_under(key)) if one in self.policies]
        return ids + [lane.id for lane in self.retired if key in self.policies and lane.owner_id == ids[0]]

    def held_policies(self) -> dict[str, Admits]:
        """Return what each policy admits, by its id, if it or the policy above it is paused or asleep."""
        held: dict[str, Admits] = {}
        for key, policy in self.policies.items():
            if policy.admits != "all":
                held |= {one: policy.admits for one in self.ids_under(key) if held.get(one) != "none"}
        return held

    def delta_base(self, policy: str | None) -> Version:
        """The full version that a policy's next delta, or adapter, is made against. A new one takes the default's."""
        return (self.policies.get(policy or DEFAULT) or self.policies[DEFAULT]).version.full

    def with_policy(self, name: str, policy: Policy) -> Self:
        dropped = {other: vacancy for other, vacancy in self.dropped.items() if other != name}
        return self.replace(policies=self.policies | {name: policy}, dropped=dropped)

    def retaining(self, name: str, version: Version) -> Self:
        policy = self.policies[name]
        if all(other.name != version.name for other in policy.retained):
            self.check_room_to_retain()
        return self.with_policy(name, policy.retaining(version))

    def check_room_to_retain(self) -> None:
        if sum(len(policy.retained) for policy in self.policies.values()) >= MAX_RETAINED:
            raise UpdateRefused(f"the fleet retains {MAX_RETAINED} versions, which is the most; release one")

    def without_policy(self, name: str, order: int = 0, holder: Mapping[str, Any] | None = None) -> Self:
        """Drop a policy and the adapters under it, which ends their runs.

        `holder` has the `Tenure` fields of the trainer that drops it, if any.
        """
        state = self
        for key in (*self.adapters_under(name), name):
            state = state._without(key, order, holder)
        return state

    def _without(self, name: str, order: int, holder: Mapping[str, Any] | None) -> Self:
        policy, others = self.policies[name], {other: one for other, one in self.policies.items() if other != name}
        vacancy = Vacancy(run=policy.run + 1, run_order=order, take_over=policy.take_over, is_open=holder is None)
        vacancy = vacancy.replace(**holder or {"trainer": policy.trainer, "given_run": policy.given_run})
        owner = next((one for key, one in others.items() if key == owner_key(name, policy.id)), None)
        lanes = [policy.replace(owner_id=owner and owner.id), *policy.pins]
        return self.replace(policies=others).retiring(lanes).with_vacancy(name, vacancy)

    def with_vacancy(self, name: str, vacancy: Vacancy) -> Self:
        earlier = [item for item in self.dropped.items() if item[0] != name][-REMEMBERED_VACANCIES:]
        return self.replace(dropped=dict(earlier) | {name: vacancy})

    def without_operations(self) -> Self:
        """Return the state to save. What is staged or held for a task is useless once Redis has lost that task."""
        return self.replace(staging=None, temporary_pin=None, held=[])

    def holding(self, pins: list[ImplicitPin]) -> Self:
        return self.replace(held=(self.held + pins)[-MAX_LANES:])

    def retiring(self, lanes: Sequence[Lane]) -> Self:
        bare = [Lane(**{name: getattr(lane, name) for name in Lane.model_fields}) for lane in lanes]
        return self.replace(retired=self.retired + bare)

    def summary(self) -> dict[str, Any]:
        return {
            "paused": self.pause is not None,
            "pause_mode": self.pause,
            "asleep": self.asleep,
            "version": self.version.label,
            "epoch": self.epoch,
        }


class StageOutcome(Record):
    attempt: str
    stage_ms: float
    error: str | None = None
    is_over_budget: bool = False
    """The error comes from the worker's --weights-memory, and nothing was read."""


class WorkerReport(Record):
    id: str
    pid: int
    state: WorkerState = "starting"
    stamp: Stamp = (-1, -1)
    """The fleet state that is in force on this worker."""
    version: str | None = None
    """The label that it serves for the default policy."""
    loading: str | None = None
    """The store folder that the worker is loading weights from."""
    unloaded: list[str] = Field(default=[], exclude_if=not_)
    """The ids of the held versions that it has yet to load again. Their rollouts wait until no worker lists them."""
    staged: StageOutcome | None = None
    stall_ms: float | None = None
    """How long the last swap of weights kept the engine from stepping."""
    kv_wait_ms: float | None = None
    """How long the samples that the last swap interrupted have waited for their KV."""
    progress: Progress | None = None
    """How far the worker has got with fetching or loading weights."""
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    dtype: str | None = None
    """The engine's compute dtype, such as "float32". It is `None` while the worker starts."""
    is_bit_exact: bool = False
    """Its back end gives a token the same log-probability in any batch."""
    kernel_check: str | None = None
    """What the check of the cuda kernels found at the start, or why they are not in use."""
    tensor_parallel_size: int = 1
    tokens_per_second: float = 0.0
    """Over about the last second."""
    running: int = 0
    waiting: int = 0
    peak_running: int = 0
    preemptions: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    """How many of `draft_tokens` were the token that was drawn."""
    kv_blocks_used: int = 0
    kv_blocks_total: int = 0
    block_size: int | None = None
    """The number of tokens in a KV block."""
    counters: dict[str, int] = Field(default={})
    """Counts since the worker last joined. They are added to the fleet's totals when it leaves."""

    def follows(self, stamp: Stamp) -> bool:
        """Return whether the worker has applied the state `stamp`, or a later one.

        A starting worker counts as having done so, because it reads the state again before its first step.
        """
        return self.state == "starting" or self.stamp >= stamp

    def summary(self) -> dict[str, Any]:
        internal = {"stamp", "loading", "unloaded", "staged", "counters"}
        return self.model_dump(exclude=internal)


class ModelInfo(Record):
    name: str
    vocab_size: int
    max_positions: int
    has_tokenizer: bool
    experts: ExpertShape | None = None
    weights_dir: str | None = None
    """The only folder that updates by path may read, if the coordinator has one."""
    store_dir: str | None = None
    """Where the coordinator has its version store. A trainer on the same host writes state dicts straight into it."""
    chat_template: str | None = None
    """A digest of --chat-template, by which a client notices that a new coordinator has another."""
    logprobs_mode: LogprobsMode | None = None
    """The fleet's --logprobs-mode, which a rollout without a mode gets when it is submitted."""

    def policy_key(self, name: str | None) -> str:
        return policy_key(name, self.name)
