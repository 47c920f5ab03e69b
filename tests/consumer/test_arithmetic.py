"""Workers that compute in different types."""

from orchestrator.cli.status import render
from orchestrator.client.overview import overview
from tests.checks import await_progress, start
from tests.ledger.playing import entry, sync, take
from tests.stack import until


def ending(handle):
    (sample,) = handle.result(60)["samples"]
    return sample["finish_reason"], sample["stop_reason"], len(sample["token_ids"]) > 0


def test_a_sample_goes_on_only_in_the_arithmetic_that_began_it(stack):
    client = stack.start(workers=0, coordinator={"lease": 2}).client
    from_release = start(client)
    sync(stack, "release 0.1", entry(take(stack, "release 0.1"), 0))
    client.fleet.evict("release 0.1", crashed=False)
    first = stack.start_worker(compute="bfloat16")
    assert ending(from_release) == ("abort", "arithmetic", True)
    assert "its tokens so far, float32;" in first.log()

    whole = start(client, 300, seed=5).result(60)["samples"]
    stack.steer("slow")
    moved = start(client, 300, seed=5)
    await_progress(client, moved)
    client.pause("keep")
    stack.start_worker()
    spare = stack.start_worker(compute="bfloat16")
    stack.steer("hold_load", workers=[spare])
    stack.await_workers(2)
    until(lambda: sum(worker["dtype"] == "bfloat16" for worker in client.status()["workers"]) == 2)
    assert [render(overview(client), [0.0]).count(f" {name} ") for name in ("bfloat16", "float32")] == [2, 1]
    first.stop()
    client.resume()
    # Rollouts that have begun come first, so the float32 worker has been offered this one by the time the next ends.
    assert ending(start(client, 3)) == ("length", None, True)
    assert client.tickets.record(moved.id)["status"] == "STARTED"

    stack.steer("hold_load", on=False, workers=[spare])
    assert moved.result(60)["samples"] == whole
