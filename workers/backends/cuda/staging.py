"""One version's weights as a single run of bytes, on the device or in pinned host memory."""

from typing import Any, NamedTuple

import numpy as np

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.weight_specs import Matmul, Vector, WeightSpec
from workers.backends.allocators import Buffer
from workers.backends.cuda.device import Device
from workers.backends.cuda.launch import aligned
from workers.backends.setup import ITEM_BYTES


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
