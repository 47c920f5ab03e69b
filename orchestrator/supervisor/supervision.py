"""Keeps a set of children running, and stops them in order."""

import fcntl
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, TypeVar

from orchestrator.errors import StartupError
from orchestrator.supervisor.child import Child, Tier
from orchestrator.supervisor.watchdog import Watchdog

STOP_TIMEOUT = 10.0

T = TypeVar("T")


class Stopped(Exception):
    """A signal has asked the supervisor to stop."""


class Supervisor:
    def __init__(self, watchdog: Watchdog) -> None:
        self.was_ready = False
        """Once this is set, a child is restarted however often it fails, because a run may hold days of work."""
        self._watchdog = watchdog
        self._children: list[Child] = []
        self._stopping = False

    def start(self, *children: Child) -> None:
        self._children += children
        for child in children:
            child.keep_running(self._watchdog, was_ready=False)

    def run_until(self, condition: Callable[[], T | None], interval: float = 0.02) -> T:
        while not self._stopping:
            for child in self._children:
                child.keep_running(self._watchdog, was_ready=self.was_ready)
            if value := condition():
                return value
            time.sleep(interval)
        raise Stopped

    def request_stop(self, *_: object) -> None:
        self._stopping = True

    def stop(self) -> None:
        for tier in reversed(Tier):
            children = [child for child in self._children if child.tier is tier]
            for child in children:
                child.ask_to_stop()
            deadline = time.monotonic() + STOP_TIMEOUT
            for child in children:
                child.reap(self._watchdog, deadline)
        self._watchdog.close()


@contextmanager
def supervising(children_lock: IO[str]) -> Iterator[Supervisor]:
    supervisor = Supervisor(Watchdog(children_lock))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, supervisor.request_stop)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores SIGHUP, and that must stay so.
        signal.signal(signal.SIGHUP, supervisor.request_stop)
    try:
        with suppress(Stopped):
            yield supervisor
    finally:
        # Python removes its handlers while it exits, so a late signal would kill it. SIG_IGN stays in force.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        supervisor.stop()


@contextmanager
def lock_data_dir(data_dir: Path) -> Iterator[IO[str]]:
    """Refuse a folder that another supervisor uses. If one was killed, wait until its children have exited."""
    with ExitStack() as files:
        try:
            up_lock = files.enter_context((data_dir / "up.lock").open("a+"))
            children_lock = files.enter_context((data_dir / "children.lock").open("a+"))
            fcntl.flock(up_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            up_lock.truncate(0)
            print(os.getpid(), file=up_lock, flush=True)
        except BlockingIOError:
            holder = (data_dir / "up.lock").read_text().strip()
            raise StartupError(
                f"`regatta up` is already running in {data_dir}, as process {holder}; "
                "stop it, or use another --data-dir"
            ) from None
        except OSError as error:
            raise StartupError(f"cannot use --data-dir {data_dir}: {error.strerror}") from None
        fcntl.flock(children_lock, fcntl.LOCK_EX)
        yield children_lock
