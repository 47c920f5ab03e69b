"""The deltas of store formats 2 to 4, which are still read.

The metadata has the fast hash of every tensor of the result. Each changed tensor has one record for each piece: a
32-bit length, and a zstd frame of that length. A frame holds the 32-bit gaps between the changed positions and then
each value's new bits XOR its old bits, both split into byte planes.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import zstandard

from orchestrator.checkpoints.derived import BASE_FIELD, Derived
from orchestrator.checkpoints.shard import StoredTensor
from orchestrator.checkpoints.tensors import bits
from orchestrator.errors import InvalidCheckpoint

_GAP_BYTES = 4


@dataclass
class XorPatched(Derived):
    changes: StoredTensor

    def pieces(self, into: np.ndarray | None = None) -> Iterator[np.ndarray]:
        records, decompressor = self.changes.read_bytes(), zstandard.ZstdDecompressor()
        for piece in self.base.pieces(into):
            end = 4 + int.from_bytes(records[:4].tobytes(), "little")
            frame, records = records[4:end].data, records[end:]
            try:
                if not 0 <= zstandard.frame_content_size(frame) <= len(piece) * (_GAP_BYTES + piece.itemsize):
                    raise ValueError("the frame is larger than any piece needs")
                _patch(bits(piece), np.frombuffer(decompressor.decompress(frame), np.uint8))
            except (zstandard.ZstdError, ValueError, IndexError):
                path = self.changes.shard.path
                raise InvalidCheckpoint(f"{path} is damaged at tensor {self.name}", BASE_FIELD) from None
            yield piece


def _joined(planes: np.ndarray) -> np.ndarray:
    values = np.empty(planes.shape[::-1], np.uint8)
    for index, plane in enumerate(planes):
        values[:, index] = plane
    return values.view(f"<u{len(planes)}")[:, 0]


def _patch(values: np.ndarray, frame: np.ndarray) -> None:
    rows = _GAP_BYTES + values.itemsize
    planes = frame.reshape(rows, len(frame) // rows)
    positions = _joined(planes[:_GAP_BYTES]).astype(np.intp).cumsum()
    values[positions] = values.take(positions) ^ _joined(planes[_GAP_BYTES:])
