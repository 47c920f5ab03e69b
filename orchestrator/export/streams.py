"""An export is a series of files whose bytes come in pieces, so that none is ever whole in memory."""

import json
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from orchestrator.errors import Unavailable

Piece = bytes | memoryview
MANIFEST = "regatta_version.json"
"""The first file of every export, which holds its `ExportResult`."""
BASE_FOLDER = "base"


class File(NamedTuple):
    """Read all of its pieces before asking for the next file, and use each piece before asking for the next."""

    name: str
    size: int
    pieces: Iterable[Piece]

    @classmethod
    def of_text(cls, name: str, text: str) -> "File":
        content = text.encode()
        return cls(name, len(content), [content])

    @classmethod
    def of_json(cls, name: str, document: object) -> "File":
        return cls.of_text(name, json.dumps(document, indent=2) + "\n")


class Cutter:
    """Cuts a stream of pieces into parts of given lengths, without copying them."""

    def __init__(self, pieces: Iterable[Piece]) -> None:
        self._pieces = iter(pieces)
        self._rest = memoryview(b"")

    def take(self, length: int) -> Iterator[memoryview]:
        while length:
            if not self._rest:
                if (piece := next(self._pieces, None)) is None:
                    raise Unavailable("the export was cut short")
                self._rest = memoryview(piece)
            part, self._rest = self._rest[:length], self._rest[length:]
            length -= len(part)
            yield part

    def read(self, length: int) -> bytearray:
        content = bytearray()
        for part in self.take(length):
            content += part
        return content
