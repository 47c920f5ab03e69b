"""The coordinator's periodic work: it renews its lease, fences silent workers and recovers lost or expired tasks."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress

from orchestrator.coordinator.held import HeldTurns
from orchestrator.coordinator.leader import TICK_INTERVAL, Leader
from orchestrator.coordinator.policies import unload_retired
from orchestrator.coordinator.spent_uploads import SpentUploads
from orchestrator.coordinator.staging import prune, unpin_temporary, withdraw
from orchestrator.errors import NotFound, StartupError, Unavailable
from orchestrator.ledger import fitness
from orchestrator.ledger.episodes import Episodes
from orchestrator.ledger.tickets import BATCH, ClaimLost

SWEEP_INTERVAL = 1.0

logger = logging.getLogger(__name__)


class Maintenance:
    def __init__(self, leader: Leader, on_lead: Callable[[], None], on_fatal: Callable[[StartupError], None]) -> None:
        self._leader = leader
        self._uploads = SpentUploads(leader)
        self._held_turns = HeldTurns(leader)
        self._episodes = Episodes(leader.connection)
        self._on_lead = on_lead
        self._on_fatal = on_fatal
        self._knows_durability = False
        self._missed: list[str] = []
        self._refusal: str | None = None

    def start(self) -> threading.Thread:
        """Start the threads, and return the one that renews the lease.

        The others do what must not delay a renewal: work that grows with the queue, and work that touches the disk.
        """
        chores = [(self._tick, TICK_INTERVAL), (self._expire, TICK_INTERVAL), (self._end_episodes, TICK_INTERVAL)]
        chores += [(self._sweep, SWEEP_INTERVAL), (self._look_after_redis, SWEEP_INTERVAL)]
        threads = [threading.Thread(target=self._repeat, args=chore, daemon=True) for chore in chores]
        for thread in threads:
            thread.start()
        return threads[0]

    def _repeat(self, work: Callable[[], None], interval: float) -> None:
        while not self._leader.stopping.is_set():
            try:
                work()
            except (ClaimLost, Unavailable):
                pass  # This process has lost the leadership or Redis. The next tick tries again.
            except StartupError as error:
                self._on_fatal(error)
            except Exception:
                logger.exception("housekeeping failed")
            self._leader.stopping.wait(interval)

    def _tick(self) -> None:
        was_leading = self._leader.leading
        self._leader.renew_leadership()
        if self._leader.leading and not was_leading:
            self._on_lead()

    def _look_after_redis(self) -> None:
        """Any coordinator does this, since none can lead until a Redis that has evicted keys is repaired."""
        if not self._knows_durability:
            if gap := fitness.durability_gap(self._leader.connection):
                logger.warning("%s", gap)
            self._knows_durability = True
        if fitness.repair(self._leader.connection):
            logger.error("Redis has evicted keys: unfinished tasks have failed, and incomplete episodes are gone")

    def _expire(self) -> None:
        """Close overdue tasks. Their records are written afterwards, as they come through the queue of ended tasks."""
        if self._leader.leading:
            self._leader.tickets.expire()

    def _end_episodes(self) -> None:
        """End the episodes whose time is up, so that the archive gets them like any other."""
        if self._leader.leading:
            for episode_id in self._leader.connection.call("overdue_episodes", {"count": BATCH}):
                with suppress(NotFound):
                    self._episodes.end(episode_id)

    def _report_refusal(self) -> None:
        refusal = self._leader.fleet.snapshot().write_refusal
        if refusal and not self._refusal:
            logger.error("%s", refusal)
        elif self._refusal and not refusal:
            logger.info("Redis accepts writes again")
        self._refusal = refusal

    def _sweep(self) -> None:
        leader = self._leader
        state = leader.fleet.state() if leader.leading else None
        if state is None or state.store_id != leader.journal.store_id:
            return
        self._report_refusal()
        self._missed = leader.tickets.resend_lost(self._missed)
        leader.tickets.intake.reroute()
        leader.save(state)
        if state.staging and leader.tickets.has_ended(state.staging.operation):
            withdraw(leader, state.staging.attempt)
        if state.temporary_pin and leader.tickets.has_ended(state.temporary_pin.operation):
            unpin_temporary(leader, state.temporary_pin)
        leader.tickets.unpark()
        self._held_turns.sweep(unload_retired(leader, state))
        prune(leader)
        self._uploads.sweep(sum(policy.commit for policy in state.policies.values()))
