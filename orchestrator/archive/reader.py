"""Reads the archive. Any thread of any process may, and no read makes the writer wait for long."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from orchestrator.archive import index, prefixes
from orchestrator.archive.database import BUSY_SECONDS, has_tables, is_there, migrate, naming_faults, unpacking
from orchestrator.archive.episodes import EpisodeLog, previews_in
from orchestrator.archive.index import Place, of_kind
from orchestrator.archive.query import MAX_LIMIT, Cursor, EpisodeQuery, Listing, Page, Query
from orchestrator.archive.records import EVICTED, PREVIEW_TOKENS, EndedRollout, Heading, Kind, Scores, key_of
from orchestrator.errors import InvalidRequest, NotFound
from orchestrator.protocol.columns import ID, LOGPROB
from orchestrator.protocol.episodes import Episode

PAGE_BYTES = 2**23
"""A page ends once it has read this much, so it has at least one rollout."""

_WHOLE = "SELECT heading, settings, columns FROM rollouts WHERE number = ?"

T = TypeVar("T")


class Archived(NamedTuple):
    rollout: EndedRollout
    scores: Scores


class ArchivedEpisode(NamedTuple):
    heading: Heading
    scores: Scores
    episode: Episode | None
    """It is `None` if its tokens and messages have been evicted."""


class Found(NamedTuple):
    number: int
    heading: Heading


class Summary(NamedTuple):
    heading: Heading
    scores: Scores
    prompt_end: list[int]
    output_start: list[int]
    """The first ids of sample 0."""
    tokens_evicted: bool


class Reader:
    """Each call opens the file anew, and sees it as it was at one moment. A missing file is an empty archive."""

    def __init__(self, path: Path, within: str | None = None) -> None:
        self.path = path
        self._within = within

    def get(self, rollout_id: str) -> Archived:
        """`rollout_id` is a task's id, or the id of an HTTP reply to one prompt."""
        with self.snapshot() as db:
            return _whole(db, number_of(db, rollout_id, within=self._within))[0]

    def page(self, query: Query) -> Page[Archived]:
        return self._page(query, _whole)

    def episode(self, episode_id: str) -> Episode:
        found = self.episodes(EpisodeQuery(episode=episode_id)).rollouts
        if not found:
            raise NotFound("no episode has this id: it never began, or the archive is off, missed it or has evicted it")
        if found[0].episode is None:
            raise NotFound(
                f"the archive has evicted the tokens of episode {episode_id}, to stay within --archive-bytes"
            )
        return found[0].episode

    def episodes(self, query: EpisodeQuery) -> Page[ArchivedEpisode]:
        return self._page(query, _episode)

    def summaries(self, query: Listing) -> Page[Summary]:
        return self._page(query, _summary)

    def _page(self, query: Listing, read: Callable[[sqlite3.Connection, int], tuple[T, int]]) -> Page[T]:
        rollouts: list[T] = []
        size, last = 0, None
        with self.snapshot() as db:
            for cursor in _matches(db, query, self._within):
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


def number_of(db: sqlite3.Connection, rollout_id: str, kind: Kind | None = None, within: str | None = None) -> int:
    """With `within`, only the rollouts of that policy and of the adapters under it are found."""
    row = db.execute("SELECT number FROM rollouts WHERE id = ?", (key_of(kind, rollout_id),)).fetchone()
    if row and (within is None or index.is_within(heading_of(db, row[0]), within)):
        return int(row[0])
    own = [] if within is None else [of_kind(kind, ("policy", within))]
    terms = (of_kind(kind, (name, rollout_id)) for name in ("task_id", "request_id"))
    by_task, by_reply = (index.walk(db, [term, *own]) for term in terms)
    places = list(by_task) or list(islice(by_reply, 2))
    if len(places) > 1:
        raise InvalidRequest(
            f"id: the request {rollout_id!r} has several rollouts; /v1/rollouts?request_id= lists their own ids", "id"
        )
    if not places:
        raise NotFound(
            f"the archive has no rollout {rollout_id!r}: it has not ended, was evicted, or was never archived", "id"
        )
    return places[0].number


def find(db: sqlite3.Connection, key: str | bytes) -> Found | None:
    row = db.execute("SELECT number FROM rollouts WHERE id = ?", (key,)).fetchone()
    return Found(row[0], heading_of(db, row[0])) if row else None


@unpacking()
def heading_of(db: sqlite3.Connection, number: int) -> Heading:
    return Heading.unpack(db.execute("SELECT heading FROM rollouts WHERE number = ?", (number,)).fetchone()[0])


@unpacking()
def scores_of(db: sqlite3.Connection, number: int) -> dict[str, list[float]]:
    rows = db.execute("SELECT name, numbers FROM scores WHERE number = ?", (number,))
    return {name: np.frombuffer(numbers, LOGPROB).tolist() for name, numbers in rows}


