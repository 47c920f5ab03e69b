"""A GPU, through NVIDIA's bindings for its driver."""

import ctypes
import gc
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
import triton
from cuda.bindings import driver
from triton.backends.nvidia.compiler import get_ptxas
from triton.backends.nvidia.driver import CudaDriver

from orchestrator.errors import StartupError
from workers.backends import host
from workers.backends.allocators import Allocator, Buffer
from workers.backends.cuda.launch import Launch
from workers.backends.cuda.nccl import Nccl
from workers.backends.cuda.tuning import Tuning
from workers.backends.exchange import Exchange, SharedMemory
from workers.backends.libcuda import call
from workers.backends.setup import Unsuitable

_OLDEST_CAPABILITY = 80


@contextmanager
def _no_collection() -> Iterator[None]:
    """Garbage may own device memory, which the capturing thread must not free."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _attribute(index: int, name: str) -> int:
    attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call(driver.cuDeviceGetAttribute, attribute, call(driver.cuDeviceGet, index)))


def usable_capability(index: int) -> int:
    """The GPU's compute capability, if the kernels can run there. This opens no context."""
    call(driver.cuInit, 0)
    major, minor = (_attribute(index, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    if (capability := 10 * major + minor) < _OLDEST_CAPABILITY:
        raise Unsuitable(f"it needs compute capability 8.0 or later, and this GPU has {major}.{minor}")
    # A driver loads the code of any assembler of its own major version of CUDA, or of an earlier one.
    needed, version = int(get_ptxas(capability).version.partition(".")[0]), call(driver.cuDriverGetVersion)
    if version // 1000 < needed:
        # `Unsuitable` would make --kernels auto serve far more slowly, on a GPU that only needs an update.
        raise StartupError(
            f"NVIDIA's driver is too old: it supports CUDA {version // 1000}.{version % 1000 // 10}, and the kernels "
            f"for this GPU need CUDA {needed}. Update the driver, or give --kernels portable, which is much slower"
        )
    return capability


class Gpu:
    def __init__(self, index: int, allocator: Allocator) -> None:
        self._library = allocator
        self._capturing = threading.RLock()
        """Taking or freeing memory may wait for the whole device, which would spoil a capture on another thread."""
        self._capability = capability = usable_capability(index)
        device, processors = call(driver.cuDeviceGet, index), _attribute(index, "MULTIPROCESSOR_COUNT")
        self.id = call(driver.cuDeviceGetUuid, device).bytes.hex()
        name = call(driver.cuDeviceGetName, 256, device).partition(b"\0")[0].decode()
        assembler = get_ptxas(self._capability).version
        self.kind = f"{name}, {processors} processors, driver {call(driver.cuDriverGetVersion)}, ptxas {assembler}"
        self.tuning = Tuning.for_gpu(self._capability, processors)
        # Paddle uses the primary context too, so its memory is valid in it.
        self._context = call(driver.cuDevicePrimaryCtxRetain, device)
        self._bind()
        # Triton would otherwise ask PyTorch for the driver and the device, which fails if that PyTorch has no CUDA.
        launcher = CudaDriver()
        launcher.get_current_device = lambda: index
        launcher.get_device_capability = lambda _: divmod(capability, 10)
        triton.runtime.driver.set_active(launcher)
        flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value
        self._stream, self._loading_stream = (call(driver.cuStreamCreate, flags) for _ in range(2))
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def join_ranks(self, host: SharedMemory, most_bytes: int) -> None:
        if len(set(host.introduce(self.kind.encode()))) > 1:  # Every rank makes the draws, and all must agree.
            raise StartupError(f"--tensor-parallel-size needs GPUs of one kind, and not all are {self.kind}")
        self._bind()
        self._exchange: Exchange = Nccl(host, int(self._stream))

    def allocate(self, size: int) -> Buffer:
        with self._capturing:
            self._bind()
            return self._library.allocate(size)

    def trim(self) -> None:
        with self._capturing:
            self._bind()
            self._library.trim()

    def free_memory(self) -> int:
        self._bind()
        return int(call(driver.cuMemGetInfo)[0])

    def pinned(self, size: int) -> np.ndarray:
        # Pinned pages cannot be swapped or reclaimed, so beyond a container's limit the process would be killed.
        if size > 1 << 30 and size > host.available_memory():
            raise MemoryError
        with self._capturing:
            self._bind()
            address = int(call(driver.cuMemHostAlloc, size, 0))
        memory = (ctypes.c_uint8 * size).from_address(address)
        self._destroy_with(memory, self._free_pinned, address)
        return np.ctypeslib.as_array(memory)

    def write(self, address: int, array: np.ndarray) -> None:
        self._bind()
        call(driver.cuMemcpyHtoDAsync, address, array.ctypes.data, array.nbytes, self._loading_stream)
        call(driver.cuStreamSynchronize, self._loading_stream)

    def copy(self, target: int, source: int, size: int) -> None:
        self._bind()
        call(driver.cuMemcpyDtoDAsync, target, source, size, self._loading_stream)
        call(driver.cuStreamSynchronize, self._loading_stream)

    def run(self, launch: Launch) -> None:
        self._bind()
        if launch.variant not in self._compiled:
            launch.compile(self._capability)  # Triton keeps the result, so a capture waits only while that is loaded.
            with self._capturing:
                self.load([launch])
        self._launch(launch, self._loading_stream)
        call(driver.cuStreamSynchronize, self._loading_stream)

    def queue_upload(self, address: int, pinned: np.ndarray) -> None:
        self._bind()
        call(driver.cuMemcpyHtoDAsync, address, pinned.ctypes.data, pinned.nbytes, self._stream)

    def queue_download(self, pinned: np.ndarray, address: int) -> None:
        call(driver.cuMemcpyDtoHAsync, pinned.ctypes.data, address, pinned.nbytes, self._stream)

    def load(self, launches: Sequence[Launch]) -> None:
        self._bind()
        new = {launch.variant: launch for launch in launches if launch.variant not in self._compiled}
        with ThreadPoolExecutor(host.usable_cores()) as compilers:
            # With `map`, one kernel's failure would cancel the others, which would later be compiled one at a time.
            compiling = {variant: compilers.submit(launch.compile, self._capability) for variant, launch in new.items()}
        for variant, future in compiling.items():
            kernel = future.result()
            kernel[1, 1, 1]  # Asking for a launcher loads the kernel's module, which must not happen in a capture.
            self._compiled[variant] = kernel

    def capture(self, launches: Sequence[Launch]) -> Callable[[], None]:
        self.load([launch for launch in launches if not launch.is_gather])
        # In this mode the loading thread may go on copying meanwhile.
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        with self._capturing, _no_collection():
            call(driver.cuStreamBeginCapture, self._stream, mode)
            try:
                for launch in launches:
                    if launch.is_gather:
                        self._exchange.gather(*launch.arguments)
                    else:
                        self._launch(launch, self._stream)
            finally:  # A stream that went on capturing would run nothing more.
                graph = call(driver.cuStreamEndCapture, self._stream)
        executable = call(driver.cuGraphInstantiate, graph, 0)
        call(driver.cuGraphDestroy, graph)
        call(driver.cuGraphUpload, executable, self._stream)

        def replay() -> None:
            call(driver.cuGraphLaunch, executable, self._stream)

        self._destroy_with(replay, driver.cuGraphExecDestroy, executable)
        return replay

    def mark(self) -> Callable[[], None]:
        self._bind()
        event = call(driver.cuEventCreate, driver.CUevent_flags.CU_EVENT_DISABLE_TIMING.value)
        call(driver.cuEventRecord, event, self._stream)

        def wait() -> None:
            call(driver.cuEventSynchronize, event)

        self._destroy_with(wait, driver.cuEventDestroy, event)
        return wait

    def _launch(self, launch: Launch, stream: Any) -> None:
        self._compiled[launch.variant][launch.grid](*launch.arguments, stream=int(stream))

    def _free_pinned(self, address: int) -> Any:
        with self._capturing:
            return driver.cuMemFreeHost(address)

    def _bind(self) -> None:
        """Each thread has a current context of its own."""
        call(driver.cuCtxSetCurrent, self._context)

    def _destroy_with(self, owner: object, destroy: Callable[..., Any], handle: Any) -> None:
        def finalise() -> None:
            self._bind()
            call(destroy, handle)

        weakref.finalize(owner, finalise).atexit = False
