"""Long results arrive, and building them puts no lease and no reply at risk."""

import json
import signal
import socket

import psutil
import pytest
from celery import Celery

from orchestrator.errors import RolloutFailed
from orchestrator.ledger import records
from orchestrator.ledger.connection import CALL_BYTES
from orchestrator.ledger.fleet import Write
from orchestrator.ledger.results import MAX_ENDINGS, PLAIN_LOGPROBS
from tests.checks import PROMPT, start
from tests.engine.chunks import Chunk
from tests.ledger.playing import entry, sync, take
from tests.logs import encode_chunks
from tests.scale.recipes import (
    COLUMNS,
    IDS,
    LOGPROBS,
    assert_exact,
    assert_no_lease_was_lost,
    await_settled,
    draw,
    paced_fleet,
    size,
)
from tests.stack import until

LONG = {"n": 16, "max_tokens": size(1600, 16_384), "logprobs": 20, "ignore_eos": True}


def test_a_result_too_large_for_a_plain_record_arrives(paced):
    handle = start(paced.client, **LONG)
    result = handle.result(600)
    assert [len(sample["token_ids"]) for sample in result["samples"]] == [LONG["max_tokens"]] * 16
    assert_exact(result, 20)
    assert paced.redis.strlen(records.key(handle.id)) < 1000
    assert paced.client.celery.AsyncResult(handle.id).get(60) == result
    assert_no_lease_was_lost(paced)


def test_it_arrives_over_http(paced):
    reply = paced.http.post("/v1/completions", json=LONG | {"prompt": PROMPT, "return_tokens_as_token_ids": True})
    choices = reply.json()["choices"]
    assert reply.json()["usage"]["completion_tokens"] == 16 * LONG["max_tokens"]
    assert {len(column) for choice in choices for column in choice["logprobs"].values()} == {LONG["max_tokens"]}
    names = [f"token_id:{token}" for token in IDS[0, :20]]
    assert choices[0]["logprobs"]["top_logprobs"][1009] == dict(zip(names, LOGPROBS[0, :20], strict=True))
    assert_no_lease_was_lost(paced)


