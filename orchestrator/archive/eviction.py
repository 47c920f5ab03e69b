"""Makes room in the archive. The oldest tokens go first, so that headings and scores stay much longer."""

import math
import sqlite3

from orchestrator.archive import index, prefixes
from orchestrator.archive.index import Place
from orchestrator.archive.reader import heading_of
from orchestrator.archive.records import EVICTED
from orchestrator.archive.space import Space

TOKENS_SHARE = 1 / 4
"""Tokens keep this much of the capacity. Below it, whole rollouts go instead, or no new sample could be read."""
_PAGES_PER_ROW = 6
"""About how many pages it changes to rewrite a row."""
_PAGES_PER_TRIM = 4

_END = "coalesce((SELECT start + size FROM tokens ORDER BY start DESC LIMIT 1), 0)"


def queue_tokens(db: sqlite3.Connection, number: int, size: int, block: int | None) -> None:
    """Make a row's tokens the last to be evicted."""
    db.execute(f"INSERT INTO tokens VALUES ({_END}, ?, ?, ?)", (size, number, block))


def make_room(db: sqlite3.Connection, space: Space, size: int, most_written: float = math.inf) -> int:
    """Evict until `size` more bytes fit. Returns about how many bytes that wrote."""
    pages = 0
    while pages * space.page_size < most_written and space.used() + size > space.capacity:
        if prefixes.trim(db):
            pages += _PAGES_PER_TRIM
            continue
        oldest = db.execute(f"SELECT number, {_END} - start FROM tokens ORDER BY start LIMIT 1").fetchone()
        if oldest and oldest[1] + size > TOKENS_SHARE * space.capacity:
            _evict_tokens(db, oldest[0])
            pages += _PAGES_PER_ROW
            continue
        (number,) = db.execute("SELECT min(number) FROM rollouts").fetchone()
        if number is None:
            break
        pages += remove(db, number)
    return pages * space.page_size


def remove(db: sqlite3.Connection, number: int) -> int:
    """Delete a rollout with its scores, and return the number of lists that it has left."""
    terms = index.terms_of(heading_of(db, number))
    ranks = [(None, 0), *db.execute("SELECT name, mean FROM scores WHERE number = ?", (number,))]
    for name, rank in ranks:
        index.withdraw(db, terms, name, Place(rank, number))
    prefixes.release(db, number)
    for table in ("scores", "tallies", "tokens", "rollouts"):
        db.execute(f"DELETE FROM {table} WHERE number = ?", (number,))
    return len(terms) * len(ranks)


def _evict_tokens(db: sqlite3.Connection, number: int) -> None:
    # SQLite merges half-empty pages after a DELETE, but not after an UPDATE.
    kept = db.execute("SELECT number, id, heading FROM rollouts WHERE number = ?", (number,)).fetchall()
    prefixes.release(db, number)
    for table in ("tokens", "rollouts"):
        db.execute(f"DELETE FROM {table} WHERE number = ?", (number,))
    db.executemany("INSERT INTO rollouts VALUES (?, ?, ?, ?, ?)", [(*row, *EVICTED) for row in kept])
