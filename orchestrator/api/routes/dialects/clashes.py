"""Notices two stock trainers at one address. They choose the same names for their adapters, and name no sender."""

import re
from pathlib import PurePath

from orchestrator.api.http.adapters import adapter_path
from orchestrator.api.http.context import Services
from orchestrator.ledger.history import HISTORY_LENGTH
from orchestrator.protocol.policies import DEFAULT

_NUMBERED = re.compile(r"(.*\D)(\d{1,9})")


def find_clash(services: Services, name: str, folder: str) -> str | None:
    """Return why this load seems to clash with another trainer, if it does. This call blocks."""
    if not services.address and _is_sampled_from(services, name, folder):
        return f"{name!r} is being sampled from, perhaps by another trainer"
    if rival := _overtaking_load(services, name, folder):
        return f"another trainer has loaded {str(rival)!r} since this one's last adapter, so their samples may be mixed"
    return None


def _is_sampled_from(services: Services, name: str, folder: str) -> bool:
    """The requests of a trainer that has died have ended with its connections."""
    state, model = services.client.fleet.snapshot().started()
    policy = state.policies.get(model.policy_key(name))
    if policy is None or (policy.id == DEFAULT and policy.version.base is None):
        return False
    # TRL's sampling process outlives a trainer that is killed. The next one pauses, and loads from the same folder.
    is_restart = state.pause and policy.version.source == adapter_path(folder)
    return not is_restart and services.client.fleet.count_open(state)[policy.id] > 0


def _overtaking_load(services: Services, name: str, folder: str) -> PurePath | None:
    """Return the folder of another trainer's adapter that came after this one's last, and is at least as far along.

    TRL loads `name-1`, `name-2` and so on, from folders of those names. When a second trainer takes a name that is
    idle, or unloads it first, that looks just like a restart. Only the next load shows that both are alive.
    """
    own, found = PurePath(adapter_path(folder)).parent, _NUMBERED.fullmatch(name)
    if found is None or own.name != name:
        return None
    series, last, rival = found[1], int(found[2]) - 1, None
    _, model = services.client.snapshot().started()
    for entry in services.client.operations(HISTORY_LENGTH):
        path, policy = (entry["arguments"].get(field) for field in ("model_path", "policy"))
        other = PurePath(path or "").parent
        found = _NUMBERED.fullmatch(other.name)
        if found and found[1] == series and model.policy_key(policy) == other.name and not entry["error"]:
            if other.parent == own.parent:
                return rival if int(found[2]) == last else None
            rival = other if int(found[2]) >= last else rival
    return None
