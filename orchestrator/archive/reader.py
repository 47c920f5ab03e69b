"""Reads the archive. Any thread of any process may, and no read makes the writer wait for long."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from orchestrator.archive import index
from orchestrator.archive.database import BUSY_SECONDS, has_tables, is_there, migrate, naming_faults, unpacking
from orchestrator.archive.index import Place
from orchestrator.archive.query import MAX_LIMIT, Cursor, Page, Query
from orchestrator.archive.records import EndedRollout, Heading, Scores
from orchestrator.errors import InvalidRequest, NotFound
from orchestrator.protocol.columns import ID, LOGPROB

PAGE_BYTES = 2**23
"""A page ends once it has read this much, so it has at least one rollout."""
PREVIEW_TOKENS = 48

T = TypeVar("T")


class Archived(NamedTuple):
    rollout: EndedRollout
    scores: Scores


class Summary(NamedTuple):
    heading: Heading
    scores: Scores
    prompt_end: list[int]
    output_start: list[int]
    """The first ids of sample 0."""
    tokens_evicted: bool


class Reader:
    """Each call opens the file anew, and sees it as it was at one moment. A missing file is an empty archive."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def get(self, rollout_id: str) -> Archived:
        """`rollout_id` is a task's id, or the id of an HTTP reply to one prompt."""
        with self.snapshot() as db:
            return _whole(db, number_of(db, rollout_id))[0]

    def page(self, query: Query) -> Page[Archived]:
        return self._page(query, _whole)

    def summaries(self, query: Query) -> Page[Summary]:
        return self._page(query, _summary)

    def _page(self, query: Query, read: Callable[[sqlite3.Connection, int], tuple[T, int]]) -> Page[T]:
        rollouts: list[T] = []
        size, last = 0, None
        with self.snapshot() as db:
            for cursor in _matches(db, query):
                if len(rollouts) == min(query.limit, MAX_LIMIT) or size >= PAGE_BYTES:
                    return Page(rollouts, str(last))
                rollout, its_size = read(db, cursor.place.number)
                rollouts.append(rollout)
                size, last = size + its_size, cursor
        return Page(rollouts, None)

    @contextmanager
    def snapshot(self) -> Iterator[sqlite3.Connection]:
        """A read transaction. While it lasts, the WAL cannot be emptied."""
        with naming_faults(self.path):
            if is_there(self.path):
                uri = f"{self.path.absolute().as_uri()}?mode=ro"
                with closing(sqlite3.connect(uri, BUSY_SECONDS, isolation_level=None, uri=True)) as db:
                    db.execute("BEGIN")
                    if has_tables(db, self.path):
                        yield db
                        return
            with closing(sqlite3.connect(":memory:")) as empty:
                migrate(empty)
                yield empty


def number_of(db: sqlite3.Connection, rollout_id: str) -> int:
    if row := db.execute("SELECT number FROM rollouts WHERE id = ?", (rollout_id,)).fetchone():
        return int(row[0])
    places = list(index.walk(db, [("task_id", rollout_id)])) or list(
        islice(index.walk(db, [("request_id", rollout_id)]), 2)
    )
    if len(places) > 1:
        raise InvalidRequest(
            f"id: the request {rollout_id!r} has several rollouts; /v1/rollouts?request_id= lists their own ids", "id"
        )
    if not places:
        raise NotFound(
            f"the archive has no rollout {rollout_id!r}: it has not ended, was evicted, or was never archived", "id"
        )
    return places[0].number


@unpacking()
def heading_of(db: sqlite3.Connection, number: int) -> Heading:
    return Heading.unpack(db.execute("SELECT heading FROM rollouts WHERE number = ?", (number,)).fetchone()[0])


@unpacking()
def scores_of(db: sqlite3.Connection, number: int) -> dict[str, list[float]]:
    rows = db.execute("SELECT name, numbers FROM scores WHERE number = ?", (number,))
    return {name: np.frombuffer(numbers, LOGPROB).tolist() for name, numbers in rows}


@unpacking()
def _whole(db: sqlite3.Connection, number: int) -> tuple[Archived, int]:
    row = db.execute("SELECT heading, settings, columns FROM rollouts WHERE number = ?", (number,)).fetchone()
    rollout = EndedRollout.unpack(Heading.unpack(row[0]), *row[1:])
    scores = scores_of(db, number)
    return Archived(rollout, scores), sum(map(len, row)) + _bytes_of(scores)


@unpacking()
def _summary(db: sqlite3.Connection, number: int) -> tuple[Summary, int]:
    text, is_evicted = db.execute("SELECT heading, settings = '' FROM rollouts WHERE number = ?", (number,)).fetchone()
    heading, scores = Heading.unpack(text), scores_of(db, number)
    size = len(text) + _bytes_of(scores)
    if is_evicted:
        return Summary(heading, scores, [], [], True), size
    before = min(heading.prompt_length, PREVIEW_TOKENS)
    after = min(heading.samples[0].length, PREVIEW_TOKENS) if heading.samples else 0
    with db.blobopen("rollouts", "columns", number, readonly=True) as columns:
        columns.seek((heading.prompt_length - before) * ID.itemsize)
        ids = np.frombuffer(columns.read((before + after) * ID.itemsize), ID).tolist()
    return Summary(heading, scores, ids[:before], ids[before:], False), size


def _bytes_of(scores: Scores) -> int:
    return sum(len(name) + LOGPROB.itemsize * len(numbers) for name, numbers in scores.items())


def _start(db: sqlite3.Connection, query: Query) -> Cursor | None:
    if query.after is None:
        return None
    if cursor := Cursor.parse(query.after):
        if cursor.is_scored and query.sort is None:
            raise InvalidRequest("after: this comes from a sorted list, so give the same sort", "after")
        return cursor
    try:
        number = number_of(db, query.after)
    except NotFound:
        raise InvalidRequest("after: give a page's `next`, or the id of a rollout in the archive", "after") from None
    mean = db.execute("SELECT mean FROM scores WHERE number = ? AND name = ?", (number, query.score)).fetchone()
    return Cursor(Place(mean[0] if mean else 0.0, number), mean is not None)


def _matches(db: sqlite3.Connection, query: Query) -> Iterator[Cursor]:
    terms, score, start = query.terms(), query.score, _start(db, query)
    after = start.place if start else None
    if score and (start is None or start.is_scored):
        for place in index.walk(db, terms, score, after, descending=query.sort != score):
            yield Cursor(place, True)
        after = None
    for place in index.walk(db, terms, None, after, descending=query.order == "newest", without=score):
        yield Cursor(place, False)
