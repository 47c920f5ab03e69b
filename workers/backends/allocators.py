"""Where a back end's memory comes from: Paddle, or CuPy or NumPy on a machine that has no Paddle."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Protocol

import numpy as np


@dataclass(frozen=True, eq=False)
class Buffer:
    address: int
    owner: Any
    """The tensor or array whose memory this is. The memory lasts as long as it does."""


class Allocator(Protocol):
    def allocate(self, size: int) -> Buffer:
        """`size` bytes of any content, aligned to 16 at least. Raises `MemoryError`. Any thread may call this."""

    def trim(self) -> None:
        """Give the device the freed memory that the library keeps for reuse."""


class NumpyAllocator:
    def allocate(self, size: int) -> Buffer:
        array = np.empty(size, np.uint8)
        return Buffer(array.ctypes.data, array)

    def trim(self) -> None:
        """NumPy keeps no large block."""


class PaddleAllocator:
    def __init__(self, device: str) -> None:
        from workers.backends.paddle_tensors import paddle

        self._paddle, self.place = paddle, paddle.set_device(device)

    def allocate(self, size: int) -> Buffer:
        tensor = self._paddle.empty([size], "uint8", device=self.place)
        return Buffer(tensor.data_ptr(), tensor)

    def trim(self) -> None:
        if self.place.is_gpu_place():
            self._paddle.device.cuda.empty_cache()


class CupyAllocator:
    def __init__(self, index: int) -> None:
        import cupy

        self._device, self._pool = cupy.cuda.Device(index), cupy.cuda.MemoryPool()

    def allocate(self, size: int) -> Buffer:
        with self._device:
            memory = self._pool.malloc(size)
        return Buffer(memory.ptr, memory)

    def trim(self) -> None:
        with self._device:
            self._pool.free_all_blocks()


def open_allocator(device: str) -> Allocator:
    if find_spec("paddle"):
        return PaddleAllocator(device)
    return NumpyAllocator() if device == "cpu" else CupyAllocator(int(device.partition(":")[2]))


def count_gpus() -> tuple[int, str]:
    """How many GPUs `open_allocator` could use, and the same in words."""
    if find_spec("paddle"):
        from workers.backends.paddle_tensors import paddle

        if not paddle.is_compiled_with_cuda():
            return 0, "this Paddle is built without CUDA"
        count = paddle.device.cuda.device_count()
        return count, f"Paddle sees {count} GPUs"
    if not find_spec("cupy"):
        return 0, "neither Paddle nor CuPy is installed"
    import cupy

    count = cupy.cuda.runtime.getDeviceCount() if cupy.is_available() else 0
    return count, f"CuPy sees {count} GPUs"
