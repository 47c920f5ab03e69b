"""A policy is a named series of versions. This file has its records, and what a commit or a new run does to them."""

from operator import not_
from typing import Any, Literal, Self

from pydantic import Field

from orchestrator.protocol.operations import KvPolicy, PauseMode, SleepTag
from orchestrator.protocol.weights import Record, StoredWeights, Version

DEFAULT = ""
"""The key and the id of the default policy, which users know by the served model's name."""
RESERVED_NAMES = ("default", "null")
"""These name the default policy too. FastDeploy's examples use both as `model`."""
SEPARATOR = "::"
"""The adapter `x` that was loaded at the address of the policy `a` is the policy `a::x`."""
UNDER_ADDRESS = "at"
"""The id of such an adapter begins with this. Its name alone shows nothing, since anybody may call a policy `a::x`."""
MAX_LANES = 256
"""The most policies and pins together. Every worker reads all of them at each change of the state."""
MAX_RETAINED = 256
"""The most retained versions in a fleet, for the same reason."""

Admits = Literal["all", "continued", "none"]
"""Which queued rollouts a worker may take."""


def policy_key(name: str | None, served_name: str) -> str:
    """Turn a policy's name as users give it into its key in the fleet state."""
    return DEFAULT if name is None or name in (served_name, *RESERVED_NAMES) else name


def owner_key(key: str, policy_id: str) -> str | None:
    """Return the key of the policy at whose address this one was loaded, if it was."""
    owner, separator, _ = key.partition(SEPARATOR)
    if not (separator and policy_id.startswith(UNDER_ADDRESS)):
        return None
    return DEFAULT if owner in RESERVED_NAMES else owner


class Tenure(Record):
    """A name's current run, and who holds it."""

    run: int = 0
    run_order: int = 0
    """The acceptance order of the take-over or the drop that began this run. Earlier operations are refused."""
    take_over: int = 0
    """The fleet's count of take-overs just after the last one of this name, or 0 if there was none."""
    trainer: str | None = None
    """The id of the client that last took over, updated or dropped the policy."""
    given_run: int | None = None
    """The `sender_run` of the operation that dropped or made the policy. It stays valid, so that sender can go on."""


class Vacancy(Tenure):
    """A name without a policy, because that was dropped, or because a take-over has claimed it before any update.

    An update will make the policy in its `run`.
    """

    is_claimed: bool = False
    is_open: bool = False
    """No trainer dropped the policy, so a client of its last run may make it again."""


class Pausable(Record):
    """The whole fleet, or one policy."""

    pause: PauseMode | None = None
    pause_order: int = 0
    """The acceptance order of the last pause or resume, so that an earlier one that runs late cannot undo it."""
    next_kv_cache: KvPolicy = Field(default="recompute", exclude_if=lambda kv_cache: kv_cache == "recompute")
    """What the pause has chosen for the next update."""
    asleep: list[SleepTag] = Field(default=[], exclude_if=not_)
    """A policy's sleep only holds its rollouts, since the workers' memory serves the others too."""
    sleep_order: int = Field(default=0, exclude_if=not_)

    @property
    def admits(self) -> Admits:
        if self.asleep:
            return "none"
        return "all" if self.pause is None else "continued" if self.pause == "wait" else "none"

    def resumed(self, order: int) -> Self:
        if self.pause_order > order:
            return self
        return self.replace(pause=None, pause_order=order, next_kv_cache="recompute")


class Lane(Record):
    """The weights that draw the rollouts of one policy or one pin. No other policy or pin ever has its id."""

    id: str
    version: Version
    commit: int = 0
    """The number of its commits so far, which `max_version_lag` counts."""
    kv_cache: KvPolicy = "recompute"
    """How the last commit treats the KV of unfinished rollouts."""
    owner_id: str | None = Field(default=None, exclude_if=lambda owner_id: owner_id is None)
    """Only a retired adapter has this: the policy at whose address it was, and whose pauses and aborts it follows."""


class Pin(Lane):
    superseded: bool = False
    """A later run has used its label, so the label alone no longer names it."""


