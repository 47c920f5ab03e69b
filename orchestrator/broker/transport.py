"""A Kombu transport and a Celery result backend that write through the ledger.

Both override private methods. tests/broker/test_celery_traps.py shows the faults that they work around.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import closing, nullcontext, suppress
from functools import cached_property
from typing import Any

from celery.backends.base import SyncBackendMixin
from celery.backends.redis import CHORD_PART_RETURN_LUA, RedisBackend
from celery.exceptions import TimeoutError as CeleryTimeoutError
from kombu.transport import redis as kombu_redis
from kombu.utils.json import dumps
from kombu.utils.scheduling import priority_cycle
from redis import OutOfMemoryError, Redis
from redis.backoff import ConstantBackoff
from redis.retry import Retry

from orchestrator.errors import Unavailable
from orchestrator.ledger import records, tickets
from orchestrator.ledger.connection import RETRY_INTERVAL, Connection, run_script
from orchestrator.ledger.envelope import ACCEPTED, CLAIM, Envelope
from orchestrator.ledger.intake import SEPARATOR, Intake
from orchestrator.ledger.results import Results
from orchestrator.ledger.urls import connection_options
from orchestrator.ledger.watcher import SWEEP_INTERVAL, Watcher
from orchestrator.protocol.operations import QUEUES, queue_for

_APPS: list[tuple[str, Connection | None]] = []
"""Each app's Redis URL, and if the app is a consumer's, that consumer's connection, whose calls wait for Redis."""
# The task that completes a chord takes a lock before it sends the callback. If its process dies there, the task is
# traced again at once, and must not find that lock. Beginning with a deletion also lets the script run in a full Redis.
_UNLOCK_CHORD = "if redis.call('GET', KEYS[6]) ~= 'done' then redis.call('DEL', KEYS[6]) end"


def register(url: str, consumer: Connection | None) -> int:
    """A number that stands for both in the transport's options, which Celery shows to anyone who inspects it."""
    if (url, consumer) not in _APPS:
        _APPS.append((url, consumer))
    return _APPS.index((url, consumer))


class _Client(Redis):
    def pipeline(self, transaction: bool = True, shard_hint: Any = None) -> Any:
        """A full Redis refuses every transaction, even one that only reads. Kombu needs none here."""
        return super().pipeline(False, shard_hint)


class _WantedQueues(priority_cycle):  # type: ignore[misc]
    def consume(self, n: int) -> Any:
        """Kombu would read only `n` lists, one for each declared queue. A worker also reads the list of its offers."""
        return [tickets.accepted_list(name) if name in QUEUES else name for name in self.items]


class Channel(kombu_redis.Channel):  # type: ignore[misc]
    # The ledger knows who holds each task, so Kombu's own redelivery, by visibility timeout, is not wanted.
    ack_emulation = False
    queue_order_strategy = _WantedQueues
    _subscribe_at = 0.0

    def __init__(self, transport: Any, **options: Any) -> None:
        """A consumer waits here for a Redis that it can use. Celery would reconnect, and log, without a pause."""
        self._url, self._consumer = _APPS[transport.client.transport_options["app_number"]]
        if self._consumer:
            with suppress(Unavailable):  # The consumer is stopping.
                self._consumer.await_fit()
        super().__init__(transport, **options)

    def _put(self, queue: str, message: dict[str, Any], **options: Any) -> None:
        """Every way of sending a task ends here, so this is where its record is created."""
        envelope, is_consuming = Envelope.open(message), self._consumer is not None
        if envelope is None and not is_consuming:
            super()._put(queue, message, **options)
            return
        with self.conn_or_acquire() as client:
            if envelope is None:  # This is the user's own task in a chain, which must get into a full Redis too.
                name = self._q_for_pri(queue, self._get_message_priority(message, reverse=False))
                run_script(client, "write", {"sizes": [3]}, "LPUSH", name, dumps(message))
            elif ACCEPTED in envelope.headers:  # A consumer popped it while stopping, and Kombu is putting it back.
                with suppress(OutOfMemoryError):  # The coordinator then resends it from its ticket.
                    client.rpush(tickets.accepted_list(queue_for(envelope.name)), envelope.blobs()[0])
            else:  # A consumer's sends ignore the queue's limit: they continue a chain, and no caller could retry them.
                tickets.accept(client, envelope, self._adopt_waiting, bounded=not is_consuming)

    def _adopt_waiting(self, queue: str) -> None:
        with nullcontext(self._consumer) if self._consumer else closing(Connection(self._url)) as connection:
            Intake(connection).adopt_waiting(queue)

    def _q_for_pri(self, queue: str, pri: int) -> str:
        """Kombu finds a list's queue by cutting its name at the last separator, so there must be only one."""
        return f"{queue}.{pri}" if pri and SEPARATOR in queue else str(super()._q_for_pri(queue, pri))

    def _connparams(self, asynchronous: bool = False) -> Any:
        """Add the options of the Redis URL that Kombu's own URL cannot carry."""
        return super()._connparams(asynchronous) | connection_options(self._url)

    def _get_client(self) -> type[Redis]:
        return _Client

    # A full Redis refuses bindings, which Regatta's own messages do not need, and subscriptions, which only carry
    # Celery's remote control. The next four methods let an abort be sent, and a consumer start, even then.

    def _subscribe(self) -> None:
        if time.monotonic() >= self._subscribe_at:
            super()._subscribe()

    def _receive(self) -> Any:
        try:
            return super()._receive()
        except OutOfMemoryError:
            self._in_listen, self._subscribe_at = None, time.monotonic() + 1
            return False

    def _queue_bind(self, *binding: Any) -> None:
        with suppress(OutOfMemoryError):
            super()._queue_bind(*binding)

    def maybe_refresh_binding_expiry(self) -> None:
        with suppress(OutOfMemoryError):
            super().maybe_refresh_binding_expiry()

    def _brpop_start(self, timeout: float | None = None) -> None:
        """Read a queue only while the consumer wants work. A prefetch count would ignore the sizes of rollouts."""
        if self.connection.wanted_queues is not None:
            self._queue_cycle.update(self.connection.wanted_queues())
        super()._brpop_start(timeout)


