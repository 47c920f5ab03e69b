"""Computes a version's SHA-256. That is the slowest part of an update, so it runs in parallel with the rest."""

import hashlib
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Self

from orchestrator.protocol.progress import Meter

_READ_BYTES = 1 << 20
"""A piece of this size stays in the processor's cache between being read and being hashed."""


class Checksum:
    """Hashes some bytes on a thread of its own. Leaving its `with` block stops that."""

    def __init__(self) -> None:
        self._stopped = threading.Event()
        self._result: Future[str] = Future()
        self._hashed = 0
        self._thread: threading.Thread | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        self._stopped.set()
        if self._thread:
            self._thread.join()  # The caller is about to close the files that it reads.

    @property
    def started(self) -> bool:
        return self._thread is not None

    def start(self, pieces: Iterator[memoryview]) -> None:
        # Unlike an executor's thread, a daemon cannot keep the process from exiting while a file system hangs.
        self._thread = threading.Thread(target=self._hash, args=(pieces,), name="checksum", daemon=True)
        self._thread.start()

    def follow(self, path: Path, size: int) -> None:
        """Start on a file that is still being written, and will have `size` bytes. The writer never waits for it."""
        file = path.open("rb", buffering=0)

        def pieces() -> Iterator[memoryview]:
            with file:
                offset, buffer = 0, memoryview(bytearray(_READ_BYTES))
                while offset < size:
                    if length := os.preadv(file.fileno(), [buffer], offset):
                        offset += length
                        yield buffer[:length]
                    elif self._stopped.wait(0.001):
                        return

        self.start(pieces())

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
                if self._stopped.is_set():
                    break
                digest.update(piece)
                self._hashed += len(piece)
        except Exception as error:
            self._result.set_exception(error)
        else:
            self._result.set_result(digest.hexdigest())
