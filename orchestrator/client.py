"""The trainer's client. The API and the command line send their tasks through it too."""

import asyncio
import tempfile
import time
import uuid
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import Future
from functools import cached_property
from os import PathLike
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from kombu.exceptions import OperationalError

from orchestrator import operations
from orchestrator.discovery import find_redis_url
from orchestrator.errors import InvalidRequest, Unavailable
from orchestrator.ledger import records
from orchestrator.ledger.connection import Connection
from orchestrator.ledger.envelope import ALIAS, STREAM
from orchestrator.ledger.fleet import Fleet, Snapshot
from orchestrator.ledger.history import History
from orchestrator.ledger.tickets import Tickets
from orchestrator.ledger.watcher import Watcher
from orchestrator.model_text import ModelText
from orchestrator.operations import KvPolicy, Operation, PauseMode, SleepTag
from orchestrator.rollouts import Rollout
from orchestrator.samples import Chunk
from orchestrator.tasks.app import create_app

Result = dict[str, Any]

DELIVERED_TTL = 60
_SNAPSHOT_AGE = 0.1
_IDEMPOTENCY = uuid.UUID("6f1d0a52-3c0e-4b7a-9a55-0d6a1c7e9b41")


class Handle:
    """An accepted task. Call `result()`, or await it."""

    def __init__(self, client: "Client", task_id: str, timeout: float) -> None:
        self.id = task_id
        self._client = client
        self._deadline = time.monotonic() + timeout
        self._record: records.Record | None = None

    def result(self, timeout: float | None = None) -> Result:
        """The task's result, or its error raised. After `timeout` seconds: `TimeoutError`, and the task goes on."""
        if self._record is None:
            future = self.watch()
            try:
                self._record = future.result(timeout)
            finally:
                future.cancel()
        result: Result = records.unpack(self._record)
        return result

    def __await__(self) -> Generator[Any, None, Result]:
        if self._record is None:
            self._record = yield from asyncio.wrap_future(self.watch()).__await__()
        return self.result()

    def watch(self, on_chunks: Callable[[list[Chunk]], None] | None = None) -> Future[records.Record]:
        """A future for the terminal record. `on_chunks` follows a rollout that was submitted with `stream`."""
        return self._client.watcher.watch(self.id, deadline=self._deadline, on_chunks=on_chunks)

    def cancel(self) -> bool:
        """End a rollout now, with the tokens that it has. False if it had ended, or is not a rollout."""
        return bool(self._client.tickets.abort([self.id])[0])

    def discard(self) -> None:
        """Say that the result has been read, so that Redis keeps it for only another minute."""
        self._client.tickets.delivered(self.id, DELIVERED_TTL)


