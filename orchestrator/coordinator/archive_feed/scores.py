"""Runs `record_scores`. The scores wait in Redis until the archiver has written them, and a task waits only briefly."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from orchestrator.archive.records import Heading
from orchestrator.archive.scoring import Scoring
from orchestrator.archive.writer import Writer
from orchestrator.coordinator.leader import Leader
from orchestrator.coordinator.targets import refuse_superseded
from orchestrator.errors import InvalidRequest, NotFound, RegattaError, Unavailable
from orchestrator.ledger import records
from orchestrator.ledger.backlog import Backlog
from orchestrator.ledger.tickets import BATCH, Claim, ClaimLost
from orchestrator.ledger.waiting_scores import Waiting, WaitingScores
from orchestrator.protocol.operations import RecordScores
from orchestrator.protocol.scores import ARCHIVE_OFF, PATIENCE, ScoresResult, not_recorded
from orchestrator.protocol.senders import Sender
from orchestrator.protocol.state import FleetState

MAX_WAITING = 100_000
"""Beyond this many calls, further ones stay in their queue."""
_LATER = "the scores wait in Redis, and are recorded when that changes"

Outcome = ScoresResult | RegattaError

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _Caller:
    deadline: float
    is_unfinished: bool = False
    outcome: Outcome | None = None


class PendingScores:
    def __init__(self, leader: Leader, writer: Writer) -> None:
        self.arrived = threading.Event()
        self._leader, self._writer = leader, writer
        self._backlog, self._waiting = Backlog(leader.connection), WaitingScores(leader.connection)
        self._count = 0
        """About how many calls wait in Redis."""
        self._is_crowded = False
        """Whether so many wait for their rollouts that an arrival is not worth a pass of its own."""
        self._callers: dict[str, _Caller] = {}
        self._changed = threading.Condition()
        self._fault: str | None = None
        self.pass_began_at: float | None = None
        """The archiver sets this, so that `answer` can tell when a pass is taking too long."""

    @property
    def has_room(self) -> bool:
        return self._count < MAX_WAITING

    def accept(self, claim: Claim) -> None:
        """Leave a task's scores in Redis for the archiver. This does not wait for the disk."""
        with suppress(InvalidRequest, Unavailable):  # `answer` raises the first again. The second means a stop.
            asked: RecordScores = claim.envelope.arguments()
            caller = self._callers[claim.task_id] = _Caller(time.monotonic() + PATIENCE)
            if not self._writer.max_bytes:
                caller.outcome = not_recorded(asked.id, ARCHIVE_OFF)
            elif settled := self._waiting.keep(claim):
                caller.outcome = records.error_of(settled) or settled["result"]
            else:
                self._count += 1
                if not self._is_crowded:
                    self.arrived.set()

    def answer(self, claim: Claim) -> ScoresResult:
        """Wait for an accepted task's outcome. An archive that is broken or stuck makes nobody wait."""
        asked: RecordScores = claim.envelope.arguments()
        caller, since = self._callers.get(claim.task_id) or _Caller(0), self.pass_began_at
        deadline = caller.deadline if since is None else min(caller.deadline, since + PATIENCE)
        with self._changed:
            self._changed.wait_for(
                lambda: caller.outcome or self._fault or self._leader.stopping.is_set(), deadline - time.monotonic()
            )
            self._callers.pop(claim.task_id, None)
        if isinstance(caller.outcome, Exception):
            raise caller.outcome
        if caller.outcome:
            return caller.outcome
        if self._leader.stopping.is_set():
            raise ClaimLost  # The next leader gets the task.
        cause = self._fault or ("it has not ended yet" if caller.is_unfinished else "the archive is behind")
        return not_recorded(asked.id, f"{cause}; {_LATER}")

    def end_pass(self, fault: str | None) -> None:
        """Note that the archiver's pass is over, and why it failed if it did."""
        with self._changed:
            self._fault, self.pass_began_at = fault, None
            self._changed.notify_all()

    def wake_all(self) -> None:
        """Let the callers and the archiver see that the coordinator is stopping."""
        with self._changed:
            self._changed.notify_all()
        self.arrived.set()

    def record(self, after: Callable[[], None]) -> bool:
        """Write the scores of rollouts that have ended, once `after` has archived those. Returns whether it wrote."""
        calls, self._count = self._waiting.read(0)
        left, passed, unfinished, has_written = self._count, 0, set[str](), False
        while True:
            # A rollout that ends during this pass waits for the next, so that its scores still apply in order.
            unfinished |= {call.target for call in calls if call.envelope is None}
            ready = [call for call in calls if call.target not in unfinished]
            for call in calls:
                if caller := self._callers.get(call.task_id):
                    caller.is_unfinished = call.target in unfinished
            after()
            if ready:
                self._settle(self._write(ready))
                has_written = True
            left, passed = left - len(calls), passed + len(calls) - len(ready)
            if left <= 0 or not calls:
                self._is_crowded = passed > BATCH
                return has_written
            calls, self._count = self._waiting.read(passed)

    def _settle(self, outcomes: dict[str, Outcome]) -> None:
        self._waiting.settle(outcomes)
        with self._changed:
            for task_id, outcome in outcomes.items():
                if caller := self._callers.get(task_id):
                    caller.outcome = outcome
                if cause := outcome.message if isinstance(outcome, Exception) else outcome["reason"]:
                    logger.warning("the scores of task %r are not recorded: %r", task_id, cause)
            self._changed.notify_all()

    def _write(self, calls: list[Waiting]) -> dict[str, Outcome]:
        state = self._leader.fleet.state()
        try:
            refusals = self._writer.add_scores([_scoring(call, state) for call in calls])
        except Unavailable:
            raise
        except Exception as error:  # One call that cannot be written must not hold up every later one.
            if len(calls) > 1:
                return {task_id: outcome for call in calls for task_id, outcome in self._write([call]).items()}
            logger.exception("the scores of %r cannot be archived", calls[0].target)
            return {calls[0].task_id: not_recorded(calls[0].target, f"the archiver failed: {error!r}")}
        return {call.task_id: self._outcome(call, refusal) for call, refusal in zip(calls, refusals, strict=True)}

    def _outcome(self, call: Waiting, refusal: RegattaError | None) -> Outcome:
        if isinstance(refusal, NotFound) and self._backlog.remembers(call.target):
            return not_recorded(call.target, "the archive has missed it, or has evicted it already")
        return refusal or ScoresResult(id=call.target, recorded=True, reason=None)


def _scoring(call: Waiting, state: FleetState | None) -> Scoring:
    envelope = call.envelope
    assert envelope is not None

    def check_sender(heading: Heading) -> None:
        if state:
            refuse_superseded(state, envelope, call.order, heading.policy, heading.policy_id)

    within = Sender.of(envelope.headers).address
    return Scoring(call.target, envelope.arguments().scores, call.unanswered, check_sender, call.group, within)
