"""The order of rollouts and their parts in Redis, with this test in the place of the workers."""

import pytest
from celery import Celery

from orchestrator.errors import InvalidRequest
from orchestrator.ledger.envelope import Envelope
from orchestrator.ledger.fleet import GivenBack, Write
from orchestrator.ledger.tickets import ClaimLost
from tests.checks import PROMPT, start
from tests.engine.chunks import Chunk
from tests.ledger.playing import holders, pop, sync, take
from tests.logs import encode_chunks
from tests.stack import Stack, until
from tests.tiny import write_tiny_adapter


@pytest.fixture(scope="module")
def _bare(tmp_path_factory, models):
    with Stack(tmp_path_factory.mktemp("placement"), models[0]) as stack:
        stack.start(coordinator={"lease": 60}, engine="benchmarks.gpu_pace:ColumnEngine")
        stack.client.update_weights(write_tiny_adapter(stack.folder / "adapter", models[0], 0), policy="other")
        stack.workers[0].stop()
        yield stack


@pytest.fixture
def bare(_bare):
    yield _bare
    for worker in _bare.client.status()["workers"]:
        _bare.client.fleet.evict(worker["id"], crashed=False)
    _bare.client.abort(abort_all=True)
    until(lambda: not _bare.redis.keys("regatta:ticket:*"))
    assert not _bare.redis.keys("regatta:subqueue*") + _bare.redis.keys("regatta:held:*")
    assert not [name for name in _bare.redis.hkeys("regatta:ordering") if ":" in name]
    _bare.redis.delete("regatta:ordering", "regatta:lengths", "regatta:length_uses")


def draw(claim, tokens, *, index=0, ends=True, masks=None):
    chunks = [
        Chunk(sample, tokens, [-1.0] * len(tokens), [], "0", 0, finish_reason="length" if ends else None)
        for sample in claim.part.samples
    ]
    return Write(claim.task_id, claim.claim_id, claim.log_length + index, encode_chunks(chunks), masks)


def end(stack, claim):
    """Do what a consumer does with a part that its engine has finished. Return whether that ended the task."""
    try:
        return stack.client.results.store(claim.task_id, stack.client.results.outcome(claim), claim.claim_id)
    except ClaimLost:
        return False
    finally:
        stack.client.tickets.release(claim)


def order_of(stack, handles, **options):
    ids = [handle.id for handle in handles]
    return [ids.index(take(stack, "a", **options).task_id) for _ in ids]


def split(stack, **sampling):
    """Return a rollout of five samples, and the claims of two workers that have two and three of them."""
    sync(stack, "b", join=True, room=3)
    handle = start(stack.client, n=5, **sampling)
    first = take(stack, "a", room=2, compute_dtype="float32")
    assert (stack.client.status()["queued"], stack.client.tickets.record(handle.id)["status"]) == (1, "STARTED")
    second = take(stack, "b", room=3, compute_dtype="bfloat16")
    assert (first.part.samples, second.part.samples, stack.client.status()["queued"]) == ([0, 1], [2, 3, 4], 0)
    return handle, first, second


def test_lower_priorities_start_first_even_before_rollouts_that_lost_their_worker(bare):
    handles = [start(bare.client)]
    take(bare, "gone")
    bare.client.fleet.evict("gone", crashed=False)
    handles += [start(bare.client, priority=priority) for priority in (2**63 - 1, 0, -1, 5, -1, -(2**63))]
    assert bare.client.status()["queued"] == 7
    assert order_of(bare, handles) == [6, 3, 5, 0, 2, 4, 1]


def test_a_stock_app_gives_a_priority_as_a_keyword_or_with_its_message(bare):
    def send(keyword, of_message):
        arguments = {"prompt_token_ids": PROMPT, "priority": keyword}
        return app.send_task("regatta.generate", kwargs=arguments, queue="rollouts", priority=of_message)

    with Celery(broker=bare.redis_url, set_as_current=False) as app:
        sent = [send(None, 2), send(None, None), send(None, 1), send(-1, 9)]
    until(lambda: bare.redis.zcard("regatta:queued:rollouts") == 4)
    assert order_of(bare, sent) == [3, 1, 2, 0]


def test_the_policy_with_the_fewest_sequences_goes_next_and_equal_ones_take_turns(bare):
    handles = [start(bare.client, policy=policy) for policy in [None] * 4 + ["other"] * 4]
    assert [take(bare, "a", {"0:": 8}).task_id for _ in range(2)] == [one.id for one in handles[4:6]]
    assert order_of(bare, handles[:4] + handles[6:]) == [0, 4, 1, 5, 2, 3]


def test_a_rollout_that_has_long_been_outranked_gets_a_turn_at_the_priority_that_it_passes(bare):
    patient, urgent = start(bare.client, priority=9), [start(bare.client, priority=-1) for _ in range(10)]
    assert order_of(bare, urgent[:9]) == list(range(9))
    bare.redis.hincrby("regatta:ordering", "outranked_since", -5000)
    claim = take(bare, "a")
    assert (claim.task_id, claim.part.priority, take(bare, "a").task_id) == (patient.id, -1, urgent[9].id)


