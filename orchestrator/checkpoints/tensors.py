"""A tensor that is read in pieces, whether it lies in a file, in a trainer's memory or under a delta."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol, TypeVar

import ml_dtypes
import numpy as np

DTYPES: dict[str, np.dtype[Any]] = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F16": np.dtype(np.float16),
    "F32": np.dtype(np.float32),
}
TORCH_DTYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
"""The same types as PyTorch, Paddle and NumPy spell them."""
PIECE = 1 << 20
"""The number of values in a piece. Stored deltas are divided by it, so changing it needs a new store format."""
_MAX_THREADS = 8
"""Memory cannot feed more threads than this."""

T = TypeVar("T")
R = TypeVar("R")


class Tensor(Protocol):
    @property
    def name(self) -> str:
        """The name in its source, with any wrapper's prefix."""

    @property
    def dtype(self) -> str:
        """The type as safetensors spells it."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def pieces(self, into: np.ndarray | None = None) -> Iterator[np.ndarray]:
        """Yield the values in flat runs of `PIECE`. If a flat array `into` is given, the runs are slices of it.

        Several threads may read one tensor at once.
        """


Tensors = Mapping[str, Tensor]
"""A model's tensors under their canonical names, in the order of `Architecture.tensor_shapes()`."""


@dataclass(frozen=True)
class Joined:
    """The values of its parts, one after another, in a type that holds all of them exactly."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    parts: Sequence[Tensor]

    def pieces(self, into: np.ndarray | None = None) -> Iterator[np.ndarray]:
        return regrouped((piece for part in self.parts for piece in part.pieces()), self, PIECE, into)


def regrouped(
    runs: Iterable[np.ndarray], tensor: Tensor, length: int, into: np.ndarray | None = None
) -> Iterator[np.ndarray]:
    """Copy runs of any length, which together are the tensor's values, into runs of this length and of its type."""
    total, first, filled = math.prod(tensor.shape), 0, 0
    for run in runs:
        rest = run
        while len(rest):
            if not filled:
                size = min(length, total - first)
                group = np.empty(size, DTYPES[tensor.dtype]) if into is None else into[first : first + size]
            taken = min(len(rest), size - filled)
            group[filled : filled + taken], rest = rest[:taken], rest[taken:]
            filled += taken
            if filled == size:
                yield group
                first, filled = first + size, 0


@contextmanager
def in_parallel(work: Callable[[T], R], items: Iterable[T], threads: int | None = None) -> Iterator[Iterator[R]]:
    """Yield the results in order. Once the block has ended, nothing runs any more, so its files may be closed."""
    pool = ThreadPoolExecutor(min(_MAX_THREADS, threads or os.cpu_count() or 1), "tensors")
    try:
        yield pool.map(work, items)
    finally:
        pool.shutdown(cancel_futures=True)


def as_array(tensor: Tensor) -> np.ndarray:
    array = np.empty(tensor.shape, DTYPES[tensor.dtype])
    for _ in tensor.pieces(array.reshape(-1)):
        pass
    return array


def byte_size(tensor: Tensor) -> int:
    return math.prod(tensor.shape) * DTYPES[tensor.dtype].itemsize


def bits(values: np.ndarray) -> np.ndarray:
    return values.view(f"u{values.itemsize}")


def raw(values: np.ndarray) -> memoryview:
    return values.view(np.uint8).data


def all_finite(values: np.ndarray) -> bool:
    """This compares bits, since NumPy has vector code for 16-bit integers but not for 16-bit floats."""
    above, below = _infinities(values.dtype)
    return bool(int(values.view(f"i{values.itemsize}").max()) < above and int(bits(values).max()) < below)


@cache
def _infinities(dtype: np.dtype[Any]) -> list[int]:
    return list(map(int, bits(np.array([np.inf, -np.inf], dtype))))
