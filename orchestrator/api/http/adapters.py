"""Loads adapters by path: when a trainer says so, or when a request's `model` names a folder in --weights-dir."""

import asyncio
import os
from pathlib import Path, PurePath

from orchestrator.api.http.pools import ThreadPool
from orchestrator.checkpoints.files import exists
from orchestrator.checkpoints.layout import ADAPTER_FILE
from orchestrator.client import Client, Handle
from orchestrator.errors import InvalidCheckpoint, InvalidRequest
from orchestrator.protocol import operations


def adapter_path(folder: str) -> str:
    """Name the adapter's own file, so that whole weights in the same folder are never loaded in its place."""
    path = PurePath(folder)
    return str(path if path.name == ADAPTER_FILE else path / ADAPTER_FILE)


class OnDemand:
    """Requests that ask for one name at the same time share one update."""

    def __init__(self, client: Client, pool: ThreadPool) -> None:
        self._client = client
        self._pool = pool
        self._loads: dict[str, asyncio.Task[bool]] = {}

    async def load(self, name: str) -> bool:
        """Make the policy `name` from its folder, and return whether there is such a folder."""
        if name not in self._loads:
            self._loads[name] = asyncio.create_task(self._load(name))
        return await asyncio.shield(self._loads[name])

    async def _load(self, name: str) -> bool:
        try:
            if (handle := await self._pool.run(self._submit, name)) is not None:
                await handle
        except InvalidCheckpoint as error:
            if error.message.endswith(("does not exist", "Not a directory")):
                return False
            raise InvalidCheckpoint(f"model: {error}", "model") from None
        finally:
            del self._loads[name]
        return handle is not None

    def _submit(self, name: str) -> Handle | None:
        model = self._client.snapshot().model
        if model is None or model.weights_dir is None or "/" in name or name.startswith("."):
            return None
        # This only saves an operation. The coordinator confines the path, and decides if the folder is not seen here.
        if os.access(model.weights_dir, os.X_OK) and not exists(Path(model.weights_dir, name)):
            return None
        arguments = {"model_path": adapter_path(name), "policy": name, "on_demand": True}
        try:
            return self._client.submit(operations.UPDATE_WEIGHTS, arguments)
        except InvalidRequest:  # No policy can have this name.
            return None