@unpacking()
def _whole(db: sqlite3.Connection, number: int) -> tuple[Archived, int]:
    text, settings, columns = db.execute(_WHOLE, (number,)).fetchone()
    heading, scores = Heading.unpack(text), scores_of(db, number)
    prefix = prefixes.read(db, number, heading.prompt_length // prefixes.BLOCK_IDS)
    columns = b"".join([prefix, columns, *(prefixes.read_samples(db, number) if heading.episode else ())])
    rollout = EndedRollout.unpack(heading, settings, columns)
    return Archived(rollout, scores), len(text) + len(settings) + len(columns) + _bytes_of(scores)


@unpacking()
def _episode(db: sqlite3.Connection, number: int) -> tuple[ArchivedEpisode, int]:
    text, header, packed = db.execute(_WHOLE, (number,)).fetchone()
    heading, scores = Heading.unpack(text), scores_of(db, number)
    samples = prefixes.read_samples(db, number)
    episode = None if (header, packed) == EVICTED else EpisodeLog.unpack(heading.id, header, packed, samples).episode
    return ArchivedEpisode(heading, scores, episode), len(text) + (episode.size if episode else 0) + _bytes_of(scores)


@unpacking()
def _summary(db: sqlite3.Connection, number: int) -> tuple[Summary, int]:
    text, is_evicted = db.execute("SELECT heading, settings = '' FROM rollouts WHERE number = ?", (number,)).fetchone()
    heading, scores = Heading.unpack(text), scores_of(db, number)
    size = len(text) + _bytes_of(scores)
    if heading.kind:  # A group shows its first episode.
        first = key_of("episodes", heading.episodes[0] if heading.episodes else heading.id)
        (header,) = db.execute("SELECT settings FROM rollouts WHERE id = ?", (first,)).fetchone() or ("",)
        prompt_end, output_start = previews_in(header) if header else ([], [])
        return Summary(heading, scores, prompt_end, output_start, not header), size
    if is_evicted:
        return Summary(heading, scores, [], [], True), size
    before = min(heading.prompt_length, PREVIEW_TOKENS)
    after = min(heading.samples[0].length, PREVIEW_TOKENS) if heading.samples else 0
    last_block = prefixes.read(db, number, min(heading.prompt_length // prefixes.BLOCK_IDS, 1))
    own = heading.prompt_length % prefixes.BLOCK_IDS if last_block else heading.prompt_length
    with db.blobopen("rollouts", "columns", number, readonly=True) as columns:
        columns.seek(max(own - before, 0) * ID.itemsize)
        data = last_block + columns.read((min(own, before) + after) * ID.itemsize)
    for sample in prefixes.read_samples(db, number) if heading.episode else ():
        data += sample[: after * ID.itemsize]
    ids = np.frombuffer(data, ID)[len(data) // ID.itemsize - before - after :].tolist()
    return Summary(heading, scores, ids[:before], ids[before:], False), size


def _bytes_of(scores: Scores) -> int:
    return sum(len(name) + LOGPROB.itemsize * len(numbers) for name, numbers in scores.items())


def _start(db: sqlite3.Connection, query: Listing, within: str | None) -> Cursor | None:
    if query.after is None:
        return None
    if cursor := Cursor.parse(query.after):
        if cursor.is_scored and query.sort is None:
            raise InvalidRequest("after: this comes from a sorted list, so give the same sort", "after")
        return cursor
    try:
        number = number_of(db, query.after, query.kind, within)
    except NotFound:
        raise InvalidRequest("after: give a page's `next`, or an id that the archive has", "after") from None
    mean = db.execute("SELECT mean FROM scores WHERE number = ? AND name = ?", (number, query.score)).fetchone()
    return Cursor(Place(mean[0] if mean else 0.0, number), mean is not None)


def _prompt_digest(db: sqlite3.Connection, number: int) -> str:
    return heading_of(db, number).prompt_digest or _whole(db, number)[0].rollout.heading().prompt_digest or ""


def _matches(db: sqlite3.Connection, query: Listing, within: str | None) -> Iterator[Cursor]:
    terms, score, start = query.terms(), query.score, _start(db, query, within)
    if isinstance(query, Query) and query.same_prompt_as:
        terms.append(("prompt", _prompt_digest(db, number_of(db, query.same_prompt_as, within=within))))
    after = start.place if start else None
    if score and (start is None or start.is_scored):
        for place in index.walk(db, terms, score, after, descending=query.sort != score):
            yield Cursor(place, True)
        after = None
    for place in index.walk(db, terms, None, after, descending=query.order == "newest", without=score):
        yield Cursor(place, False)
