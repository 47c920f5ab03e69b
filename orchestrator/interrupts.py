"""Ctrl-C can raise between any two lines, such as the one that sends a task and the one that notes its id."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from types import FrameType
from typing import TypeVar

T = TypeVar("T")

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_WAKE_INTERVAL = 0.25


def _runs_handlers() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off the program's SIGINT and SIGTERM handlers until the block ends. It must end soon by itself.

    A signal mask would not do: another thread would take the signal, and Python would still run the handler here.
    """
    if not _runs_handlers():
        yield
        return
    handlers = {int(number): handler for number in _SIGNALS if callable(handler := signal.getsignal(number))}
    held: dict[int, FrameType | None] = {}
    holding = True

    def hold(number: int, frame: FrameType | None) -> None:
        if holding:
            held[number] = frame
        else:  # The other signal's handler raised before this one was put back.
            handlers[number](number, frame)

    try:
        for number in handlers:
            signal.signal(number, hold)
        yield
    finally:
        try:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        finally:
            holding = False
        for number, frame in held.items():
            handlers[number](number, frame)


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
