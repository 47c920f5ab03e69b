"""A worker's lease in Redis, and the threads that renew it and receive messages while the engine computes."""

import logging
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection as Pipe
from typing import NoReturn

from orchestrator.errors import Unavailable
from orchestrator.ledger.connection import Connection, Subscription
from orchestrator.ledger.fleet import WAKE, Fleet
from orchestrator.protocol.state import FleetState, WorkerReport
from workers.replica.messages import Job, Ping, Startup

logger = logging.getLogger(__name__)


class LeaseKeeper:
    """Keeps the worker's lease. It expires if this process or the consumer is frozen, or if a step hangs."""

    def __init__(self, startup: Startup, pipe: Pipe) -> None:
        self._connection = Connection(startup.redis_url, wait_for_redis=True)
        self.fleet = Fleet(self._connection)
        ranks = startup.engine.tensor_parallel_size
        self.blank_report = WorkerReport(id=startup.worker_id, pid=os.getpid(), tensor_parallel_size=ranks)
        self.inbox: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        """Jobs from the consumer. A `None` asks the loop to sync with Redis."""
        self.on_job: Callable[[Job], None] = self.inbox.put
        """This puts a job in the inbox, now or later. It runs on the thread that listens, so it must not block."""
        self.duration = 1.0
        self.renewed_at = self._heard_at = time.monotonic()
        self._pipe, self._sending = pipe, threading.Lock()
        self._step_timeout = startup.worker.step_timeout
        self._stepping_since: float | None = None
        self._joining = threading.Lock()
        with self._joining:
            threading.Thread(target=self._listen, args=(pipe,), daemon=True).start()
            threading.Thread(target=self._watch_steps, daemon=True).start()
            self.duration = self.fleet.sync(self.blank_report, known=None, join=True).lease
        threading.Thread(target=self._keep_alive, daemon=True).start()
        Subscription(self._connection, [WAKE, f"{WAKE}:{startup.worker_id}"], lambda _: self.request_sync())

    @property
    def heartbeat_interval(self) -> float:
        return self.duration / 5

    @property
    def consumer_is_silent(self) -> bool:
        return time.monotonic() - self._heard_at > self.duration

    def request_sync(self) -> None:
        self.inbox.put(None)

    def send_to_consumer(self, message: object) -> None:
        with self._sending, suppress(OSError):  # If the consumer has gone, `_listen` ends this process.
            self._pipe.send(message)

    def await_state(self) -> FleetState:
        while self.fleet.awaits_upgrade() or (state := self.fleet.state()) is None:
            with suppress(queue.Empty):
                self.inbox.get(timeout=self.heartbeat_interval)
        return state

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Wrap a call into the engine. The process exits if the call takes longer than --step-timeout."""
        self._stepping_since = time.monotonic()
        try:
            yield
        finally:
            self._stepping_since = None

    def requeue_rollouts(self) -> None:
        """Give up the lease and requeue every rollout, without counting a crash against them."""
        self.fleet.evict(self.blank_report.id, crashed=False)

    def exit_process(self) -> NoReturn:
        self._connection.give_up()
        with self._joining, suppress(Unavailable):  # A worker that left before it had joined would stay listed.
            self.requeue_rollouts()
        os._exit(0)

    def _listen(self, pipe: Pipe) -> None:
        with suppress(EOFError, OSError):
            while True:
                message = pipe.recv()
                self._heard_at = time.monotonic()
                if isinstance(message, Job):
                    self.on_job(message)
        self.exit_process()

    def _watch_steps(self) -> None:
        """This thread never waits for Redis, so the consumer does not take a long outage for a frozen engine."""
        while True:
            time.sleep(self.heartbeat_interval)
            self.send_to_consumer(Ping())
            since = self._stepping_since
            if since is not None and time.monotonic() - since > self._step_timeout:
                logger.error("a step has run for more than --step-timeout (%g s)", self._step_timeout)
                os._exit(1)

    def _keep_alive(self) -> None:
        """Renew the lease during start-up and long steps. At other times the loop's own syncs renew it."""
        while True:
            time.sleep(self.heartbeat_interval)
            if time.monotonic() - self.renewed_at > 1.5 * self.heartbeat_interval and not self.consumer_is_silent:
                with suppress(Unavailable):
                    self.fleet.renew(self.blank_report.id)
