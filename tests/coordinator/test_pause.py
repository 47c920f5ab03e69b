"""Pause, resume and abort."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator.client.pausing import PauseCount
from orchestrator.errors import DeadlineExceeded, Overtaken
from orchestrator.protocol import operations
from tests.checks import PROMPT, await_progress, largest_gap, start, without_id
from tests.logs import log_of
from tests.stack import until


def endings(handle):
    return {sample["finish_reason"] for sample in handle.result(60)["samples"]}


def is_held(client, handle):
    """After a round of control, which every engine has answered, it has still saved nothing."""
    client.abort([])
    client.pause("wait")
    return client.operation(handle.id)["state"] == "PENDING" and not log_of(client, handle.id)


def test_abort_ends_running_and_queued_rollouts_with_the_tokens_they_have(fleet):
    client = fleet.client
    whole = client.generate(PROMPT, n=16, max_tokens=400, ignore_eos=True, seed=3)
    fleet.steer("slow")
    running = start(client, n=16, seed=3)
    await_progress(client, running)
    queued = start(client)
    paused = client.pause()
    assert (paused["aborted"], fleet.total("running"), fleet.total("kv_blocks_used")) == (2, 0, 0)
    assert endings(running) == endings(queued) == {"abort"}
    for cut, full in zip(running.result()["samples"], whole["samples"], strict=True):
        assert 0 < len(cut["token_ids"]) < 400
        assert cut["token_ids"] == full["token_ids"][: len(cut["token_ids"])]
    assert queued.result()["samples"][0]["token_ids"] == []


def test_keep_freezes_rollouts_and_resume_finishes_them_unchanged(fleet):
    client = fleet.client
    whole = client.generate(PROMPT, n=2, max_tokens=400, ignore_eos=True, seed=4)
    fleet.steer("slow")
    handle = start(client, n=2, seed=4)
    await_progress(client, handle)
    client.pause("keep")
    saved = log_of(client, handle.id)
    fleet.steer("slow", on=False)
    assert client.pause("wait")["pause_mode"] == "keep"
    assert log_of(client, handle.id) == saved
    assert [worker["state"] for worker in client.status()["workers"]] == ["paused"]
    client.resume()
    assert without_id(handle.result(60)) == without_id(whole)


def test_wait_finishes_what_has_begun_and_holds_the_rest(fleet):
    client = fleet.client
    fleet.steer("slow")
    begun = start(client, n=20, max_tokens=100)  # Four of these samples wait for a slot.
    await_progress(client, begun)
    later = start(client, max_tokens=1)
    pause = client.submit(operations.PAUSE, {"mode": "wait"})
    until(lambda: client.status()["workers"][0]["state"] == "draining")
    fleet.steer("slow", on=False)
    assert [worker["outcome"] for worker in pause.result(60)["workers"]] == ["paused"]
    assert client.operation(begun.id)["state"] == "SUCCESS"
    assert endings(begun) == {"length"}
    assert is_held(client, later)
    client.resume()
    assert endings(later) == {"length"}


@pytest.mark.parametrize("mode", ["abort", "keep", "wait"])
def test_later_rollouts_are_held_in_every_mode(fleet, mode):
    client = fleet.client
    done = start(client, max_tokens=1)
    done.result(60)
    assert client.abort([done.id, "unknown"])["aborted"] == 0
    assert client.pause(mode)["paused"] and client.pause(mode)["paused"]
    held = start(client, max_tokens=1)
    until(lambda: client.status()["queued"] == 1)
    assert is_held(client, held)
    assert not client.resume()["paused"] and not client.resume()["paused"]
    assert endings(held) == {"length"}


@pytest.fixture
def draining(fleet):
    fleet.steer("slow")
    rollout = start(fleet.client, max_tokens=500)
    await_progress(fleet.client, rollout)
    pause = fleet.client.submit(operations.PAUSE, {"mode": "wait"})
    until(lambda: fleet.client.status()["paused"])
    return rollout, pause


def test_an_abort_cuts_a_wait_short(fleet, draining):
    rollout, pause = draining
    fleet.client.abort(abort_all=True)
    assert not pause.result(60)["overtaken"]
    assert endings(rollout) == {"abort"}


def test_a_wait_that_another_pause_overtakes_says_so(fleet, draining):
    fleet.client.pause("abort")
    assert draining[1].result(60)["overtaken"]


def test_a_wait_that_a_resume_overtakes_says_so(fleet, draining):
    fleet.client.resume()
    with pytest.raises(Overtaken):
        draining[1].result(60)


def test_a_wait_that_runs_out_of_time_says_that_it_took_effect(fleet, draining):
    fleet.steer("hold_step")
    handle = fleet.client.submit(operations.PAUSE, {"mode": "wait", "timeout": 1.5})
    with pytest.raises(DeadlineExceeded, match="took effect"):
        handle.result()
    assert fleet.client.operation(handle.id)["took_effect"]


def test_operations_sent_without_waiting_end_in_the_last_ones_state(fleet):
    for last in (operations.PAUSE, operations.RESUME) * 3:
        handles = [fleet.client.submit(name) for name in (operations.PAUSE, operations.RESUME) * 5]
        handles.append(fleet.client.submit(last))
        for handle in handles:
            handle.watch().result(60)
        assert fleet.client.status()["paused"] == (last == operations.PAUSE)


def test_an_update_and_a_resume_at_once_behind_a_backlog(fleet, models):
    client = fleet.client
    folders = {client.status()["version"]: models[0], "raced": models[1]}
    fleet.steer("slow")
    handles = [start(client, n=4, max_tokens=60, seed=seed) for seed in range(12)]
    await_progress(client, handles[0])
    client.pause("keep")
    fleet.steer("slow", on=False)
    with ThreadPoolExecutor() as pool:
        update, resume = pool.submit(client.update_weights, models[1], "raced"), pool.submit(client.resume)
    assert update.result()["changed"] and not resume.result()["paused"]
    assert max(largest_gap(handle.result(60), folders) for handle in handles) < 1e-3


def test_abort_by_alias_is_exact_and_the_alias_can_be_reused(fleet):
    client = fleet.client
    client.pause("keep")
    r1, r10 = start(client, max_tokens=1, alias="r1"), start(client, max_tokens=1, alias="r10")
    assert client.abort(["r1"])["req_ids"] == [r1.id]
    again = start(client, max_tokens=1, alias="r1")
    client.resume()
    assert [endings(handle) for handle in (r1, r10, again)] == [{"abort"}, {"length"}, {"length"}]


def test_aborting_a_frozen_rollout_frees_its_blocks(fleet):
    fleet.steer("slow")
    handle = start(fleet.client)
    await_progress(fleet.client, handle)
    fleet.client.pause("keep")
    assert fleet.total("kv_blocks_used") > 0
    assert handle.cancel()
    until(lambda: fleet.total("kv_blocks_used") == 0)
    assert endings(handle) == {"abort"}


def test_a_block_that_begins_before_the_last_ones_resume_still_resumes(fleet):
    count = PauseCount(fleet.client)
    count.enter(mode="keep").result(60)
    fleet.coordinator.send_signal(signal.SIGSTOP)
    try:
        count.leave()
        count.enter(mode="keep")
    finally:
        fleet.coordinator.send_signal(signal.SIGCONT)
    assert not count.leave().result(60)["paused"]
