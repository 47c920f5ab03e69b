"""The client's basic calls: one method for each of the fleet's tasks, and for each view of its state."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any, TypedDict, TypeVar, Unpack, cast

from orchestrator.client.handle import Handle
from orchestrator.client.shapes import (
    AbortResult,
    DropResult,
    PinResult,
    Result,
    RetainResult,
    StateResult,
    Status,
    TakeOverResult,
    UpdateResult,
)
from orchestrator.client.submitting import Submitter
from orchestrator.errors import Unavailable
from orchestrator.ledger.progress import ProgressBoard
from orchestrator.ledger.shielding import shielded
from orchestrator.protocol import operations
from orchestrator.protocol.audits import AuditResult
from orchestrator.protocol.catalog import listing
from orchestrator.protocol.operations import KvPolicy, PauseMode, SleepTag
from orchestrator.protocol.progress import Listener, Progress, as_lines, reporting

T = TypeVar("T")
_LONG = (operations.UPDATE_WEIGHTS, operations.ROLLBACK, operations.PIN, operations.AUDIT)
"""The operations whose progress the coordinator reports."""


class Options(TypedDict, total=False):
    """The keywords that every operation takes."""

    sender_run: int | None
    timeout: float | None


class TaskClient(Submitter):
    """The part of `Client` that maps directly onto Regatta's tasks. A method's parameters are its task's arguments."""

    def __init__(self, redis_url: str | None, policy: str | None, on_progress: Listener | None) -> None:
        super().__init__(redis_url, policy)
        self.progress = ProgressBoard(self._connection)
        self._on_progress = on_progress

    def pause(self, mode: PauseMode = "abort", *, policy: str | None = None, **options: Unpack[Options]) -> StateResult:
        """Stop drawing tokens until `resume`, in the whole fleet or for one `policy`. New rollouts wait.

        The mode `abort` ends rollouts with the tokens that they have, `keep` freezes them, and `wait` lets those that
        have begun finish.
        """
        return self._run(StateResult, operations.PAUSE, locals())

    def resume(self, *, policy: str | None = None, **options: Unpack[Options]) -> StateResult:
        """End the pause of the whole fleet, or of one `policy`. The two are separate, and each needs its own call."""
        return self._run(StateResult, operations.RESUME, locals())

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
        serve: bool | None = None,
        **options: Unpack[Options],
    ) -> UpdateResult:
        """Serve a checkpoint or an adapter from a folder that the coordinator can read. It may be deleted afterwards.

        Without `model_path`, the folder is `version` in `--weights-dir`. The rest is as for `publish`.
        """
        model_path = None if model_path is None else str(Path(model_path).expanduser().absolute())
        return self._run(UpdateResult, operations.UPDATE_WEIGHTS, locals())

    def rollback(
        self,
        version: str | int | None = None,
        *,
        policy: str | None = None,
        run: int | None = None,
        kv_cache: KvPolicy | None = None,
        **options: Unpack[Options],
    ) -> UpdateResult:
        """Serve a kept version again: by default, the one before. Raises `NotFound` for one that is no longer kept.

        A label alone means the newest version that has had it, and `run` picks one of an earlier run.
        """
        return self._run(UpdateResult, operations.ROLLBACK, locals())

    def pin(
        self, version: str | int, *, policy: str | None = None, run: int | None = None, **options: Unpack[Options]
    ) -> PinResult:
        """Keep a version stored and loaded, so that a rollout can name it as its `weight_version`.

        `run` is as for `rollback`. Raises `UpdateRefused` if the version does not fit in `--weights-memory`.
        """
        return self._run(PinResult, operations.PIN, locals())

    def unpin(
        self, version: str | int, *, policy: str | None = None, run: int | None = None, **options: Unpack[Options]
    ) -> PinResult:
        """Release a pinned version. Its running rollouts finish first."""
        return self._run(PinResult, operations.UNPIN, locals())

    def retain(
        self, version: str | int, *, policy: str | None = None, run: int | None = None, **options: Unpack[Options]
    ) -> RetainResult:
        """Keep a version in the store until `release`, whatever `--keep-versions` says. No worker loads it for this.

        `run` is as for `rollback`. Raises `UpdateRefused` if the fleet retains 256 versions already.
        """
        return self._run(RetainResult, operations.RETAIN, locals())

    def release(
        self, version: str | int, *, policy: str | None = None, run: int | None = None, **options: Unpack[Options]
    ) -> RetainResult:
        """Undo `retain`. The version is deleted, unless it is pinned or among the last `--keep-versions` served."""
        return self._run(RetainResult, operations.RELEASE, locals())

    def make_policy(self, policy: str | None = None, **options: Unpack[Options]) -> StateResult:
        """Make a policy, unless it exists. It shares the default policy's full weights, as its own version 0."""
        return self._run(StateResult, operations.MAKE_POLICY, locals())

    def drop_policy(self, policy: str | None = None, **options: Unpack[Options]) -> DropResult:
        """Remove a policy with its versions, pins and adapters. Its name is free at once. Its rollouts finish."""
        return self._run(DropResult, operations.DROP_POLICY, locals())

    def take_over(self, policy: str | None = None, **options: Unpack[Options]) -> TakeOverResult:
        """Begin a policy's next run. A trainer that starts again from its checkpoint calls this first.

        It ends the earlier trainer's pause, aborts its rollouts, frees its labels, and refuses its later operations and
        scores. The served weights, kept versions and pins stay. Make the trainer's other clients after this call.
        """
        return self._run(TakeOverResult, operations.TAKE_OVER, locals())

    def abort(
        self,
        req_ids: Sequence[str] | None = None,
        *,
        abort_all: bool = False,
        tags: Mapping[str, str] | None = None,
        policy: str | None = None,
        **options: Unpack[Options],
    ) -> AbortResult:
        """End rollouts with the tokens that they have: those in `req_ids`, a `policy`'s, or all with `abort_all`.

        `tags` chooses the rollouts that have them all, and narrows any other choice. An id is a rollout's or an HTTP
        reply's. Unknown and finished ones are skipped.
        """
        req_ids = [req_ids] if isinstance(req_ids, str) else req_ids
        return self._run(AbortResult, operations.ABORT, locals())

    def sleep(self, tags: Sequence[SleepTag] | None = None, **options: Unpack[Options]) -> StateResult:
        """Free the workers' weights and KV cache, or only what `tags` names of `weight` and `kv_cache`.

        Rollouts are kept. A client that has a `policy` gets `Conflict` if the fleet has any other.
        """
        return self._run(StateResult, operations.SLEEP, locals())

    def wakeup(self, tags: Sequence[SleepTag] | None = None, **options: Unpack[Options]) -> StateResult:
        """Undo `sleep`, for all or for `tags`, with the version that was published last. A pause stays in force."""
        return self._run(StateResult, operations.WAKEUP, locals())

    def audit(
        self,
        version: str | int | None = None,
        *,
        policy: str | None = None,
        run: int | None = None,
        last: int | None = None,
        tolerance: float | None = None,
        patience: float | None = None,
        **options: Unpack[Options],
    ) -> AuditResult:
        """Score the `last` 200 archived rollouts again, on the versions that they name. Ctrl-C stops the audit.

        `version`, `policy` and `run` narrow the choice. A difference above `tolerance` raises nothing, so read
        `passed`. `patience` is how many seconds to wait for a fleet that is paused, asleep or busy. Raises `Conflict`
        if the archive is off.
        """
        return self._run(AuditResult, operations.AUDIT, locals())

    def status(self) -> Status:
        """Return the fleet's state, policies, workers and queue. Raises `Unavailable` until the fleet has started."""
        work, fleet = list(self.progress.read().values()), self.fleet.snapshot()
        if fleet.state is None or fleet.model is None:
            start = next((progress for progress in work if progress.subject == "start"), None)
            raise Unavailable(f"the fleet is starting: {start.detail}") if start else Unavailable.not_started()
        for worker in fleet.workers:
            if load := worker.progress:
                work.append(load.replace(subject=f"worker {worker.id}, {load.subject}"))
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
            "progress": [progress.model_dump() for progress in work],
        }
        return cast(Status, status)

    def versions(self, policy: str | None = None) -> Result:
        """Return a policy's served label as `version`, and its kept, retained and pinned `versions`, oldest first.

        If several of them have that label, `version_run` is the served one's run.
        """
        return listing(self.find_policy(policy)[1])

    def operations(self, limit: int = 100) -> list[Result]:
        """Return recent operations, newest first, of the last 200."""
        return self._history.recent(limit)

    def operation(self, task_id: str) -> Result:
        """Return an operation's arguments, state, result or error, and whether it took effect."""
        return self._history.get(task_id)

    def _run(self, _shape: type[T], task: str, parameters: Mapping[str, Any]) -> T:
        arguments = {name: value for name, value in parameters.items() if name not in ("self", "options")}
        handle = self.submit(task, arguments | parameters["options"])
        try:
            return cast(T, self._follow(handle, self._listener()) if task in _LONG else handle.result())
        except KeyboardInterrupt:
            if task == operations.AUDIT:
                shielded(lambda: self.celery.backend.mark_as_revoked(handle.id))
            raise

    def _listener(self) -> Listener:
        return self._on_progress or as_lines(lambda line: print(f"regatta: {line}", file=sys.stderr, flush=True))

    def _follow(self, handle: Handle, listener: Listener) -> object:
        """Wait for an operation's result, and pass on the progress that the coordinator reports."""

        def read() -> Progress | None:
            with suppress(Unavailable):
                return self.progress.read().get(handle.id)
            return None

        with reporting(read, listener):
            return handle.result()
