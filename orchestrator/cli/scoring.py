"""`regatta score`."""

import json
from typing import Any, BinaryIO, TextIO

import click
import numpy as np

from orchestrator.cli.options import options_for, with_settings
from orchestrator.cli.remote import connect
from orchestrator.client.batch import Batch, pad
from orchestrator.client.holds import Hold
from orchestrator.client.scoring import fill
from orchestrator.errors import InvalidRequest
from orchestrator.protocol.operations import ScoreOptions
from orchestrator.settings import ConnectionSettings

_BYTES_AT_ONCE = 2**23


@click.command()
@click.argument("source", type=click.File("rb"), default="-")
@click.option("-o", "--output", type=click.File("w", "utf-8", lazy=True), default="-", help="Write to this file.")
@options_for(ScoreOptions, "policy", "weight_version", "run", "temperature", "priority")
@with_settings(ConnectionSettings)
def score(connection: ConnectionSettings, source: BinaryIO, output: TextIO, **flags: Any) -> None:
    """Write the log-probabilities of the samples in SOURCE under one version.

    SOURCE, or a pipe, has JSON Lines from regatta generate, rollouts or episodes. Each line of the output has its id,
    weight_version, run and logprobs: for each sample or trajectory, those of the tokens that have a loss.
    """
    asked, count = ScoreOptions.parse(flags), 0
    with connect(connection) as client, Hold(client, asked.policy, asked.weight_version, asked.run) as hold:
        weights: dict[str, Any] = {"weight_version": hold.lane.version.label, "run": hold.lane.version.run}
        while lines := source.readlines(_BYTES_AT_ONCE):
            # Each line is padded alone, since one long sample would otherwise widen all the rows.
            read = [_read(line, count + place) for place, line in enumerate(lines, 1) if line.strip()]
            ids = [row for _, batch in read for row in batch.token_ids]
            masks = [row for _, batch in read for row in batch.loss_mask]
            logprobs = [np.zeros(len(row)) for row in ids]
            fill(client, logprobs, ids, masks, asked.model_copy(update=weights))
            rows = iter(logprobs)
            for name, batch in read:
                scores = [next(rows)[mask].tolist() for mask in batch.loss_mask]
                click.echo(json.dumps({"id": name, **weights, "logprobs": scores}), output)
            count += len(lines)
            hold.renew()


def _read(line: bytes, number: int) -> tuple[object, Batch]:
    try:
        result = json.loads(line)
        return result.get("id"), pad([result])
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        raise InvalidRequest(f"line {number} is not a rollout's or an episode's result in JSON") from None
