"""`python -m tests.dying_coordinator coordinator ...` runs a coordinator that dies at the point $DIE_AT."""

import os
import signal

from orchestrator.cli import main
from orchestrator.coordinator.main import Coordinator
from orchestrator.ledger.backlog import Backlog
from orchestrator.ledger.fleet import Fleet
from orchestrator.ledger.tickets import Tickets
from orchestrator.store.journal import Journal
from orchestrator.store.versions import VersionStore

POINTS = {
    "popped": (Coordinator, "claim", lambda *_, **__: True),
    "ingesting": (VersionStore, "ingest", lambda *_, **__: True),
    "ingested": (Fleet, "write_state", lambda _, state, **__: state.staging and state.staging.version),
    "staged": (Fleet, "write_state", lambda _, state, **__: state.version.label == os.environ["DIE_AT"]),
    "committed": (Journal, "save", lambda _, state: state.version.label == os.environ["DIE_AT"]),
    "swapped": (Tickets, "finish", lambda *_, **__: True),
    "answered": (Tickets, "release", lambda *_, **__: True),
}
"""The points of an update."""
_OTHERS = {"archived": (Backlog, "acknowledge", lambda *_, **__: True)}

if __name__ == "__main__":
    owner, name, is_due = (POINTS | _OTHERS)[os.environ["DIE_AT"]]
    original = getattr(owner, name)

    def die_first(*args, **kwargs):
        if is_due(*args, **kwargs):
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*args, **kwargs)

    setattr(owner, name, die_first)
    main()
