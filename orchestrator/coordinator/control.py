"""Pause, resume, abort, sleep and wake-up.

Each operation runs on its own thread. If the leader dies, the next leader runs it again, and `claim.effect` shows
whether it has changed the fleet state already. `claim.order` is its position in the order of acceptance, which keeps an
operation that runs late from undoing one that was accepted after it.
"""

import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from orchestrator.coordinator.leader import Leader
from orchestrator.coordinator.targets import Target
from orchestrator.errors import Conflict, DeadlineExceeded, Overtaken, Unavailable, UpdateRefused
from orchestrator.ledger.envelope import Envelope
from orchestrator.ledger.fleet import FleetView
from orchestrator.ledger.tickets import Claim
from orchestrator.protocol.operations import TAKE_OVER, Abort, Pause, PolicyOperation, Sleep
from orchestrator.protocol.policies import Pausable, policy_key
from orchestrator.protocol.state import FleetState, WorkerReport

Result = dict[str, Any]


def fleet_result(view: FleetView, fenced: list[str], **more: Any) -> Result:
    workers = [{"id": worker.id, "outcome": worker.state} for worker in view.workers]
    workers += [{"id": worker, "outcome": "fenced"} for worker in fenced]
    return view.state.summary() | more | {"workers": workers}


def _edit_scope(
    leader: Leader, claim: Claim, target: Target, edit: Callable[[Any], Any]
) -> tuple[FleetState, str | None]:
    """Edit the policy that the operation names, or else the whole state. Return the state and that policy's id."""

    def edit_state(state: FleetState, effect: Result) -> FleetState:
        policy = target.get(state)
        if not target.is_named:
            return edit(state)  # type: ignore[no-any-return]
        effect["policy_id"] = policy.id
        return state.with_policy(target.key, edit(policy))

    state, effect = leader.take_effect(claim, edit_state)
    return state, effect.get("policy_id")


def _scope(state: FleetState, policy_id: str | None) -> Pausable:
    """A policy that has been dropped meanwhile counts as running."""
    if policy_id is None:
        return state
    return next((policy for policy in state.policies.values() if policy.id == policy_id), Pausable())


def _ids_in_scope(leader: Leader, state: FleetState, policy_id: str | None) -> Sequence[str | None]:
    """Return the policy's id, and those of the adapters under it that have rollouts. `None` stands for all."""
    key = next((key for key, policy in state.policies.items() if policy.id == policy_id), None)
    adapters = [] if key is None else state.ids_under(key)[1:]
    counts = leader.fleet.count_open(state) if adapters else Counter()
    return [policy_id, *(one for one in adapters if counts[one])]


def _park(leader: Leader, state: FleetState, policy_id: str | None) -> None:
    for one in _ids_in_scope(leader, state, policy_id):
        if one is not None:
            leader.tickets.park(one)


def _abort_in(leader: Leader, scope: Sequence[str | None], ids: Sequence[str], **choice: Any) -> tuple[list[str], int]:
    outcomes = [leader.tickets.abort(ids, policy=one, **choice) for one in scope]
    return [one for closed, _ in outcomes for one in closed], sum(begun for _, begun in outcomes)


def scoped_result(view: FleetView, fenced: list[str], target: Target, **more: Any) -> Result:
    result = fleet_result(view, fenced, **more)
    if policy := view.state.policies.get(target.key) if target.is_named else None:
        result |= {"policy": target.name, "asleep": sorted({*view.state.asleep, *policy.asleep})} | policy.summary()
    return result


def pause(leader: Leader, claim: Claim, target: Target, request: Pause) -> Result:
    def edit(scope: Pausable) -> Pausable:
        if scope.pause_order > claim.order:
            return scope
        # A `wait` pause keeps the mode of an existing pause, or it would restart frozen rollouts.
        mode = scope.pause if request.mode == "wait" and scope.pause else request.mode
        scope = scope.replace(pause=mode, pause_order=claim.order)
        is_whole = target.sender.address is not None or not target.is_named
        keep_kv = is_whole and request.mode == "keep" and not request.clear_cache
        return scope.replace(next_kv_cache="keep" if keep_kv else "recompute")

    state, policy_id = _edit_scope(leader, claim, target, edit)
    aborted: list[str] = []
    if request.mode == "abort":
        is_latest = _scope(state, policy_id).pause_order == claim.order
        aborted, state = abort_earlier(leader, claim, state, target, policy_id, include_later=is_latest)
    elif request.mode == "wait":
        state = _drain(leader, claim, policy_id)
    _park(leader, state, policy_id)
    view, fenced = leader.await_workers(claim, state.stamp)
    scope = _scope(view.state, policy_id)
    if scope.pause is None:
        if target.is_named:
            raise Overtaken(f"a later resume, take-over or drop of policy {target.name!r} overtook this pause")
        raise Overtaken("a later resume overtook this pause; the fleet is running")
    overtaken = scope.pause_order != claim.order and scope.pause != request.mode
    return scoped_result(view, fenced, target, aborted=len(aborted), overtaken=overtaken)


def _drain(leader: Leader, claim: Claim, policy_id: str | None) -> FleetState:
    for view in leader.poll_fleet(claim):
        if _scope(view.state, policy_id).admits != "continued":
            break
        if (begun := sum(map(leader.tickets.count_begun, _ids_in_scope(leader, view.state, policy_id)))) == 0:
            # Rewriting the state makes every worker report again, so the status shows them as paused.
            return leader.change(lambda state: state, claim)
        if view.overdue:
            raise DeadlineExceeded(
                f"the pause took effect, but {begun} rollouts were still finishing at its deadline; "
                "pause with mode abort to end them, or resume"
            )
    return view.state


