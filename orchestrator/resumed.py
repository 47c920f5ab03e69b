"""Tells the user what a restarted fleet has kept in its data folder: an update, other policies or a pause."""

from collections.abc import Iterator

from orchestrator.protocol.policies import DEFAULT
from orchestrator.protocol.state import FleetState
from orchestrator.store.versions import INITIAL


def resumed_notes(state: FleetState) -> Iterator[str]:
    version = state.version
    if version.folder != INITIAL:
        run = f" of run {version.run}" if version.run else ""
        yield (
            f"Version {version.label}{run} is an update that the data folder kept. "
            "To start from the model's own weights, give a new --data-dir."
        )
    if others := [f"{name} (version {one.version.label})" for name, one in state.policies.items() if name != DEFAULT]:
        yield f"The fleet also serves {', '.join(others)}."
    if state.asleep or state.pause:
        yield f"The fleet was left {'asleep' if state.asleep else 'paused'}, and still is."
    for name, policy in state.policies.items():
        if policy.asleep or policy.pause:
            subject = "default policy" if name == DEFAULT else f"policy {name}"
            yield f"The {subject} was left {'asleep' if policy.asleep else 'paused'}, and still is."