def test_a_stock_app_reads_the_largest_plain_record_which_redis_got_in_pieces(paced):
    asked = {"prompt_token_ids": PROMPT, "n": 16, "max_tokens": PLAIN_LOGPROBS // 16 // 128, "logprobs": 127}
    with Celery(broker=paced.redis_url, backend=paced.redis_url, set_as_current=False) as app:
        sent = app.send_task("regatta.generate", kwargs=asked, queue="rollouts")
        result = sent.get(120)
    assert_exact(result, 127)
    assert paced.client.handle(sent.id).result() == result
    assert paced.redis.strlen(records.key(sent.id)) > 10 * CALL_BYTES
    assert max(sum(map(len, command)) for command in paced.redis_writes()) < 2 * CALL_BYTES


def test_a_rollout_of_a_real_runs_size_is_accepted(paced):
    paced.client.pause("keep")
    assert start(paced.client, 32_000, [5] * 4000, n=16, logprobs=128, prompt_logprobs=128).cancel()


def test_an_abort_pause_replies_before_results_are_built_and_each_is_built_once(paced):
    handles = draw(paced, size(200_000, 3_000_000))
    assert paced.client.pause()["aborted"] == 16
    results = [handle.result(600) for handle in handles]
    for result in results:
        assert {sample["finish_reason"] for sample in result["samples"]} == {"abort"}
        assert_exact(result)
    assert sum(len(one["token_ids"]) for result in results for one in result["samples"]) >= size(200_000, 3_000_000)
    await_settled(paced)
    ids, writes = {handle.id.encode() for handle in handles}, list(paced.redis_writes())
    attempts = [write[1].rpartition(b":")[2] for write in writes if write[0] == b"HINCRBY" and write[2] == b"endings"]
    assert sorted(one for one in attempts if one in ids) == sorted(ids)
    assert_no_lease_was_lost(paced)


def test_closing_a_rollout_builds_nothing(paced):
    handles = draw(paced, 10_000)
    paced.coordinator.send_signal(signal.SIGSTOP)
    try:
        assert len(paced.client.tickets.abort([handle.id for handle in handles])[0]) == 16
        assert {paced.client.tickets.record(handle.id)["status"] for handle in handles} == {"STARTED"}
    finally:
        paced.coordinator.send_signal(signal.SIGCONT)
    assert {handle.result(60)["samples"][0]["finish_reason"] for handle in handles} == {"abort"}


def test_many_long_rollouts_time_out_and_no_lease_is_lost(tmp_path, long_model):
    limits = {"rollout_timeout": size(1.5, 40), "lease": size(2, 5)}
    with paced_fleet(tmp_path, long_model, size(20_000, 80_000), **limits) as stack:
        for handle in draw(stack, 0, logprobs=20):
            result = handle.result(600)
            assert {(one["finish_reason"], one["stop_reason"]) for one in result["samples"]} == {("abort", "timeout")}
            assert result["samples"][0]["token_ids"]
            assert_exact(result, 20)
            handle._record = None  # Sixteen such results, as lists, would take gigabytes.
        assert_no_lease_was_lost(stack)


def test_an_ending_that_keeps_failing_ends_with_a_reason(stack):
    stack.start(workers=0, coordinator={"lease": 60})
    handle = start(stack.client, max_tokens=1)
    for attempt in range(MAX_ENDINGS):
        claim = take(stack, "doomed")
        sync(stack, "doomed", *[] if attempt else [entry(claim, 0, "length")])
        assert stack.client.results.outcome(claim).result["samples"]
        stack.client.fleet.evict("doomed", crashed=False)
    stack.start_worker(engine=COLUMNS)
    with pytest.raises(RolloutFailed, match="could not be stored"):
        handle.result(60)


def test_a_stock_app_gets_a_large_record_whose_writer_died_before_it_published(stack, monkeypatch):
    stack.start(workers=0, coordinator={"lease": 60})
    results, ids = stack.client.results, list(range(200_000))
    with Celery(broker=stack.redis_url, backend=stack.redis_url, set_as_current=False) as app:
        sent = app.send_task("regatta.generate", kwargs={"prompt_token_ids": PROMPT}, queue="rollouts")
        claim = take(stack, "doomed")
        chunk = Chunk(0, ids, [-1.0] * len(ids), [], "0", 0, finish_reason="length")
        sync(stack, "doomed", Write(claim.task_id, claim.claim_id, 0, encode_chunks([chunk])))
        ending = results.outcome(claim)
        monkeypatch.setattr(results, "_announce", lambda _: None)

        def store_and_die():
            """Celery calls this while it waits, after its one look at the record."""
            if stack.client.tickets.record(sent.id)["status"] != "SUCCESS":
                results.store(sent.id, ending, claim.claim_id)
                stack.client.fleet.evict("doomed", crashed=False)

        assert sent.get(60, on_interval=store_and_die)["samples"][0]["token_ids"] == ids
    assert stack.redis.strlen(records.key(sent.id)) > CALL_BYTES


def test_a_stream_is_read_from_redis_at_its_readers_pace(paced):
    asked = LONG | {"prompt": PROMPT, "max_tokens": size(4000, 16_384), "stream": True, "return_token_ids": True}
    api = psutil.Process(paced.http.process.pid)
    sent_before, memory_before = paced.redis.info("stats")["total_net_output_bytes"], api.memory_info().rss
    with paced.http.stream("POST", "/v1/completions", json=asked | {"return_tokens_as_token_ids": True}) as reply:
        reply.extensions["network_stream"].get_extra_info("socket").setsockopt(
            socket.SOL_SOCKET, socket.SO_RCVBUF, 2**18
        )
        lines = (line for line in reply.iter_lines() if line.startswith("data: {"))
        choices = json.loads(next(lines)[6:])["choices"]
        until(lambda: paced.redis.pttl(f"regatta:log:{choices[0]['task_id']}") > 0, timeout=600, interval=0.2)
        log_bytes = paced.redis.memory_usage(f"regatta:log:{choices[0]['task_id']}", samples=0)
        # The worker and the archiver have each read the log once. The API has read what the sockets can hold.
        assert paced.redis.info("stats")["total_net_output_bytes"] - sent_before < 2.4 * log_bytes
        assert api.memory_info().rss - memory_before < 40 * 2**20
        tokens = [token for line in lines for one in json.loads(line[6:])["choices"] for token in one["token_ids"]]
    assert len(choices[0]["token_ids"]) + len(tokens) == 16 * asked["max_tokens"]
