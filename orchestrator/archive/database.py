"""The archive's file: where it lies, its tables, its format number and its errors."""

import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

from orchestrator.errors import Unavailable

FORMAT = 4
APPLICATION_ID = int.from_bytes(b"Rgta")
BUSY_SECONDS = 2.0
"""How long a connection waits for a lock that another one holds."""

_FORMAT_1 = (
    # `number` counts the rollouts as they are archived, and is never used again. records.py packs the rest.
    """CREATE TABLE rollouts (
        number INTEGER PRIMARY KEY AUTOINCREMENT,
        id TEXT NOT NULL UNIQUE,
        heading TEXT NOT NULL,
        settings TEXT NOT NULL,
        columns BLOB NOT NULL
    )""",
    # `numbers` is a float64 for each sample.
    """CREATE TABLE scores (
        number INTEGER NOT NULL,
        name TEXT NOT NULL,
        mean REAL NOT NULL,
        numbers BLOB NOT NULL,
        PRIMARY KEY (number, name)
    ) WITHOUT ROWID""",
    # index.py describes these lists.
    """CREATE TABLE postings (
        list INTEGER NOT NULL,
        rank REAL NOT NULL,
        number INTEGER NOT NULL,
        PRIMARY KEY (list, rank, number)
    ) WITHOUT ROWID""",
    # These are digests of the rollouts in the last batch, which comes again if its sender died before acknowledging it.
    "CREATE TABLE last_batch (digest INTEGER PRIMARY KEY, fitted INTEGER NOT NULL)",
)
_FORMAT_2 = (
    # These are the rollouts that still have their tokens, in the order of eviction. `start` adds up the earlier sizes.
    "CREATE TABLE tokens (start INTEGER PRIMARY KEY, size INTEGER NOT NULL, number INTEGER NOT NULL UNIQUE)",
    """INSERT INTO tokens SELECT sum(size) OVER (ORDER BY number) - size, size, number
        FROM (SELECT number, length(settings) + length(columns) AS size FROM rollouts)""",
    # Of an episode's turns, only one `counts` towards the policy's health.
    "ALTER TABLE scores ADD COLUMN counts INTEGER NOT NULL DEFAULT 1",
)
_FORMAT_3 = (
    # prefixes.py describes the blocks of prompts and of turns' samples.
    "CREATE TABLE blocks (id INTEGER PRIMARY KEY, parent INTEGER NOT NULL, digest INTEGER NOT NULL, ids BLOB NOT NULL)",
    "CREATE INDEX blocks_by_parent ON blocks (parent, digest)",
    """CREATE TABLE shared_samples (
        number INTEGER NOT NULL,
        place INTEGER NOT NULL,
        block INTEGER NOT NULL,
        PRIMARY KEY (number, place)
    ) WITHOUT ROWID""",
    "CREATE INDEX shared_samples_by_block ON shared_samples (block)",
    "CREATE TABLE released (block INTEGER PRIMARY KEY)",
    "ALTER TABLE tokens ADD COLUMN block INTEGER",
    "CREATE INDEX tokens_by_block ON tokens (block) WHERE block IS NOT NULL",
    # groups.py describes the tallies. `numbers` is JSON.
    """CREATE TABLE tallies (
        group_id TEXT NOT NULL,
        name TEXT NOT NULL,
        number INTEGER NOT NULL,
        numbers TEXT NOT NULL,
        PRIMARY KEY (group_id, name)
    ) WITHOUT ROWID""",
    "CREATE INDEX tallies_by_number ON tallies (number)",
    # Episodes and their groups have rows in `rollouts` too, so that one index lists and one rule evicts them all.
    # Their ids there are blobs, and this counts them.
    "CREATE TABLE other_rows AS SELECT 0 AS count",
    """CREATE TRIGGER other_row_added AFTER INSERT ON rollouts WHEN typeof(new.id) = 'blob'
        BEGIN UPDATE other_rows SET count = count + 1; END""",
    """CREATE TRIGGER other_row_removed AFTER DELETE ON rollouts WHEN typeof(old.id) = 'blob'
        BEGIN UPDATE other_rows SET count = count - 1; END""",
)
_FORMAT_4 = ()
"""The tables are the same, but settings and episodes' logs may have routed experts, and headings a prompt's digest."""
_MIGRATIONS = (_FORMAT_1, _FORMAT_2, _FORMAT_3, _FORMAT_4)
"""Each makes its format from the one before. A reader needs none of them, so it can read a file of any format."""

