"""The transitions in Redis, with this test in the index of the workers."""

import signal

import pytest

from orchestrator.errors import Overloaded, RecordLost
from orchestrator.ledger import records
from orchestrator.ledger.connection import FORMAT
from orchestrator.ledger.envelope import Envelope
from orchestrator.ledger.results import MAX_ENDINGS
from orchestrator.ledger.tickets import BATCH, ClaimLost
from tests.checks import start
from tests.ledger.playing import entry, pop, sync, take
from tests.scale.recipes import size
from tests.stack import Stack, until

MAX_QUEUED = size(10 * BATCH, 10_000)


@pytest.fixture(scope="module")
def _bare(tmp_path_factory, models):
    with Stack(tmp_path_factory.mktemp("bare"), models[0]) as stack:
        yield stack.start(workers=0, coordinator={"max_queued": MAX_QUEUED, "lease": 60})


@pytest.fixture
def bare(_bare):
    yield _bare
    for worker in _bare.client.status()["workers"]:
        _bare.client.fleet.evict(worker["id"], crashed=False)
    _bare.reset()


def test_a_write_that_is_repeated_is_saved_once(bare):
    handle = start(bare.client)
    claim = take(bare, "a")
    for index in (0, 0, 1, 1):
        assert sync(bare, "a", entry(claim, index)).lost == []
    handle.cancel()
    assert handle.result(30)["samples"][0]["token_ids"] == [0, 1]
    assert claim.claim_id in sync(bare, "a", entry(claim, 2)).lost


def test_an_ending_that_is_begun_again_under_one_claim_counts_once(bare):
    start(bare.client, max_tokens=1)
    claim = take(bare, "a")
    sync(bare, "a", entry(claim, 0, "length"))
    for _ in range(MAX_ENDINGS + 1):
        assert bare.client.results.outcome(claim).summary["tokens"] == 1


@pytest.mark.parametrize("caller_left_first", [False, True])
def test_a_delivered_record_outlives_its_ticket_so_that_the_task_cannot_end_again(bare, caller_left_first):
    handle, tickets, results = start(bare.client, max_tokens=1), bare.client.tickets, bare.client.results
    claim = take(bare, "a")
    sync(bare, "a", entry(claim, 0, "length"))
    if caller_left_first:
        tickets.delivered([handle.id], 60)
    results.store(handle.id, results.outcome(claim), claim.claim_id)
    if not caller_left_first:
        tickets.delivered([handle.id], 60)
    assert bare.redis.ttl(records.key(handle.id)) > 60
    tickets.release(claim)
    assert 0 < bare.redis.ttl(records.key(handle.id)) <= 60


def test_a_rollout_that_is_handed_back_lets_others_pass_and_waits_for_a_worker_that_restarts(bare):
    foreign, other = start(bare.client), start(bare.client)
    for claim in (take(bare, "a"), take(bare, "a")):
        sync(bare, "a", entry(claim, 0))
    bare.client.fleet.evict("a", crashed=False)
    assert not bare.client.tickets.hand_back(take(bare, "b"), "arithmetic")
    assert take(bare, "b").task_id == other.id
    assert not bare.client.tickets.hand_back(take(bare, "b"), "arithmetic")

    def after_a_long_wait():
        bare.redis.hincrby(f"regatta:ticket:{foreign.id}", "stranded", -3 * 60_000)
        return take(bare, "b")

    claim = after_a_long_wait()
    sync(bare, "b", entry(claim, 1))  # A new token begins the wait afresh.
    assert not bare.client.tickets.hand_back(claim, "arithmetic")
    assert bare.client.tickets.hand_back(after_a_long_wait(), "arithmetic")
    (sample,) = foreign.result(30)["samples"]
    assert (sample["token_ids"], sample["finish_reason"], sample["stop_reason"]) == ([0, 1], "abort", "arithmetic")


@pytest.mark.parametrize("drew", ["float32", None])
def test_a_rollout_has_the_arithmetic_of_the_worker_that_drew_its_first_token(bare, drew):
    start(bare.client)
    bare.client.tickets.release(take(bare, "a", compute_dtype="bfloat16"))
    claim = take(bare, "a", compute_dtype=drew)
    sync(bare, "a", entry(claim, 0))
    bare.client.tickets.release(claim)
    assert take(bare, "a", compute_dtype="float16").part.compute_dtype == drew


def test_a_write_after_a_hole_is_refused_and_the_rollout_requeued(bare):
    start(bare.client)
    claim = take(bare, "a")
    assert claim.claim_id in sync(bare, "a", entry(claim, 1)).lost
    assert take(bare, "a").log_length == 0


