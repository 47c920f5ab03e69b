"""Adds rollouts and scores to the archive, and evicts the oldest. One thread of the leading coordinator does this."""

import math
import sqlite3
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Protocol, Self

import numpy as np

from orchestrator.archive import database, index
from orchestrator.archive.index import Place
from orchestrator.archive.reader import heading_of, number_of, scores_of
from orchestrator.archive.records import LOGPROB, EndedRollout, Heading, Scores, mean
from orchestrator.archive.space import Space, page_size_for
from orchestrator.errors import InvalidRequest

MAX_SCORES = 64
"""The most names of scores that one rollout can have."""


class Observer(Protocol):
    """Keeps tables of its own in the archive. It is called inside the writer's transactions, so once for each event."""

    def prepare(self, db: sqlite3.Connection, max_bytes: int) -> None:
        """The file has been opened. The observer's tables count against `max_bytes`, and it has to bound them."""

    def added(self, db: sqlite3.Connection, rollout: EndedRollout) -> None:
        """A rollout has ended. This is called even if it is too large to keep."""

    def scored(
        self, db: sqlite3.Connection, heading: Heading, name: str, old: Sequence[float] | None, new: Sequence[float]
    ) -> None:
        """A rollout has got a score, which replaces `old` if it had one of that name."""


class Usage(NamedTuple):
    bytes: int
    rollouts: int


class _Row(NamedTuple):
    """A rollout, packed for the table `rollouts`."""

    rollout: EndedRollout
    digest: int
    parts: tuple[str, str, bytes]
    size: int

    @classmethod
    def of(cls, rollout: EndedRollout) -> Self:
        heading, (settings, columns) = rollout.heading().pack(), rollout.pack()
        size = len((heading + settings).encode()) + len(columns)
        return cls(rollout, index.digest(rollout.id), (heading, settings, columns), size)


