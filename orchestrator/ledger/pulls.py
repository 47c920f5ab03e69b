"""What slime's `/pull_weights` was told, until the update that follows it, which may reach another API process.

`regatta:pulled:<hash>` holds the folder that stands for one local folder at one version. It expires by itself.
"""

import hashlib
import json

from orchestrator.ledger.connection import Connection

_LIFETIME = 3600


class Pulls:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def note(self, local_folder: str, version: str, folder: str) -> None:
        self._connection.write(("SET", _key(local_folder, version), folder, "EX", str(_LIFETIME)))

    def find(self, local_folder: str, version: str) -> str | None:
        folder: str | None = self._connection.run(lambda client: client.get(_key(local_folder, version)))
        return folder


def _key(local_folder: str, version: str) -> str:
    return f"regatta:pulled:{hashlib.sha256(json.dumps([local_folder, version]).encode()).hexdigest()}"
