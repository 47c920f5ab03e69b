"""Runs `record_scores`. The archiver's thread writes the scores, and a task waits for it only briefly."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from orchestrator.archive.writer import Writer
from orchestrator.errors import InvalidRequest, NotFound
from orchestrator.ledger.backlog import Backlog
from orchestrator.ledger.tickets import Claim
from orchestrator.protocol.operations import RecordScores
from orchestrator.protocol.scores import ARCHIVE_OFF, PATIENCE, ScoresResult, not_recorded

MAX_PENDING = 10_000
_LATER = "the coordinator keeps the scores, and records them when it can"


@dataclass(eq=False)
class _Request:
    asked: RecordScores
    deadline: float
    is_unfinished: bool = False
    outcome: Future[ScoresResult] = field(default_factory=Future)


class PendingScores:
    def __init__(self, backlog: Backlog, writer: Writer) -> None:
        self.arrived = threading.Event()
        self.fault: str | None = None
        """Why the archiver's last pass failed."""
        self._backlog, self._writer = backlog, writer
        self._pending: dict[_Request, None] = {}
        """Oldest first, so that a later score replaces an earlier one."""
        self._by_claim: dict[str, _Request] = {}
        self._writing_since: float | None = None

    def accept(self, claim: Claim) -> None:
        """Queue a task's scores for the archiver. This does not block."""
        with suppress(InvalidRequest):  # `answer` raises it again.
            request = self._by_claim[claim.claim_id] = _Request(claim.envelope.arguments(), time.monotonic() + PATIENCE)
            if not self._writer.max_bytes:
                request.outcome.set_result(not_recorded(request.asked.id, ARCHIVE_OFF))
            elif len(self._pending) >= MAX_PENDING:
                reason = f"{MAX_PENDING} other scores are waiting for the archive"
                request.outcome.set_result(not_recorded(request.asked.id, reason))
            else:
                self._pending[request] = None
                self.arrived.set()

    def answer(self, claim: Claim) -> ScoresResult:
        """Wait for an accepted task's outcome. An archive that is broken or stuck makes nobody wait."""
        asked: RecordScores = claim.envelope.arguments()
        request, since = self._by_claim.pop(claim.claim_id), self._writing_since
        deadline = request.deadline if since is None else min(request.deadline, since + PATIENCE)
        if wait([request.outcome], 0 if self.fault else max(deadline - time.monotonic(), 0)).done:
            return request.outcome.result()
        cause = self.fault or ("it has not ended yet" if request.is_unfinished else "the archive is behind")
        return not_recorded(asked.id, f"{cause}; {_LATER}")

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Mark a pass of the archiver, so that `answer` can tell when one is taking too long."""
        self._writing_since = time.monotonic()
        try:
            yield
        finally:
            self._writing_since = None

    def record(self, drain: Callable[[], None]) -> None:
        """Write the scores of rollouts that have ended. `drain` first brings those rollouts into the archive."""
        requests = list(self._pending.copy())
        unfinished = set(filter(self._backlog.is_unfinished, {request.asked.id for request in requests}))
        if requests:
            drain()
        for request in requests:
            request.is_unfinished = request.asked.id in unfinished
            if not request.is_unfinished:
                try:
                    request.outcome.set_result(self._write(request.asked))
                except (NotFound, InvalidRequest) as error:
                    request.outcome.set_exception(error)
                del self._pending[request]

    def _write(self, asked: RecordScores) -> ScoresResult:
        try:
            self._writer.add_scores(asked.id, asked.scores)
        except NotFound:
            if not self._backlog.remembers(asked.id):
                raise
            return not_recorded(asked.id, "the archive has missed it, or has evicted it already")
        return ScoresResult(id=asked.id, recorded=True, reason=None)
