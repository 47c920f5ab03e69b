"""`with client.paused():`, for threads and coroutines."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from orchestrator.client.handle import Handle
from orchestrator.client.submitting import Submitter
from orchestrator.errors import Unavailable
from orchestrator.ledger.shielding import shielded
from orchestrator.protocol.operations import PAUSE, RESUME, PauseMode


class PauseCount:
    """Counts a client's open `paused` blocks.

    The blocks of one policy, or of the whole fleet, may nest or overlap. The last one to end resumes it, unless it was
    paused before the first began.
    """

    def __init__(self, client: Submitter, policy: str | None = None) -> None:
        self._client = client
        self._policy = policy
        self._lock = threading.Lock()
        self._blocks = 0
        self._was_paused = False
        self._resume: Handle | None = None

    def enter(self, **arguments: Any) -> Handle:
        with self._lock:
            # While this client's own resume is on its way, a paused fleet does not mean that somebody else paused it.
            if not self._blocks and (self._resume is None or self._client.tickets.has_ended(self._resume.id)):
                scope = self._client.find_policy(self._policy)[1] if self._policy else self._client.fleet.state()
                self._was_paused = scope is not None and scope.pause is not None
            handle = self._client.submit(PAUSE, arguments | {"policy": self._policy})
            self._blocks += 1
            return handle

    def leave(self) -> Handle | None:
        """End a block. Returns the resume task, if one was needed."""
        with self._lock:
            self._blocks -= 1
            if self._blocks or self._was_paused:
                return None
            self._resume = self._client.submit(RESUME, {"policy": self._policy})
            return self._resume

    def close(self) -> None:
        """Resume the fleet if any block is still open."""
        with self._lock, suppress(Unavailable):
            if self._blocks and not self._was_paused:
                self._client.submit(RESUME, {"policy": self._policy})
                self._was_paused = True  # A block that ends later must not resume the fleet again.


class Paused:
    """The context manager. A pause that is interrupted or times out may still take effect, so it is undone too."""

    def __init__(self, count: PauseCount, mode: PauseMode, timeout: float | None) -> None:
        self._count = count
        self._arguments = {"mode": mode, "timeout": timeout}

    def __enter__(self) -> None:
        with self._pausing() as pause:
            pause.result()

    def __exit__(self, *_: object) -> None:
        if resume := shielded(self._count.leave):
            resume.result()

    async def __aenter__(self) -> None:
        with self._pausing() as pause:
            await pause

    async def __aexit__(self, *_: object) -> None:
        if resume := shielded(self._count.leave):
            await resume

    @contextmanager
    def _pausing(self) -> Iterator[Handle]:
        sent: list[Handle] = []  # An interrupt would lose a return value, so the shielded call stores the handle here.
        try:
            shielded(lambda: sent.append(self._count.enter(**self._arguments)))
            yield sent[0]
        except BaseException:
            shielded(lambda: self._count.leave() if sent else None)
            raise
