"""A rank's process: `python -m workers.backends.ranks.rank CHANNEL DOOR MEMORY`, with three open files."""

import ctypes
import logging
import os
import pkgutil
import signal
import socket
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from orchestrator.checkpoints.weight_specs import Places
from orchestrator.errors import RegattaError
from orchestrator.imports import importing
from orchestrator.logs import configure_logging
from workers.backends import host
from workers.backends.exchange import SharedMemory
from workers.backends.ranks.channel import receive, send
from workers.backends.ranks.processes import PING_INTERVAL
from workers.backends.setup import Setup, Unsuitable
from workers.model.adapters import Adapter, Updates
from workers.model.batch import Batch
from workers.model.draws import Drawn, Draws
from workers.model.interface import Backend, Pending, StepResult
from workers.model.patching import ArrayCopy, Edit
from workers.model.weights import Staging, Weights

_PR_SET_PDEATHSIG = 1
_FACTS = ("dtype", "is_bit_exact", "kernel_check", "block_size", "precision", "limits", "max_overlap_rows")

logger = logging.getLogger("workers.rank")


class RankBackend(Backend, Protocol):
    def can_try(self, weights: Weights) -> bool:
        """Whether `try_batch` would run. No rank may begin a batch that another will not."""


@dataclass
class _Base:
    staging: Staging
    staged: dict[Any, Any] = field(default_factory=dict)
    weights: Weights | None = None
    unfilled: dict[tuple[int, int], ArrayCopy] = field(default_factory=dict)
    """The arrays of a patched copy that have no values yet. They keep the original alive."""