def test_prompts_that_ran_long_start_first_but_pass_only_their_contemporaries(bare):
    for token, length in ((1, 2), (2, 400), (3, 60)):
        start(bare.client, prompt=[token])
        claim = take(bare, "a")
        sync(bare, "a", draw(claim, [7] * length))
        assert end(bare, claim)
    handles = [start(bare.client, prompt=[2], cache_salt="own")]
    handles += [start(bare.client, prompt=[token]) for token in (1, 3, 2)]
    bare.redis.hincrby("regatta:ordering", "place", 60 * 10**6)
    handles.append(start(bare.client, prompt=[2]))
    assert order_of(bare, handles) == [3, 2, 0, 1, 4]


def test_the_memory_of_lengths_is_bounded(bare):
    full = dict.fromkeys(range(65_536), 0)
    bare.redis.hset("regatta:lengths", mapping=full)
    bare.redis.zadd("regatta:length_uses", full)
    start(bare.client)
    claim = take(bare, "a")
    sync(bare, "a", draw(claim, [7, 7]))
    assert end(bare, claim)
    assert (bare.redis.hlen("regatta:lengths"), bare.redis.exists("regatta:length_uses")) == (65_536, 1)
    assert not bare.redis.hexists("regatta:lengths", 0)


def test_a_group_stays_whole_if_a_peer_has_room_for_it_or_nobody_would_start_the_rest(bare):
    start(bare.client, n=4)
    assert len(take(bare, "a", room=1).part.samples) == 4
    sync(bare, "b", join=True, room=4)
    start(bare.client, n=4)
    assert bare.client.tickets.claim(Envelope.open(pop(bare, "a")), "a", room=1) == "returned"
    assert len(take(bare, "b", room=4).part.samples) == 4


def test_the_last_part_ends_the_task_with_every_sample(bare):
    handle, first, second = split(bare)
    assert second.part.compute_dtype == "float32"
    for _ in range(2):  # A reply may be lost.
        assert sync(bare, "a", draw(first, [1], ends=False)).lost == sync(bare, "b", draw(second, [2])).lost == []
    assert not end(bare, second)
    sync(bare, "a", draw(first, [3], index=1))
    assert end(bare, first)
    assert [sample["token_ids"] for sample in handle.result(30)["samples"]] == [[1, 3]] * 2 + [[2]] * 3


def test_a_dead_worker_loses_only_its_own_part(bare):
    handle, first, second = split(bare)
    sync(bare, "a", draw(first, [1], ends=False))
    bare.client.fleet.evict("a", crashed=True)
    assert sync(bare, "b", draw(second, [2])).lost == [] and not end(bare, second)
    third = take(bare, "a")
    assert (third.part.samples, third.part.is_blank) == ([0, 1], False)
    assert sync(bare, "a", draw(first, [9], index=1), draw(third, [3])).lost == [first.claim_id]
    assert not end(bare, first) and end(bare, third)
    assert [sample["token_ids"] for sample in handle.result(30)["samples"]] == [[1, 3]] * 2 + [[2]] * 3


def test_samples_are_given_back_once_and_a_crowded_worker_learns_who_wants_them(bare):
    handle, first, second = split(bare)
    given = [GivenBack(handle.id, second.claim_id, [3, 4], True)]
    sync(bare, "idle", join=True, room=8)
    assert [(slots, peer.id) for slots, peer in sync(bare, "b", crowded=0).demand.peers] == [(8, "idle")]
    assert sync(bare, "b", draw(second, [2], ends=False), given_back=given, crowded=0).demand == (["0:"], [])
    third = take(bare, "idle", room=8)
    sync(bare, "b", given_back=given)
    assert (third.part.samples, third.part.is_blank, pop(bare, "idle")) == ([3, 4], True, None)
    assert len({claim.part.number for claim in (first, second, third)}) == 3


@pytest.mark.parametrize("cause", ["abort", "masks", "refusal"])
def test_what_ends_a_rollout_voids_every_part(bare, cause):
    handle, first, second = split(bare)
    sync(bare, "a", draw(first, [1], ends=False, masks=(10, 6)))
    if cause == "refusal":
        bare.client.tickets.finish(second, InvalidRequest("no"))
        bare.client.tickets.release(second)
        with pytest.raises(InvalidRequest):
            handle.result(30)
    else:
        sync(bare, "b", draw(second, [2], ends=False, masks=(10, 5 if cause == "masks" else 4)))
        handle.cancel()
        endings = [(one["token_ids"], one["stop_reason"]) for one in handle.result(30)["samples"]]
        assert endings == [([token], "sampling_mask" if cause == "masks" else None) for token in (1, 1, 2, 2, 2)]
    assert first.claim_id in sync(bare, "a").lost and not holders(bare, handle.id)


def test_a_rollout_that_kills_engines_is_isolated_whole(bare):
    handle, *_ = split(bare)
    for worker in "ab":
        bare.client.fleet.evict(worker, crashed=True)
    sync(bare, "b", join=True, room=3)
    claim = take(bare, "a", room=2)
    assert (claim.task_id, claim.part.needs_isolation, claim.part.samples) == (handle.id, True, [0, 1, 2, 3, 4])
