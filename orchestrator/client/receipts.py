"""Finds the rollout that a result came from. A result is a plain dict, and has no field for that."""

import threading
from collections.abc import Mapping
from typing import Any

from cachetools import FIFOCache

MAX_RECEIPTS = 2**15


def _mark(result: Mapping[str, Any]) -> object:
    """A small object that is this result's alone, and that a shallow copy of the result shares."""
    try:
        return result["samples"][0]["weight_versions"]
    except (LookupError, TypeError):
        return None


class Receipts:
    """Results are told apart by identity, because two rollouts may have equal ones. No tokens are kept alive."""

    def __init__(self) -> None:
        self._by_address: FIFOCache[int, tuple[object, str]] = FIFOCache(MAX_RECEIPTS)
        self._lock = threading.RLock()

    def note(self, result: Mapping[str, Any], task_id: str) -> None:
        if (mark := _mark(result)) is not None:
            with self._lock:  # Holding the mark keeps another object from getting its address.
                self._by_address[id(mark)] = mark, task_id

    def find(self, result: Mapping[str, Any]) -> str | None:
        with self._lock:
            return self._by_address.get(id(_mark(result)), (None, None))[1]
