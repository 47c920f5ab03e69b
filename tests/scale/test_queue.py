"""A long queue of long prompts is packed, bounded, and handled a page at a time."""

import tracemalloc

import pytest
from celery import Celery

from orchestrator.api.routes.dialects.vllm import _Abort
from orchestrator.errors import InvalidRequest, Overloaded
from orchestrator.protocol.operations import Abort
from orchestrator.protocol.rollouts import Rollout
from tests.checks import PROMPT, start
from tests.scale.recipes import (
    assert_no_lease_was_lost,
    await_settled,
    long_prompt,
    paced_fleet,
    queue_prompts,
    size,
    used_memory,
)

QUEUED, LENGTH = size(400, 5000), size(4000, 16_000)


def test_a_long_queue_is_packed_and_aborted_with_its_true_count(paced):
    client = paced.client
    client.pause("keep")
    before = used_memory(paced)
    handles = queue_prompts(client, QUEUED, LENGTH)
    assert (used_memory(paced) - before) / (QUEUED * LENGTH) < 6
    assert client.abort(["unknown"])["aborted"] == 0
    assert client.abort([handle.id for handle in handles[100:110]])["aborted"] == 10
    assert client.pause()["aborted"] == QUEUED - 10
    assert (client.status()["queued"], paced.redis.get("regatta:queued_bytes")) == (0, "0")
    assert handles[-1].result(600)["prompt_token_ids"] == long_prompt(LENGTH)
    await_settled(paced)
    assert_no_lease_was_lost(paced)


def test_a_stock_apps_long_queue_is_searched_a_page_at_a_time(paced):
    client, count = paced.client, size(150, 5000)
    client.pause("keep")
    most = paced.redis.hget("regatta:config", "max_queued")
    paced.redis.hset("regatta:config", "max_queued", 0)  # The messages then stay in the intake.
    with Celery(broker=paced.redis_url, set_as_current=False) as app:
        asked = {"prompt_token_ids": long_prompt(4000), "max_tokens": 1}
        ids = [app.send_task("regatta.generate", kwargs=asked, queue="rollouts").id for _ in range(count)]
    page, next_index = client._connection.call("search_intake", {"list": "rollouts", "start": 0})
    assert 0 < len(page) == next_index < 100
    assert client.abort(["unknown", ids[3], ids[-3]])["aborted"] == 2
    assert client.pause()["aborted"] == count - 2
    paced.redis.hset("regatta:config", "max_queued", most)
    assert client.handle(ids[0]).result(600)["prompt_token_ids"] == asked["prompt_token_ids"]
    await_settled(paced)
    assert_no_lease_was_lost(paced)


def test_one_alias_aborts_more_rollouts_than_one_call_closes(paced):
    paced.client.pause("keep")
    for _ in range(300):
        start(paced.client, alias="group")
    assert paced.client.abort(["group"])["aborted"] == 300


def test_the_queue_has_a_budget_in_bytes(tmp_path, long_model):
    with paced_fleet(tmp_path, long_model, workers=0, max_queued_bytes=100_000) as stack:
        handles = queue_prompts(stack.client, 3, 9000)
        with pytest.raises(Overloaded, match="--max-queued-bytes") as refusal:
            queue_prompts(stack.client, 1, 9000)
        assert (refusal.value.http_status, stack.client.status()["queued"]) == (429, 3)
        handles[1].cancel()
        assert queue_prompts(stack.client, 1, 9000)


@pytest.mark.parametrize(
    ("model", "fields", "named"),
    [
        (Rollout, {"prompt_token_ids": [-1] * 10**6}, r"prompt_token_ids\[0\]"),
        (Rollout, {"prompt_token_ids": PROMPT} | dict.fromkeys(map(str, range(10**5)), 1), "0: not supported"),
        (Abort, {"req_ids": [0] * 10**5}, r"req_ids\[0\]"),
        (_Abort, {"request_ids": [0] * 10**6}, r"request_ids\[0\]"),
    ],
)
def test_only_the_first_of_a_great_many_faults_is_described(model, fields, named):
    tracemalloc.start()
    try:
        with pytest.raises(InvalidRequest, match=named) as refusal:
            model.parse(fields)
        assert tracemalloc.get_traced_memory()[1] < 10 * 2**20
    finally:
        tracemalloc.stop()
    assert refusal.value.__context__.error_count() < 100


def test_a_million_bad_ids_are_refused_over_http(paced):
    reply = paced.http.post("/v1/completions", json={"prompt": [-1] * 10**6})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "prompt")
