"""One budget of memory covers an engine's served weights, its pins, its adapters and the room for the next update."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from orchestrator.protocol.progress import format_size
from orchestrator.protocol.state import FleetState, Staging
from orchestrator.protocol.weights import Version

if TYPE_CHECKING:
    from workers.engine import Engine

_ADVICE = "unpin a version, drop a policy, or start the worker with a larger --weights-memory"


def refusal(engine: "Engine", state: FleetState, staging: Staging | None = None) -> str | None:
    """Say why the engine cannot serve `state`, or cannot stage and then serve `staging` as well."""
    versions, new = [line.version for line in state.lines], staging.version if staging else None
    if state.stays_plain(staging):
        return None  # An engine does not start without room for this.
    if not hasattr(engine, "assign"):
        return f"its --engine class, {type(engine).__name__}, cannot serve adapters, pins or further policies"
    budget, at_once = engine.weights_memory, _loaded_bytes(engine, [*versions, new] if new else versions)
    if at_once > budget:
        return f"the weights would take {format_size(at_once)}, and there is room for {format_size(budget)}; {_ADVICE}"
    if staging is None or new is None:
        return None
    served = {policy.id: policy.version for policy in state.policies.values()}
    pinned = [pin.version for policy in state.policies.values() for pin in policy.pins]
    retired = [line.version for line in state.retired]
    before = _reserved_bytes(engine, list(served.values()), pinned, retired)
    if staging.is_pin:
        pinned.append(new)
    else:
        served[staging.line] = new
    after = _reserved_bytes(engine, list(served.values()), pinned, retired)
    if after > max(budget, before):
        return (
            f"the served weights, pins and adapters, with room for the next update, would take {format_size(after)}, "
            f"and there is room for {format_size(budget)}; {_ADVICE}"
        )
    return None


def _bytes(engine: "Engine", part: Version) -> int:
    return engine.bytes_for_adapter(part.size) if part.rank else engine.bytes_for_weights(part.size)


def _loaded_bytes(engine: "Engine", versions: Iterable[Version]) -> int:
    parts = {part.folder: part for version in versions for part in version.parts}
    return sum(_bytes(engine, part) for part in parts.values())


def _reserved_bytes(engine: "Engine", served: list[Version], pinned: list[Version], retired: list[Version]) -> int:
    """Return what it takes for every policy's next update to fit.

    A pin shares the weights that a policy serves only until that policy moves on, so it counts as a copy of its own.
    """
    pinned_folders = {part.folder for version in pinned for part in version.parts}
    bases = {version.base.folder for version in served if version.base}
    left_behind = [version for version in served if version.folder in pinned_folders - bases]
    room = max(_bytes(engine, version.full) for version in served)
    return _loaded_bytes(engine, served + pinned + retired) + sum(_bytes(engine, one) for one in left_behind) + room
