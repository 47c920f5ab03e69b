"""What `regatta up` checks, starts and prints."""

import importlib.util
import json
import logging
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress

from orchestrator.checkpoints.hub import at_revision
from orchestrator.discovery import announcing_start, api_url_file, private_url
from orchestrator.errors import StartupError, Unavailable
from orchestrator.ledger.connection import Connection
from orchestrator.ledger.fleet import Fleet
from orchestrator.ledger.urls import public_url
from orchestrator.logs import printable
from orchestrator.net.access import check_start
from orchestrator.net.listening import http_url, listen, local_address
from orchestrator.protocol.progress import Meter, as_lines
from orchestrator.protocol.state import FleetState
from orchestrator.resumed import resumed_notes
from orchestrator.settings import FleetSettings
from orchestrator.store.versions import VersionStore
from orchestrator.supervisor import private_redis
from orchestrator.supervisor.child import Tier
from orchestrator.supervisor.roles import LocalWorkers, Workers, check_redis, environment_of, role
from orchestrator.supervisor.supervision import Supervisor, lock_data_dir, supervising
from orchestrator.text.chat_template import read_template

logger = logging.getLogger(__name__)


def run_up(settings: FleetSettings) -> None:
    def serve(supervisor: Supervisor, state: FleetState, redis_url: str) -> None:
        _announce(settings, state, redis_url)
        supervisor.run_until(lambda: False, interval=0.1)

    run_fleet(settings, LocalWorkers(settings), serve)


def run_fleet(
    settings: FleetSettings,
    workers: Workers,
    serve: Callable[[Supervisor, FleetState, str], None],
    redis_address: tuple[str, int] | None = None,
) -> None:
    """Start every role, and call `serve` with Redis's URL once all are ready. Its end or a signal stops them."""
    data_dir = settings.data_dir
    with lock_data_dir(data_dir) as children_lock, ExitStack() as starting:
        meter = Meter("start", "checking the settings")
        starting.enter_context(announcing_start(data_dir, meter, as_lines(logger.info)))
        # The quick checks come before the model's download, so that a mistake is reported at once.
        _check_addresses(settings)
        if settings.chat_template:
            read_template(settings.chat_template)
        external = _external_redis_url(settings)
        redis_url, server = (
            (external, None) if external else private_redis.prepare(data_dir, settings.redis_memory, redis_address)
        )
        store = VersionStore(settings.store_dir)
        store.initialise(at_revision(settings.model, settings.revision), meter)
        meter.begin("starting Redis, the coordinator and the API")

        environment = environment_of(settings) | {"REGATTA_REDIS_URL": redis_url}
        children = workers.prepare(environment, store.initial.size)
        redis_connection = Connection(redis_url)

        with supervising(children_lock) as supervisor:
            if server:
                supervisor.start(server)
                supervisor.run_until(lambda: _redis_answers(redis_connection), interval=0.005)
            supervisor.start(*children, role("coordinator", Tier.COORDINATOR, environment))
            supervisor.start(role("api", Tier.FRONT, environment))
            supervisor.run_until(lambda: accepts(settings.host, settings.port))
            if not settings.no_flower:  # Flower starts last, because generation does not need it.
                supervisor.start(role("flower", Tier.FRONT, environment))
                supervisor.run_until(lambda: accepts(settings.host, settings.flower_port))
            state = supervisor.run_until(lambda: _state_once_served(Fleet(redis_connection), workers, meter))
            starting.close()
            supervisor.was_ready = True
            api_url_file(data_dir).write_text(http_url(settings.host, settings.port) + "\n")
            serve(supervisor, state, redis_url)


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
    check_redis(url)
    return url


def _redis_answers(redis_connection: Connection) -> bool:
    with suppress(Unavailable):
        return bool(redis_connection.run(lambda client: client.ping()))
    return False


def accepts(host: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((local_address(host), port), timeout=1):
        return True
    return False


def _state_once_served(fleet: Fleet, workers: Workers, meter: Meter) -> FleetState | None:
    """Return the state once each of these workers has loaded the model."""
    try:
        snapshot = fleet.snapshot()
    except Unavailable:
        return None
    loads = [report.progress for report in snapshot.workers if report.progress]
    total, done = sum(load.total_bytes or 0 for load in loads), sum(load.done_bytes for load in loads)
    meter.begin("loading the weights" if loads else "starting the engines", total, done)
    is_ready = snapshot.problem() is None and workers.are_loaded(snapshot)
    return snapshot.state if is_ready else None


def ready_lines(settings: FleetSettings, state: FleetState) -> list[str]:
    model = settings.served_model_name or settings.model
    lines = [f"Regatta is ready, serving {model}, version {state.version.label}.", *resumed_notes(state)]
    return [printable(line) for line in lines]


def _announce(settings: FleetSettings, state: FleetState, redis_url: str) -> None:
    url = http_url(settings.host, settings.port)
    lines = [*ready_lines(settings, state), "", f"  API and status page  {url}"]
    if not settings.no_flower:
        sign_in = " (any user name; the password is the API key)" if settings.api_key else ""
        lines.append(f"  Flower               {http_url(settings.host, settings.flower_port)}{sign_in}")
    lines.append(f"  Redis                {public_url(redis_url)} (`regatta connection` prints a trainer's settings)")
    key = ' -H "Authorization: Bearer $REGATTA_API_KEY"' if settings.api_key else ""
    body = json.dumps({"prompt": "The capital of France is", "max_tokens": 16})
    lines += ["", f"  curl {url}/v1/completions{key} -H 'Content-Type: application/json' -d '{body}'"]
    print("", *lines, "", "Ctrl-C stops everything.", sep="\n", flush=True)
