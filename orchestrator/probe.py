"""A container's health check: `python -m orchestrator.probe coordinator|worker|URL` exits 0, or 1 with the cause.

It runs every few seconds beside the engines, so each branch imports only what it needs.
"""

import socket
import sys


def _role_problem(role: str) -> str | None:
    from orchestrator.discovery import find_redis_url
    from orchestrator.errors import RegattaError
    from orchestrator.ledger.connection import Connection
    from orchestrator.ledger.fleet import Fleet

    try:
        fleet = Fleet(Connection(find_redis_url())).snapshot()
    except RegattaError as error:
        return error.message
    if role == "coordinator":
        return None if fleet.has_leader else "no coordinator leads"
    ours = [worker for worker in fleet.workers if worker.id.rpartition("-")[0] == socket.gethostname()]
    return None if any(worker.state != "starting" for worker in ours) else "no engine on this host has loaded the model"


def _http_problem(url: str) -> str | None:
    from urllib.request import ProxyHandler, build_opener

    try:
        build_opener(ProxyHandler({})).open(url, timeout=5).close()
    except OSError as error:
        return str(error)
    return None


if __name__ == "__main__":
    target = sys.argv[1]
    sys.exit(_role_problem(target) if target in ("coordinator", "worker") else _http_problem(target))
