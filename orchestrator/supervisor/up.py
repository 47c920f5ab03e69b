"""What `regatta up` checks, starts and prints."""

import importlib.util
import json
import os
import socket
import sys
from contextlib import suppress

import psutil
import redis
from pydantic import SecretStr
from pydantic_settings import BaseSettings

from orchestrator.discovery import api_url_file
from orchestrator.errors import StartupError, Unavailable
from orchestrator.ledger.connection import Connection, public_url
from orchestrator.ledger.fleet import Fleet
from orchestrator.listening import http_url, is_loopback, listen, local_address
from orchestrator.settings import (
    ApiSettings,
    ConnectionSettings,
    CoordinatorSettings,
    EngineSettings,
    FlowerSettings,
    UpSettings,
    WorkerSettings,
)
from orchestrator.store import VersionStore
from orchestrator.supervisor import placement, private_redis
from orchestrator.supervisor.child import Child
from orchestrator.supervisor.supervision import sole_use, supervising

REDIS, COORDINATOR, WORKERS, FRONT = range(4)


def run_up(
    coordinator: CoordinatorSettings,
    api: ApiSettings,
    up: UpSettings,
    flower: FlowerSettings,
    connection: ConnectionSettings,
    engine: EngineSettings,
    worker: WorkerSettings,
) -> None:
    data_dir = connection.data_dir
    with sole_use(data_dir) as children_lock:
        # Whatever can be refused quickly comes before the download.
        _check_addresses(connection, api, None if up.no_flower else flower)
        redis_url = _outside_redis(connection)
        server = None
        if redis_url is None:
            try:
                redis_url, server = private_redis.prepare(private_redis.find_server(), data_dir)
            except OSError as error:
                raise StartupError(f"cannot use --data-dir {data_dir}: {error}") from None
        store = VersionStore(connection.store_dir)
        store.initialise(coordinator.model)
        gpus = placement.find_gpus(engine) if up.workers > 1 else []
        if up.workers > 1 and not gpus and not engine.device.startswith("gpu"):
            placement.check_memory(up.workers, store.initial.size)

        environment = _environment(coordinator, api, flower, connection, engine, worker)
        environment["REGATTA_REDIS_URL"] = redis_url
        environment.pop("REGATTA_API_URL", None)  # These workers share the store's disk.
        workers = [
            _role("worker", environment | extra, f"worker {number}")
            for number, extra in enumerate(placement.place(up.workers, engine, gpus), 1)
        ]
        link = Connection(redis_url)

        with supervising(children_lock) as supervisor:
            if server:
                server.muted = True  # It starts with advice on tuning the kernel.
                supervisor.start(REDIS, server)
                supervisor.run_until(lambda: _redis_answers(link), interval=0.005)
                server.muted = False
            supervisor.start(WORKERS, *workers)
            supervisor.start(COORDINATOR, _role("coordinator", environment))
            supervisor.start(FRONT, _role("api", environment))
            supervisor.run_until(lambda: _accepts(api.host, api.port))
            if not up.no_flower:  # Later than the rest, because no token waits for it.
                supervisor.start(FRONT, _role("flower", environment))
                supervisor.run_until(lambda: _accepts(api.host, flower.flower_port))
            supervisor.run_until(lambda: _serves(Fleet(link), workers))
            supervisor.proven = True
            api_url_file(data_dir).write_text(http_url(api.host, api.port) + "\n")
            try:
                name = coordinator.served_model_name or coordinator.model
                _announce(name, redis_url, connection, api, None if up.no_flower else flower)
                supervisor.run_until(lambda: False, interval=0.1)
            finally:
                api_url_file(data_dir).unlink(missing_ok=True)


def _check_addresses(connection: ConnectionSettings, api: ApiSettings, flower: FlowerSettings | None) -> None:
    if not is_loopback(api.host) and connection.api_key is None and not api.allow_open:
        raise StartupError(f"--host {api.host} would be open to all: set REGATTA_API_KEY, or pass --allow-open")
    with listen(api.host, api.port, "--port"):
        if flower is not None:
            if importlib.util.find_spec("flower") is None:
                raise StartupError("Flower is not installed: pip install 'regatta-rl[flower]', or pass --no-flower")
            listen(api.host, flower.flower_port, "--flower-port").close()


def _outside_redis(connection: ConnectionSettings) -> str | None:
    url = connection.redis_url.get_secret_value() if connection.redis_url else None
    # A shell in which `regatta connection` was evaluated names our own.
    if url is None or url == private_redis.last_url(connection.data_dir):
        return None
    link = Connection(url)
    try:
        link.run(lambda client: client.ping())
    except Unavailable as error:
        raise StartupError(error.message) from None
    except (redis.RedisError, OSError, TypeError) as error:  # The last is an unknown option in the URL.
        raise StartupError(f"Redis at {public_url(url)} cannot be used: {error}") from None
    finally:
        link.close()
    return url


def _environment(*sections: BaseSettings) -> dict[str, str]:
    """Settings travel this way because any user can read a command line."""
    environment = dict(os.environ)
    for section in sections:
        for name, value in section:
            if value is not None:
                text = value.get_secret_value() if isinstance(value, SecretStr) else str(value)
                environment[f"REGATTA_{name.upper()}"] = text
    return environment


def _role(role: str, environment: dict[str, str], name: str | None = None) -> Child:
    # -P keeps a trainer's own `workers` or `orchestrator`, in the current folder, from standing in for ours.
    return Child(name or f"the {role}", [sys.executable, "-P", "-m", "orchestrator", role], environment)


def _redis_answers(link: Connection) -> bool:
    with suppress(Unavailable):
        return bool(link.run(lambda client: client.ping()))
    return False


def _accepts(host: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((local_address(host), port), timeout=1):
        return True
    return False


def _serves(fleet: Fleet, workers: list[Child]) -> bool:
    """Only our own engines count: Redis may list other hosts', or those of a run that was killed."""
    try:
        snapshot = fleet.snapshot()
    except Unavailable:
        return False
    consumers = set()
    for report in snapshot.workers:
        if report.state != "starting":
            with suppress(psutil.Error):
                consumers.add(psutil.Process(report.pid).ppid())
    return snapshot.ailment() is None and all(worker.pid in consumers for worker in workers)


def _announce(
    model: str, redis_url: str, connection: ConnectionSettings, api: ApiSettings, flower: FlowerSettings | None
) -> None:
    url = http_url(api.host, api.port)
    lines = [f"Regatta is ready, serving {model}.", "", f"  API and status page  {url}"]
    if flower is not None:
        sign_in = " (any user name; the password is the API key)" if connection.api_key else ""
        lines.append(f"  Flower               {http_url(api.host, flower.flower_port)}{sign_in}")
    lines.append(f"  Redis                {public_url(redis_url)} (`regatta connection` prints a trainer's settings)")
    key = ' -H "Authorization: Bearer $REGATTA_API_KEY"' if connection.api_key else ""
    body = json.dumps({"prompt": "The capital of France is", "max_tokens": 16})
    lines += ["", f"  curl {url}/v1/completions{key} -H 'Content-Type: application/json' -d '{body}'"]
    print("", *lines, "", "Ctrl-C stops everything.", sep="\n", flush=True)
