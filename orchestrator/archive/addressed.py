"""The archive as it looks from a policy's address."""

import sqlite3
from collections.abc import Callable
from pathlib import Path

from orchestrator.archive.query import Listing, Page
from orchestrator.archive.reader import Reader, T
from orchestrator.protocol.addresses import Address


class AddressedReader(Reader):
    def __init__(self, path: Path, address: Address) -> None:
        super().__init__(path, address.name)
        self._address = address

    def _page(self, query: Listing, read: Callable[[sqlite3.Connection, int], tuple[T, int]]) -> Page[T]:
        return super()._page(query.model_copy(update={"policy": self._address.outer(query.policy)}), read)
