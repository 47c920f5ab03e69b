"""Writes and reads a rollout's log as plain lists."""

import json

from orchestrator.protocol import json_pieces
from orchestrator.protocol.columns import COLUMNS
from orchestrator.protocol.earlier_formats import entry_of_chunks
from orchestrator.protocol.log_reader import LogReader


def encode_chunks(chunks):
    """Return one entry that holds these chunks."""
    return entry_of_chunks(json.dumps(chunks))


def log_of(client, task_id):
    return [entry for page in client.results.pages(task_id) for entry in page]


def as_lists(document):
    return json.loads(b"".join(json_pieces.encode(document)))


def samples_in(entries, n, keep=COLUMNS, asked=()):
    """Return the samples that have tokens or an ending, as a result has them."""
    log = LogReader(n, keep)
    log.feed(entries)
    return [as_lists(segment.to_json(asked)) for segment in log.take().values()]
