"""The engine's main loop: receive rollouts, sync with Redis, step.

The loop steps only after it has reported the fleet state that it follows, and Redis has answered with no newer one.
Each report is sent together with all the tokens drawn before it. So once an operation sees a worker's report, that
worker has no unsaved token from an older state.
"""

import logging
import queue
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from cachetools import FIFOCache

from orchestrator.errors import RegattaError
from orchestrator.ledger.fleet import Demand
from orchestrator.protocol.operations import CONTINUED, ROLLOUTS
from orchestrator.protocol.state import FleetState, WorkerReport, WorkerState
from workers.engine import EngineProtocol
from workers.replica.jobs import Jobs
from workers.replica.lease import LeaseKeeper
from workers.replica.messages import Done, FreeSlots, Job
from workers.replica.placement import Placement
from workers.replica.source import Source
from workers.replica.versions import Versions

SAVE_INTERVAL = 0.04
"""Seconds between two saves of new tokens to Redis, for a batch of up to `_SMALL_BATCH` sequences.

A save costs something for each rollout, so a larger batch is saved less often, in proportion. No step starts during a
save, so `_STEPS_PER_SAVE` slow steps also share one.
"""
MAX_SAVE_INTERVAL = 0.2
_SMALL_BATCH = 50
_STEPS_PER_SAVE = 4
_PACE_SECONDS = 0.5
_MAX_LOST_CLAIMS = 4096
_COMPILING_THREADS = 256
"""Every rollout of a slow grammar waits on a thread of its own, and other grammars must still find one."""
_AWAITED = ("state", "stamp", "staged")
"""Operations wait for these fields of a report, so a change in one is announced."""
_BOTH = ("preemptions", "draft_tokens", "accepted_tokens")
_GAUGES = ("running", "waiting", "peak_running", "kv_blocks_used", "kv_blocks_total", "kv_wait_ms", *_BOTH)
_COUNTERS = ("generated_tokens", "prompt_tokens", "prefix_hit_tokens", *_BOTH)

logger = logging.getLogger(__name__)


