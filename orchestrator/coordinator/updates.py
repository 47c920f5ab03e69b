"""Updates, rollbacks and pins: ingest, stage, commit. They run one at a time, and only the commit takes effect."""

import time
import uuid
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from itertools import count

from orchestrator.coordinator.control import Result, abort_earlier
from orchestrator.coordinator.leader import Leader
from orchestrator.coordinator.reads import Read
from orchestrator.coordinator.sources import CheckpointPath, find_source, source_to_reload
from orchestrator.coordinator.staging import await_staged, await_swaps, metered, prune, publish, published
from orchestrator.coordinator.targets import Target
from orchestrator.errors import Conflict, InvalidRequest, UpdateRefused
from orchestrator.ledger.tickets import Claim
from orchestrator.protocol.operations import KvPolicy, PinVersion, Rollback, UpdateWeights
from orchestrator.protocol.policies import DEFAULT, MAX_LANES, Pin, Policy, Vacancy, owner_key
from orchestrator.protocol.state import FleetState, Staging
from orchestrator.protocol.weights import StoredWeights, Version
from orchestrator.store.ingest import Intake
from orchestrator.store.uploads import SCRATCH_PREFIX

MAX_ON_DEMAND = 8


class VersionChange:
    """One such operation. `run` may be called again by a later leader, which then only waits for the workers."""

    def __init__(self, leader: Leader, claim: Claim) -> None:
        self._leader = leader
        self._claim = claim
        self._request: UpdateWeights | Rollback | PinVersion = claim.envelope.arguments()
        self._target = Target(leader, claim, self._request)
        self._state = leader.fleet.view(claim).state
        self._seen_workers: set[str] = set()

    def run(self) -> Result:
        request, effect = self._request, self._claim.effect
        if effect is None:
            match request:
                case UpdateWeights():
                    effect = self._update(request)
                case Rollback():
                    effect = self._rollback(request)
                case PinVersion():
                    effect = self._pin(request)
        if effect.get("retained"):  # No worker has anything to do.
            return effect
        result = await_swaps(self._leader, self._claim, self._target, effect, self._seen_workers)
        prune(self._leader)
        return result

    def _update(self, request: UpdateWeights) -> Result:
        target, settings = self._target, self._leader.settings
        may_make = request.serve and not (request.relabel or request.reload)
        policy = target.find(self._state) if may_make else target.get(self._state)
        label = request.version
        if not request.serve:
            self._state.check_room_to_retain()
        if policy is None:
            self._check_room_for_a_lane()
        elif request.on_demand and not policy.on_demand:  # A trainer has taken the name meanwhile.
            return self._unchanged(policy, policy.version)
        elif label and (label, policy.run) != policy.version.name and target.is_used(policy, label, policy.run):
            raise Conflict(f"version {label!r} has been used; pick a new label, or roll back", "version")
        elif request.relabel:
            return self._relabel(policy, request)
        elif request.reload:
            source = source_to_reload(policy.version, settings)
            return self._ingest(policy, request, source) if source else self._unchanged(policy, policy.version)
        return self._ingest(policy, request, find_source(request, settings, self._leader.store.root))

    def _ingest(self, policy: Policy | None, request: UpdateWeights, source: CheckpointPath) -> Result:
        """`policy` is `None` if this update makes it."""
        leader, claim, target, attempt = self._leader, self._claim, self._target, uuid.uuid4().hex
        base = self._base(policy, request)
        staging = self._staging(attempt, policy.id if policy else target.new_id(), attempt=attempt)
        with published(leader, claim, staging), metered(leader, claim, "update") as meter:
            readable: Future[StoredWeights] = Future()
            is_transient = request.upload or source.path.name.startswith(SCRATCH_PREFIX)
            intake = Intake(
                within=source.within,
                uploaded=request.upload is not None,
                served=(policy or target.above(self._state)).version.full,
                delta=request.delta,
                origin=None if is_transient else str(source.path.absolute()),
                base=base,
                base_names=self._names_of(base) if request.base is None else (),
                kept=policy.kept if policy else (),
                meter=meter,
                on_readable=readable.set_result,
                merged=request.merged,
            )
            work = partial(leader.store.ingest, source.path, attempt, intake)
            ingest = Read(source.path, meter, self._seconds_left, work)
            stored = ingest.result(early=readable)
            if request.base is not None and not stored.rank:
                raise InvalidRequest("base: only an adapter has one, and this is a whole checkpoint", "base")
            version = Version(
                label=request.version or self._free_label(policy),
                created_at=time.time(),
                policy_id=staging.lane,
                base=base if stored.rank else None,
                **(_succeeding(policy) if policy else {"run": (target.vacancy(self._state) or Vacancy()).run}),
                **vars(stored),
            )
            if policy and (request.version is None or version.name == policy.version.name):
                served = policy.version
                if version.checksum == served.checksum and _base_of(served) == _base_of(version):
                    ingest.result()  # The folder is pruned next, so nothing may still be writing there.
                    # slime's next delta names this one as its base, and a reload must read this folder.
                    noted = served.replace(alias=version.alias or served.alias, source=version.source or served.source)
                    return self._unchanged(policy, noted) if request.serve else self._retain(policy, served, {})
                if request.version is not None:
                    raise Conflict(f"version {request.version!r} is being served with other weights", "version")
            if policy and not request.serve:
                ingest.result()  # The file must be on the disk before the commit.
                return self._retain(policy, version, _as_stored(version, ingest))
            staging = staging.replace(version=version)
            publish(leader, claim, staging)
            # Workers stage the weights while the ingest syncs them.
            stage_ms, seen_workers = await_staged(leader, claim, target, staging, ingest)
            ingest.result()
            _, latecomers = await_staged(leader, claim, target, staging, ingest)  # A worker may have just joined.
            self._seen_workers = seen_workers | latecomers
            details = _as_stored(version, ingest) | {"stage_ms": stage_ms}
            return self._commit(policy, version, request.kv_cache, details, on_demand=request.on_demand)

    def _base(self, policy: Policy | None, request: UpdateWeights) -> Version:
        """Return the full version that will be the update's base, if it turns out to be an adapter."""
        label, target = request.base, self._target
        above = target.above(self._state)
        if label is None:
            full = (policy or above).version.full
            # On the dialects' LoRA routes, a borrowed base is always the version that the policy above serves.
            is_borrowed = policy is None or full.policy_id != policy.id
            follows = is_borrowed and (request.on_demand or target.sender.uses_adapter_routes)
            return above.version.full if follows else full
        borrowed = [version for version in (policy.stored if policy else ()) if version.policy_id == above.id]
        # A policy's own labels come first. Its adapters may have the same labels as the full versions above it.
        if policy and target.had_full(policy, label, request.base_run):
            owner = policy
        else:
            owner = above.replace(kept=above.kept + borrowed)
        base = target.version(owner, label, request.base_run, "base")
        if base.rank:
            raise InvalidRequest(f"base: version {label!r} is an adapter, and a base must be a full version", "base")
        return base

    def _names_of(self, base: Version) -> list[str]:
        """Return the names by which an adapter may refer to this base, the most reliable first."""
        alias = self._leader.settings.served_model_name
        return [name for name in (base.source, self._leader.store.origin, alias) if name]

    def _abort_if_asked(self, policy: Policy | None) -> None:
        target = self._target
        if policy and getattr(self._request, "abort_all", False):
            state = self._leader.fleet.view(self._claim).state
            policy_id = self._still(policy, state).id
            scope = policy_id if target.is_named else None
            abort_earlier(self._leader, self._claim, state, target, scope, include_later=True)

    def _free_label(self, policy: Policy | None) -> str:
        """An earlier run's label is free again, unless reusing it would hide a pinned or retained version."""
        if policy is None:
            return "1"
        held = {version.label for version in (*policy.retained, *(pin.version for pin in policy.pins))}
        labels = (label for label in map(str, count(policy.next_number)) if label not in held)
        return next(label for label in labels if not self._target.is_used(policy, label, policy.run))

    def _relabel(self, policy: Policy, request: UpdateWeights) -> Result:
        """Commit the served weights under a new label. They share their folder, so workers have nothing to stage."""
        served = policy.version
        if (request.version, policy.run) == served.name:
            return self._unchanged(policy, served)
        version = served.replace(label=request.version, created_at=time.time(), **_succeeding(policy))
        return self._commit(policy, version, request.kv_cache, {})

    def _rollback(self, request: Rollback) -> Result:
        policy = self._target.get(self._state)
        served = policy.version
        name = (served.parent, served.parent_run) if request.version is None else (request.version, request.run)
        version = self._target.version(policy, *name)
        if version.name == served.name:
            return self._unchanged(policy, served)
        with self._staged("rollback", version, self._staging(version.folder, policy.id)) as details:
            return self._commit(policy, version, request.kv_cache, details)

    def _pin(self, request: PinVersion) -> Result:
        target = self._target
        policy = target.get(self._state)
        version = target.version(policy, request.version, request.run)
        effect = self._effect(version) | {"pinned": True}
        if any(pin.version.name == version.name for pin in policy.pins):
            self._leader.change(lambda state: state, self._claim, effect)
            return effect
        self._check_room_for_a_lane()
        is_superseded = target.newest_run(policy, version.label) != version.run
        pin = Pin(id=uuid.uuid4().hex, version=version, superseded=is_superseded)

        def edit(state: FleetState) -> FleetState:
            current = self._still(policy, state)
            return state.with_policy(target.key, current.replace(pins=[*current.pins, pin])).replace(staging=None)

        with self._staged("pin", version, self._staging(version.folder, pin.id).replace(kind="pin")) as details:
            effect |= {"changed": True, **details}
            self._leader.change(edit, self._claim, effect)
            return effect

    def _staging(self, folder: str, lane: str, attempt: str | None = None) -> Staging:
        return Staging(
            operation=self._claim.task_id,
            attempt=attempt or uuid.uuid4().hex,
            folder=folder,
            lane=lane,
            verify_checksum=getattr(self._request, "verify_checksum", True),
        )

    @contextmanager
    def _staged(self, subject: str, version: Version, staging: Staging) -> Iterator[Result]:
        """Have a stored version verified and staged while the block commits it. Yields how long staging took."""
        leader, claim, staging = self._leader, self._claim, staging.replace(version=version)
        with metered(leader, claim, subject) as meter:
            # Workers verify it too, but the fleet may have no workers. An adapter's base is read only if it is new.
            served = {lane.version.full.folder for lane in self._state.lanes}
            parts = [part for part in version.parts if part is version or part.folder not in served]
            meter.begin("verifying", sum(part.size for part in parts))
            for part in parts:
                reader = leader.store.reader(part, meter, verify=staging.verify_checksum)
                verification = Read(reader.folder, meter, self._seconds_left, reader.check)
                verification.result()
            with published(leader, claim, staging):
                stage_ms, self._seen_workers = await_staged(leader, claim, self._target, staging, verification)
                yield {"stage_ms": stage_ms}

    def _seconds_left(self) -> float:
        self._target.find(self._leader.view(self._claim).state)  # These raise if the claim or the run has been lost.
        return self._leader.history.seconds_left(self._claim.task_id)

    def _check_room_for_a_lane(self) -> None:
        if len(self._state.lanes) >= MAX_LANES:
            raise UpdateRefused(f"the fleet has {MAX_LANES} policies and pins, which is the most; drop or unpin one")

    def _still(self, policy: Policy, state: FleetState) -> Policy:
        """Return the policy as it is now, provided that it is the one that this operation began with."""
        current = self._target.find(state)
        if current is None or (current.id, current.run) != (policy.id, policy.run):
            raise Conflict(f"policy {self._target.name!r} was dropped or taken over while this operation ran", "policy")
        return current

    def _made(self, version: Version, state: FleetState) -> Policy:
        """Return a new policy, whose run numbers follow those of any dropped policy with the same name."""
        self._target.find(state)
        vacancy = self._target.vacancy(state) or Vacancy()
        if vacancy.run != version.run:
            raise Conflict(f"policy {self._target.name!r} was taken over while this operation ran", "policy")
        runs = vacancy.model_dump(include={"run", "run_order", "take_over"}) | (self._target.holder or {})
        return Policy(id=version.policy_id, version=version, kept=[], first_run=vacancy.run, **runs)

    def _effect(self, version: Version) -> Result:
        effect = {"policy": self._target.name, "version": version.label, "run": version.run}
        effect |= {"base": version.base.label} if version.base else {}
        return effect | {"checksum": version.checksum, "changed": False, "created": False}

    def _unchanged(self, policy: Policy, served: Version) -> Result:
        """Succeed without a commit. `served` is the served version, perhaps with a new `alias` or `source`."""

        def edit(state: FleetState) -> FleetState:
            current = self._still(policy, state)
            kept = [served if version.name == served.name else version for version in current.kept]
            return state.with_policy(self._target.key, current.replace(version=served, kept=kept)).replace(staging=None)

        effect = self._effect(served)
        self._abort_if_asked(policy)
        self._leader.change(edit, self._claim, effect)
        return effect

    def _retain(self, policy: Policy, version: Version, details: Result) -> Result:
        """Commit a version that is stored and not served."""
        effect = self._effect(version) | {"changed": version.name != policy.version.name, "retained": True, **details}

        def edit(state: FleetState) -> FleetState:
            current = self._still(policy, state)
            if not version.folders <= state.folders:
                raise Conflict("weights that this operation needs were released, unpinned or dropped while it ran")
            loaded = (pin.version for pin in state.implicit_pins if pin.policy_id == policy.id)
            if any(one.label == version.label and one.run < version.run for one in loaded):
                # A rollout that named the label would get the earlier run's weights.
                raise Conflict(f"an earlier run's version {version.label!r} is in use; pick a new label", "version")
            effect.update(paused=bool(state.pause or current.pause), workers=[])
            return state.retaining(self._target.key, version).replace(staging=None)

        self._leader.change(edit, self._claim, effect)
        return effect

    def _commit(
        self,
        policy: Policy | None,
        version: Version,
        kv_cache: KvPolicy | None,
        details: Result,
        *,
        on_demand: bool = False,
    ) -> Result:
        # A pause may choose the next update's `kv_cache`. Named policies ignore the fleet's, which may be another's.
        is_default, now = self._target.key == DEFAULT, self._leader.fleet.view(self._claim).state
        pauses = (now if is_default else None), now.policies.get(self._target.key)
        is_kept = any(pause and pause.next_kv_cache == "keep" for pause in pauses)
        kv_policy = kv_cache or ("keep" if is_kept else "recompute")

        def commit(state: FleetState) -> FleetState:
            current = self._still(policy, state) if policy else self._made(version, state)
            current = current.serving(version, kv_policy, self._leader.settings.keep_versions)
            current = current.replace(trainer=self._target.sender.id or current.trainer, next_kv_cache="recompute")
            # A policy that anybody has updated on purpose is never dropped unasked.
            current = current.replace(on_demand=on_demand and (policy is None or policy.on_demand))
            state = state.with_policy(self._target.key, current)
            owner = owner_key(self._target.key, current.id)  # One address's adapters never push out another's.
            rivals = [key for key, one in state.policies.items() if one.on_demand and owner_key(key, one.id) == owner]
            for name in rivals[:-MAX_ON_DEMAND]:
                state = state.without_policy(name)
            return state.replace(staging=None, next_kv_cache="recompute" if is_default else state.next_kv_cache)

        effect = self._effect(version) | {"changed": True, "created": policy is None, "kv_cache": kv_policy, **details}
        effect["previous_version"] = policy and policy.version.label
        self._abort_if_asked(policy)
        self._leader.change(commit, self._claim, effect)
        return effect


def _as_stored(version: Version, ingest: Read[StoredWeights]) -> Result:
    return {"delta": bool(version.chain), "stored_bytes": version.files[-1].size, "ingest_ms": ingest.elapsed_ms}


def _succeeding(policy: Policy) -> Result:
    """The fields of a version that follows the served one."""
    return {"run": policy.run, "parent": policy.version.label, "parent_run": policy.version.run}


def _base_of(version: Version) -> str | None:
    return version.base.checksum if version.base else None
