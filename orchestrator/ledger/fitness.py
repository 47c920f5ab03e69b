"""Whether a Redis can hold a fleet. lua/fitness.lua has the checks that every later call repeats."""

from contextlib import closing, suppress
from typing import Any

import redis

from orchestrator.errors import RecordLost, StartupError, Unavailable
from orchestrator.ledger import records
from orchestrator.ledger.connection import Connection, explain_refusal, run_script
from orchestrator.ledger.urls import public_url


def _problem(client: Any, database: int) -> str | None:
    try:
        info = client.info()
        if int(str(info["redis_version"]).partition(".")[0]) < 7:
            return f"it is version {info['redis_version']}; use Redis 7.0 or later, or Valkey"
        if info.get("cluster_enabled"):
            return "it is a cluster; use a single server (cluster-enabled no)"
        if info.get("role") != "master":
            return "it is a replica or a sentinel; give the URL of the primary"
        run_script(client, "check", {"database": database})
    except redis.ResponseError as error:
        return None if str(error).startswith("BUSY") else explain_refusal(str(error))
    return None


def require_fit(url: str) -> None:
    """Refuse to start on a Redis that could lose tasks or never serve them. One that is away is checked later."""
    with closing(Connection(url)) as connection, suppress(Unavailable):
        if problem := connection.run(lambda client: _problem(client, connection.database)):
            raise StartupError(f"Redis at {public_url(url)} cannot be used: {problem}")


def durability_gap(connection: Connection) -> str | None:
    """Say what a power cut would lose, if Redis is known to answer before it has synced."""

    def read(client: Any) -> str | None:
        if not client.info("persistence").get("aof_enabled"):
            return "has no append-only file, so even its restart loses accepted work"
        with suppress(redis.ResponseError):  # Managed servers forbid CONFIG.
            if (mode := client.config_get("appendfsync").get("appendfsync", "always")) != "always":
                return f"has appendfsync {mode}, so a power cut loses the work that it accepted last"
        return None

    gap = connection.run(read)
    return gap and f"Redis at {public_url(connection.url)} {gap}; set appendonly yes and appendfsync always"


def repair(connection: Connection) -> bool:
    """Clear away what evictions have left incomplete. Return whether there were any."""
    failure, calls = records.ending("", RecordLost("Redis evicted keys while this task was unfinished")), 0
    while connection.call("repair", None, failure):
        calls += 1
    return calls > 0
