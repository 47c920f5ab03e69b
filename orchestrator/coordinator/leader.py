"""Leader election among coordinators. The leader is the only writer of the fleet state."""

import hashlib
import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from orchestrator.errors import StartupError
from orchestrator.ledger.connection import Connection, Subscription
from orchestrator.ledger.fleet import ACKS, Fleet, FleetView
from orchestrator.ledger.history import History
from orchestrator.ledger.progress import ProgressBoard
from orchestrator.ledger.results import Results
from orchestrator.ledger.script import DEFAULT_LIMITS
from orchestrator.ledger.tickets import Claim, ClaimLost, Tickets
from orchestrator.protocol.policies import DEFAULT, Policy
from orchestrator.protocol.state import FleetState, ModelInfo, Stamp, WorkerReport
from orchestrator.protocol.weights import Version
from orchestrator.resumed import resumed_notes
from orchestrator.settings import CoordinatorSettings
from orchestrator.store.journal import Journal
from orchestrator.store.served import Served
from orchestrator.store.versions import VersionStore
from orchestrator.text.chat_template import read_template, with_template

POLL_INTERVAL = 0.05
TICK_INTERVAL = 0.25

logger = logging.getLogger(__name__)


class Leader:
    def __init__(
        self, connection: Connection, store: VersionStore, settings: CoordinatorSettings, stopping: threading.Event
    ) -> None:
        self.term = uuid.uuid4().hex
        self.leading = False
        self.connection = connection
        self.fleet = Fleet(connection)
        self.tickets = Tickets(connection)
        self.results = Results(connection)
        self.history = History(connection)
        self.board = ProgressBoard(Connection(connection.url))  # Its connection does not wait for a Redis that is away.
        self.store = store
        self.journal = Journal(store.root)
        self.settings = settings
        self.model_name = settings.served_model_name or settings.model
        self._template = read_template(settings.chat_template) if settings.chat_template else None
        self.stopping = stopping
        self._writing = threading.Lock()
        self._acked = threading.Condition()
        self._acks = 0
        Subscription(connection, [ACKS], self._on_ack)

    def renew_leadership(self) -> None:
        """Renew the leader's lease, or take it if it is free, and fence silent workers. Call this every tick."""
        role, fenced = self.fleet.lead(self.term, self.settings.lease, TICK_INTERVAL)
        for worker in fenced:
            logger.warning("worker %s is silent: fenced it, and requeued its rollouts", worker)
        with self._writing:
            state = self.fleet.state()
            if role == "standby":
                self.leading = False
                if state and state.store_id != self.journal.store_id:
                    raise StartupError(
                        f"this Redis serves a fleet with another version store than {self.store.root}; "
                        "a standby needs the same --data-dir, and another fleet a Redis database of its own"
                    )
            elif role == "taken" or not self.leading or not self._is_current(state):
                self.leading = False
                self._take_over(state)
                self.leading = True

    def change(
        self, edit: Callable[[FleetState], FleetState], claim: Claim | None = None, effect: dict[str, Any] | None = None
    ) -> FleetState:
        """Apply `edit` to the fleet state, and write the result to Redis and to disk.

        An operation passes `effect` with the one write by which it takes effect. It is stored on the ticket, so that a
        later leader does not repeat that write.
        """
        with self._writing:
            old = self.fleet.state()
            if old is None or not self.leading or not self._is_current(old):
                raise ClaimLost
            new = edit(old).replace(epoch=old.epoch + 1)
            write = partial(self.fleet.write_state, expected=old.stamp, term=self.term, claim=claim, effect=effect)
            # A rollout may name a served version up to the moment of the write, so only the write can tell if one has.
            served = {policy.implicit_pin.id for policy in new.policies.values()}
            leaving = {pin.id: pin for one in old.policies.values() if (pin := one.implicit_pin).id not in served}
            new = new.replace(held=[pin for pin in new.held if pin.id not in served])  # A rollback may serve one again.
            while in_use := write(new, left_out=list(leaving)):
                new = new.holding([leaving.pop(lane) for lane in in_use])
        self.save(new)
        return new

    def take_effect(
        self, claim: Claim, edit: Callable[[FleetState, dict[str, Any]], FleetState]
    ) -> tuple[FleetState, dict[str, Any]]:
        """Write the state once, however many coordinators run the operation. Return it, and what `edit` noted."""
        if claim.effect is not None:
            return self.fleet.view(claim).state, claim.effect
        effect: dict[str, Any] = {}
        return self.change(lambda state: edit(state, effect), claim, effect), effect

    def save(self, state: FleetState) -> None:
        try:
            self.journal.save(state)
        except OSError as error:  # The state is in Redis, so the operation still counts. The next sweep saves it again.
            logger.error("the fleet state could not be saved in %s: %s", self.store.root, error.strerror)

    def view(self, claim: Claim) -> FleetView:
        """Raise `ClaimLost` if the claim is lost or this process is stopping, so that no operation delays its exit."""
        if self.stopping.is_set():
            raise ClaimLost
        return self.fleet.view(claim)

    def poll_fleet(self, claim: Claim) -> Iterator[FleetView]:
        """Yield a view of the fleet now, and again after each report or poll interval, while the claim holds."""
        while True:
            seen = self._acks
            yield self.view(claim)
            with self._acked:
                if self._acks == seen:
                    self._acked.wait(POLL_INTERVAL)

    def await_workers(
        self, claim: Claim, stamp: Stamp, ready: Callable[[WorkerReport, FleetState], bool] = lambda *_: True
    ) -> tuple[FleetView, list[str]]:
        """Wait until each worker has applied the state `stamp` or is fenced. Return the last view and the fenced ids.

        Each tick fences workers whose lease has expired. A live worker that is still behind at the operation's deadline
        is fenced here.
        """
        seen: set[str] = set()
        for view in self.poll_fleet(claim):
            seen.update(worker.id for worker in view.workers)
            behind = [worker for worker in view.workers if not worker.follows(stamp)]
            if not behind and (view.overdue or all(ready(worker, view.state) for worker in view.workers)):
                break
            for worker in behind if view.overdue else ():
                self.fleet.evict(worker.id, crashed=False)
        return view, sorted(seen - {worker.id for worker in view.workers})

    def _on_ack(self, _: str | None) -> None:
        with self._acked:
            self._acks += 1
            self._acked.notify_all()

    def _is_current(self, state: FleetState | None) -> bool:
        saved = self.journal.saved
        if state is None or state.store_id != self.journal.store_id:
            return False
        return saved is None or state.stamp >= saved.stamp

    def _take_over(self, state: FleetState | None) -> None:
        settings, architecture = self.settings, self.store.architecture
        saved = self.journal.load()
        if saved and self.model_name in saved.policies:
            raise StartupError(f"a policy is called {self.model_name!r} already; give another --served-model-name")
        files = self.store.base_files()
        if self._template:
            files = with_template(files, self._template)
        model = ModelInfo(
            name=self.model_name,
            vocab_size=architecture.vocab_size,
            max_positions=architecture.max_positions,
            logprobs_mode=self.settings.logprobs_mode,
            has_tokenizer="tokenizer.json" in files,
            experts=architecture.expert_shape,
            store_dir=str(self.store.root.absolute()),
            weights_dir=str(settings.weights_dir.absolute()) if settings.weights_dir else None,
            chat_template=hashlib.sha256(self._template.encode()).hexdigest() if self._template else None,
        )
        limits = settings.model_dump(include=set(DEFAULT_LIMITS))
        is_upgrade = self.fleet.awaits_upgrade()
        self.fleet.configure(model, limits, files)
        if state is None or not self._is_current(state):
            generation = max((known.generation + 1 for known in (saved, state) if known), default=0)
            rebuilt = _without_orders(saved or self._first_state()).replace(generation=generation)
            self.fleet.write_state(rebuilt, expected=state.stamp if state else None, term=self.term)
            state = rebuilt
        elif is_upgrade:  # An earlier release did not tell the script of the implicit pins.
            expected, state = state.stamp, state.replace(epoch=state.epoch + 1)
            self.fleet.write_state(state, expected=expected, term=self.term)
        self.save(state)
        try:
            Served(name=self.model_name, chat_template=self._template).save(self.store.root)
        except OSError as error:  # Only an export reads this, so the fleet serves all the same.
            logger.error("the model's name and chat template could not be saved for exports: %s", error.strerror)
        # Lost messages are resent before any new operation is claimed, so that one which the previous leader had just
        # popped keeps its position in the queue.
        self.tickets.resend_lost([], at_once=True)
        logger.info("leading on version %s", state.version.label)
        for note in resumed_notes(state):
            logger.info("%s", note)

    def _first_state(self) -> FleetState:
        version = Version(label="0", created_at=time.time(), **vars(self.store.initial))
        policy = Policy(id=DEFAULT, version=version, kept=[version])
        return FleetState(store_id=self.journal.store_id, policies={DEFAULT: policy})


def _without_orders(state: FleetState) -> FleetState:
    """Reset the saved orders of acceptance, since a Redis that has lost its data counts from zero again."""
    orders = {"pause_order": 0, "sleep_order": 0}
    policies = {name: policy.replace(run_order=0, **orders) for name, policy in state.policies.items()}
    return state.replace(policies=policies, dropped={}, **orders)
