"""What all kinds of delta share: a tensor that is read through another, and the check of the result."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from orchestrator.checkpoints.hashes import HASHES
from orchestrator.checkpoints.tensors import Tensor, raw
from orchestrator.errors import InvalidCheckpoint

BASE_FIELD = "base_version"
"""An error names this `field` if sending the whole weights would avoid it."""


def wrong_result(delta: Path, what: str) -> InvalidCheckpoint:
    return InvalidCheckpoint(
        f"{delta}: {what} has the wrong checksum after the delta, "
        "which is damaged or was made against other weights; send the whole checkpoint",
        BASE_FIELD,
    )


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
            raise wrong_result(self.delta, f"tensor {self.name}")