_ADVICE = "move its folder away to begin a new archive"
_NEEDS_ACCESS = "this user must be allowed to read and write its folder and the files there"
_REMEDIES = {
    sqlite3.SQLITE_BUSY: "close the other program that is writing to it",
    sqlite3.SQLITE_FULL: "free some space on its disk",
    sqlite3.SQLITE_READONLY: _NEEDS_ACCESS,
    sqlite3.SQLITE_CANTOPEN: _NEEDS_ACCESS,
}


class ArchiveUnavailable(Unavailable):
    """The archive's file is damaged, too new, locked, or on a disk that fails."""


class _BadRow(sqlite3.DatabaseError):
    """SQLite has no checksums, so it does not notice all damage."""

    sqlite_errorcode = sqlite3.SQLITE_CORRUPT


def archive_path(data_dir: Path) -> Path:
    return data_dir / "archive" / "rollouts.sqlite3"


def disk_bytes(path: Path) -> int:
    """The size of the archive's file, and of the two that SQLite keeps beside it."""
    return sum(file_bytes(path, suffix) for suffix in ("", "-wal", "-shm"))


def is_there(path: Path) -> bool:
    with naming_faults(path):
        return file_bytes(path, "") > 0


def file_bytes(path: Path, suffix: str) -> int:
    try:
        return path.with_name(path.name + suffix).stat().st_size
    except (FileNotFoundError, NotADirectoryError):
        return 0


def pragma(db: sqlite3.Connection, name: str) -> int:
    value: int = db.execute(f"PRAGMA {name}").fetchone()[0]
    return value


def has_tables(db: sqlite3.Connection, path: Path) -> bool:
    """Return False for a new file, and refuse one that this release cannot read."""
    application, found, tables = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if not (application or found or tables):
        return False
    if application == APPLICATION_ID and 1 <= found <= FORMAT:
        return True
    if found > FORMAT:
        raise ArchiveUnavailable(
            f"the archive {path} has format {found}, and this Regatta reads up to {FORMAT}; "
            f"upgrade regatta-rl, or {_ADVICE}"
        )
    raise ArchiveUnavailable(f"{path} is another program's database; {_ADVICE}")


def migrate(db: sqlite3.Connection) -> None:
    """Bring a new or older file to this release's format, inside the caller's transaction."""
    if (found := pragma(db, "user_version")) < FORMAT:
        for statement in chain(*_MIGRATIONS[found:]):
            db.execute(statement)
        db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        db.execute(f"PRAGMA user_version = {FORMAT}")


@contextmanager
def naming_faults(path: Path) -> Iterator[None]:
    """Turn the errors of SQLite and of the disk into `ArchiveUnavailable`."""
    try:
        yield
    except (sqlite3.DatabaseError, OSError, UnicodeDecodeError) as error:
        # An error that has no code and is not the disk's is about text in the file that cannot be decoded.
        usual = sqlite3.SQLITE_IOERR if isinstance(error, OSError) else sqlite3.SQLITE_CORRUPT
        code = sqlite3.SQLITE_CANTOPEN if isinstance(error, PermissionError) else usual
        code = getattr(error, "sqlite_errorcode", code) & 0xFF
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            cause = str(error).partition(" with text ")[0]  # The rest would quote a row, which may hold a prompt.
            raise ArchiveUnavailable(f"the archive {path} is damaged ({cause}); {_ADVICE}") from error
        remedy = _REMEDIES.get(code, "check that its disk works and has free space")
        raise ArchiveUnavailable(f"the archive {path} cannot be used ({error}); {remedy}") from error


@contextmanager
def unpacking() -> Iterator[None]:
    """A row that is missing or makes no sense is damage too."""
    try:
        yield
    except (TypeError, ValueError, LookupError, ArithmeticError, zlib.error) as error:
        raise _BadRow("a row cannot be read") from error
