"""The delta folders that slime and miles write.

The index's metadata names the version, its base and the formats. Each changed tensor is a uint8 array of zstd data,
and its file's metadata has the checksum of its new bytes.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import zstandard
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from orchestrator.checkpoints.architecture import EMBEDDING, OUTPUT_HEAD, Architecture
from orchestrator.checkpoints.delta import Derived, Verified
from orchestrator.checkpoints.files import confine, exists, open_file, read_json
from orchestrator.checkpoints.layout import INDEX_FILE
from orchestrator.checkpoints.reader import NOT_TIED, by_canonical_name
from orchestrator.checkpoints.shard import Shard, StoredTensor
from orchestrator.checkpoints.tensors import Tensor, Tensors, byte_size
from orchestrator.errors import InvalidCheckpoint, InvalidRequest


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
        result: dict[str, Tensor] = dict(base)
        for name, entry in changes.items():
            if name not in base:
                raise InvalidCheckpoint(f"{source}: unexpected tensor {entry.name}")
            changed = (_Xored if delta.delta_encoding == "xor" else _Overwritten)(base[name], entry)
            result[name] = Verified(changed, source, delta.checksum_format, _checksum(entry))
        yield result


def _checksum(entry: StoredTensor) -> str:
    if entry.name not in entry.shard.metadata:
        raise InvalidCheckpoint(f"{entry.shard.path} has no checksum for tensor {entry.name} in its __metadata__")
    return entry.shard.metadata[entry.name].lower()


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