class Rank:
    """The engine names bases and adapters by keys, and a weight by its index in `Architecture.weights`."""

    def __init__(self, memory: int) -> None:
        self._memory = memory
        self._bases: dict[int, _Base] = {}
        self._adapters: dict[int, Adapter] = {}
        self._pending: deque[Pending] = deque()

    def open(self, path: str, setup: Setup) -> dict[str, Any]:
        share = setup.share
        assert share
        with importing(freeze=True):
            open_backend = pkgutil.resolve_name(path)
        self._share, self._specs = share, share.weights()
        exchange = SharedMemory(self._memory, share.rank, share.ranks)
        self._backend: RankBackend = open_backend(setup._replace(shared_memory=exchange))
        return {name: getattr(self._backend, name) for name in _FACTS}

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the back end that takes only plain data."""
        return getattr(self._backend, method)(*arguments)

    def bytes_for(self, stored_size: int, is_adapter: bool) -> int:
        return self._backend.bytes_for(stored_size, is_adapter=is_adapter)

    def trim(self) -> None:
        self._backend.trim()
        host.trim_heap()

    def begin_staging(self, key: int) -> None:
        self._bases[key] = _Base(self._backend.begin_staging())

    def matrix(self, key: int, index: int, bits: np.ndarray, dtype: np.dtype[Any], bias: np.ndarray | None) -> None:
        spec: Any = self._specs[index]
        self._keep(key, spec, self._bases[key].staging.matrix(spec, bits.view(dtype), bias))

    def vector(self, key: int, index: int, values: np.ndarray) -> None:
        spec: Any = self._specs[index]
        self._keep(key, spec, self._bases[key].staging.vector(spec, values))

    def begin_patching(self, key: int, original: int) -> list[list[Places]] | None:
        if (patching := self._backend.begin_patching(self._weights(original))) is None:
            return None
        base, places = self._bases.setdefault(key, _Base(patching.staging)), []
        for index, spec in enumerate(self._specs):
            staged, arrays = patching.copy(spec)
            base.unfilled |= {(index, number): array for number, array in enumerate(arrays)}
            places.append([array.places for array in arrays])
            self._keep(key, spec, staged)
        return places

    def fill(self, key: int, index: int, array: int, edits: list[Edit]) -> None:
        self._bases[key].unfilled.pop((index, array)).fill(edits)

    def stage_adapter(self, key: int, updates: Updates) -> None:
        self._adapters[key] = self._backend.stage_adapter(updates)

    def drop(self, key: int) -> None:
        self._bases.pop(key, None)
        self._adapters.pop(key, None)

    def count_held(self) -> int:
        return len(self._bases) + len(self._adapters)

    def serve(self, keys: list[int]) -> float:
        self._backend.serve(*map(self._weights, keys))
        return self._backend.max_overlap_rows

    def can_try(self, key: int) -> bool:
        return self._backend.can_try(self._weights(key))

    def try_batch(self, batch: Batch, key: int, adapters: list[int]) -> list[Drawn] | None:
        return self._backend.try_batch(batch, *self._lanes(key, adapters))

    def run(self, batch: Batch, key: int, adapters: list[int]) -> None:
        self._pending.append(self._backend.run(batch, *self._lanes(key, adapters)))

    def begin(self, batch: Batch, key: int, adapters: list[int]) -> None:
        self._queue_draws = [self._backend.begin(batch, *self._lanes(key, adapters))]

    def queue_draws(self, draws: tuple[Draws, ...]) -> None:
        self._pending.append(self._queue_draws.pop()(draws))

    def wait(self) -> tuple[StepResult | None, float]:
        """Every rank makes the same draws, because an overlapped step takes its tokens from there. One reports them."""
        result = self._pending.popleft()()
        return None if self._share.rank else result, self._backend.max_overlap_rows

    def _keep(self, key: int, spec: Any, staged: Any) -> None:
        base = self._bases[key]
        base.staged[spec] = staged
        if len(base.staged) == len(self._specs):
            base.weights = Weights.of(self._share, base.staged, base.staging)
            host.trim_heap()

    def _weights(self, key: int) -> Weights:
        weights = self._bases[key].weights
        assert weights
        return weights

    def _lanes(self, key: int, adapters: list[int]) -> tuple[Weights, list[Adapter]]:
        return self._weights(key), [self._adapters[adapter] for adapter in adapters]


def _serve(rank: Rank, channel: socket.socket) -> None:
    with channel, suppress(EOFError, ConnectionError):
        while True:
            method, arguments, is_answered = receive(channel)
            answer = _perform(rank, method, arguments)
            if is_answered or isinstance(answer, Exception):
                send(channel, answer)


def _perform(rank: Rank, method: str, arguments: tuple[Any, ...]) -> Any:
    try:
        return getattr(rank, method)(*arguments)
    except (RegattaError, Unsuitable, MemoryError, OSError) as error:
        return error.with_traceback(None)
    except Exception as error:  # It may be of a class that cannot be pickled.
        logger.exception("a rank failed")
        return RuntimeError(f"a rank failed: {error!r}")


def _admit(rank: Rank, door: socket.socket) -> None:
    with suppress(ConnectionError):
        while files := socket.recv_fds(door, 1, 1)[1]:
            threading.Thread(target=_serve, args=(rank, socket.socket(fileno=files[0])), daemon=True).start()
    os._exit(0)


def _ping(door: socket.socket) -> None:
    with suppress(ConnectionError):
        while door.send(b"."):
            time.sleep(PING_INTERVAL)


def main() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # This also ends a rank that is frozen or stuck.
    for number in (signal.SIGINT, signal.SIGTERM):  # The engine gets these too, and first hands its rollouts back.
        signal.signal(number, signal.SIG_IGN)
    configure_logging("rank")
    channel, door, memory = map(int, sys.argv[1:])
    rank, opened = Rank(memory), socket.socket(fileno=door)
    threading.Thread(target=_ping, args=(opened,), daemon=True).start()
    threading.Thread(target=_admit, args=(rank, opened), daemon=True).start()
    try:
        _serve(rank, socket.socket(fileno=channel))
    except Exception:
        logger.exception("a rank failed")
    finally:
        os._exit(1)


if __name__ == "__main__":
    main()
