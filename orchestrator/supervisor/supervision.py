"""Keeps a set of children running, and stops them in order."""

import fcntl
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from orchestrator.errors import StartupError
from orchestrator.supervisor.child import Child, Tier
from orchestrator.supervisor.warden import Warden

STOP_TIMEOUT = 10.0


class Stopped(Exception):
    """A signal has asked for the end."""


class Supervisor:
    def __init__(self, warden: Warden) -> None:
        self.proven = False
        """Set once everything has worked. From then on no failure is final: a run may have days of work in it."""
        self._warden = warden
        self._children: list[Child] = []
        self._stopping = False

    def start(self, *children: Child) -> None:
        self._children += children
        for child in children:
            child.tend(self._warden, proven=False)

    def run_until(self, condition: Callable[[], bool], interval: float = 0.02) -> None:
        while not self._stopping:
            for child in self._children:
                child.tend(self._warden, proven=self.proven)
            if condition():
                return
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
                child.reap(self._warden, deadline)
        self._warden.close()


@contextmanager
def supervising(children_lock: IO[str]) -> Iterator[Supervisor]:
    supervisor = Supervisor(Warden(children_lock))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, supervisor.request_stop)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        signal.signal(signal.SIGHUP, supervisor.request_stop)
    try:
        with suppress(Stopped):
            yield supervisor
    finally:
        for number in (signal.SIGINT, signal.SIGTERM):  # Python drops a handler while it exits, but not this.
            signal.signal(number, signal.SIG_IGN)
        supervisor.stop()


@contextmanager
def sole_use(data_dir: Path) -> Iterator[IO[str]]:
    """Refuse a folder that another supervisor has, and wait for the children of one that was killed."""
    with ExitStack() as files:
        try:
            data_dir.mkdir(parents=True, exist_ok=True)
            ours, theirs = (files.enter_context((data_dir / name).open("a+")) for name in ("up.lock", "children.lock"))
            fcntl.flock(ours, fcntl.LOCK_EX | fcntl.LOCK_NB)
            ours.truncate(0)
            print(os.getpid(), file=ours, flush=True)
        except BlockingIOError:
            holder = (data_dir / "up.lock").read_text().strip()
            raise StartupError(
                f"`regatta up` is already running in {data_dir}, as process {holder}; "
                "stop it, or use another --data-dir"
            ) from None
        except OSError as error:
            raise StartupError(f"cannot use --data-dir {data_dir}: {error.strerror}") from None
        fcntl.flock(theirs, fcntl.LOCK_EX)
        yield theirs
