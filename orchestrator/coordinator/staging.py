"""The steps that an update, a rollback and a pin share: workers stage a version, and then serve it."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from orchestrator.coordinator.control import Result
from orchestrator.coordinator.leader import Leader
from orchestrator.coordinator.reads import Read, ms_since
from orchestrator.coordinator.targets import Target
from orchestrator.errors import Conflict, DeadlineExceeded, UpdateRefused
from orchestrator.ledger.tickets import Claim, ClaimLost
from orchestrator.protocol.policies import TemporaryPin
from orchestrator.protocol.progress import Meter, as_lines
from orchestrator.protocol.state import FleetState, Staging, WorkerReport

logger = logging.getLogger(__name__)


@contextmanager
def published(leader: Leader, claim: Claim, staging: Staging) -> Iterator[None]:
    """Put `staging` in the fleet state, and withdraw it if the block fails."""
    publish(leader, claim, staging)
    try:
        yield
    except ClaimLost:
        raise  # The next leader may continue the update. If it has ended instead, the sweep withdraws it.
    except Exception:
        withdraw(leader, staging.attempt)
        prune(leader)
        raise


def publish(leader: Leader, claim: Claim, staging: Staging) -> FleetState:
    def edit(state: FleetState) -> FleetState:
        # A folder that has left the state may be deleted at any moment, so it must never return.
        if staging.version and not staging.version.folders <= state.folders:
            raise Conflict("weights that this operation needs were unpinned or dropped while it ran")
        return state.replace(staging=staging)

    return leader.change(edit, claim)


def withdraw(leader: Leader, attempt: str) -> None:
    """Tell the workers to forget an attempt that will not be committed."""
    state = leader.fleet.state()
    if state and (withdrawn := state.staging) and withdrawn.attempt == attempt:
        leader.change(lambda state: state.replace(staging=None) if state.staging == withdrawn else state)


def unpin_temporary(leader: Leader, pin: TemporaryPin) -> None:
    """Have the workers unload an audit's version at once. They refuse its open rollouts."""
    leader.change(lambda state: state.replace(temporary_pin=None) if state.temporary_pin == pin else state)


def prune(leader: Leader) -> None:
    """Delete the store's folders that neither the state nor a loading worker uses, and dropped policies' labels.

    The working copies then catch up with the served versions, on a thread.
    """
    # Folders are listed before the state is read, and a folder that has left the state never returns to it. So no
    # folder in use is deleted, even if this process freezes between the two steps.
    journal = leader.journal
    folders, labelled = leader.store.folders(), journal.policies_with_labels()
    fleet = leader.fleet.snapshot()
    saved = journal.saved
    if fleet.state is None or saved is None or fleet.state.stamp < saved.stamp:
        return
    used = fleet.state.folders | saved.without_operations().folders
    used |= {worker.loading for worker in fleet.workers if worker.loading}
    for folder in set(folders) - used:
        with suppress(OSError):  # An earlier leader that was frozen may still be writing there.
            leader.store.remove(folder)
    leader.store.upkeep.follow(policy.version.full for policy in fleet.state.policies.values())
    for policy_id in labelled - {lane.id for lane in (*fleet.state.lanes, *saved.lanes)}:
        journal.remove_labels(policy_id)


@contextmanager
def metered(leader: Leader, claim: Claim, subject: str) -> Iterator[Meter]:
    """Show the operation's progress in the log and the status. Its reads are abandoned when the block ends."""
    meter, log = Meter(subject), as_lines(lambda line: logger.info("task %s: %s", claim.task_id, line))
    try:
        with leader.board.showing(meter, log, name=claim.task_id):
            yield meter
    finally:
        meter.abandoned = True


def await_staged(
    leader: Leader, claim: Claim, target: Target, staging: Staging, read: Read[Any]
) -> tuple[float, set[str]]:
    """Wait for every worker, unless the read fails first. Return the milliseconds taken and the workers seen."""
    start, seen_workers = time.monotonic(), set[str]()
    for view in leader.poll_fleet(claim):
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
            leader.history.save_worker_outcomes(claim.task_id, outcomes)
            if refused:
                raise UpdateRefused(f"worker {refused[0]['id']} could not stage the weights: {refused[0]['error']}")
            raise DeadlineExceeded(f"the update timed out while {late[0]} was staging, and did not take effect")
        if not late:
            break
    return ms_since(start), seen_workers


def await_swaps(leader: Leader, claim: Claim, target: Target, effect: Result, seen_workers: set[str]) -> Result:
    view, fenced = leader.await_workers(claim, leader.fleet.view(claim).state.stamp)
    workers = [_swap_outcome(worker, effect) for worker in view.workers]
    gone = {*fenced, *seen_workers} - {worker.id for worker in view.workers}
    workers += [{"id": worker, "outcome": "fenced"} for worker in sorted(gone)]
    policy = view.state.policies.get(target.key)
    is_held = policy is not None and policy.id in view.state.held_policies()
    return effect | {"paused": bool(view.state.pause) or is_held, "workers": workers}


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
