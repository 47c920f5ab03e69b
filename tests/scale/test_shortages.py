"""Redis runs out of memory or of disk, or the workers come back smaller or not at all."""

import signal

import psutil
import pytest

from orchestrator.client import Client
from orchestrator.errors import Unavailable, UpdateRefused
from tests.checks import PROMPT, await_progress, start
from tests.scale.recipes import (
    COLUMNS,
    assert_exact,
    await_settled,
    draw,
    long_prompt,
    queue_prompts,
    size,
    used_memory,
)
from tests.stack import until


def cause(stack):
    return stack.http.get("/health").json().get("cause") or ""


def test_a_full_redis_is_named_and_an_abort_frees_space(paced):
    client, length = paced.client, size(8000, 16_000)
    running = draw(paced, 5000)
    client.pause("keep")
    queued = queue_prompts(client, size(200, 5000), length)
    full = used_memory(paced)
    paced.redis.config_set("maxmemory", full - 2**20)
    try:
        client.resume()
        assert (paced.http.get("/health").status_code, "out of memory" in cause(paced)) == (503, True)
        refused = paced.http.post("/v1/completions", json={"prompt": PROMPT})
        assert (refused.status_code, "out of memory" in refused.text) == (503, True)
        until(lambda: all("out of memory" in one.log() for one in (paced.coordinator, *paced.workers)))
        with Client(paced.redis_url) as newcomer:
            assert newcomer.abort(abort_all=True)["aborted"] == len(running + queued)
        await_settled(paced)
        assert used_memory(paced) < full - 2 * len(queued) * length
        assert queued[0].result()["prompt_token_ids"] == long_prompt(length)
        for handle in running:
            assert handle.result()["samples"][0]["token_ids"]
            assert_exact(handle.result())
        until(lambda: paced.http.get("/health").status_code == 200)
        assert len(client.generate(PROMPT, max_tokens=5)["samples"][0]["token_ids"]) == 5
    finally:
        paced.redis.config_set("maxmemory", 0)
        paced.redis.delete("regatta:was_full")


def test_a_fleet_starts_on_a_full_redis_and_goes_on_when_there_is_room(stack):
    stack.start(workers=0)
    handle = start(stack.client, 50)
    stack.coordinator.stop()
    stack.redis.config_set("maxmemory", 1)
    stack.start(engine=COLUMNS)
    assert stack.client.pause("keep")["paused"] and not stack.client.resume()["paused"]
    assert stack.client.status()["generated_tokens"] == 0
    stack.redis.config_set("maxmemory", 0)
    assert len(handle.result(60)["samples"][0]["token_ids"]) == 50
    assert "Traceback" not in stack.logs()


def test_a_redis_whose_disk_is_full_is_named_and_nothing_is_lost(stack):
    stack.redis.config_set("appendfsync", "no")  # With `always` Redis exits, which is like any other crash.
    client = stack.start(engine=COLUMNS).client
    handle = start(client, 150)
    await_progress(client, handle)
    server = psutil.Process(stack.redis_server.pid)
    limits = server.rlimit(psutil.RLIMIT_FSIZE)
    server.rlimit(psutil.RLIMIT_FSIZE, (1, limits[1]))
    until(lambda: "cannot write to its disk" in (client.status()["problem"] or ""))
    with pytest.raises(Unavailable, match="cannot write to its disk"):
        client.pause("keep")
    until(lambda: "cannot write to its disk" in stack.coordinator.log())
    server.rlimit(psutil.RLIMIT_FSIZE, limits)
    assert len(handle.result(60)["samples"][0]["token_ids"]) == 150
    assert client.pause("keep")["paused"]


def test_rollouts_that_outgrow_a_restarted_worker_move_on_or_end_with_their_tokens(stack, long_model):
    stack.model = long_model
    client = stack.start(engine=COLUMNS, max_model_len=500, coordinator={"lease": 2}).client
    too_long, movable = start(client, 490, n=2), start(client, 290, n=2)
    await_progress(client, too_long, movable)
    client.pause("keep")
    stack.workers[0].stop()
    for max_model_len in (100, 300):
        stack.start_worker(engine=COLUMNS, max_model_len=max_model_len, env={"TOKENS_PER_SECOND": "400000"})
    stack.await_workers(2)
    stack.workers[2].send_signal(signal.SIGSTOP)  # The small worker meets both rollouts first.
    client.submit("regatta.resume")
    until(lambda: stack.redis.hexists(f"regatta:ticket:{too_long.id}", "stranded"))
    stack.workers[2].send_signal(signal.SIGCONT)
    ended = too_long.result(60)
    assert {(one["finish_reason"], one["stop_reason"]) for one in ended["samples"]} == {("abort", "max_model_len")}
    assert all(one["token_ids"] for one in ended["samples"])
    assert [len(one["token_ids"]) for one in movable.result(60)["samples"]] == [290, 290]
    assert_exact(ended)
    assert_exact(movable.result())


def test_a_wakeup_that_leaves_no_engine_fails(stack):
    stack.start().client.sleep()
    stack.steer("refuse_load")
    with pytest.raises(UpdateRefused, match="left no engine"):
        stack.client.wakeup()