class Transport(kombu_redis.Transport):  # type: ignore[misc]
    Channel = Channel
    # Without these, Kombu gives up a send at the second error, whatever its retry policy says.
    recoverable_connection_errors = kombu_redis.Transport.connection_errors + kombu_redis.Transport.channel_errors
    recoverable_channel_errors = ()
    wanted_queues: Callable[[], Sequence[str]] | None = None
    pop_rollout: Callable[[], dict[str, Any] | None] | None = None

    def _deliver(self, message: dict[str, Any] | None, queue: str) -> None:
        """An empty message only signals that rollouts wait. The ledger says which of them comes next."""
        if message := message or (self.pop_rollout and self.pop_rollout()):
            super()._deliver(message, queue)


def envelope_of(message: Any) -> Envelope | None:
    """Copy the message as it was stored in Redis, before Celery adds fields to it."""
    return Envelope.open(dumps(message._raw))


class Backend(SyncBackendMixin, RedisBackend):  # type: ignore[misc]
    """A Redis result backend that never overwrites a terminal record, and whose waits cannot miss one."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        url, consumer = _APPS[self.app.conf.broker_transport_options["app_number"]]
        self.connparams |= connection_options(url)
        if consumer:  # Celery would fail a chord whose results it could not read at the first attempt.
            self.connparams["retry"] = Retry(ConstantBackoff(RETRY_INTERVAL), -1)
        self._connection = consumer or Connection(url)
        self._tickets, self._results = tickets.Tickets(self._connection), Results(self._connection)
        self._watcher = Watcher(self._connection)

    def _get_client(self) -> type[Redis]:
        return _Client

    @cached_property
    def _chord_part_return_script(self) -> Any:
        return self.client.register_script(_UNLOCK_CHORD + CHORD_PART_RETURN_LUA)

    def on_task_call(self, producer: Any, task_id: str) -> None:
        """Do nothing. Celery would subscribe here, and keep the channel until somebody asks for the result."""

    def _store_result(
        self, task_id: str, result: Any, state: str, traceback: Any = None, request: Any = None, **_: Any
    ) -> Any:
        # The consumer has already stored the record of a claimed task, unless Celery is revoking that task.
        if getattr(request, CLAIM, None) is None or state == "REVOKED":
            record = self._get_result_meta(result, state, traceback, request) | {"task_id": task_id}
            self._tickets.store(task_id, self.encode(record), terminal=state in records.TERMINAL)
        return result

    def meta_from_decoded(self, meta: records.Record) -> Any:
        """Every way of reading a record passes here, so this app gets a result of any size as plain lists."""
        return super().meta_from_decoded(self._results.expand(meta))

    def wait_for(
        self, task_id: str, timeout: float | None = None, on_interval: Callable[[], None] | None = None, **_: Any
    ) -> Any:
        # A later task of a chain has no record until the task before it has ended.
        future = self._watcher.watch(task_id, accepted=False)
        left = float("inf") if timeout is None else timeout
        try:
            while not wait([future], min(left, SWEEP_INTERVAL)).done:
                if on_interval:
                    on_interval()
                left -= SWEEP_INTERVAL
                if left <= 0:
                    raise CeleryTimeoutError(f"task {task_id} did not end within {timeout} s")
            return self.meta_from_decoded(future.result())
        finally:
            future.cancel()

    def iter_native(self, result: Any, **options: Any) -> Iterator[Any]:
        found: Iterator[Any] = super().iter_native(result, **options | {"interval": 0.05})
        return found

    def close(self) -> None:
        self._watcher.close()
        self._connection.close()
