"""One verified pass over a version's tensors, in the order of the store."""

import json
from collections.abc import Generator
from typing import NamedTuple

from orchestrator.export.streams import Cutter, Piece
from orchestrator.store.reading import VersionReader


class Entry(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    size: int


class StoredTensors:
    """It opens all the version's files at once, so the version may be pruned while it is read."""

    def __init__(self, reader: VersionReader) -> None:
        self._pass = self._verified_before_the_end(reader)
        self.content = Cutter(self._pass)
        """The bytes of the `entries`, one after another."""
        header = json.loads(self.content.read(int.from_bytes(self.content.read(8), "little")))
        header.pop("__metadata__", None)
        self.entries = {
            name: Entry(entry["dtype"], tuple(entry["shape"]), entry["data_offsets"][1] - entry["data_offsets"][0])
            for name, entry in header.items()
        }

    def close(self) -> None:
        self._pass.close()

    @staticmethod
    def _verified_before_the_end(reader: VersionReader) -> Generator[Piece, None, None]:
        """The last piece waits for the verdict, so that damaged weights never make a complete file."""
        left, last = reader.weights.size, b""
        for piece in reader.file_bytes():
            left -= len(piece)
            if left > 0:
                yield piece
            else:
                last += piece
        yield last
