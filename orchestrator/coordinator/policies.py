"""Making, taking over or dropping a policy, and unpinning, retaining or releasing a version. Each has a thread."""

from orchestrator.coordinator.control import Result, abort_earlier, fleet_result, scoped_result
from orchestrator.coordinator.leader import Leader
from orchestrator.coordinator.targets import Target
from orchestrator.errors import DeadlineExceeded, InvalidRequest, NotFound, UpdateRefused
from orchestrator.ledger.tickets import Claim
from orchestrator.protocol.operations import DropPolicy, MakePolicy, PinVersion, PolicyOperation
from orchestrator.protocol.policies import DEFAULT, MAX_LANES, Policy, Vacancy
from orchestrator.protocol.state import FleetState


def make_policy(leader: Leader, claim: Claim, target: Target, request: MakePolicy) -> Result:
    """The workers have its weights loaded already, so there is nothing to stage and no update to wait behind."""

    def edit(state: FleetState, effect: Result) -> FleetState:
        policy = target.find(state)
        if policy is None and len(state.lanes) >= MAX_LANES:
            raise UpdateRefused(f"the fleet has {MAX_LANES} policies and pins, which is the most; drop or unpin one")
        full, vacancy = target.above(state).version.full, target.vacancy(state) or Vacancy()
        policy = policy or Policy.starting_on(full, target.new_id(), vacancy).replace(**target.holder or {})
        return state.with_policy(target.key, policy.replace(on_demand=False))

    state, _ = leader.take_effect(claim, edit)
    return scoped_result(*leader.await_workers(claim, state.stamp), target)


def take_over(leader: Leader, claim: Claim, target: Target, request: PolicyOperation) -> Result:
    def edit(state: FleetState, effect: Result) -> FleetState:
        policy, state = target.find(state), state.replace(take_overs=state.take_overs + 1)
        begun = {"run_order": claim.order, "take_over": state.take_overs, "trainer": target.sender.id}
        begun["given_run"] = None
        if policy is None:
            run = (target.vacancy(state) or Vacancy()).run + 1
            effect.update(dict.fromkeys(("policy_id", "version", "version_run", "checksum", "base")))
            effect.update(policy=target.name, run=run)
            return state.with_vacancy(target.key, Vacancy(run=run, is_claimed=True).replace(**begun))
        policy = policy.replace(run=policy.run + 1, next_number=1, on_demand=False, **begun).resumed(claim.order)
        served = policy.version
        effect.update(policy=target.name, policy_id=policy.id, run=policy.run, version=served.label)
        effect.update(version_run=served.run, checksum=served.checksum, base=served.base and served.base.label)
        if target.key == DEFAULT and not target.sender.address:  # Such a trainer pauses the whole fleet.
            state = state.resumed(claim.order)
        return state.with_policy(target.key, policy)

    state, effect = leader.take_effect(claim, edit)
    aborted: list[str] = []
    if effect["policy_id"] is not None:
        aborted, state = abort_earlier(leader, claim, state, target, effect["policy_id"], include_later=False)
    leader.tickets.unpark()
    return fleet_result(*leader.await_workers(claim, state.stamp), aborted=len(aborted)) | effect


def drop_policy(leader: Leader, claim: Claim, target: Target, request: DropPolicy) -> Result:
    if target.key == DEFAULT:
        raise InvalidRequest("policy: the default policy cannot be dropped; roll it back instead", "policy")

    def edit(state: FleetState, effect: Result) -> FleetState:
        policy = target.get(state)
        after = state.without_policy(target.key, claim.order, target.holder)
        dropped = after.retired[len(state.retired) :]
        pins = [pin for pin in state.implicit_pins if any(pin.policy_id == lane.id for lane in dropped)]
        effect.update(lanes=[lane.id for lane in (*dropped, *pins)], run=policy.run + 1)
        return after

    _, effect = leader.take_effect(claim, edit)
    leader.tickets.unpark()  # Its pause has ended with it.
    result = {"policy": target.name, "run": effect["run"]}
    return result | _await_retirement(leader, claim, target, effect["lanes"])


def unpin(leader: Leader, claim: Claim, target: Target, request: PinVersion) -> Result:
    def edit(state: FleetState, effect: Result) -> FleetState:
        policy = target.get(state)
        for pin in policy.pins:
            label, run = pin.version.name
            if label == request.version and (not pin.superseded if request.run is None else run == request.run):
                effect.update(lanes=[pin.id], run=run)
                others = [other for other in policy.pins if other is not pin]
                return state.with_policy(target.key, policy.replace(pins=others)).retiring([pin])
        pinned = ", ".join(f"{pin.version.label} of run {pin.version.run}" for pin in policy.pins) or "none"
        raise NotFound(f"version {request.version!r} is not pinned; the policy's pins are: {pinned}", "version")

    _, effect = leader.take_effect(claim, edit)
    result = {"policy": target.name, "version": request.version, "run": effect["run"], "pinned": False}
    return result | _await_retirement(leader, claim, target, effect["lanes"])


def retain(leader: Leader, claim: Claim, target: Target, request: PinVersion) -> Result:
    def edit(state: FleetState, effect: Result) -> FleetState:
        version = target.version(target.get(state), request.version, request.run)
        effect.update(policy=target.name, version=version.label, run=version.run, retained=True)
        return state.retaining(target.key, version)

    return leader.take_effect(claim, edit)[1]


def release(leader: Leader, claim: Claim, target: Target, request: PinVersion) -> Result:
    def edit(state: FleetState, effect: Result) -> FleetState:
        policy = target.get(state)
        run = target.newest_run(policy, request.version) if request.run is None else request.run
        others = [version for version in policy.retained if version.name != (request.version, run)]
        if others == policy.retained:
            retained = ", ".join(f"{version.label} of run {version.run}" for version in others) or "none"
            raise NotFound(f"version {request.version!r} is not retained; the policy retains: {retained}", "version")
        effect.update(policy=target.name, version=request.version, run=run, retained=False)
        return state.with_policy(target.key, policy.replace(retained=others))

    return leader.take_effect(claim, edit)[1]


def unload_retired(leader: Leader, state: FleetState) -> FleetState:
    """Remove the retired lanes and the held versions that are no longer in use. No new rollout can name them."""
    ids = [lane.id for lane in state.retired]
    idle = {lane for lane, count in zip(ids, leader.tickets.count_open(ids), strict=True) if not count}
    held = [pin.id for pin in state.held]
    idle |= set(held) - set(leader.fleet.in_use(held))

    def edit(state: FleetState) -> FleetState:
        retired = [lane for lane in state.retired if lane.id not in idle]
        return state.replace(retired=retired, held=[pin for pin in state.held if pin.id not in idle])

    return leader.change(edit) if idle else state


def _await_retirement(leader: Leader, claim: Claim, target: Target, lanes: list[str]) -> Result:
    """Wait for the lanes' rollouts, unless a pause or a sleep holds them. They are then unloaded after it."""
    for view in leader.poll_fleet(claim):
        unfinished, policy = sum(leader.tickets.count_open(lanes)), view.state.policies.get(target.key)
        is_held = not view.state.held_policies().keys().isdisjoint([policy.id] if policy else lanes)
        if not unfinished or view.state.admits != "all" or is_held:
            break
        if view.overdue:
            raise DeadlineExceeded(
                f"the operation took effect, but {unfinished} rollouts were still finishing at its deadline; "
                "their weights are unloaded when they end"
            )
    result = fleet_result(*leader.await_workers(claim, unload_retired(leader, view.state).stamp))
    return {"unfinished": unfinished, "workers": result["workers"]}
