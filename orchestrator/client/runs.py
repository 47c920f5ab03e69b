"""The runs that a client belongs to. They let the fleet refuse a trainer that another has superseded."""

import threading
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from orchestrator.errors import Unavailable
from orchestrator.ledger.fleet import Fleet
from orchestrator.protocol import operations
from orchestrator.protocol.policies import DEFAULT, policy_key
from orchestrator.protocol.senders import Sender
from orchestrator.protocol.state import FleetState

_DROPPED_NAMES = 64
"""How many names that have no policy now a client remembers. A trainer may go through thousands."""


class Runs:
    def __init__(self, fleet: Fleet, policy: str | None) -> None:
        """A client that is made before its fleet has started begins with its first operation after that."""
        self._fleet = fleet
        self._lock = threading.Lock()
        self._sender = Sender(id=uuid.uuid4().hex, policy=policy)
        self._by_key: dict[str, int] = {}
        self._served_name = ""
        self._has_forgotten = False
        with suppress(Unavailable):
            self.sender()

    def sender(self, task: str | None = None, policy: str | None = None) -> Sender:
        """Return the stamp for an operation. The first one that names a policy joins that policy's run."""
        is_known = self._sender.take_overs is not None and policy_key(policy, self._served_name) in self._by_key
        fleet = None if is_known else self._fleet.snapshot()
        with self._lock:
            if fleet and fleet.state and fleet.model:
                self._served_name = fleet.model.name
                self._join(fleet.state, policy_key(policy, self._served_name))
                is_aside = policy_key(self._sender.policy, self._served_name) != DEFAULT
                self._sender = self._sender.replace(is_aside=is_aside)
            if task == operations.TAKE_OVER:  # Any client may take over, however far behind it is.
                return self._sender.replace(take_overs=None)
            return self._sender.replace(runs=dict(self._by_key))

    def note(self, task: str, result: Mapping[str, Any]) -> None:
        """Enter the run that the client's own take-over or update has reported."""
        if task == operations.TAKE_OVER or result["changed"]:  # An unchanged version may be an earlier run's.
            key = policy_key(result["policy"], self._served_name)
            with self._lock:
                self._by_key[key] = max(result["run"], self._by_key.pop(key, 0))

    def _join(self, state: FleetState, key: str) -> None:
        trained = {name: policy for name, policy in state.policies.items() if not policy.on_demand}
        if (take_overs := self._sender.take_overs) is None:
            self._by_key = {name: policy.run for name, policy in trained.items()} | self._by_key
            self._sender = self._sender.replace(take_overs=state.take_overs)
        elif (policy := trained.get(key)) and policy.take_over <= take_overs:
            # A name that was made again may be one in which this client had an earlier run.
            self._by_key.setdefault(key, 0 if self._has_forgotten and policy.first_run else policy.run)
        for name in [name for name in self._by_key if name not in state.policies][:-_DROPPED_NAMES]:
            del self._by_key[name]
            self._has_forgotten = True
