"""The delta folders that slime and miles write.

The index's metadata names the version, its base and the formats. Each changed tensor is a uint8 array of zstd data,
and its file's metadata has the checksum of its new bytes.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import zstandard
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from orchestrator.checkpoints.architecture import EMBEDDING, OUTPUT_HEAD, Architecture
from orchestrator.checkpoints.derived import BASE_FIELD, Derived, Verified
from orchestrator.checkpoints.files import confine, exists, open_file, read_json
from orchestrator.checkpoints.layout import INDEX_FILE
from orchestrator.checkpoints.names import single_experts
from orchestrator.checkpoints.reader import NOT_TIED, by_canonical_name
from orchestrator.checkpoints.shard import Shard, StoredTensor
from orchestrator.checkpoints.tensors import DTYPES, PIECE, Tensor, Tensors, as_array, byte_size, regrouped
from orchestrator.checkpoints.weight_specs import Shapes
from orchestrator.errors import InvalidCheckpoint, InvalidRequest

_Change = Callable[[Tensor], Tensor]
"""Applies one tensor's delta to its base, and verifies the result as it is read."""


class SlimeDelta(BaseModel):
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    version: str = Field(max_length=200)
    base_version: str = Field(max_length=200)
    delta_encoding: Literal["xor", "overwrite"]
    compression_format: Literal["zstd"]
    checksum_format: Literal["xxh3-128", "blake3", "adler32"]
    weight_map: dict[str, str]

    def is_against(self, *names: str | None) -> bool:
        """Return whether one of the names is the base's. slime pads its numbers, so `000007` also names `7`."""
        return _unpadded(self.base_version) in {_unpadded(name) for name in names if name is not None}


def _unpadded(name: str) -> str:
    return name.lstrip("0") if name.isdigit() else name


def find_slime_delta(source: Path, within: Path | None = None) -> SlimeDelta | None:
    """Read the index of a delta. A folder without a delta's metadata is a whole checkpoint, and gives `None`."""
    if not exists(confine(source, within) / INDEX_FILE):
        return None
    index = read_json(source / INDEX_FILE, within)
    metadata = index.get("metadata")
    if not isinstance(metadata, dict) or "delta_encoding" not in metadata:
        return None
    try:
        return SlimeDelta.model_validate(metadata | {"weight_map": index.get("weight_map")})
    except ValidationError as error:
        raise InvalidCheckpoint(f"{source / INDEX_FILE}: {InvalidRequest.from_validation(error)}") from None


@contextmanager
def open_slime_delta(
    source: Path, delta: SlimeDelta, base: Tensors, architecture: Architecture, within: Path | None
) -> Iterator[Tensors]:
    """Yield the result of the delta. Each changed tensor is verified as it is read."""
    with ExitStack() as files:
        paths = [source / name for name in sorted(set(delta.weight_map.values()))]
        shards = [Shard(path, files.enter_context(open_file(path, within))) for path in paths]
        entries = [entry for shard in shards for entry in shard.tensors.values()]
        if missing := delta.weight_map.keys() - {entry.name for entry in entries}:
            raise InvalidCheckpoint(f"{source}: missing tensor {min(missing)}, which its index names")
        changes = by_canonical_name(source, entries, architecture, whole=False)
        if OUTPUT_HEAD not in base and (head := changes.pop(OUTPUT_HEAD, None)):
            embedding = changes.setdefault(EMBEDDING, head)
            if _checksum(embedding) != _checksum(head):
                raise InvalidCheckpoint(f"{source}: {NOT_TIED}")

        def change(entry: StoredTensor) -> _Change:
            kind, checksum = _Xored if delta.delta_encoding == "xor" else _Overwritten, _checksum(entry)
            return lambda old: Verified(kind(old, entry), source, delta.checksum_format, checksum)

        result: dict[str, Tensor] = dict(base)
        for name, parts in single_experts(architecture).items():
            if name not in changes and (own := {part: change(changes.pop(part)) for part in parts if part in changes}):
                result[name] = _ByExpert(base[name], parts, own)
        for name, entry in changes.items():
            if name not in base:
                raise InvalidCheckpoint(f"{source}: unexpected tensor {entry.name}")
            if name in architecture.float32_tensors:
                result[name] = _Widened(base[name], change(entry), "F16" if base[EMBEDDING].dtype == "F16" else "BF16")
            else:
                result[name] = change(entry)(base[name])
        yield result


