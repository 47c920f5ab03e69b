"""Runs `record_scores`. The archiver's thread writes the scores, and a task waits for it only briefly."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from orchestrator.archive.writer import Scoring, Writer
from orchestrator.errors import InvalidRequest, NotFound, Unavailable
from orchestrator.ledger.backlog import Backlog
from orchestrator.ledger.tickets import Claim, ClaimLost
from orchestrator.protocol.operations import RecordScores
from orchestrator.protocol.scores import ARCHIVE_OFF, PATIENCE, ScoresResult, not_recorded

MAX_PENDING = 10_000
_LATER = "the coordinator keeps the scores, and records them when it can"

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _Request:
    asked: RecordScores
    deadline: float
    is_unfinished: bool = False
    is_answered: bool = False
    outcome: ScoresResult | NotFound | InvalidRequest | None = None


class PendingScores:
    def __init__(self, backlog: Backlog, writer: Writer) -> None:
        self.arrived = threading.Event()
        self._backlog, self._writer = backlog, writer
        self._pending: dict[_Request, None] = {}
        """Oldest first, so that a later score replaces an earlier one."""
        self._by_claim: dict[str, _Request] = {}
        self._changed = threading.Condition()
        self._fault: str | None = None
        self._is_closed = False
        self._writing_since: float | None = None

    def accept(self, claim: Claim) -> None:
        """Queue a task's scores for the archiver. This does not block."""
        with suppress(InvalidRequest):  # `answer` raises it again.
            request = self._by_claim[claim.claim_id] = _Request(claim.envelope.arguments(), time.monotonic() + PATIENCE)
            if not self._writer.max_bytes:
                request.outcome = not_recorded(request.asked.id, ARCHIVE_OFF)
            elif len(self._pending) >= MAX_PENDING:
                reason = f"{MAX_PENDING} other scores are waiting for the archive"
                request.outcome = not_recorded(request.asked.id, reason)
            else:
                self._pending[request] = None
                self.arrived.set()

    def answer(self, claim: Claim) -> ScoresResult:
        """Wait for an accepted task's outcome. An archive that is broken or stuck makes nobody wait."""
        asked: RecordScores = claim.envelope.arguments()
        request, since = self._by_claim.pop(claim.claim_id), self._writing_since
        deadline = request.deadline if since is None else min(request.deadline, since + PATIENCE)
        with self._changed:
            self._changed.wait_for(
                lambda: request.outcome or self._fault or self._is_closed, deadline - time.monotonic()
            )
            if isinstance(request.outcome, Exception):
                raise request.outcome
            if request.outcome:
                return request.outcome
            if self._is_closed:
                raise ClaimLost  # The next leader gets the task.
            request.is_answered = True
        cause = self._fault or ("it has not ended yet" if request.is_unfinished else "the archive is behind")
        return not_recorded(asked.id, f"{cause}; {_LATER}")

    def note_fault(self, fault: str | None) -> None:
        """Say why the archiver's last pass failed, if it did."""
        with self._changed:
            self._fault = fault
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        self.arrived.set()
        if dropped := sum(request.is_answered for request in self._pending.copy()):
            logger.warning("dropped the scores of %d calls, which were still waiting for the archive", dropped)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Mark a pass of the archiver, so that `answer` can tell when one is taking too long."""
        self._writing_since = time.monotonic()
        try:
            yield
        finally:
            self._writing_since = None

    def record(self, after: Callable[[], None]) -> bool:
        """Write the scores of rollouts that have ended, once `after` has archived those. Returns whether it wrote."""
        requests = list(self._pending.copy())
        unfinished = set(filter(self._backlog.is_unfinished, {request.asked.id for request in requests}))
        after()
        for request in requests:
            request.is_unfinished = request.asked.id in unfinished
            if not request.is_unfinished:
                outcome = self._write(request.asked)
                del self._pending[request]
                with self._changed:
                    request.outcome = outcome
                    self._changed.notify_all()
                if request.is_answered and isinstance(outcome, Exception):
                    logger.warning("dropped the scores of %r: %s", request.asked.id, outcome)
        return any(not request.is_unfinished for request in requests)

    def _write(self, asked: RecordScores) -> ScoresResult | NotFound | InvalidRequest:
        try:
            if refusal := self._writer.add_scores([Scoring(asked.id, asked.scores)])[0]:
                raise refusal
        except (NotFound, InvalidRequest) as error:
            if isinstance(error, NotFound) and self._backlog.remembers(asked.id):
                return not_recorded(asked.id, "the archive has missed it, or has evicted it already")
            return error
        except Unavailable:
            raise
        except Exception as error:  # Trying again would hold up every later score.
            logger.exception("the scores of %r cannot be archived", asked.id)
            return not_recorded(asked.id, f"the archiver failed: {error!r}")
        return ScoresResult(id=asked.id, recorded=True, reason=None)
