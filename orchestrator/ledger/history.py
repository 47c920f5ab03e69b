"""The recent operations, with their outcomes and timings."""

import json
from typing import Any

from orchestrator.errors import NotFound
from orchestrator.ledger import records
from orchestrator.ledger.connection import Connection
from orchestrator.protocol.operations import GENERATE

HISTORY_LENGTH = 200
"""The number of operations that Redis lists."""


def _key(task_id: str) -> str:
    return f"regatta:operation:{task_id}"


def _entry(task_id: str, record: records.Record, details: dict[str, str]) -> dict[str, Any]:
    accepted, ended = (int(details[name]) if name in details else None for name in ("accepted", "ended"))
    error = records.error_of(record)
    result = record["result"] if record["status"] == "SUCCESS" else None
    return {
        "id": task_id,
        "name": details.get("name", GENERATE),
        "arguments": json.loads(details.get("arguments", "{}")),
        "state": record["status"],
        "took_effect": "effect" in details or result is not None,
        "accepted_at": accepted and accepted / 1000,
        "ended_at": ended and ended / 1000,
        "duration_ms": ended - accepted if accepted and ended else None,
        "result": result,
        "error": error and error.message,
        "workers": json.loads(details["workers"]) if "workers" in details else (result or {}).get("workers", []),
    }


class History:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def recent(self, limit: int) -> list[dict[str, Any]]:
        """Return the latest operations, newest first."""
        return self._read(self._connection.run(lambda client: client.lrange("regatta:history", 0, limit - 1)))

    def get(self, task_id: str) -> dict[str, Any]:
        """Return the entry of an operation or of a rollout."""
        for entry in self._read([task_id]):
            return entry
        raise NotFound(f"no operation has the id {task_id!r}, or its record has expired")

    def seconds_left(self, task_id: str) -> float:
        """Return the time until an operation's deadline, by Redis's clock. It is negative once that has passed."""
        (seconds, microseconds), deadline = self._connection.run(
            lambda client: client.pipeline(transaction=False).time().zscore("regatta:deadlines", task_id).execute()
        )
        return float((deadline or 0) / 1000 - seconds - microseconds / 1e6)

    def save_worker_outcomes(self, task_id: str, workers: list[dict[str, Any]]) -> None:
        """Keep the workers' outcomes for an operation that is about to fail, and so will have no result."""
        self._connection.write(("HSET", _key(task_id), "workers", json.dumps(workers)))

    def _read(self, ids: list[str]) -> list[dict[str, Any]]:
        def read(client: Any) -> Any:
            pipeline = client.pipeline(transaction=False)
            for task_id in ids:
                pipeline.get(records.key(task_id)).hgetall(_key(task_id))
            return pipeline.execute()

        found = self._connection.run(read)
        rows = zip(ids, found[::2], found[1::2], strict=True)
        return [_entry(task_id, json.loads(record), details) for task_id, record, details in rows if record]
