"""The commands for episodes."""

import json
from typing import Any

import click

from orchestrator.cli.options import describe, options_for, tags_option, with_settings
from orchestrator.cli.remote import connect
from orchestrator.protocol.episode_settings import NewEpisode
from orchestrator.settings import ConnectionSettings


def _as_object(_context: click.Context, _option: click.Parameter, given: str | None) -> object:
    try:
        return None if given is None else json.loads(given)
    except ValueError as error:
        raise click.BadParameter(f"it is not JSON: {error}") from None


@click.command()
@options_for(NewEpisode, "policy", "weight_version", "run", "max_version_lag", "priority")
@click.option("-n", "--n", type=int, help=describe(NewEpisode.model_fields["n"]))
@click.option("--sampling", metavar="JSON", callback=_as_object, help=describe(NewEpisode.model_fields["sampling"]))
@tags_option
@with_settings(ConnectionSettings)
def episode(connection: ConnectionSettings, n: int | None, **options: Any) -> None:
    """Begin an episode, and print its id and the base_url for an agent. With --n, begin and print a group."""
    with connect(connection) as client:
        click.echo(json.dumps(client.episode(**options) if n is None else client.episodes(n, **options)))


@click.command("read-episode")
@click.argument("episode_id")
@with_settings(ConnectionSettings)
def read_episode(connection: ConnectionSettings, episode_id: str) -> None:
    """Print the trajectories of the episode EPISODE_ID."""
    with connect(connection) as client:
        click.echo(json.dumps(client.read_episode(episode_id)))


@click.command("end-episode")
@click.argument("episode_id")
@with_settings(ConnectionSettings)
def end_episode(connection: ConnectionSettings, episode_id: str) -> None:
    """End the episode EPISODE_ID and its running turns, and print its trajectories."""
    with connect(connection) as client:
        click.echo(json.dumps(client.end_episode(episode_id)))
