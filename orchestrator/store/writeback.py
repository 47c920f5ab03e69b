"""Sends a large file to the disk a window at a time.

Redis syncs every write, often to the same disk. One flush of gigabytes would stall it for longer than a worker's lease.
"""

import ctypes
import errno
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import BinaryIO, Self

WINDOW = 16 << 20
MAX_WINDOWS = 32
"""A writer waits once it is this many windows ahead of the disk, before the kernel starts to flush them all at once."""
_WRITE_AND_WAIT = 1 | 2 | 4  # These are the flags WAIT_BEFORE, WRITE and WAIT_AFTER of sync_file_range.


class PacedWriter:
    """Writes to a file while a thread writes it back. Up to `MAX_WINDOWS` are left for whoever syncs it afterwards."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._size = self._queued = 0
        self._windows: deque[Future[None]] = deque()
        self._thread = ThreadPoolExecutor(1, "writeback")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        self.stop()
        for window in self._windows if kind is None else ():
            if not window.cancelled():
                window.result()  # The kernel may report a failed write only once.

    def write(self, piece: bytes | bytearray | memoryview) -> None:
        self._size += self._file.write(piece)
        while self._size - self._queued >= WINDOW:
            self._windows.append(self._thread.submit(_write_window, self._file.fileno(), self._queued))
            self._queued += WINDOW
            if len(self._windows) > MAX_WINDOWS:
                self._windows.popleft().result()

    def stop(self) -> None:
        self._thread.shutdown(cancel_futures=True)


def sync_paced(descriptor: int) -> None:
    """Do what `os.fsync` does, with one window under way at a time."""
    write_back(descriptor)
    os.fsync(descriptor)


def write_back(descriptor: int) -> None:
    """Send all but the end of a file to the disk, without the promise of a sync."""
    for start in range(0, os.fstat(descriptor).st_size - WINDOW, WINDOW):
        _write_window(descriptor, start)


def _write_window(descriptor: int, start: int) -> None:
    failed = _sync_file_range()(descriptor, ctypes.c_int64(start), ctypes.c_int64(WINDOW), _WRITE_AND_WAIT)
    if failed and (code := ctypes.get_errno()) != errno.ENOSYS:
        raise OSError(code, os.strerror(code))


@cache
def _sync_file_range() -> Callable[..., int]:
    return getattr(ctypes.CDLL(None, use_errno=True), "sync_file_range", lambda *_: 0)  # Only Linux has this call.
