"""One audit. It changes nothing that must last, so a later leader simply runs it again from the start."""

import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Executor

from orchestrator.archive.database import ArchiveUnavailable, archive_path
from orchestrator.archive.query import Query
from orchestrator.archive.reader import Reader
from orchestrator.client.submitting import Submitter
from orchestrator.coordinator.audit.findings import Findings, Skip
from orchestrator.coordinator.audit.pins import Displaced, PinLost, Pinner, stored_version
from orchestrator.coordinator.audit.questions import TOKENS_EVICTED, Questions
from orchestrator.coordinator.audit.spans import ArchivedSpan, VersionName, spans_of
from orchestrator.coordinator.leader import Leader
from orchestrator.coordinator.reads import Read
from orchestrator.coordinator.staging import metered
from orchestrator.coordinator.targets import Target
from orchestrator.errors import Conflict, DeadlineExceeded, InvalidCheckpoint, Unavailable
from orchestrator.ledger.fleet import FleetView
from orchestrator.ledger.tickets import Claim
from orchestrator.protocol.audits import FAULTS, AuditResult
from orchestrator.protocol.operations import Audit
from orchestrator.protocol.progress import Meter
from orchestrator.protocol.scores import ARCHIVE_OFF, PATIENCE

MAX_AT_ONCE = 32
"""The most rollouts that an audit has open, so that a trainer's rollouts wait behind only a few."""
_MARGIN = 2.0
"""An audit stops this many seconds before its deadline, so that it can still report what it has found."""
_BUSY = "updates followed one another too closely for the version to be loaded between them"


