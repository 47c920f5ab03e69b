"""The thread that moves rollouts and episodes from the backlog into the archive. No other thread waits for its disk."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from orchestrator.archive import health
from orchestrator.archive.database import ArchiveUnavailable
from orchestrator.archive.episodes import EndedEpisode
from orchestrator.archive.reader import heading_of, number_of
from orchestrator.archive.records import EndedRollout
from orchestrator.archive.writer import Usage, Writer
from orchestrator.coordinator.archive_feed.entries import ended_episode, ended_rollout
from orchestrator.coordinator.archive_feed.scores import PendingScores
from orchestrator.coordinator.leader import Leader
from orchestrator.errors import InvalidRequest, NotFound, RecordLost, Unavailable
from orchestrator.ledger.backlog import Backlog, Entry, EpisodeEntry
from orchestrator.ledger.connection import Subscription
from orchestrator.ledger.fleet import WAKE_ARCHIVER
from orchestrator.ledger.policy_health import HealthBoard

PASS_INTERVAL = 0.25
"""Seconds between two passes over the backlog, unless scores arrive or a reader waits.

Larger batches cost less for each rollout.
"""
RETRY_INTERVAL = 1.0
IDLE_REPORT_INTERVAL = 1.0
"""An idle archive is still looked at this often, so that a fault shows, and a Redis that lost its data is told."""

logger = logging.getLogger(__name__)


class Archiver:
    def __init__(self, leader: Leader, path: Path, on_room: Callable[[], None], *, is_strict: bool) -> None:
        self._leader, self._on_room = leader, on_room
        self._backlog = Backlog(leader.connection)
        self._writer = Writer(path, leader.settings.archive_bytes or 0, is_strict=is_strict)
        self._health_board = HealthBoard(leader.connection)
        self._usage = Usage(0, 0)
        self._error: str | None = None
        self._reported_at = -IDLE_REPORT_INTERVAL
        self._has_news = False
        self._thread = threading.Thread(target=self._run, name="archiver", daemon=True)
        self.scores = PendingScores(leader, self._writer)

    def start(self) -> None:
        if self._writer.max_bytes:
            self._thread.start()

    def stop(self) -> None:
        """What is left in the backlog waits for the next leader. A disk that hangs does not hold up the exit."""
        self.scores.wake_all()
        if self._thread.is_alive():
            self._thread.join(PASS_INTERVAL)

    def _run(self) -> None:
        readers = Subscription(self._leader.connection, [WAKE_ARCHIVER], lambda _: self.scores.arrived.set())
        with closing(self._writer), closing(readers):
            while not self._leader.stopping.is_set():
                self.scores.arrived.clear()
                if self._leader.leading:
                    with suppress(Unavailable):  # Redis is away, and this process is stopping.
                        self._pass()
                if self._error:
                    self._leader.stopping.wait(RETRY_INTERVAL)
                elif not self._leader.stopping.is_set():
                    self.scores.arrived.wait(PASS_INTERVAL)

    def _pass(self) -> None:
        error = None
        self.scores.pass_began_at = time.monotonic()
        try:
            if self._error:
                self._usage = self._writer.usage()  # No log is read for a file that still cannot be opened.
            if self.scores.record(after=self._drain):
                self._has_news = True
                self._on_room()
            self._report()
        except ArchiveUnavailable as fault:
            error = fault.message
        except Unavailable:
            raise
        except Exception as fault:
            error = f"the archiver failed: {fault!r}"
            if error != self._error:
                logger.exception("the archiver failed")
        if error and error != self._error:
            logger.error("%s; ended rollouts wait in Redis while there is room", error)
        elif self._error and not error:
            logger.info("the archive can be written again")
        before, self._error = self._error, error
        self.scores.end_pass(error)
        if error or before:
            self._backlog.publish(*self._usage, error)

    def _report(self) -> None:
        """Scores may start hundreds of passes a second, and only a few of those report."""
        if time.monotonic() - self._reported_at >= (PASS_INTERVAL if self._has_news else IDLE_REPORT_INTERVAL):
            if not self._has_news:
                self._writer.tidy()
            self._publish_usage()
            with self._writer.connection() as db:
                self._health_board.publish(health.newest(db))
            self._reported_at, self._has_news = time.monotonic(), False

    def _publish_usage(self) -> None:
        self._usage = self._writer.usage()
        self._backlog.publish(*self._usage, self._error)

    def _drain(self) -> None:
        """Archive at least the rollouts that have ended so far. Each leaves the backlog only after the commit."""
        entries, left = self._backlog.oldest()
        while entries:
            batch = [rollout for entry in entries if (rollout := self._read(entry))]
            outcomes = self._add(batch) if batch else {}
            # An earlier leader may have archived these, and died before it could say so.
            outcomes |= {entry.id: self._loss_of(entry) for entry in entries if entry.id not in outcomes}
            self._has_news = True
            self._publish_usage()
            self._backlog.acknowledge(outcomes)
            left -= len(entries)
            entries = self._backlog.oldest()[0] if left > 0 else []

    def _read(self, entry: Entry | EpisodeEntry) -> EndedRollout | EndedEpisode | None:
        """One rollout that cannot be read must not hold up all the others."""
        try:
            if isinstance(entry, EpisodeEntry):
                return ended_episode(entry, self._leader.model_name)
            return ended_rollout(entry, self._leader.model_name, self._leader.journal.store_id)
        except RecordLost as error:
            logger.warning("task %s cannot be archived: %s", entry.id, error)
        except Unavailable:
            raise
        except Exception:
            logger.exception("task %s cannot be archived", entry.id)
        return None

    def _add(self, batch: list[EndedRollout | EndedEpisode]) -> dict[str, str | None]:
        """By task, return `None` for each rollout that the archive now has, and the cause for each that is too large.

        A rollout that the writer fails on is left out, so that it holds up no other.
        """
        try:
            too_large = self._writer.add(batch)
        except Unavailable:
            raise
        except Exception:
            if len(batch) > 1:
                return {name: cause for rollout in batch for name, cause in self._add([rollout]).items()}
            logger.exception("task %s cannot be archived", batch[0].task)
            return {}
        return {rollout.task: "too_large" if rollout.task in too_large else None for rollout in batch}

    def _loss_of(self, entry: Entry | EpisodeEntry) -> str | None:
        with self._writer.connection() as db, suppress(NotFound, InvalidRequest):
            number = (
                number_of(db, entry.episode_id, "episodes")
                if isinstance(entry, EpisodeEntry)
                else number_of(db, entry.id)
            )
            if heading_of(db, number).ended_at >= entry.ended_at:
                return None
        return "lost"
