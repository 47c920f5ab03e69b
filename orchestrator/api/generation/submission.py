"""The rollouts of one request, from their submission to their clean-up."""

import asyncio
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from orchestrator.api.generation.bodies import Weights
from orchestrator.api.generation.models import UnknownModel, served_model
from orchestrator.api.http.context import Services
from orchestrator.api.http.in_flight import ROLLOUT_BYTES, Share
from orchestrator.errors import NotFound, RecordLost
from orchestrator.ledger import records
from orchestrator.ledger.watcher import Follower
from orchestrator.protocol import operations
from orchestrator.protocol.log_reader import LogReader
from orchestrator.protocol.rollouts import Rollout
from orchestrator.text.trials import StillCompiling

T = TypeVar("T")


class Submission:
    """Every reply is made from the rollouts' logs, so no result is parsed from JSON only to become JSON again."""

    def __init__(self, services: Services, share: Share) -> None:
        self._services, self.share = services, share
        self._accepting: Future[Any] | None = None
        self.task_ids: list[str] = []
        self._followers: list[Follower] = []
        self._logs: list[LogReader] = []
        self._watches: list[Future[records.Record]] = []
        self._ended: set[str] = set()
        self._released = False
        self._loop = asyncio.get_running_loop()
        self._updates: asyncio.Queue[tuple[int, list[bytes] | Future[records.Record]]] = asyncio.Queue()

    async def start(self, accept: Callable[[], T], body_size: int) -> T:
        """Run `accept`, which calls `submit`, on a thread.

        A grammar may take seconds to compile. Its request then gives the thread back, and is read again afterwards.
        """
        while True:
            self._accepting = accepting = self._services.pools.for_body(body_size).start(accept)
            try:
                return await asyncio.wrap_future(accepting)
            except StillCompiling as compiling:
                trial = compiling.trial
            self._accepting = None  # Its error refers to the parsed body, so nothing may keep it.
            del accepting
            await asyncio.shield(asyncio.wrap_future(trial))

    def submit(self, rollouts: Sequence[Rollout], aliases: Sequence[str], *, stream: bool) -> None:
        """This call blocks. The rollouts have been checked, so only a change in the fleet stops it part-way."""
        client = self._services.client
        self.share.check(sum(sys.getsizeof(one.prompt_token_ids) + ROLLOUT_BYTES for one in rollouts))
        for prompt, (rollout, alias) in enumerate(zip(rollouts, aliases, strict=True)):
            if self._released:
                return
            try:
                handle = client.submit(operations.GENERATE, rollout.keywords(), alias=alias, stream=True)
            except NotFound as error:
                if error.field != "policy" or rollout.policy is None:
                    raise
                raise UnknownModel.called(rollout.policy, served_model(client, Weights()).name) from None
            self.task_ids.append(handle.id)
            self._logs.append(LogReader(rollout.n))
            notify = partial(self._notify, prompt)
            self._followers.append(Follower(notify, is_streamed=stream))
            self._watches.append(handle.watch(self._followers[-1]))
            self._watches[-1].add_done_callback(notify)

    def _notify(self, prompt: int, update: list[bytes] | Future[records.Record]) -> None:
        if not self._released:
            with suppress(RuntimeError):  # The event loop has closed since that check.
                self._loop.call_soon_threadsafe(self._updates.put_nowait, (prompt, update))

    async def progress(self) -> AsyncIterator[tuple[int, LogReader, bool]]:
        """Yield `(prompt, log, has_ended)` until every rollout has ended. The first one to fail raises its error.

        A stream's next page is read from Redis only when the caller comes back for more.
        """
        while len(self._ended) < len(self.task_ids):
            prompt, update = await self._updates.get()
            task_id, log = self.task_ids[prompt], self._logs[prompt]
            if isinstance(update, list):
                log.feed(update)
                yield prompt, log, False
                self._services.client.watcher.resume(task_id, self._followers[prompt])
                await asyncio.sleep(0)  # This lets other requests run even if this one has a backlog.
                continue
            records.unpack(update.result())
            if log.unfinished:
                raise RecordLost(f"the tokens of task {task_id} are gone: Redis lost them, or they expired")
            self._ended.add(task_id)
            yield prompt, log, True

    async def whole_logs(self) -> list[LogReader]:
        async for _ in self.progress():
            pass
        return self._logs

    def release(self) -> None:
        """Cancel unfinished rollouts and discard finished ones, once the thread that submits them has ended."""
        self._released = True
        accepting, self._accepting = self._accepting, None
        if accepting:
            accepting.add_done_callback(lambda _: self._clean_up())

    def _clean_up(self) -> None:
        for watch in self._watches:
            watch.cancel()
        self._services.cleanup.add([one for one in self.task_ids if one not in self._ended], self._ended)
