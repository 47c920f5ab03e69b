"""A stand-in for a GPU, on which Triton's interpreter runs the kernels with NumPy.

Like a real stream, it runs nothing until somebody waits. Code that reuses a buffer too early fails here too.
"""

import ctypes
import threading
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from workers.backends.allocators import Allocator, Buffer
from workers.backends.cuda.launch import Launch, Pointer
from workers.backends.cuda.tuning import INTERPRETER_TUNING
from workers.backends.exchange import Exchange, SharedMemory

MEMORY = 4 << 30
"""The host's memory is limited to this size, as a device's is."""
_interpreting = threading.Lock()
"""Triton keeps the id of the running program in a global."""


class Interpreter:
    kind = "interpreter"

    def __init__(self, allocator: Allocator) -> None:
        _adapt_interpreter()
        self.id = f"interpreter-{uuid.uuid4().hex}"
        self.tuning = INTERPRETER_TUNING
        self._library = allocator
        self._sizes: list[int] = []
        self._queue: deque[Callable[[], object]] = deque()

    def join_ranks(self, host: SharedMemory, most_bytes: int) -> None:
        host.reserve(most_bytes)
        self._exchange: Exchange = host

    def allocate(self, size: int) -> Buffer:
        if size > self.free_memory():
            raise MemoryError
        buffer = self._library.allocate(size)
        self._sizes.append(size)
        weakref.finalize(buffer, self._sizes.remove, size)
        return buffer

    def trim(self) -> None:
        self._library.trim()

    def free_memory(self) -> int:
        return MEMORY - sum(self._sizes)

    def pinned(self, size: int) -> np.ndarray:
        return np.empty(size, np.uint8)

    def write(self, address: int, array: np.ndarray) -> None:
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def copy(self, target: int, source: int, size: int) -> None:
        ctypes.memmove(target, source, size)

    def run(self, launch: Launch) -> None:
        _interpret(launch)

    def queue_upload(self, address: int, pinned: np.ndarray) -> None:
        self._queue.append(partial(self.write, address, pinned))

    def queue_download(self, pinned: np.ndarray, address: int) -> None:
        self._queue.append(lambda: ctypes.memmove(pinned.ctypes.data, address, pinned.nbytes))

    def load(self, launches: Sequence[Launch]) -> None:
        """The interpreter compiles nothing."""

    def capture(self, launches: Sequence[Launch]) -> Callable[[], None]:
        return partial(self._queue.extend, [partial(self._perform, launch) for launch in launches])

    def mark(self) -> Callable[[], None]:
        reached: list[bool] = []
        self._queue.append(partial(reached.append, True))

        def wait() -> None:
            while not reached:
                self._queue.popleft()()

        return wait

    def _perform(self, launch: Launch) -> None:
        if launch.is_gather:
            self._exchange.gather(*launch.arguments)
        else:
            _interpret(launch)


class _Argument:
    """What the interpreter needs of a tensor."""

    def __init__(self, pointer: Pointer) -> None:
        self.dtype = getattr(tl, pointer.dtype)
        self._address = pointer.address

    def data_ptr(self) -> int:
        return self._address


def _interpret(launch: Launch) -> None:
    # Kernels compute with infinity on purpose, and in lanes that they throw away.
    with _interpreting, np.errstate(all="ignore"):
        launch.kernel[launch.grid](*map(_Argument, launch.pointers), **launch.constants)


def _as_float64(tensor: Any) -> np.ndarray:
    """The interpreter holds a bfloat16 as the 16-bit integer that has the same bits."""
    data = tensor.data.view(ml_dtypes.bfloat16) if tensor.dtype.scalar == tl.bfloat16 else tensor.data
    return np.asarray(data, np.float64)


@cache
def _adapt_interpreter() -> None:
    """Make Triton's interpreter take plain addresses, and round as a GPU does."""
    builder = interpreter.InterpreterBuilder
    plain_cast, plain_patch = builder.cast_impl, interpreter._patch_lang_tensor
    plain_splat, plain_patch_language = builder.create_splat, interpreter._patch_lang
    patched: set[str] = set()

    def dot(_: Any, left: Any, right: Any, sums: Any, *_options: Any) -> Any:
        # In float64 the order of BLAS's additions, which may follow the tile's shape, does not reach a float32's bits.
        total = _as_float64(left) @ _as_float64(right) + sums.data
        return interpreter.TensorHandle(total.astype(np.float32), tl.float32)

    def cast(self: Any, tensor: Any, target: Any) -> Any:
        if tensor.dtype.scalar == tl.bfloat16:
            tensor = interpreter.TensorHandle(_as_float64(tensor).astype(np.float32), tl.float32)
        if target.scalar != tl.bfloat16:
            return plain_cast(self, tensor, target)
        rounded = tensor.data.astype(np.float32).astype(ml_dtypes.bfloat16)
        return interpreter.TensorHandle(rounded.view(np.uint16), tl.bfloat16)

    def splat(self: Any, target: Any, scalar: Any) -> Any:
        # The result of a comparison is labelled with its operands' type, which would turn a mask into numbers.
        is_mask = scalar.data.dtype == bool
        return plain_splat(self, target, interpreter.TensorHandle(scalar.data, tl.int1) if is_mask else scalar)

    def patch_tensor(tensor: Any, scope: Any) -> None:
        plain_patch(tensor, scope)
        # Triton 3.6 calls int() on an array of one element, which NumPy 2.4 refuses.
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def patch_language_once(function: Any) -> Any:
        if function.__module__ not in patched:
            patched.add(function.__module__)
            plain_patch_language(function)
        return interpreter._LangPatchScope()

    builder.create_dot, builder.cast_impl, interpreter._patch_lang_tensor = dot, cast, patch_tensor
    builder.create_splat = splat
    # Both of these only save time: Triton patches its language at every call, and works out overflow checks that it
    # then ignores.
    interpreter._patch_lang = patch_language_once
    interpreter.interpreter_builder.options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
    interpreter.GridExecutor._init_args_hst = lambda _, arguments, keywords: (arguments, keywords)
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
