"""The commands for episodes."""

import json
from typing import Any

import click

from orchestrator.cli.options import tags_option, with_settings
from orchestrator.cli.remote import connect
from orchestrator.settings import ConnectionSettings


@click.command()
@click.option("--policy", help="The policy that draws its turns. Default: the served model.")
@tags_option
@click.option("--max-version-lag", type=int, help="The most updates that its tokens may span.")
@with_settings(ConnectionSettings)
def episode(connection: ConnectionSettings, **arguments: Any) -> None:
    """Begin an episode, and print its id and the base_url for an agent."""
    with connect(connection) as client:
        click.echo(json.dumps(client.episode(**arguments)))


@click.command("read-episode")
@click.argument("episode_id")
@with_settings(ConnectionSettings)
def read_episode(connection: ConnectionSettings, episode_id: str) -> None:
    """Print an episode's trajectories."""
    with connect(connection) as client:
        click.echo(json.dumps(client.read_episode(episode_id)))


@click.command("end-episode")
@click.argument("episode_id")
@with_settings(ConnectionSettings)
def end_episode(connection: ConnectionSettings, episode_id: str) -> None:
    """End an episode and its running turns, and print its trajectories."""
    with connect(connection) as client:
        click.echo(json.dumps(client.end_episode(episode_id)))
