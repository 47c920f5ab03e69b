"""Where a back end's memory comes from: Paddle, or NVIDIA's driver or NumPy on a machine that has no Paddle."""

import weakref
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Any, Protocol

import numpy as np

from orchestrator.errors import StartupError
from workers.backends.libcuda import call


@dataclass(frozen=True, eq=False)
class Buffer:
    address: int
    owner: Any
    """The tensor or array whose memory this is, if there is one. The memory lasts as long as the buffer does."""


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

        if device != "cpu":
            # `empty_cache` opens a context on every selected GPU, and by default those include the trainer's.
            paddle.set_flags({"FLAGS_selected_gpus": device.partition(":")[2]})
        self._paddle, self.place = paddle, paddle.set_device(device)

    def allocate(self, size: int) -> Buffer:
        tensor = self._paddle.empty([size], "uint8", device=self.place)
        return Buffer(tensor.data_ptr(), tensor)

    def trim(self) -> None:
        if self.place.is_gpu_place():
            self._paddle.device.cuda.empty_cache()


class DriverAllocator:
    """It uses the calling thread's context. Freeing waits for the whole device, so only these two methods free."""

    def __init__(self) -> None:
        from cuda.bindings import driver

        self._driver = driver
        self._unused: list[int] = []

    def allocate(self, size: int) -> Buffer:
        self.trim()
        buffer = Buffer(int(call(self._driver.cuMemAlloc, max(size, 1))), None)
        weakref.finalize(buffer, self._unused.append, buffer.address)
        return buffer

    def trim(self) -> None:
        while self._unused:
            call(self._driver.cuMemFree, self._unused.pop())


@cache
def open_allocator(device: str) -> Allocator:
    """A process has one for each device, so it can also free what an earlier engine has left."""
    if find_spec("paddle"):
        return PaddleAllocator(device)
    return NumpyAllocator() if device == "cpu" else DriverAllocator()


def count_gpus() -> tuple[int, str]:
    """How many GPUs `open_allocator` could use, and the same in words."""
    if not find_spec("paddle"):
        return _count_with_driver()
    from workers.backends.paddle_tensors import paddle

    if not paddle.is_compiled_with_cuda():
        return 0, "this Paddle is built without CUDA"
    count = paddle.device.cuda.device_count()
    if not count and _count_with_driver()[0]:  # Otherwise --device auto would quietly serve on the CPU.
        raise StartupError(
            f"NVIDIA's driver has a GPU that Paddle cannot use, so it is probably too old for CUDA "
            f"{paddle.version.cuda()}. Update the driver, or give --device cpu"
        )
    return count, f"Paddle sees {count} GPUs"


def _count_with_driver() -> tuple[int, str]:
    try:
        from cuda.bindings import driver

        call(driver.cuInit, 0)
    except (ImportError, RuntimeError) as error:
        return 0, f"NVIDIA's driver cannot be used: {error}"
    count = call(driver.cuDeviceGetCount)
    return count, f"NVIDIA's driver sees {count} GPUs"
