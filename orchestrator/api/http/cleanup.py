"""Cancels rollouts whose callers have left, and discards delivered results, on a background thread.

A trainer that dies leaves thousands of rollouts at once, so they are cancelled in batches.
"""

import logging
import threading
from collections.abc import Iterable
from contextlib import suppress

from orchestrator.client import Client
from orchestrator.client.handle import DELIVERED_TTL
from orchestrator.errors import Unavailable

_RETRY_INTERVAL = 0.2

logger = logging.getLogger(__name__)


class Cleanup:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._changed = threading.Condition()
        self._unwanted: list[str] = []
        self._delivered: list[str] = []
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="cleanup", daemon=True)
        self._thread.start()

    def add(self, unwanted_ids: Iterable[str], delivered_ids: Iterable[str]) -> None:
        with self._changed:
            self._unwanted += unwanted_ids
            self._delivered += delivered_ids
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()
        if self._unwanted and not self._cancel():
            logger.warning("%d rollouts lost their callers, but could not be cancelled", len(self._unwanted))

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._unwanted or self._delivered or self._closed)
            if self._closed:
                return
            if not self._unwanted:
                with self._changed:
                    delivered, self._delivered = self._delivered, []
                with suppress(Unavailable):  # The records then expire at their usual time.
                    self._client.tickets.delivered(delivered, DELIVERED_TTL)
            elif not self._cancel():
                # Rollouts survive a restart of Redis, so cancelling is retried until Redis is back.
                with self._changed:
                    self._changed.wait_for(lambda: self._closed, _RETRY_INTERVAL)

    def _cancel(self) -> bool:
        batch = self._unwanted.copy()
        try:
            self._client.tickets.abort(batch)
        except Unavailable:
            return False
        with self._changed:
            del self._unwanted[: len(batch)]
            self._delivered += batch
        return True
