"""The runs that a client belongs to. They let the fleet refuse a trainer that another has superseded."""

import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from orchestrator.client.handle import Handle
from orchestrator.errors import Unavailable
from orchestrator.ledger.fleet import Fleet
from orchestrator.ledger.records import Record
from orchestrator.protocol import operations
from orchestrator.protocol.policies import DEFAULT
from orchestrator.protocol.senders import Sender


class Runs:
    def __init__(self, fleet: Fleet) -> None:
        """A client that is made before its fleet has started begins with its first operation after that."""
        self._fleet = fleet
        self._lock = threading.Lock()
        self._by_key: dict[str, int] = {}
        self._taken: set[str] = set()
        self._take_overs: int | None = None
        with suppress(Unavailable):
            self.sender()

    def sender(self) -> Sender:
        state = self._fleet.state() if self._take_overs is None else None
        with self._lock:
            if state and self._take_overs is None:
                trained = {key: policy.run for key, policy in state.policies.items() if not policy.on_demand}
                self._by_key, self._take_overs = trained | self._by_key, state.take_overs
            return Sender(runs=self._by_key, take_overs=self._take_overs)

    def note(self, task: str, result: Mapping[str, Any]) -> None:
        """Enter the run that the client's own take-over, update or drop has reported."""
        key = DEFAULT if result.get("policy_id") == DEFAULT else result["policy"]
        with self._lock:
            if task == operations.TAKE_OVER:
                self._taken.add(key)
            if task == operations.DROP_POLICY and key not in self._taken:
                self._by_key.pop(key, None)  # A trainer may go through thousands of names.
            elif result.get("changed", True):  # An update that changes nothing may report an earlier run's version.
                self._by_key[key] = max(result["run"], self._by_key.get(key, 0))


class RunHandle(Handle):
    """The handle of an operation whose result says which run its sender is in."""

    TASKS = (operations.TAKE_OVER, operations.UPDATE_WEIGHTS, operations.DROP_POLICY)
    unnoted: tuple[Runs, str] | None = None

    def read(self, record: Record) -> Any:
        result = super().read(record)
        if self.unnoted:
            (runs, task), self.unnoted = self.unnoted, None
            runs.note(task, result)
        return result
