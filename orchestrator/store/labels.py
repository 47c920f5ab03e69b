"""Which stored version a label means."""

from orchestrator.errors import NotFound
from orchestrator.protocol.policies import Policy
from orchestrator.protocol.weights import Version
from orchestrator.store.journal import Journal


class Labels:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal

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
    """Return the versions that this policy labelled. The served one is first, since its fields are the newest."""
    return [version for version in (policy.version, *policy.stored) if version.policy_id == policy.id]


def _run_note(policy: Policy, run: int | None) -> str:
    return f" of run {run}" if run is not None and (run or policy.run) else ""
