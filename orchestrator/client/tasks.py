"""The client's basic calls: one method for each of the fleet's tasks, and for each view of its state."""

import tempfile
import time
import uuid
from collections.abc import Mapping, Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar, cast

from kombu.exceptions import OperationalError

from orchestrator.broker.app import create_app
from orchestrator.client.handle import Handle, new_task_id
from orchestrator.client.runs import RunHandle, Runs
from orchestrator.client.shapes import (
    AbortResult,
    DropResult,
    PinResult,
    Result,
    StateResult,
    Status,
    TakeOverResult,
    UpdateResult,
)
from orchestrator.discovery import find_redis_url
from orchestrator.errors import InvalidRequest, NotFound, Unavailable
from orchestrator.ledger.addresses import Addresses
from orchestrator.ledger.connection import Connection
from orchestrator.ledger.envelope import ALIAS, STREAM
from orchestrator.ledger.episodes import Episodes
from orchestrator.ledger.fleet import Fleet, Snapshot
from orchestrator.ledger.history import History
from orchestrator.ledger.policy_health import HealthBoard
from orchestrator.ledger.pulls import Pulls
from orchestrator.ledger.results import Results
from orchestrator.ledger.shielding import shielded
from orchestrator.ledger.tickets import Tickets
from orchestrator.ledger.watcher import Watcher
from orchestrator.protocol import operations
from orchestrator.protocol.audits import AuditResult
from orchestrator.protocol.operations import KvPolicy, Operation, PauseMode, SleepTag
from orchestrator.protocol.policies import Policy
from orchestrator.protocol.rollouts import Rollout
from orchestrator.protocol.senders import SENDER, Sender
from orchestrator.protocol.state import FleetState
from orchestrator.text.grammars import grammars_of
from orchestrator.text.model_text import ModelText

T = TypeVar("T")

_SNAPSHOT_AGE = 0.1
_IDEMPOTENCY = uuid.UUID("6f1d0a52-3c0e-4b7a-9a55-0d6a1c7e9b41")


