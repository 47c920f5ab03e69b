"""The engine's end of its ranks' processes. A rank that dies or freezes ends the engine, which its worker restarts."""

import copy
import logging
import os
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import repeat
from multiprocessing.connection import wait
from typing import Any, NamedTuple, NoReturn

from workers.backends.exchange import new_memory
from workers.backends.ranks.channel import receive, send

PING_INTERVAL = 0.5
SILENT_SECONDS = 10.0
"""A rank that sends no ping for this long is frozen. One whose step hangs meets the engine's --step-timeout."""
_SILENT_AT_START = 300.0
"""Imports can hold up every thread of a rank, so it has longer until it has opened its back end."""

logger = logging.getLogger(__name__)


class Call(NamedTuple):
    """A method of `Rank`, and its arguments."""

    method: str
    arguments: tuple[Any, ...]
    is_answered: bool = True
    """If it is not, only an error comes back, in place of the next answer."""


class Processes:
    def __init__(self, count: int) -> None:
        """Linux kills the ranks when the thread that calls this ends."""
        self._channels: list[socket.socket] = []
        self._doors: list[socket.socket] = []
        """A rank's pings come through its door, and the channels of other threads' calls go in."""
        self._processes: list[subprocess.Popen[bytes]] = []
        self.opened, self._ended = threading.Event(), threading.Event()
        weakref.finalize(self, _end, self._ended, self._processes, self._channels)
        with os.fdopen(new_memory(), "rb") as memory:
            for rank in range(count):
                (channel, their_channel), (door, their_door) = socket.socketpair(), socket.socketpair()
                with their_channel, their_door:
                    files = (their_channel.fileno(), their_door.fileno(), memory.fileno())
                    command = [sys.executable, "-P", "-m", "workers.backends.ranks.rank", *map(str, files)]
                    self._processes.append(subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=files))
                self._channels.append(channel)
                self._doors.append(door)
                threading.Thread(target=_watch, args=(rank, door, self.opened, self._ended), daemon=True).start()

    def tell(self, method: str, *arguments: Any) -> None:
        """Queue a call on every rank's main thread. Only the engine's thread may do that."""
        _send_each(self._channels, repeat(Call(method, arguments, is_answered=False)))

    def ask(self, method: str, *arguments: Any) -> list[Any]:
        """Like `tell`, but return each rank's answer."""
        return self.ask_each(method, repeat(arguments))

    def ask_each(self, method: str, arguments: Iterable[tuple[Any, ...]]) -> list[Any]:
        """The first error is raised at once, since the other ranks may wait for ever for the one that failed."""
        _send_each(self._channels, (Call(method, own) for own in arguments))
        answers: dict[int, Any] = {}
        while waiting := {channel: rank for rank, channel in enumerate(self._channels) if rank not in answers}:
            for rank in (waiting[channel] for channel in wait(waiting) if isinstance(channel, socket.socket)):
                answers[rank] = _raised(_answer(rank, self._channels[rank]))
        return [answers[rank] for rank in sorted(answers)]

    def ask_aside(self, method: str, arguments: Iterable[tuple[Any, ...]]) -> list[Any]:
        """Like `ask_each`, on a new thread of each rank. Any thread may call this, and so may a finaliser."""
        if self._ended.is_set():
            return []
        with ExitStack() as opened:
            channels = []
            for rank, door in enumerate(self._doors):
                ours, theirs = socket.socketpair()
                channels.append(opened.enter_context(ours))
                with theirs, _reaching(rank):
                    socket.send_fds(door, [b"."], [theirs.fileno()])
            _send_each(channels, (Call(method, own) for own in arguments))
            answers = [_answer(rank, channel) for rank, channel in enumerate(channels)]
        return list(map(_raised, answers))


def _send_each(channels: list[socket.socket], calls: Iterable[Call]) -> None:
    for rank, (channel, call) in enumerate(zip(channels, calls, strict=False)):
        with _reaching(rank):
            send(channel, call)


def _answer(rank: int, channel: socket.socket) -> Any:
    with _reaching(rank):
        return receive(channel)


def _raised(answer: Any) -> Any:
    if isinstance(answer, Exception):
        raise copy.copy(answer)  # The answer itself would be in a cycle with its traceback, and keep weights alive.
    return answer


@contextmanager
def _reaching(rank: int) -> Iterator[None]:
    try:
        yield
    except (EOFError, ConnectionError):
        _give_up(rank, "has died")


def _watch(rank: int, door: socket.socket, opened: threading.Event, ended: threading.Event) -> None:
    """Silence is counted in waits, so a pause of the whole worker is not taken for a frozen rank."""
    silence = 0.0
    with door, suppress(ConnectionError):
        while True:
            if not wait([door], PING_INTERVAL):
                silence += PING_INTERVAL
                if silence >= (SILENT_SECONDS if opened.is_set() else _SILENT_AT_START):
                    _give_up(rank, f"has been silent for {silence:g} s")
            elif door.recv(4096):
                silence = 0.0
            else:
                break
    if not ended.is_set():
        _give_up(rank, "has died")


def _give_up(rank: int, cause: str) -> NoReturn:
    """An exception would not do: the engine may be idle, and a loading thread would take it for a bad version."""
    logger.error("rank %d %s, so the engine ends", rank, cause)
    os._exit(1)


def _end(ended: threading.Event, processes: list["subprocess.Popen[bytes]"], channels: list[socket.socket]) -> None:
    ended.set()
    for process in processes:
        process.kill()
        process.wait()
    for channel in channels:
        channel.close()
