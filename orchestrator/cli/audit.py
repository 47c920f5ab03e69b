"""`regatta audit`."""

import json
from collections.abc import Iterator
from typing import Any

import click

from orchestrator.cli.options import options_for, with_settings
from orchestrator.cli.remote import connect, sender_run_option
from orchestrator.logs import printable
from orchestrator.protocol.audits import FAULTS, LISTED_VERSIONS, AuditResult, Counts, NamedVersion
from orchestrator.protocol.operations import Audit
from orchestrator.settings import ConnectionSettings

_FILTERS = ("version", "run", "policy")


@click.command()
@click.option("--version", help="Check only the tokens that this version drew.")
@click.option("--run", type=int, help="Check only the versions that this run made.")
@click.option("--policy", help="Check only this policy's rollouts.")
@options_for(Audit, "last", "tolerance", "patience")
@click.option("--timeout", type=float, help="Seconds after which it reports what it has checked so far. Default: 600.")
@click.option("--json", "as_json", is_flag=True, help="Print the whole result as JSON.")
@sender_run_option
@with_settings(ConnectionSettings)
def audit(connection: ConnectionSettings, as_json: bool, **arguments: Any) -> None:
    """Score archived samples again on the versions that they name.

    Exits with 1 if a log-probability differs, if a version is damaged, or if nothing could be checked.
    """
    with connect(connection) as client:
        fleet = client.fleet.snapshot()
        if not fleet.has_leader:
            click.echo("regatta: waiting for a coordinator", err=True)
        elif fleet.state and (fleet.state.asleep or fleet.state.pause):
            click.echo(f"regatta: waiting for the fleet to {'wake' if fleet.state.asleep else 'resume'}", err=True)
        result = client.audit(**arguments)
    lines = [*_findings(result), _verdict(result, arguments)]
    click.echo(json.dumps(result, indent=2) if as_json else "\n".join(map(printable, lines)))
    click.get_current_context().exit(0 if result["passed"] else 1)


def _findings(result: AuditResult) -> Iterator[str]:
    for found in result["versions"]:
        largest = _gap(found["largest_difference"])
        yield f"Checked {_amount(found['checked'])} on {_name(found)}: largest difference {largest}"
        if not found["reloaded"]:
            yield "  There was no room or no time to load it again, so the workers used the weights that they had."
    for skipped in result["skipped"]:
        more = ", and perhaps others" if len(skipped["versions"]) == LISTED_VERSIONS else ""
        yield f"Skipped {_amount(skipped)} ({skipped['reason']}): {skipped['detail']}"
        yield f"  They name {', '.join(map(_name, skipped['versions']))}{more}."
    if worst := result["worst"]:
        now = "could not have been drawn" if worst["rescored"] is None else f"now has {worst['rescored']!r}"
        yield f"The largest difference is in rollout {worst['id']}, sample {worst['sample']}, on {_name(worst)}:"
        yield f"  Token {worst['token_id']} at position {worst['position']} had {worst['archived']!r}, and {now}."


def _verdict(result: AuditResult, arguments: dict[str, Any]) -> str:
    checked, largest = result["checked"], result["largest_difference"]
    faults = [one for one in result["skipped"] if one["reason"] in FAULTS]
    if faults and not result["different"]["tokens"]:
        return f"FAILED: {_name(faults[0]['versions'][0])} is at fault ({faults[0]['reason']})."
    if not checked["tokens"]:
        chosen = [f" of {name} {arguments[name]!r}" for name in _FILTERS if arguments[name] is not None]
        cause = "every token was skipped" if result["skipped"] else f"the archive has no tokens{''.join(chosen)}"
        return f"FAILED: nothing was checked, since {cause}."
    if result["passed"]:
        note = f"within the tolerance of {result['tolerance']:g}" if largest else "no bit has changed"
        skipped = sum(one["tokens"] for one in result["skipped"])
        rest = f", and {skipped:,} skipped" if skipped else ""
        return f"Passed: {_amount(checked)} checked{rest}. The largest difference is {_gap(largest)} ({note})."
    return (
        f"FAILED: {result['different']['tokens']:,} of {_amount(checked)} differ by more than {result['tolerance']:g}. "
        f"The largest difference is {_gap(largest)}."
    )


def _name(named: NamedVersion) -> str:
    run = f" (run {named['run']})" if named["run"] else ""
    return f"version {named['version']}{run} of {named['policy']}"


def _amount(counts: Counts) -> str:
    tokens, samples = counts["tokens"], counts["samples"]
    return f"{tokens:,} token{'s' * (tokens != 1)} in {samples:,} sample{'s' * (samples != 1)}"


def _gap(gap: float | None) -> str:
    return "infinite" if gap is None else f"{gap:.3g}"
