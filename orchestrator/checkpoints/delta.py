"""Regatta's own delta: the values that differ between two sets of weights.

It is one safetensors file. The metadata has `base_checksum`, and the fast hash of every tensor of the result. Each
changed tensor is a uint8 array with one record for each piece: a 32-bit length, and a zstd frame of that length. A
frame holds the 32-bit gaps between the changed positions and then each value's new bits XOR its old bits. Both are
split into byte planes, which puts the bytes that are nearly always zero side by side.
"""

import math
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import zstandard

from orchestrator.checkpoints.hashes import FAST, HASHES
from orchestrator.checkpoints.shard import Shard, StoredTensor, safetensors_header
from orchestrator.checkpoints.tensors import Tensor, Tensors, bits, raw
from orchestrator.errors import InvalidCheckpoint

DELTA_FILE = "delta.safetensors"
BASE_KEY = "base_checksum"
BASE_FIELD = "base_version"
"""An error names this `field` if sending the whole weights would avoid it."""

_GAP = np.dtype("<u4")
_MAX_THREADS = 8


@dataclass
class Derived:
    """A tensor with the name, type and shape of another, whose pieces pass through a subclass."""

    base: Tensor

    def __post_init__(self) -> None:
        self.name, self.dtype, self.shape = self.base.name, self.base.dtype, self.base.shape


@dataclass
class Verified(Derived):
    """A delta's result. After its last piece, it raises unless it has the checksum that the delta states."""

    delta: Path
    algorithm: str
    checksum: str

    def pieces(self, into: np.ndarray | None = None) -> Iterator[np.ndarray]:
        digest = HASHES[self.algorithm]()
        for piece in self.base.pieces(into):
            digest.update(raw(piece))
            yield piece
        if digest.hexdigest() != self.checksum:
            raise InvalidCheckpoint(
                f"{self.delta}: tensor {self.name} has the wrong checksum after the delta, "
                "which is damaged or was made against other weights; send the whole checkpoint",
                BASE_FIELD,
            )


@dataclass
class _Patched(Derived):
    changes: StoredTensor

    def pieces(self, into: np.ndarray | None = None) -> Iterator[np.ndarray]:
        records, decompressor = self.changes.read_bytes(), zstandard.ZstdDecompressor()
        for piece in self.base.pieces(into):
            end = 4 + int.from_bytes(records[:4].tobytes(), "little")
            frame, records = records[4:end].data, records[end:]
            try:
                if not 0 <= zstandard.frame_content_size(frame) <= len(piece) * (_GAP.itemsize + piece.itemsize):
                    raise ValueError("the frame is larger than any piece needs")
                _patch(bits(piece), np.frombuffer(decompressor.decompress(frame), np.uint8))
            except (zstandard.ZstdError, ValueError, IndexError):
                path = self.changes.shard.path
                raise InvalidCheckpoint(f"{path} is damaged at tensor {self.name}", BASE_FIELD) from None
            yield piece


def patched(base: Tensors, delta: Shard) -> dict[str, Tensor]:
    """Return the result of a delta. Nothing is read until its tensors are."""
    if unexpected := delta.tensors.keys() - base.keys():
        raise InvalidCheckpoint(f"{delta.path}: unexpected tensor {min(unexpected)}")
    return {name: _Patched(old, delta.tensors[name]) if name in delta.tensors else old for name, old in base.items()}


def verified(result: Tensors, delta: Shard) -> dict[str, Tensor]:
    return {name: Verified(new, delta.path, FAST, delta.metadata.get(name, "")) for name, new in result.items()}


def encode_delta(
    new: Tensors, base: Tensors, base_checksum: str, count: Callable[[int], None]
) -> list[memoryview] | None:
    """Return the bytes of a delta's file, or `None` if the whole weights are the better way to send `new`.

    `count` is told the size of each piece that has been compared.
    """
    if any(tensor.dtype != base[name].dtype for name, tensor in new.items()):
        return None
    budget = _Budget(sum(math.prod(tensor.shape) for tensor in new.values()))

    def encode(name: str) -> tuple[bytes, str]:
        records, changed = [], 0
        digest, compressor = HASHES[FAST](), zstandard.ZstdCompressor(level=1)
        for ours, theirs in zip(new[name].pieces(), base[name].pieces(), strict=True):
            after, before = bits(ours), bits(theirs)
            positions = np.flatnonzero(after != before)
            budget.spend(len(after), len(positions))
            gaps = np.diff(positions, prepend=0).astype(_GAP)
            frame = compressor.compress(_planes(gaps) + _planes(after[positions] ^ before[positions]))
            records += [len(frame).to_bytes(4, "little"), frame]
            changed += len(positions)
            digest.update(raw(ours))
            count(ours.nbytes)
        return b"".join(records) if changed else b"", digest.hexdigest()

    try:
        with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1), "delta") as pool:
            encoded = dict(zip(new, pool.map(encode, new), strict=True))
    except _TooDense:
        return None
    changes: Mapping[str, bytes] = {name: records for name, (records, _) in encoded.items() if records}
    metadata = {BASE_KEY: base_checksum} | {name: checksum for name, (_, checksum) in encoded.items()}
    header = safetensors_header({name: ("U8", (len(data),), len(data)) for name, data in changes.items()}, metadata)
    return [memoryview(part) for part in (header, *changes.values())]


class _TooDense(Exception):
    """So many values have changed that a delta would be slower than the whole."""


class _Budget:
    """Allows a tenth of the values seen so far to differ, so that a dense step is given up early.

    A further 4% of all the values may differ anywhere, since a step may rewrite a few tensors and leave the rest.
    """

    def __init__(self, total: int) -> None:
        self._left = total / 25
        self._lock = threading.Lock()

    def spend(self, seen: int, changed: int) -> None:
        with self._lock:
            self._left += seen / 10 - changed
            if self._left < 0:
                self._left = -math.inf  # The other threads stop too.
                raise _TooDense


def _planes(values: np.ndarray) -> bytes:
    return values.view(np.uint8).reshape(-1, values.itemsize).T.tobytes()


def _joined(planes: np.ndarray) -> np.ndarray:
    values = np.empty(planes.shape[::-1], np.uint8)
    for index, plane in enumerate(planes):
        values[:, index] = plane
    return values.view(f"<u{len(planes)}")[:, 0]


def _patch(values: np.ndarray, frame: np.ndarray) -> None:
    rows = _GAP.itemsize + values.itemsize
    planes = frame.reshape(rows, len(frame) // rows)
    positions = _joined(planes[: _GAP.itemsize]).astype(np.intp).cumsum()
    values[positions] = values.take(positions) ^ _joined(planes[_GAP.itemsize :])
