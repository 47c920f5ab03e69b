"""The thread that moves ended rollouts from the backlog into the archive. No other thread waits for its disk."""

import json
import logging
import threading
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.archive import health
from orchestrator.archive.database import ArchiveUnavailable
from orchestrator.archive.records import ID, EndedRollout
from orchestrator.archive.writer import Usage, Writer
from orchestrator.coordinator.archiver_scores import PendingScores
from orchestrator.coordinator.leader import Leader
from orchestrator.errors import InvalidRequest, RecordLost, Unavailable
from orchestrator.ledger import records
from orchestrator.ledger.backlog import Backlog, Entry
from orchestrator.ledger.connection import Connection
from orchestrator.ledger.policy_health import HealthBoard
from orchestrator.protocol.log_reader import LogReader
from orchestrator.protocol.rollouts import Rollout

PASS_INTERVAL = 0.25
"""Seconds between two passes over the backlog, unless scores arrive. Larger batches cost less for each rollout."""
RETRY_INTERVAL = 1.0

logger = logging.getLogger(__name__)


class Archiver:
    def __init__(self, leader: Leader, connection: Connection, path: Path) -> None:
        self._leader = leader
        self._backlog = Backlog(connection)
        self._writer = Writer(path, leader.settings.archive_bytes, health.Health())
        self._health_board = HealthBoard(connection)
        self._usage = Usage(0, 0)
        self._error: str | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="archiver", daemon=True)
        self.scores = PendingScores(self._backlog, self._writer)

    def start(self) -> None:
        if self._writer.max_bytes:
            self._thread.start()

    def stop(self) -> None:
        """What is left in the backlog waits for the next leader. A disk that hangs does not hold up the exit."""
        self._stopping.set()
        self.scores.arrived.set()
        if self._thread.is_alive():
            self._thread.join(2)

    def _run(self) -> None:
        with closing(self._writer):
            while not self._stopping.is_set():
                self.scores.arrived.clear()
                try:
                    if self._leader.leading:
                        self._pass()
                except Unavailable:
                    pass  # Redis is away, and this process is stopping.
                if self._error:
                    self._stopping.wait(RETRY_INTERVAL)
                else:
                    self.scores.arrived.wait(PASS_INTERVAL)

    def _pass(self) -> None:
        error = None
        try:
            with self.scores.writing():
                self._drain()
                self.scores.record(self._drain)
                self._usage = self._writer.usage()
                with self._writer.connection() as db:
                    self._health_board.publish(health.newest(db))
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
        self._error = self.scores.fault = error
        self._publish()

    def _publish(self) -> None:
        self._backlog.publish(*self._usage, self._error)

    def _drain(self) -> None:
        """Archive at least the rollouts that have ended so far. Each leaves the backlog only after the commit."""
        entries, left = self._backlog.oldest()
        while entries:
            outcomes: dict[str, str | None] = dict.fromkeys((entry.id for entry in entries), "lost")
            batch = [rollout for entry in entries if (rollout := self._read(entry))]
            outcomes |= dict.fromkeys(rollout.id for rollout in batch)
            outcomes |= dict.fromkeys(self._writer.add(batch), "too_large")
            self._usage = self._writer.usage()
            self._publish()
            self._backlog.acknowledge(outcomes)
            left -= len(entries)
            entries = self._backlog.oldest()[0] if left > 0 else []

    def _read(self, entry: Entry) -> EndedRollout | None:
        """One rollout that cannot be read must not hold up all the others."""
        try:
            return _ended_rollout(entry, self._leader.model_name, self._leader.journal.store_id)
        except (RecordLost, ValueError, LookupError, TypeError) as error:
            logger.warning("task %s cannot be archived: %r", entry.id, error)
            return None


def _ended_rollout(entry: Entry, model_name: str, store_id: str) -> EndedRollout:
    facts: dict[str, Any] = {
        "id": entry.id,
        "ended_at": entry.ended_at,
        "policy": entry.envelope.named_weights.get("policy", model_name)[:200],
        "policy_id": entry.policy_id,
        "store_id": store_id,
        "request_id": entry.alias,
        "arithmetic": entry.arithmetic,
        "error": entry.failure and _error_of(entry.failure),
    }
    try:
        rollout: Rollout = entry.envelope.arguments().seeded(entry.id)
    except InvalidRequest as error:
        facts["error"] = error.message
        return EndedRollout(**facts, settings={}, prompt_token_ids=np.empty(0, ID))
    settings = rollout.model_dump(exclude={"prompt_token_ids", "tags", "episode"}, exclude_defaults=True)
    settings["logprobs_mode"] = rollout.logprobs_mode or entry.logprobs_mode or rollout.fallback_logprobs_mode
    facts |= {"settings": settings, "tags": rollout.tags, "episode": rollout.episode}
    if entry.failure:
        # It may have failed for an id that is outside any vocabulary.
        ids = rollout.prompt_token_ids if max(rollout.prompt_token_ids) <= np.iinfo(ID).max else []
        return EndedRollout(**facts, prompt_token_ids=np.array(ids, ID))
    log = LogReader(keep_alternatives=False, keep_masks=False)
    for page in entry.pages:
        log.feed(page)
    if len(log.endings) < rollout.n:
        raise RecordLost("Redis has lost its tokens")
    return EndedRollout(
        **facts,
        prompt_token_ids=np.array(rollout.prompt_token_ids, ID),
        samples=list(log.take().values()),
        version_lag=None if entry.was_closed else log.version_lag,
    )


def _error_of(record: str) -> str:
    try:
        return str(records.error_of(json.loads(record)))
    except (ValueError, LookupError, TypeError):  # The record is cut short, or a stock Celery app wrote its own.
        return "the task failed"
