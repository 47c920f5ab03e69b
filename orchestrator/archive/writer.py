"""Adds rollouts and scores to the archive, and evicts the oldest. One thread of the leading coordinator does this."""

import sqlite3
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from orchestrator.archive import database, health, rows
from orchestrator.archive.episodes import EndedEpisode
from orchestrator.archive.eviction import make_room
from orchestrator.archive.records import EndedRollout
from orchestrator.archive.rows import Row
from orchestrator.archive.scoring import Scoring, score
from orchestrator.archive.space import Space, page_size_for
from orchestrator.errors import Conflict, InvalidRequest, NotFound, RegattaError

_HAS_ROWS = "SELECT 1 FROM rollouts UNION ALL SELECT 1 FROM released LIMIT 1"


class Usage(NamedTuple):
    bytes: int
    rollouts: int


class Writer:
    """It opens the file at its first call, and again after any fault, so it recovers once the cause has gone.

    What a method has written is synced to the disk when it returns.
    Every method may raise `ArchiveUnavailable`, and may then be called again with the same arguments.
    """

    def __init__(self, path: Path, max_bytes: int, *, is_strict: bool = True) -> None:
        self.path, self.max_bytes, self._is_strict = path, max_bytes, is_strict
        self._open: tuple[sqlite3.Connection, Space] | None = None
        self._inode = 0

    def add(self, batch: Sequence[EndedRollout | EndedEpisode]) -> list[str]:
        """Archive rollouts and episodes, and return the `task` of each that is too large even without its tokens.

        A rollout that has been continued replaces its row, and keeps that row's place and scores.
        The last batch may be sent again, whole or with more after it. That changes nothing and gives the same answer.
        """
        with self._opened() as (_, space):
            space.heed_free_disk()
        left, too_large = deque(Row.of(rollout, space.largest) for rollout in batch), []
        while left:
            self._clear_room_for(left[0])
            with self._transaction() as (db, space):
                if len(left) == len(batch):
                    digests = ",".join(str(row.digest) for row in left)
                    db.execute(f"DELETE FROM last_batch WHERE digest NOT IN ({digests})")
                written, step = 0, space.step
                while True:
                    row = left.popleft()
                    fitted, size = rows.add(db, space, row)
                    written += size
                    if not fitted:
                        too_large.append(batch[-1 - len(left)].task)
                    if not left or written + left[0].size > step:
                        break
        return too_large

    def add_scores(self, batch: Sequence[Scoring]) -> list[RegattaError | None]:
        """Record all of each call's scores or none, and return why not. A name that is there already is replaced.

        Many calls share a transaction, and so a sync of the disk.
        """
        refusals: list[RegattaError | None] = []
        while len(refusals) < len(batch):
            with self._transaction() as (db, space):
                pages = space.step // space.page_size
                while len(refusals) < len(batch) and pages > 0:
                    try:
                        pages -= score(db, batch[len(refusals)])
                        refusals.append(None)
                    except (NotFound, InvalidRequest, Conflict) as refusal:
                        refusals.append(refusal)
        return refusals

    def usage(self) -> Usage:
        with self.connection() as db:
            db.execute("PRAGMA shrink_memory")  # Cached pages would hide a file that has been damaged meanwhile.
            # Only the oldest rows are ever evicted, so the numbers have no gaps.
            (count,) = db.execute(
                "SELECT (SELECT max(number) FROM rollouts) - (SELECT min(number) FROM rollouts) + 1 - count "
                "FROM other_rows"
            ).fetchone()
            return Usage(database.disk_bytes(self.path), count or 0)

    def tidy(self) -> None:
        """Empty the WAL while there is nothing to write, so that the files take no more than they hold."""
        with self._opened() as (db, _):
            if database.file_bytes(self.path, "-wal"):
                db.execute("PRAGMA busy_timeout = 0")  # A reader only puts this off until the next call.
                database.pragma(db, "wal_checkpoint(TRUNCATE)")
                db.execute(f"PRAGMA busy_timeout = {round(1000 * database.BUSY_SECONDS)}")

    @contextmanager
    def connection(self) -> Iterator[sqlite3.Connection]:
        """The open file, for reading."""
        with self._opened() as (db, _):
            yield db

    def close(self) -> None:
        if self._open:
            self._open[0].close()
            self._open = None

    def _clear_room_for(self, row: Row) -> None:
        """A rollout that is larger than a step overfills the WAL, so the database gives up that much beforehand."""
        with self._opened() as (db, space):
            if space.step < row.size <= space.largest and rows.verdict(db, row) is None:
                spare = 2 * row.size - space.step
                _fit(db, space, spare)
                space.require_room_in_wal(spare)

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
            for setting in ("journal_mode = WAL", "synchronous = FULL", "wal_autocheckpoint = 0"):
                db.execute(f"PRAGMA {setting}").fetchall()
            # Some builds of SQLite would write zeros over every evicted page, and savepoints to a temporary file.
            db.executescript("PRAGMA secure_delete = FAST; PRAGMA temp_store = MEMORY")
            space = Space(db, self.path, self.max_bytes, is_strict=self._is_strict)
            with _writing(db, space):
                database.migrate(db)
                health.prepare(db, self.max_bytes)
            _fit(db, space)
            self._open, self._inode = (db, space), self.path.stat().st_ino
        except BaseException:
            db.close()
            raise
        return self._open


@contextmanager
def _writing(db: sqlite3.Connection, space: Space) -> Iterator[None]:
    space.require_room_in_wal()
    with db:
        db.execute("BEGIN IMMEDIATE")
        yield


def _fit(db: sqlite3.Connection, space: Space, spare: int = 0) -> None:
    """Come within the capacity, with `spare` bytes left. This may take many transactions, to keep the WAL short."""
    while space.used() + spare > space.capacity and db.execute(_HAS_ROWS).fetchone():
        with _writing(db, space):
            make_room(db, space, spare, space.step)
    while space.can_shrink(spare):
        with _writing(db, space):
            space.shrink(spare)
    space.empty_wal()
