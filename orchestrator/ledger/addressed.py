"""Redis as it looks from a policy's address: that policy is the default one, and its adapters are the only others."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

from orchestrator.archive.health import VersionHealth
from orchestrator.errors import NotFound
from orchestrator.ledger.connection import Connection
from orchestrator.ledger.episodes import Episodes
from orchestrator.ledger.fleet import Fleet, Snapshot
from orchestrator.ledger.history import HISTORY_LENGTH, History
from orchestrator.ledger.policy_health import HealthBoard
from orchestrator.ledger.progress import ProgressBoard
from orchestrator.ledger.pulls import Pulls
from orchestrator.ledger.tickets import Tickets
from orchestrator.protocol.addresses import Address
from orchestrator.protocol.episode_settings import EpisodeSettings
from orchestrator.protocol.episodes import Episode
from orchestrator.protocol.policies import DEFAULT, SEPARATOR, Policy, Vacancy, policy_key
from orchestrator.protocol.progress import Progress
from orchestrator.protocol.state import FleetState, ModelInfo, WorkerReport

_UNMADE = "unmade"
"""The id under which a policy is shown before it has been made, as what it would be made."""


class Viewer(Protocol):
    """The client at an address."""

    @property
    def address(self) -> Address: ...

    def make(self) -> Policy:
        """Return the address's policy, after making it if there is none."""

    def has_sent(self, task_id: str) -> bool:
        """Return whether a task was sent at this address, through any API process."""


class _Model(ModelInfo):
    address: Address

    def policy_key(self, name: str | None) -> str:
        return self.address.inner(name)


def _state_at(address: Address, state: FleetState) -> FleetState:
    """A pause or a sleep of the whole fleet holds the address too, and so shows there."""
    own = state.policies.get(address.key)
    own = own or Policy.starting_on(state.version.full, _UNMADE, state.dropped.get(address.key) or Vacancy())
    adapters = {address.inner(key): state.policies[key] for key in state.adapters_under(address.key)}
    return state.replace(
        policies={DEFAULT: own.replace(pause=None, asleep=[])} | adapters,
        retired=[lane for lane in state.retired if lane.owner_id == own.id],
        dropped={address.inner(key): vacancy for key, vacancy in state.dropped.items() if address.owns(key)},
        pause=state.pause or own.pause,
        next_kv_cache=own.next_kv_cache,
        asleep=sorted({*state.asleep, *own.asleep}),
    )


def _worker_at(state: FleetState, worker: WorkerReport) -> WorkerReport:
    is_held = worker.state == "serving" and state.admits != "all"
    shown = ("asleep" if state.asleep else "paused") if is_held else worker.state
    return worker.replace(state=shown, version=worker.version and state.version.label)


def snapshot_at(address: Address, fleet: Snapshot) -> Snapshot:
    if fleet.state is None or fleet.model is None:
        return fleet
    state, model = _state_at(address, fleet.state), _Model.model_construct(**vars(fleet.model), address=address)
    return replace(fleet, state=state, model=model, workers=[_worker_at(state, one) for one in fleet.workers])


class AddressedFleet(Fleet):
    def __init__(self, connection: Connection, viewer: Viewer) -> None:
        super().__init__(connection)
        self._viewer = viewer

    def snapshot(self) -> Snapshot:
        """The load is the address's own, because a trainer may wait for it to fall to 0."""
        fleet = super().snapshot()
        if fleet.state is None or fleet.model is None:
            return fleet
        address, tickets = self._viewer.address, Tickets(self._connection)
        counts, ids = self.count_open(fleet.state), fleet.state.ids_under(address.key)
        begun = sum(tickets.count_begun(one) for one in ids if counts[one])
        waiting = max(sum(counts[one] for one in ids) - begun, 0)
        return replace(snapshot_at(address, fleet), queued=waiting, begun=begun)

    def state(self) -> FleetState | None:
        state = super().state()
        return state and _state_at(self._viewer.address, state)

    def hold(self, lane: str, holder: str, seconds: int) -> bool:
        if lane.startswith(_UNMADE):
            self._viewer.make()
            return False  # The caller then looks for its lane again.
        return super().hold(lane, holder, seconds)


class AddressedEpisodes(Episodes):
    def __init__(self, whole: Episodes, viewer: Viewer) -> None:
        vars(self).update(vars(whole))  # All addresses share one cache, so that its bound holds.
        self._viewer = viewer

    def create(self, episode_id: str, settings: EpisodeSettings, lane: str | None = None) -> None:
        policy_id = self._viewer.make().id if settings.policy_id == _UNMADE else settings.policy_id
        name = self._viewer.address.outer(settings.policy) if policy_id else None
        super().create(episode_id, settings.model_copy(update={"policy": name, "policy_id": policy_id}), lane)

    def read(self, episode_id: str, episode: Episode | None = None, *, keeps_experts: bool = True) -> Episode:
        episode = super().read(episode_id, episode, keeps_experts=keeps_experts)
        if not self._viewer.address.owns(episode.settings.policy, episode.settings.policy_id):
            raise NotFound(f"no episode at this address has the id {episode_id!r}")
        return episode

    def end(self, episode_id: str) -> Episode:
        self.read(episode_id, keeps_experts=False)
        return super().end(episode_id)


class AddressedHistory(History):
    """It has what was sent at the address, and what others have sent for its policy."""

    def __init__(self, connection: Connection, viewer: Viewer) -> None:
        super().__init__(connection)
        self._viewer = viewer

    def recent(self, limit: int) -> list[dict[str, Any]]:
        return super().recent(HISTORY_LENGTH)[:limit]

    def _read(self, ids: list[str]) -> list[dict[str, Any]]:
        return list(filter(self._is_own, super()._read(ids)))

    def _is_own(self, entry: dict[str, Any]) -> bool:
        name, address = entry["arguments"].get("policy"), self._viewer.address
        is_named = isinstance(name, str) and policy_key(name, address.served_name) == address.key
        return is_named or self._viewer.has_sent(entry["id"])


class AddressedProgress(ProgressBoard):
    def __init__(self, connection: Connection, has_sent: Callable[[str], bool]) -> None:
        super().__init__(connection)
        self._has_sent = has_sent

    def read(self) -> dict[str, Progress]:
        return {name: one for name, one in super().read().items() if self._has_sent(name) or one.subject == "start"}


def health_at(address: Address, versions: list[VersionHealth]) -> list[VersionHealth]:
    own = [version for version in versions if address.owns(version["policy"])]
    return [version | {"policy": address.inner(version["policy"]) or address.served_name} for version in own]


class AddressedHealthBoard(HealthBoard):
    def __init__(self, connection: Connection, viewer: Viewer) -> None:
        super().__init__(connection)
        self._viewer = viewer

    def read(self) -> list[VersionHealth]:
        return health_at(self._viewer.address, super().read())


class AddressedPulls(Pulls):
    def __init__(self, connection: Connection, name: str) -> None:
        super().__init__(connection)
        self._prefix = name + SEPARATOR

    def note(self, local_folder: str, version: str, folder: str) -> None:
        super().note(self._prefix + local_folder, version, folder)

    def find(self, local_folder: str, version: str) -> str | None:
        return super().find(self._prefix + local_folder, version)
