"""Reads a stored version: an adapter, or a whole file with any deltas applied to each piece as it passes."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.canonical import Checksum, canonical_header, is_sha256
from orchestrator.checkpoints.changes import Change, Changes
from orchestrator.checkpoints.delta import DELTA_FILE, is_xor, patched, read_changes
from orchestrator.checkpoints.files import open_file
from orchestrator.checkpoints.hashes import hash_behind
from orchestrator.checkpoints.layout import SINGLE_FILE
from orchestrator.checkpoints.reader import as_model
from orchestrator.checkpoints.shard import Shard
from orchestrator.checkpoints.tensors import DTYPES, PIECE, Tensors, byte_size, raw
from orchestrator.errors import InvalidCheckpoint
from orchestrator.protocol.progress import Meter
from orchestrator.protocol.weights import StoredWeights
from orchestrator.store.working import open_copy


def file_digest(file: Shard, like: str = "", count: Callable[[int], None] = lambda _: None) -> str:
    """Hash a file's own bytes, with the hash that gave the digest `like`."""
    digest = hash_behind(like)
    for start in range(0, file.size, PIECE):
        digest.update(data := file.read(start, min(PIECE, file.size - start)))
        count(len(data))
    return digest.hexdigest()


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
    uses_copy: bool = True
    """Whether a working copy may stand in for the stored files. Then an error may be only the copy's fault."""

    def without_copy(self) -> Self:
        return replace(self, uses_copy=False)

    @property
    def folder(self) -> Path:
        return self.versions / self.weights.folder

    @contextmanager
    def open(self) -> Iterator[Tensors]:
        """Yield the tensors, unverified. All files are opened first, so the version may be pruned meanwhile."""
        paths = file_paths(self.versions, self.weights)
        with ExitStack() as files:
            may_use_copy = self.uses_copy and self.verify and not is_sha256(self.weights.checksum)
            copy = files.enter_context(open_copy(self.versions, paths)) if may_use_copy else None
            whole, applied = copy or (_open_shard(files, paths[0]), 1)
            tensors = self._tensors_of(whole)
            for path in paths[applied:]:
                tensors = patched(tensors, _open_shard(files, path))
            yield tensors

    @contextmanager
    def changes_after(self, known: int) -> Iterator[Changes | None]:
        """Yield the verified changes that follow the first `known` files, or `None` if a delta holds no new values."""
        paths = file_paths(self.versions, self.weights)
        with ExitStack() as files:
            tensors = self._tensors_of(_open_shard(files, paths[0]))
            deltas = [_open_shard(files, path) for path in paths[known:]]
            for delta, stored in zip(deltas, self.weights.files[known:], strict=True):
                _compare(delta.path.parent, file_digest(delta, stored.digest), stored.digest)

            def changes(name: str) -> Iterator[Change]:
                self.meter.advance(byte_size(tensors[name]))
                for entry in filter(None, (delta.tensors.get(name) for delta in deltas)):
                    yield from read_changes(entry, tensors[name])

            yield None if any(map(is_xor, deltas)) else changes

    def arrays(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each tensor as a new array, in the order of the stored file."""
        with self.open() as tensors, self._checking(tensors) as check:
            for name, tensor in tensors.items():
                array = np.empty(tensor.shape, DTYPES[tensor.dtype])
                for piece in tensor.pieces(array.reshape(-1)):
                    check(name, piece)
                yield name, array

    def file_bytes(self) -> Iterator[memoryview]:
        """Yield the version's canonical file."""
        with self.open() as tensors, self._checking(tensors) as check:
            yield memoryview(canonical_header(tensors))
            for name, tensor in tensors.items():
                for piece in tensor.pieces():
                    check(name, piece)
                    yield raw(piece)

    def check(self) -> None:
        """Verify the stored files themselves. What they add up to was verified when the last one was stored."""
        paths = file_paths(self.versions, self.weights)
        with ExitStack() as files:
            shards = [_open_shard(files, path) for path in paths] if self.verify else []
            for shard, stored in zip(shards, self.weights.files, strict=False):
                count = self.meter.advance if shard is shards[0] else lambda _: self.meter.advance(0)
                _compare(shard.path.parent, file_digest(shard, stored.digest, count), stored.digest)

    def _tensors_of(self, whole: Shard) -> Tensors:
        if not self.weights.rank:
            return as_model(whole.path, whole.tensors.values(), self.architecture)
        if any(tensor.dtype != "F32" for tensor in whole.tensors.values()):
            raise InvalidCheckpoint(f"{self.folder} is damaged: an adapter is stored as float32")
        return whole.tensors

    @contextmanager
    def _checking(self, tensors: Tensors) -> Iterator[Callable[[str, np.ndarray], None]]:
        """Yield a function to call with each piece, while that is still in the processor's cache."""
        by_file = is_sha256(self.weights.checksum)
        expected = self.weights.digest if by_file and self.weights.digest else self.weights.checksum
        checksum, digest = Checksum(tensors), hash_behind(expected)
        digest.update(canonical_header(tensors))

        def check(name: str, piece: np.ndarray) -> None:
            if self.verify and by_file:
                digest.update(raw(piece))
            elif self.verify:
                checksum.add(name, piece)
            self.meter.advance(piece.nbytes)

        yield check
        if self.verify:
            _compare(self.folder, (digest if by_file else checksum).hexdigest(), expected)


def _open_shard(files: ExitStack, path: Path) -> Shard:
    return Shard(path, files.enter_context(open_file(path)))


def _compare(folder: Path, actual: str, expected: str) -> None:
    if actual != expected:
        raise InvalidCheckpoint(f"{folder} is damaged: its checksum is {actual}, not {expected}")
