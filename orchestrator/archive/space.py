"""Keeps the archive's files within a number of bytes.

SQLite writes a transaction to its write-ahead log (WAL) first, and a checkpoint later copies that into the database.
The bound is therefore shared out between the database, the WAL and the WAL's index.
"""

import logging
import shutil
import sqlite3
from functools import cache
from pathlib import Path

from orchestrator.archive.database import ArchiveUnavailable, file_bytes, pragma

_WAL_INDEX_BYTES = 2**15
_WAL_BYTES_PER_INDEX = 2**22
"""The WAL's index takes another `_WAL_INDEX_BYTES` for about 4,000 pages, which hold at least this much."""
_MOST_WAL_BYTES = 2**25
_MAP_BYTES_PER_PAGE = 5
"""SQLite's pointer map, by which it can shrink a file, has this much for every page."""
DISK_RESERVE = 2**29
"""The archive leaves this much of its disk free. Redis may be there too, and the fleet stops if that cannot write."""
LEAST_ROOM = 2**24
"""The archive may grow to this size however little is free."""
LEAST_DEFAULT = 2**30

_warn_once = cache(logging.getLogger(__name__).warning)


def default_bound(path: Path) -> int:
    """A quarter of the disk space that the archive could have. It never evicts what the archive holds already."""
    folder = next(folder for folder in path.absolute().parents if folder.exists())
    held = file_bytes(path, "")
    beside = _MOST_WAL_BYTES + _index_bytes(_MOST_WAL_BYTES)
    return max((shutil.disk_usage(folder).free + held) // 4, held + beside, LEAST_DEFAULT)


def _index_bytes(wal_bytes: int) -> int:
    return _WAL_INDEX_BYTES * (1 + wal_bytes // _WAL_BYTES_PER_INDEX)


def page_size_for(max_bytes: int) -> int:
    """Every table takes at least a page, which matters in a small archive."""
    return 4096 if max_bytes >= 2**24 else 1024


class Space:
    def __init__(self, db: sqlite3.Connection, path: Path, max_bytes: int, *, is_strict: bool = True) -> None:
        """Unless the bound `is_strict`, the WAL may pass it while another program reads, as in a backup."""
        self._db, self._path, self._is_strict = db, path, is_strict
        self._is_held = False
        """Whether a reader prevented the last checkpoint."""
        self.page_size = pragma(db, "page_size")
        wal_bytes = min(max_bytes // (8 if max_bytes >= 2**20 else 4), _MOST_WAL_BYTES)
        self.capacity = self._full_capacity = max(max_bytes - wal_bytes - _index_bytes(wal_bytes), max_bytes // 2)
        """The most bytes in the database itself. Below 128 KiB, keeping some rollouts comes before the bound."""
        self.largest = self._full_largest = min(max_bytes // 4, db.getlimit(sqlite3.SQLITE_LIMIT_LENGTH) // 2)
        """The most bytes in one rollout. While it is written it takes room twice, in the WAL and in the database."""
        self._step = max(wal_bytes // 4, self.page_size)
        self.max_bytes = max_bytes

    @property
    def step(self) -> int:
        """About how much a transaction may write, and how long the WAL may be when it begins.

        A file that is far above a lowered bound would take hours to shrink in that bound's small steps.
        """
        excess = file_bytes(self._path, "") - self.max_bytes
        return max(self._step, min(excess // 64, _MOST_WAL_BYTES // 4))

    def heed_free_disk(self) -> None:
        """Lower the capacity to what the disk can spare, but not below the database's present size."""
        spare = max(shutil.disk_usage(self._path).free - DISK_RESERVE, 0)
        room = max(pragma(self._db, "page_count") * self.page_size + spare, LEAST_ROOM)
        if room < self._full_capacity:
            _warn_once("the disk of %s is short of space, so the archive stays below --archive-bytes", self._path)
        self.capacity, self.largest = min(room, self._full_capacity), min(room // 4, self._full_largest)

    def used(self) -> int:
        """The size that the database would have without its free pages, and the pages that keep track of those."""
        free = pragma(self._db, "freelist_count")
        map_pages = free // (self.page_size // _MAP_BYTES_PER_PAGE)
        return (pragma(self._db, "page_count") - free - map_pages) * self.page_size

    def can_shrink(self, spare: int) -> bool:
        is_too_large = pragma(self._db, "page_count") * self.page_size + spare > self.capacity
        return is_too_large and pragma(self._db, "freelist_count") > 0

    def shrink(self, spare: int) -> None:
        """Give up to a step of free pages back to the disk, until the file is `spare` bytes below the capacity."""
        for _ in range(self.step // self.page_size):
            if not self.can_shrink(spare):
                return
            self._db.execute("PRAGMA incremental_vacuum(1)").fetchall()

    def empty_wal(self, spare: int = 0) -> bool:
        """Make a checkpoint if one is due, between two transactions. Returns False if a reader prevents it."""
        if file_bytes(self._path, "-wal") <= self.step and file_bytes(self._path, "") + spare <= self.capacity:
            return True
        if self._is_held:  # A passive checkpoint shows without waiting whether the reader is still there.
            _, written, copied = self._db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()
            if copied < written and self._has_room_in_wal(spare):
                return False
        self._is_held = bool(pragma(self._db, "wal_checkpoint(TRUNCATE)"))
        return not self._is_held

    def require_room_in_wal(self, spare: int = 0) -> None:
        if not (self.empty_wal(spare) or self._has_room_in_wal(spare)):
            limit = "exceed --archive-bytes" if self._is_strict else "fill its disk"
            raise ArchiveUnavailable(
                f"another program holds a transaction open on the archive {self._path}, "
                f"so writing more would {limit}; close that program"
            )

    def _has_room_in_wal(self, spare: int) -> bool:
        """A transaction may write a few steps. It takes that room in the WAL, and later in the database too."""
        more = spare + 4 * self.step
        wal = file_bytes(self._path, "-wal") + more
        database = max(file_bytes(self._path, ""), pragma(self._db, "page_count") * self.page_size) + more
        is_within = not self._is_strict or database + wal + _index_bytes(wal) <= self.max_bytes
        return is_within and shutil.disk_usage(self._path).free - DISK_RESERVE > wal + more
