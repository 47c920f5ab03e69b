"""The commands that run a part of the fleet, or all of it."""

import importlib
import importlib.util
import shlex
from types import ModuleType

import click

from orchestrator.cli.fastdeploy_flags import with_fastdeploy_flags
from orchestrator.cli.options import with_settings
from orchestrator.data_folder import close_data_folder
from orchestrator.discovery import find_redis_url, trainer_environment
from orchestrator.errors import StartupError
from orchestrator.ledger.fitness import require_fit
from orchestrator.logs import configure_logging
from orchestrator.settings import (
    ApiSettings,
    ConnectionSettings,
    CoordinatorSettings,
    EngineSettings,
    FlowerSettings,
    ListenSettings,
    PublishedSettings,
    UpSettings,
    WorkerSettings,
)

_EXTRAS = {"server": ("fastapi", "huggingface_hub"), "worker": ("paddle", "numba"), "flower": ("flower",)}


def require(*extras: str, suggest: str) -> None:
    for extra in extras:
        for package in _EXTRAS[extra]:
            if importlib.util.find_spec(package) is None:
                raise StartupError(f"this command needs {package}: install Regatta as regatta-rl[{suggest}]")


def _load_role(role: str, module: str, connection: ConnectionSettings) -> ModuleType:
    """Do what every role needs, and import it. The import is late because the base install lacks its packages."""
    configure_logging(role)
    close_data_folder(connection.data_dir, create=role not in ("api", "flower"))
    return importlib.import_module(module)


def _usable_redis(connection: ConnectionSettings) -> str:
    url = find_redis_url(connection)
    require_fit(url)
    return url


# FastDeploy also takes its flags with underscores, as in `--load_strategy`.
@click.command(context_settings={"token_normalize_func": lambda name: name.replace("_", "-")})
@with_fastdeploy_flags
@with_settings(
    CoordinatorSettings, ApiSettings, UpSettings, FlowerSettings, ConnectionSettings, EngineSettings, WorkerSettings
)
def up(*settings: object) -> None:
    """Run Redis, the coordinator, the API, workers and Flower."""
    require("server", "worker", suggest="all")
    (connection,) = (section for section in settings if isinstance(section, ConnectionSettings))
    _load_role("up", "orchestrator.supervisor.up", connection).run_up(*settings)


@click.command()
@with_settings(ApiSettings, ConnectionSettings)
def api(settings: ApiSettings, connection: ConnectionSettings) -> None:
    """Run the HTTP front end."""
    require("server", suggest="server")
    _load_role("api", "orchestrator.api.main", connection).run_api(_usable_redis(connection), connection, settings)


@click.command()
@with_settings(CoordinatorSettings, ConnectionSettings)
def coordinator(settings: CoordinatorSettings, connection: ConnectionSettings) -> None:
    """Run the consumer of control operations. A second one stands by."""
    require("server", suggest="server")
    _load_role("coordinator", "orchestrator.coordinator.main", connection).run_coordinator(
        _usable_redis(connection), connection, settings
    )


@click.command()
@with_settings(EngineSettings, WorkerSettings, ConnectionSettings)
def worker(engine: EngineSettings, settings: WorkerSettings, connection: ConnectionSettings) -> None:
    """Run one model replica."""
    require("worker", suggest="worker")
    _load_role("worker", "workers.consumer.worker", connection).run_worker(
        _usable_redis(connection), connection, settings, engine
    )


@click.command()
@with_settings(ListenSettings, FlowerSettings, ConnectionSettings)
def flower(listen: ListenSettings, settings: FlowerSettings, connection: ConnectionSettings) -> None:
    """Run Flower, a read-only view of the fleet's tasks and queues."""
    require("flower", suggest="flower")
    _load_role("flower", "orchestrator.flower.main", connection).run_flower(
        _usable_redis(connection), connection, listen, settings
    )


@click.command(name="connection")
@with_settings(ConnectionSettings, PublishedSettings)
def print_connection(connection: ConnectionSettings, published: PublishedSettings) -> None:
    """Print the settings that a trainer needs, secrets included, as shell commands."""
    for name, value in trainer_environment(connection, published).items():
        click.echo(f"export {name}={shlex.quote(value)}")
