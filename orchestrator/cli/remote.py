"""The commands that talk to a running fleet."""

import json
from collections.abc import Callable
from typing import Any, get_args

import click

from orchestrator.cli.options import with_settings
from orchestrator.client import Client
from orchestrator.discovery import find_redis_url
from orchestrator.protocol.operations import KvPolicy, PauseMode
from orchestrator.settings import ConnectionSettings

_timeout = click.option("--timeout", type=float, help="Seconds after which it gives up. Default: 600.")
_kv_cache = click.option(
    "--kv-cache", type=click.Choice(get_args(KvPolicy)), help="What becomes of unfinished rollouts' KV."
)
_policy = click.option("--policy", help="The only policy to touch.")
sender_run_option = click.option("--sender-run", type=int, help="The sender's run. It is refused in any other.")
_run = click.option("--run", type=int, help="The run that made VERSION. Default: the last that used the label.")


def connect(connection: ConnectionSettings) -> Client:
    api_key = connection.api_key.get_secret_value() if connection.api_key else None
    return Client(find_redis_url(connection), api_url=connection.api_url, api_key=api_key)


def _print(connection: ConnectionSettings, call: Callable[[Client], Any]) -> None:
    with connect(connection) as client:
        if client.fleet.snapshot().has_leader is False:
            click.echo("regatta: waiting for a coordinator", err=True)
        click.echo(json.dumps(call(client), indent=2))


@click.command()
@click.option("--mode", type=click.Choice(get_args(PauseMode)), default="abort", show_default=True)
@_policy
@sender_run_option
@_timeout
@with_settings(ConnectionSettings)
def pause(connection: ConnectionSettings, **arguments: Any) -> None:
    """Stop generating: abort the rollouts, keep them, or wait for them."""
    _print(connection, lambda client: client.pause(**arguments))


@click.command()
@_policy
@sender_run_option
@_timeout
@with_settings(ConnectionSettings)
def resume(connection: ConnectionSettings, **arguments: Any) -> None:
    """Go on generating."""
    _print(connection, lambda client: client.resume(**arguments))


@click.command()
@click.argument("model_path", required=False)
@click.option("--version", help="The new version's label. Default: the next free integer.")
@click.option("--merged", is_flag=True, help="The checkpoint is a PEFT model after merge_adapter().")
@click.option("--policy", help="The policy to update, or to make. Default: the served model.")
@click.option("--base", help="The full version that an adapter lies over. Default: the one that its policy has now.")
@click.option("--base-run", type=int, help="The run that made --base. Default: the last that used the label.")
@_kv_cache
@sender_run_option
@_timeout
@with_settings(ConnectionSettings)
def update(connection: ConnectionSettings, model_path: str | None, merged: bool, **arguments: Any) -> None:
    """Serve the checkpoint or LoRA adapter in MODEL_PATH. With --api-url it is uploaded from this disk."""
    if model_path is None and merged:
        raise click.UsageError("--merged needs MODEL_PATH")
    if model_path is None:
        _print(connection, lambda client: client.update_weights(**arguments))
    else:
        # This process ends with the call, so it has no use for a base to make the next delta from.
        _print(connection, lambda client: client.publish(model_path, delta=False, merged=merged, **arguments))


@click.command()
@click.argument("version", required=False)
@_policy
@_run
@_kv_cache
@sender_run_option
@_timeout
@with_settings(ConnectionSettings)
def rollback(connection: ConnectionSettings, **arguments: Any) -> None:
    """Serve a kept VERSION again; by default the one before."""
    _print(connection, lambda client: client.rollback(**arguments))


@click.command()
@click.argument("version")
@_policy
@_run
@sender_run_option
@_timeout
@with_settings(ConnectionSettings)
def pin(connection: ConnectionSettings, **arguments: Any) -> None:
    """Keep VERSION stored and loaded, for rollouts that name it."""
    _print(connection, lambda client: client.pin(**arguments))


@click.command()
@click.argument("version")
@_policy
@_run
@sender_run_option
@_timeout
@with_settings(ConnectionSettings)
def unpin(connection: ConnectionSettings, **arguments: Any) -> None:
    """Let go of a pinned VERSION once its rollouts have finished."""
    _print(connection, lambda client: client.unpin(**arguments))


@click.command("drop-policy")
@click.argument("policy")
@sender_run_option
@_timeout
@with_settings(ConnectionSettings)
def drop_policy(connection: ConnectionSettings, **arguments: Any) -> None:
    """Remove POLICY and its versions once its rollouts have finished."""

    def drop(client: Client) -> object:
        client.runs = None  # An operator's drop leaves the policy's trainer free to make it again.
        return client.drop_policy(**arguments)

    _print(connection, drop)


@click.command("take-over")
@_policy
@sender_run_option
@_timeout
@with_settings(ConnectionSettings)
def take_over(connection: ConnectionSettings, **arguments: Any) -> None:
    """Begin a new run: end the last trainer's pause and rollouts, and free its labels."""
    _print(connection, lambda client: client.take_over(**arguments))
