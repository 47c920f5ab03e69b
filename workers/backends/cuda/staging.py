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
    bias_offset: int | None


class Offsets:
    """Where each weight lies, in bytes. Graphs rely on this being the same in every version."""

    def __init__(self, architecture: Architecture, dtype: str) -> None:
        self.size = 0
        self.of: dict[WeightSpec, Any] = {}
        """A `Matrix` for each matmul, and an offset for each norm."""

        def place(values: int, dtype: str) -> int:
            offset, self.size = self.size, self.size + aligned(values * ITEM_BYTES[dtype])
            return offset

        for spec in architecture.weights():
            if isinstance(spec, Vector):
                self.of[spec] = place(spec.size, "float32")
            else:
                offset = place(spec.outputs * spec.inputs, dtype)
                self.of[spec] = Matrix(spec, offset, place(spec.outputs, "float32") if spec.bias else None)


class CudaStaging:
    """The arrays that it is given must be in the compute dtype already."""

    def __init__(self, device: Device, offsets: Offsets, memory: Buffer | np.ndarray) -> None:
        self.on_device = memory if isinstance(memory, Buffer) else None
        self.pinned = None if isinstance(memory, Buffer) else memory
        self._device, self._offsets = device, offsets

    def matrix(self, spec: Matmul, weight: np.ndarray, bias: np.ndarray | None) -> Matrix:
        matrix: Matrix = self._offsets.of[spec]
        for offset, array in ((matrix.offset, weight), (matrix.bias_offset, bias)):
            if offset is not None and array is not None:
                # The matmul kernel wants each gate output beside its `up` output.
                self._write(offset, array.reshape(2, len(array) // 2, -1).swapaxes(0, 1) if spec.gated else array)
        return matrix

    def vector(self, spec: Vector, values: np.ndarray) -> int:
        offset: int = self._offsets.of[spec]
        self._write(offset, values)
        return offset

    def _write(self, offset: int, values: np.ndarray) -> None:
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        if self.on_device is not None:
            self._device.write(self.on_device.address + offset, data)
        elif self.pinned is not None:
            self.pinned[offset : offset + len(data)] = data
