"""A fleet whose only worker is short of KV blocks, raises, or is stopped."""

import signal

import pytest

from tests.checks import await_progress, start
from tests.stack import Stack, until


@pytest.fixture(scope="module")
def starved(tmp_path_factory, models):
    with Stack(tmp_path_factory.mktemp("starved"), models[0]) as stack:
        stack.start(max_num_seqs=6, num_kv_blocks=24, block_size=4, max_num_batched_tokens=16, step_timeout=3)
        stack.http = stack.start_api()
        yield stack


def test_a_starved_pool_gives_the_results_of_a_roomy_one(fleet, starved):
    def run(client):
        asked = [{"prompt": list(range(3, 10 + 5 * i)), "n": 1 + 2 * i, "seed": i} for i in range(5)]
        handles = [start(client, max_tokens=50, **arguments) for arguments in asked]
        return [[(s["token_ids"], s["logprobs"]) for s in handle.result(60)["samples"]] for handle in handles]

    assert run(starved.client) == run(fleet.client)
    (worker,) = starved.client.status()["workers"]
    assert worker["preemptions"] > 0
    assert worker["peak_running"] <= 6 and worker["kv_blocks_used"] == 0


def test_a_worker_reports_the_limits_that_it_was_given_or_that_its_back_end_chose(fleet, starved):
    workers = [stack.client.status()["workers"][0] for stack in (starved, fleet)]
    assert [(one["max_num_seqs"], one["max_num_batched_tokens"]) for one in workers] == [(6, 16), (16, 512)]


@pytest.mark.parametrize("fault", ["raise", "hold_step", "stopped"])
def test_an_engine_that_raises_or_hangs_fails_the_health_check_and_its_rollout_is_answered(starved, fault):
    assert starved.http.get("/health").status_code == 200
    starved.steer("slow")
    handle = start(starved.client, max_tokens=90)
    await_progress(starved.client, handle)
    if fault == "stopped":
        starved.signal_engine(starved.await_workers(1)[0], signal.SIGSTOP)
    else:
        starved.steer(fault)
    sick = until(lambda: (reply := starved.http.get("/health")).status_code == 503 and reply)
    assert "engine" in sick.text
    starved.reset_faults()
    assert len(handle.result(120)["samples"][0]["token_ids"]) == 90
    assert starved.http.get("/health").status_code == 200


def test_an_orderly_shutdown_exits_0_without_a_traceback(starved):
    starved.steer("slow")
    await_progress(starved.client, start(starved.client, max_tokens=90))
    for process in (starved.http.process, starved.workers[0], starved.coordinator):
        before, children = len(process.log()), process.children()
        assert process.stop() == 0
        assert "Traceback" not in process.log()[before:]
        assert not any(child.is_running() for child in children)
