"""Waiting for records. The stored record is the truth; a notification only makes the wait shorter."""

import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field

from orchestrator.errors import DeadlineExceeded, RecordLost, Unavailable
from orchestrator.ledger import records
from orchestrator.ledger.connection import Connection, Subscription
from orchestrator.ledger.results import Results
from orchestrator.ledger.tickets import ClaimLost, Tickets

CHANGED = "regatta:changed"
SWEEP_INTERVAL = 0.5
DEADLINE_GRACE = 10.0
"""Seconds that a wait goes on past the deadline, so that a task which took effect in time can still finish."""
SETTLING_GRACE = 600.0
"""The same for a task that is closed, and whose record the coordinator has yet to write."""
PAGE_BYTES = 2**16
_LIVE_INTERVALS = (0.04, 0.01, 0.2)
"""Growing logs are read at an interval that rises with their number: its least seconds, seconds per log, and most."""
_BATCH = 500

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Follower:
    """Receives a rollout's log page by page, on the watcher's thread, before the watch ends.

    The watch of a rollout that succeeds then ends with a record that has no result, since the log has it all.
    """

    on_page: Callable[[list[bytes]], None]
    is_streamed: bool = False
    """Whether pages come as they are saved, each after `Watcher.resume`. Otherwise they come twice a second."""
    log_index: int = 0
    is_busy: bool = False
    is_behind: bool = False
    """Whether something may be waiting for this follower, so that it is read as soon as it resumes."""


@dataclass(eq=False)
class _Watch:
    task_id: str
    accepted: bool
    deadline: float
    follower: Follower | None
    grace: float = DEADLINE_GRACE
    future: Future[records.Record] = field(default_factory=Future)

    def end(self, outcome: records.Record | Exception) -> None:
        with suppress(InvalidStateError):  # The waiter has cancelled the future.
            if isinstance(outcome, Exception):
                self.future.set_exception(outcome)
            else:
                self.future.set_result(outcome)


