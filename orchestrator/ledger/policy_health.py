"""The health of the newest versions, which the archiver copies into Redis so that /metrics never waits for a disk."""

import json

from orchestrator.archive.health import VersionHealth
from orchestrator.ledger.connection import Connection

_KEY = "regatta:policy_health"


class HealthBoard:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def publish(self, versions: list[VersionHealth]) -> None:
        """An unchanged list is not written again, because Redis would add it to its append-only file each time."""
        if self.read() != versions:
            self._connection.write(("SET", _KEY, json.dumps(versions)))

    def read(self) -> list[VersionHealth]:
        versions: list[VersionHealth] = json.loads(self._connection.run(lambda client: client.get(_KEY)) or "[]")
        return versions
