"""Lets any API process take any call, although a group lives in one of them.

The first API that is asked to join a group keeps every group until it ends. It holds a lock in the store's uploads,
and the others pass their calls to it through the socket beside that lock. A group ends with the API that keeps it.
"""

import asyncio
import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import orjson
from pydantic import TypeAdapter

from orchestrator import errors
from orchestrator.collective.calls import Answer, Bucket, Call, Join, Signal
from orchestrator.collective.hosts import parse_address
from orchestrator.collective.receiver import Receiver, no_group
from orchestrator.collective.transfer import Expected, remove_unfinished
from orchestrator.store.uploads import Uploads
from orchestrator.store.versions import VersionStore

MAX_GROUPS = 32
_MOST_RECEIVERS = 256
_SOCKET = ".receiver"
_LONGEST_CALL = 2**28
_CALL = TypeAdapter[tuple[str, Call]](tuple[str, Call])


class Keeper:
    def __init__(self, store_root: Path) -> None:
        self._store_root, self._folder = store_root, Uploads(store_root).root
        self._receivers: dict[str, Receiver] = {}
        self._expected: Expected | None = None
        """Only the API that keeps the groups has this."""
        self._starting = asyncio.Lock()

    @property
    def may_have_groups(self) -> bool:
        """A fleet that no trainer has ever joined spends nothing more on a pause or a resume."""
        return os.path.lexists(self._folder / _SOCKET)

    async def ask(self, policy: str, call: Call) -> Answer:
        if isinstance(call, Join):
            async with self._starting:
                await self._keep_if_nobody_does()
        return await (self._answer(policy, call) if self._expected else self._pass_on(policy, call))

    async def _keep_if_nobody_does(self) -> None:
        if self._expected:
            return
        if not (store := VersionStore(self._store_root)).initialised:
            raise errors.Conflict("this API has no version store; it needs the --data-dir of the coordinator")
        expected = await asyncio.to_thread(lambda: Expected(store.architecture))
        self._folder.mkdir(exist_ok=True)
        self._lock = (self._folder / ".receiver.lock").open("a")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            return
        remove_unfinished(self._store_root)
        with self._socket_path() as path:
            path.unlink(missing_ok=True)
            listener = socket.socket(socket.AF_UNIX)
            listener.bind(str(path))
            path.chmod(0o600)
        self._expected = expected
        self._server = await asyncio.start_unix_server(self._serve, sock=listener, limit=_LONGEST_CALL)

    @contextmanager
    def _socket_path(self) -> Iterator[Path]:
        """A socket's path has at most 107 bytes, and a data folder's may be longer."""
        folder = os.open(self._folder, os.O_RDONLY)
        try:
            yield Path(f"/proc/self/fd/{folder}/{_SOCKET}")
        finally:
            os.close(folder)

    async def _answer(self, policy: str, call: Call) -> Answer:
        receivers = self._receivers
        if isinstance(call, Join) and self._expected:
            if call.api_host != socket.gethostname() and parse_address(call.host).is_loopback:
                raise errors.Conflict("an API on another host keeps the groups, so name an address that it can reach")
            others = [(name, group) for name, one in receivers.items() for group in one.groups]
            if len(others) >= MAX_GROUPS and (policy, call.name) not in others:
                raise errors.Overloaded(f"the receiver is in {MAX_GROUPS} process groups, which is the most")
            if len(receivers) >= _MOST_RECEIVERS:
                del receivers[next(name for name, one in receivers.items() if not one.groups)]
            receivers.setdefault(policy, Receiver(policy, self._expected, self._store_root))
        return await receivers[policy].answer(call) if policy in receivers else _without_group(call)

    async def _pass_on(self, policy: str, call: Call) -> Answer:
        try:
            with self._socket_path() as path:
                reader, writer = await asyncio.open_unix_connection(str(path))
        except OSError:
            return _without_group(call)
        with closing(writer), suppress(ConnectionError):
            writer.write(_CALL.dump_json((policy, call)) + b"\n")
            if line := await reader.read():
                reply = orjson.loads(line)
                if "error" in reply:
                    raise getattr(errors, reply["error"], errors.Conflict)(*reply["args"])
                return Answer(**reply)
        return _without_group(call)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(ConnectionError, asyncio.IncompleteReadError):
            answering = asyncio.create_task(self._answer(*_CALL.validate_json(await reader.readuntil())))
            hanging_up = asyncio.create_task(reader.read())
            await asyncio.wait([answering, hanging_up], return_when=asyncio.FIRST_COMPLETED)
            hanging_up.cancel()
            if answering.cancel():  # The caller has left.
                return
            try:
                writer.write(answering.result().model_dump_json().encode())
            except errors.RegattaError as error:
                writer.write(orjson.dumps({"error": type(error).__name__, "args": error.args}))


def _without_group(call: Call) -> Answer:
    if isinstance(call, Join):
        raise errors.Conflict("another API keeps the process groups, and is not on this host; call that one")
    if isinstance(call, Bucket) or (isinstance(call, Signal) and call.do in ("begin", "finish")):
        raise no_group()
    return Answer()
