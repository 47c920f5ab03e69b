"""A worker's Celery consumer: it takes the rollouts that its engine has room for, and restarts an engine that dies."""

import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from orchestrator.broker.consumer import Consumer
from orchestrator.errors import InvalidRequest, RegattaError, StartupError, Unavailable
from orchestrator.ledger.envelope import Envelope
from orchestrator.ledger.fleet import Fleet
from orchestrator.ledger.tickets import Claim, ClaimLost, Observations, Part, offers_to, subqueue_name
from orchestrator.protocol import earlier_formats, operations
from orchestrator.protocol.columns import BASIC, MASKS
from orchestrator.protocol.log_reader import LogReader
from orchestrator.protocol.samples import SavedSample
from orchestrator.settings import ConnectionSettings, EngineSettings, WorkerSettings
from workers.consumer.link import EngineLink
from workers.replica.messages import Job, Limits, Startup

CLAIM_BACKOFF = 0.01
"""Seconds that a worker waits before its next claim, so that a worker with more room gets the next rollout."""
HAND_BACK_PAUSE = 0.2
"""Seconds for which a worker leaves requeued rollouts to others, after it met one that only they can run."""
MAX_FAILED_STARTS = 3
_ELSEWHERE = SavedSample(finish_reason="abort")
"""This stands for a sample of another part, which the engine skips as it does a finished one."""

logger = logging.getLogger(__name__)


