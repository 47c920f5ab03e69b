"""Reads a stored version: an adapter, or a whole file with any deltas applied to each piece as it passes."""

from collections.abc import Callable, Iterator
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
from orchestrator.checkpoints.tensors import DTYPES, Tensors, raw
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
                for piece in tensor.pieces(array.reshape(-1)):
                    check(piece)
                yield name, array

    def file_bytes(self) -> Iterator[memoryview]:
        """Yield the version's canonical file."""
        with self.open() as tensors, self._checking(tensors) as check:
            yield memoryview(canonical_header(tensors))
            for tensor in tensors.values():
                for piece in tensor.pieces():
                    check(piece)
                    yield raw(piece)

    def check(self) -> None:
        """Make the pass for its verification alone."""
        for _ in self.file_bytes() if self.verify else ():
            pass

    @contextmanager
    def _checking(self, tensors: Tensors) -> Iterator[Callable[[np.ndarray], None]]:
        """Yield a function to call with each piece, while that is still in the processor's cache."""
        expected = self.weights.digest or self.weights.checksum
        digest = hash_behind(expected)
        digest.update(canonical_header(tensors))

        def check(piece: np.ndarray) -> None:
            if self.verify:
                digest.update(raw(piece))
            self.meter.advance(piece.nbytes)

        yield check
        if self.verify and (actual := digest.hexdigest()) != expected:
            raise InvalidCheckpoint(f"{self.folder} is damaged: its checksum is {actual}, not {expected}")
