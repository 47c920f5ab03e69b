"""`regatta status`."""

import json
import re
import signal

import pytest
from click.testing import CliRunner

from orchestrator.cli.commands import cli
from orchestrator.errors import InvalidCheckpoint
from tests.checks import start
from tests.stack import free_port, until


def run_status(stack, **options):
    command = stack.start_role("status", **options)
    return command.wait(60), command.log()


def shown_by(stack):
    return CliRunner().invoke(cli, ["status", "--redis-url", stack.redis_url]).stdout


def test_status_shows_the_fleet_and_keeps_messages_as_text(fleet, keyed, models):
    before = fleet.client.status()["version"]
    fleet.client.update_weights(models[1], "étape \x9b2J")
    with pytest.raises(InvalidCheckpoint):
        fleet.client.update_weights("/missing/\x1b[2J")
    fleet.client.pause("keep")
    code, text = run_status(fleet)
    assert code == 0
    assert text.startswith("tiny  paused (keep)  version étape \\x9b2J\n0 running, 0 waiting, 0 queued, 0 tokens/s")
    assert re.search(rf"{fleet.client.status()['workers'][0]['id']} +paused .* 0 of 512 \(0%\)", text)
    assert re.search(r"update_weights +failed .* /missing/\\x1b\[2J does not exist", text)
    assert re.search(rf"update_weights +done .* {re.escape(before)} → étape .*, ingest .*, stage .*, stall ", text)

    shown = json.loads(run_status(fleet, json=True, api_url=keyed.url, api_key=keyed.key)[1])
    assert shown.items() >= keyed.get("/v1/status").json().items()
    assert [operation["outcome"] for operation in shown["operations"][:3]] == ["done", "failed", "done"]


def test_one_reading_has_the_throughput(fleet):
    fleet.steer("slow")
    start(fleet.client)
    until(lambda: re.search(r"1 running, 0 waiting, 0 queued, [1-9]\d* tokens/s", shown_by(fleet)))
    fleet.reset()
    until(lambda: "0 queued, 0 tokens/s" in shown_by(fleet))


def test_status_watches_through_an_outage(stack):
    stack.start_coordinator()
    watch = stack.start_role("status", watch=True, json=True)
    until(lambda: "no engine is alive" in watch.log())
    stack.redis_server.stop()
    until(lambda: "Redis at" in watch.log())
    watch.send_signal(signal.SIGINT)
    assert watch.wait(60) == 0
    assert json.loads(watch.log().splitlines()[-1])["state"] == "unreachable"


def test_status_fails_in_one_line_without_the_redis_password(fleet):
    code, text = run_status(fleet, redis_url=f"redis://:hush-hush@127.0.0.1:{free_port()}/0")
    assert code == 1
    assert re.fullmatch(r"regatta: Redis at .* is unavailable: .*\n", text) and "hush-hush" not in text
