"""`regatta rollouts`: the archive as JSON Lines."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import click

from orchestrator.archive import documents
from orchestrator.archive.database import archive_path, is_there
from orchestrator.archive.query import Query
from orchestrator.archive.reader import Reader
from orchestrator.cli import json_lines
from orchestrator.cli.options import with_settings
from orchestrator.cli.remote import connect
from orchestrator.client.rollouts import ReadPage, RemoteArchive, follow, query_of
from orchestrator.errors import NotFound, Unavailable
from orchestrator.protocol import json_pieces
from orchestrator.settings import ConnectionSettings
from orchestrator.store.versions import VersionStore
from orchestrator.text.tokenizer import Tokenizer


@click.command()
@click.option("--tag", multiple=True, metavar="NAME:TEXT", help="Only rollouts with this tag. May be repeated.")
@click.option("--policy", help="Only this policy's. Default: every policy's.")
@click.option("--version", help="Only those with a token from the version of this label.")
@click.option("--run", type=int, help="Only those with a token from a version of this run.")
@click.option("--finish-reason", metavar="stop|length|abort|error", help="Only those with a sample that ended so.")
@click.option("--episode", help="Only the turns of this episode.")
@click.option("--request-id", help="Only those of the HTTP reply with this id.")
@click.option("--sort", metavar="SCORE", help="By a score's mean, the lowest first. -SCORE puts the highest first.")
@click.option("--order", metavar="oldest|newest", help="Which come first. Default: oldest.")
@click.option("--after", metavar="ID", help="Begin after the rollout with this id.")
@click.option("--limit", type=int, help="The most rollouts to write. Default: all.")
@click.option("-o", "--output", type=click.File("wb", lazy=True), default="-", help="Default: standard output.")
@with_settings(ConnectionSettings)
def rollouts(connection: ConnectionSettings, output: BinaryIO, **filters: Any) -> None:
    """Write archived rollouts as JSON Lines, with their text.

    Unless --api-url or --redis-url names a fleet, this reads the archive in --data-dir, even if no fleet is running.
    """
    query = query_of(None, filters)
    try:
        if not json_lines.write(_rows(_source(connection), query), output):
            click.echo("regatta: no archived rollout matches", err=True)
        output.flush()
    except BrokenPipeError:
        raise  # Click ends quietly on this.
    except OSError as error:
        raise Unavailable(f"cannot write the output, or its temporary copy in TMPDIR: {error.strerror}") from None


def _rows(read_page: ReadPage, query: Query) -> Iterator[dict[str, Any]]:
    for index, rollout in enumerate(follow(read_page, query)):
        if index == 0 and query.score and not query.after and query.score not in rollout["scores"]:
            click.echo(f"regatta: none of these rollouts has a score called {query.score!r}", err=True)
        # A table's columns have fixed types, which settings such as `logit_bias` lack.
        yield {**rollout, "settings": json.dumps(rollout["settings"], separators=(",", ":"))}


def _source(connection: ConnectionSettings) -> ReadPage:
    if connection.api_url:
        key = connection.api_key.get_secret_value() if connection.api_key else None
        return RemoteArchive(connection.api_url, key, text=True).page
    if connection.redis_url:
        with connect(connection) as client:
            return client.remote_archive(text=True).page
    return _on_disk(connection.data_dir, VersionStore(connection.store_dir))


def _on_disk(data_dir: Path, store: VersionStore) -> ReadPage:
    if not is_there(archive_path(data_dir)) and not store.initialised:
        raise NotFound(f"no fleet has run in {data_dir}: give its --data-dir, or set REGATTA_API_URL")
    reader, tokenizer = Reader(archive_path(data_dir)), Tokenizer.from_folder(store.base)

    def read_page(query: Query) -> Mapping[str, Any]:
        pieces = json_pieces.encode(documents.page(reader.page(query), tokenizer))
        return dict(json_pieces.decode(b"".join(pieces)))

    return read_page