class Auditor:
    def __init__(self, leader: Leader, updates: Executor, claim: Claim) -> None:
        self._leader, self._claim = leader, claim
        self._pinner = Pinner(leader, updates, claim, self._may_go_on)
        self._reader = Reader(archive_path(leader.store.root.parent))
        self._request: Audit = claim.envelope.arguments()
        self._findings = Findings(self._request.tolerance)
        seconds = leader.history.seconds_left(claim.task_id)
        self._stop_at = time.monotonic() + max(seconds - _MARGIN, seconds / 2)
        self._unhindered_at = time.monotonic()
        self._displaced_since: float | None = None
        """When a load first gave way to an update, unless one has succeeded since."""
        self._verified: set[str] = set()
        self._at_once = min(MAX_AT_ONCE, max(leader.settings.max_queued // 4, 1))

    def outcome(self) -> AuditResult | Unavailable:
        """An unreadable archive's error is returned, because a task that raises `Unavailable` is run again."""
        try:
            with metered(self._leader, self._claim, "audit") as meter:
                return self._audit(meter)
        except ArchiveUnavailable as fault:
            return Unavailable(fault.message)

    def _audit(self, meter: Meter) -> AuditResult:
        if not self._leader.settings.archive_bytes:
            raise Conflict(f"there is nothing to audit: {ARCHIVE_OFF}")
        if self._request.sender_run is not None:
            Target(self._leader, self._claim, self._request).find(self._leader.view(self._claim).state)
        self._await_archiver()
        plan = self._plan()
        total = self._findings.tokens + sum(span.length for spans in plan.values() for span in spans)

        def show_progress() -> None:
            meter.begin(f"{self._findings.tokens:,} of {total:,} tokens checked or skipped")

        with Submitter(self._leader.connection.url) as client:
            for name, spans in plan.items():
                questions = Questions(client, self._reader, self._findings, spans)
                try:
                    self._check(name, questions, show_progress)
                except Skip as skip:
                    if skip.reason not in FAULTS and (damage := self._damage(name)):
                        skip = Skip("load_failed", damage)
                    self._findings.skip(questions.unasked, skip.reason, skip.detail)
                else:
                    if damage := self._damage(name):
                        self._findings.skip(spans, "load_failed", damage)
        return self._findings.result()

    def _damage(self, name: VersionName) -> str | None:
        """Verify the store's own files. A worker may have used weights that it had loaded or downloaded before."""
        leader, meter = self._leader, Meter("audit")
        try:
            version = stored_version(leader, leader.fleet.view(self._claim).state, name)
            for part in version.parts:
                if part.folder not in self._verified:
                    reader = leader.store.reader(part, meter)
                    Read(reader.folder, meter, self._seconds_left, reader.check).result()
                    self._verified.add(part.folder)
        except InvalidCheckpoint as error:
            return error.message if version.folders <= leader.fleet.view(self._claim).state.folders else None
        except (Skip, DeadlineExceeded):
            meter.abandoned = True
        return None

    def _seconds_left(self) -> float:
        self._leader.view(self._claim)  # This raises if the claim is lost, or if the coordinator is stopping.
        return self._stop_at - time.monotonic()

    def _await_archiver(self) -> None:
        """Let the rollouts that have just ended reach the archive."""
        began = time.monotonic()
        self._leader.fleet.hurry_archiver()
        for _ in self._leader.poll_fleet(self._claim):
            archive, waited = self._leader.fleet.snapshot().archive, time.monotonic() - began
            if not archive["backlog"] or archive["lag_seconds"] < waited or archive["error"] or waited > PATIENCE:
                return

    def _plan(self) -> dict[VersionName, list[ArchivedSpan]]:
        """Group the spans by version. The newest comes first, since a fast trainer would outrun any other order."""
        request, plan = self._request, defaultdict[VersionName, list[ArchivedSpan]](list)
        filters = request.model_dump(include={"policy", "version", "run"})
        query = Query.parse(filters | {"order": "newest", "limit": request.last})
        for heading, *_, tokens_evicted in query.follow(self._reader.summaries):
            for span in reversed(list(spans_of(heading))):
                if request.version not in (None, span.version.version) or request.run not in (None, span.version.run):
                    continue
                if tokens_evicted:
                    self._findings.skip([span], "evicted", TOKENS_EVICTED)
                elif span.is_stale:
                    self._findings.skip([span], "stale_kv", "they were drawn over KV that older weights had computed")
                else:
                    plan[span.version].append(span)
        return plan

    def _check(self, name: VersionName, questions: Questions, show_progress: Callable[[], None]) -> None:
        """Load the version as often as it takes. Raise `Skip` for the spans that are left without an answer."""
        is_hurried = False
        while questions:
            show_progress()
            try:
                self._check_on_a_pin(name, questions, show_progress, is_hurried=is_hurried)
            except Displaced:
                self._displaced_since = self._displaced_since or time.monotonic()
                if is_hurried and time.monotonic() >= self._displaced_since + self._request.patience:
                    raise Skip("busy", _BUSY) from None
                is_hurried = True
            except PinLost:
                continue
            except Skip as skip:
                if is_hurried and self._displaced_since and skip.reason in ("not_kept", "timeout"):
                    raise Skip("busy", _BUSY) from None
                raise

    def _check_on_a_pin(
        self, name: VersionName, questions: Questions, show_progress: Callable[[], None], *, is_hurried: bool
    ) -> None:
        for view in self._leader.poll_fleet(self._claim):
            version = stored_version(self._leader, view.state, name)
            if self._may_go_on(view):
                break
        with self._pinner.pinned(view.state, version, is_hurried=is_hurried) as pin, questions.withdrawn_afterwards():
            self._displaced_since = None
            for view in self._leader.poll_fleet(self._claim):
                if self._may_go_on(view):
                    self._findings.may_round |= not all(worker.is_bit_exact for worker in view.ready_workers)
                    questions.collect(pin)
                    questions.ask(pin, {worker.dtype for worker in view.ready_workers}, self._at_once)
                    show_progress()
                if not questions:
                    return

    def _may_go_on(self, view: FleetView) -> bool:
        """Return whether the fleet takes rollouts now. Raise `Skip` once it has not for too long, or time is up."""
        now = time.monotonic()
        if view.state.asleep:
            obstacle = Skip("asleep", "the fleet is asleep")
        elif view.state.pause:
            obstacle = Skip("paused", "the fleet is paused")
        elif not view.ready_workers:
            obstacle = Skip("no_worker", "no worker is ready")
        elif now < self._stop_at:
            self._unhindered_at = now
            return True
        else:
            raise Skip("timeout", "the audit ran out of time; give it a longer timeout, or fewer rollouts")
        if now >= min(self._stop_at, self._unhindered_at + self._request.patience):
            raise obstacle
        return False