class TaskClient:
    """The part of `Client` that maps directly onto Regatta's tasks."""

    def __init__(self, redis_url: str | None = None, *, policy: str | None = None) -> None:
        self.policy = policy
        url = redis_url or find_redis_url()
        self._connection = Connection(url)
        self.celery = create_app(url)
        self.tickets = Tickets(self._connection)
        self.results = Results(self._connection)
        self.fleet = Fleet(self._connection)
        self.pulls = Pulls(self._connection)
        self.episodes = Episodes(self._connection)
        self.addresses = Addresses(self._connection)
        self.health_board = HealthBoard(self._connection)
        self._history = History(self._connection)
        self._recent: tuple[float, Snapshot] | None = None
        self._text: tuple[object, ModelText] | None = None
        self.runs: Runs | None = Runs(self.fleet)
        """The runs that this client belongs to, which it stamps on its operations. `None` stamps nothing."""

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
        sender: Sender | None = None,
    ) -> Handle:
        """Check the arguments, create the task's record and enqueue it. Does not wait.

        A repeated `idempotency_key` gets the first task's handle. `alias` is another name by which to abort a rollout.
        `sender` describes a caller for whom this client sends an operation.
        """
        task_id = new_task_id() if idempotency_key is None else str(uuid.uuid5(_IDEMPOTENCY, task + idempotency_key))
        return self.submit_as(task_id, task, arguments, alias=alias, stream=stream, sender=sender)

    def submit_as(
        self,
        task_id: str,
        task: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        alias: str | None = None,
        stream: bool = False,
        sender: Sender | None = None,
    ) -> Handle:
        """Submit under an id that the caller chose, so that it can undo the task even if this call is interrupted."""
        if task not in operations.ARGUMENTS:
            raise InvalidRequest(f"no task is called {task!r}; there are {', '.join(operations.ARGUMENTS)}")
        checked = operations.ARGUMENTS[task].parse(self._with_policy(task, arguments or {}))
        timeout = checked.timeout if isinstance(checked, Operation) else 0.0
        if isinstance(checked, Rollout):
            timeout = self.check(checked).rollout_timeout
        headers: dict[str, object] = {name: value for name, value in ((ALIAS, alias), (STREAM, stream)) if value}
        if sender is None and self.runs is not None and isinstance(checked, Operation) and task != operations.TAKE_OVER:
            sender = self.runs.sender().replace(policy=self.policy)
        if sender is not None:
            headers[SENDER] = sender.model_dump(exclude_defaults=True)
        options = {"kwargs": checked.model_dump(exclude_unset=True), "headers": headers}
        # Celery looks for the calling task on the thread that sends, which may not be this one.
        if parent := self.celery.current_worker_task:
            options |= {"parent_id": parent.request.id, "root_id": parent.request.root_id or parent.request.id}

        def send(_: object) -> None:
            # The AsyncResult is dropped here. On the main thread its finaliser could swallow a KeyboardInterrupt.
            self.celery.send_task(task, task_id=task_id, add_to_parent=False, **options)

        try:
            self._connection.run(send)
        except OperationalError as error:
            raise self._connection.unavailable(error) from None
        if self.runs is not None and task in RunHandle.TASKS:
            handle = RunHandle(self, task_id, timeout)
            handle.unnoted = self.runs, task
            return handle
        return Handle(self, task_id, timeout, checked.prompt_token_ids if isinstance(checked, Rollout) else None)

    def handle(self, task_id: str) -> Handle:
        """A handle for a task that has been accepted already, whoever sent it."""
        return Handle(self, task_id, max(self.snapshot().rollout_timeout, operations.MAX_TIMEOUT))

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
            raise Unavailable.not_started()
        rollout.check_fits(
            vocab_size=fleet.model.vocab_size,
            max_model_len=fleet.max_model_len,
            has_tokenizer=fleet.model.has_tokenizer,
        )
        if rollout.structured_outputs and (tokenizer := self.text().tokenizer):
            grammars_of(tokenizer, fleet.model.vocab_size).check(rollout.structured_outputs)
        return fleet

    def text(self) -> ModelText:
        """The served model's tokenizer and chat template."""
        fleet = self.snapshot()
        source = fleet.state and fleet.model and (fleet.state.store_id, fleet.model.chat_template)
        if self._text is None or (source and source != self._text[0]):
            with tempfile.TemporaryDirectory() as folder:
                self.fleet.copy_base(Path(folder))
                self._text = source, ModelText(Path(folder))
        return self._text[1]

    def find_policy(self, policy: str | None = None) -> tuple[FleetState, Policy]:
        """Return the fleet state, and the policy of that name in it."""
        fleet, name = self.fleet.snapshot(), policy or self.policy
        if fleet.state is None or fleet.model is None:
            raise Unavailable.not_started()
        if found := fleet.state.policies.get(fleet.model.policy_key(name)):
            return fleet.state, found
        raise NotFound.policy(name)

    def pause(
        self,
        mode: PauseMode = "abort",
        *,
        policy: str | None = None,
        sender_run: int | None = None,
        timeout: float | None = None,
    ) -> StateResult:
        return self._run_operation(
            StateResult, operations.PAUSE, mode=mode, policy=policy, sender_run=sender_run, timeout=timeout
        )

    def resume(
        self, *, policy: str | None = None, sender_run: int | None = None, timeout: float | None = None
    ) -> StateResult:
        return self._run_operation(
            StateResult, operations.RESUME, policy=policy, sender_run=sender_run, timeout=timeout
        )

    def update_weights(
        self,
        model_path: str | PathLike[str] | None = None,
        version: str | int | None = None,
        *,
        policy: str | None = None,
        base: str | int | None = None,
        base_run: int | None = None,
        kv_cache: KvPolicy | None = None,
        verify_checksum: bool | None = None,
        sender_run: int | None = None,
        timeout: float | None = None,
    ) -> UpdateResult:
        """Serve a checkpoint or an adapter that the coordinator can read. The folder may be deleted afterwards."""
        return self._run_operation(
            UpdateResult,
            operations.UPDATE_WEIGHTS,
            model_path=None if model_path is None else str(Path(model_path).expanduser().absolute()),
            version=version,
            policy=policy,
            base=base,
            base_run=base_run,
            kv_cache=kv_cache,
            verify_checksum=verify_checksum,
            sender_run=sender_run,
            timeout=timeout,
        )

    def rollback(
        self,
        version: str | int | None = None,
        *,
        policy: str | None = None,
        run: int | None = None,
        kv_cache: KvPolicy | None = None,
        sender_run: int | None = None,
        timeout: float | None = None,
    ) -> UpdateResult:
        arguments = {
            "version": version,
            "policy": policy,
            "run": run,
            "kv_cache": kv_cache,
            "sender_run": sender_run,
            "timeout": timeout,
        }
        return self._run_operation(UpdateResult, operations.ROLLBACK, **arguments)

    def pin(
        self,
        version: str | int,
        *,
        policy: str | None = None,
        run: int | None = None,
        sender_run: int | None = None,
        timeout: float | None = None,
    ) -> PinResult:
        """Keep a version stored and loaded, so that a rollout can name it as its `weight_version`."""
        return self._run_operation(
            PinResult, operations.PIN, version=version, policy=policy, run=run, sender_run=sender_run, timeout=timeout
        )

    def unpin(
        self,
        version: str | int,
        *,
        policy: str | None = None,
        run: int | None = None,
        sender_run: int | None = None,
        timeout: float | None = None,
    ) -> PinResult:
        """The version's running rollouts finish first."""
        arguments = {"version": version, "policy": policy, "run": run, "sender_run": sender_run, "timeout": timeout}
        return self._run_operation(PinResult, operations.UNPIN, **arguments)

    def drop_policy(
        self, policy: str | None = None, *, sender_run: int | None = None, timeout: float | None = None
    ) -> DropResult:
        """Remove a policy with its versions and pins. Its running rollouts finish first."""
        return self._run_operation(
            DropResult, operations.DROP_POLICY, policy=policy, sender_run=sender_run, timeout=timeout
        )

    def take_over(
        self, policy: str | None = None, *, sender_run: int | None = None, timeout: float | None = None
    ) -> TakeOverResult:
        """Begin a new run of a policy: end the earlier trainer's pause and rollouts, and free its labels."""
        return self._run_operation(
            TakeOverResult, operations.TAKE_OVER, policy=policy, sender_run=sender_run, timeout=timeout
        )

    def abort(
        self,
        req_ids: Sequence[str] | None = None,
        *,
        abort_all: bool = False,
        policy: str | None = None,
        sender_run: int | None = None,
        timeout: float | None = None,
    ) -> AbortResult:
        ids = [req_ids] if isinstance(req_ids, str) else req_ids
        arguments = {
            "req_ids": ids,
            "abort_all": abort_all,
            "policy": policy,
            "sender_run": sender_run,
            "timeout": timeout,
        }
        return self._run_operation(AbortResult, operations.ABORT, **arguments)

    def sleep(
        self, tags: Sequence[SleepTag] | None = None, *, sender_run: int | None = None, timeout: float | None = None
    ) -> StateResult:
        return self._run_operation(StateResult, operations.SLEEP, tags=tags, sender_run=sender_run, timeout=timeout)

    def wakeup(
        self, tags: Sequence[SleepTag] | None = None, *, sender_run: int | None = None, timeout: float | None = None
    ) -> StateResult:
        return self._run_operation(StateResult, operations.WAKEUP, tags=tags, sender_run=sender_run, timeout=timeout)

    def audit(
        self,
        version: str | int | None = None,
        *,
        policy: str | None = None,
        run: int | None = None,
        last: int | None = None,
        tolerance: float | None = None,
        patience: float | None = None,
        sender_run: int | None = None,
        timeout: float | None = None,
    ) -> AuditResult:
        """Score the newest archived rollouts again, on the versions that they name. Ctrl-C stops the audit."""
        arguments = {"version": version, "policy": policy, "run": run, "last": last, "tolerance": tolerance}
        handle = self.submit(
            operations.AUDIT, arguments | {"patience": patience, "sender_run": sender_run, "timeout": timeout}
        )
        try:
            return cast(AuditResult, self._await_audit(handle))
        except KeyboardInterrupt:
            shielded(lambda: self.celery.backend.mark_as_revoked(handle.id))
            raise

    def status(self) -> Status:
        fleet = self.fleet.snapshot()
        if fleet.state is None or fleet.model is None:
            raise Unavailable.not_started()
        named = ((name or fleet.model.name, policy) for name, policy in fleet.state.policies.items())
        status = fleet.state.summary() | {
            "policies": [{"policy": name} | policy.summary() for name, policy in named],
            "model": fleet.model.name,
            "max_model_len": fleet.max_model_len,
            "problem": fleet.problem(),
            "queued": fleet.queued,
            "generated_tokens": fleet.counters.get("generated_tokens", 0),
            "workers": [worker.summary() for worker in fleet.workers],
            "archive": fleet.archive,
        }
        return cast(Status, status)

    def versions(self, policy: str | None = None) -> Result:
        """A policy's current label, and its kept and pinned versions from oldest to newest."""
        _, found = self.find_policy(policy)
        pinned = [pin.version.name for pin in found.pins]
        only_pinned = [pin.version for pin in found.pins if all(pin.version.name != kept.name for kept in found.kept)]
        listed = [
            {"version": version.label}
            | version.model_dump(exclude={"label", "folder", "source", "base", "policy_id"})
            | ({"base": version.base.label} if version.base else {})
            | ({"pinned": True} if version.name in pinned else {})
            for version in (*sorted(only_pinned, key=lambda version: version.created_at), *found.kept)
        ]
        return {"version": found.version.label, "versions": listed}

    def operations(self, limit: int = 100) -> list[Result]:
        """Recent operations, newest first."""
        return self._history.recent(limit)

    def operation(self, task_id: str) -> Result:
        return self._history.get(task_id)

    def close(self) -> None:
        self._end_waits()
        self.celery.backend.close()
        self.celery.close()
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    def _end_waits(self) -> None:
        if "watcher" in vars(self):
            shielded(self.watcher.close)

    def _with_policy(self, task: str, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        """Fill in a bound client's policy. On a rollout, an explicit `None` means the default policy."""
        is_named = "policy" in arguments if task == operations.GENERATE else arguments.get("policy") is not None
        if self.policy is None or is_named or "policy" not in operations.ARGUMENTS[task].model_fields:
            return arguments
        return {**arguments, "policy": self.policy}

    def _await_audit(self, handle: Handle) -> object:
        return handle.result()

    def _run_operation(self, _shape: type[T], task: str, **arguments: Any) -> T:
        return cast(T, self.submit(task, arguments).result())
