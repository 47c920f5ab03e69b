"""The coordinator process. Any number may run on one store: one leads, and the others stand by."""

import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from orchestrator.archive.database import archive_path
from orchestrator.archive.space import default_bound
from orchestrator.broker.consumer import Consumer
from orchestrator.checkpoints.hub import at_revision
from orchestrator.coordinator import control, policies
from orchestrator.coordinator.archive_feed.archiver import Archiver
from orchestrator.coordinator.leader import Leader
from orchestrator.coordinator.maintenance import Maintenance
from orchestrator.coordinator.targets import Target
from orchestrator.coordinator.updates import VersionChange
from orchestrator.errors import StartupError, Unavailable
from orchestrator.ledger.connection import Connection
from orchestrator.ledger.envelope import Envelope
from orchestrator.ledger.progress import ProgressBoard
from orchestrator.ledger.tickets import COORDINATOR, Claim, Observations
from orchestrator.protocol import operations
from orchestrator.protocol.progress import Meter, as_lines
from orchestrator.settings import ConnectionSettings, CoordinatorSettings
from orchestrator.store.versions import VersionStore
from orchestrator.text.chat_template import read_template

_EXIT_PATIENCE = 3.0

logger = logging.getLogger(__name__)

_CONTROL: dict[str, Callable[[Leader, Claim, Target, Any], control.Result]] = {
    operations.PAUSE: control.pause,
    operations.RESUME: control.resume,
    operations.ABORT: control.abort,
    operations.SLEEP: partial(control.set_asleep, asleep=True),
    operations.WAKEUP: partial(control.set_asleep, asleep=False),
    operations.TAKE_OVER: policies.take_over,
    operations.MAKE_POLICY: policies.make_policy,
    operations.DROP_POLICY: policies.drop_policy,
    operations.UNPIN: policies.unpin,
    operations.RETAIN: policies.retain,
    operations.RELEASE: policies.release,
}


class Coordinator(Consumer):
    queues = (operations.CONTROL, operations.ENDED, operations.SCORES)

    def __init__(self, redis_url: str, store: VersionStore, settings: CoordinatorSettings) -> None:
        super().__init__(redis_url, f"coordinator-{os.getpid()}@{socket.gethostname()}")
        archive, is_strict = archive_path(store.root.parent), settings.archive_bytes is not None
        if not is_strict:
            settings = settings.model_copy(update={"archive_bytes": default_bound(archive)})
        self._leader = Leader(self.connection, store, settings, self.stopping)
        self._archiver = Archiver(self._leader, archive, self.wake, is_strict=is_strict)
        self._score_threads = ThreadPoolExecutor(8, "scores")
        self._scorers = ThreadPoolExecutor(4, "scorers")
        self._updates = ThreadPoolExecutor(1, "updates")
        self._audits = ThreadPoolExecutor(1, "audits")

    def serve(self) -> None:
        lease_thread = Maintenance(self._leader, on_lead=self.wake, on_fatal=self.stop).start()
        self._archiver.start()
        try:
            self.run()
        finally:
            self.stop()
            self._archiver.stop()
            lease_thread.join(5)
            with suppress(Unavailable):  # If Redis is down, the lease simply expires.
                self._leader.fleet.release_leadership(self._leader.term)
            threading.Thread(target=self._exit_if_stuck, daemon=True).start()
            # An audit submits to `_updates`, so that comes last.
            for executor in (self._score_threads, self._scorers, self._audits, self._updates):
                executor.shutdown(cancel_futures=True)

    def _exit_if_stuck(self) -> None:
        """Python waits for every executor's threads before it exits, and a disk that hangs may hold one for ever."""
        time.sleep(_EXIT_PATIENCE)
        logger.warning("exiting without work that is stuck, perhaps on a disk: %s", self._cause or "a stop was asked")
        os._exit(1 if self._cause else 0)

    def may_adopt(self) -> bool:
        """Until it leads, Redis may hold an earlier coordinator's `--logprobs-mode`."""
        return self._leader.leading

    def wanted_queues(self) -> Sequence[str]:
        if not self._leader.leading:
            return ()
        return self.queues if self._archiver.scores.has_room else self.queues[:-1]

    def claim(self, envelope: Envelope) -> Claim | None:
        claim = self.tickets.claim(envelope, COORDINATOR, term=self._leader.term)
        if claim == "returned":
            time.sleep(0.02)  # This process is no longer the leader, which the next tick will notice.
        if not isinstance(claim, Claim):
            return None
        # Scores are recorded however long they have waited, so their deadline does not end them.
        return replace(claim, closed=False) if envelope.name == operations.RECORD_SCORES else claim

    def schedule(self, claim: Claim, trace: Callable[[], None]) -> None:
        if claim.closed:
            trace()  # Its record's size is bounded. Building it here lets new operations be read between two endings.
        elif claim.envelope.name == operations.RECORD_SCORES:
            self._archiver.scores.accept(claim)
            self._score_threads.submit(trace)
        elif claim.envelope.name == operations.AUDIT:
            self._audits.submit(trace)
        elif claim.envelope.name == operations.SCORE:
            self._scorers.submit(trace)
        elif claim.envelope.name in _CONTROL:
            threading.Thread(target=trace, daemon=True).start()
        else:
            self._updates.submit(trace)

    def perform(self, claim: Claim) -> tuple[object, Observations]:
        name = claim.envelope.name
        if name == operations.RECORD_SCORES:
            return self._archiver.scores.answer(claim), ()
        if name == operations.AUDIT:
            # An audit is a client of the fleet. Importing the client here keeps it out of the coordinator's start.
            from orchestrator.coordinator.audit.operation import Auditor

            return Auditor(self._leader, self._updates, claim).outcome(), ()
        if name == operations.SCORE:
            return self._score(claim), ()
        if name in _CONTROL:
            request = claim.envelope.arguments()
            result = _CONTROL[name](self._leader, claim, Target(self._leader, claim, request), request)
            logger.debug("task %s (%s) is in force", claim.task_id, name)
            return result, ()
        result = VersionChange(self._leader, claim).run()
        policy = claim.envelope.arguments().policy or self._leader.model_name
        verb = "pinned" if name == operations.PIN else "retained" if result.get("retained") else "serving"
        logger.info("task %s (%s): %s version %s of %s", claim.task_id, name, verb, result["version"], policy)
        stalls = [worker["stall_ms"] for worker in result["workers"] if worker.get("stall_ms") is not None]
        return result, [("update_stall_seconds", stall / 1000) for stall in stalls]

    def _score(self, claim: Claim) -> object:
        """This is for stock Celery apps. Regatta's own callers send the rows themselves."""
        from orchestrator.client.scoring import answer
        from orchestrator.client.submitting import Submitter

        with Submitter(self.connection.url) as client:
            return answer(client, claim.envelope.arguments(), lambda: self._leader.view(claim))


def run_coordinator(redis_url: str, connection: ConnectionSettings, settings: CoordinatorSettings) -> None:
    if settings.weights_dir is not None and settings.weights_dir.is_file():
        raise StartupError(f"--weights-dir {settings.weights_dir} is not a folder")
    if settings.chat_template:
        read_template(settings.chat_template)  # A mistake is reported before the model's download.
    store = VersionStore(connection.store_dir)
    meter, redis = Meter("start"), Connection(redis_url)
    with closing(redis), ProgressBoard(redis).showing(meter, as_lines(logger.info)):
        store.initialise(at_revision(settings.model, settings.revision), meter)
    Coordinator(redis_url, store, settings).serve()
