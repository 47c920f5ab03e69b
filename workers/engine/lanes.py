"""What each lane is served by, and how a plan of several lanes becomes one pass for each base."""

from collections.abc import Mapping
from typing import NamedTuple

from workers.model.adapters import Adapter
from workers.model.weights import Weights
from workers.scheduling.plan import Plan


class LoadedLane(NamedTuple):
    """A policy or a pinned version, as an engine sees it."""

    weights: Weights | None = None
    """It is `None` until the lane is assigned, and while the engine sleeps."""
    adapter: Adapter | None = None
    version: str = ""
    commit: int = 0


class Pass(NamedTuple):
    """The part of a plan that has one base."""

    weights: Weights
    plan: Plan
    adapters: list[tuple[Adapter, int, int]]
    """Each adapter, and the start and end of its range of `plan.work`."""


def split_by_base(plan: Plan, lanes: Mapping[str, LoadedLane], first: Weights | None) -> list[Pass]:
    """Return a pass for each base, in which work with the same adapter is adjacent.

    The pass of the base `first` comes first, because it may need the tokens that a running step on that base draws.
    """
    places: dict[str, list[int]] = {}
    for place, work in enumerate(plan.work if len(lanes) > 1 else ()):
        places.setdefault(work[0].lane, []).append(place)
    if len(places) < 2:
        weights, adapter = _served(lanes, plan.work[0][0].lane)
        return [Pass(weights, plan, [(adapter, 0, len(plan.work))] if adapter else [])]

    bases: dict[Weights, dict[Adapter | None, list[int]]] = {}
    for name, found in places.items():
        weights, adapter = _served(lanes, name)
        bases.setdefault(weights, {}).setdefault(adapter, []).extend(found)
    passes = [_gather(plan, weights, bases[weights]) for weights in sorted(bases, key=lambda base: base is not first)]
    # A block can be copied only once its KV is stored, so the last pass makes all the copies.
    last = passes[-1].plan._replace(copies=plan.copies, window_copies=plan.window_copies)
    passes[-1] = passes[-1]._replace(plan=last)
    return passes


def _served(lanes: Mapping[str, LoadedLane], name: str) -> tuple[Weights, Adapter | None]:
    lane = lanes[name]
    if lane.weights is None:
        raise RuntimeError(f"the engine cannot step without the weights of lane {name!r}")
    return lane.weights, lane.adapter


def _gather(plan: Plan, weights: Weights, places: dict[Adapter | None, list[int]]) -> Pass:
    order: list[int] = []
    adapters = []
    for adapter, found in places.items():
        if adapter:
            adapters.append((adapter, len(order), len(order) + len(found)))
        order += found
    return Pass(weights, plan.select(order), adapters)
