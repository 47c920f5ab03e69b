"""Computes a version's SHA-256. That is the slowest part of an update, so it runs in parallel with the rest."""

import hashlib
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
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
        self._hashed = 0
        self._thread = ThreadPoolExecutor(1, "checksum")
        self._result = self._thread.submit(self._hash, pieces)

    def close(self) -> None:
        self._is_closed = True
        self._thread.shutdown()  # The caller is about to close the files that it reads.

    def result(self, meter: Meter, size: int) -> str:
        meter.begin("computing the checksum", size, counted := self._hashed)
        while not wait([self._result], 0.1).done:
            before, counted = counted, self._hashed
            meter.advance(counted - before)
        return self._result.result()

    def _hash(self, pieces: Iterator[memoryview]) -> str:
        digest = hashlib.sha256()
        for piece in pieces:
            if self._is_closed:
                break
            digest.update(piece)
            self._hashed += len(piece)
        return digest.hexdigest()
