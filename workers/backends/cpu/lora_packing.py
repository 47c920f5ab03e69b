"""Lays a LoRA adapter out in the order that the kernels of lora.py read it."""

import math
from collections.abc import Sequence
from itertools import accumulate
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
    """A row for each matrix of each LoRA target, with the fields that lora.py names, or zeros if it is left alone."""
    ranks: np.ndarray
    """For each LoRA target, the length of `A @ x`."""


def first_records(targets: Sequence[Matmul]) -> list[int]:
    """The number of each target's first record, and then the number of all records."""
    return list(accumulate((target.count or 1 for target in targets), initial=0))


def pack_adapter(updates: Updates, targets: Sequence[Matmul], per_word: int) -> PackedAdapter:
    """The adapter gets its own mapping, since an `Arena` would use up those kept for the next full update."""
    memory, firsts = _Strips(updates, per_word), first_records(targets)
    records = np.zeros((firsts[-1], lora.RECORD_SIZE), np.int64)
    for target, modules in updates.items():
        # Each module's part of `A @ x` begins at a whole word.
        stacked = np.concatenate([padded(module.a, per_word, -2) for module in modules], axis=-2)
        fields: list[np.ndarray | int] = [*memory.add(stacked), stacked.shape[-2], len(modules)]
        first_word = 0
        for module in modules:
            first_vector, b = _in_vectors(module, gated=targets[target].gated)
            addresses, words = memory.add(b)
            fields += (addresses, words, first_word, first_vector, first_vector + b.shape[-2] // LANES)
            first_word += words
        records[firsts[target] : firsts[target + 1], : len(fields)] = np.transpose(np.broadcast_arrays(*fields))
    return PackedAdapter(as_tensor(memory.words), records, records[firsts[:-1], lora.RANKS])


def _in_vectors(module: LowRank, *, gated: bool) -> tuple[int, np.ndarray]:
    """The first vector of outputs that a module adds to, and its B with rows of zeros that fill whole vectors.

    In a gated matrix, the outputs of `up` begin with a new vector. In any other, two modules may share one.
    """
    if gated:
        return -(-module.first_output // LANES), padded(module.b, LANES, -2)
    first_vector, before = divmod(module.first_output, LANES)
    return first_vector, padded(np.pad(module.b, ((before, 0), (0, 0))) if before else module.b, LANES, -2)


class _Strips:
    """Puts matrices end to end, each as strips of [words of inputs, LANES outputs]. The last strip may be narrower."""

    def __init__(self, updates: Updates, per_word: int) -> None:
        shapes = [matrix.shape for modules in updates.values() for _, *both in modules for matrix in both]
        # This allows for any padding. The pages that it leaves unwritten cost nothing.
        sizes = (math.prod(count) * ((rows + 2 * LANES) * (columns + 1) + LINE) for *count, rows, columns in shapes)
        self.words = reserve((sum(sizes),))
        self._per_word, self._used = per_word, 0

    def add(self, matrices: np.ndarray) -> tuple[np.ndarray, int]:
        """Copy [outputs, inputs], or a stack of those. Returns each one's address, and the words of its inputs."""
        if self._per_word == 2:
            matrices = np.ascontiguousarray(padded(matrices, 2, -1), BFLOAT16).view(np.float32)
        stack = matrices.reshape(-1, *matrices.shape[-2:])
        count, outputs, words = stack.shape
        whole, size = outputs - outputs % LANES, outputs * words
        places = self.words[self._used :][: count * (size + -size % LINE)].reshape(count, -1)
        strips = places[:, : whole * words].reshape(count, -1, words, LANES)
        strips[...] = stack[:, :whole].reshape(count, -1, LANES, words).mT
        places[:, whole * words : size] = stack[:, whole:].mT.reshape(count, -1)
        self._used += places.size
        return places.ctypes.data + places.strides[0] * np.arange(count), words
