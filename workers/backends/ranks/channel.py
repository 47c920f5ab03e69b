"""Messages between an engine and one of its ranks, over a pair of sockets that no other process has."""

import pickle
import socket
from collections.abc import Iterator
from typing import Any

import numpy as np

_LENGTH_BYTES = 8
_LARGE = 1 << 16
"""An array of this many bytes is sent from its own memory, and received straight into its new one."""


def send(channel: socket.socket, message: object) -> None:
    large: list[memoryview] = []

    def is_small(buffer: pickle.PickleBuffer) -> bool:
        if (view := buffer.raw()).nbytes >= _LARGE:
            large.append(view)
        return view.nbytes < _LARGE

    pickled = pickle.dumps(message, 5, buffer_callback=is_small)
    channel.sendall(len(pickled).to_bytes(_LENGTH_BYTES) + pickled)
    for view in large:
        channel.sendall(view.nbytes.to_bytes(_LENGTH_BYTES))
        channel.sendall(view)


def receive(channel: socket.socket) -> Any:
    """Raises `EOFError` if the other side has gone."""

    def frames() -> Iterator[memoryview]:
        while True:
            yield _read(channel, int.from_bytes(_read(channel, _LENGTH_BYTES)))

    return pickle.loads(next(arriving := frames()), buffers=arriving)


def _read(channel: socket.socket, size: int) -> memoryview:
    rest = whole = np.empty(size, np.uint8).data
    while rest:
        if not (count := channel.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise EOFError
        rest = rest[count:]
    return whole
