"""What a job chooses for itself, starts and exits with."""

import logging
import os
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from pydantic import SecretStr

from orchestrator.discovery import trainer_environment, write_private
from orchestrator.errors import StartupError
from orchestrator.net.listening import http_url, listen
from orchestrator.protocol.state import FleetState
from orchestrator.settings import FleetSettings, PublishedSettings, SlurmSettings
from orchestrator.supervisor.child import Tier
from orchestrator.supervisor.roles import environment_of, role
from orchestrator.supervisor.slurm import allocation
from orchestrator.supervisor.slurm.steps import Steps
from orchestrator.supervisor.slurm.trainer import Trainer
from orchestrator.supervisor.supervision import Supervisor
from orchestrator.supervisor.up import accepts, ready_lines, run_fleet

_PORTS = ("port", "flower_port")
"""The settings for which a job takes a free port of its first node, unless the user has given one."""
_LOOPBACK = "127.0.0.1"

logger = logging.getLogger(__name__)


def run_slurm(settings: FleetSettings, slurm: SlurmSettings, command: Sequence[str]) -> int:
    """Return the trainer's exit status. Without a trainer, serve until the job ends."""
    if command and shutil.which(command[0]) is None:
        raise StartupError(f"cannot run the trainer: {command[0]} is not a program on this node")
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # These are for the trainer. The roles inherit this.
    nodes, address = allocation.survey()
    trainer_gpus = slurm.trainer_gpus
    if trainer_gpus is None:
        trainer_gpus = allocation.default_trainer_gpus(nodes) if command else 0
    workers = settings.workers if "workers" in settings.model_fields_set else None
    for_workers = [node._replace(gpus=[]) for node in nodes] if settings.device == "cpu" else nodes
    steps = Steps(allocation.divide(for_workers, trainer_gpus, settings.tensor_parallel_size, workers))
    own_gpus = ",".join(nodes[0].gpus[:trainer_gpus]) if settings.device != "cpu" else ""
    trainer: Trainer | None = None

    def serve(supervisor: Supervisor, state: FleetState, redis_url: str) -> None:
        nonlocal trainer
        connection = _publish(settings, state, redis_url)
        if command:
            connection["REGATTA_LOCAL_URL"] = _start_local_api(supervisor, settings, redis_url, local_port)
            trainer = Trainer(
                command, os.environ | connection | ({"CUDA_VISIBLE_DEVICES": own_gpus} if own_gpus else {})
            )
            for number in (signal.SIGUSR1, signal.SIGUSR2):
                signal.signal(number, trainer.send_signal)
            supervisor.start(trainer)
        supervisor.run_until(lambda: steps.are_lost or (trainer and trainer.status is not None), interval=0.1)
        if trainer is None or trainer.status is None:
            _requeue()
            supervisor.run_until(lambda: False, interval=0.1)

    with ExitStack() as held:
        if "host" in settings.model_fields_set and settings.host not in ("0.0.0.0", "::"):
            address = settings.host
        settings = _for_this_job(settings, address, held)
        local_port = _reserve_port(_LOOPBACK, held)
        run_fleet(settings, steps, serve, redis_address=(address, _reserve_port(address, held)))
    return trainer.status if trainer and trainer.status is not None else 128 + signal.SIGTERM


def _for_this_job(settings: FleetSettings, address: str, held: ExitStack) -> FleetSettings:
    """Slurm copies the submitter's variables, which may describe another fleet, so its addresses are not taken."""
    if settings.redis_url or settings.api_url:
        logger.warning("a job runs a Redis and an API of its own, so it ignores REGATTA_REDIS_URL and REGATTA_API_URL")
    given = settings.model_fields_set
    own: dict[str, Any] = {"host": settings.host if "host" in given else address, "redis_url": None}
    own |= {name: getattr(settings, name) if name in given else _reserve_port(own["host"], held) for name in _PORTS}
    own["api_url"] = http_url(address, own["port"])
    own["api_key"] = settings.api_key or SecretStr(secrets.token_hex(24))
    return settings.model_copy(update=own)


def _reserve_port(host: str, held: ExitStack) -> int:
    """Linux gives a bound port to no other job, also while its role restarts. The role may still listen on it."""
    with listen(host, 0, "port") as trial:
        family, address = trial.family, trial.getsockname()[0]
    holder = held.enter_context(socket.socket(family))
    holder.bind((address, 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return int(holder.getsockname()[1])


def _publish(settings: FleetSettings, state: FleetState, redis_url: str) -> dict[str, str]:
    """Others may read the job's log, so it only names the file that has the secrets."""
    found = settings.model_copy(update={"redis_url": SecretStr(redis_url)})
    connection = trainer_environment(found, PublishedSettings.model_construct())
    path = settings.data_dir / "connection.env"
    write_private(path, shlex.join(["export", *map("=".join, connection.items())]) + "\n")
    flower = "" if settings.no_flower else f", and Flower at {http_url(settings.host, settings.flower_port)}"
    where = f"The API is at {settings.api_url}{flower}. {path} has a client's settings."
    print(*ready_lines(settings, state), where, sep="\n", flush=True)
    return connection


def _start_local_api(supervisor: Supervisor, settings: FleetSettings, redis_url: str, port: int) -> str:
    """Stock trainers cannot send a key. This API needs none, because it serves only the job's user on this node."""
    url = http_url(_LOOPBACK, port)
    local = settings.model_copy(update={"host": _LOOPBACK, "port": port, "api_url": url, "allow_open": False})
    environment = environment_of(local) | {"REGATTA_REDIS_URL": redis_url, "REGATTA_API_KEY": ""}
    supervisor.start(role("api", Tier.FRONT, environment))
    supervisor.run_until(lambda: accepts(_LOOPBACK, port))
    return url


def _requeue() -> None:
    logger.error("no node is left for the workers, so the job asks to be requeued")
    done = subprocess.run(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]], capture_output=True, text=True)
    if done.returncode > 0:  # Slurm's signal to the requeued job may have ended scontrol itself.
        raise StartupError(f"no node is left for the workers, and the job cannot be requeued: {done.stderr}")