def test_a_fenced_worker_can_write_nothing_even_after_it_joins_again(bare):
    start(bare.client)
    stale = take(bare, "a")
    sync(bare, "a", entry(stale, 0))
    bare.client.fleet.evict("a", crashed=True)
    assert sync(bare, "a", entry(stale, 1)).status == "fenced"
    fresh = take(bare, "a")
    assert sync(bare, "a", entry(stale, 1)).lost == [stale.claim_id]
    with pytest.raises(ClaimLost):
        bare.client.tickets.finish(stale, {"from": "stale"})
    bare.client.tickets.release(stale)
    assert (fresh.log_length, bare.client.tickets.finish(fresh, {"from": "fresh"})["result"]) == (1, {"from": "fresh"})
    bare.client.tickets.release(fresh)


def test_a_message_lost_with_its_consumer_is_sent_again_and_runs_once(bare):
    handle = start(bare.client)
    sync(bare, "b", join=True)
    message = pop(bare, "b")
    assert take(bare, "a").task_id == handle.id
    assert bare.client.tickets.claim(Envelope.open(message), "b") == "dropped"


def test_a_message_that_is_resent_while_its_consumer_claims_it_runs_once(bare):
    first = start(bare.client)
    sync(bare, "a", join=True)
    message = pop(bare, "a")
    until(lambda: not bare.redis.exists("regatta:offers"))
    assert bare.client.tickets.claim(Envelope.open(message), "a").task_id == first.id
    second = start(bare.client)
    assert take(bare, "b").task_id == second.id


def test_only_crashes_without_progress_count_against_a_rollout(bare):
    start(bare.client)
    isolated = []
    for crashed in [True, False, True, None, True, True]:
        claim = take(bare, "a")
        isolated.append(claim.part.needs_isolation)
        if crashed is None:
            sync(bare, "a", entry(claim, 0))
        bare.client.fleet.evict("a", crashed=bool(crashed))
    assert [*isolated, take(bare, "a").part.needs_isolation] == [False, False, False, True, False, False, True]


def test_aborted_rollouts_without_tokens_get_their_records_in_batches(bare):
    client, begun = bare.client, start(bare.client)
    sync(bare, "a", entry(take(bare, "a"), 0))
    queued = [start(client, prompt=[index % 200 + 1], n=2) for index in range(BATCH + 1)]
    ids, still_open = [handle.id for handle in (begun, *queued)], start(client)
    bare.coordinator.send_signal(signal.SIGSTOP)
    try:
        client.tickets.abort(ids)
        client.results.settle_tokenless([*ids, still_open.id])
        assert [client.tickets.record(one.id)["status"] for one in (begun, still_open)] == ["STARTED", "PENDING"]
        for index, handle in enumerate(queued):
            result = client.tickets.record(handle.id)["result"]
            assert result["prompt_token_ids"] == [index % 200 + 1]
            assert [(one["token_ids"], one["finish_reason"]) for one in result["samples"]] == [([], "abort")] * 2
    finally:
        bare.coordinator.send_signal(signal.SIGCONT)
    assert begun.result(30)["samples"][0]["token_ids"] == [0]


def test_the_queue_is_bounded_and_control_passes_it(bare):
    client = bare.client
    handles = [start(client, max_tokens=1) for _ in range(MAX_QUEUED)]
    with pytest.raises(Overloaded):
        start(client)
    assert client.pause("keep")["paused"] and client.status()["queued"] == MAX_QUEUED
    assert client.pause("abort")["aborted"] == MAX_QUEUED
    assert client.status()["queued"] == 0
    assert {handle.result(120)["samples"][0]["finish_reason"] for handle in handles[::50]} == {"abort"}


def test_records_expire_and_rollouts_have_a_deadline(stack):
    stack.start(workers=0, coordinator={"rollout_timeout": 0.3, "result_ttl": 1})
    handle = start(stack.client)
    (sample,) = handle.result(60)["samples"]
    assert (sample["finish_reason"], sample["stop_reason"]) == ("abort", "timeout")
    until(lambda: not stack.redis.keys(f"*{handle.id}*"))
    with pytest.raises(RecordLost):
        handle.watch().result(30)


def test_data_from_a_newer_release_is_left_alone(stack):
    stack.redis.hset("regatta:config", "format", FORMAT + 1)
    coordinator = stack.start_coordinator()
    assert coordinator.wait(60) == 1
    assert f"format {FORMAT + 1}" in coordinator.log()
    assert stack.redis.hgetall("regatta:config") == {"format": str(FORMAT + 1)}


def test_a_restart_of_redis_voids_every_claim(stack):
    stack.start(workers=0, coordinator={"lease": 60})
    handle = start(stack.client)
    old = take(stack, "a holder whose last writes may be lost")
    stack.redis_server.destroy()
    stack.start_redis()
    until(lambda: stack.client.status()["queued"] == 1, timeout=30)
    with pytest.raises(ClaimLost):
        stack.client.tickets.finish(old, {})
    assert take(stack, "b").task_id == handle.id
