"""One version's weights as a single run of bytes, on the device or in pinned host memory."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from orchestrator.checkpoints.architecture import Architecture
from workers.backends.cuda.device import Device
from workers.backends.cuda.launch import aligned, item_bytes
from workers.backends.tensors import Buffer
from workers.model.weights import Weights, build_weights


class Matrix(NamedTuple):
    """Like a vector, it is known by its offset in bytes, which is the same in every version."""

    offset: int
    bias_offset: int | None
    outputs: int
    inputs: int
    site: int | None = None
    """Where the rows' adapters keep their updates to this product, if any has one."""


def staged_bytes(architecture: Architecture, dtype: str) -> int:
    return sum(aligned(math.prod(shape) * item_bytes(dtype)) for shape in architecture.tensor_shapes().values())


class CudaStaging:
    """Its arrays must have the back end's type already, or be integers that hold that type's bits."""

    def __init__(self, device: Device, memory: Buffer | np.ndarray) -> None:
        self.on_device = memory if isinstance(memory, Buffer) else None
        self.pinned = None if isinstance(memory, Buffer) else memory
        self._device = device
        self._end = 0

    def matrix(self, weight: np.ndarray, bias: np.ndarray | None, *, gated: bool = False) -> Matrix:
        def place(array: np.ndarray) -> int:
            # The `project` kernel wants each gate output beside its `up` output.
            return self.vector(array.reshape(2, len(array) // 2, -1).swapaxes(0, 1) if gated else array)

        return Matrix(place(weight), None if bias is None else place(bias), *weight.shape)

    def vector(self, values: np.ndarray) -> int:
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        offset, self._end = self._end, self._end + aligned(len(data))
        if self.on_device is not None:
            self._device.write(self.on_device.address + offset, data)
        elif self.pinned is not None:
            self.pinned[offset : offset + len(data)] = data
        return offset


class _Shapes:
    def matrix(self, weight: np.ndarray, bias: np.ndarray | None, *, gated: bool = False) -> Matrix:
        return Matrix(0, None if bias is None else 0, len(weight), weight.shape[2])

    def vector(self, values: np.ndarray) -> int:
        return 0


def placeholder_weights(architecture: Architecture) -> Weights:
    """Weights that have shapes and no values, for launches that are compiled or measured but never run."""
    shapes = architecture.tensor_shapes()
    # The axis of length zero keeps a matrix's shape through stacking, without any memory.
    plain = replace(architecture, rope_interleaved=False)
    return build_weights(lambda name: np.empty((shapes[name][0], 0, *shapes[name][1:])), plain, _Shapes())
