"""`regatta record-scores`."""

import json
import sys

import click

from orchestrator.cli.options import with_settings
from orchestrator.cli.remote import connect, sender_run_option
from orchestrator.client import scores as scoring
from orchestrator.client.handle import new_task_id
from orchestrator.settings import ConnectionSettings


@click.command("record-scores")
@click.argument("rollout_id")
@click.argument("scores", nargs=-1, required=True, metavar="NAME=NUMBERS...")
@sender_run_option
@with_settings(ConnectionSettings)
def record_scores(connection: ConnectionSettings, rollout_id: str, scores: list[str], sender_run: int | None) -> None:
    """Give an archived rollout or episode a number for each sample, as in reward=1,0,0.5.

    It exits with 1 unless the archive has them afterwards.
    """
    try:
        named = (one.rpartition("=") for one in scores)
        given = {name: list(map(float, numbers.split(","))) for name, _, numbers in named if name}
    except ValueError:
        given = {}
    if len(given) < len(scores):
        raise click.UsageError("each score is NAME=NUMBER,NUMBER,..., with a name of its own")
    arguments = scoring.arguments_of(rollout_id, given, sender_run)
    with connect(connection) as client:
        answer = scoring.answer(rollout_id, scoring.send(client, new_task_id(), arguments, wait=True))
    click.echo(json.dumps(answer))
    sys.exit(0 if answer["recorded"] else 1)
