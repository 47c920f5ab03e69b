"""One safetensors file.

The `safetensors` package maps files into memory, where a trainer that truncates one kills the reader with SIGBUS.
This module uses plain reads instead, which then just return too few bytes, and which release the GIL.
"""

import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.checkpoints.files import MAX_JSON_BYTES
from orchestrator.checkpoints.tensors import DTYPES, PIECE, Joined, Tensors
from orchestrator.errors import InvalidCheckpoint

_LENGTH_BYTES = 8
_PICKLE_STARTS = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


@dataclass(frozen=True)
class StoredTensor:
    shard: "Shard"
    name: str
    """The name in the file, with any wrapper's prefix."""
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read_bytes(self) -> np.ndarray:
        return self.shard.read(self.start, self.end - self.start)

    def pieces(self, into: np.ndarray | None = None) -> Iterator[np.ndarray]:
        return _read_pieces([self], into)


@dataclass(frozen=True)
class StoredParts(Joined):
    """Its parts lie in files and have its type and one size, so they are read straight into its pieces."""

    parts: Sequence[StoredTensor]

    def pieces(self, into: np.ndarray | None = None) -> Iterator[np.ndarray]:
        return _read_pieces(self.parts, into)


def _read_pieces(parts: Sequence[StoredTensor], into: np.ndarray | None) -> Iterator[np.ndarray]:
    dtype, each = DTYPES[parts[0].dtype], parts[0].size
    for first in range(0, each * len(parts), PIECE):
        end = min(first + PIECE, each * len(parts))
        piece = np.empty(end - first, dtype) if into is None else into[first:end]
        for index in range(first // each, -(-end // each)):
            part, start = parts[index], max(first, index * each)
            values = piece[start - first : (index + 1) * each - first]
            part.shard.read_into(values.view(np.uint8), part.start + (start - index * each) * dtype.itemsize)
        yield piece


class Shard:
    def __init__(self, path: Path, file: FileIO) -> None:
        self.path = path
        self.file = file
        self.opened_as = os.fstat(file.fileno())
        self.size = self.opened_as.st_size
        self.metadata: dict[str, str] = {}
        self.tensors = self._read_header()

    def read(self, offset: int, length: int) -> np.ndarray:
        data = np.empty(length, np.uint8)
        self.read_into(data, offset)
        return data

    def read_into(self, data: np.ndarray, offset: int) -> None:
        rest = data.data
        try:
            while len(rest) and (got := os.preadv(self.file.fileno(), [rest], offset)):
                rest, offset = rest[got:], offset + got
        except OSError as error:
            raise InvalidCheckpoint(f"{self.path} cannot be read: {error.strerror}") from None
        if len(rest):
            raise self._changed()
        self.check_unchanged()

    def check_unchanged(self) -> None:
        """Raise if the file was written to. Deleting or renaming it is harmless, since an open file stays readable."""
        now = os.fstat(self.file.fileno())
        if (now.st_size, now.st_mtime_ns) != (self.opened_as.st_size, self.opened_as.st_mtime_ns):
            raise self._changed()

    def _changed(self) -> InvalidCheckpoint:
        return InvalidCheckpoint(f"{self.path} changed while it was being read; publish it once it is fully written")

    def _read_header(self) -> dict[str, StoredTensor]:
        size = self.size
        if size <= _LENGTH_BYTES:
            raise InvalidCheckpoint(f"{self.path} is cut short or half-written: it has only {size} bytes")
        opening = self.read(0, min(size, 64)).tobytes()
        length = int.from_bytes(opening[:_LENGTH_BYTES], "little")
        if not 0 < length <= MAX_JSON_BYTES:
            raise InvalidCheckpoint(f"{self.path} {_describe_foreign(opening)}")
        body = _LENGTH_BYTES + length
        if body > size:
            raise InvalidCheckpoint(f"{self.path} is cut short or half-written: it ends inside its header")
        try:
            header = json.loads(self.read(_LENGTH_BYTES, length).tobytes())
            tensors = [self._entry(name, entry, body) for name, entry in header.items() if name != "__metadata__"]
            if isinstance(metadata := header.get("__metadata__"), dict):
                self.metadata = {key: value for key, value in metadata.items() if isinstance(value, str)}
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise InvalidCheckpoint(f"{self.path} has a damaged safetensors header") from None

        end = body
        for tensor in sorted(tensors, key=lambda tensor: (tensor.start, tensor.end)):
            length = tensor.end - tensor.start
            if tensor.start != end or (
                tensor.dtype in DTYPES and length != tensor.size * DTYPES[tensor.dtype].itemsize
            ):
                raise InvalidCheckpoint(f"{self.path} has a damaged header: wrong offsets for tensor {tensor.name}")
            end = tensor.end
        if size < end:
            raise InvalidCheckpoint(f"{self.path} is cut short or half-written: it has {size} of {end} bytes")
        if size > end:
            raise InvalidCheckpoint(f"{self.path} is damaged: it has {size - end} bytes after its last tensor")
        return {tensor.name: tensor for tensor in tensors}

    def _entry(self, name: str, entry: dict[str, Any], body: int) -> StoredTensor:
        start, end = entry["data_offsets"]
        shape = tuple(entry["shape"])
        if any(type(number) is not int or number < 0 for number in (start, end, *shape)) or end < start:
            raise ValueError(name)
        return StoredTensor(self, name, str(entry["dtype"]), shape, body + start, body + end)


def shards_of(tensors: Tensors) -> set[Shard]:
    """Return the files in which a checkpoint's tensors lie."""
    parts = (part for one in tensors.values() for part in (one.parts if isinstance(one, Joined) else [one]))
    return {part.shard for part in parts if isinstance(part, StoredTensor)}


def safetensors_header(
    tensors: Mapping[str, tuple[str, tuple[int, ...], int]], metadata: Mapping[str, str], length: int = 0
) -> bytes:
    """Return the start of a file whose tensors follow in this order, padded to at least `length`.

    Each tensor has its type, shape and number of bytes.
    """
    entries: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name, (dtype, shape, size) in tensors.items():
        start, end = end, end + size
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text = text.ljust(max(len(text) + -len(text) % 8, length - _LENGTH_BYTES))
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def _describe_foreign(opening: bytes) -> str:
    if opening.startswith(_PICKLE_STARTS):
        return "is a pickle, which is never loaded; save the weights as safetensors"
    if opening.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer; run `git lfs pull`"
    return "is not a safetensors file, or is half-written"
