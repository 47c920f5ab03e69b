"""Ctrl-C can raise between any two lines, such as the one that sends a task and the one that notes its id."""

import _signal  # type: ignore[import-not-found]  # In Python 3.11.7, `signal` calls repr() on each handler's object.
import ctypes
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import TypeVar

T = TypeVar("T")

_SIGNALS = (_signal.SIGINT, _signal.SIGTERM)
_WAKE_INTERVAL = 0.25
_sigaction = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *_: 0
_Action = ctypes.c_uint64 * 64
"""Room for any system's `struct sigaction`."""


def _runs_handlers() -> bool:
    return threading.current_thread() is threading.main_thread()


def _set_python_handler(number: int, handler: Callable[[int, FrameType | None], object]) -> None:
    """Keeps a native handler that a library has put in front of Python's, which `signal.signal` would remove."""
    native = _Action()
    _sigaction(number, None, native)
    try:
        _signal.signal(number, handler)
    finally:
        _sigaction(number, native, None)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off the program's SIGINT and SIGTERM handlers until the block ends. It must end soon by itself.

    A signal mask would not do: another thread would take the signal, and Python would still run the handler here.
    """
    if not _runs_handlers():
        yield
        return
    handlers = {number: handler for number in _SIGNALS if callable(handler := _signal.getsignal(number))}
    held: dict[int, FrameType | None] = {}
    holder: int | None = os.getpid()

    def hold(number: int, frame: FrameType | None) -> None:
        if holder == os.getpid():
            held[number] = frame
        else:  # Another thread forked meanwhile, or the other signal's handler raised before this one was put back.
            handlers[number](number, frame)

    try:
        for number in handlers:
            _set_python_handler(number, hold)
        yield
    finally:
        with ExitStack() as deliveries:  # Every handler runs, even if an earlier one raises.
            try:
                for number, handler in handlers.items():
                    _set_python_handler(number, handler)
            finally:
                holder = None
                for number, frame in reversed(held.items()):
                    deliveries.callback(handlers[number], number, frame)


@contextmanager
def undoing(
    start: Callable[[], T], undo: Callable[[T], object], *, unless: tuple[type[BaseException], ...] = ()
) -> Iterator[T]:
    """Yields what `start` returns, and undoes it if the block raises, or a signal that came during `start` does."""
    started: list[T] = []
    try:
        with uninterrupted():
            started.append(start())
        yield started[0]
    except unless:
        raise
    except BaseException:
        if started:
            with uninterrupted():
                undo(started[0])
        raise


def wait_for(future: Future[T], timeout: float | None = None) -> T:
    """`future.result(timeout)`, made safe to interrupt.

    That method sleeps through a signal that comes just before it blocks or that another thread takes, and an
    exception in the middle of it can leave the future's lock held.
    """
    if not _runs_handlers():
        return future.result(timeout)
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    pending = threading.Lock()
    pending.acquire()
    with uninterrupted():
        future.add_done_callback(lambda _: pending.release())
    while (left := deadline - time.monotonic()) > 0:
        if pending.acquire(timeout=min(left, _WAKE_INTERVAL)):
            break
    with uninterrupted():
        return future.result(0)
