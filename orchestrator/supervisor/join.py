"""`regatta join`: this machine's workers, for a fleet that runs elsewhere."""

import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

from orchestrator.discovery import find_redis_url
from orchestrator.errors import Unavailable
from orchestrator.ledger.connection import Connection
from orchestrator.ledger.fleet import Fleet
from orchestrator.protocol.state import FleetState
from orchestrator.settings import NodeSettings
from orchestrator.supervisor.roles import LocalWorkers, check_redis, environment_of
from orchestrator.supervisor.supervision import Supervisor, supervising

JOINED = "This machine's workers have joined the fleet."


def run_join(settings: NodeSettings, *, until_eof: bool) -> None:
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # Slurm warns a trainer with these, and every other step with it.
        signal.signal(number, signal.SIG_IGN)
    redis_url = find_redis_url(settings)
    check_redis(redis_url)
    fleet, workers = Fleet(Connection(redis_url)), LocalWorkers(settings)

    def state() -> FleetState | None:
        with suppress(Unavailable):
            return fleet.state()
        return None

    def are_loaded() -> bool:
        with suppress(Unavailable):
            return workers.are_loaded(fleet.snapshot())
        return False

    # It takes no lock, because many machines may share one data folder.
    with Path(os.devnull).open() as no_lock, supervising(no_lock) as supervisor:
        if until_eof:
            threading.Thread(target=_stop_at_eof, args=(supervisor,), daemon=True).start()
        weight_bytes = supervisor.run_until(state, interval=0.2).version.full.size
        supervisor.start(*workers.prepare(environment_of(settings), weight_bytes))
        supervisor.run_until(are_loaded, interval=0.5)
        supervisor.was_ready = True
        print(JOINED, flush=True)
        supervisor.run_until(lambda: False, interval=0.1)


def _stop_at_eof(supervisor: Supervisor) -> None:
    while os.read(sys.stdin.fileno(), 4096):  # A buffered read would hold a lock that Python needs at its exit.
        pass
    supervisor.request_stop()
