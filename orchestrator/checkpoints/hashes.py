"""The hashes by which weights are verified."""

import hashlib
import zlib
from collections.abc import Callable
from typing import Any, Protocol

from blake3 import blake3
from xxhash import xxh3_128

FAST = "xxh3-128"
"""Regatta's own hash. It finds damage at the speed of memory, but is no defence against forged weights."""


class Hash(Protocol):
    def update(self, data: Any, /) -> object: ...

    def hexdigest(self) -> str: ...


class _Adler32:
    _value = zlib.adler32(b"")

    def update(self, data: Any, /) -> None:
        self._value = zlib.adler32(data, self._value)

    def hexdigest(self) -> str:
        return format(self._value, "08x")


HASHES: dict[str, Callable[[], Hash]] = {
    FAST: xxh3_128,
    "blake3": blake3,
    "adler32": _Adler32,
    "sha256": hashlib.sha256,
}


def hash_behind(digest: str) -> Hash:
    """Start the hash that gave a stored file's digest: SHA-256 in store format 1, and the fast hash since."""
    return HASHES["sha256" if len(digest) == 64 else FAST]()
