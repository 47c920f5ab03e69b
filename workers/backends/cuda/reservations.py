"""How workers that share a GPU count each other.

The driver reports only the memory that is taken now. A worker that is still starting, or is asleep, will take more. So
each keeps a file with what it has reserved and what it holds, locked for as long as it lives.
"""

import fcntl
import os
import struct
import tempfile
import threading
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

_RECORD = struct.Struct("3q")


class Others(NamedTuple):
    """The other workers on a device. Their memory is in bytes."""

    workers: int
    still_to_take: int
    pools: int


class Reservation:
    def __init__(self, device_id: str) -> None:
        self.fixed = self.pool = self._held = 0
        self._folder = Path(tempfile.gettempdir(), f"regatta-gpus-{os.getuid()}")
        self._folder.mkdir(mode=0o700, exist_ok=True)
        self._device_id = device_id
        self._path = self._folder / f"{device_id}.{uuid.uuid4().hex}"
        self._writing = threading.RLock()
        with self.exclusive():
            self._file = self._path.open("wb", buffering=0)
            fcntl.flock(self._file, fcntl.LOCK_EX)
            weakref.finalize(self, self._file.close)
            self._save()

    @contextmanager
    def exclusive(self, name: str = "lock") -> Iterator[None]:
        """While one worker measures or takes memory in this block, no other does. Another name is another lock."""
        with (self._folder / name).open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def reserve(self, *, fixed: int, pool: int) -> None:
        self.fixed, self.pool = fixed, pool
        self._save()

    def hold(self, size: int, owner: object) -> None:
        """Count `size` bytes as held for as long as `owner` lives."""
        self._add_held(size)
        weakref.finalize(owner, self._add_held, -size).atexit = False

    def others(self) -> Others:
        """Call this inside `exclusive`. It also removes the files of workers that have gone."""
        workers = still_to_take = pools = 0
        for path in set(self._folder.glob("*.*")) - {self._path}:
            with suppress(FileNotFoundError), path.open("rb") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    if path.stem == self._device_id:
                        workers += 1
                        fixed, pool, held = _RECORD.unpack(file.read())
                        still_to_take, pools = still_to_take + max(fixed + pool - held, 0), pools + pool
                else:
                    path.unlink()
        return Others(workers, still_to_take, pools)

    def _add_held(self, size: int) -> None:
        with self._writing:
            self._held += size
            self._save()

    def _save(self) -> None:
        with self._writing:
            os.pwrite(self._file.fileno(), _RECORD.pack(self.fixed, self.pool, self._held), 0)