class Writer:
    """It opens the file at its first call, and again after any fault, so it recovers once the cause has gone.

    Every method may raise `ArchiveUnavailable`, and may then be called again with the same arguments.
    """

    def __init__(self, path: Path, max_bytes: int, observer: Observer | None = None) -> None:
        self.path, self.max_bytes, self._observer = path, max_bytes, observer
        self._open: tuple[sqlite3.Connection, Space] | None = None
        self._inode = 0

    def add(self, batch: Sequence[EndedRollout]) -> list[str]:
        """Archive the rollouts that are new, and return the ids of those that are too large for this archive.

        The last batch may be sent again, whole or with more after it. That changes nothing and gives the same answer.
        """
        left, too_large = deque(map(_Row.of, batch)), []
        with self._opened() as (_, space):
            space.heed_free_disk()
        while left:
            self._clear_room_for(left[0])
            with self._transaction() as (db, space):
                if len(left) == len(batch):
                    digests = ",".join(str(row.digest) for row in left)
                    db.execute(f"DELETE FROM last_batch WHERE digest NOT IN ({digests})")
                written, step = 0, space.step
                while True:
                    row = left.popleft()
                    fitted, size = self._add_once(db, space, row)
                    written += size
                    if not fitted:
                        too_large.append(row.rollout.id)
                    if not left or written + left[0].size > step:
                        break
        return too_large

    def add_scores(self, rollout_id: str, scores: Scores) -> int:
        """Give a rollout all of these scores, or none. A name that it has already is replaced.

        An episode's id means each of its turns that did not fail. Returns the number of rollouts, or raises `NotFound`
        or `InvalidRequest`.
        """
        with self._transaction() as (db, _):
            turns = [(turn.number, heading_of(db, turn.number)) for turn in index.walk(db, [("episode", rollout_id)])]
            found = [(number, heading) for number, heading in turns if heading.samples] or turns
            if not found:
                found = [(number := number_of(db, rollout_id), heading_of(db, number))]
            for number, heading in found:
                self._score(db, number, heading, scores)
        return len(found)

    def usage(self) -> Usage:
        with self.connection() as db:
            db.execute("PRAGMA shrink_memory")  # Cached pages would hide a file that has been damaged meanwhile.
            # Only the oldest rollouts are ever evicted, so the numbers have no gaps.
            (count,) = db.execute(
                "SELECT (SELECT max(number) FROM rollouts) - (SELECT min(number) FROM rollouts) + 1"
            ).fetchone()
            return Usage(database.disk_bytes(self.path), count or 0)

    @contextmanager
    def connection(self) -> Iterator[sqlite3.Connection]:
        """The open file, for reading an observer's tables."""
        with self._opened() as (db, _):
            yield db

    def close(self) -> None:
        if self._open:
            self._open[0].close()
            self._open = None

    def _clear_room_for(self, row: _Row) -> None:
        """A rollout that is larger than a step overfills the WAL, so the database gives up that much beforehand."""
        with self._opened() as (db, space):
            if space.step < row.size <= space.largest and _verdict(db, row) is None:
                spare = 2 * row.size - space.step
                _fit(db, space, spare)
                space.require_empty_wal(spare)

    def _add_once(self, db: sqlite3.Connection, space: Space, row: _Row) -> tuple[bool, int]:
        """Return whether the rollout fitted, and about how many bytes this call wrote."""
        rollout, digest, parts, size = row
        verdict = _verdict(db, row)
        db.execute("INSERT OR IGNORE INTO last_batch VALUES (?, ?)", (digest, bool(verdict)))
        if verdict is not None:
            return verdict, 0
        if self._observer:
            self._observer.added(db, rollout)
        if size > space.largest:
            return False, 0
        terms = index.terms_of(Heading.unpack(parts[0]))  # Eviction will find the terms of the text that is stored.
        db.execute("SAVEPOINT rollout")
        written = _make_room(db, space, size)
        number = db.execute("INSERT INTO rollouts VALUES (NULL, ?, ?, ?, ?)", (rollout.id, *parts)).lastrowid or 0
        index.post(db, terms, None, Place(0, number))
        db.execute("UPDATE last_batch SET fitted = 1 WHERE digest = ?", (digest,))
        written += _make_room(db, space, 0) + size + len(terms) * space.page_size
        fitted = db.execute("SELECT 1 FROM rollouts WHERE number = ?", (number,)).fetchone() is not None
        if not fitted:  # It has evicted even itself, so the others may as well stay.
            db.execute("ROLLBACK TO rollout")
        db.execute("RELEASE rollout")
        return fitted, written

    def _score(self, db: sqlite3.Connection, number: int, heading: Heading, scores: Scores) -> None:
        before, terms = scores_of(db, number), index.terms_of(heading)
        _check_scores(heading, before, scores)
        _unrank(db, number, terms, [name for name in scores if name in before])
        for name, numbers in scores.items():
            rank, packed = mean(numbers), np.array(numbers, LOGPROB).tobytes()
            db.execute("REPLACE INTO scores VALUES (?, ?, ?, ?)", (number, name, rank, packed))
            index.post(db, terms, name, Place(rank, number))
            if self._observer:
                self._observer.scored(db, heading, name, before.get(name), numbers)

    @contextmanager
    def _transaction(self) -> Iterator[tuple[sqlite3.Connection, Space]]:
        with self._opened() as (db, space):
            with _writing(db, space):
                yield db, space
            _fit(db, space)

    @contextmanager
    def _opened(self) -> Iterator[tuple[sqlite3.Connection, Space]]:
        try:
            with database.naming_faults(self.path):
                if self._open and not (self.path.exists() and self.path.stat().st_ino == self._inode):
                    # The file was moved or removed. It gets what its WAL holds, which must not reach a new file.
                    with suppress(sqlite3.DatabaseError):
                        database.pragma(self._open[0], "wal_checkpoint(TRUNCATE)")
                    self.close()
                yield self._open or self._connect()
        except database.ArchiveUnavailable:
            self.close()
            raise

    def _connect(self) -> tuple[sqlite3.Connection, Space]:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        db = sqlite3.connect(self.path, database.BUSY_SECONDS, isolation_level=None, check_same_thread=False)
        try:
            if not database.has_tables(db, self.path):
                db.execute(f"PRAGMA page_size = {page_size_for(self.max_bytes)}")
                db.execute("PRAGMA auto_vacuum = INCREMENTAL")
            for setting in ("journal_mode = WAL", "synchronous = NORMAL", "wal_autocheckpoint = 0"):
                db.execute(f"PRAGMA {setting}").fetchall()
            # Some builds of SQLite would write zeros over every evicted page, and savepoints to a temporary file.
            db.executescript("PRAGMA secure_delete = FAST; PRAGMA temp_store = MEMORY")
            space = Space(db, self.path, self.max_bytes)
            with _writing(db, space):
                if not database.has_tables(db, self.path):
                    for statement in database.TABLES:
                        db.execute(statement)
                    db.execute(f"PRAGMA application_id = {database.APPLICATION_ID}")
                    db.execute(f"PRAGMA user_version = {database.FORMAT}")
                if self._observer:
                    self._observer.prepare(db, self.max_bytes)
            _fit(db, space)
            self._open, self._inode = (db, space), self.path.stat().st_ino
        except BaseException:
            db.close()
            raise
        return self._open


