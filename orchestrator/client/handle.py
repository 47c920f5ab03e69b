"""An accepted task, which threads and coroutines wait for in the same way."""

import asyncio
import time
import uuid
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, Generic, Protocol, Self

import numpy as np
from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_fixed
from typing_extensions import TypeVar

from orchestrator.client.shapes import Result
from orchestrator.errors import RecordLost, RegattaError, Unavailable
from orchestrator.ledger import records
from orchestrator.ledger.results import Results, is_packed
from orchestrator.ledger.shielding import FutureWait, shielded
from orchestrator.ledger.tickets import Tickets
from orchestrator.ledger.watcher import SWEEP_INTERVAL, Follower, Watcher
from orchestrator.protocol import earlier_formats

DELIVERED_TTL = 60
"""Seconds for which Redis keeps a result after it has been read."""
_THROUGH_OUTAGES = Retrying(
    retry=retry_if_exception(lambda error: isinstance(error, Unavailable) and not isinstance(error, RecordLost)),
    stop=stop_after_delay(60),
    wait=wait_fixed(SWEEP_INTERVAL),
    reraise=True,
)

T = TypeVar("T", default=Result)


class LedgerAccess(Protocol):
    """The part of a client that a handle uses."""

    tickets: Tickets
    results: Results
    watcher: Watcher


class Handle(Generic[T]):
    """An accepted task. Call `result()`, or await it. Interrupting or cancelling the wait leaves the task running.

    Redis keeps a rollout's result for a minute after it has been read, and an unread one for `--result-ttl`.
    """

    def __init__(self, client: LedgerAccess, task_id: str, timeout: float, prompt: Sequence[int] | None = None) -> None:
        self.id = task_id
        """The rollout's or the operation's id."""
        self.task_id = task_id
        """The Celery task's id. It differs from `id` only for a continued rollout, which keeps its first task's."""
        self.discard_when_read = False
        self.on_result: Callable[[Any], None] | None = None
        self._client = client
        self._deadline = time.monotonic() + timeout
        self._record: records.Record | None = None
        # A record that was written while Redis was short of memory leaves a long prompt out.
        self._prompt = None if prompt is None else np.array(prompt, np.int32)

    @classmethod
    def of_result(cls, client: LedgerAccess, result: Result) -> Self:
        """A handle for a rollout that has nothing left to draw. It has no task, so cancelling it does nothing."""
        handle = cls(client, new_task_id(), 0)
        handle.id, handle._record = result.get("id", handle.id), {"status": "SUCCESS", "result": result}
        return handle

    def result(self, timeout: float | None = None) -> T:
        """Return the task's result or raise its error. A `TimeoutError` after `timeout` seconds leaves it running."""
        if self._record is not None:
            return self.read(self._record)
        try:
            record = FutureWait(self.watch).result(timeout)
        except TimeoutError:
            raise TimeoutError(
                f"task {self.task_id} has not ended after {timeout} s; wait again, or cancel it"
            ) from None
        return self.read(record)

    def __await__(self) -> Generator[Any, None, T]:
        record = self._record or (yield from FutureWait(self.watch).result_async().__await__())
        return (yield from self.read_async(record).__await__())

    def watch(self, follower: Follower | None = None) -> Future[records.Record]:
        """Return a future for the terminal record. A follower gets the log of a rollout that was sent with `stream`."""
        return shielded(lambda: self._client.watcher.watch(self.task_id, deadline=self._deadline, follower=follower))

    def read(self, record: records.Record) -> T:
        """Return the result in a record from `watch`, or raise its error."""
        if self._record is None:
            self._record = self._completed(record)
            if self.discard_when_read:
                with suppress(Unavailable):  # The result is here, and the record expires anyway.
                    self.discard()
        result: T = records.unpack(self._record)
        if on_result := self.on_result:
            self.on_result = None
            on_result(result)
        return result

    async def read_async(self, record: records.Record) -> T:
        """The same as `read`, but a large result is unpacked on another thread."""
        return await asyncio.to_thread(self.read, record) if is_packed(record) else self.read(record)

    def _completed(self, record: records.Record) -> records.Record:
        if is_packed(record):
            record = _THROUGH_OUTAGES(self._client.results.expand, record)
        if isinstance(result := record["result"], dict) and {"prompt_token_ids", "samples"} <= result.keys():
            earlier_formats.complete_result(result, self.id)
            if self._prompt is not None and not result["prompt_token_ids"]:
                result["prompt_token_ids"] = self._prompt.tolist()
        return record

    def cancel(self) -> bool:
        """End a rollout now. Its result has the tokens so far. Returns False if it had ended or is not a rollout."""

        def cancel() -> bool:
            closed, _ = self._client.tickets.abort([self.task_id])
            if closed:
                self._client.results.ensure_ending(self.task_id)
            return bool(closed)

        return shielded(cancel)

    def discard(self) -> None:
        """Say that the result has been read, so that Redis keeps it for only another minute."""
        self._client.tickets.delivered([self.task_id], DELIVERED_TTL)


def new_task_id() -> str:
    return str(uuid.uuid4())


def abandon_rollouts(tickets: Tickets, task_ids: Sequence[str]) -> None:
    """Cancel rollouts and discard their results, in batches. An id that was never sent is skipped."""

    def abandon() -> None:
        with suppress(Unavailable):
            tickets.abort(task_ids)
            tickets.delivered(task_ids, DELIVERED_TTL)

    shielded(abandon)


@contextmanager
def abandon_on_interrupt(tickets: Tickets) -> Iterator[str]:
    """Yield an id for a new rollout, and abandon that rollout if the block is interrupted or cancelled."""
    task_id = new_task_id()
    try:
        yield task_id
    except (RegattaError, GeneratorExit):
        # The garbage collector raises GeneratorExit, perhaps while this thread holds a lock that Redis calls need.
        raise
    except BaseException:
        abandon_rollouts(tickets, [task_id])
        raise
