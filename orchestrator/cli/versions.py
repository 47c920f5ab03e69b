"""`regatta versions` and `regatta export`. They also read a stopped fleet's folder, so they import no client for it."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from orchestrator.cli.options import options_for, with_settings
from orchestrator.cli.tables import table
from orchestrator.discovery import is_own_api
from orchestrator.errors import NotFound, Unavailable
from orchestrator.logs import printable
from orchestrator.protocol.catalog import ExportRequest
from orchestrator.protocol.progress import as_lines, format_size
from orchestrator.settings import ConnectionSettings

if TYPE_CHECKING:  # These bring in HTTP and the checkpoint formats, which the commands loaded after these do not need.
    from orchestrator.export.remote import RemoteSource
    from orchestrator.export.source import StoreSource


@click.command()
@click.option("--policy", help="The policy whose versions to list. Default: the served model.")
@click.option("--json", "as_json", is_flag=True, help="Print the list as JSON.")
@with_settings(ConnectionSettings)
def versions(connection: ConnectionSettings, policy: str | None, as_json: bool) -> None:
    """List the versions that the store keeps, oldest first.

    Unless --api-url or --redis-url names a fleet, this reads --data-dir, even if no fleet is running.
    """
    with _source(connection) as source:
        listed = source.versions(policy)
        others = source.policy_names()[1:] if policy is None and not as_json else []
    rows = [_row(version, listed) for version in listed["versions"]]
    lines = table(("VERSION", "RUN", "CREATED", "KIND", "SIZE", "CHECKSUM", "STATE"), rows)[1:]
    lines += ["", printable(f"Other policies, for --policy: {', '.join(others)}")] if others else []
    click.echo(json.dumps(listed, indent=2) if as_json else "\n".join(lines))


@click.command()
@click.argument("folder")
@options_for(ExportRequest, *ExportRequest.model_fields)
@with_settings(ConnectionSettings)
def export(connection: ConnectionSettings, folder: str, **arguments: Any) -> None:
    """Write a version into a new or empty FOLDER, for transformers, or for PEFT if it is an adapter.

    Unless --api-url or --redis-url names a fleet, this reads --data-dir, even if no fleet is running.
    """
    from orchestrator.export.folder import write_folder

    request = ExportRequest.parse(arguments)
    with _source(connection) as source:
        result = write_folder(folder, source.files(request), as_lines(_note))
    click.echo(json.dumps(result, indent=2))
    if "base" in result and result["base_model"] is None:
        _note(f"this adapter lies over version {result['base']}, which only the fleet has; --with-base exports it too")


def _note(line: str) -> None:
    click.echo(f"regatta: {printable(line)}", err=True)


def _row(version: Mapping[str, Any], listed: Mapping[str, Any]) -> list[str]:
    run = version.get("run", 0)
    marks = {"served": version["version"] == listed["version"] and run == listed.get("version_run", run), **version}
    kind = "delta" if version.get("chain") else "full"
    return [
        printable(version["version"]),
        str(run),
        time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(version["created_at"])),
        printable(f"adapter of rank {version['rank']} over {version['base']}" if "base" in version else kind),
        format_size((version.get("chain") or [version])[-1]["size"]),
        version["checksum"][:12],
        ", ".join(mark for mark in ("served", "pinned", "retained") if marks.get(mark)),
    ]


@contextmanager
def _source(connection: ConnectionSettings) -> Iterator["StoreSource | RemoteSource"]:
    """A --data-dir on the command line wins over a fleet that only the environment names."""
    given = click.get_current_context().get_parameter_source
    flags = {name for name in ("data_dir", "api_url", "redis_url") if given(name) is ParameterSource.COMMANDLINE}
    is_local = flags == {"data_dir"} or (is_own_api(connection) and flags <= {"data_dir"})
    if connection.api_url and not is_local and ("api_url" in flags or "redis_url" not in flags):
        from orchestrator.export.remote import RemoteSource

        yield RemoteSource(connection.api_url, connection.plain_api_key)
    elif connection.redis_url and not is_local:
        from orchestrator.client import Client

        with Client(connection.redis_url.get_secret_value(), api_key=connection.plain_api_key) as client:
            yield client.version_source()
    else:
        yield _in_data_folder(connection)


def _in_data_folder(connection: ConnectionSettings) -> "StoreSource":
    from orchestrator.export.source import StoreSource
    from orchestrator.store.versions import VersionStore

    store = VersionStore(connection.store_dir)
    try:
        store.root.stat()
    except PermissionError as error:
        raise Unavailable(f"cannot read {connection.data_dir}: {error.strerror}; run as the fleet's user") from None
    except OSError:
        raise NotFound(
            f"no fleet has run in {connection.data_dir}: give its --data-dir, or set REGATTA_API_URL"
        ) from None
    return StoreSource(store)
