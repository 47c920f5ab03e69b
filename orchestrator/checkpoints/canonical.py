"""The one form in which weights are stored, so that equal weights give equal bytes.

Checksums outlive releases: any change to these bytes needs a new store format.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.config import Config
from orchestrator.checkpoints.files import confine, exists, read_json
from orchestrator.checkpoints.hashes import FAST, HASHES
from orchestrator.checkpoints.rope import rope_parameters
from orchestrator.checkpoints.shard import safetensors_header
from orchestrator.checkpoints.tensors import Joined, Tensor, Tensors, all_finite, byte_size, in_parallel, raw
from orchestrator.errors import InvalidCheckpoint


def canonical_header(tensors: Tensors) -> bytes:
    entries = {name: (tensor.dtype, tensor.shape, byte_size(tensor)) for name, tensor in tensors.items()}
    return safetensors_header(entries, {"format": "pt"})


def canonical_size(tensors: Tensors) -> int:
    return len(canonical_header(tensors)) + sum(map(byte_size, tensors.values()))


class Checksum:
    """A version's `checksum`: the fast hash of its canonical header and of each tensor's fast hash, in hex.

    Each tensor is hashed apart, so that a thread can take it while it is reading it anyway.
    """

    def __init__(self, tensors: Tensors) -> None:
        self._header = canonical_header(tensors)
        self._digests = {name: HASHES[FAST]() for name in tensors}

    def add(self, name: str, piece: np.ndarray) -> None:
        self._digests[name].update(raw(piece))

    def hexdigest(self) -> str:
        total = HASHES[FAST]()
        total.update(self._header + "".join(digest.hexdigest() for digest in self._digests.values()).encode())
        return total.hexdigest()


def is_sha256(checksum: str) -> bool:
    """Up to store format 4, a version's checksum was the SHA-256 of its canonical file. Such a version keeps it."""
    return len(checksum) == 64


def checksum_of(tensors: Tensors, count: Callable[[int], None] = lambda _: None) -> str:
    checksum = Checksum(tensors)

    def add(name: str) -> None:
        for piece in tensors[name].pieces():
            checksum.add(name, piece)
            count(piece.nbytes)

    with in_parallel(add, tensors) as results:
        list(results)
    return checksum.hexdigest()


def canonical_pieces(
    source: Path | str, tensors: Tensors, *, check: bool = True, checksum: Checksum | None = None
) -> Iterator[memoryview]:
    """Yield the tensors as one safetensors file, in pieces of a few megabytes. `check` refuses NaN and infinity.

    Checks go on until the last piece, so the bytes are valid only if the iterator ends without an error.
    """
    yield memoryview(canonical_header(tensors))
    for name, tensor in tensors.items():
        pieces = tensor.pieces()
        for values in pieces:
            if check and not all_finite(values):
                for _ in pieces:  # If a delta has the wrong base, its checksum gives the better explanation.
                    pass
                raise not_finite(source, _culprit(name, tensor), values)
            if checksum:
                checksum.add(name, values)
            yield raw(values)


def not_finite(source: Path | str, name: str, values: np.ndarray) -> InvalidCheckpoint:
    found = "NaN" if np.isnan(values.astype(np.float32)).any() else "infinity"
    return InvalidCheckpoint(f"{source}: tensor {name} contains {found}")


def _culprit(name: str, tensor: Tensor) -> str:
    """Name the single expert that is not finite, if the tensor was fused from such."""
    parts = tensor.parts if isinstance(tensor, Joined) else ()
    return next((part.name for part in parts if not all(map(all_finite, part.pieces()))), name)


def check_config(source: Path, served: Architecture, within: Path | None = None) -> None:
    """Refuse a checkpoint whose config.json, if it has one, computes differently from the served model."""
    if not exists(confine(source, within) / "config.json"):
        return
    given = Architecture.from_config(read_json(source / "config.json", within))
    if _computation(given) != _computation(served):
        theirs, ours = _comparable(given.config), _comparable(served.config)
        causes = (
            f"{key} is {theirs.get(key)}, but the served model's is {ours.get(key)}" for key in _causes(theirs, ours)
        )
        raise InvalidCheckpoint(f"{source / 'config.json'} is for another architecture: {'; '.join(causes)}")


def _computation(architecture: Architecture) -> Architecture:
    """Leave out what has no effect on logits."""
    return replace(architecture, eos_token_ids=(), max_positions=0)


def _comparable(config: Config) -> Config:
    """Spell the rotary embeddings as transformers 4 did, where each of their options has a key of its own."""
    scaling = dict(rope_parameters(config))
    beside = {key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor")}
    return {**config, **beside, "rope_parameters": None, "rope_scaling": scaling}


def _causes(theirs: Config, ours: Config) -> list[str]:
    """Return the keys that make two models differ. Many others differ only because of who saved the configs."""
    if theirs["model_type"] != ours["model_type"]:
        return ["model_type"]

    def matters(key: str, config: Config, other: Config) -> bool:
        try:
            changed = Architecture.from_config({**config, key: other.get(key)})
        except InvalidCheckpoint:
            return True
        return _computation(changed) != _computation(Architecture.from_config(config))

    # A key that matters to only one of the configs may just be another spelling, so those that matter to both win.
    differing = [key for key in {**ours, **theirs} if theirs.get(key) != ours.get(key)]
    votes = {key: matters(key, theirs, ours) + matters(key, ours, theirs) for key in differing}
    return [key for key in differing if votes[key] == max(votes.values())]