def _checksum(entry: StoredTensor) -> str:
    if entry.name not in entry.shard.metadata:
        raise InvalidCheckpoint(f"{entry.shard.path} has no checksum for tensor {entry.name} in its __metadata__")
    return entry.shard.metadata[entry.name].lower()


@dataclass(frozen=True)
class _InMemory:
    name: str
    dtype: str
    shape: tuple[int, ...]
    values: np.ndarray

    def pieces(self, into: np.ndarray | None = None) -> Iterator[np.ndarray]:
        return regrouped([self.values], self, PIECE, into)


@dataclass
class _ByExpert(Derived):
    """A fused tensor, whose trainer has a tensor for each expert. Only one of those is in memory at a time."""

    parts: Shapes
    changes: Mapping[str, _Change]

    def pieces(self, into: np.ndarray | None = None) -> Iterator[np.ndarray]:
        return regrouped(self._runs(), self, PIECE, into)

    def _runs(self) -> Iterator[np.ndarray]:
        experts = regrouped(self.base.pieces(), self, math.prod(self.shape) // len(self.parts))
        for (name, shape), old in zip(self.parts.items(), experts, strict=True):
            change = self.changes.get(name)
            yield from change(_InMemory(name, self.dtype, shape, old)).pieces() if change else [old]


@dataclass
class _Widened(Derived):
    """A small tensor that is stored as float32. A delta does not name the trainer's type, so its checksum decides."""

    change: _Change
    half: str
    """The model's 16-bit type. A checksum cannot tell one such type from the other, since it only sees bytes."""

    def pieces(self, into: np.ndarray | None = None) -> Iterator[np.ndarray]:
        old, errors = as_array(self.base).ravel(), []
        for dtype in (self.half, "F32"):
            with np.errstate(over="ignore"):
                narrow = _InMemory(self.name, dtype, self.shape, old.astype(DTYPES[dtype]))
            try:
                return regrouped([as_array(self.change(narrow)).ravel()], self, PIECE, into)
            except InvalidCheckpoint as error:
                errors.append(error)
        # A wrong checksum means that the delta did fit that type, so it is the better explanation.
        raise max(errors, key=lambda error: error.field == BASE_FIELD)


@dataclass
class _Changed(Derived):
    entry: StoredTensor

    @contextmanager
    def _decompressing(self) -> Iterator[zstandard.ZstdDecompressionReader]:
        """The data is read as a stream, so a frame cannot claim more memory than its tensor needs."""
        try:
            stream = zstandard.ZstdDecompressor().stream_reader(self.entry.read_bytes().data, read_across_frames=True)
            yield stream
            if stream.read(1):
                raise ValueError("there is too much data")
        except (zstandard.ZstdError, ValueError) as error:
            raise InvalidCheckpoint(
                f"{self.entry.shard.path}: the delta of tensor {self.entry.name} is damaged, "
                f"or is not for {self.dtype} of shape {list(self.shape)}: {error}"
            ) from None


def _take(stream: zstandard.ZstdDecompressionReader, size: int) -> np.ndarray:
    data = stream.read(size) if size else b""
    if len(data) < size:
        raise ValueError("there is too little data")
    return np.frombuffer(data, np.uint8)


class _Xored(_Changed):
    """The data is the new bytes XOR the old."""

    def pieces(self, into: np.ndarray | None = None) -> Iterator[np.ndarray]:
        with self._decompressing() as stream:
            for piece in self.base.pieces(into):
                data = piece.view(np.uint8)
                data ^= _take(stream, len(data))
                yield piece


class _Overwritten(_Changed):
    """The data is a 32-bit count, as many 32-bit positions of bytes, and the new bytes."""

    def pieces(self, into: np.ndarray | None = None) -> Iterator[np.ndarray]:
        with self._decompressing() as stream:
            size, count = byte_size(self), int(_take(stream, 4).view("<u4")[0])
            if count > size:
                raise ValueError("there are more changes than bytes")
            positions, values = _take(stream, 4 * count).view("<u4").astype(np.intp), _take(stream, count)
            if count and positions.max() >= size:
                raise ValueError("a position lies outside the tensor")
        if (positions[1:] < positions[:-1]).any():
            order = positions.argsort(kind="stable")
            positions, values = positions[order], values[order]
        start = 0
        for piece in self.base.pieces(into):
            first, last = positions.searchsorted([start, start + piece.nbytes])
            piece.view(np.uint8)[positions[first:last] - start] = values[first:last]
            start += piece.nbytes
            yield piece
