"""`regatta status`: the status page in a terminal."""

import json
import sys
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import click

from orchestrator.cli.options import with_settings
from orchestrator.cli.tables import table
from orchestrator.client import Client
from orchestrator.client.overview import duration, overview
from orchestrator.discovery import find_redis_url, find_start
from orchestrator.errors import StartupError, Unavailable
from orchestrator.logs import printable
from orchestrator.protocol.progress import format_size
from orchestrator.settings import ConnectionSettings

View = dict[str, Any]

_INTERVAL = 1.0
_SPARKS = "▁▂▃▄▅▆▇█"
_COLOURS = {"serving": "green", "done": "green", "unhealthy": "red", "failed": "red"}


@click.command()
@click.option("--watch", is_flag=True, help="Refresh every second, until Ctrl-C.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON; with --watch, one line for each refresh.")
@with_settings(ConnectionSettings)
def status(connection: ConnectionSettings, watch: bool, as_json: bool) -> None:
    """Show the fleet, its workers and its recent operations.

    It exits with 1 until the fleet answers, so a script can wait for it to succeed.
    """
    if watch:
        with suppress(KeyboardInterrupt):
            _watch(connection, as_json)
        return
    view = _read(connection)
    click.echo(json.dumps(view, indent=2) if as_json else render(view, [_rate(view)]))
    if "workers" not in view:
        sys.exit(1)


def _read(connection: ConnectionSettings) -> View:
    """Until the fleet answers, the view has only the progress of `regatta up`."""
    start = find_start(connection.data_dir)
    if start is None:
        return _ask_fleet(connection)
    try:
        view = _ask_fleet(connection)
    except (Unavailable, StartupError):
        view = {"problem": "the fleet is starting", "progress": [], "activity": []}
    if view["problem"] is None:
        return view
    progress, activity = [start.model_dump(), *view["progress"]], [str(start), *view["activity"]]
    return view | {"state": "starting", "progress": progress, "activity": activity}


def _ask_fleet(connection: ConnectionSettings) -> View:
    if connection.api_url is None:
        with Client(find_redis_url(connection)) as client:
            return overview(client)
    from orchestrator.net.transfers import checked, open_api, with_retries  # Importing httpx takes a tenth of a start.

    with open_api(connection.api_url, connection.plain_api_key, timeout=10) as api:
        return dict(with_retries(api, lambda: checked(api, api.get("/v1/overview")), lambda _: False).json())


def _watch(connection: ConnectionSettings, as_json: bool) -> None:
    rates: deque[float] = deque(maxlen=60)
    while True:
        try:
            view = _read(connection)
        except Unavailable as error:
            unreachable = {"state": "unreachable", "problem": error.message}
            text = json.dumps(unreachable) if as_json else f"{click.style('unreachable', 'red')}  {printable(error)}"
        else:
            rates.append(_rate(view))
            text = json.dumps(view) if as_json else render(view, rates)
        if not as_json:
            click.clear()
            text += "" if sys.stdout.isatty() else "\n"
        click.echo(text)
        time.sleep(_INTERVAL)


def _rate(view: View) -> float:
    return float(sum(worker["tokens_per_second"] for worker in view.get("workers", ())))


def render(view: View, rates: Sequence[float]) -> str:
    activity = [printable(line) for line in view["activity"]]
    if "workers" not in view:
        return "\n".join([_coloured(view["state"]), *activity])
    mode = f" ({view['pause_mode']})" if view["state"] == "paused" else ""
    lines = [f"{printable(view['model'])}  {_coloured(view['state'])}{mode}  version {printable(view['version'])}"]
    if view["problem"]:
        lines.append(click.style(printable(view["problem"]), "red"))
    lines += activity
    running, waiting = (sum(worker[name] for worker in view["workers"]) for name in ("running", "waiting"))
    load = f"{running:,} running, {waiting:,} waiting, {view['queued']:,} queued"
    lines.append(f"{load}, {rates[-1]:,.0f} tokens/s  {_sparkline(rates)}".rstrip())
    lines += _archive_lines(view["archive"])
    lines += table(("POLICY", "STATE", "VERSION", "RUN", "PINS"), list(map(_policy_row, view["policy_lines"])))
    lines += table(
        ("WORKER", "STATE", "VERSION", "COMPUTE", "RUNNING", "WAITING", "PREEMPTIONS", "KV BLOCKS", "STALL", "KV WAIT"),
        [_worker_row(worker) for worker in view["workers"]],
    )
    lines += table(
        ("OPERATION", "OUTCOME", "ACCEPTED", "TOOK", "DETAILS"),
        [_operation_row(operation, view["now"]) for operation in view["operations"]],
    )
    # Characters that the terminal's encoding lacks are replaced, since printing them would raise.
    encoding = sys.stdout.encoding or "utf-8"
    return "\n".join(lines).encode(encoding, "replace").decode(encoding)


def _archive_lines(archive: View) -> list[str]:
    size = f"{format_size(archive['bytes'])} of {format_size(archive['max_bytes'])}"
    parts = [f"archive: {archive['rollouts']:,} rollouts, {size}" if archive["max_bytes"] else "archive off"]
    if archive["backlog"]:
        parts.append(f"{archive['backlog']:,} waiting for up to {duration(archive['lag_seconds'] * 1000)}")
    parts += [click.style(f"{count:,} missed ({cause})", "yellow") for cause, count in archive["missed"].items()]
    return [", ".join(parts), *([click.style(printable(archive["error"]), "red")] if archive["error"] else [])]


def _policy_row(policy: View) -> list[str]:
    details = (printable(policy[name]) for name in ("version", "run", "pins"))
    return [printable(policy["name"]), _coloured(policy["state"]), *details]


def _worker_row(worker: View) -> list[str]:
    used, total = worker["kv_blocks_used"], worker["kv_blocks_total"]
    ranks = worker.get("tensor_parallel_size", 1)
    return [
        printable(worker["id"]),
        _coloured(worker["state"]),
        printable(worker["version"] or "-"),
        printable(worker.get("dtype") or "-") + (f", {ranks} ranks" if ranks > 1 else ""),
        *(f"{worker[name]:,}" for name in ("running", "waiting", "preemptions")),
        f"{used:,} of {total:,} ({used / total:.0%})" if total else "-",
        *("-" if worker[name] is None else duration(worker[name]) for name in ("stall_ms", "kv_wait_ms")),
    ]


def _operation_row(operation: View, now: float) -> list[str]:
    return [
        operation["name"].removeprefix("regatta."),
        _coloured(operation["outcome"]),
        _ago(now - (operation["accepted_at"] or now)),
        "-" if operation["duration_ms"] is None else duration(operation["duration_ms"]),
        printable(": ".join(filter(None, (operation["details"], operation["error"])))),
    ]


def _ago(seconds: float) -> str:
    size, unit = (3600, "h") if seconds >= 3600 else (60, "min") if seconds >= 60 else (1, "s")
    return f"{max(0, int(seconds // size))} {unit} ago"


def _sparkline(rates: Sequence[float]) -> str:
    top = max(rates) or 1
    return "".join(_SPARKS[round(rate / top * (len(_SPARKS) - 1))] for rate in rates) if len(rates) > 1 else ""


def _coloured(state: str) -> str:
    return click.style(printable(state), _COLOURS.get(state, "yellow"))
