"""`tags` on `abort`."""

import json

import pytest
from celery import Celery
from click.testing import CliRunner

from orchestrator.cli.commands import cli
from orchestrator.errors import InvalidRequest
from orchestrator.ledger import tickets
from tests.checks import PROMPT, await_progress, open_rollouts, start


def test_it_ends_running_and_queued_rollouts_that_have_every_tag(fleet):
    client, wanted = fleet.client, {"step": "1", "kind": "train"}
    fleet.steer("slow")
    running, other = start(client, tags=wanted | {"more": "x"}), start(client, tags={"step": "1"})
    await_progress(client, running, other)
    client.pause("keep")
    spared = [other, start(client), start(client, tags=wanted | {"step": "11"})]
    queued = [start(client, tags=wanted) for _ in range(tickets.BATCH + 1)]
    with Celery(broker=fleet.redis_url, backend=fleet.redis_url, set_as_current=False) as app:
        stock = app.send_task("regatta.generate", kwargs={"prompt_token_ids": PROMPT, "tags": wanted}, queue="rollouts")
        assert client.abort(tags=wanted)["aborted"] == len(queued) + 2
        assert stock.get(60)["samples"][0]["finish_reason"] == "abort"
    assert set(open_rollouts(client)) == {handle.id for handle in spared}
    result = running.result(60)
    assert result["samples"][0]["token_ids"] and result["samples"][0]["finish_reason"] == "abort"
    continued = client.rollout(continues=result)
    assert client.abort(tags={"more": "x"})["req_ids"] == [continued.task_id]


def test_it_narrows_other_choices_on_the_route_and_the_command_too(fleet, http):
    client = fleet.client
    client.pause("keep")
    first, second, third, fourth = (start(client, tags={"step": f"a:{number}"}).id for number in range(4))
    assert client.abort([first, second], tags={"step": "a:0"})["req_ids"] == [first]
    assert http.post("/v1/abort_requests?tags=step:a:1&abort_all=true").json()["result"]["req_ids"] == [second]
    assert http.post("/v1/abort_requests", json={"tags": {"step": "a:2"}}).json()["result"]["req_ids"] == [third]
    for tags in ({}, {"step": 3}, ["step"]):
        with pytest.raises(InvalidRequest, match="tags"):
            client.abort(tags=tags)
    done = CliRunner().invoke(cli, ["abort", "--tag", "step:a:3", "--redis-url", fleet.redis_url])
    assert json.loads(done.stdout)["req_ids"] == [fourth]


def test_a_dialect_refuses_tags_rather_than_end_every_rollout(fleet, http):
    fleet.client.pause("keep")
    untagged, tagged = start(fleet.client), {"tags": {"step": "1"}}
    for route, body in [
        ("/abort_request", tagged | {"abort_all": True}),
        ("/abort_requests?tags=step:1", None),
        ("/pause", tagged),
        ("/pause_generation", tagged),
    ]:
        refused = http.post(route, json=body)
        assert refused.status_code == 400 and "/v1/abort_requests" in refused.text
    assert open_rollouts(fleet.client) == [untagged.id]
