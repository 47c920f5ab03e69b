"""`regatta rollouts` and `regatta episodes`: the archive as JSON Lines or Parquet."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, cast

import click
from more_itertools import spy

from orchestrator.archive import documents
from orchestrator.archive.database import archive_path, is_there
from orchestrator.archive.query import EpisodeQuery, Listing, Page, Query
from orchestrator.archive.reader import Reader
from orchestrator.cli import exports
from orchestrator.cli.exports import Row
from orchestrator.cli.options import options_for, with_settings
from orchestrator.cli.remote import connect
from orchestrator.client.rollouts import RemoteArchive, listing_of, query_of
from orchestrator.client.shapes import ArchivedRollout
from orchestrator.errors import NotFound, Unavailable
from orchestrator.protocol import json_pieces
from orchestrator.settings import ConnectionSettings
from orchestrator.store.versions import VersionStore
from orchestrator.text.tokenizer import Tokenizer

_limit_option = click.option("--limit", type=int, help="The most to write. Default: all.")
_output_option = click.option(
    "-o", "--output", default="-", help="A file; Parquet if it ends in .parquet. Default: standard output."
)


class _LocalArchive:
    """Reads the archive's file, and answers as `RemoteArchive` does."""

    def __init__(self, connection: ConnectionSettings) -> None:
        self._reader, self._store = Reader(archive_path(connection.data_dir)), VersionStore(connection.store_dir)
        if not is_there(self._reader.path) and not self._store.initialised:
            raise NotFound(f"no fleet has run in {connection.data_dir}: give its --data-dir, or set REGATTA_API_URL")

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        return Tokenizer.from_files(self._store.base_files()) if self._store.initialised else None

    def page(self, query: Query) -> Page[ArchivedRollout]:
        return _as_page(documents.page(self._reader.page(query), self._tokenizer))

    def episodes(self, query: EpisodeQuery) -> Page[Row]:
        return _as_page(documents.episodes(self._reader.episodes(query)))


def _as_page(document: documents.Json) -> Page[Any]:
    return Page(*json_pieces.decode(b"".join(json_pieces.encode(document))).values())


@click.command()
@options_for(Query, *[name for name in Query.model_fields if name != "limit"])
@_limit_option
@_output_option
@with_settings(ConnectionSettings)
def rollouts(connection: ConnectionSettings, output: str, **filters: Any) -> None:
    """Write archived rollouts as JSON Lines or Parquet, with their text.

    Unless --api-url or --redis-url names a fleet, this reads the archive in --data-dir, even if no fleet is running.
    """
    query = query_of(None, filters)
    _write(query.follow(_source(connection, text=True).page), query, exports.ROLLOUTS, output)


@click.command()
@options_for(EpisodeQuery, *[name for name in EpisodeQuery.model_fields if name != "limit"])
@_limit_option
@_output_option
@with_settings(ConnectionSettings)
def episodes(connection: ConnectionSettings, output: str, **filters: Any) -> None:
    """Write archived episodes as JSON Lines or Parquet, with their messages and trajectories.

    Unless --api-url or --redis-url names a fleet, this reads the archive in --data-dir, even if no fleet is running.
    """
    query = listing_of(EpisodeQuery, None, filters)
    _write(query.follow(_source(connection, text=False).episodes), query, exports.EPISODES, output)


def _write(found: Iterator[Row], query: Listing, table: exports.Table, output: str) -> None:
    """The first page is read at once, so that a wrong filter or address leaves the output as it was."""
    first, found = spy(found)
    if not first:
        click.echo(f"regatta: no archived {table.noun} matches", err=True)
    elif query.score and not query.after and query.score not in first[0]["scores"]:
        click.echo(f"regatta: none of these {table.noun}s has a score called {query.score!r}", err=True)
    rows = _noting_evictions(found, table.noun)
    try:
        if output.lower().endswith(".parquet"):
            exports.write_parquet(rows, Path(output), table)
        else:
            with click.open_file(output, "wb") as file:
                exports.write_json_lines(rows, cast(BinaryIO, file), table)
    except BrokenPipeError:
        raise  # Click ends quietly on this.
    except OSError as error:
        raise Unavailable(f"cannot write the output: {error.strerror or error}") from None


def _noting_evictions(rows: Iterator[Row], noun: str) -> Iterator[Row]:
    counts: Counter[bool] = Counter()
    for row in rows:
        counts[row["tokens_evicted"]] += 1
        yield row
    if counts[True]:
        click.echo(
            f"regatta: the archive has evicted the tokens of {counts[True]:,} of these {counts.total():,} {noun}s",
            err=True,
        )


def _source(connection: ConnectionSettings, *, text: bool) -> RemoteArchive | _LocalArchive:
    if connection.api_url:
        return RemoteArchive(connection.api_url, connection.plain_api_key, text=text)
    if connection.redis_url:
        with connect(connection) as client:
            return client.remote_archive(text=text)
    return _LocalArchive(connection)
