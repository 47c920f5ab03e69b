"""Regatta's own delta: the values that differ between two sets of weights.

It is one safetensors file, whose metadata has the `base_checksum` and the `checksum` of the result. Each changed tensor
is a uint8 array. That begins with two 32-bit counts for each piece: its changes, and its far gaps. A record for each
piece follows, with the far gaps less 256 in 32 bits, the new values, and then a byte for each change. The byte is the
gap since the change before, or 0 if that gap is far. The first gap counts from just before the piece.

A delta holds the new values themselves, so it can be applied to a copy in another type, and applying it twice is
harmless. It is not compressed, since that would take longer than it saves on a disk or a cluster's network.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from orchestrator.checkpoints.canonical import not_finite
from orchestrator.checkpoints.changes import Change
from orchestrator.checkpoints.derived import BASE_FIELD, Derived
from orchestrator.checkpoints.shard import Shard, StoredTensor
from orchestrator.checkpoints.tensors import DTYPES, PIECE, Tensor, Tensors, all_finite, bits
from orchestrator.checkpoints.xor_delta import XorPatched
from orchestrator.errors import InvalidCheckpoint

DELTA_FILE = "delta.safetensors"
BASE_KEY = "base_checksum"
RESULT_KEY = "checksum"

_COUNT = np.dtype("<u4")
_FAR = 256


class Record(NamedTuple):
    far_gaps: np.ndarray
    values: np.ndarray
    gaps: np.ndarray

    @classmethod
    def of(cls, positions: np.ndarray, values: np.ndarray) -> "Record":
        gaps = positions + 1
        gaps[1:] -= gaps[:-1]
        near, far = gaps.astype(np.uint8), (gaps >= _FAR).nonzero()
        near[far] = 0
        return cls((gaps[far] - _FAR).astype(_COUNT), bits(values), near)

    def positions(self) -> np.ndarray:
        gaps = self.gaps.astype(np.intp)
        gaps[(self.gaps == 0).nonzero()] = self.far_gaps.astype(np.intp) + _FAR
        gaps[:1] -= 1
        return gaps.cumsum(out=gaps)


def entry_parts(records: list[Record]) -> list[np.ndarray]:
    """Return the arrays whose bytes make up a changed tensor's entry."""
    counts = np.array([(len(record.gaps), len(record.far_gaps)) for record in records], _COUNT)
    return [counts, *(part for record in records for part in record)]


def is_xor(delta: Shard) -> bool:
    return RESULT_KEY not in delta.metadata


def read_changes(entry: StoredTensor, tensor: Tensor) -> Iterator[Change]:
    """Yield a change for each piece of the tensor. Its positions lie inside the piece, and its values are finite."""
    dtype, size, shard = DTYPES[tensor.dtype], math.prod(tensor.shape), entry.shard
    firsts, offset = range(0, size, PIECE), entry.start

    def take(length: int) -> np.ndarray:
        nonlocal offset
        if (offset := offset + length) > entry.end:
            raise ValueError("the entry is too short")
        return shard.read(offset - length, length)

    try:
        counts = take(2 * _COUNT.itemsize * len(firsts)).view(_COUNT).reshape(-1, 2).tolist()
        for first, (changed, far) in zip(firsts, counts, strict=True):
            if not far <= changed <= PIECE:
                raise ValueError("a piece has too many changes")
            start, end = far * _COUNT.itemsize, far * _COUNT.itemsize + changed * dtype.itemsize
            data = take(end + changed)
            record = Record(data[:start].view(_COUNT), data[start:end].view(dtype), data[end:])
            positions = record.positions()
            if changed and positions[-1] >= min(PIECE, size - first):
                raise ValueError("a position lies outside its piece")
            if changed and not all_finite(record.values):
                raise not_finite(shard.path, entry.name, record.values)
            yield Change(first, positions, record.values)
    except ValueError:
        raise InvalidCheckpoint(f"{shard.path} is damaged at tensor {entry.name}", BASE_FIELD) from None


@dataclass
class _Patched(Derived):
    entry: StoredTensor

    def pieces(self, into: np.ndarray | None = None) -> Iterator[np.ndarray]:
        for piece, change in zip(self.base.pieces(into), read_changes(self.entry, self), strict=True):
            bits(piece)[change.positions] = bits(change.values)
            yield piece


def patched(base: Tensors, delta: Shard) -> dict[str, Tensor]:
    """Return the result of a delta. Nothing is read until its tensors are."""
    if unexpected := delta.tensors.keys() - base.keys():
        raise InvalidCheckpoint(f"{delta.path}: unexpected tensor {min(unexpected)}")
    kind = XorPatched if is_xor(delta) else _Patched
    return {name: kind(old, delta.tensors[name]) if name in delta.tensors else old for name, old in base.items()}