class ImplicitPin(Lane):
    """The lane of the rollouts that name a served version. It shares the policy's weights until the policy moves on.

    From then on it lasts as long as it is in use. It reserves no memory, so a worker gives it up to make room for an
    update, and loads it again afterwards. Its rollouts wait meanwhile.
    """

    policy_id: str


class TemporaryPin(Lane):
    """A version that an audit has pinned. It belongs to no policy, and may go even while it has rollouts.

    A worker serves it only while it has the weights loaded and no update needs their room. So it never delays a start,
    a wake-up or an update.
    """

    operation: str

    @property
    def policy_name(self) -> str:
        """Its rollouts name this as their `policy`, so that no real policy's pause or take-over touches them."""
        return f"audit {self.id}"


class Policy(Lane, Pausable, Tenure):
    kept: list[Version]
    """The last `--keep-versions` that were served."""
    retained: list[Version] = Field(default=[], exclude_if=not_)
    """Versions that stay in the store until they are released. Workers do not load them."""
    pins: list[Pin] = Field(default=[])
    next_number: int = 1
    """Where the search for a free integer label starts."""
    first_run: int = 0
    """The run in which it was made. Earlier ones belong to dropped policies of the same name."""
    on_demand: bool = False
    """It was loaded because a request named it, and may be dropped to make room for another such policy."""

    @classmethod
    def starting_on(cls, full: Version, policy_id: str, vacancy: Vacancy) -> Self:
        """Return a new policy that serves another's stored weights as its own version 0."""
        stored = {name: getattr(full, name) for name in StoredWeights.model_fields} | {"alias": None}
        version = Version(label="0", created_at=full.created_at, policy_id=policy_id, run=vacancy.run, **stored)
        tenure = vacancy.model_dump(include=set(Tenure.model_fields))
        return cls(id=policy_id, version=version, kept=[version], first_run=vacancy.run, **tenure)

    @property
    def lanes(self) -> list[Lane]:
        return [self, *self.pins]

    @property
    def implicit_pin(self) -> ImplicitPin:
        label, run = self.version.name
        return ImplicitPin(id=f"{self.id}@{run}:{label}", version=self.version, policy_id=self.id)

    @property
    def stored(self) -> list[Version]:
        """The versions that the store holds for it, with the bases of its adapters."""
        versions = (*self.kept, *self.retained, *(pin.version for pin in self.pins))
        return [part for version in versions for part in version.parts]

    def serving(self, version: Version, kv_cache: KvPolicy, keep_versions: int) -> Self:
        """Return the policy after a commit of `version`."""
        is_kept = any(kept.name == version.name for kept in self.kept)
        is_numbered = version.run == self.run and version.label.isascii() and version.label.isdigit()
        return self.replace(
            version=version,
            commit=self.commit + 1,
            kv_cache=kv_cache,
            kept=self.kept if is_kept else [*self.kept, version][-keep_versions:],
            pins=self._pins_beside(version),
            next_number=max(self.next_number, int(version.label) + 1 if is_numbered else 0),
        )

    def retaining(self, version: Version) -> Self:
        """Return the policy with `version` retained. It is then never dropped unasked."""
        others = [other for other in self.retained if other.name != version.name]
        return self.replace(retained=[*others, version], pins=self._pins_beside(version), on_demand=False)

    def _pins_beside(self, version: Version) -> list[Pin]:
        """Return the pins, with those marked whose label now means `version`."""

        def shadowed(pin: Pin) -> Pin:
            is_older = pin.version.label == version.label and pin.version.run < version.run
            return pin.replace(superseded=True) if is_older else pin

        return list(map(shadowed, self.pins))

    def summary(self) -> dict[str, Any]:
        version = self.version
        return {
            "version": version.label,
            "run": self.run,
            "version_run": version.run,
            "base": version.base and version.base.label,
            "rank": version.rank,
            "paused": self.pause is not None,
            "pause_mode": self.pause,
            "pins": [{"version": pin.version.label, "run": pin.version.run} for pin in self.pins],
        }
