"""An operation's read of weights, which may be slow or may never return."""

import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Generic, TypeVar

from orchestrator.coordinator.leader import POLL_INTERVAL
from orchestrator.errors import DeadlineExceeded
from orchestrator.protocol.progress import Meter

T = TypeVar("T")

_MARGIN = 0.15
"""A read is given up this many seconds before the deadline, at which maintenance would end it without its cause."""


def ms_since(start: float) -> float:
    return round((time.monotonic() - start) * 1000, 3)


class Read(Generic[T]):
    """Runs on a thread of its own, so that a read that blocks holds up no later update."""

    def __init__(self, source: Path, meter: Meter, seconds_left: Callable[[], float], work: Callable[[], T]) -> None:
        self.meter = meter
        self.elapsed_ms = 0.0
        self._seconds_left = seconds_left
        self._source = source
        thread = ThreadPoolExecutor(1, "read")
        self._result = thread.submit(self._timed, work)
        thread.shutdown(wait=False)

    def has_ended(self) -> bool:
        """Return whether the read has succeeded. If it has failed, raise its error."""
        if self._result.done():
            self._result.result()
            return True
        return False

    def result(self, early: "Future[T] | None" = None) -> T:
        """Wait for the result, or for an `early` one. At the operation's deadline the thread is left behind."""
        futures = [self._result] if early is None else [self._result, early]
        while not wait(futures, POLL_INTERVAL, FIRST_COMPLETED).done:
            if self._seconds_left() < _MARGIN:
                progress = self.meter.read()
                raise DeadlineExceeded(
                    f"the {progress.subject} timed out while reading {self._source} ({progress.detail}), "
                    "and did not take effect"
                )
        return next(future for future in futures if future.done()).result()

    def _timed(self, work: Callable[[], T]) -> T:
        start = time.monotonic()
        value = work()
        self.elapsed_ms = ms_since(start)
        return value
