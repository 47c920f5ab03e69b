"""The commands that send an operation to a running fleet."""

import functools
import json
from collections.abc import Callable
from typing import Any

import click

from orchestrator.cli.options import options_for, tags_option, with_settings
from orchestrator.client import Client
from orchestrator.discovery import find_redis_url
from orchestrator.protocol import operations
from orchestrator.settings import ConnectionSettings

sender_run_option = options_for(operations.Operation, "sender_run")


def connect(connection: ConnectionSettings) -> Client:
    return Client(find_redis_url(connection), api_url=connection.api_url, api_key=connection.plain_api_key)


def _operation(shape: type[operations.Operation], *names: str) -> Callable[[Callable[..., object]], click.Command]:
    """Make a command with these fields as its options. It calls the function with a client, and prints the result."""

    def decorate(send: Callable[..., object]) -> click.Command:
        @click.command()
        @options_for(shape, *names, "sender_run", "timeout")
        @with_settings(ConnectionSettings)
        @functools.wraps(send)
        def run(connection: ConnectionSettings, **options: Any) -> None:
            given = {name: value for name, value in options.items() if value is not None}
            with connect(connection) as client:
                if not client.fleet.snapshot().has_leader:
                    click.echo("regatta: waiting for a coordinator", err=True)
                click.echo(json.dumps(send(client, **given), indent=2))

        return run

    return decorate


@_operation(operations.Pause, "mode", "policy")
def pause(client: Client, **arguments: Any) -> object:
    """Stop generating: abort the rollouts, keep them, or wait for them."""
    return client.pause(**arguments)


@_operation(operations.PolicyOperation, "policy")
def resume(client: Client, **arguments: Any) -> object:
    """End a pause, and go on generating."""
    return client.resume(**arguments)


@_operation(operations.Abort, "policy")
@click.option("--all", "--abort-all", "abort_all", is_flag=True, default=None, help="Abort every rollout.")
@tags_option
@click.argument("req_ids", nargs=-1, metavar="[ID]...")
def abort(client: Client, req_ids: tuple[str, ...], **arguments: Any) -> object:
    """End rollouts with the tokens that they have: by their IDs, their tags or their policy.

    --tag and --policy narrow any other choice. Unknown and finished IDs are skipped.
    """
    if not req_ids and not {"abort_all", "tags", "policy"} & arguments.keys():
        raise click.UsageError("say which rollouts: give their IDs, --tag, --policy or --all")
    return client.abort(list(req_ids) or None, **arguments)


@_operation(operations.UpdateWeights, "version", "merged", "policy", "base", "base_run", "kv_cache")
@click.option("--no-serve", "serve", flag_value=False, default=None, help="Only store it, as a retained version.")
@click.argument("model_path", required=False)
def update(client: Client, model_path: str | None = None, **arguments: Any) -> object:
    """Serve the checkpoint or LoRA adapter in MODEL_PATH.

    With --api-url it is uploaded from this disk. Without MODEL_PATH, --version names a folder in --weights-dir.
    """
    if model_path is not None:
        return client.publish(model_path, **arguments)
    if "merged" in arguments:
        raise click.UsageError("--merged needs MODEL_PATH")
    return client.update_weights(**arguments)


@_operation(operations.Rollback, "policy", "run", "kv_cache")
@click.argument("version", required=False)
def rollback(client: Client, **arguments: Any) -> object:
    """Serve a kept VERSION again; by default the one before."""
    return client.rollback(**arguments)


@_operation(operations.PinVersion, "policy", "run")
@click.argument("version")
def pin(client: Client, **arguments: Any) -> object:
    """Keep VERSION stored and loaded, for rollouts that name it."""
    return client.pin(**arguments)


@_operation(operations.PinVersion, "policy", "run")
@click.argument("version")
def unpin(client: Client, **arguments: Any) -> object:
    """Let go of a pinned VERSION once its rollouts have finished."""
    return client.unpin(**arguments)


@_operation(operations.PinVersion, "policy", "run")
@click.argument("version")
def retain(client: Client, **arguments: Any) -> object:
    """Keep VERSION in the store, without loading it, until it is released."""
    return client.retain(**arguments)


@_operation(operations.PinVersion, "policy", "run")
@click.argument("version")
def release(client: Client, **arguments: Any) -> object:
    """Let a retained VERSION be pruned."""
    return client.release(**arguments)


@_operation(operations.MakePolicy)
@click.argument("policy")
def make_policy(client: Client, **arguments: Any) -> object:
    """Make POLICY, which starts on the served weights as its version 0."""
    return client.make_policy(**arguments)


@_operation(operations.DropPolicy)
@click.argument("policy")
def drop_policy(client: Client, **arguments: Any) -> object:
    """Remove POLICY and its versions once its rollouts have finished."""
    client.runs = None  # An operator's drop leaves the policy's trainer free to make it again.
    return client.drop_policy(**arguments)


@_operation(operations.PolicyOperation, "policy")
def take_over(client: Client, **arguments: Any) -> object:
    """Begin a new run: end the last trainer's pause and rollouts, and free its labels."""
    return client.take_over(**arguments)
