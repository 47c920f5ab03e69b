"""The client that the API gives its routes at a policy's address, so that no route needs to know of addresses."""

import threading
import uuid
from collections.abc import Mapping
from typing import Any

from xxhash import xxh32_hexdigest

from orchestrator.client.handle import Handle, new_task_id
from orchestrator.client.trainer import Client
from orchestrator.errors import NotFound, Unavailable
from orchestrator.ledger import addressed
from orchestrator.ledger.fleet import Snapshot
from orchestrator.protocol import operations
from orchestrator.protocol.addresses import Address
from orchestrator.protocol.policies import Policy
from orchestrator.protocol.senders import Sender
from orchestrator.text.model_text import ModelText

_MARK_DIGITS = 8


class AddressedClient(Client):
    """It reads a fleet that has only this policy and its adapters, and every task that it sends is confined to them.

    The first task or episode makes the policy. Reading makes nothing, so a probe or a mistyped name costs no lane.
    It borrows the connections of `whole`, and is never closed.
    """

    def __init__(self, whole: Client, name: str) -> None:
        vars(self).update(vars(whole))
        connection = self._connection
        self._whole, self._name, self._making = whole, name, threading.Lock()
        self._seen: tuple[Snapshot, Snapshot] | None = None
        self.fleet = addressed.AddressedFleet(connection, self)
        self.episode_logs = addressed.AddressedEpisodes(whole.episode_logs, self)
        self.health_board = addressed.AddressedHealthBoard(connection, self)
        self.progress = addressed.AddressedProgress(connection, self.has_sent)
        self.pulls = addressed.AddressedPulls(connection, name)
        self._history = addressed.AddressedHistory(connection, self)

    @property
    def address(self) -> Address:
        _, model = self._whole.snapshot().started()
        return Address(model.policy_key(self._name), model.name)

    def snapshot(self) -> Snapshot:
        fleet, seen = self._whole.snapshot(), self._seen
        if seen is None or seen[0] is not fleet:
            is_started = fleet.state and fleet.model
            seen = self._seen = fleet, addressed.snapshot_at(self.address, fleet) if is_started else fleet
        return seen[1]

    def text(self) -> ModelText:
        return self._whole.text()

    def submit(
        self,
        task: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        task_id: str | None = None,
        idempotency_key: str | None = None,
        sender: Sender | None = None,
        **options: Any,
    ) -> Handle:
        address, arguments = self.address, dict(arguments or {})
        if idempotency_key is not None:
            task_id = str(uuid.uuid5(uuid.NAMESPACE_URL, repr((address.name, task, idempotency_key))))
        options["task_id"] = (task_id or new_task_id())[:-_MARK_DIGITS] + self._mark
        name = arguments.get("policy")
        # A name that is not a text stays, for the task's own check to refuse.
        if "policy" in operations.ARGUMENTS[task].model_fields and (name is None or (name and isinstance(name, str))):
            if task == operations.ABORT:  # The policy that is added here must not turn an empty abort into one of all.
                operations.Abort.parse(arguments)
            arguments["policy"] = address.outer(name)
        if task == operations.GENERATE:
            return self._send_rollout(arguments, options)
        operations.ARGUMENTS[task].parse(arguments)  # A call that is refused makes no policy.
        if task != operations.RECORD_SCORES:
            self.make()
        sender = (sender or Sender()).replace(address=address.name)
        return self._whole.submit(task, arguments, sender=sender, **options)

    def _send_rollout(self, arguments: Mapping[str, Any], options: Mapping[str, Any]) -> Handle:
        try:
            return self._whole.submit(operations.GENERATE, arguments, **options)
        except NotFound:
            # An agent's turn must not bring back a policy that has been dropped.
            if arguments["policy"] != self.address.name or arguments.get("episode"):
                raise
        self.make()
        return self._whole.submit(operations.GENERATE, arguments, **options)

    def make(self) -> Policy:
        """Return the address's policy, after making it if there is none. Calls that come at once share one task."""
        with self._making:
            fleet, address = self._whole.fleet.snapshot(), self.address
            policy = fleet.started()[0].policies.get(address.key)
            if policy and not policy.on_demand:
                return policy
            if not fleet.has_leader:
                raise Unavailable(f"no coordinator is running, so the policy {address.name!r} cannot be made")
            arguments = {"policy": address.name}
            self._whole.submit(operations.MAKE_POLICY, arguments, sender=Sender(address=address.name)).result()
            return self._whole.find_policy(address.name)[1]

    def has_sent(self, task_id: str) -> bool:
        return task_id.endswith(self._mark)

    @property
    def _mark(self) -> str:
        """The ids of the address's tasks end in this, since a task's record does not say where it was sent."""
        return xxh32_hexdigest(self.address.name.encode())
