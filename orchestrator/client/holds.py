"""Keeps one version loaded between a caller's rollouts."""

import time
import uuid
from contextlib import suppress
from typing import Self

from orchestrator.client.submitting import Submitter
from orchestrator.errors import InvalidRequest, Unavailable
from orchestrator.ledger.shielding import shielded
from orchestrator.protocol.policies import Lane, Policy
from orchestrator.protocol.state import FleetState

_SECONDS = 60
"""How long the hold of a caller that has died lasts."""


def _named(state: FleetState, policy: Policy, label: str | None, run: int | None) -> Lane | None:
    """Return the lane that a rollout would get if it named this version. Without a label, that is the served one."""
    if label is None:
        label, run = policy.version.name
    pins = [pin for pin in policy.pins if run is not None or not pin.superseded]
    lanes = [*pins, *(pin for pin in reversed(state.implicit_pins) if pin.policy_id == policy.id)]
    return next((one for one in lanes if one.version.label == label and run in (None, one.version.run)), None)


class Hold:
    """Within its `with` block, rollouts can name `lane.version` even after the policy has moved on."""

    def __init__(self, client: Submitter, policy: str | None, label: str | None, run: int | None) -> None:
        self._fleet, self._holder = client.fleet, uuid.uuid4().hex
        refused = None
        while True:  # An update may commit between the two calls.
            state, self.policy = client.find_policy(policy)
            lane = _named(state, self.policy, label, run)
            if lane is None or lane.id == refused:
                raise InvalidRequest.not_loaded(label or self.policy.version.label, run)
            if self._fleet.hold(lane.id, self._holder, _SECONDS):
                break
            refused = lane.id
        self.lane, self._renewed_at = lane, time.monotonic()

    def renew(self) -> None:
        """Call this every few seconds, or more often."""
        if time.monotonic() > self._renewed_at + _SECONDS / 6:
            self._renewed_at = time.monotonic()
            with suppress(Unavailable):
                self._fleet.hold(self.lane.id, self._holder, _SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(Unavailable):
            shielded(lambda: self._fleet.hold(self.lane.id, self._holder, 0))
