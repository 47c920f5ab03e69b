"""Which policy and which version an operation means, and whether its sender may still give orders."""

from orchestrator.coordinator.leader import Leader
from orchestrator.errors import NotFound
from orchestrator.ledger.envelope import Envelope
from orchestrator.ledger.tickets import Claim
from orchestrator.protocol.operations import Operation
from orchestrator.protocol.policies import DEFAULT, Policy, Vacancy, policy_key
from orchestrator.protocol.senders import Sender, superseded
from orchestrator.protocol.state import FleetState
from orchestrator.protocol.weights import Version


def refuse_superseded(state: FleetState, envelope: Envelope, order: int, policy_name: str, policy_id: str) -> None:
    """Raise `Conflict` if a task's sender had been superseded in a rollout's policy when the task was accepted.

    A drop alone supersedes nobody here, since a trainer may score the rollouts of an adapter that it has unloaded.
    """
    key, run = DEFAULT if policy_id == DEFAULT else policy_name, envelope.arguments().senders_run
    held = state.policies.get(key) or state.dropped.get(key)
    if run is not None and _follows_default(state, held) and (held is None or run != held.run):
        held = state.policies[DEFAULT]
    if held is None or order < held.run_order:
        return
    current = held.run - 1 if isinstance(held, Vacancy) and not held.is_claimed else held.run
    if Sender.of(envelope.headers).is_behind(key, held, current) if run is None else not current <= run <= held.run:
        raise superseded(policy_name, held)


def _follows_default(state: FleetState, held: Policy | Vacancy | None) -> bool:
    """Return whether a trainer has taken over the default policy, and none has taken over this name."""
    return state.policies[DEFAULT].run > 0 and not (held and held.take_over)


class Target:
    """The policy that an operation names. One that names none answers to the default policy's runs."""

    def __init__(self, leader: Leader, claim: Claim, request: Operation) -> None:
        named: str | None = getattr(request, "policy", None)
        self.is_named = named is not None
        self.key = policy_key(named, leader.model_name)
        self.name = self.key or leader.model_name
        self.sender = Sender.of(claim.envelope.headers)
        self._order = claim.order
        self._senders_run = request.senders_run
        self._default_name = leader.model_name
        self._journal = leader.journal

    @property
    def is_from_a_trainer(self) -> bool:
        """Whether the sender belongs to a run."""
        return self._senders_run is not None or self.sender.take_overs is not None

    def find(self, state: FleetState) -> Policy | None:
        """Return the policy, if there is one. Raise if the sender has been superseded."""
        policy = state.policies.get(self.key)
        held, run = policy or self.vacancy(state), self._senders_run
        if run is not None and self.sender.trains_default and _follows_default(state, held):
            default = state.policies[DEFAULT]
            if run != default.run:
                raise superseded(self._default_name, default)
            run = None
        if held is not None:
            oldest = held.run - 1 if isinstance(held, Vacancy) and held.is_open else held.run
            is_outdated = self.sender.is_behind(self.key, held, oldest) if run is None else run != held.run
            if is_outdated or self._order < held.run_order:
                raise superseded(self.name, held)
        return policy

    def vacancy(self, state: FleetState) -> Vacancy | None:
        """Return what is known of the name while it has no policy."""
        return state.dropped.get(self.key) or self._journal.vacancy(self.key)

    def get(self, state: FleetState) -> Policy:
        policy = self.find(state) if self.key in state.policies else None
        if policy is None:
            raise NotFound.policy(self.name)
        return policy

    def is_used(self, policy: Policy, label: str, run: int) -> bool:
        is_stored = any(version.name == (label, run) for version in own_versions(policy))
        return is_stored or self._journal.has_label(policy.id, run, label)

    def newest_run(self, policy: Policy, label: str) -> int | None:
        """Return the last run that used a label, even if its version is no longer kept."""
        runs = range(policy.run, policy.first_run - 1, -1)
        return next((run for run in runs if self.is_used(policy, label, run)), None)

    def had_full(self, policy: Policy, label: str, run: int | None) -> bool:
        """Return whether the policy has given this label to full weights of its own, in that run or in any."""
        runs = range(policy.first_run, policy.run + 1) if run is None else (run,)
        stored = {version.name for version in own_versions(policy) if not version.rank}
        return any((label, run) in stored or self._journal.was_full(policy.id, run, label) for run in runs)

    def version(self, policy: Policy, label: str | None, run: int | None, field: str = "version") -> Version:
        """Return a stored version. A label alone means the newest version that has had it."""
        name = label, self.newest_run(policy, label) if label is not None and run is None else run
        stored = {version.name: version for version in reversed(own_versions(policy))}
        for version in stored.values():
            if version.name == name:
                return version
        wanted = "an earlier version" if label is None else f"version {label!r}{_run_note(policy, name[1])}"
        in_order = sorted(stored.values(), key=lambda version: version.created_at)
        kept = ", ".join(version.label + _run_note(policy, version.run) for version in in_order)
        raise NotFound(f"the store does not keep {wanted}; it keeps {kept}", field)


def own_versions(policy: Policy) -> list[Version]:
    """The served version comes first, because only that copy is sure to have the latest `alias` and `source`."""
    return [version for version in (policy.version, *policy.stored) if version.policy_id == policy.id]


def _run_note(policy: Policy, run: int | None) -> str:
    return f" of run {run}" if run is not None and (run or policy.run) else ""
