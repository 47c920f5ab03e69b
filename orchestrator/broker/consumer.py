"""A Celery worker whose tasks are claimed, ended and released through the ledger."""

import logging
import os
import signal
import threading
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from celery.app.task import Context
from celery.concurrency.base import BasePool
from celery.exceptions import Ignore, InvalidTaskError
from celery.worker import state as worker_state
from celery.worker import strategy as celery_strategy

from orchestrator.broker.app import create_app
from orchestrator.broker.parts import UNDER_WAY, PartRequest
from orchestrator.broker.transport import envelope_of
from orchestrator.errors import InvalidRequest, RegattaError, Unavailable
from orchestrator.ledger import records
from orchestrator.ledger.connection import Connection
from orchestrator.ledger.envelope import CLAIM, Envelope, describe
from orchestrator.ledger.intake import REFUSED
from orchestrator.ledger.results import Results, RolloutEnding
from orchestrator.ledger.tickets import Claim, ClaimLost, Observations, Tickets
from orchestrator.protocol.operations import CONTROL, ROLLOUTS

_NOT_SHOWN = ("workers", "checksum")
"""The fields of a result that Flower's one-line summary leaves out."""

logger = logging.getLogger(__name__)


class Consumer(ABC):
    """The base class of the coordinator and of a worker.

    A subclass decides which tasks to claim and how to run them.
    """

    queues: Sequence[str]

    def __init__(self, redis_url: str, hostname: str) -> None:
        self.connection = Connection(redis_url, wait_for_redis=True)
        self.tickets = Tickets(self.connection)
        self.results = Results(self.connection)
        self.stopping = threading.Event()
        self._hostname = hostname
        self._claims: dict[str, Claim] = {}
        self._summaries: dict[str, str] = {}
        self._hub: Any = None
        self._cause: RegattaError | None = None

        def body(task: Any, /, *_args: Any, **_kwargs: Any) -> Any:
            # Celery lets go of a running task that is revoked with `terminate`, so its claim may be gone.
            if (claim := self._claims.get(task.request.get(CLAIM))) is None:
                raise Ignore
            return self._run_task(claim)

        options = {"Strategy": staticmethod(self._strategy), "Request": PartRequest, "throws": (RegattaError,)}
        self._app = create_app(redis_url, body=body, connection=self.connection, **options)

    @abstractmethod
    def wanted_queues(self) -> Sequence[str]:
        """Return the queues to read next, most urgent first. Call `wake` when a queue is added to them."""

    def pop_rollout(self) -> dict[str, Any] | None:
        """Return the next rollout's message, after a signal from a queue of rollouts. Only a worker reads those."""
        return None

    @abstractmethod
    def claim(self, envelope: Envelope) -> Claim | None: ...

    @abstractmethod
    def schedule(self, claim: Claim, trace: Callable[[], None]) -> None:
        """Arrange for `trace` to be called, once, on any thread. It runs `perform` inside Celery's tracer."""

    @abstractmethod
    def perform(self, claim: Claim) -> tuple[object, Observations]:
        """Return the task's result and its metrics. Raise `ClaimLost` if another holder must finish the task."""

    @abstractmethod
    def may_adopt(self) -> bool:
        """Return whether a leader has set Redis up, so that its intake holds no tickets of an earlier format."""

    def run(self) -> None:
        """Consume until `stop`, SIGINT or SIGTERM."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: self.stop())
        warnings.filterwarnings("ignore", module="celery")
        self._app.set_default()  # Celery's tracer looks up the default app, from any thread.
        # A coordinator adopts a stock app's messages as they come. Workers poll, so that rollouts go on without one.
        for watched in (CONTROL, ROLLOUTS) if CONTROL in self.queues else (None,):
            arguments = self.stopping, watched, self.may_adopt
            threading.Thread(target=self.tickets.intake.serve, args=arguments, daemon=True).start()
        worker = self._app.WorkController(
            hostname=self._hostname,
            queues=list(self.queues),
            pool_cls=self._pool(),
            concurrency=1,
            without_mingle=True,
            without_gossip=True,
        )
        worker.start()
        # Celery stopped by itself, after `celery control shutdown` or a fault that it has logged.
        if not self.stopping.is_set():
            self.stop(RegattaError("the Celery consumer stopped") if worker.exitcode else None)
        if self._cause:
            raise self._cause

    def stop(self, cause: RegattaError | None = None) -> None:
        """Make `run` return, or raise `cause`."""
        self._cause = self._cause or cause
        worker_state.should_stop = 0
        self.stopping.set()
        self.connection.give_up()

    def wake(self) -> None:
        if self._hub is not None:
            self._hub.call_soon(lambda: None)

    def _pool(self) -> type:
        consumer = self

        class Pool(BasePool):  # type: ignore[misc]
            """This pool uses no thread per task, so a worker can have a thousand rollouts in flight."""

            def on_apply(
                self, target: Any, args: Any, kwargs: Any, callback: Any, accept_callback: Any, **_: Any
            ) -> None:
                _name, _id, request, *_body = args
                claim = consumer._claims[request[CLAIM]]
                started = time.monotonic() - claim.age
                accept_callback(os.getpid(), started)

                def trace() -> None:
                    try:
                        # Celery would report a truncated repr and the tracer's own run time, so both are replaced.
                        failed, shown, _ = target(*args, **kwargs)
                        summary = consumer._summaries.pop(claim.claim_id, None)
                        callback((failed, shown if failed else summary, time.monotonic() - started))
                    except Unavailable:  # This process is stopping. The task's next holder runs its callbacks.
                        return
                    except Exception:
                        logger.exception("task %s: Celery's bookkeeping failed", claim.task_id)
                        consumer._release(claim)

                consumer.schedule(claim, trace)

            def terminate_job(self, pid: int, signal: int | None = None) -> None:
                """There is nothing to kill: revoking a task closes its ticket, which stops it."""

        return Pool

    def _strategy(self, task: Any, app: Any, consumer: Any) -> Callable[..., None]:
        """Return the function that receives a task's messages. Celery calls this each time it connects."""
        task.send_events = False  # A strategy reads this once, to decide whether it sends `task-received`.
        deliver_quietly = celery_strategy.default(task, app, consumer)
        task.send_events = True
        deliver = celery_strategy.default(task, app, consumer)
        consumer.connection.transport.wanted_queues = lambda: () if self.stopping.is_set() else self.wanted_queues()
        consumer.connection.transport.pop_rollout = self.pop_rollout
        self._hub = consumer.hub

        def receive(message: Any, body: Any, _ack: Any, _reject: Any, callbacks: Any) -> None:
            envelope = envelope_of(message)
            # The ack only clears Kombu's memory. The ticket in Redis keeps the message until the task ends.
            message.ack()
            try:
                claim = self.claim(envelope) if envelope else None
            # This process is stopping while Redis is down. The coordinator will resend the message.
            except Unavailable:
                return
            if claim is None:
                return
            self._claims[claim.claim_id] = claim
            message.headers |= {CLAIM: claim.claim_id, "id": claim.task_id, "eta": None, UNDER_WAY: claim.is_under_way}
            # Celery discards an expired or revoked task as if it had never run. A task that has taken effect, was
            # closed, has saved tokens or has had another part must still reach the tracer.
            if claim.effect is not None or claim.closed or claim.log_length or (claim.part and claim.part.number):
                message.headers["expires"] = None
            if claim.effect is not None:
                worker_state.revoked.discard(claim.task_id)

            def release(*_: Any) -> None:
                self._release(claim)

            try:
                if reason := envelope and envelope.headers.get(REFUSED):
                    raise InvalidTaskError(reason)
                (deliver_quietly if claim.is_under_way else deliver)(message, body, release, release, callbacks)
            except Exception as error:  # Celery could not parse the message.
                logger.warning("task %s is malformed: %r", claim.task_id, error)
                self._refuse(claim, message, error)

        return receive

    def _refuse(self, claim: Claim, message: Any, error: Exception) -> None:
        """Fail a task that cannot reach Celery's tracer, and its chain, chord and errbacks as the tracer would."""
        reason = str(error) if isinstance(error, InvalidTaskError) else "the task's arguments must be JSON keywords"
        refusal = InvalidRequest(reason)
        try:
            self.tickets.finish(claim, refusal)
            _positional, _keywords, canvas = message.decode()
            request = Context(message.headers | (canvas or {}), delivery_info={})
            self._app.backend.mark_as_failure(claim.task_id, refusal, request=request)
        except (ClaimLost, Unavailable):
            logger.debug("task %s is no longer ours to refuse", claim.task_id)
        except Exception as fault:  # The body is not JSON, or anything may be in it.
            logger.warning("task %s: no task that follows it can be told: %r", claim.task_id, fault)
        self._release(claim)

    def _release(self, claim: Claim) -> None:
        self._claims.pop(claim.claim_id, None)
        try:
            self.tickets.release(claim)
        except Unavailable:
            logger.debug("task %s stays claimed until our lease runs out", claim.task_id)

    def _run_task(self, claim: Claim) -> Any:
        """Run a claimed task. Its record is stored here, under the claim, before Celery runs any callback."""
        try:
            outcome, observations = self._outcome(claim)
            if isinstance(outcome, RolloutEnding):
                record = self._store_rollout(claim, outcome)
            else:
                record = self.tickets.finish(claim, outcome, observations)
        except (ClaimLost, Unavailable):
            raise Ignore from None
        if error := records.error_of(record):
            logger.info("task %s (%s) failed: %s", claim.task_id, claim.envelope.name, error)
            raise error
        shown = outcome.summary if isinstance(outcome, RolloutEnding) else record["result"]
        self._summaries[claim.claim_id] = describe({name: shown[name] for name in shown if name not in _NOT_SHOWN})
        return record["result"]

    def _store_rollout(self, claim: Claim, ending: RolloutEnding) -> records.Record:
        """Store the result. It is turned into Python lists only if a callback will receive it."""
        if self.results.store(claim.task_id, ending, claim.claim_id) and not claim.envelope.has_callbacks:
            return {"status": "SUCCESS", "result": None}
        if (record := self.tickets.record(claim.task_id)) is None:
            raise ClaimLost
        return record

    def _outcome(self, claim: Claim) -> tuple[object, Observations]:
        try:
            # A closed task was ended from outside, so its ticket and its log decide its outcome.
            return (self.results.outcome(claim), ()) if claim.closed else self.perform(claim)
        except (ClaimLost, Unavailable):
            raise
        except RegattaError as error:
            return error, ()
        except Exception as error:
            logger.exception("task %s (%s) raised", claim.task_id, claim.envelope.name)
            return error, ()
