"""Bounds the memory that one API process holds for requests, from their first byte until their rollouts end."""

import sys
import threading
from dataclasses import is_dataclass

from pydantic import BaseModel

from orchestrator.errors import Overloaded

REQUEST_BYTES = 60 * 2**10
"""What any open request takes, as measured: its connection, its tasks and their frames."""
ROLLOUT_BYTES = 6 * 2**10
"""What it takes to follow one rollout, as measured."""


class InFlight:
    def __init__(self, limit: int) -> None:
        self.limit, self.held = limit, 0
        self.lock = threading.Lock()


class Share:
    """One request's part of the bytes in flight."""

    def __init__(self, total: InFlight) -> None:
        self._total, self._size, self._is_closed = total, 0, False

    def check(self, size: int) -> None:
        """Refuse the request if it could not hold this much. One that is alone always can, so a retry has an end."""
        others = self._total.held - self._size
        if others and others + REQUEST_BYTES + size > self._total.limit:
            raise Overloaded(
                f"the requests in this API process take all of --max-in-flight-bytes ({self._total.limit}); "
                "try again shortly"
            )

    def hold(self, size: int) -> None:
        with self._total.lock:
            size = 0 if self._is_closed else REQUEST_BYTES + size  # A thread may outlive a caller that has left.
            self._total.held += size - self._size
            self._size = size

    def close(self) -> None:
        self._is_closed = True
        self.hold(0)


def size_of(*roots: object) -> int:
    """Return the bytes of plain data under these objects. Others, such as a tokenizer, are shared and not entered."""
    size, seen, left = 0, set(), list(roots)
    while left:
        if id(one := left.pop()) in seen:
            continue
        seen.add(id(one))
        size += sys.getsizeof(one)
        if isinstance(one, str | int | float):
            continue
        if isinstance(one, dict):
            left += [*one, *one.values()]
        elif isinstance(one, list | tuple | set | frozenset):
            left += one
        elif isinstance(one, BaseModel):
            left += map(vars(one).get, one.model_fields_set)
        elif is_dataclass(one):
            left.append(getattr(one, "__dict__", None))
    return size