class Client:
    """A connection to a fleet, safe to share between threads.

    Without a URL it uses `REGATTA_REDIS_URL`, or else the Redis that `regatta up` started on this machine.
    """

    def __init__(self, redis_url: str | None = None) -> None:
        url = redis_url or find_redis_url()
        self._connection = Connection(url)
        self.celery = create_app(url)
        self.tickets = Tickets(self._connection)
        self.fleet = Fleet(self._connection)
        self._history = History(self._connection)
        self._recent: tuple[float, Snapshot] | None = None
        self._text: tuple[str, ModelText] | None = None

    @cached_property
    def watcher(self) -> Watcher:
        return Watcher(self._connection)

    def submit(
        self,
        task: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        idempotency_key: str | None = None,
        alias: str | None = None,
        stream: bool = False,
    ) -> Handle:
        """Check the arguments, create the task's record and enqueue it. Does not wait.

        A repeated `idempotency_key` gets the first task's handle. `alias` is another name by which to abort a rollout.
        """
        if task not in operations.ARGUMENTS:
            raise InvalidRequest(f"no task is called {task!r}; there are {', '.join(operations.ARGUMENTS)}")
        checked = operations.ARGUMENTS[task].parse(arguments or {})
        timeout = checked.timeout if isinstance(checked, Operation) else 0.0
        if isinstance(checked, Rollout):
            timeout = self.check(checked).rollout_timeout
        task_id = str(uuid.uuid4() if idempotency_key is None else uuid.uuid5(_IDEMPOTENCY, task + idempotency_key))
        headers = {name: value for name, value in ((ALIAS, alias), (STREAM, stream)) if value}
        try:
            with self._connection.reaching():
                keywords = checked.model_dump(exclude_unset=True)
                self.celery.send_task(task, kwargs=keywords, task_id=task_id, headers=headers, add_to_parent=False)
        except OperationalError as error:
            raise self._connection.unavailable(error) from None
        return Handle(self, task_id, timeout)

    def snapshot(self) -> Snapshot:
        """The fleet as it was at most a tenth of a second ago."""
        recent = self._recent
        if recent is None or recent[1].model is None or time.monotonic() - recent[0] > _SNAPSHOT_AGE:
            recent = self._recent = time.monotonic(), self.fleet.snapshot()
        return recent[1]

    def check(self, rollout: Rollout) -> Snapshot:
        """Refuse a rollout that this fleet could never run."""
        fleet = self.snapshot()
        if fleet.model is None or fleet.max_model_len is None:
            raise Unavailable("the fleet has not started: no coordinator has announced a model")
        rollout.check_fits(
            vocab_size=fleet.model.vocab_size,
            max_model_len=fleet.max_model_len,
            has_tokenizer=fleet.model.has_tokenizer,
        )
        return fleet

    def text(self) -> ModelText:
        """The served model's tokenizer and chat template."""
        state = self.snapshot().state
        if self._text is None or (state and state.store_id != self._text[0]):
            with tempfile.TemporaryDirectory() as folder:
                self.fleet.copy_base(Path(folder))
                self._text = state.store_id if state else "", ModelText(Path(folder))
        return self._text[1]

    def generate(self, prompt_token_ids: Sequence[int], **sampling: Any) -> Result:
        """Sample, and wait for `{prompt_token_ids, samples}`."""
        handle = self.submit(operations.GENERATE, {"prompt_token_ids": list(prompt_token_ids), **sampling})
        try:
            return handle.result()
        except KeyboardInterrupt:
            handle.cancel()
            raise

    def pause(self, mode: PauseMode = "abort", *, timeout: float | None = None) -> Result:
        return self._operate(operations.PAUSE, mode=mode, timeout=timeout)

    def resume(self, *, timeout: float | None = None) -> Result:
        return self._operate(operations.RESUME, timeout=timeout)

    def update_weights(
        self,
        model_path: str | PathLike[str] | None = None,
        version: str | int | None = None,
        *,
        kv_cache: KvPolicy | None = None,
        verify_checksum: bool | None = None,
        timeout: float | None = None,
    ) -> Result:
        """Serve a checkpoint that the coordinator can read. The folder is free to go once this returns."""
        return self._operate(
            operations.UPDATE_WEIGHTS,
            model_path=None if model_path is None else str(Path(model_path).expanduser().absolute()),
            version=version,
            kv_cache=kv_cache,
            verify_checksum=verify_checksum,
            timeout=timeout,
        )

    def rollback(
        self, version: str | int | None = None, *, kv_cache: KvPolicy | None = None, timeout: float | None = None
    ) -> Result:
        return self._operate(operations.ROLLBACK, version=version, kv_cache=kv_cache, timeout=timeout)

    def abort(
        self, req_ids: Sequence[str] | None = None, *, abort_all: bool = False, timeout: float | None = None
    ) -> Result:
        ids = [req_ids] if isinstance(req_ids, str) else req_ids
        return self._operate(operations.ABORT, req_ids=ids, abort_all=abort_all, timeout=timeout)

    def sleep(self, tags: Sequence[SleepTag] | None = None, *, timeout: float | None = None) -> Result:
        return self._operate(operations.SLEEP, tags=tags, timeout=timeout)

    def wakeup(self, tags: Sequence[SleepTag] | None = None, *, timeout: float | None = None) -> Result:
        return self._operate(operations.WAKEUP, tags=tags, timeout=timeout)

    def status(self) -> Result:
        fleet = self.fleet.snapshot()
        if fleet.state is None or fleet.model is None:
            raise Unavailable("the fleet has not started: no coordinator has announced its state")
        return fleet.state.summary() | {
            "model": fleet.model.name,
            "max_model_len": fleet.max_model_len,
            "problem": fleet.ailment(),
            "queued": fleet.queued,
            "generated_tokens": fleet.counters.get("generated_tokens", 0),
            "workers": [worker.summary() for worker in fleet.workers],
        }

    def versions(self) -> Result:
        """The current label, and the kept versions from oldest to newest."""
        state = self.fleet.state()
        if state is None:
            raise Unavailable("the fleet has not started: no coordinator has announced its state")
        kept = [{"version": kept.label} | kept.model_dump(exclude={"label", "folder"}) for kept in state.kept]
        return {"version": state.version.label, "versions": kept}

    def operations(self, limit: int = 100) -> list[Result]:
        """Recent operations, newest first."""
        return self._history.recent(limit)

    def operation(self, task_id: str) -> Result:
        return self._history.get(task_id)

    def close(self) -> None:
        if "watcher" in vars(self):
            self.watcher.close()
        self.celery.backend.close()
        self.celery.close()
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    def _operate(self, task: str, **arguments: Any) -> Result:
        return self.submit(task, arguments).result()
