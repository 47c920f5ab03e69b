"""The scores that wait in Redis for the archive. lua/backlog.lua holds the transitions."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from orchestrator.ledger import records
from orchestrator.ledger.connection import Connection
from orchestrator.ledger.envelope import Envelope
from orchestrator.ledger.tickets import BATCH, Claim


class Waiting(NamedTuple):
    """One call of `record_scores`."""

    task_id: str
    order: int
    target: str
    """The id that it scores."""
    envelope: Envelope | None
    """It is `None` while that rollout, or a turn of that episode, has yet to end."""
    unanswered: list[str]
    """The episode's turns whose replies its agent had not got."""
    group: str | None
    """The episode's group, while Redis has the episode."""


class WaitingScores:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def keep(self, claim: Claim) -> records.Record | None:
        """Keep a task's scores until they are settled. If that has happened already, return the task's outcome."""
        request = claim.script_fields() | {"target": claim.envelope.arguments().id}
        outcome = self._connection.call("keep_scores", request)
        return json.loads(outcome) if outcome else None

    def read(self, start: int) -> tuple[list[Waiting], int]:
        """Return some of the calls, oldest first from index `start` on, and the number of all that wait."""
        count, rows = self._connection.call("read_scores", {"start": start, "count": BATCH})
        return [
            Waiting(task, int(order), target, message and Envelope(json.loads(message)), json.loads(turns) or [], group)
            for task, order, target, message, turns, group in rows
        ], count

    def settle(self, outcomes: Mapping[str, object]) -> None:
        """Forget these tasks' scores. Each outcome stays on its ticket, for a leader that runs the task again."""
        endings = [(task_id, records.ending(task_id, outcome)) for task_id, outcome in outcomes.items()]
        self._connection.call("settle_scores", {"endings": endings})