class EngineLoop:
    def __init__(self, engine: EngineProtocol, source: Source, lease: LeaseKeeper) -> None:
        self._engine = engine
        self._lease = lease
        self._versions = Versions(engine, source, on_loaded=lease.request_sync)
        self._jobs = Jobs(engine, self._versions.runs)
        self._placement = Placement(engine, self._jobs)
        self._state: FleetState | None = None
        self._reported = lease.blank_report
        self._reported_isolated: Job | None = None
        self._counted_from = engine.stats()
        self._pace, self._pace_mark = 0.0, (time.monotonic(), self._counted_from.generated_tokens)
        self._fenced = self._redis_is_full = False
        self._num_continued = 0
        self._slots = FreeSlots()
        self._sync_at = 0.0
        self._lost: FIFOCache[str, None] = FIFOCache(_MAX_LOST_CLAIMS)
        """The ids of recently lost claims. A job may arrive from the consumer after its claim was lost."""
        self._compiler = ThreadPoolExecutor(_COMPILING_THREADS, "grammars")
        lease.on_job = self._compile_first

    def run(self) -> None:
        while True:
            self._receive_jobs()
            if self._lease.consumer_is_silent:
                self._wait_for_consumer()
            if time.monotonic() >= self._sync_at or self._jobs.isolated is not self._reported_isolated:
                self._sync()
            self._send_free_slots()
            if self._may_step() and (patience := self._placement.patience()):
                self._receive_jobs(patience)
            if self._may_step():
                began = time.monotonic()
                with self._lease.stepping():
                    urgent = self._jobs.step()
                self._send_refusals()
                self._sync_soon(at_once=urgent, step_seconds=time.monotonic() - began)

    def _may_step(self) -> bool:
        return self._reported.state in ("serving", "draining") and not self._redis_is_full and self._engine.has_work

    def _sync_soon(self, *, at_once: bool, step_seconds: float = 0.0) -> None:
        for_batch = SAVE_INTERVAL * max(self._reported.running / _SMALL_BATCH, 1)
        interval = min(max(for_batch, (_STEPS_PER_SAVE - 0.5) * step_seconds), MAX_SAVE_INTERVAL)
        self._sync_at = min(self._sync_at, 0.0 if at_once else self._lease.renewed_at + interval)

    def _compile_first(self, job: Job) -> None:
        """A grammar may take seconds to compile, so its job reaches the loop only once the engine has it cached.

        An error is ignored here, because adding the job to the engine raises it again.
        """
        if job.rollout.structured_outputs:
            compiling = self._compiler.submit(lambda: self._engine.compile_grammar(job.rollout))
            compiling.add_done_callback(lambda done: self._lease.inbox.put(replace(job, compiled=done)))
        else:
            self._lease.inbox.put(job)

    def _receive_jobs(self, patience: float = 0.0) -> None:
        wait = patience if self._may_step() else max(0.0, self._sync_at - time.monotonic())
        before = self._jobs.received
        with suppress(queue.Empty):
            while True:
                job, wait = self._lease.inbox.get(timeout=wait), 0.0
                self._sync_soon(at_once=job is None)
                if job is not None:
                    self._placement.note_arrival()
                    self._jobs.receive(job)
                    if job.claim_id in self._lost:
                        self._send_done(self._jobs.drop([job.claim_id]))
        with self._lease.stepping():
            self._admit()
        # Redis must know soon of samples that have no slot, in case a peer or a more urgent rollout is waiting.
        if self._jobs.received > before and self._jobs.counts.total() > self._engine.max_num_seqs:
            self._sync_soon(at_once=True)

    def _admit(self) -> None:
        self._versions.assign_implicit_pins(self._jobs.awaited_lanes)
        self._jobs.admit(self._reported_isolated)
        self._send_refusals()

    def _send_refusals(self) -> None:
        while self._jobs.refusals:
            claim_id, error = self._jobs.refusals.popitem()
            self._send_done(self._jobs.drop([claim_id]), error)

    def _sync(self) -> None:
        """Send a report and apply the fleet state that comes back. Repeat until that leaves the report unchanged."""
        self._measure_pace()
        report = self._report()
        while True:
            self._send_free_slots()  # The consumer can then claim the next rollout while this call is under way.
            demand = self._exchange(report)
            with self._lease.stepping():
                if self._state is not None:
                    self._follow(self._state)
                self._admit()
                if self._is_placing():
                    self._placement.give_back(demand)
            report = self._report()
            is_reported = report == self._reported and self._jobs.isolated is self._reported_isolated
            if is_reported and not (self._fenced or self._jobs.has_given_back):
                break
        self._sync_at = self._lease.renewed_at + self._lease.heartbeat_interval

    def _follow(self, state: FleetState) -> None:
        versions = self._versions
        if not versions.is_current(state) or self._jobs.is_blocked:
            self._jobs.leave_outside(versions.lanes_of(state), versions.unloaded_in(state), versions.unloadable)
            self._send_refusals()
        versions.follow(state)

    def _measure_pace(self) -> None:
        (since, before), now = self._pace_mark, time.monotonic()
        if now - since >= _PACE_SECONDS:
            generated = self._engine.stats().generated_tokens
            self._pace, self._pace_mark = round((generated - before) / (now - since), 1), (now, generated)

    def _exchange(self, report: WorkerReport) -> Demand:
        isolated, before = self._jobs.isolated, self._reported
        crowded = self._placement.crowded() if self._is_placing() else None
        synced = self._lease.fleet.sync(
            report,
            known=self._state.stamp if self._state else None,
            join=self._fenced,
            writes=self._jobs.take_writes(),
            given_back=self._jobs.take_given_back(),
            room=self._placement.free_slots() if self._is_placing() else 0,
            crowded=crowded,
            isolated=isolated.task_id if isolated else None,
            announce=any(getattr(report, name) != getattr(before, name) for name in _AWAITED),
        )
        self._lease.renewed_at = time.monotonic()
        self._placement.note(synced.demand, crowded)
        self._reported, self._reported_isolated, self._num_continued = report, isolated, synced.num_continued
        self._fenced = synced.status == "fenced"
        self._state = (synced.state or self._state) if synced.status == "synced" else None
        if self._fenced:
            if self._jobs:
                logger.warning("this worker was fenced; it drops %d rollouts and joins again", len(self._jobs))
            self._counted_from = self._engine.stats()
            self._send_done(self._jobs.drop())
            return synced.demand
        if synced.is_full and not self._redis_is_full:
            logger.warning("Redis is out of memory (maxmemory); this worker draws no tokens until it has room")
        self._lease.duration, self._redis_is_full = synced.lease, synced.is_full
        self._send_done(self._jobs.saved() + self._jobs.drop(list(synced.lost)))
        self._lost.update(dict.fromkeys(synced.lost))
        return synced.demand

    def _send_done(self, claim_ids: list[str], refusal: RegattaError | None = None) -> None:
        if claim_ids:
            self._lease.send_to_consumer(Done(claim_ids, refusal))

    def _worker_state(self) -> WorkerState:
        state = self._state
        if state is None or not ("weight" in state.asleep or self._versions.is_current(state)):
            return "starting"
        if state.asleep:
            return "asleep"
        if state.pause is None:
            return "serving"
        return "draining" if state.pause == "wait" and self._jobs else "paused"

    def _report(self) -> WorkerReport:
        stats = self._engine.stats()
        return self._lease.blank_report.replace(
            state=self._worker_state(),
            stamp=self._state.stamp if self._state else self._lease.blank_report.stamp,
            **self._versions.report_fields(),
            max_model_len=self._engine.max_model_len,
            max_num_seqs=self._engine.max_num_seqs,
            max_num_batched_tokens=self._engine.max_num_batched_tokens,
            dtype=self._engine.dtype,
            block_size=self._engine.block_size,
            is_bit_exact=self._engine.is_bit_exact,
            kernel_check=self._engine.kernel_check,
            tokens_per_second=self._pace if self._may_step() else 0.0,
            counters={name: getattr(stats, name) - getattr(self._counted_from, name) for name in _COUNTERS},
            **{name: getattr(stats, name) for name in _GAUGES},
        )

    def _is_placing(self) -> bool:
        """Only a worker that is drawing gives samples to its peers, or expects theirs."""
        return self._worker_state() == "serving" and not self._redis_is_full

    def _send_free_slots(self) -> None:
        queues: tuple[str, ...] = ()
        if self._state is None or self._reported.state == "starting":
            slots = FreeSlots(received=self._jobs.received)
        else:
            if self._state.admits == "all":
                queues = (CONTINUED, ROLLOUTS)
            elif self._state.admits == "continued" and self._num_continued:
                queues = (CONTINUED,)
            free = 0 if self._redis_is_full else self._placement.free_slots()
            slots = FreeSlots(queues, free, self._jobs.received, dict(self._jobs.counts))
        if slots != self._slots:
            self._slots = slots
            self._lease.send_to_consumer(slots)

    def _wait_for_consumer(self) -> None:
        logger.warning("the consumer is silent; this worker hands its rollouts back until it speaks again")
        self._lease.requeue_rollouts()
        while self._lease.consumer_is_silent:
            time.sleep(self._lease.heartbeat_interval)
        self._sync_at = 0.0
