"""The roles as children of a supervisor."""

import os
import socket
import sys
from contextlib import closing, suppress
from typing import Protocol

import psutil
import redis
from pydantic import SecretStr
from pydantic_settings import BaseSettings

from orchestrator.errors import StartupError, Unavailable
from orchestrator.ledger.connection import Connection
from orchestrator.ledger.fitness import require_fit
from orchestrator.ledger.fleet import Snapshot
from orchestrator.ledger.urls import public_url
from orchestrator.settings import NodeSettings, variable
from orchestrator.supervisor import placement
from orchestrator.supervisor.child import Child, Tier

# -P keeps a `workers` or `orchestrator` package in the current folder from shadowing Regatta's.
REGATTA = (sys.executable, "-P", "-m", "orchestrator")


def environment_of(settings: BaseSettings) -> dict[str, str]:
    """Children get their settings as environment variables, because any user can read a command line."""
    environment = dict(os.environ)
    for name, value in settings:
        if value is not None:
            environment[variable(name)] = value.get_secret_value() if isinstance(value, SecretStr) else str(value)
    return environment


def check_redis(url: str) -> None:
    try:
        require_fit(url)
        with closing(Connection(url)) as connection:
            connection.run(lambda client: client.ping())
    except Unavailable as error:
        raise StartupError(error.message) from None
    except (redis.RedisError, OSError, TypeError) as error:  # An unknown option in the URL is a TypeError.
        raise StartupError(f"Redis at {public_url(url)} cannot be used: {error}") from None


def role(name: str, tier: Tier, environment: dict[str, str]) -> Child:
    return Child(f"`regatta {name}`", tier, [*REGATTA, name], environment)


class Workers(Protocol):
    """A supervisor's workers, wherever they run."""

    def prepare(self, environment: dict[str, str], weight_bytes: int) -> list[Child]: ...

    def are_loaded(self, fleet: Snapshot) -> bool: ...


class LocalWorkers:
    """Workers that divide this machine."""

    def __init__(self, settings: NodeSettings) -> None:
        self._settings = settings
        self._children: list[Child] = []

    def prepare(self, environment: dict[str, str], weight_bytes: int) -> list[Child]:
        self._children = [  # Without the mode, they need not wait to compare it with the coordinator's.
            role("worker", Tier.WORKERS, environment | extra | {"REGATTA_LOGPROBS_MODE": ""})
            for extra in placement.divide(self._settings.workers, self._settings, weight_bytes)
        ]
        return self._children

    def are_loaded(self, fleet: Snapshot) -> bool:
        """Redis may list other workers too, and another host's may have the same process ids."""
        consumers = set()
        for report in fleet.workers:
            if report.state != "starting" and report.id.rpartition("-")[0] == socket.gethostname():
                with suppress(psutil.Error):
                    consumers.add(psutil.Process(report.pid).ppid())
        return all(child.pid in consumers for child in self._children)
