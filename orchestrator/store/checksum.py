"""Computes a version's SHA-256. That is the slowest part of an update, so it runs in parallel with the rest."""

import hashlib
import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from typing import BinaryIO

from orchestrator.protocol.progress import Meter

_READ_BYTES = 1 << 20
"""A piece of this size stays in the processor's cache between being read and being hashed."""


def growing(file: BinaryIO, size: int) -> Iterator[memoryview]:
    """Read a file that is still being written, and will have `size` bytes. A piece is empty if nothing has come."""
    offset, buffer = 0, memoryview(bytearray(_READ_BYTES))
    while offset < size:
        if not (length := os.preadv(file.fileno(), [buffer], offset)):
            time.sleep(0.001)
        offset += length
        yield buffer[:length]


class Checksum:
    """Hashes some bytes on a thread of its own, until they end or it is closed."""

    def __init__(self, pieces: Iterator[memoryview]) -> None:
        self._is_closed = False
        self._result: Future[str] = Future()
        self._hashed = 0
        # Unlike an executor's thread, a daemon cannot keep the process from exiting while a file system hangs.
        self._thread = threading.Thread(target=self._hash, args=(pieces,), name="checksum", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._is_closed = True
        self._thread.join()  # The caller is about to close the files that it reads.

    def result(self, meter: Meter, size: int) -> str:
        meter.begin("computing the checksum", size, counted := self._hashed)
        while not wait([self._result], 0.1).done:
            before, counted = counted, self._hashed
            meter.advance(counted - before)
        return self._result.result()

    def _hash(self, pieces: Iterator[memoryview]) -> None:
        digest = hashlib.sha256()
        try:
            for piece in pieces:
                if self._is_closed:
                    break
                digest.update(piece)
                self._hashed += len(piece)
        except Exception as error:
            self._result.set_exception(error)
        else:
            self._result.set_result(digest.hexdigest())
