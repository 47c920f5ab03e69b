"""Held versions take turns where the workers have no room for them all. Workers load them in the state's order."""

import time

from orchestrator.coordinator.leader import Leader
from orchestrator.protocol.state import FleetState

TURN_SECONDS = 60.0
"""A version keeps its room for this long while the rollouts of another wait. The time to load it does not count."""


class HeldTurns:
    def __init__(self, leader: Leader) -> None:
        self._leader = leader
        self._first: str | None = None
        self._waited_since = 0.0

    def sweep(self, state: FleetState) -> None:
        """If rollouts wait, send to the back the versions that have none, and one whose turn is over."""
        leader, ids = self._leader, [pin.id for pin in state.held]
        if len(ids) < 2:
            self._first = None
            return
        unloaded = {lane for worker in leader.fleet.snapshot().workers for lane in worker.unloaded}
        busy = [lane for lane, count in zip(ids, leader.tickets.count_open(ids), strict=True) if count]
        is_contended = not unloaded.isdisjoint(busy)
        if not is_contended or ids[0] != self._first or ids[0] in unloaded:
            self._first, self._waited_since = ids[0], time.monotonic()
        if time.monotonic() > self._waited_since + TURN_SECONDS:
            busy = busy[1:] + busy[:1] if busy[0] == ids[0] else busy
        if is_contended and ids[: len(busy)] != busy:
            places = {lane: place for place, lane in enumerate(busy)}
            leader.change(lambda now: now.replace(held=sorted(now.held, key=lambda pin: places.get(pin.id, len(busy)))))
