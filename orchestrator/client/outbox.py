"""Holds the scores that Redis cannot take now, and sends them in order as soon as it can."""

import atexit
import logging
import threading
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from tenacity import Retrying, retry_if_exception_type, wait_fixed

from orchestrator.errors import Overloaded, RegattaError, Unavailable

MAX_CALLS = 100_000
RETRY_INTERVAL = 0.25
EXIT_PATIENCE = 5.0

T = TypeVar("T")

logger = logging.getLogger(__name__)


class Outbox:
    def __init__(self) -> None:
        self._calls: deque[Callable[[], object]] = deque()
        self._lock = threading.Lock()
        self.cause = ""
        """Why the calls wait."""

    def send(self, call: Callable[[], T]) -> T | None:
        """Make the call now, or else return `None` and make it later. It must be safe to repeat."""
        try:
            if not self._calls:
                return call()
        except (Overloaded, Unavailable) as error:
            self.cause = error.message
        with self._lock:
            if len(self._calls) >= MAX_CALLS:
                raise Overloaded(f"{self.cause}; {MAX_CALLS} calls of record_scores are waiting already")
            self._calls.append(call)
            if len(self._calls) == 1:
                logger.warning("%s; scores wait in this process until Redis takes them", self.cause)
                sender = threading.Thread(target=self._send_all, name="regatta-scores", daemon=True)
                atexit.register(self._finish, sender)
                sender.start()
        return None

    def _send_all(self) -> None:
        retrying = Retrying(retry=retry_if_exception_type((Overloaded, Unavailable)), wait=wait_fixed(RETRY_INTERVAL))
        while True:
            try:
                retrying(self._calls[0])
            except RegattaError as error:
                logger.error("the scores of one call are not recorded: %s", error)
            with self._lock:
                self._calls.popleft()
                if not self._calls:
                    atexit.unregister(self._finish)
                    return

    def _finish(self, sender: threading.Thread) -> None:
        sender.join(EXIT_PATIENCE)
        if self._calls:
            logger.error(
                "the scores of %d calls are lost, because this process exits: %s", len(self._calls), self.cause
            )