@contextmanager
def _writing(db: sqlite3.Connection, space: Space) -> Iterator[None]:
    space.require_empty_wal()
    with db:
        db.execute("BEGIN IMMEDIATE")
        yield


def _verdict(db: sqlite3.Connection, row: _Row) -> bool | None:
    """Whether the rollout fitted when it came before, or `None` if it is new."""
    if seen := db.execute("SELECT fitted FROM last_batch WHERE digest = ?", (row.digest,)).fetchone():
        return bool(seen[0])
    return True if db.execute("SELECT 1 FROM rollouts WHERE id = ?", (row.rollout.id,)).fetchone() else None


def _fit(db: sqlite3.Connection, space: Space, spare: int = 0) -> None:
    """Come within the capacity, with `spare` bytes left. This may take many transactions, to keep the WAL short."""
    while space.used() + spare > space.capacity and db.execute("SELECT 1 FROM rollouts").fetchone():
        with _writing(db, space):
            _make_room(db, space, spare, space.step)
    while space.can_shrink(spare):
        with _writing(db, space):
            space.shrink(spare)
    space.empty_wal()


def _make_room(db: sqlite3.Connection, space: Space, size: int, most_written: float = math.inf) -> int:
    """Evict the oldest rollouts until `size` more bytes fit. Returns about how many bytes that wrote."""
    written = 0
    while written < most_written and space.used() + size > space.capacity:
        (number,) = db.execute("SELECT min(number) FROM rollouts").fetchone()
        if number is None:
            break
        terms, names = index.terms_of(heading_of(db, number)), list(scores_of(db, number))
        index.withdraw(db, terms, None, Place(0, number))
        _unrank(db, number, terms, names)
        db.execute("DELETE FROM scores WHERE number = ?", (number,))
        db.execute("DELETE FROM rollouts WHERE number = ?", (number,))
        written += len(terms) * (1 + len(names)) * space.page_size
    return written


def _unrank(db: sqlite3.Connection, number: int, terms: set[index.Term], names: Sequence[str]) -> None:
    for name in names:
        (rank,) = db.execute("SELECT mean FROM scores WHERE number = ? AND name = ?", (number, name)).fetchone()
        index.withdraw(db, terms, name, Place(rank, number))


def _check_scores(heading: Heading, before: Scores, scores: Scores) -> None:
    if not heading.samples:
        raise InvalidRequest(f"the rollout {heading.id} failed, so it has no samples to score")
    if len({*before, *scores}) > MAX_SCORES:
        raise InvalidRequest(f"a rollout can have {MAX_SCORES} scores at most")
    for name, numbers in scores.items():
        if len(numbers) != len(heading.samples):
            raise InvalidRequest(f"{name}: {len(numbers)} numbers for {len(heading.samples)} samples", name)
        if not all(map(math.isfinite, numbers)):
            raise InvalidRequest(f"{name}: every number must be finite", name)
