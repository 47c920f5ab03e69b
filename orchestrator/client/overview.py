"""What the status page and `regatta status` show: the fleet's status, and a line for each recent operation."""

import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

from orchestrator.client import Client
from orchestrator.client.shapes import PolicyStatus
from orchestrator.protocol.progress import Progress, format_size

RECENT = 12
_OUTCOMES = {"SUCCESS": "done", "FAILURE": "failed", "REVOKED": "revoked"}


def overview(client: Client) -> dict[str, Any]:
    status = client.status()
    lines = [_line(operation) for operation in client.operations(RECENT)]
    activity = [str(Progress.model_validate(progress)) for progress in status["progress"]]
    view = {**status, "state": _state(status), "now": time.time(), "activity": activity, "operations": lines}
    view["trained_last"] = _trained_last(client)
    return view | {"policy_lines": _policy_lines(status["policies"], _state(status))}


def _trained_last(client: Client) -> str | None:
    """Return the policy that has the newest published version, if any has been published."""
    state, model = client.snapshot().started()
    trained = [(one.kept[-1].created_at, name or model.name) for name, one in state.policies.items() if one.commit]
    return max(trained)[1] if trained else None


def _policy_lines(policies: list[PolicyStatus], fleet_state: str) -> list[dict[str, str]]:
    """A fleet that has only its default policy, with nothing to say of it, gets no lines."""
    if len(policies) == 1 and not any(policies[0].get(name) for name in ("run", "base", "paused", "pins")):
        return []

    def label(version: str, run: int, policy: PolicyStatus) -> str:
        return version if run == policy["run"] else f"{version} of run {run}"

    return [
        {
            "name": policy["policy"],
            "state": "paused" if policy["paused"] else fleet_state,
            "version": label(policy["version"], policy["version_run"], policy)
            + (f" (rank {policy['rank']} over {policy['base']})" if policy["base"] else ""),
            "run": str(policy["run"]),
            "pins": ", ".join(label(pin["version"], pin["run"], policy) for pin in policy["pins"]),
        }
        for policy in policies
    ]


def _state(status: Mapping[str, Any]) -> str:
    if status["problem"]:
        return "unhealthy"
    if status["asleep"]:
        return "asleep"
    if any(worker["state"] == "draining" for worker in status["workers"]):
        return "draining"
    return "paused" if status["paused"] else "serving"


def _line(operation: Mapping[str, Any]) -> dict[str, Any]:
    return {name: operation[name] for name in ("id", "name", "state", "accepted_at", "duration_ms", "error")} | {
        "outcome": _OUTCOMES.get(operation["state"], "pending"),
        "details": ", ".join(_details(operation["arguments"], operation["result"] or {}, operation["workers"])),
    }


def _details(arguments: Mapping[str, Any], result: Mapping[str, Any], workers: list[dict[str, Any]]) -> list[str]:
    details = []
    if policy := arguments.get("policy"):
        details.append(f"{'new ' if result.get('created') else ''}policy {policy}")
    if "version_run" in result and "checksum" in result:
        details.append(f"run {result['run']} begins on {result['version']}")
    elif "retained" in result:
        details.append(f"version {result['version']} {'retained' if result['retained'] else 'released'}")
    elif result.get("created") or "pinned" in result:
        details.append(f"version {result['version']}")
    elif result.get("changed"):
        details.append(f"{result['previous_version']} → {result['version']}")
    elif "changed" in result:
        details.append(f"{result['version']} unchanged")
    elif arguments.get("version"):
        details.append(f"version {arguments['version']}")
    if "passed" in result:
        checked, different = result["checked"]["tokens"], result["different"]["tokens"]
        found = f"{different:,} of {checked:,} tokens differ" if checked else "nothing was checked"
        details.append(f"{'passed' if result['passed'] else 'FAILED'}: {found}")
    if result.get("base") and result.get("changed"):
        details.append(f"adapter over {result['base']}")
    if result.get("delta"):
        details.append(f"delta of {format_size(result['stored_bytes'])}")
    if mode := arguments.get("mode"):
        details.append(f"mode {mode}")
    if result.get("aborted"):
        details.append(f"{result['aborted']} aborted")
    if result.get("overtaken"):
        details.append("overtaken")
    stalls = [worker["stall_ms"] for worker in workers if worker.get("stall_ms") is not None]
    timings = {"ingest": result.get("ingest_ms"), "stage": result.get("stage_ms"), "stall": max(stalls, default=None)}
    details += [f"{step} {duration(ms)}" for step, ms in timings.items() if ms is not None]
    outcomes = Counter(worker.get("outcome") for worker in workers)
    return details + [f"{outcomes[outcome]} {outcome}" for outcome in ("refused", "fenced") if outcomes[outcome]]


def duration(ms: float) -> str:
    return f"{ms / 1000:.1f} s" if ms >= 1000 else f"{ms:.0f} ms" if ms >= 1 else f"{ms:.2f} ms"
