"""A client's connection to its fleet, and how it sends a task there."""

import tempfile
import time
import uuid
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self

from kombu.exceptions import OperationalError

from orchestrator.broker.app import create_app
from orchestrator.client.handle import Handle, new_task_id
from orchestrator.client.outbox import Outbox
from orchestrator.client.runs import Runs
from orchestrator.discovery import find_redis_url
from orchestrator.errors import InvalidRequest, NotFound, Unavailable
from orchestrator.ledger.addresses import Addresses
from orchestrator.ledger.connection import Connection
from orchestrator.ledger.envelope import ALIAS, STREAM
from orchestrator.ledger.episodes import Episodes
from orchestrator.ledger.fleet import Fleet, Snapshot
from orchestrator.ledger.history import History
from orchestrator.ledger.policy_health import HealthBoard
from orchestrator.ledger.pulls import Pulls
from orchestrator.ledger.results import Results
from orchestrator.ledger.shielding import shielded
from orchestrator.ledger.tickets import Tickets
from orchestrator.ledger.watcher import Watcher
from orchestrator.protocol import operations
from orchestrator.protocol.operations import Operation
from orchestrator.protocol.policies import Policy
from orchestrator.protocol.rollouts import Rollout
from orchestrator.protocol.senders import SENDER, Sender
from orchestrator.protocol.state import FleetState
from orchestrator.text.model_text import ModelText

_SNAPSHOT_AGE = 0.1
_IDEMPOTENCY = uuid.UUID("6f1d0a52-3c0e-4b7a-9a55-0d6a1c7e9b41")


