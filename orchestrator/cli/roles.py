"""The commands that run a part of the fleet, or all of it."""

import importlib
import importlib.util
import os
import shlex
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from orchestrator.cli.fastdeploy_flags import with_fastdeploy_flags
from orchestrator.cli.options import with_settings
from orchestrator.data_folder import close_data_folder
from orchestrator.discovery import find_redis_url, trainer_environment
from orchestrator.errors import StartupError
from orchestrator.imports import importing
from orchestrator.logs import configure_logging
from orchestrator.settings import (
    ApiSettings,
    ConnectionSettings,
    CoordinatorSettings,
    EngineSettings,
    FleetSettings,
    FlowerSettings,
    ListenSettings,
    NodeSettings,
    PublishedSettings,
    SlurmSettings,
    WorkerSettings,
)

_EXTRAS = {"server": ["fastapi", "huggingface_hub"], "worker": ["paddle", "numba"], "flower": ["flower"]}
_EXTRAS["all"] = _EXTRAS["server"] + _EXTRAS["worker"]
_HANDOVER_TIME = 6.0
"""Seconds for which Redis may still hold the lease and the settings of a coordinator that has been replaced."""


def _load(role: str, module: str, extra: str, connection: ConnectionSettings) -> Any:
    """Prepare for a role, and return its `run_<role>`. The import is late because the base install lacks `extra`."""
    for package in _EXTRAS[extra]:
        if importlib.util.find_spec(package) is None:
            raise StartupError(f"this command needs {package}: install Regatta as regatta-rl[{extra}]")
    configure_logging(role)
    close_data_folder(connection.data_dir, create=role not in ("api", "flower"))
    with importing(freeze=True):
        return getattr(importlib.import_module(module), f"run_{role}")


def _require_logprobs_mode(redis_url: str, mode: str) -> None:
    """A worker once chose the mode, so its environment may still name one. The fleet must then have that mode."""
    from orchestrator.ledger.connection import Connection
    from orchestrator.ledger.fleet import Fleet

    with closing(Connection(redis_url, wait_for_redis=True)) as connection:
        led_since = time.monotonic()
        while (fleet := Fleet(connection).snapshot()).logprobs_mode != mode:
            if not fleet.has_leader:
                led_since = time.monotonic()
            elif time.monotonic() - led_since > _HANDOVER_TIME:
                raise StartupError(
                    f"REGATTA_LOGPROBS_MODE is {mode} here, but the coordinator, which chooses the mode, has "
                    f"{fleet.logprobs_mode or 'none'}; set it there, or unset it here"
                )
            time.sleep(0.1)


def _run(role: str, module: str, extra: str, connection: ConnectionSettings, *settings: object) -> None:
    run, redis_url = _load(role, module, extra, connection), find_redis_url(connection)
    from orchestrator.ledger.fitness import require_fit  # Commands that only read a data folder need no Redis client.

    require_fit(redis_url)
    run(redis_url, connection, *settings)


# FastDeploy also takes its flags with underscores, as in `--load_strategy`.
@click.command(context_settings={"token_normalize_func": lambda name: name.replace("_", "-")})
@with_fastdeploy_flags
@with_settings(FleetSettings)
def up(settings: FleetSettings) -> None:
    """Run Redis, the coordinator, the API, workers and Flower."""
    _load("up", "orchestrator.supervisor.up", "all", settings)(settings)


@click.command()
@click.option("--until-eof", is_flag=True, help="Also stop when standard input ends, as it does under ssh or srun.")
@with_settings(NodeSettings)
def join(settings: NodeSettings, until_eof: bool) -> None:
    """Run this machine's workers, for a fleet that runs elsewhere."""
    _load("join", "orchestrator.supervisor.join", "worker", settings)(settings, until_eof=until_eof)


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("trainer", nargs=-1)
@with_settings(FleetSettings, SlurmSettings)
def slurm(settings: FleetSettings, job: SlurmSettings, trainer: tuple[str, ...]) -> None:
    """Run a fleet over the nodes of this Slurm job, until the command TRAINER ends."""
    if "SLURM_JOB_ID" not in os.environ:
        raise StartupError("this command runs inside a Slurm job: submit deploy/slurm/regatta.sbatch")
    # A job keeps its id when it is requeued, and so finds its data folder again.
    is_given = "data_dir" in settings.model_fields_set
    folder = settings.data_dir if is_given else Path(f"regatta-{os.environ['SLURM_JOB_ID']}")
    settings = settings.model_copy(update={"data_dir": folder.absolute()})
    sys.exit(_load("slurm", "orchestrator.supervisor.slurm.job", "all", settings)(settings, job, trainer))


@click.command()
@with_settings(ApiSettings, ConnectionSettings)
def api(settings: ApiSettings, connection: ConnectionSettings) -> None:
    """Run the HTTP front end."""
    _run("api", "orchestrator.api.main", "server", connection, settings)


@click.command()
@with_settings(CoordinatorSettings, ConnectionSettings)
def coordinator(settings: CoordinatorSettings, connection: ConnectionSettings) -> None:
    """Run the coordinator, which carries out operations. A second one stands by."""
    _run("coordinator", "orchestrator.coordinator.main", "server", connection, settings)


@click.command()
@with_settings(EngineSettings, WorkerSettings, ConnectionSettings)
def worker(engine: EngineSettings, settings: WorkerSettings, connection: ConnectionSettings) -> None:
    """Run one model replica."""
    if mode := os.environ.get("REGATTA_LOGPROBS_MODE"):
        _require_logprobs_mode(find_redis_url(connection), mode)
    _run("worker", "workers.consumer.worker", "worker", connection, settings, engine)


@click.command()
@with_settings(ListenSettings, FlowerSettings, ConnectionSettings)
def flower(listen: ListenSettings, settings: FlowerSettings, connection: ConnectionSettings) -> None:
    """Run Flower, a read-only view of the fleet's tasks and queues."""
    _run("flower", "orchestrator.flower.main", "flower", connection, listen, settings)


@click.command(name="connection")
@with_settings(ConnectionSettings, PublishedSettings)
def print_connection(connection: ConnectionSettings, published: PublishedSettings) -> None:
    """Print the settings that a trainer needs, secrets included, as shell commands."""
    for name, value in trainer_environment(connection, published).items():
        click.echo(f"export {name}={shlex.quote(value)}")
