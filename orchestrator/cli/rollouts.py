"""`regatta rollouts`: the archive as JSON Lines or Parquet."""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, cast

import click
from more_itertools import spy

from orchestrator.archive import documents
from orchestrator.archive.database import archive_path, is_there
from orchestrator.archive.query import Page, Query
from orchestrator.archive.reader import Reader
from orchestrator.cli import exports
from orchestrator.cli.options import options_for, with_settings
from orchestrator.cli.remote import connect
from orchestrator.client.rollouts import RemoteArchive, query_of
from orchestrator.client.shapes import ArchivedRollout
from orchestrator.errors import NotFound, Unavailable
from orchestrator.protocol import json_pieces
from orchestrator.settings import ConnectionSettings
from orchestrator.store.versions import VersionStore
from orchestrator.text.tokenizer import Tokenizer

ReadPage = Callable[[Query], Page[ArchivedRollout]]


@click.command()
@options_for(Query, *[name for name in Query.model_fields if name != "limit"])
@click.option("--limit", type=int, help="The most rollouts to write. Default: all.")
@click.option("-o", "--output", default="-", help="A file; Parquet if it ends in .parquet. Default: standard output.")
@with_settings(ConnectionSettings)
def rollouts(connection: ConnectionSettings, output: str, **filters: Any) -> None:
    """Write archived rollouts as JSON Lines or Parquet, with their text.

    Unless --api-url or --redis-url names a fleet, this reads the archive in --data-dir, even if no fleet is running.
    """
    query = query_of(None, filters)
    rows = _rows(_source(connection), query)
    try:
        if output.lower().endswith(".parquet"):
            exports.write_parquet(rows, Path(output))
        else:
            with click.open_file(output, "wb") as file:
                exports.write_json_lines(rows, cast(BinaryIO, file))
    except BrokenPipeError:
        raise  # Click ends quietly on this.
    except OSError as error:
        raise Unavailable(f"cannot write the output: {error.strerror or error}") from None


def _rows(read_page: ReadPage, query: Query) -> Iterator[ArchivedRollout]:
    """The first page is read at once, so that a wrong filter or address leaves the output as it was."""
    first, found = spy(query.follow(read_page))
    if not first:
        click.echo("regatta: no archived rollout matches", err=True)
    elif query.score and not query.after and query.score not in first[0]["scores"]:
        click.echo(f"regatta: none of these rollouts has a score called {query.score!r}", err=True)
    return _noting_evictions(found)


def _noting_evictions(rows: Iterator[ArchivedRollout]) -> Iterator[ArchivedRollout]:
    counts: Counter[bool] = Counter()
    for row in rows:
        counts[row["tokens_evicted"]] += 1
        yield row
    if counts[True]:
        click.echo(
            f"regatta: the archive has evicted the tokens of {counts[True]:,} of these {counts.total():,} rollouts",
            err=True,
        )


def _source(connection: ConnectionSettings) -> ReadPage:
    if connection.api_url:
        return RemoteArchive(connection.api_url, connection.plain_api_key, text=True).page
    if connection.redis_url:
        with connect(connection) as client:
            return client.remote_archive(text=True).page
    return _on_disk(connection.data_dir, VersionStore(connection.store_dir))


def _on_disk(data_dir: Path, store: VersionStore) -> ReadPage:
    if not is_there(archive_path(data_dir)) and not store.initialised:
        raise NotFound(f"no fleet has run in {data_dir}: give its --data-dir, or set REGATTA_API_URL")
    reader = Reader(archive_path(data_dir))
    tokenizer = Tokenizer.from_files(store.base_files()) if store.initialised else None

    def read_page(query: Query) -> Page[ArchivedRollout]:
        pieces = json_pieces.encode(documents.page(reader.page(query), tokenizer))
        return Page(**json_pieces.decode(b"".join(pieces)))

    return read_page
