"""The commands for episodes."""

import json
from typing import Any

import click

from orchestrator.cli.options import options_for, tags_option, with_settings
from orchestrator.cli.remote import connect
from orchestrator.protocol.episodes import NewEpisode
from orchestrator.settings import ConnectionSettings


@click.command()
@options_for(NewEpisode, "policy", "max_version_lag")
@tags_option
@with_settings(ConnectionSettings)
def episode(connection: ConnectionSettings, **arguments: Any) -> None:
    """Begin an episode, and print its id and the base_url for an agent."""
    with connect(connection) as client:
        click.echo(json.dumps(client.episode(**arguments)))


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
