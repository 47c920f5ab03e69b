"""The runs that a client began in. They let the fleet refuse a trainer that another has taken over from."""

from contextlib import suppress

from orchestrator.errors import Unavailable
from orchestrator.ledger.fleet import Fleet


class Runs:
    def __init__(self, fleet: Fleet) -> None:
        """A client that is made before its fleet has started begins with its first operation after that."""
        self._fleet = fleet
        self._by_policy_id: dict[str, int] | None = None
        with suppress(Unavailable):
            self.stamp()

    def stamp(self) -> dict[str, int] | None:
        """Return the run of each policy that is not in its first, by the policy's id, or `None` if none is known."""
        if self._by_policy_id is None and (state := self._fleet.state()):
            self._by_policy_id = {policy.id: policy.run for policy in state.policies.values() if policy.run}
        return self._by_policy_id

    def enter(self, policy_id: str, run: int) -> None:
        self._by_policy_id = (self.stamp() or {}) | {policy_id: run}
