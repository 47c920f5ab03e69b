"""The commands for episodes."""

import json

import click

from orchestrator.cli.options import with_settings
from orchestrator.cli.remote import connect
from orchestrator.settings import ConnectionSettings


@click.command()
@click.option("--policy", help="The policy that draws its turns. Default: the served model.")
@click.option("--tag", multiple=True, metavar="NAME:TEXT", help="A tag to keep with it. May be repeated.")
@click.option("--max-version-lag", type=int, help="The most updates that its tokens may span.")
@with_settings(ConnectionSettings)
def episode(connection: ConnectionSettings, policy: str | None, tag: list[str], max_version_lag: int | None) -> None:
    """Begin an episode, and print its id and the base_url for an agent."""
    tags = {name: text for name, colon, text in (one.partition(":") for one in tag) if colon}
    if len(tags) < len(tag):
        raise click.UsageError("each --tag is NAME:TEXT, with a name of its own")
    with connect(connection) as client:
        click.echo(json.dumps(client.episode(policy=policy, tags=tags, max_version_lag=max_version_lag)))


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
