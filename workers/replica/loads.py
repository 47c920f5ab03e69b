"""One set of full weights, or one adapter, on its way into an engine."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from orchestrator.errors import InvalidCheckpoint, RegattaError, UpdateRefused
from orchestrator.protocol.progress import Listener, Meter, reporting
from orchestrator.protocol.weights import Version
from orchestrator.store.reading import VersionReader
from workers.engine import EngineProtocol
from workers.replica.source import Source

_HANDOVER = 2.0
"""Seconds that a load waits for the abandoned one before it to free its memory. That one may be stuck in a read."""


def failed_trial(version: Version) -> str:
    return f"version {version.label!r} overflows to NaN or infinity in a forward pass over a few tokens"


class Load:
    """A load runs on a thread of its own. With `check_only` it tries the version on the host, and keeps nothing."""

    def __init__(self, version: Version, attempt: str | None, *, verify: bool, check_only: bool = False) -> None:
        self.version = version
        self.attempt = attempt
        """The id of the staging attempt, or `None` if the version is committed already."""
        self.check_only = check_only
        self.meter = Meter(f"version {version.label}")
        self.done = threading.Event()
        self.weights: object = None
        self.error: str | None = None
        """Only the message is kept, because a traceback would keep the half-staged weights alive."""
        self.elapsed_ms = 0.0
        self.verify = verify
        self._uses_copy = True
        self.base: tuple[Version, Any] | None = None
        """Loaded weights that this version follows by deltas alone, so that it can be staged as their patched copy."""

    def holds(self, version: Version) -> bool:
        """Return whether this load gives that version's weights."""
        return self.version.key == version.key and not (self.check_only or self.meter.abandoned)

    def start(
        self,
        engine: EngineProtocol,
        source: Source,
        after: "Load | None",
        listener: Listener,
        on_done: Callable[[], None],
    ) -> None:
        handover = after and after.done

        def run() -> None:
            start = time.monotonic()
            if handover:
                handover.wait(_HANDOVER)
            try:
                with reporting(self.meter.read, listener):
                    self.weights = self._read(engine, source)
            except Exception as error:
                self.error = str(error) if isinstance(error, RegattaError) else repr(error)
            self.base = None
            self.elapsed_ms = round((time.monotonic() - start) * 1000, 3)
            self.done.set()
            on_done()

        threading.Thread(target=run, name="loader", daemon=True).start()

    def _read(self, engine: EngineProtocol, source: Source) -> object:
        if self.version.full.chain:
            # A damaged copy on disk may give values that the engine refuses before the checksum is known.
            with suppress(InvalidCheckpoint, UpdateRefused):
                return self._read_once(engine, source)
        self._uses_copy = False
        return self._read_once(engine, source)

    def _read_once(self, engine: EngineProtocol, source: Source) -> object:
        if self.check_only:
            self._check(engine, source)
            return None
        with self._open(source, self.version) as reader:
            if self.version.rank:
                return engine.load_adapter(reader.arrays())
            if self.base and hasattr(engine, "patch"):
                with reader.changes_after(len(self.base[0].files)) as changes:
                    if changes and (patched := engine.patch(self.base[1], changes)) is not None:
                        return patched
            return engine.load(reader.arrays(), known_finite=reader.verify)

    @contextmanager
    def _open(self, source: Source, part: Version) -> Iterator[VersionReader]:
        with source.open(part, self.meter, verify=self.verify, committed=self.attempt is None) as reader:
            self.meter.begin("checking" if self.check_only else "loading", part.size)
            yield reader if self._uses_copy else reader.without_copy()

    def _check(self, engine: EngineProtocol, source: Source) -> None:
        adapter = []
        if self.version.base:
            with self._open(source, self.version) as reader:
                adapter = list(reader.arrays())
        with self._open(source, self.version.full) as reader:
            if engine.overflows_on_host(reader.arrays(), adapter, known_finite=reader.verify):
                raise UpdateRefused(failed_trial(self.version))
