"""What the back end needs of a GPU. Triton's interpreter provides the same on a CPU."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from workers.backends.allocators import Allocator, open_allocator
from workers.backends.cuda.launch import Launch
from workers.backends.cuda.tuning import Tuning
from workers.backends.exchange import SharedMemory


class Device(Allocator, Protocol):
    """Work is queued on one stream, and runs later and in order. Only the engine's thread queues it."""

    id: str
    """It is the same in every process that uses this device."""
    kind: str
    """Its model, its driver and its assembler. Devices of one kind run the same code at the same speed."""
    tuning: Tuning

    def join_ranks(self, host: SharedMemory, most_bytes: int) -> None:
        """From now on a graph may have gathers, in which each rank sends up to `most_bytes`."""

    def free_memory(self) -> int:
        """Any thread may call this."""

    def pinned(self, size: int) -> np.ndarray:
        """Bytes of host memory that queued copies can use. Raises `MemoryError`. Any thread may call this."""

    def write(self, address: int, array: np.ndarray) -> None:
        """Copy to the device now, beside the queued work. Any thread may call this."""

    def copy(self, target: int, source: int, size: int) -> None:
        """Copy within the device, as `write` does to it."""

    def run(self, launch: Launch) -> None:
        """Run a kernel now, beside the queued work. Any thread may call this."""

    def queue_upload(self, address: int, pinned: np.ndarray) -> None: ...

    def queue_download(self, pinned: np.ndarray, address: int) -> None: ...

    def load(self, launches: Sequence[Launch]) -> None:
        """Compile and load the kernels, so that no step has to."""

    def capture(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """A graph of the launches. Calling it queues them all."""

    def mark(self) -> Callable[[], None]:
        """Calling the result waits for all that has been queued until now."""


def open_device(name: str) -> Device:
    if name == "cpu":
        from workers.backends.cuda.interpreter import Interpreter

        return Interpreter(open_allocator(name))
    from workers.backends.cuda.gpu import Gpu

    return Gpu(int(name.partition(":")[2]), open_allocator(name))