def resume(leader: Leader, claim: Claim, target: Target, request: PolicyOperation) -> Result:
    state, policy_id = _edit_scope(leader, claim, target, lambda scope: scope.resumed(claim.order))
    leader.tickets.unpark()
    view, fenced = leader.await_workers(claim, state.stamp)
    return scoped_result(view, fenced, target, overtaken=_scope(view.state, policy_id).pause is not None)


def abort(leader: Leader, claim: Claim, target: Target, request: Abort) -> Result:
    state, policy_id = _edit_scope(leader, claim, target, lambda scope: scope)
    tags, is_first = request.tags, claim.effect is None
    if request.abort_all or request.req_ids is None:
        aborted, state = abort_earlier(leader, claim, state, target, policy_id, include_later=is_first, tags=tags)
        leader.await_workers(claim, state.stamp)
    else:
        scope = _ids_in_scope(leader, state, policy_id)
        aborted, _ = _abort_in(leader, scope, request.req_ids, aliases=True, tags=tags)
        if others := set(request.req_ids) - set(aborted):
            in_scope = _in_scope(leader, state, target, policy_id, tags)
            aborted += leader.tickets.intake.abort(lambda task: task.id in others and in_scope(task))
            # A worker may have taken one meanwhile.
            aborted += _abort_in(leader, scope, sorted(others), tags=tags)[0]
        _settle_soon(leader, aborted)
    return {"aborted": len(aborted), "req_ids": aborted[:1000]}


def abort_earlier(
    leader: Leader,
    claim: Claim,
    state: FleetState,
    target: Target,
    policy_id: str | None,
    *,
    include_later: bool,
    tags: Mapping[str, str] | None = None,
) -> tuple[list[str], FleetState]:
    """Abort the rollouts accepted before the operation. A worker that follows the returned state has dropped them.

    With a `policy_id`, only that policy's and its adapters' are aborted, and with `tags` only those that have them all.
    `include_later` also aborts rollouts that were accepted later but began before the operation took effect, since they
    could otherwise span an update. A stock Celery app's rollout may have been sent long before it is accepted. So those
    are all aborted too, provided that the operation is on time: it has not been overtaken, and is not being run again.
    """
    is_on_time = include_later or (claim.envelope.name == TAKE_OVER and claim.effect is None)
    unticketed = leader.tickets.intake.abort(_in_scope(leader, state, target, policy_id, tags)) if is_on_time else []
    earlier, begun = leader.tickets.open_rollouts(before=claim.order, adopted=is_on_time)
    ids = (begun if include_later else []) + earlier
    aborted, were_running = _abort_in(leader, _ids_in_scope(leader, state, policy_id), ids, tags=tags)
    _settle_soon(leader, unticketed + aborted)
    return unticketed + aborted, leader.change(lambda state: state, claim) if were_running else state


def _in_scope(
    leader: Leader, state: FleetState, target: Target, policy_id: str | None, tags: Mapping[str, str] | None
) -> Callable[[Envelope], bool]:
    keys = [target.key, *state.adapters_under(target.key)]

    def is_chosen(task: Envelope) -> bool:
        if tags and not tags.items() <= task.tags.items():
            return False
        return policy_id is None or policy_key(task.named_weights.get("policy"), leader.model_name) in keys

    return is_chosen


def _settle_soon(leader: Leader, aborted: list[str]) -> None:
    """Write the records of a long queue in batches, on a thread that the operation's reply does not wait for."""

    def settle() -> None:
        with suppress(Unavailable):  # The queue of ended tasks still has them all.
            leader.results.settle_tokenless(aborted)

    if len(aborted) > 1:
        threading.Thread(target=settle, name="settle", daemon=True).start()


def set_asleep(leader: Leader, claim: Claim, target: Target, request: Sleep, *, asleep: bool) -> Result:
    def edit(scope: Pausable) -> Pausable:
        bound = target.sender.policy
        if bound and isinstance(scope, FleetState) and set(scope.policies) != {policy_key(bound, leader.model_name)}:
            raise Conflict(
                f"only the whole fleet sleeps and wakes, and it serves other policies than {bound!r}; "
                "pause the policy, or use a client without one",
                "policy",
            )
        if scope.sleep_order > claim.order:
            raise Overtaken("a later sleep or wakeup overtook this one, which did not take effect")
        tags = set(scope.asleep) | set(request.tags) if asleep else set(scope.asleep) - set(request.tags)
        return scope.replace(asleep=sorted(tags), sleep_order=claim.order)

    def is_ready(worker: WorkerReport, state: FleetState) -> bool:
        """A worker is ready once it has no load under way, except that a wake-up ignores an audit's load."""
        is_for_an_audit = not asleep and state.staging is not None and state.staging.kind == "audit"
        return worker.state != "starting" and (not worker.loading or is_for_an_audit)

    had_workers = bool(leader.fleet.view(claim).workers)
    state, policy_id = _edit_scope(leader, claim, target, edit)
    if policy_id is not None:  # This was sent at a policy's address, where a sleep only holds that policy's rollouts.
        _park(leader, state, policy_id)
        leader.tickets.unpark()
        return scoped_result(*leader.await_workers(claim, state.stamp), target)
    view, fenced = leader.await_workers(claim, state.stamp, is_ready)
    if view.overdue and any(worker.state == "starting" for worker in view.workers):
        raise DeadlineExceeded("the operation took effect, but a worker was still loading weights at its deadline")
    if not asleep and had_workers and not view.workers:
        raise UpdateRefused(
            f"the wake-up took effect but left no engine: {', '.join(fenced) or 'every worker'} died or could not "
            f"load version {view.state.version.label}; the workers' logs have the cause"
        )
    return fleet_result(view, fenced)
