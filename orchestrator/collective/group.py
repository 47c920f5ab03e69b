"""Starts and drives the process that is our rank in one group."""

import asyncio
import json
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE
from typing import Any

from orchestrator.collective.calls import Join
from orchestrator.errors import Conflict

_SCRIPT = Path(__file__).with_name("rank.py")
_LONGEST_REPLY = 2**26
_IMPORT_SECONDS = 120
"""Importing PyTorch from a cold or shared disk can take a minute, which says nothing about the trainer."""

logger = logging.getLogger(__name__)


class Group:
    def __init__(self, joined: Join, on_end: Callable[["Group"], None]) -> None:
        self.joined = joined
        self.backend = joined.backend
        self.cause: str | None = None
        """Why the group has ended."""
        self.has_call = False
        """Whether a call is taking the group's broadcasts, or waits to."""
        self._commands: asyncio.Queue[bytes] = asyncio.Queue()
        self._replies: asyncio.Queue[Any] = asyncio.Queue()
        self._ending = asyncio.Event()
        self._last_words = ""
        self._on_end = on_end
        self.process_ended = asyncio.create_task(self._run())

    async def join(self) -> None:
        fields = self.joined.model_dump(include={"host", "port", "rank", "world_size", "name", "backend", "timeout"})
        self.backend = await self.ask("join", _IMPORT_SECONDS, **fields)

    async def ask(self, do: str, grace: float = 0, **arguments: object) -> Any:
        """Run one of the rank's methods. A reply of `None` only shows progress, and so renews the timeout."""
        self._commands.put_nowait(f"{json.dumps({'do': do, **arguments})}\n".encode())
        while self.cause is None or not self._replies.empty():
            try:
                async with asyncio.timeout(self.joined.timeout + grace):
                    if (reply := await self._replies.get()) is not None:
                        return reply
            except TimeoutError:
                self.end(f"nothing came for {self.joined.timeout:g} s (--collective-timeout)")
        raise Conflict(self.cause)

    def end(self, cause: str) -> None:
        if self.cause is None:
            self.cause = cause
            self._replies.put_nowait(None)
            self._ending.set()
            self._on_end(self)

    async def _run(self) -> None:
        # The fleet's secrets are of no use there, and torchrun's variables would redirect the rendezvous.
        environment = {key: text for key, text in os.environ.items() if not key.startswith(("REGATTA_", "TORCHELAS"))}
        pipes: dict[str, Any] = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE, "limit": _LONGEST_REPLY}
        try:
            process = await asyncio.create_subprocess_exec(self.joined.python, _SCRIPT, env=environment, **pipes)
        except OSError as error:
            self.end(f"--collective-python {self.joined.python} cannot be run: {error.strerror}")
            return
        tasks = [asyncio.create_task(work(process)) for work in (self._send, self._listen)]
        await self._ending.wait()
        with suppress(ProcessLookupError):
            process.kill()
        tasks[0].cancel()
        await tasks[1]

    async def _send(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin
        try:
            while command := await self._commands.get():
                with suppress(ConnectionError, RuntimeError):  # `_listen` finds out why the process has ended.
                    process.stdin.write(command)
        finally:
            process.stdin.close()

    async def _listen(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdout
        logging_output = asyncio.create_task(self._log(process))
        async for line in process.stdout:
            with suppress(ValueError):  # An import may print before the script has taken over the output.
                reply = json.loads(line)
                self.end(reply["error"]) if "error" in reply else self._replies.put_nowait(reply["result"])
        await logging_output
        self.end(f"the receiver's process ended with code {await process.wait()}: {self._last_words}")

    async def _log(self, process: asyncio.subprocess.Process) -> None:
        assert process.stderr
        async for line in process.stderr:
            if text := line.decode(errors="replace").strip()[:1000]:
                self._last_words = text
                logger.debug("receiver %d: %s", process.pid, text)
