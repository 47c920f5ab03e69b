"""Cancels rollouts whose callers have left, and discards delivered results, on a background thread.

A trainer that dies leaves thousands of rollouts at once, so they are cancelled in batches.
"""

import logging
import threading
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from orchestrator.client import Client
from orchestrator.client.handle import DELIVERED_TTL
from orchestrator.errors import Unavailable

_RETRY_INTERVAL = 0.2

logger = logging.getLogger(__name__)


class Cleanup:
    """Callers only add to the end of a list and the thread only removes from its start, so the lists need no lock."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._unwanted: list[str] = []
        self._delivered: list[str] = []
        self._closed = threading.Event()
        self._thread = ThreadPoolExecutor(1, "cleanup")

    def add(self, unwanted_ids: Collection[str], delivered_ids: Collection[str]) -> None:
        self._unwanted.extend(unwanted_ids)
        self._delivered.extend(delivered_ids)
        if unwanted_ids or delivered_ids:
            self._thread.submit(self._run)

    def close(self) -> None:
        self._closed.set()
        self._thread.shutdown(cancel_futures=True)
        if self._unwanted and not self._cancel():
            logger.warning("%d rollouts lost their callers, but could not be cancelled", len(self._unwanted))

    def _run(self) -> None:
        # Rollouts survive a restart of Redis, so cancelling is retried until Redis is back.
        while self._unwanted and not self._cancel():
            if self._closed.wait(_RETRY_INTERVAL):
                return
        if batch := self._delivered.copy():
            del self._delivered[: len(batch)]
            with suppress(Unavailable):  # The records then expire at their usual time.
                self._client.tickets.delivered(batch, DELIVERED_TTL)

    def _cancel(self) -> bool:
        batch = self._unwanted.copy()
        try:
            self._client.tickets.abort(batch)
        except Unavailable:
            return False
        del self._unwanted[: len(batch)]
        self._delivered.extend(batch)
        return True
