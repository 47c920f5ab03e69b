"""Reads a stored version: an adapter, or a whole file with any deltas applied to each piece as it passes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.canonical import canonical_header
from orchestrator.checkpoints.delta import DELTA_FILE, patched
from orchestrator.checkpoints.files import open_file
from orchestrator.checkpoints.hashes import hash_behind
from orchestrator.checkpoints.layout import SINGLE_FILE
from orchestrator.checkpoints.reader import open_checkpoint
from orchestrator.checkpoints.shard import Shard
from orchestrator.checkpoints.tensors import DTYPES, Tensor, Tensors, raw
from orchestrator.errors import InvalidCheckpoint
from orchestrator.protocol.progress import Meter
from orchestrator.protocol.weights import StoredWeights


def file_paths(versions: Path, weights: StoredWeights) -> list[Path]:
    """Return where each of `weights.files` lies in a folder of versions."""
    whole, *deltas = weights.files
    return [versions / whole.folder / SINGLE_FILE, *(versions / delta.folder / DELTA_FILE for delta in deltas)]


@dataclass(frozen=True)
class VersionReader:
    """One pass over a version. With `verify`, what was read is valid only if the pass ends without an error."""

    versions: Path
    weights: StoredWeights
    architecture: Architecture
    meter: Meter
    verify: bool = True

    @property
    def folder(self) -> Path:
        return self.versions / self.weights.folder

    @contextmanager
    def open(self) -> Iterator[Tensors]:
        """Yield the tensors, unverified. All files are opened first, so the version may be pruned meanwhile."""
        whole, *deltas = file_paths(self.versions, self.weights)
        with ExitStack() as files:
            tensors: Tensors
            if self.weights.rank:
                tensors = Shard(whole, files.enter_context(open_file(whole))).tensors
                if any(tensor.dtype != "F32" for tensor in tensors.values()):
                    raise InvalidCheckpoint(f"{self.folder} is damaged: an adapter is stored as float32")
            else:
                tensors = files.enter_context(open_checkpoint(whole, self.architecture))
            for path in deltas:
                tensors = patched(tensors, Shard(path, files.enter_context(open_file(path))))
            yield tensors

    def arrays(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each tensor as a new array, in the order of the stored file."""
        with self.open() as tensors, self._checking(tensors) as check:
            for name, tensor in tensors.items():
                array = np.empty(tensor.shape, DTYPES[tensor.dtype])
                for _ in check.pieces(tensor, array.reshape(-1)):
                    pass
                yield name, array

    def file_bytes(self) -> Iterator[memoryview]:
        """Yield the version's canonical file."""
        with self.open() as tensors, self._checking(tensors) as check:
            yield memoryview(canonical_header(tensors))
            for tensor in tensors.values():
                yield from map(raw, check.pieces(tensor))

    def check(self) -> None:
        """Make the pass for its verification alone."""
        for _ in self.file_bytes() if self.verify else ():
            pass

    @contextmanager
    def _checking(self, tensors: Tensors) -> Iterator["_Check"]:
        check = _Check(self, canonical_header(tensors))
        yield check
        if self.verify and (actual := check.digest.hexdigest()) != check.expected:
            raise InvalidCheckpoint(f"{self.folder} is damaged: its checksum is {actual}, not {check.expected}")


class _Check:
    """Hashes each piece while it is still in the processor's cache."""

    def __init__(self, reader: VersionReader, header: bytes) -> None:
        self.expected = reader.weights.digest or reader.weights.checksum
        self.digest = hash_behind(self.expected)
        self.digest.update(header)
        self._reader = reader

    def pieces(self, tensor: Tensor, into: np.ndarray | None = None) -> Iterator[np.ndarray]:
        for piece in tensor.pieces(into):
            if self._reader.verify:
                self.digest.update(raw(piece))
            self._reader.meter.advance(piece.nbytes)
            yield piece
