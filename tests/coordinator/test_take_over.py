"""A trainer that starts again, and a fleet that starts again with its policies."""

import json

import pytest
from click.testing import CliRunner

from orchestrator import Client
from orchestrator.cli.commands import cli
from orchestrator.errors import Conflict, UpdateRefused
from orchestrator.protocol import operations
from tests.checks import PROMPT, await_progress, largest_gap, start
from tests.stack import Stack, until


@pytest.fixture(scope="module")
def own(tmp_path_factory, models):
    with Stack(tmp_path_factory.mktemp("runs"), models[0]) as stack:
        stack.http = stack.start(coordinator={"served_model_name": "tiny"}).start_api()
        yield stack


def spans(client, **fields):
    result = client.generate(PROMPT, max_tokens=3, ignore_eos=True, **fields)
    return result, [{name: span[name] for name in span.keys() - {"start", "end"}} for span in spans_of(result)]


def spans_of(result):
    return result["samples"][0]["weight_versions"]


def test_a_trainer_that_starts_again_gets_a_clean_run(own, models, adapters):
    with Client(own.redis_url) as first, Client(own.redis_url) as second:
        first.update_weights(adapters[0], policy="other")
        first.update_weights(models[1], 1)
        first.pin(1)
        own.steer("slow")
        left, spared = start(first), start(first, 60, policy="other")
        await_progress(first, left)
        first.pause("keep")
        own.steer("hold_load")
        unfinished = first.submit(operations.UPDATE_WEIGHTS, {"model_path": str(models[2]), "version": 2})
        until(lambda: first.fleet.state().staging)

        taken = second.take_over()
        assert [taken[name] for name in ("run", "version", "version_run", "paused", "aborted")] == [1, "1", 0, False, 1]
        with pytest.raises(Conflict, match="is in run 1"):
            unfinished.result(30)
        own.reset_faults()
        assert [handle.result()["samples"][0]["finish_reason"] for handle in (left, spared)] == ["abort", "length"]
        assert spans(second)[1] == [{"version": "1"}]

        second.update_weights(models[2], 1)
        result, named = spans(second)
        assert named == [{"version": "1", "run": 1}] and largest_gap(result, {("1", 1): models[2]}) < 1e-3
        for late in (first.pause, first.rollback, first.sleep, lambda: first.update_weights(models[0])):
            with pytest.raises(Conflict, match="is in run 1"):
                late()
        assert first.update_weights(adapters[1], policy="other")["changed"]

        assert spans(second, weight_version=1)[1] == named  # The label alone now means the newer version.
        assert largest_gap(spans(second, weight_version=1, run=0)[0], {"1": models[1]}) < 1e-3
        assert second.rollback()["run"] == 0 and spans(second)[1] == [{"version": "1"}]
        assert second.rollback(1)["run"] == 1
        assert second.unpin(1, run=0)["pinned"] is False
        second.drop_policy("other")


def test_the_routes_and_the_commands_serve_every_run(own, adapters):
    def post(route, status=200, **body):
        reply = own.http.post(f"/v1/{route}", json=body)
        assert reply.status_code == status, reply.text
        return reply.json()["result"]

    def command(*words):
        result = CliRunner().invoke(cli, [*words, "--redis-url", own.redis_url], catch_exceptions=False)
        return result.stdout if words == ("status",) else json.loads(result.stdout)

    assert command("update", str(adapters[0]), "--policy", "<b>")["created"]
    assert post("pause", policy="<b>", mode="keep")["paused"]
    assert own.http.get("/v1/is_paused", params={"policy": "<b>"}).json()["result"]["is_paused"]
    assert post("take_over", policy="<b>")["run"] == 1
    assert command("take-over", "--policy", "<b>")["run"] == 2
    post("pause", 409, policy="<b>", run=1)
    assert post("update_weights", policy="<b>", run=2, model_path=str(adapters[1]))["version"] == "1"
    assert post("pin", policy="<b>", version=1, run=0)["pinned"]
    assert command("pin", "1", "--policy", "<b>")["run"] == 2
    listed = own.http.get("/v1/versions", params={"policy": "<b>"}).json()["result"]["versions"]
    assert [(version["version"], version.get("run", 0), version["pinned"]) for version in listed] == [
        ("1", 0, True),
        ("1", 2, True),
    ]
    assert "1 of run 0, 1" in next(line for line in command("status").splitlines() if line.startswith("<b>"))
    assert post("unpin", policy="<b>", version=1)["run"] == 2
    assert command("unpin", "1", "--policy", "<b>", "--run", "0")["run"] == 0
    assert command("drop-policy", "<b>")["unfinished"] == 0
    post("drop_policy", 404, policy="<b>")
    assert own.http.post("/generate", json={"model": "<b>", "input_ids": PROMPT}).status_code == 404
    assert own.http.post("/resume", content="[]").status_code == 200


def test_an_unlabelled_update_hides_no_pin_of_an_earlier_run(own, adapters):
    with Client(own.redis_url, policy="reference") as client:
        client.pin(client.update_weights(adapters[0])["version"])
        client.take_over()
        assert client.update_weights(adapters[1])["version"] == "2"
        assert spans(client, weight_version="1")[1] == [{"version": "1"}]
        client.drop_policy("reference")


def test_what_does_not_fit_is_refused_and_the_rest_outlasts_a_restart(stack, models, adapters):
    copy = (models[0] / "model.safetensors").stat().st_size
    client = stack.start(workers=0).client
    client.pin("0")
    stack.start_worker(weights_memory=int(3.9 * copy))
    until(lambda: client.status()["workers"])  # It is still starting, and the update waits for its word.
    with pytest.raises(UpdateRefused, match=r"room for the next update.*--weights-memory"):
        client.update_weights(models[1], policy="full")
    client.update_weights(adapters[0], "1", policy="a")
    client.update_weights(models[1], "1")
    client.update_weights(models[2], "2")
    with pytest.raises(UpdateRefused, match="--weights-memory"):
        client.pin("1")
    client.take_over("a")
    client.update_weights(adapters[1], "1", policy="a")
    client.pause("keep", policy="a")
    before = client.status()["policies"]

    for process in (*stack.workers, stack.coordinator):
        process.stop()
    stack.redis.flushall()
    stack.start()
    assert client.status()["policies"] == before
    with pytest.raises(Conflict, match="other weights"):
        client.update_weights(adapters[0], "1", policy="a")
    client.resume(policy="a")
    assert largest_gap(spans(client, policy="a")[0], {("1", 1): (models[0], adapters[1])}) < 1e-3
    assert largest_gap(spans(client, weight_version="0")[0], {"0": models[0]}) < 1e-3
    client.rollback("1", policy="a", run=0)
    assert largest_gap(spans(client, policy="a")[0], {"1": (models[0], adapters[0])}) < 1e-3
