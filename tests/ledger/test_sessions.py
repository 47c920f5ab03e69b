"""Offers of a session's rollouts to the worker that served it last, with this test in the place of the workers."""

import signal

import pytest

from orchestrator.errors import Overloaded
from orchestrator.ledger.envelope import Envelope
from orchestrator.ledger.tickets import Claim, accepted_list, offers_to
from orchestrator.protocol.operations import ROLLOUTS
from tests.checks import start
from tests.ledger.playing import sync
from tests.stack import Stack

MAX_OFFERS, MAX_SESSIONS, MAX_QUEUED = 32, 65_536, 40
OFFERS, SESSIONS, USES = "regatta:offers", "regatta:sessions", "regatta:session_uses"
LAST = 2**53


@pytest.fixture(scope="module")
def _leaderless(tmp_path_factory, models):
    with Stack(tmp_path_factory.mktemp("sessions"), models[0]) as stack:
        yield stack.start(workers=0, coordinator={"max_queued": MAX_QUEUED, "lease": 600})


@pytest.fixture
def fleet(_leaderless):
    """Worker `home` has served session `s`. The coordinator is frozen, and only a sync can end an offer."""
    stack = _leaderless
    stack.coordinator.send_signal(signal.SIGSTOP)
    for worker in ("home", "other"):
        sync(stack, worker, join=True)
    first = start(stack.client, session_id="s")
    assert pop(stack, "home") == first.id
    yield stack
    stack.coordinator.send_signal(signal.SIGCONT)
    for worker in ("home", "other"):
        stack.client.fleet.evict(worker, crashed=False)
    stack.reset()
    assert not stack.redis.exists(OFFERS, offers_to("home"), offers_to("other"), accepted_list(ROLLOUTS))
    assert int(stack.redis.get("regatta:queued_bytes")) == 0
    stack.redis.delete(SESSIONS, USES)


def pop(stack, worker):
    """Read as a worker does. Returns the id of the rollout that it gets, or why it gets none."""
    message = stack.redis.rpop(offers_to(worker)) or stack.client.tickets.pop(worker, [ROLLOUTS], {})
    claim = stack.client.tickets.claim(Envelope.open(message), worker) if message else "empty"
    return claim.task_id if isinstance(claim, Claim) else claim


def offered(stack, count=1):
    handles = [start(stack.client, session_id="s") for _ in range(count)]
    assert [pop(stack, "other") for _ in handles] == ["dropped"] * count
    return handles


def end_offers(stack):
    stack.redis.zadd(OFFERS, {one: place for place, one in enumerate(stack.redis.zrange(OFFERS, 0, -1))})
    sync(stack, "other")


def test_a_session_waits_its_turn_and_then_goes_to_its_worker(fleet):
    before, turn, after = (start(fleet.client, session_id=name) for name in (None, "s", "another"))
    assert [pop(fleet, "other") for _ in range(4)] == [before.id, "dropped", after.id, "empty"]
    fleet.client.tickets.resend_lost([], at_once=True)
    assert (fleet.client.status()["queued"], fleet.client.tickets.record(turn.id)["status"]) == (1, "PENDING")
    assert pop(fleet, "home") == turn.id
    assert fleet.client.status()["queued"] == 0


def test_an_offer_that_is_not_taken_goes_to_anyone_and_the_session_moves(fleet):
    (turn,), later = offered(fleet), start(fleet.client)
    end_offers(fleet)
    assert [pop(fleet, "other"), pop(fleet, "home")] == [turn.id, later.id]
    following = start(fleet.client, session_id="s")
    assert [pop(fleet, "home"), pop(fleet, "other")] == ["dropped", following.id]


def test_an_offer_that_a_frozen_consumer_popped_runs_once(fleet):
    (turn,) = offered(fleet)
    message = fleet.redis.rpop(offers_to("home"))
    end_offers(fleet)
    assert pop(fleet, "other") == turn.id
    assert fleet.client.tickets.claim(Envelope.open(message), "home") == "dropped"


def test_nothing_is_offered_to_a_worker_whose_lease_has_run_out(fleet):
    fleet.redis.zadd("regatta:leases", {"home": 0})
    turn = start(fleet.client, session_id="s")
    assert pop(fleet, "other") == turn.id


def test_a_worker_has_few_offers_and_they_count_as_queued(fleet):
    offered(fleet, MAX_OFFERS)
    rest = [start(fleet.client, session_id="s") for _ in range(MAX_QUEUED - MAX_OFFERS)]
    with pytest.raises(Overloaded):
        start(fleet.client)
    assert pop(fleet, "other") == rest[0].id


def test_a_rollout_on_offer_can_be_aborted(fleet):
    (turn,) = offered(fleet)
    assert fleet.client.tickets.abort([turn.id]) == ([turn.id], 0)
    assert (pop(fleet, "home"), fleet.client.status()["queued"]) == ("empty", 0)


@pytest.mark.parametrize(("key", "field"), [("regatta:state", "admits"), ("regatta:lines", "admits\n")])
def test_a_pause_of_the_fleet_or_the_policy_holds_a_rollout_on_offer(fleet, key, field):
    offered(fleet)
    before = fleet.redis.hget(key, field)
    fleet.redis.hset(key, field, "none")
    answer = pop(fleet, "home")
    fleet.redis.hset(key, field, before) if before else fleet.redis.hdel(key, field)
    assert answer in ("returned", "dropped")
    assert (fleet.client.status()["queued"], fleet.redis.exists(OFFERS)) == (1, 0)


def test_few_sessions_are_remembered_and_not_for_long(fleet):
    def serve(session):
        handle = start(fleet.client, session_id=session)
        assert pop(fleet, "home") == handle.id
        return fleet.redis.hlen(SESSIONS), fleet.redis.zcard(USES)

    fleet.redis.zincrby(USES, -3_601_000, fleet.redis.zrange(USES, 0, 0)[0])
    assert serve("new") == (1, 1)
    others = dict.fromkeys(range(MAX_SESSIONS - 1), LAST)
    fleet.redis.hset(SESSIONS, mapping=others)
    fleet.redis.zadd(USES, others)
    assert serve("newer") == (MAX_SESSIONS, MAX_SESSIONS)
    assert all(0 < fleet.redis.ttl(key) <= 3600 for key in (SESSIONS, USES))
