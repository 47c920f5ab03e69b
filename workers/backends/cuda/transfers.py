"""A step's inputs and results, on their way through pinned memory."""

import math

import numpy as np

from workers.backends.cuda.device import Device
from workers.backends.cuda.launch import Pointer, aligned
from workers.backends.setup import ITEM_BYTES

_FIRST_SIZE = 1 << 20


class Transfers:
    """Queued copies read and write this memory later, so it serves one step until that has been waited for."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._buffers = [device.pinned(_FIRST_SIZE)]
        self._used = 0

    def reset(self) -> None:
        del self._buffers[:-1]
        self._used = 0

    def upload(self, target: Pointer, values: np.ndarray) -> None:
        if values.size:
            pinned = self._take(values.shape, target.dtype)
            pinned[...] = values
            self._device.queue_upload(target.address, pinned)

    def download(self, source: Pointer, shape: tuple[int, ...]) -> np.ndarray:
        """The array is filled once the step has been waited for."""
        pinned = self._take(shape, source.dtype)
        self._device.queue_download(pinned, source.address)
        return pinned

    def _take(self, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        size = math.prod(shape) * ITEM_BYTES[dtype]
        if self._used + size > len(self._buffers[-1]):
            self._buffers.append(self._device.pinned(2 * (len(self._buffers[-1]) + size)))
            self._used = 0
        start, self._used = self._used, self._used + aligned(size)
        return np.ndarray(shape, dtype, self._buffers[-1], start)
