"""The connection to Redis: its URL, the Lua script, and what calls do during an outage."""

import json
import logging
import math
import re
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry
from tenacity import (
    RetryCallState,
    Retrying,
    before_sleep_log,
    retry_if_exception_type,
    stop_when_event_set,
    wait_fixed,
)

from orchestrator.errors import Unavailable
from orchestrator.ledger.script import SCRIPT
from orchestrator.ledger.shielding import shielded
from orchestrator.ledger.urls import public_url, redis_py_url

FORMAT = 9
CONNECT_TIMEOUT = 2.0
REPLY_TIMEOUT = 30.0
"""Seconds that a call waits for its answer. Redis syncs first, which takes long while a checkpoint is flushed."""
SERVER_REPLY_TIMEOUT = 10.0
"""The same for a server, which then asks again."""
RETRY_INTERVAL = 0.1
OUTAGE_LOG_INTERVAL = 30.0
CALL_BYTES = 2**20
"""About the most bytes that one call carries in either direction. Redis serves nobody else meanwhile."""

_STALL = 0.6
_REFUSALS = re.compile(r"MISCONF|OOM|READONLY|BUSY|LOADING|UNFIT|MASTERDOWN")
_FORBIDDEN = re.compile(r"no permissions|ACL failure|user executing the script|unknown (redis )?(sub)?command", re.I)

logger = logging.getLogger(__name__)
T = TypeVar("T")
Blob = str | bytes | int | float


def run_script(client: Any, command: str, request: dict[str, Any], *blobs: Blob) -> Any:
    """Run a command of the script on any redis-py client or pipeline. Lua sees `None` as an absent field."""
    fields = {name: value for name, value in request.items() if value is not None}
    return SCRIPT(args=[command, json.dumps(fields), *blobs], client=client)


def as_hash(flat: list[T]) -> dict[T, T]:
    """The script gives a hash as one list, in which each name is followed by its value."""
    return dict(zip(flat[::2], flat[1::2], strict=True))


def explain_refusal(refusal: str) -> str:
    """Say why Redis refuses writes, and what helps."""
    if "UNFIT " in refusal:
        return refusal.partition("UNFIT ")[2]
    if _FORBIDDEN.search(refusal):
        return f"it forbids what Regatta needs ({refusal}); allow that in the user's ACL, and do not rename it"
    if "maxmemory" in refusal:
        return (
            "Redis is out of memory (maxmemory): generation waits until you abort rollouts, read results or raise it; "
            "if the archive's backlog fills it, a coordinator must be running to empty that"
        )
    if "MISCONF" in refusal:
        cause = refusal[refusal.index("MISCONF") :].partition(" script: ")[0]
        return f"Redis cannot write to its disk, which may be full, and refuses every change until it can ({cause})"
    return refusal