class Submitter:
    """The part of `Client` that checks, stamps and sends any task."""

    def __init__(self, redis_url: str | None, policy: str | None = None) -> None:
        self.policy = policy
        url = redis_url or find_redis_url()
        self._connection = Connection(url)
        self.celery = create_app(url)
        self.tickets = Tickets(self._connection)
        self.results = Results(self._connection)
        self.watcher = Watcher(self._connection)
        self.fleet = Fleet(self._connection)
        self.pulls = Pulls(self._connection)
        self.episode_logs = Episodes(self._connection)
        self.addresses = Addresses(self._connection)
        self.health_board = HealthBoard(self._connection)
        self._history = History(self._connection)
        self.outbox = Outbox()
        self._recent: tuple[float, Snapshot] | None = None
        self._text: tuple[object, ModelText] | None = None
        self.runs: Runs | None = Runs(self.fleet, policy)
        """The runs that this client belongs to, which it stamps on its operations. `None` stamps nothing."""

    def submit(
        self,
        task: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        task_id: str | None = None,
        idempotency_key: str | None = None,
        alias: str | None = None,
        stream: bool = False,
        sender: Sender | None = None,
    ) -> Handle:
        """Check the arguments, create the task's record and enqueue it. Does not wait.

        A caller that chooses the `task_id` can undo the task even if this call is interrupted. A repeated
        `idempotency_key` gets the first task's handle. `alias` is another name by which to abort a rollout. `sender`
        describes a caller for whom this client sends an operation.
        """
        if idempotency_key is not None:
            task_id = str(uuid.uuid5(_IDEMPOTENCY, task + idempotency_key))
        task_id = task_id or new_task_id()
        if task not in operations.ARGUMENTS:
            raise InvalidRequest(f"no task is called {task!r}; there are {', '.join(operations.ARGUMENTS)}")
        checked = operations.ARGUMENTS[task].parse(self._with_policy(task, arguments or {}))
        timeout = getattr(checked, "timeout", None) or operations.DEFAULT_TIMEOUT
        if isinstance(checked, Rollout):
            fleet = self.check(checked)
            checked, timeout = checked.settled(fleet.logprobs_mode), fleet.rollout_timeout
        headers: dict[str, object] = {name: value for name, value in ((ALIAS, alias), (STREAM, stream)) if value}
        if sender is None and self.runs is not None and isinstance(checked, Operation):
            sender = self.runs.sender(task, getattr(checked, "policy", None))
        if sender is not None:
            headers[SENDER] = sender.model_dump(exclude_defaults=True)
        options = {"kwargs": checked.keywords(), "headers": headers}
        # Celery looks for the calling task on the thread that sends, which may not be this one.
        if parent := self.celery.current_worker_task:
            options |= {"parent_id": parent.request.id, "root_id": parent.request.root_id or parent.request.id}

        def send(_: object) -> None:
            # The AsyncResult is dropped here. On the main thread its finaliser could swallow a KeyboardInterrupt.
            self.celery.send_task(task, task_id=task_id, add_to_parent=False, **options)

        try:
            self._connection.run(send)
        except OperationalError as error:
            raise self._connection.unavailable(error) from None
        handle = Handle(self, task_id, timeout, checked.prompt_token_ids if isinstance(checked, Rollout) else None)
        if self.runs is not None and task in (operations.TAKE_OVER, operations.UPDATE_WEIGHTS):
            handle.on_result = partial(self.runs.note, task)
        return handle

    def send_rollout(self, arguments: Mapping[str, Any], task_id: str | None = None) -> Handle[Any]:
        """Submit a rollout whose result is read once, so that Redis need not keep it for long after that."""
        handle = self.submit(operations.GENERATE, arguments, task_id=task_id)
        handle.discard_when_read = True
        return handle

    def handle(self, task_id: str) -> Handle:
        """Return a handle for a task that has been accepted, whoever sent it. It reads large, packed results too."""
        return Handle(self, task_id, max(self.snapshot().rollout_timeout, operations.MAX_TIMEOUT))

    def snapshot(self) -> Snapshot:
        """The fleet as it was at most a tenth of a second ago."""
        recent = self._recent
        if recent is None or recent[1].model is None or time.monotonic() - recent[0] > _SNAPSHOT_AGE:
            recent = self._recent = time.monotonic(), self.fleet.snapshot()
        return recent[1]

    def check(self, rollout: Rollout) -> Snapshot:
        """Refuse a rollout that this fleet could never run."""
        fleet = self.snapshot()
        if fleet.model is None or fleet.max_model_len is None:
            raise Unavailable.not_started()
        rollout.check_fits(
            vocab_size=fleet.model.vocab_size,
            max_model_len=fleet.max_model_len,
            has_tokenizer=fleet.model.has_tokenizer,
            experts=fleet.model.experts,
        )
        if rollout.structured_outputs and (tokenizer := self.text().tokenizer):
            from orchestrator.text.grammars import grammars_of  # Few clients need llguidance.

            grammars_of(tokenizer, fleet.model.vocab_size).check(rollout.structured_outputs)
        return fleet

    def text(self) -> ModelText:
        """Return the served model's tokenizer and chat template. The first call loads them, which takes a moment."""
        fleet = self.snapshot()
        source = fleet.state and fleet.model and (fleet.state.store_id, fleet.model.chat_template)
        if self._text is None or (source and source != self._text[0]):
            with tempfile.TemporaryDirectory() as folder:
                self.fleet.copy_base(Path(folder))
                self._text = source, ModelText(Path(folder), lambda: self.snapshot().max_model_len)
        return self._text[1]

    def find_policy(self, policy: str | None = None) -> tuple[FleetState, Policy]:
        """Return the fleet state, and the policy of that name in it."""
        (state, model), name = self.fleet.snapshot().started(), policy or self.policy
        if found := state.policies.get(model.policy_key(name)):
            return state, found
        raise NotFound.policy(name)

    def close(self) -> None:
        shielded(self.watcher.close)
        self.celery.backend.close()
        self.celery.close()
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _with_policy(self, task: str, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        """Fill in a bound client's policy. On a rollout, an explicit `None` means the default policy."""
        is_named = "policy" in arguments if task == operations.GENERATE else arguments.get("policy") is not None
        if self.policy is None or is_named or "policy" not in operations.ARGUMENTS[task].model_fields:
            return arguments
        return {**arguments, "policy": self.policy}