class Worker(Consumer):
    queues = (operations.CONTINUED, operations.ROLLOUTS)

    def __init__(
        self, redis_url: str, connection: ConnectionSettings, worker: WorkerSettings, engine: EngineSettings
    ) -> None:
        super().__init__(redis_url, f"worker-{os.getpid()}@{socket.gethostname()}")
        self._settings = (redis_url, connection, worker, engine)
        self._fleet = Fleet(self.connection)
        # Release 0.1 stored no compute dtype with its tokens. It had no --compute, so it computed as by default.
        self._unnamed_dtype = None if engine.compute == "float32" else "float32"
        self._limits: Limits | None = None
        self._backoff_until = self._skip_continued_until = 0.0
        self._reading_log = threading.Event()
        self._refusals: dict[str, Exception] = {}
        """By claim id, why a rollout never ran."""
        self._endings = ThreadPoolExecutor(1, "endings")
        self._link = self._launch()

    def serve(self) -> None:
        supervisor = threading.Thread(target=self._supervise_engine, name="engine link")
        supervisor.start()
        try:
            self.run()
        finally:
            self.stop()
            supervisor.join()
            self._endings.shutdown(wait=False, cancel_futures=True)  # The tasks' next holder ends them.

    def stop(self, cause: RegattaError | None = None) -> None:
        """Stop the engine at once, so that its rollouts are requeued without waiting for Celery to shut down."""
        super().stop(cause)
        self._link.disconnect()

    def may_adopt(self) -> bool:
        return self._link.limits is not None  # An engine starts only once a leader has upgraded Redis.

    def wanted_queues(self) -> Sequence[str]:
        if (wait := self._backoff_until - time.monotonic()) > 0:
            time.sleep(wait)
        wanted = self._open_queues()
        if operations.ROLLOUTS in wanted:  # A rollout offered to this worker has waited its turn already.
            wanted.insert(0, offers_to(self._link.worker_id))
        return wanted

    def pop_rollout(self) -> dict[str, Any] | None:
        """With no open queue this only passes the signal on, so that another worker gets it."""
        queues, message = [] if self.stopping.is_set() else self._open_queues(), None
        with suppress(Unavailable):  # This process is stopping while Redis is down.
            message = self.tickets.pop(self._link.worker_id, queues, self._link.held())
        if message is None:
            self._backoff_until = time.monotonic() + CLAIM_BACKOFF
        return message

    def claim(self, envelope: Envelope) -> Claim | None:
        limits = self._limits = self._link.limits or self._limits
        compute_dtype = limits.dtype if limits else None
        claim = self.tickets.claim(envelope, self._link.worker_id, room=self._link.room, compute_dtype=compute_dtype)
        if claim == "returned" or (isinstance(claim, Claim) and claim.part and claim.part.peer_has_more_room):
            self._backoff_until = time.monotonic() + CLAIM_BACKOFF
        return claim if isinstance(claim, Claim) else None

    def schedule(self, claim: Claim, trace: Callable[[], None]) -> None:
        link, part = self._link, claim.part
        assert part is not None
        if part.is_blank:
            self._start(claim, part, link, trace)
            return

        def continue_rollout() -> None:
            self._start(claim, part, link, trace)
            self._reading_log.clear()
            self.wake()

        # The log may be long, so it is not read on Celery's event loop.
        self._reading_log.set()
        threading.Thread(target=continue_rollout, daemon=True).start()

    def perform(self, claim: Claim) -> tuple[object, Observations]:
        """Build the result from the log in Redis, so it is the same however many workers contributed tokens."""
        if refusal := self._refusals.pop(claim.claim_id, None):
            raise refusal
        return self.results.outcome(claim), ()

    def _open_queues(self) -> list[str]:
        if self._reading_log.is_set():  # The slots that this rollout needs are not counted yet.
            return []
        skipped = operations.CONTINUED if time.monotonic() < self._skip_continued_until else None
        return [name for name in self._link.wanted_queues() if name != skipped]

    def _start(self, claim: Claim, part: Part, link: EngineLink, trace: Callable[[], None]) -> None:
        def end(refusal: Exception | None) -> None:
            if refusal:
                self._refusals[claim.claim_id] = refusal
            with suppress(RuntimeError):  # The executor has shut down while a log was being read.
                self._endings.submit(trace)

        try:
            job = self._job(claim, part)
            if job.unfinished:
                self._check_fits(claim, part, job)
                link.submit(job, on_done=end)
            else:
                end(None)
        except Exception as error:  # `perform` raises it again inside Celery's tracer, where it is handled.
            end(error)

    def _job(self, claim: Claim, part: Part) -> Job:
        rollout, earlier = earlier_formats.unfolded(claim.envelope.arguments())
        log = LogReader(rollout.n, BASIC)
        for entries in () if part.is_blank else self.results.pages(claim.task_id):
            log.feed(entries)
        saved = log.take_saved()
        if earlier:
            saved[0] = saved[0]._replace(token_ids=[*earlier, *saved[0].token_ids])
        if rollout.continues.first_commit is not None:  # An episode's lag counts from its first turn.
            saved = [sample._replace(first_commit=rollout.continues.first_commit) for sample in saved]
        own = set(part.samples)
        return Job(
            claim.task_id,
            claim.claim_id,
            rollout.seeded(claim.task_id).model_copy(update={"priority": part.priority}),
            claim.lane or "",
            [sample if index in own else _ELSEWHERE for index, sample in enumerate(saved)],
            claim.log_length,
            part.needs_isolation,
            log.counts[MASKS.name],
            part.number,
            subqueue_name(part.priority, part.policy_id),
        )

    def _check_fits(self, claim: Claim, part: Part, job: Job) -> None:
        """Leave a rollout that this engine cannot run to a worker that can, or else end it.

        It may be too long, or have tokens from another compute dtype. A rollout with saved tokens ends with them. One
        that has none is refused.
        """
        limits, rollout = self._limits, job.rollout
        if limits is None:
            raise ClaimLost
        drawn = max(len(job.saved[index].token_ids) for index in job.unfinished)
        needed = len(rollout.prompt_token_ids) + (rollout.max_tokens or max(drawn + 1, rollout.min_tokens))
        saved_in = part.compute_dtype or (self._unnamed_dtype if claim.log_length else None)
        if rollout.rescore:
            saved_in = rollout.rescore.arithmetic

        def agrees(dtype: str | None) -> bool:
            return saved_in is None or dtype in (None, saved_in)

        is_too_long = needed > limits.max_model_len
        if is_too_long or not agrees(limits.dtype):
            fleet = self._fleet.snapshot()
            # A worker that is still starting has not said what it can run, so it may be able to take the rollout.
            unknown = fleet.model.max_positions if fleet.model else 0
            others = any(needed <= (other.max_model_len or unknown) and agrees(other.dtype) for other in fleet.workers)
            if others or claim.log_length or not (is_too_long or rollout.rescore):
                self._skip_continued_until = time.monotonic() + HAND_BACK_PAUSE
                if self.tickets.hand_back(claim, None if others else "unfit" if is_too_long else "arithmetic"):
                    need = f"{needed} tokens" if is_too_long else f"the compute dtype of its tokens so far, {saved_in}"
                    logger.warning("task %s needs %s; no worker has that, so it ends as it is", claim.task_id, need)
                    self._skip_continued_until = 0
                raise ClaimLost
        if not agrees(limits.dtype):
            raise InvalidRequest(f"rescore: no worker computes in {saved_in}", "rescore")
        if not claim.log_length:
            rollout.check_fits(
                vocab_size=limits.vocab_size,
                max_model_len=limits.max_model_len,
                has_tokenizer=limits.has_tokenizer,
                experts=limits.experts,
            )

    def _launch(self) -> EngineLink:
        return EngineLink(Startup(f"{socket.gethostname()}-{uuid.uuid4().hex[:8]}", *self._settings))

    def _supervise_engine(self) -> None:
        failed_starts = 0
        while True:
            link = self._link
            status = link.listen(on_free_slots=self.wake)
            with suppress(Unavailable):  # If Redis is down, the worker's lease simply expires.
                self._fleet.evict(link.worker_id, crashed=not self.stopping.is_set())
            link.close()
            failed_starts = 0 if link.served else failed_starts + 1
            how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            if link.failure or failed_starts >= MAX_FAILED_STARTS:
                self.stop(link.failure or StartupError(f"the engine {how} while starting, {failed_starts} times"))
            if self.stopping.is_set():
                return
            logger.error("the engine of worker %s %s; its rollouts are requeued", link.worker_id, how)
            self._link = self._launch()
            if self.stopping.is_set():
                self._link.disconnect()


def run_worker(redis_url: str, connection: ConnectionSettings, worker: WorkerSettings, engine: EngineSettings) -> None:
    Worker(redis_url, connection, worker, engine).serve()
