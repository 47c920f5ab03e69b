"""Lays a matrix out in the order that the matmul kernel reads it."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numba import njit, uint64

from orchestrator.checkpoints.weight_specs import Matmul, Norm, Places, Vector, WeightSpec
from workers.backends import memory
from workers.backends.cpu import tiles
from workers.backends.cpu.simd import as_argument
from workers.backends.cpu.target import BUNDLE, LANES, PANEL, STREAMS, WIDENS_FLOAT16
from workers.backends.host_arrays import HostArray, copies_of
from workers.backends.memory import Arena
from workers.backends.paddle_tensors import Tensor, as_tensor
from workers.model.patching import ArrayCopy

_TURNS_AT_ONCE = 64


class Packed(NamedTuple):
    spec: Matmul
    panels: Tensor
    """[bundles, STREAMS, BUNDLE, turns, 2 * LANES], padded with zeros. A turn is one pass of the inner loop.

    It takes one word from each stream. In a gated panel, the first vector has gate outputs and the second has the
    matching `up` outputs. Each matrix of a stack begins a new bundle.
    """
    bias: Tensor | None
    outputs: int
    """The width of its result, which for a gated matrix is half the number of its rows."""
    turns: int
    form: int
    num_panels: int
    """The number of panels in one matrix."""

    @property
    def layout(self) -> tuple[int, int, int]:
        """What a kernel needs to find a weight."""
        return self.panels.data_ptr(), self.turns, self.form

    @property
    def arguments(self) -> tuple[int, ...]:
        """What a matmul takes: the layout, the number of panels, and the address of the bias or 0."""
        return *self.layout, self.num_panels, 0 if self.bias is None else self.bias.data_ptr()


class Values(NamedTuple):
    tensor: Tensor
    epsilon: int
    """A norm's epsilon, as a job's argument."""


class CpuStaging:
    def __init__(self, *, paired: bool) -> None:
        """With `paired`, the matrices are rounded to bfloat16, and laid out for matmuls in that type."""
        self._arena = Arena()
        self._paired = paired
        self._staged: dict[WeightSpec, tuple[Any, list[HostArray]]] = {}

    def matrix(self, spec: Matmul, weight: np.ndarray, bias: np.ndarray | None) -> Packed:
        if weight.dtype == np.float16 and not WIDENS_FLOAT16:
            weight = weight.astype(np.float32)
        form = {"float32": tiles.FLOAT32, "bfloat16": tiles.BFLOAT16, "float16": tiles.FLOAT16}[weight.dtype.name]
        if self._paired:
            weight, form = _padded_rows(weight.astype(memory.BFLOAT16, copy=False), 2).view(np.float32), tiles.PAIRS
        bits, (outputs, inputs), matrices = f"u{weight.itemsize}", weight.shape[-2:], spec.count or 1
        # Each column of a panel gets the number of its output, counted from 1 so that 0 can stand for padding.
        halves = _halves(np.arange(1, matrices * outputs + 1).reshape(matrices, outputs), spec.gated)
        count, turns = halves[0].shape[1], -(-inputs // STREAMS)
        sources = np.stack(halves, axis=3 if weight.dtype == memory.BFLOAT16 else 2).reshape(matrices, count, PANEL)
        columns = padded(sources, BUNDLE, 1).reshape(-1, PANEL)
        panels = self._arena.take((len(columns) // BUNDLE, STREAMS, BUNDLE, turns, PANEL), weight.dtype)
        words = _padded_rows(weight.view(bits), STREAMS).reshape(-1).view(np.uint64)
        _deal(panels.view(bits).reshape(-1), words, columns, turns, STREAMS, BUNDLE)

        turn, stream = np.divmod(np.arange(inputs), STREAMS)
        panel, column = np.divmod(_places_of(sources[0]), PANEL)
        places = Places(
            np.arange(matrices) * (panels.size // matrices),
            (panel // BUNDLE * BUNDLE * STREAMS + panel % BUNDLE) * turns * PANEL + column,
            (stream * BUNDLE * turns + turn) * PANEL,
        )
        if self._paired:  # Each word has two inputs.
            pairs = np.add.outer(2 * places.inputs, [0, 1]).ravel()[: spec.inputs]
            arrays = [HostArray(panels.view(memory.BFLOAT16), Places(2 * places.matrices, 2 * places.outputs, pairs))]
        else:
            arrays = [HostArray(panels, places)]
        if bias is not None:
            bias = self._arena.widened(np.stack(_halves(bias.reshape(matrices, outputs), spec.gated), axis=2))
            order = _places_of(np.stack(halves, axis=2)[0])
            arrays.append(HostArray(bias, Places.in_order(matrices, count * PANEL)._replace(outputs=order)))
        biases = None if bias is None else as_tensor(bias)
        packed = Packed(spec, as_tensor(panels), biases, outputs // 2 if spec.gated else outputs, turns, form, count)
        self._staged[spec] = packed, arrays
        return packed

    def vector(self, spec: Vector, values: np.ndarray) -> Values:
        epsilon, copy = as_argument(spec.epsilon if isinstance(spec, Norm) else 0), self._arena.widened(values)
        vector = Values(as_tensor(copy), epsilon)
        self._staged[spec] = vector, [HostArray(copy, Places.in_order(1, len(copy)))]
        return vector

    def copy(self, original: "CpuStaging", spec: WeightSpec) -> tuple[Any, list[ArrayCopy]]:
        staged, originals = original._staged[spec]
        arrays, copies = copies_of(originals, self._arena)
        if isinstance(spec, Vector):
            staged = staged._replace(tensor=as_tensor(arrays[0].values))
        else:
            panels = arrays[0].values.view(np.float32) if self._paired else arrays[0].values
            staged = staged._replace(panels=as_tensor(panels), bias=as_tensor(arrays[1].values) if arrays[1:] else None)
        self._staged[spec] = staged, arrays
        return staged, copies


def _places_of(numbers: np.ndarray) -> np.ndarray:
    """Return the flat index at which each of the numbers 1, 2, 3 and so on stands. Zeros are padding."""
    (used,) = numbers.ravel().nonzero()
    places = np.empty(len(used), np.intp)
    places[numbers.ravel()[used] - 1] = used
    return places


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
    """Of [matrices, outputs], those in each panel's first vector and in its second, as [matrices, panels, LANES]."""
    if gated:
        return [_in_groups(part, LANES) for part in np.split(array, 2, axis=1)]
    return np.split(_in_groups(array, PANEL), 2, axis=2)


def _in_groups(array: np.ndarray, size: int) -> np.ndarray:
    return padded(array, size, 1).reshape(len(array), -1, size)


def _padded_rows(matrix: np.ndarray, multiple: int) -> np.ndarray:
    return np.ascontiguousarray(padded(matrix, multiple, -1))


def padded(array: np.ndarray, multiple: int, axis: int = 0) -> np.ndarray:
    """The array, followed by as many zeros as make an axis a multiple."""
    shape = list(array.shape)
    shape[axis] = -shape[axis] % multiple
    return np.concatenate([array, np.zeros(shape, array.dtype)], axis) if shape[axis] else array
