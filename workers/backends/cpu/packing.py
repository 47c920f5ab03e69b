"""Lays a matrix out in the order that the matmul kernel reads it."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numba import njit, uint64

from orchestrator.checkpoints.weight_specs import Matmul, Vector
from workers.backends import memory
from workers.backends.cpu import tiles
from workers.backends.cpu.target import BUNDLE, LANES, STREAMS, WIDENS_FLOAT16
from workers.backends.memory import Arena
from workers.backends.paddle_tensors import Tensor, as_tensor

_TURNS_AT_ONCE = 64


class Packed(NamedTuple):
    spec: Matmul
    panels: Tensor
    """[bundles, STREAMS, BUNDLE, turns, 2 * LANES], padded with zeros. A turn is one pass of the inner loop.

    It takes one word from each stream. In a gated panel, the first vector has gate outputs and the second has the
    matching `up` outputs.
    """
    bias: Tensor | None
    outputs: int
    """The width of its result, which for a gated matrix is half the number of its rows."""
    turns: int
    form: int
    num_panels: int

    @property
    def layout(self) -> tuple[int, int, int]:
        """What a kernel needs to find a weight."""
        return self.panels.data_ptr(), self.turns, self.form


class CpuStaging:
    def __init__(self, *, paired: bool) -> None:
        """With `paired`, the matrices must be bfloat16, and are laid out for matmuls in that type."""
        self._arena = Arena()
        self._paired = paired

    def matrix(self, spec: Matmul, weight: np.ndarray, bias: np.ndarray | None) -> Packed:
        if weight.dtype == np.float16 and not WIDENS_FLOAT16:
            weight = weight.astype(np.float32)
        form = {"float32": tiles.FLOAT32, "bfloat16": tiles.BFLOAT16, "float16": tiles.FLOAT16}[weight.dtype.name]
        if self._paired:
            weight, form = _padded_rows(weight, 2).view(np.float32), tiles.PAIRS
        bits = f"u{weight.itemsize}"
        # Each column of a panel gets the number of its output, counted from 1 so that 0 can stand for padding.
        halves = _halves(np.arange(1, len(weight) + 1), spec.gated)
        count, turns = len(halves[0]), -(-weight.shape[1] // STREAMS)
        sources = np.stack(halves, axis=2 if weight.dtype == memory.BFLOAT16 else 1).reshape(count, 2 * LANES)
        panels = self._arena.take((-(-count // BUNDLE), STREAMS, BUNDLE, turns, 2 * LANES), weight.dtype)
        words = _padded_rows(weight.view(bits), STREAMS).reshape(-1).view(np.uint64)
        _deal(panels.view(bits).reshape(-1), words, padded(sources, BUNDLE), turns, STREAMS, BUNDLE)

        biases = None if bias is None else as_tensor(self._arena.widened(np.stack(_halves(bias, spec.gated), axis=1)))
        outputs = len(weight) // 2 if spec.gated else len(weight)
        return Packed(spec, as_tensor(panels), biases, outputs, turns, form, count)

    def vector(self, spec: Vector, values: np.ndarray) -> Tensor:
        return as_tensor(self._arena.widened(values))


@njit(nogil=True)  # type: ignore[misc, untyped-decorator, unused-ignore]
def _deal(panels: np.ndarray, words: np.ndarray, sources: np.ndarray, turns: int, streams: int, bundle: int) -> None:
    """Copy each output's row into its column of a panel, a few cache lines at a time.

    Rows are transposed as 64-bit words, which moves several inputs at once. Vector code then shifts each stream's
    values out of the words. The indexes are unsigned, which spares Numba's test for negative ones.

    Numba's cache notices changes only in this file, so the layout's sizes come as arguments.
    """
    width, per_word = sources.shape[1], 8 // panels.itemsize
    run, parts = turns * width, streams // per_word
    block = np.empty((parts, _TURNS_AT_ONCE * width), np.uint64)
    for panel in range(len(sources)):
        start = (panel // bundle * bundle * streams + panel % bundle) * run
        for first in range(0, turns, _TURNS_AT_ONCE):
            length = min(_TURNS_AT_ONCE, turns - first)
            for part in range(parts):
                transposed = block[part]
                for column in range(width):
                    output = sources[panel, column]
                    row = ((output - 1) * turns + first) * parts + part
                    for turn in range(length):
                        word = words[uint64(row + turn * parts)] if output else uint64(0)
                        transposed[uint64(turn * width + column)] = word
            for stream in range(streams):
                transposed, shift = block[stream // per_word], uint64(stream % per_word * 8 * panels.itemsize)
                target = panels[start + stream * bundle * run + first * width :]
                for index in range(length * width):
                    target[uint64(index)] = transposed[uint64(index)] >> shift


with suppress(RuntimeError):  # Numba raises if it has no folder that it can write to.
    _deal.enable_caching()


def _halves(array: np.ndarray, gated: bool) -> list[np.ndarray]:
    """The outputs in each panel's first vector and in its second, both as [panels, LANES, ...]."""
    if gated:
        return [_in_groups(part, LANES) for part in np.split(array, 2)]
    return np.split(_in_groups(array, 2 * LANES), 2, axis=1)


def _in_groups(array: np.ndarray, size: int) -> np.ndarray:
    return padded(array, size).reshape(-1, size, *array.shape[1:])


def _padded_rows(matrix: np.ndarray, multiple: int) -> np.ndarray:
    return np.ascontiguousarray(padded(matrix.T, multiple).T)


def padded(array: np.ndarray, multiple: int) -> np.ndarray:
    """The array, followed by as many zeros as make its length a multiple."""
    if missing := -len(array) % multiple:
        return np.concatenate([array, np.zeros((missing, *array.shape[1:]), array.dtype)])
    return array
