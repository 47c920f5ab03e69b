"""The steps that an update, a rollback and a pin share: workers stage a version, and then serve it."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from orchestrator.coordinator.leader import Leader
from orchestrator.coordinator.reads import Read, ms_since
from orchestrator.coordinator.targets import Target
from orchestrator.errors import Conflict, DeadlineExceeded, UpdateRefused
from orchestrator.ledger.history import History
from orchestrator.ledger.progress import ProgressBoard
from orchestrator.ledger.tickets import Claim, ClaimLost
from orchestrator.protocol.policies import TemporaryPin
from orchestrator.protocol.progress import Meter, as_lines
from orchestrator.protocol.state import FleetState, Staging, WorkerReport

Result = dict[str, Any]
T = TypeVar("T")

logger = logging.getLogger(__name__)


class Stager:
    def __init__(self, leader: Leader, history: History, board: ProgressBoard) -> None:
        self._leader = leader
        self._history = history
        self._board = board

    @contextmanager
    def published(self, claim: Claim, staging: Staging) -> Iterator[None]:
        """Put `staging` in the fleet state, and withdraw it if the block fails."""
        self.publish(claim, staging)
        try:
            yield
        except ClaimLost:
            raise  # The next leader may continue the update. If it has ended instead, the sweep withdraws it.
        except Exception:
            self.withdraw(staging.attempt)
            self.prune()
            raise

    def publish(self, claim: Claim, staging: Staging) -> FleetState:
        def edit(state: FleetState) -> FleetState:
            # A folder that has left the state may be deleted at any moment, so it must never return.
            if staging.version and not staging.version.folders <= state.folders:
                raise Conflict("weights that this operation needs were unpinned or dropped while it ran")
            return state.replace(staging=staging)

        return self._leader.change(edit, claim)

    def withdraw(self, attempt: str) -> None:
        """Tell the workers to forget an attempt that will not be committed."""
        state = self._leader.fleet.state()
        if state and state.staging and state.staging.attempt == attempt:
            withdrawn = state.staging
            self._leader.change(lambda state: state.replace(staging=None) if state.staging == withdrawn else state)

    def unpin_temporary(self, pin: TemporaryPin) -> None:
        """Have the workers unload an audit's version at once. They refuse its open rollouts."""
        self._leader.change(lambda state: state.replace(temporary_pin=None) if state.temporary_pin == pin else state)

    def prune(self) -> None:
        """Delete the store's folders that neither the state nor a loading worker uses, and dropped policies' labels."""
        # Folders are listed before the state is read, and a folder that has left the state never returns to it. So no
        # folder in use is deleted, even if this process freezes between the two steps.
        journal = self._leader.journal
        folders, labelled = self._leader.store.folders(), journal.policies_with_labels()
        fleet = self._leader.fleet.snapshot()
        saved = journal.saved
        if fleet.state is None or saved is None or fleet.state.stamp < saved.stamp:
            return
        used = fleet.state.folders | saved.without_operations().folders
        used |= {worker.loading for worker in fleet.workers if worker.loading}
        for folder in set(folders) - used:
            with suppress(OSError):  # An earlier leader that was frozen may still be writing there.
                self._leader.store.remove(folder)
        for policy_id in labelled - {lane.id for lane in (*fleet.state.lanes, *saved.lanes)}:
            journal.remove_labels(policy_id)

    @contextmanager
    def metered(self, claim: Claim, subject: str) -> Iterator[Meter]:
        """Show the operation's progress in the log and the status. Its reads are abandoned when the block ends."""
        meter, log = Meter(subject), as_lines(lambda line: logger.info("task %s: %s", claim.task_id, line))
        try:
            with self._board.showing(meter, log, name=claim.task_id):
                yield meter
        finally:
            meter.abandoned = True

    def read(self, claim: Claim, target: Target, source: Path, meter: Meter, work: Callable[[], T]) -> Read[T]:
        return Read(source, meter, partial(self._seconds_left, claim, target), work)

    def await_staged(self, claim: Claim, target: Target, staging: Staging, read: Read[Any]) -> tuple[float, set[str]]:
        """Wait for every worker, unless the read fails first. Return the milliseconds taken and the workers seen."""
        start, seen_workers = time.monotonic(), set[str]()
        for view in self._leader.poll_fleet(claim):
            target.find(view.state)  # A trainer that has taken over need not wait for its predecessor's update.
            if read.has_ended():
                loads = [worker.progress for worker in view.workers if worker.progress]
                done, total = sum(load.done_bytes for load in loads), sum(load.total_bytes or 0 for load in loads)
                read.meter.begin("staging on the workers", total, done)
            seen_workers.update(worker.id for worker in view.workers)
            outcomes = [_staging_outcome(worker, staging) for worker in view.workers]
            refused = [outcome for outcome in outcomes if outcome["outcome"] == "refused"]
            late = [outcome["id"] for outcome in outcomes if outcome["outcome"] == "staging"]
            if not view.state.stays_plain(staging) and all(outcome["outcome"] == "fenced" for outcome in outcomes):
                late = [worker.id for worker in view.workers]  # They are all starting, and one must say that it fits.
            if refused or (late and view.overdue):
                self._history.save_worker_outcomes(claim.task_id, outcomes)
                if refused:
                    raise UpdateRefused(f"worker {refused[0]['id']} could not stage the weights: {refused[0]['error']}")
                raise DeadlineExceeded(f"the update timed out while {late[0]} was staging, and did not take effect")
            if not late:
                break
        return ms_since(start), seen_workers

    def await_swaps(self, claim: Claim, target: Target, effect: Result, seen_workers: set[str] | None = None) -> Result:
        view, fenced = self._leader.await_workers(claim, self._leader.fleet.view(claim).state.stamp)
        workers = [_swap_outcome(worker, effect) for worker in view.workers]
        gone = {*fenced, *(seen_workers or ())} - {worker.id for worker in view.workers}
        workers += [{"id": worker, "outcome": "fenced"} for worker in sorted(gone)]
        policy = view.state.policies.get(target.key)
        return effect | {"paused": bool(view.state.pause or (policy and policy.pause)), "workers": workers}

    def seconds_left(self, claim: Claim) -> float:
        return self._history.seconds_left(claim.task_id)

    def _seconds_left(self, claim: Claim, target: Target) -> float:
        target.find(self._leader.view(claim).state)  # These raise if the claim or the run has been lost.
        return self.seconds_left(claim)


def _staging_outcome(worker: WorkerReport, staging: Staging) -> Result:
    staged = worker.staged
    if staged is None or staged.attempt != staging.attempt:
        return {"id": worker.id, "outcome": "fenced" if worker.state == "starting" else "staging"}
    outcome = "refused" if staged.error else "staged"
    return {"id": worker.id, "outcome": outcome, "stage_ms": staged.stage_ms, "error": staged.error}


def _swap_outcome(worker: WorkerReport, effect: Result) -> Result:
    if worker.state == "starting":
        return {"id": worker.id, "outcome": "fenced"}
    if worker.version is None:
        return {"id": worker.id, "outcome": "asleep"}
    if not effect["changed"]:
        return {"id": worker.id, "outcome": "unchanged"}
    stage_ms = worker.staged and worker.staged.stage_ms
    if effect.get("pinned"):
        return {"id": worker.id, "outcome": "loaded", "stage_ms": stage_ms}
    return {"id": worker.id, "outcome": "swapped", "stage_ms": stage_ms, "stall_ms": worker.stall_ms}
