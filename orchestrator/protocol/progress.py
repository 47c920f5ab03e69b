"""How far a long start, upload or update has got."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from orchestrator.errors import DeadlineExceeded
from orchestrator.logs import printable
from orchestrator.protocol.weights import Record

REPORT_INTERVAL = 0.5
LOG_INTERVAL = 3.0


class Progress(Record):
    subject: str
    """What is making progress: `start`, `publish`, `upload`, `update`, `rollback`, `audit` or a worker."""
    phase: str
    done_bytes: int = 0
    total_bytes: int | None = None

    @property
    def detail(self) -> str:
        amount = f", {format_size(self.done_bytes)} of {format_size(self.total_bytes)}" if self.total_bytes else ""
        return self.phase + amount

    def __str__(self) -> str:
        return f"{self.subject}: {self.detail}"


Listener = Callable[[Progress], object]


def format_size(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB" if size >= 1e5 else f"{size:,} B"


class Meter:
    """The threads that do some work count its bytes here. Another thread may read the count, or abandon the work."""

    def __init__(self, subject: str = "", phase: str = "starting") -> None:
        self.abandoned = False
        self._subject = subject
        self._lock = threading.Lock()
        self.begin(phase)

    def begin(self, phase: str, total: int | None = None, done: int = 0) -> None:
        with self._lock:
            self._phase, self._total, self._done = phase, total, done

    def advance(self, count: int) -> None:
        """Count finished bytes. This raises once the work has been abandoned, which is how the work stops."""
        if self.abandoned:
            raise DeadlineExceeded(f"the work was abandoned at {self.read()}")
        with self._lock:
            self._done += count

    def read(self) -> Progress:
        with self._lock:
            return Progress(subject=self._subject, phase=self._phase, done_bytes=self._done, total_bytes=self._total)


@contextmanager
def reporting(read: Callable[[], Progress | None], *listeners: Listener) -> Iterator[None]:
    """Tell the listeners twice a second while the block runs. A thread does so, since the work itself may be stuck."""
    ended = threading.Event()

    def report() -> None:
        while not ended.wait(REPORT_INTERVAL):
            if progress := read():
                for listener in listeners:
                    listener(progress)

    thread = threading.Thread(target=report, name="progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(REPORT_INTERVAL)


def as_lines(write: Callable[[str], object]) -> Listener:
    """Return a listener that writes a line every few seconds, so that quick work writes none. Repeats are rarer."""
    written_at, written = time.monotonic(), None

    def listen(progress: Progress) -> None:
        nonlocal written_at, written
        if time.monotonic() - written_at >= LOG_INTERVAL * (5 if progress == written else 1):
            written_at, written = time.monotonic(), progress
            write(printable(progress))

    return listen
