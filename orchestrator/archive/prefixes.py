"""Stores once what several prompts begin with, as the turns of an episode or a session do.

Prompts are cut into blocks of equal size, which form a tree: a block's parent is the block before it. A rollout names
its prompt's last whole block, and keeps only the rest in its own row. A block stays while any rollout needs it.

A long turn's sample is a block too, without a parent. The turn and its episode both name it, so either may go first.
"""

import sqlite3
from collections.abc import Sequence
from itertools import pairwise

from xxhash import xxh3_64_intdigest

from orchestrator.archive.database import pragma
from orchestrator.protocol.columns import ID

BLOCK_IDS = 240
"""With its row's header a block takes just under 1 KiB, so blocks fill a page of any size."""
BLOCK_BYTES = BLOCK_IDS * ID.itemsize
BLOCK_OVERHEAD = 96
"""The most bytes that a block takes besides its ids."""
LEAST_SAMPLE_BYTES = 1024
"""A shorter sample is not worth a block."""
ROOT = 0

_FIRST_FORMAT = 3
_TRIM_BLOCKS = 8
_IS_NEEDED = """EXISTS (SELECT 1 FROM blocks WHERE parent = :id) OR EXISTS (SELECT 1 FROM tokens WHERE block = :id)
    OR EXISTS (SELECT 1 FROM shared_samples WHERE block = :id)"""


def store(db: sqlite3.Connection, prefix: bytes) -> tuple[int | None, int]:
    """Return the last block of a prefix of whole blocks, and about how many bytes were new."""
    return _store_chain(db, [prefix[start : start + BLOCK_BYTES] for start in range(0, len(prefix), BLOCK_BYTES)])


def store_samples(db: sqlite3.Connection, number: int, samples: Sequence[bytes]) -> int:
    """Give a row its shared samples, and return about how many bytes were new."""
    stored = [_store_chain(db, [sample]) for sample in samples]
    rows = [(number, place, block) for place, (block, _) in enumerate(stored)]
    db.executemany("INSERT INTO shared_samples VALUES (?, ?, ?)", rows)
    return sum(size for _, size in stored)


def _store_chain(db: sqlite3.Connection, pieces: list[bytes]) -> tuple[int | None, int]:
    last, known = ROOT, 0
    # The ids themselves are compared, because a caller can choose two blocks with one digest.
    child = "SELECT id FROM blocks WHERE parent = ? AND digest = ? AND ids = ?"
    for ids in pieces:
        if not (found := db.execute(child, (last, _digest(ids), ids)).fetchone()):
            break
        last, known = found[0], known + 1
    if known < len(pieces):
        (free,) = db.execute("SELECT coalesce(max(id), 0) + 1 FROM blocks").fetchone()
        chain = [last, *range(free, free + len(pieces) - known)]
        links = zip(pairwise(chain), pieces[known:], strict=True)
        rows = [(own, parent, _digest(ids), ids) for (parent, own), ids in links]
        db.executemany("INSERT INTO blocks VALUES (?, ?, ?, ?)", rows)
        last = chain[-1]
    return last or None, sum(len(piece) + BLOCK_OVERHEAD for piece in pieces[known:])


def read(db: sqlite3.Connection, number: int, blocks: int) -> bytes:
    """Return the last so many blocks of a rollout's prompt. A row from an earlier format has none."""
    if not blocks or pragma(db, "user_version") < _FIRST_FORMAT:
        return b""
    rows = db.execute(
        """WITH RECURSIVE path (parent, ids) AS (
            SELECT parent, ids FROM blocks WHERE id = (SELECT block FROM tokens WHERE number = ?)
            UNION ALL SELECT blocks.parent, blocks.ids FROM blocks JOIN path ON blocks.id = path.parent LIMIT ?
        ) SELECT ids FROM path""",
        (number, blocks),
    ).fetchall()
    return b"".join(ids for (ids,) in reversed(rows))


def read_samples(db: sqlite3.Connection, number: int) -> list[bytes]:
    if pragma(db, "user_version") < _FIRST_FORMAT:
        return []
    query = "SELECT ids FROM shared_samples JOIN blocks ON id = block WHERE number = ? ORDER BY place"
    return [sample for (sample,) in db.execute(query, (number,))]


def release(db: sqlite3.Connection, number: int) -> None:
    """Note that a rollout's tokens are about to go. `trim` frees its blocks, in steps that keep the WAL short."""
    db.execute("INSERT OR IGNORE INTO released SELECT block FROM tokens WHERE number = ? AND block", (number,))
    db.execute("INSERT OR IGNORE INTO released SELECT block FROM shared_samples WHERE number = ?", (number,))
    db.execute("DELETE FROM shared_samples WHERE number = ?", (number,))


def trim(db: sqlite3.Connection) -> bool:
    """Delete a few blocks that no rollout needs any more. Returns False if there was nothing left to look at."""
    (block,) = db.execute("SELECT min(block) FROM released").fetchone()
    if block is None:
        return False
    db.execute("DELETE FROM released WHERE block = ?", (block,))
    unneeded = f"SELECT parent FROM blocks WHERE id = :id AND NOT ({_IS_NEEDED})"
    for _ in range(_TRIM_BLOCKS):
        if not (found := db.execute(unneeded, {"id": block}).fetchone()):
            return True
        db.execute("DELETE FROM blocks WHERE id = ?", (block,))
        (block,) = found
    db.execute("INSERT OR IGNORE INTO released VALUES (?)", (block,))
    return True


def _digest(ids: bytes) -> int:
    return xxh3_64_intdigest(ids) >> 33
