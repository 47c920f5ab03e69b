"""Lays a LoRA adapter out in the order that the kernels of lora.py read it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from orchestrator.checkpoints.weight_specs import LowRank, Matmul
from workers.backends.cpu import lora
from workers.backends.cpu.packing import padded
from workers.backends.cpu.target import LANES, LINE
from workers.backends.memory import BFLOAT16, reserve
from workers.backends.paddle_tensors import Tensor, as_tensor
from workers.model.adapters import Updates


class PackedAdapter(NamedTuple):
    words: Tensor
    """All its matrices, in the compute dtype."""
    records: np.ndarray
    """A row for each LoRA target, with the fields that lora.py names. A target that it leaves alone has zeros."""


def pack_adapter(updates: Updates, targets: Sequence[Matmul], per_word: int) -> PackedAdapter:
    """The adapter gets its own mapping, since an `Arena` would use up those kept for the next full update."""
    memory = _Strips(updates, per_word)
    records = np.zeros((len(targets), lora.RECORD_SIZE), np.int64)
    for target, modules in updates.items():
        # Each module's part of `A @ x` begins at a whole word.
        stacked = np.concatenate([padded(module.a, per_word) for module in modules])
        record, first_word = [*memory.add(stacked), len(stacked), len(modules)], 0
        for module in modules:
            first_vector, b = _in_vectors(module, gated=targets[target].gated)
            address, words = memory.add(b)
            record += (address, words, first_word, first_vector, first_vector + len(b) // LANES)
            first_word += words
        records[target, : len(record)] = record
    return PackedAdapter(as_tensor(memory.words), records)


def _in_vectors(module: LowRank, *, gated: bool) -> tuple[int, np.ndarray]:
    """The first vector of outputs that a module adds to, and its B with rows of zeros that fill whole vectors.

    In a gated matrix, the outputs of `up` begin with a new vector. In any other, two modules may share one.
    """
    if gated:
        return -(-module.first_output // LANES), padded(module.b, LANES)
    first_vector, before = divmod(module.first_output, LANES)
    return first_vector, padded(np.pad(module.b, ((before, 0), (0, 0))) if before else module.b, LANES)


class _Strips:
    """Puts matrices end to end, each as strips of [words of inputs, LANES outputs]. The last strip may be narrower."""

    def __init__(self, updates: Updates, per_word: int) -> None:
        shapes = [matrix.shape for modules in updates.values() for _, *both in modules for matrix in both]
        # This allows for any padding. The pages that it leaves unwritten cost nothing.
        self.words = reserve((sum((rows + 2 * LANES) * (columns + 1) + LINE for rows, columns in shapes),))
        self._per_word, self._used = per_word, 0

    def add(self, matrix: np.ndarray) -> tuple[int, int]:
        """Copy a matrix of [outputs, inputs]. Returns its address, and how many words its inputs take."""
        if self._per_word == 2:
            matrix = np.ascontiguousarray(padded(matrix.T, 2).T, BFLOAT16).view(np.float32)
        words, whole = matrix.shape[1], len(matrix) - len(matrix) % LANES
        place = self.words[self._used : self._used + matrix.size]
        place[: whole * words].reshape(-1, words, LANES)[...] = matrix[:whole].reshape(-1, LANES, words).swapaxes(1, 2)
        place[whole * words :] = matrix[whole:].T.ravel()
        self._used += matrix.size + -matrix.size % LINE
        return place.ctypes.data, words
