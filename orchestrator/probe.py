"""A container's health check: `python -m orchestrator.probe coordinator|worker|URL` exits 0, or 1 with the cause.

With `alive` after a role, it fails only for what a restart could mend: not for a long load, nor while Redis is away.

It runs every few seconds beside the engines, so each branch imports only what it needs.
"""

import socket
import sys


def _role_problem(role: str, *, alive: bool) -> str | None:
    from orchestrator.discovery import find_redis_url
    from orchestrator.errors import RegattaError
    from orchestrator.ledger.connection import Connection
    from orchestrator.ledger.fleet import Fleet

    try:
        fleet = Fleet(Connection(find_redis_url())).snapshot()
    except RegattaError as error:
        return None if alive else error.message
    if alive and fleet.write_refusal:
        return None
    if role == "coordinator":
        return None if fleet.has_leader else "no coordinator leads"
    ours = [worker for worker in fleet.workers if worker.id.rpartition("-")[0] == socket.gethostname()]
    if alive:
        return None if ours else "no engine on this host holds a lease"
    return None if any(worker.state != "starting" for worker in ours) else "no engine on this host has loaded the model"


def _http_problem(url: str) -> str | None:
    from urllib.request import ProxyHandler, build_opener

    try:
        build_opener(ProxyHandler({})).open(url, timeout=5).close()
    except OSError as error:
        return str(error)
    return None


if __name__ == "__main__":
    target, alive = sys.argv[1], sys.argv[2:] == ["alive"]
    sys.exit(_role_problem(target, alive=alive) if target in ("coordinator", "worker") else _http_problem(target))
