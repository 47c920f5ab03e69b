"""Which policy and which version an operation means, and whether its sender may still give orders."""

from orchestrator.coordinator.leader import Leader
from orchestrator.errors import Conflict, NotFound
from orchestrator.ledger.envelope import RUNS
from orchestrator.ledger.tickets import Claim
from orchestrator.protocol.operations import Operation
from orchestrator.protocol.policies import DEFAULT, Policy
from orchestrator.protocol.state import FleetState
from orchestrator.protocol.weights import Version


class Target:
    """The policy that an operation names. One that names none answers to the default policy's runs."""

    def __init__(self, leader: Leader, claim: Claim, request: Operation) -> None:
        named: str | None = getattr(request, "policy", None)
        self.is_named = named is not None
        self.name = named or leader.model_name
        self.key = DEFAULT if self.name == leader.model_name else self.name
        self._claim = claim
        self._senders_run = request.senders_run
        self._journal = leader.journal

    def find(self, state: FleetState) -> Policy | None:
        """Return the policy, if there is one. Raise if another trainer has taken it over from the sender."""
        policy = state.policies.get(self.key)
        if policy is None:
            return None
        runs = self._claim.envelope.headers.get(RUNS)
        is_outdated = isinstance(runs, dict) and runs.get(policy.id, 0) < policy.run
        if self._senders_run is not None:
            is_outdated = self._senders_run != policy.run
        if is_outdated or self._claim.order < policy.run_order:
            raise Conflict(
                f"policy {self.name!r} is in run {policy.run}, and this operation comes from another run; "
                "a trainer that starts again calls take_over first",
                "run",
            )
        return policy

    def get(self, state: FleetState) -> Policy:
        policy = self.find(state)
        if policy is None:
            raise NotFound.policy(self.name)
        return policy

    def is_used(self, policy: Policy, label: str, run: int) -> bool:
        is_stored = any(version.name == (label, run) for version in own_versions(policy))
        return is_stored or self._journal.has_label(policy.id, run, label)

    def newest_run(self, policy: Policy, label: str) -> int | None:
        """Return the last run that used a label, even if its version is no longer kept."""
        return next((run for run in range(policy.run, -1, -1) if self.is_used(policy, label, run)), None)

    def had_full(self, policy: Policy, label: str, run: int | None) -> bool:
        """Return whether the policy has given this label to full weights of its own, in that run or in any."""
        runs = range(policy.run + 1) if run is None else (run,)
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
