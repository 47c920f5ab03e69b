"""One budget of memory covers an engine's served weights, its pins, its adapters and the room for the next update."""

from collections.abc import Iterable

from orchestrator.protocol.policies import ImplicitPin, TemporaryPin
from orchestrator.protocol.progress import format_size
from orchestrator.protocol.state import FleetState, Staging
from orchestrator.protocol.weights import Version
from workers.engine import EngineProtocol

_ADVICE = "unpin a version, drop a policy, or start the worker with a larger --weights-memory"


def refusal(engine: EngineProtocol, state: FleetState, staging: Staging | None = None) -> str | None:
    """Say why the engine cannot serve `state`, or cannot stage and then serve `staging` as well."""
    versions, new = [lane.version for lane in state.lanes], staging.version if staging else None
    if state.stays_plain(staging):
        return None  # An engine does not start without room for this.
    budget, at_once = engine.weights_memory, _loaded_bytes(engine, [*versions, new] if new else versions)
    if at_once > budget:
        return f"the weights would take {format_size(at_once)}, and there is room for {format_size(budget)}; {_ADVICE}"
    after = _reserved_bytes(engine, state, staging)
    if after > max(budget, _reserved_bytes(engine, state, None)):
        return (
            f"the served weights, pins and adapters, with room for the next update, would take {format_size(after)}, "
            f"and there is room for {format_size(budget)}; {_ADVICE}"
        )
    return None


def held_that_fit(engine: EngineProtocol, state: FleetState, held: list[ImplicitPin]) -> list[ImplicitPin]:
    """Held versions take the room that is left, in order. They give way to an update or a pin, but not an audit."""
    staging, versions, staged, fitting = state.staging, [lane.version for lane in state.lanes], [], []
    if held and staging and staging.version and staging.kind != "audit" and "weight" not in state.asleep:
        staged = [] if refusal(engine, state, staging) else [staging.version]
    for pin in held:
        if _fits_beside(engine, versions, pin.version, staged):
            versions.append(pin.version)
            fitting.append(pin)
    return fitting


def fits_between_updates(engine: EngineProtocol, state: FleetState, pin: ImplicitPin) -> bool:
    return _fits_beside(engine, [lane.version for lane in state.lanes], pin.version)


def has_room_for(engine: EngineProtocol, state: FleetState, pin: TemporaryPin) -> bool:
    """Return whether a temporary pin may stay beside the staging, if there is one. `refusal` does not count the pin."""
    staging, with_pin = state.staging, state.retiring([pin])
    if staging is None or staging.version is None:
        return _fits_beside(engine, [lane.version for lane in state.lanes], pin.version)
    fits = _reserved_bytes(engine, with_pin, staging) <= engine.weights_memory
    return fits and not refusal(engine, with_pin, staging)


def _fits_beside(engine: EngineProtocol, served: list[Version], new: Version, staged: Iterable[Version] = ()) -> bool:
    """Return whether `new` can be served too."""

    def fits(others: list[Version], room: int) -> bool:
        return _loaded_bytes(engine, [*others, new]) <= max(room, _loaded_bytes(engine, others))

    budget = engine.weights_memory
    return fits(served, budget - getattr(engine, "staging_only_memory", 0)) and fits([*served, *staged], budget)


def _bytes(engine: EngineProtocol, part: Version) -> int:
    return engine.bytes_for(part.size, is_adapter=bool(part.rank))


def _loaded_bytes(engine: EngineProtocol, versions: Iterable[Version]) -> int:
    parts = {part.key: part for version in versions for part in version.parts}
    return sum(_bytes(engine, part) for part in parts.values())


def _reserved_bytes(engine: EngineProtocol, state: FleetState, staging: Staging | None) -> int:
    """Return what it takes for every policy's next update to fit, once `staging` is committed.

    A pin shares the weights that a policy serves only until that policy moves on, so it counts as a copy of its own.
    A temporary pin does not, because it gives way.
    """
    by_policy = {policy.id: policy.version for policy in state.policies.values()}
    pinned = [pin.version for policy in state.policies.values() for pin in policy.pins]
    retired = [lane.version for lane in state.retired]
    if staging and staging.version:
        if staging.kind == "update":
            by_policy[staging.lane] = staging.version
        else:
            (pinned if staging.kind == "pin" else retired).append(staging.version)
    served = list(by_policy.values())
    pinned_folders = {part.folder for version in pinned for part in version.parts}
    bases = {version.base.folder for version in served if version.base}
    left_behind = [version for version in served if version.folder in pinned_folders - bases]
    room = max(_bytes(engine, version.full) for version in served)
    return _loaded_bytes(engine, served + pinned + retired) + sum(_bytes(engine, one) for one in left_behind) + room
