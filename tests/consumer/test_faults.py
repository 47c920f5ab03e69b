"""Two workers, of which one dies, freezes or refuses."""

import signal

import pytest

from orchestrator.errors import RolloutFailed, UpdateRefused
from orchestrator.ledger.watcher import Follower
from orchestrator.protocol import operations
from tests.checks import PROMPT, await_progress, labels, largest_gap, start, without_id
from tests.engines import POISON
from tests.ledger.playing import holders
from tests.logs import samples_in
from tests.stack import Stack, until


@pytest.fixture(scope="module")
def _pair(tmp_path_factory, models):
    with Stack(tmp_path_factory.mktemp("pair"), models[0]) as stack:
        yield stack.start(workers=2, coordinator={"lease": 2}, max_num_seqs=8)


@pytest.fixture
def pair(_pair, models):
    _pair.await_workers(2)
    _pair.client.update_weights(models[0])
    yield _pair
    _pair.reset()


def busy_worker(stack, handle):
    await_progress(stack.client, handle)
    (holder,) = holders(stack, handle.id).values()
    return next(worker for worker in stack.client.status()["workers"] if worker["id"] == holder)


def test_work_spreads_evenly_and_no_worker_takes_more_than_it_has_room_for(pair):
    def spreads():
        pair.client.pause()
        until(lambda: pair.total("running") == 0)
        for _ in range(4):
            start(pair.client, n=2, max_tokens=500)
        pair.client.resume()
        until(lambda: pair.total("running") == 8)
        return all(2 <= worker["running"] <= 6 for worker in pair.client.status()["workers"])

    pair.steer("slow")
    assert spreads() or spreads()  # A worker that has no core for a twentieth of a second rightly gets nothing.
    for _ in range(10):
        start(pair.client, n=2, max_tokens=500)
    until(lambda: pair.total("running") == 16 and pair.client.status()["queued"] == 6)
    assert pair.total("waiting") == 0


def test_a_session_stays_with_its_worker_until_that_is_full(pair):
    def turn(**fields):
        handle = start(pair.client, max_tokens=500, session_id="one \u2603 session", **fields)
        return handle, busy_worker(pair, handle)["id"]

    pair.steer("slow")
    turns = [turn(n=2) for _ in range(4)]
    assert len({worker for _, worker in turns}) == 1
    _, next_worker = turn()
    assert next_worker != turns[0][1]
    assert all(pair.client.tickets.record(handle.id)["status"] == "STARTED" for handle, _ in turns)


def test_a_worker_that_cannot_stage_fails_the_update_for_all(pair, models):
    client, old = pair.client, pair.client.status()["version"]
    pair.steer("refuse_load", workers=pair.workers[:1])
    with pytest.raises(UpdateRefused, match="told to refuse"):
        client.update_weights(models[1], "refused")
    assert "refused" in [worker["outcome"] for worker in client.operations(1)[0]["workers"]]
    assert {client.status()["version"], *(worker["version"] for worker in client.status()["workers"])} == {old}
    pair.steer("refuse_load", on=False)
    assert [worker["outcome"] for worker in client.update_weights(models[1], "refused")["workers"]] == ["swapped"] * 2


def test_a_step_longer_than_the_lease_is_not_taken_for_death(pair):
    pair.steer("slow")
    handle = start(pair.client)
    worker = busy_worker(pair, handle)
    pair.steer("hold_step")
    first = pair.redis.zscore("regatta:leases", worker["id"])
    until(lambda: pair.redis.zscore("regatta:leases", worker["id"]) > first + 2500)
    assert list(holders(pair, handle.id).values()) == [worker["id"]]


@pytest.mark.parametrize("part", ["engine", "consumer"])
def test_a_frozen_worker_is_fenced_and_cannot_write_when_it_wakes(pair, models, part):
    client, old = pair.client, pair.client.status()["version"]
    pair.steer("slow")
    handle = start(client)
    worker = busy_worker(pair, handle)
    consumer = pair.consumer_of(worker)
    send = consumer.send_signal if part == "consumer" else lambda number: pair.signal_engine(worker, number)
    send(signal.SIGSTOP)
    try:
        update = client.update_weights(models[1])
        pair.steer("slow", on=False, workers=[other for other in pair.workers if other is not consumer])
        result = handle.result(60)
        record = pair.redis.get(f"celery-task-meta-{handle.id}")
    finally:
        send(signal.SIGCONT)
    if part == "engine":
        assert {"id": worker["id"], "outcome": "fenced"} in update["workers"]
    assert labels(result["samples"][0]) == [old, update["version"]]
    assert largest_gap(result, {old: models[0], update["version"]: models[1]}) < 1e-3
    assert {worker["version"] for worker in pair.await_workers(2)} == {update["version"]}
    until(lambda: pair.total("running") == 0)
    assert pair.redis.get(f"celery-task-meta-{handle.id}") == record


@pytest.mark.parametrize("fault", ["kill engine", "kill consumer", "terminate consumer"])
def test_another_worker_continues_a_rollout_with_no_gap_and_no_repeat(pair, fault):
    client = pair.client
    undisturbed = client.generate(PROMPT, n=2, max_tokens=400, ignore_eos=True, seed=9)
    pair.steer("slow")
    handle, streamed = start(client, n=2, seed=9, stream=True), []
    ended = handle.watch(Follower(streamed.extend))
    worker = busy_worker(pair, handle)
    consumer, drawn = pair.consumer_of(worker), client.status()["generated_tokens"]
    if fault == "kill engine":
        pair.signal_engine(worker)
    elif fault == "kill consumer":
        consumer.kill()
    else:
        assert consumer.stop() == 0
        assert "Traceback" not in consumer.log()
    until(lambda: worker["id"] not in [alive["id"] for alive in client.status()["workers"]])
    pair.steer("slow", on=False)
    ended.result(60)
    assert without_id(handle.result(60)) == without_id(undisturbed)
    assert samples_in(streamed, 2) == undisturbed["samples"]
    assert client.status()["generated_tokens"] - drawn < 800  # It went on from the saved tokens.
    if fault != "kill engine":
        pair.start_worker(max_num_seqs=8)


def test_a_wait_pause_finishes_a_dead_workers_rollout_and_its_successor_respects_the_pause(pair, models):
    client = pair.client
    pair.steer("slow")
    begun = start(client, max_tokens=500)
    worker = busy_worker(pair, begun)
    pause = client.submit(operations.PAUSE, {"mode": "wait"})
    until(lambda: client.status()["paused"])
    held = start(client, max_tokens=2)
    pair.signal_engine(worker)
    pair.steer("slow", on=False)
    pause.result(60)
    assert client.operation(begun.id)["result"]["samples"][0]["finish_reason"] == "length"
    version = client.update_weights(models[2])["version"]
    assert {(worker["state"], worker["version"]) for worker in pair.await_workers(2)} == {("paused", version)}
    assert client.operation(held.id)["state"] == "PENDING"


def test_a_rollout_that_keeps_killing_engines_fails_and_its_batchmates_do_not(pair):
    client = pair.client
    pair.steer("slow")
    batchmates = [start(client, max_tokens=150, seed=seed) for seed in range(4)]
    await_progress(client, *batchmates)
    poison = start(client, cache_salt=POISON)
    until(lambda: any("told to raise" in worker.log() for worker in pair.workers))
    pair.steer("slow", on=False)
    with pytest.raises(RolloutFailed):
        poison.result(200)
    assert [len(handle.result(100)["samples"][0]["token_ids"]) for handle in batchmates] == [150] * 4
