"""What `regatta up` checks, starts and prints."""

import importlib.util
import json
import logging
import os
import socket
import sys
from contextlib import ExitStack, closing, suppress

import psutil
import redis
from pydantic import SecretStr

from orchestrator.checkpoints.hub import at_revision
from orchestrator.discovery import announcing_start, api_url_file, private_url
from orchestrator.errors import StartupError, Unavailable
from orchestrator.ledger.connection import Connection
from orchestrator.ledger.fitness import require_fit
from orchestrator.ledger.fleet import Fleet
from orchestrator.ledger.urls import public_url
from orchestrator.logs import printable
from orchestrator.net.access import check_start
from orchestrator.net.listening import http_url, listen, local_address
from orchestrator.protocol.progress import Meter, as_lines
from orchestrator.protocol.state import FleetState
from orchestrator.resumed import resumed_notes
from orchestrator.settings import FleetSettings, variable
from orchestrator.store.versions import VersionStore
from orchestrator.supervisor import placement, private_redis
from orchestrator.supervisor.child import Child, Tier
from orchestrator.supervisor.supervision import lock_data_dir, supervising
from orchestrator.text.chat_template import read_template

logger = logging.getLogger(__name__)


def run_up(settings: FleetSettings) -> None:
    data_dir = settings.data_dir
    with lock_data_dir(data_dir) as children_lock, ExitStack() as starting:
        meter = Meter("start", "checking the settings")
        starting.enter_context(announcing_start(data_dir, meter, as_lines(logger.info)))
        # The quick checks come before the model's download, so that a mistake is reported at once.
        _check_addresses(settings)
        if settings.chat_template:
            read_template(settings.chat_template)
        external = _external_redis_url(settings)
        redis_url, server = (external, None) if external else private_redis.prepare(data_dir, settings.redis_memory)
        store = VersionStore(settings.store_dir)
        store.initialise(at_revision(settings.model, settings.revision), meter)
        meter.begin("starting Redis, the coordinator and the API")

        environment = _environment(settings) | {"REGATTA_REDIS_URL": redis_url}
        workers = [  # Without the mode, they need not wait to compare it with the coordinator's.
            _role("worker", Tier.WORKERS, environment | extra | {"REGATTA_LOGPROBS_MODE": ""})
            for extra in placement.divide(settings.workers, settings, store.initial.size)
        ]
        redis_connection = Connection(redis_url)

        with supervising(children_lock) as supervisor:
            if server:
                supervisor.start(server)
                supervisor.run_until(lambda: _redis_answers(redis_connection), interval=0.005)
            supervisor.start(*workers, _role("coordinator", Tier.COORDINATOR, environment))
            supervisor.start(_role("api", Tier.FRONT, environment))
            supervisor.run_until(lambda: _accepts(settings.host, settings.port))
            if not settings.no_flower:  # Flower starts last, because generation does not need it.
                supervisor.start(_role("flower", Tier.FRONT, environment))
                supervisor.run_until(lambda: _accepts(settings.host, settings.flower_port))
            state = supervisor.run_until(lambda: _state_once_served(Fleet(redis_connection), workers, meter))
            starting.close()
            supervisor.was_ready = True
            api_url_file(data_dir).write_text(http_url(settings.host, settings.port) + "\n")
            _announce(settings, state, redis_url)
            supervisor.run_until(lambda: False, interval=0.1)


def _check_addresses(settings: FleetSettings) -> None:
    check_start(settings, settings)
    with listen(settings.host, settings.port, "--port"):
        if not settings.no_flower:
            if importlib.util.find_spec("flower") is None:
                raise StartupError("Flower is not installed: install regatta-rl[flower], or pass --no-flower")
            listen(settings.host, settings.flower_port, "--flower-port").close()


def _external_redis_url(settings: FleetSettings) -> str | None:
    url = settings.redis_url.get_secret_value() if settings.redis_url else None
    # After `eval "$(regatta connection)"`, the variable holds the URL of the private Redis.
    if url is None or url == private_url(settings.data_dir):
        return None
    try:
        require_fit(url)
        with closing(Connection(url)) as connection:
            connection.run(lambda client: client.ping())
    except Unavailable as error:
        raise StartupError(error.message) from None
    except (redis.RedisError, OSError, TypeError) as error:  # An unknown option in the URL is a TypeError.
        raise StartupError(f"Redis at {public_url(url)} cannot be used: {error}") from None
    return url


def _environment(settings: FleetSettings) -> dict[str, str]:
    """Children get their settings as environment variables, because any user can read a command line."""
    environment = dict(os.environ)
    for name, value in settings:
        if value is not None:
            environment[variable(name)] = value.get_secret_value() if isinstance(value, SecretStr) else str(value)
    return environment


def _role(role: str, tier: Tier, environment: dict[str, str]) -> Child:
    # -P keeps a `workers` or `orchestrator` package in the current folder from shadowing Regatta's.
    return Child(f"`regatta {role}`", tier, [sys.executable, "-P", "-m", "orchestrator", role], environment)


def _redis_answers(redis_connection: Connection) -> bool:
    with suppress(Unavailable):
        return bool(redis_connection.run(lambda client: client.ping()))
    return False


def _accepts(host: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((local_address(host), port), timeout=1):
        return True
    return False


def _state_once_served(fleet: Fleet, workers: list[Child], meter: Meter) -> FleetState | None:
    """Return the state once each of these workers has loaded the model. Redis may list other workers too."""
    try:
        snapshot = fleet.snapshot()
    except Unavailable:
        return None
    loads = [report.progress for report in snapshot.workers if report.progress]
    total, done = sum(load.total_bytes or 0 for load in loads), sum(load.done_bytes for load in loads)
    meter.begin("loading the weights" if loads else "starting the engines", total, done)
    consumers = set()
    for report in snapshot.workers:
        if report.state != "starting":
            with suppress(psutil.Error):
                consumers.add(psutil.Process(report.pid).ppid())
    is_ready = snapshot.problem() is None and all(worker.pid in consumers for worker in workers)
    return snapshot.state if is_ready else None


def _announce(settings: FleetSettings, state: FleetState, redis_url: str) -> None:
    model = settings.served_model_name or settings.model
    served = [f"Regatta is ready, serving {model}, version {state.version.label}.", *resumed_notes(state)]
    url = http_url(settings.host, settings.port)
    lines = [*map(printable, served), "", f"  API and status page  {url}"]
    if not settings.no_flower:
        sign_in = " (any user name; the password is the API key)" if settings.api_key else ""
        lines.append(f"  Flower               {http_url(settings.host, settings.flower_port)}{sign_in}")
    lines.append(f"  Redis                {public_url(redis_url)} (`regatta connection` prints a trainer's settings)")
    key = ' -H "Authorization: Bearer $REGATTA_API_KEY"' if settings.api_key else ""
    body = json.dumps({"prompt": "The capital of France is", "max_tokens": 16})
    lines += ["", f"  curl {url}/v1/completions{key} -H 'Content-Type: application/json' -d '{body}'"]
    print("", *lines, "", "Ctrl-C stops everything.", sep="\n", flush=True)
