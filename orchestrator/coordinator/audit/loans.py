"""Loads a stored version for an audit. It takes its turn among the updates, and gives way to them."""

import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue

from orchestrator.coordinator.audit.findings import Skip
from orchestrator.coordinator.audit.spans import VersionName
from orchestrator.coordinator.leader import Leader
from orchestrator.coordinator.staging import Stager
from orchestrator.coordinator.targets import own_versions
from orchestrator.errors import Conflict, Unavailable
from orchestrator.ledger.tickets import Claim, ClaimLost
from orchestrator.protocol.policies import Loan
from orchestrator.protocol.state import FleetState, Staging, Stamp
from orchestrator.protocol.weights import Version

Jobs = SimpleQueue[Callable[[], None]]

_SHARING_TIME = 1.0
"""The most seconds that an update waits for a load of shared weights, which reads only an adapter or nothing."""


class Displaced(Exception):
    """The load gave way to an update, a rollback or a pin."""


class _GaveUp(Exception):
    """The load is not wanted any more, or no worker can make it now."""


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


class Borrowing(Future[Loan | None]):
    """The result is `None` if the load was given up. It raises `Displaced`, or `Skip` if the version cannot be had.

    Workers read a copy of their own from the store, because the weights that they serve under its label are what the
    audit doubts. They share a copy that they have only if there is no room for another, or no time (`is_hurried`).
    """

    def __init__(
        self, leader: Leader, stager: Stager, updates: Jobs, claim: Claim, name: VersionName, *, is_hurried: bool
    ) -> None:
        super().__init__()
        self._leader, self._stager, self._updates, self._claim, self._name = leader, stager, updates, claim, name
        self._is_hurried, self._is_given_up = is_hurried, False
        self._loan_id = uuid.uuid4().hex
        self.stamp: Stamp = (0, 0)
        """The fleet state in which the loan began."""
        updates.put(self._run)

    def give_up(self) -> None:
        """Stop the load, or end the loan."""
        self._is_given_up = True
        if not self.cancel():
            self.add_done_callback(self._end)

    def _end(self, _: object) -> None:
        with suppress(ClaimLost, Unavailable):  # The leader's sweep ends it instead.
            self._stager.end_loan(self._loan_id)

    def _run(self) -> None:
        if self.set_running_or_notify_cancel():
            try:
                self.set_result(self._borrow())
            except (_GaveUp, Conflict):  # A conflict means that the version has just left the store.
                self.set_result(None)
            except Exception as error:
                self.set_exception(error)

    def _borrow(self) -> Loan:
        state = self._leader.fleet.view(self._claim).state
        version = stored_version(self._leader, state, self._name)
        if state.loan:  # An earlier leader has left it.
            self._stager.end_loan(state.loan.id)
        can_share = version.full.folder in {lane.version.full.folder for lane in state.lanes}
        if not (can_share and self._is_hurried):
            base = version.base and version.base.replace(is_own_copy=True)
            try:
                return self._load(version.replace(is_own_copy=True, base=base))
            except Skip as skip:
                if not (can_share and skip.reason == "no_room"):
                    raise
        return self._load(version)

    def _load(self, version: Version) -> Loan:
        claim, attempt = self._claim, uuid.uuid4().hex
        loan = Loan(id=self._loan_id, version=version, operation=claim.task_id)
        staging = Staging(
            operation=claim.task_id, attempt=attempt, folder=version.folder, version=version, lane=loan.id, is_loan=True
        )
        with self._stager.published(claim, staging):
            self._await_staged(attempt, 0.0 if version.is_own_copy else _SHARING_TIME)
            self.stamp = self._leader.change(lambda state: state.replace(staging=None, loan=loan), claim).stamp
        return loan

    def _await_staged(self, attempt: str, seconds_before_giving_way: float) -> None:
        give_way_from = time.monotonic() + seconds_before_giving_way
        for view in self._leader.poll_fleet(self._claim):
            workers = [worker for worker in view.workers if worker.state != "starting"]
            outcomes = [worker.staged for worker in workers if worker.staged and worker.staged.attempt == attempt]
            for outcome in outcomes:
                if outcome.error:
                    raise Skip("no_room" if outcome.is_over_budget else "load_failed", outcome.error)
            if self._is_given_up or view.state.asleep or not workers:
                raise _GaveUp
            if len(outcomes) == len(workers):
                return
            if not self._updates.empty() and time.monotonic() >= give_way_from:
                raise Displaced
