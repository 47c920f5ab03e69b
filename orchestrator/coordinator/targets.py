"""Which policy and which version an operation means, and whether its sender may still give orders."""

import uuid
from typing import Any

from orchestrator.coordinator.leader import Leader
from orchestrator.errors import Conflict, NotFound
from orchestrator.ledger.envelope import Envelope
from orchestrator.ledger.tickets import Claim
from orchestrator.protocol.operations import Operation
from orchestrator.protocol.policies import DEFAULT, RESERVED_NAMES, UNDER_ADDRESS, Policy, Tenure, Vacancy, policy_key
from orchestrator.protocol.senders import Sender, superseded
from orchestrator.protocol.state import FleetState
from orchestrator.store.labels import Labels


def refuse_superseded(state: FleetState, envelope: Envelope, order: int, policy_name: str, policy_id: str) -> None:
    """Raise `Conflict` if a task's sender had been superseded in a rollout's policy when the task was accepted.

    A drop alone supersedes nobody here, since a trainer may score the rollouts of an adapter that it has unloaded.
    """
    key, sender = DEFAULT if policy_id == DEFAULT else policy_name, Sender.of(envelope.headers)
    held, above = state.policies.get(key) or state.dropped.get(key) or Vacancy(), _key_above(state, key, sender)
    if order < held.run_order or (sender.follows_default(held) and order < state.policies[above].run_order):
        return
    oldest = held.run - 1 if isinstance(held, Vacancy) and not held.is_claimed else held.run
    if ahead := _ahead_of(sender, envelope.arguments().senders_run, key, held, oldest, state):
        raise superseded(policy_name if ahead is held else above or RESERVED_NAMES[0], ahead)


def _key_above(state: FleetState, key: str, sender: Sender) -> str:
    """At its own address a policy is the default one, so it follows no other."""
    return sender.address if sender.address and sender.address in state.policies else state.key_above(key)


def _ahead_of(sender: Sender, run: int | None, key: str, held: Tenure, oldest: int, state: FleetState) -> Tenure | None:
    """Return the tenure in which the sender has been superseded, if any: `held`, or that of the policy above it.

    `run` is the run that the sender gave, and `oldest` is the earliest run of `held` that may still give orders.
    """
    above = state.policies[above_key := _key_above(state, key, sender)]
    if sender.follows_default(held) and above.run:
        if sender.is_behind(above_key, above, above.run) if run is None else run < above.run:
            return above
        if run == above.run:
            return None
    if run is None:
        return held if sender.is_behind(key, held, oldest) else None
    return None if oldest <= run <= held.run or run == held.given_run else held


class Target(Labels):
    """The policy that an operation names. Without a name, the sender is checked against the default policy's run."""

    def __init__(self, leader: Leader, claim: Claim, request: Operation) -> None:
        super().__init__(leader.journal)
        self.sender = Sender.of(claim.envelope.headers)
        named: str | None = getattr(request, "policy", None) or self.sender.address
        self.is_named = named is not None
        self.key = policy_key(named, leader.model_name)
        self.name = self.key or leader.model_name
        address = self.sender.address
        self._owner = None if address in (None, named) else policy_key(address, leader.model_name)
        """The key of the policy at whose address an adapter is named."""
        self._order = claim.order
        self._senders_run = request.senders_run
        self._gives_policys_run = request.sender_run is None and self._senders_run is not None

    @property
    def holder(self) -> dict[str, Any] | None:
        """The fields of a `Tenure` that name the sender, if it is a trainer."""
        is_trainer = self.sender.id is not None or self._senders_run is not None
        return {"trainer": self.sender.id, "given_run": self._senders_run} if is_trainer else None

    def find(self, state: FleetState) -> Policy | None:
        """Return the policy, if there is one. Raise if the sender has been superseded."""
        policy, sender = state.policies.get(self.key), self.sender
        if self._owner is not None:
            if self._owner not in state.policies:
                raise NotFound.policy(self._owner)  # It has been dropped, and no adapter may outlive it.
            if policy and not policy.id.startswith(UNDER_ADDRESS):
                raise Conflict(f"a policy that was not made at this address is called {self.name!r}", "policy")
        held = policy or self.vacancy(state) or Vacancy()
        if self._order < held.run_order:
            raise superseded(self.name, held)
        if policy and self._gives_policys_run and self._senders_run == policy.run:
            return policy
        oldest = held.run - 1 if isinstance(held, Vacancy) and held.is_open else held.run
        if ahead := _ahead_of(sender, self._senders_run, self.key, held, oldest, state):
            above = _key_above(state, self.key, sender) or RESERVED_NAMES[0]
            raise superseded(self.name if ahead is held else above, ahead)
        return policy

    def new_id(self) -> str:
        return ("" if self._owner is None else UNDER_ADDRESS) + uuid.uuid4().hex

    def above(self, state: FleetState) -> Policy:
        """Return the policy whose full weights this one borrows."""
        return state.policies[_key_above(state, self.key, self.sender)]

    def vacancy(self, state: FleetState) -> Vacancy | None:
        """Return what is known of the name while it has no policy."""
        return state.dropped.get(self.key) or self._journal.vacancy(self.key)

    def get(self, state: FleetState) -> Policy:
        policy = self.find(state) if self.key in state.policies else None
        if policy is None:
            raise NotFound.policy(self.name)
        return policy