class Watcher:
    """Serves any number of waiters, threads and coroutines alike, with two threads and one subscription.

    They start with the first watch, since many clients never wait.
    """

    def __init__(self, connection: Connection, sweep_interval: float = SWEEP_INTERVAL) -> None:
        self._connection = connection
        self._sweep_interval = sweep_interval
        self._changed = threading.Condition()
        self._watches: dict[str, list[_Watch]] = {}
        self._due: set[str] = set()
        self._live: set[str] = set()
        self._tickets, self._results = Tickets(connection), Results(connection)
        self._closed = False
        self._subscription: Subscription | None = None

    def watch(
        self,
        task_id: str,
        *,
        accepted: bool = True,
        deadline: float = math.inf,
        follower: Follower | None = None,
    ) -> Future[records.Record]:
        """Return a future for the task's terminal record. Cancel the future to stop waiting.

        `accepted` says that the record is known to exist, so that its absence is an error. `deadline` is the
        task's own, on the monotonic clock.
        """
        watch = _Watch(task_id, accepted, deadline, follower)
        with self._changed:
            if self._closed:
                raise Unavailable("the client is closed")
            if self._subscription is None:
                self._subscription = Subscription(self._connection, [CHANGED], self._read_soon)
                threading.Thread(target=self._run, name="watcher", daemon=True).start()
            self._watches.setdefault(task_id, []).append(watch)
        watch.future.add_done_callback(lambda _: self._forget(watch))
        self._read_soon(task_id)  # It may have ended already.
        return watch.future

    def resume(self, task_id: str, follower: Follower) -> None:
        """Say that a streamed follower is ready for its next page."""
        with self._changed:
            follower.is_busy = False
            if follower.is_behind:
                self._read_soon(task_id)

    def close(self) -> None:
        with self._changed:
            if self._subscription:
                self._subscription.close()
            self._closed = True
            left = [watch for watches in self._watches.values() for watch in watches]
            self._changed.notify()
        for watch in left:
            watch.end(Unavailable("the client was closed while it waited"))

    def _forget(self, watch: _Watch) -> None:
        with self._changed:
            self._watches[watch.task_id].remove(watch)
            if not self._watches[watch.task_id]:
                del self._watches[watch.task_id]
                self._live.discard(watch.task_id)

    def _read_soon(self, task_id: str | None) -> None:
        with self._changed:
            if task_id is None or task_id in self._watches:
                self._due.update(self._watches if task_id is None else [task_id])
                self._changed.notify()

    def _run(self) -> None:
        sweep_at, live_at = time.monotonic() + self._sweep_interval, 0.0
        while not self._closed:
            with self._changed:
                wake_at = min(sweep_at, live_at) if self._live else sweep_at
                self._changed.wait_for(lambda: self._due or self._closed, wake_at - time.monotonic())
                now = time.monotonic()
                if now >= sweep_at:
                    self._due.update(self._watches)
                    sweep_at = now + self._sweep_interval
                if now >= live_at:
                    self._due |= self._live
                    least, each, most = _LIVE_INTERVALS
                    live_at = now + min(max(least, each * len(self._live)), most)
                watches = self._take_due()
            try:
                done = 0
                while done < len(watches):
                    done += self._read(watches[done : done + _BATCH])
            except (Unavailable, ClaimLost):
                pass  # The next sweep tries again.
            except Exception:
                if not self._closed:
                    logger.exception("could not read result records")
            for watch in watches:
                if time.monotonic() > watch.deadline + watch.grace:
                    watch.end(DeadlineExceeded(f"task {watch.task_id} is overdue; its record says if it took effect"))

    def _take_due(self) -> list[_Watch]:
        due = [watch for task_id in self._due for watch in self._watches.get(task_id, ())]
        self._due.clear()
        for watch in due:
            if watch.follower:
                watch.follower.is_behind = watch.follower.is_busy
        return [watch for watch in due if not (watch.follower and watch.follower.is_busy)]

    def _read(self, watches: list[_Watch]) -> int:
        """Read as many of the watches as one call covers, and return their number."""
        asked = [(one.task_id, one.follower.log_index) if one.follower else (one.task_id,) for one in watches]
        rows = self._connection.call("poll", {"watches": asked, "size": PAGE_BYTES}, binary=True)
        for watch, (status, text, entries, more) in zip(watches, rows, strict=False):
            status = status and status.decode()
            if entries and watch.follower:
                if status in records.TERMINAL:  # A slow reader is not overdue while it still gets pages.
                    watch.deadline = max(watch.deadline, time.monotonic() + SETTLING_GRACE)
                self._deliver(watch.task_id, watch.follower, entries, more=bool(more))
            if not more:
                self._check(watch, status, text)
        return len(rows)

    def _deliver(self, task_id: str, follower: Follower, entries: list[bytes], *, more: bool) -> None:
        with self._changed:
            follower.log_index += len(entries)
            follower.is_busy, follower.is_behind = follower.is_streamed, more
            if follower.is_streamed and task_id in self._watches:
                self._live.add(task_id)
            if more:
                self._due.add(task_id)
        follower.on_page(entries)

    def _check(self, watch: _Watch, status: str | None, text: bytes | None) -> None:
        if status is None:
            if watch.accepted:
                watch.end(RecordLost(f"the record of task {watch.task_id} is gone: Redis lost it, or it expired"))
            return
        watch.accepted = True
        if status not in records.TERMINAL:
            # The coordinator closes overdue tasks too, if there is one.
            if time.monotonic() > watch.deadline and self._results.ensure_ending(watch.task_id):
                watch.grace = SETTLING_GRACE
        elif status == "SUCCESS" and watch.follower:
            watch.end({"status": status, "result": None, "task_id": watch.task_id})
        elif record := records.decode(text) if text else self._tickets.record(watch.task_id):
            watch.end(record)
