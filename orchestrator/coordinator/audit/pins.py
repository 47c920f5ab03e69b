"""The temporary pin by which an audit has the workers load a stored version."""

import threading
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, wait
from contextlib import contextmanager

from orchestrator.coordinator.audit.findings import Skip
from orchestrator.coordinator.audit.spans import VersionName
from orchestrator.coordinator.leader import Leader
from orchestrator.coordinator.staging import publish, unpin_temporary, withdraw
from orchestrator.errors import Conflict
from orchestrator.ledger.fleet import FleetView
from orchestrator.ledger.tickets import Claim
from orchestrator.protocol.policies import TemporaryPin
from orchestrator.protocol.state import FleetState, Staging
from orchestrator.protocol.weights import Version
from orchestrator.store.labels import own_versions

_SHARING_TIME = 1.0
"""The most seconds that an update waits for a pin of shared weights, which reads only an adapter or nothing."""


class PinLost(Exception):
    """The version must be pinned again, because a worker has slept, has joined, or has needed the room."""


class Displaced(PinLost):
    """An update, a rollback or a pin has replaced the staging before the workers had loaded the version."""


def stored_version(leader: Leader, state: FleetState, name: VersionName) -> Version:
    """Raises `Skip` if the store does not have it."""
    policies = state.policies.values() if name.store_id == state.store_id else ()
    for policy in (policy for policy in policies if policy.id == name.policy_id):
        for version in own_versions(policy):
            if version.name == (name.version, name.run):
                return version
        # The labels of a policy go when it is dropped, which may have happened since `state` was read.
        was_used = leader.journal.has_label(policy.id, name.run, name.version)
        if not was_used and (now := leader.fleet.state()) and policy.id in {one.id for one in now.policies.values()}:
            raise Skip("never_published", "the policy has never had a version of that name")
    raise Skip("not_kept", "the store no longer keeps the version; see --keep-versions")


class Pinner:
    def __init__(self, leader: Leader, updates: Executor, claim: Claim, may_go_on: Callable[[FleetView], bool]) -> None:
        """`may_go_on` sees every view of the fleet during a load, and ends that load by raising."""
        self._leader, self._updates, self._claim = leader, updates, claim
        self._may_go_on = may_go_on

    @contextmanager
    def pinned(self, state: FleetState, version: Version, *, is_hurried: bool) -> Iterator[TemporaryPin]:
        """Raise `Skip` if the workers cannot load the version.

        They read a copy of their own from the store, because the weights that they serve under its label are what the
        audit doubts. They share a copy that they have only if there is no room for another, or no time (`is_hurried`).
        """
        can_share = version.full.folder in {lane.version.full.folder for lane in state.lanes}
        own_copy = version.replace(is_own_copy=True, base=version.base and version.base.replace(is_own_copy=True))
        try:
            pin = self._pin(version if can_share and is_hurried else own_copy)
        except Skip as skip:
            if not can_share or is_hurried or skip.reason != "no_room":
                raise
            pin = self._pin(version)
        try:
            yield pin
        finally:
            unpin_temporary(self._leader, pin)

    def _pin(self, version: Version) -> TemporaryPin:
        """Staging begins between two updates. The next update does not wait for it, but replaces it."""
        claim, has_ended = self._claim, threading.Event()
        pin = TemporaryPin(id=uuid.uuid4().hex, version=version, operation=claim.task_id)
        staging = Staging(
            operation=claim.task_id, attempt=pin.id, folder=version.folder, version=version, lane=pin.id, kind="audit"
        )

        def commit(state: FleetState) -> FleetState:
            if state.staging != staging:
                raise Displaced
            return state.replace(staging=None, temporary_pin=pin)

        published = self._updates.submit(publish, self._leader, claim, staging)
        self._updates.submit(has_ended.wait, 0 if version.is_own_copy else _SHARING_TIME)
        try:
            for view in self._leader.poll_fleet(claim):
                self._may_go_on(view)
                if published.done() and view.state.stamp >= published.result().stamp and _is_staged(view, staging):
                    break
            self._leader.change(commit, claim)
        except Conflict:  # The version has just left the store.
            raise PinLost from None
        finally:
            has_ended.set()
            if not published.cancel():
                wait([published])
                withdraw(self._leader, staging.attempt)
        return pin


def _is_staged(view: FleetView, staging: Staging) -> bool:
    outcomes = [one.staged for one in view.ready_workers if one.staged and one.staged.attempt == staging.attempt]
    for outcome in outcomes:
        if outcome.error:
            raise Skip("no_room" if outcome.is_over_budget else "load_failed", outcome.error)
    if view.state.staging != staging:
        raise Displaced
    if view.state.asleep:
        raise PinLost
    return 0 < len(outcomes) == len(view.ready_workers)