class Connection:
    """Calls raise `Unavailable` at once while Redis is unreachable.

    With `wait_for_redis` they retry until `give_up` is called. That is safe because every command is idempotent.
    """

    def __init__(self, url: str, *, wait_for_redis: bool = False) -> None:
        self.url = url
        self._wait_for_redis = wait_for_redis
        self._given_up = threading.Event()
        self.stalled_at = -math.inf
        """When the last slow answer came, on the monotonic clock."""
        self._logged_at = -OUTAGE_LOG_INTERVAL
        self._retrying = Retrying(
            retry=retry_if_exception_type(Unavailable),
            stop=stop_when_event_set(self._given_up),
            wait=wait_fixed(RETRY_INTERVAL),
            before_sleep=self._log_outage,
            reraise=True,
        )
        self.redis = self._open(decode_responses=True)
        self._binary = self._open(decode_responses=False)
        self.database: int = self.redis.get_connection_kwargs().get("db", 0)

    def _open(self, *, decode_responses: bool) -> Any:
        return redis.Redis.from_url(
            redis_py_url(self.url),
            decode_responses=decode_responses,
            protocol=2,
            max_connections=4096,
            socket_timeout=SERVER_REPLY_TIMEOUT if self._wait_for_redis else REPLY_TIMEOUT,
            socket_connect_timeout=CONNECT_TIMEOUT,
            # A pooled socket may date from before a restart of Redis.
            retry=Retry(NoBackoff(), 1, supported_errors=(redis.ConnectionError,)),
        )

    def give_up(self) -> None:
        self._given_up.set()

    def call(self, command: str, request: dict[str, Any] | None = None, *blobs: Blob, binary: bool = False) -> Any:
        """Run a command of the script. With `binary`, the strings in its answer stay bytes."""
        return self.run(lambda client: run_script(client, command, request or {}, *blobs), binary=binary)

    def write(self, *commands: Sequence[Blob]) -> None:
        """Run a few plain Redis commands as one step. Unlike a transaction, this works when Redis is full."""
        self.call("write", {"sizes": list(map(len, commands))}, *(word for command in commands for word in command))

    def await_fit(self) -> None:
        """Return once Redis takes every command and every write, unless it is only full."""

        def check(client: Any) -> None:
            if refusal := run_script(client, "check", {"database": self.database}):
                raise redis.ReadOnlyError(refusal)

        self.run(check)

    def run(self, action: Callable[[Any], T], *, binary: bool = False) -> T:
        if self._wait_for_redis:  # Only servers wait, and their signal handlers do not raise.
            return self._retrying(lambda: self.attempt(action, binary=binary))
        return shielded(lambda: self.attempt(action, binary=binary))

    def _log_outage(self, attempt: RetryCallState) -> None:
        if attempt.outcome and time.monotonic() - self._logged_at > OUTAGE_LOG_INTERVAL:
            self._logged_at = time.monotonic()
            logger.warning("%s; waiting for it", attempt.outcome.exception())

    def attempt(self, action: Callable[[Any], T], *, binary: bool = False) -> T:
        """Run the action once. Every error that means an outage becomes `Unavailable`."""
        try:
            asked_at = time.monotonic()
            answer = action(self._binary if binary else self.redis)
            if time.monotonic() - asked_at > _STALL:
                self.stalled_at = time.monotonic()
            return answer
        except (redis.ConnectionError, redis.TimeoutError, redis.ReadOnlyError, redis.OutOfMemoryError) as error:
            raise self.unavailable(error) from None
        except redis.ResponseError as error:
            if not _REFUSALS.search(str(error)) and not _FORBIDDEN.search(str(error)):
                raise
            raise self.unavailable(error) from None

    def unavailable(self, cause: Exception) -> Unavailable:
        return Unavailable(f"Redis at {public_url(self.url)} is unavailable: {explain_refusal(str(cause))}")

    def close(self) -> None:
        self.give_up()
        self.redis.close()
        self._binary.close()


class Subscription:
    """A thread that passes on notifications. They only shorten waits, since any of them may be lost.

    `notify` gets `None` after each (re)subscription, because it must then re-read whatever it may have missed.
    """

    def __init__(self, connection: Connection, channels: list[str], notify: Callable[[str | None], None]) -> None:
        self._closed = threading.Event()
        threading.Thread(target=self._listen, args=(connection, channels, notify), daemon=True).start()

    def _listen(self, connection: Connection, channels: list[str], notify: Callable[[str | None], None]) -> None:
        # If another thread closes the client, any kind of error can come.
        for attempt in Retrying(
            stop=stop_when_event_set(self._closed),
            wait=wait_fixed(RETRY_INTERVAL),
            before_sleep=before_sleep_log(logger, logging.DEBUG),
            retry_error_callback=lambda _: None,
        ):
            with attempt, connection.redis.pubsub() as pubsub:
                pubsub.subscribe(*channels)
                while not self._closed.is_set():
                    if message := pubsub.get_message(timeout=1.0):
                        notify(message["data"] if message["type"] == "message" else None)

    def close(self) -> None:
        self._closed.set()
