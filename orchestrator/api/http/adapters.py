"""Loads adapters by path: when a trainer says so, or when a request's `model` names a folder in --weights-dir."""

import asyncio
import os
import time
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import NamedTuple

from orchestrator.api.http.pools import ThreadPool
from orchestrator.checkpoints.files import exists
from orchestrator.checkpoints.layout import ADAPTER_CONFIG, ADAPTER_FILE
from orchestrator.client import Client, Handle
from orchestrator.errors import InvalidCheckpoint, InvalidRequest
from orchestrator.protocol import operations
from orchestrator.protocol.policies import MAX_LANES

_UNSEEN_SECONDS = 1.0
"""An API that cannot see an adapter's files has the coordinator read them again after this long."""
_Files = tuple[tuple[int, ...], ...] | None
"""The inode, size and times of an adapter's files. It is empty without a folder, and `None` if they cannot be seen."""


class _Read(NamedTuple):
    """The files and the base that an adapter had when it was last loaded."""

    files: _Files
    base: str
    ended_at: float = 0.0


def adapter_path(folder: str) -> str:
    """Name the adapter's own file, so that whole weights in the same folder are never loaded in its place."""
    path = PurePath(folder)
    return str(path if path.name == ADAPTER_FILE else path / ADAPTER_FILE)


def is_missing(error: InvalidCheckpoint) -> bool:
    return error.message.endswith(("does not exist", "Not a directory"))


def lacks_config(error: InvalidCheckpoint) -> bool:
    return "whose scale only its config gives" in error.message


class OnDemand:
    """Requests that ask for one name at the same time share one update."""

    def __init__(self, client: Client, pool: ThreadPool) -> None:
        self._client = client
        self._pool = pool
        self._loads: dict[str, asyncio.Task[bool]] = {}
        self._read: dict[str, _Read] = {}

    def outdated(self, names: Iterable[str | None]) -> str | None:
        """Return one of these policies that was loaded on demand, and whose folder or base has changed since."""
        fleet = self._client.snapshot()
        if not (fleet.state and fleet.model and fleet.model.weights_dir):
            return None
        known, weights_dir = fleet.state.policies, fleet.model.weights_dir
        wanted = {name for name in names if name and (name not in known or known[name].on_demand)}
        state = self._client.fleet.state() if wanted else None
        for name in wanted:
            if state and (policy := state.policies.get(name)) and policy.on_demand:
                read, files = self._read.get(name), _files(weights_dir, name)
                if files == ():  # A trainer may delete an adapter's folder once it has been loaded.
                    continue
                if read is None or (read.files, read.base) != (files, state.version.full.checksum):
                    return name
                if files is None and time.monotonic() - read.ended_at > _UNSEEN_SECONDS:
                    return name
        return None

    def has_folder(self, name: str) -> bool:
        model = self._client.snapshot().model
        return bool(model and model.weights_dir and _files(model.weights_dir, name))

    async def load(self, name: str) -> bool:
        """Make or update the policy `name` from its folder, and return whether there is such a policy."""
        if name not in self._loads:
            self._loads[name] = asyncio.create_task(self._load(name))
        return await asyncio.shield(self._loads[name])

    async def _load(self, name: str) -> bool:
        try:
            if (submitted := await self._pool.run(self._submit, name)) is None:
                return False
            handle, read, is_loaded = submitted
            try:
                await handle
            except InvalidCheckpoint as error:
                if not is_missing(error):
                    raise InvalidCheckpoint(f"model: {error}", "model") from None
                if not is_loaded:
                    return False
            others = [item for item in self._read.items() if item[0] != name][-MAX_LANES:]
            self._read = dict(others) | {name: read._replace(ended_at=time.monotonic())}
            return True
        finally:
            del self._loads[name]

    def _submit(self, name: str) -> tuple[Handle, _Read, bool] | None:
        fleet = self._client.fleet.snapshot()
        if fleet.state is None or fleet.model is None or fleet.model.weights_dir is None:
            return None
        # This check only spares an operation that would fail. The coordinator checks the path itself.
        if (files := _files(fleet.model.weights_dir, name)) == ():
            return None
        arguments = {"model_path": adapter_path(name), "policy": name, "on_demand": True}
        try:
            handle = self._client.submit(operations.UPDATE_WEIGHTS, arguments)
        except InvalidRequest:  # No policy can have this name.
            return None
        return handle, _Read(files, fleet.state.version.full.checksum), name in fleet.state.policies


def _files(weights_dir: str, name: str) -> _Files:
    folder = Path(weights_dir, name)
    if "/" in name or name.startswith("."):
        return ()
    if not os.access(weights_dir, os.X_OK):
        return None
    if not exists(folder):
        return ()
    try:
        stats = [(folder / file).stat() for file in (ADAPTER_FILE, ADAPTER_CONFIG)]
    except OSError:
        return None
    return tuple((stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats)
