"""Removes the uploads that no update will read again."""

import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestrator.coordinator.leader import Leader
from orchestrator.protocol.operations import UPDATE_WEIGHTS
from orchestrator.store.uploads import OPEN, Uploads

STALE = 3600.0
"""Seconds after which an upload is removed, if no update has named it or its sender has stopped sending."""
RETRY_WINDOW = {"SUCCESS": 60.0, "FAILURE": 600.0, "REVOKED": 600.0}
"""Seconds for which an upload is kept after its update has ended, so that a trainer can retry the update."""
_INTERVAL = 5.0
_WHOLE_HISTORY = 1000


class SpentUploads:
    def __init__(self, leader: Leader) -> None:
        self._leader = leader
        self._last_sweep: tuple[float, int] = (0.0, -1)

    def sweep(self, commit: int) -> None:
        """Remove spent uploads. To spare Redis, this acts only after a new commit or every few seconds."""
        if commit == self._last_sweep[1] and time.monotonic() - self._last_sweep[0] < _INTERVAL:
            return
        folders = [path for path in Uploads(self._leader.store.root).root.glob("*") if path.is_dir()]
        if not folders:
            return
        fleet = self._leader.fleet.snapshot()
        if fleet.state is None or fleet.queued_operations:
            return  # A queued update may name an upload, and one from a stock Celery app is not in the history yet.
        self._last_sweep = time.monotonic(), commit
        operations = self._leader.history.recent(_WHOLE_HISTORY)
        for folder in folders:
            with suppress(FileNotFoundError):  # The API has just renamed or deleted this folder.
                if is_spent(folder, operations, updating=fleet.state.staging is not None, now=time.time()):
                    shutil.rmtree(folder)


def is_spent(folder: Path, operations: list[dict[str, Any]], *, updating: bool, now: float) -> bool:
    """Return whether an upload's folder can be removed. `operations` is the history, newest first."""
    if folder.suffix == OPEN:
        return now - max(path.stat().st_mtime for path in (folder, *folder.iterdir())) > STALE
    uses = [operation for operation in operations if operation["arguments"].get("upload") == folder.name]
    if not uses:
        # An update that waits behind the running one may name this upload, yet have dropped out of the history.
        return not updating and now - folder.stat().st_mtime > STALE
    if any(use["state"] not in RETRY_WINDOW for use in uses):
        return False
    last = uses[0]
    later = operations[: operations.index(last)]
    if last["state"] == "SUCCESS" and any(other["name"] == UPDATE_WEIGHTS and other["took_effect"] for other in later):
        return True
    return bool(now - (last["ended_at"] or last["accepted_at"]) > RETRY_WINDOW[last["state"]])
