"""One version's weights as a single run of bytes, on the device or in pinned host memory."""

import threading
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.tensors import PIECE
from orchestrator.checkpoints.weight_specs import Matmul, Places, Vector, WeightSpec
from workers.backends.allocators import Buffer
from workers.backends.cuda.device import Device
from workers.backends.cuda.kernels.patching import scatter
from workers.backends.cuda.launch import Launch, Pointer, aligned
from workers.backends.setup import ITEM_BYTES
from workers.model.patching import ArrayCopy, Edit

_TILE = 1024
SCRATCH_BYTES = 8 + 12 * PIECE
"""What a patch needs on the device for one piece's changes: their number, their places and their values."""


class Matrix(NamedTuple):
    spec: Matmul
    offset: int
    dtype: str
    bias_offset: int | None


class Values(NamedTuple):
    spec: Vector
    offset: int


class Offsets:
    """Where each weight lies, in bytes. Graphs rely on this being the same in every version."""

    def __init__(self, architecture: Architecture, dtype: str) -> None:
        self.size = 0
        self.of: dict[WeightSpec, Any] = {}
        """A `Matrix` for each matmul, and `Values` for each vector."""

        def place(values: int, dtype: str) -> int:
            offset, self.size = self.size, self.size + aligned(values * ITEM_BYTES[dtype])
            return offset

        for spec in architecture.weights():
            if isinstance(spec, Vector):
                self.of[spec] = Values(spec, place(spec.size, "float32"))
            else:
                # Float32 holds a weight of any stored type, which may differ from one version to the next.
                outputs, kept = (spec.count or 1) * spec.outputs, "float32" if spec.keeps_type else dtype
                offset = place(outputs * spec.inputs, kept)
                self.of[spec] = Matrix(spec, offset, kept, place(outputs, "float32") if spec.bias else None)


class CudaStaging:
    def __init__(self, device: Device, offsets: Offsets, memory: Buffer | np.ndarray) -> None:
        self.on_device = memory if isinstance(memory, Buffer) else None
        self.pinned = None if isinstance(memory, Buffer) else memory
        self._device, self._offsets = device, offsets

    def matrix(self, spec: Matmul, weight: np.ndarray, bias: np.ndarray | None) -> Matrix:
        matrix: Matrix = self._offsets.of[spec]
        self._write_outputs(spec, matrix.offset, weight, matrix.dtype)
        if matrix.bias_offset is not None and bias is not None:
            self._write_outputs(spec, matrix.bias_offset, bias, "float32")
        return matrix

    def vector(self, spec: Vector, values: np.ndarray) -> Values:
        vector: Values = self._offsets.of[spec]
        self._write(vector.offset, values, "float32")
        return vector

    def _write_outputs(self, spec: Matmul, offset: int, array: np.ndarray, dtype: str) -> None:
        if not spec.gated:
            self._write(offset, array, dtype)
            return
        # The kernels want each gate output beside its `up` output. A stack is reordered one matrix at a time.
        for index, one in enumerate(array if spec.count else [array]):
            paired = one.reshape(2, spec.outputs // 2, -1).swapaxes(0, 1)
            self._write(offset + index * one.size * ITEM_BYTES[dtype], paired, dtype)

    def _write(self, offset: int, values: np.ndarray, dtype: str) -> None:
        if self.on_device is not None:
            self._device.write(self.on_device.address + offset, np.ascontiguousarray(values, dtype))
        elif self.pinned is not None:
            np.ndarray(values.shape, dtype, self.pinned, offset)[...] = values


class DeviceCopy:
    """Copies weights within the device, so only the changed values cross the bus."""

    def __init__(self, device: Device, offsets: Offsets, target: Buffer, original: Buffer, scratch: Buffer) -> None:
        self._device, self._offsets = device, offsets
        self._target, self._original, self._scratch = target, original, scratch
        self._turn = threading.Lock()

    def of(self, spec: WeightSpec) -> tuple[Any, list[ArrayCopy]]:
        staged = self._offsets.of[spec]

        def array(offset: int, dtype: str, count: int, outputs: int, inputs: int = 1) -> ArrayCopy:
            places, size = Places.in_order(count, outputs, inputs), (count or 1) * outputs * inputs * ITEM_BYTES[dtype]
            if isinstance(spec, Matmul) and spec.gated:
                places = places._replace(outputs=places.outputs.reshape(-1, 2).T.ravel())
            return ArrayCopy(places, partial(self._fill, offset, size, dtype))

        if isinstance(spec, Vector):
            return staged, [array(staged.offset, "float32", 1, spec.size)]
        bias = [array(staged.bias_offset, "float32", spec.count, spec.outputs)] if spec.bias else []
        return staged, [array(staged.offset, staged.dtype, spec.count, spec.outputs, spec.inputs), *bias]

    def _fill(self, offset: int, size: int, dtype: str, edits: Iterable[Edit]) -> None:
        self._device.copy(self._target.address + offset, self._original.address + offset, size)
        kind, count = f"int{8 * ITEM_BYTES[dtype]}", Pointer(self._scratch.address, "int64")
        for (rows, columns), (first, positions, values) in edits:
            row, column = np.divmod(positions + first, len(columns))
            is_kept = (starts := rows[row]) >= 0
            if not len(places := (starts + columns[column])[is_kept]):
                continue
            parts = np.array([len(places)]), places, values[is_kept].astype(dtype)
            there = Pointer(count.skip(1 + len(places)).address, kind)
            pointers = count, count.skip(1), there, Pointer(self._target.address + offset, kind)
            with self._turn:
                self._device.write(count.address, np.concatenate([part.view(np.uint8) for part in parts]))
                self._device.run(Launch(scatter, (-(-len(places) // _TILE), 1, 1), pointers, {"TILE": _TILE}))
