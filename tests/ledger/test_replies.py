"""No reply is lost."""

import asyncio
import threading
from contextlib import closing

import pytest

from orchestrator.errors import Conflict, DeadlineExceeded, NotFound, RecordLost
from orchestrator.ledger import records
from orchestrator.ledger.connection import Connection
from orchestrator.ledger.watcher import CHANGED, Watcher
from orchestrator.protocol import operations
from tests.checks import PROMPT
from tests.stack import until

NEVER = 3600


def test_hundreds_of_cycles_all_return(fleet, models):
    client = fleet.client
    for cycle in range(250):
        assert client.pause()["paused"]
        update = client.update_weights(models[(cycle + 1) % 2], f"cycle-{cycle}")
        assert (update["version"], update["workers"][0]["outcome"]) == (f"cycle-{cycle}", "swapped")
        assert not client.resume()["paused"]
    assert len(client.versions()["versions"]) == len(list((fleet.data_dir / "store/versions").iterdir())) == 3
    assert len(client.operations(limit=1000)) == 200
    assert sum(fleet.redis.ttl(key) > 3600 for key in fleet.redis.keys("regatta:operation:*")) <= 200


def subscribed_watcher(stack, sweep_interval):
    """Its subscription is confirmed, so the read that follows a confirmation cannot come to a test's aid."""
    confirmed = threading.Event()

    class Confirming(Watcher):
        def _read_soon(self, task_id):
            confirmed.set() if task_id is None else super()._read_soon(task_id)

    watcher = Confirming(Connection(stack.redis_url), sweep_interval)
    watcher.watch("the first watch subscribes").cancel()
    assert confirmed.wait(30)
    return watcher


def finish_due_reads(watcher):
    """One thread reads in passes, so once a second probe has ended, every read that was due before the first has."""
    for task_id in ("first probe", "second probe"):
        probe = watcher.watch(task_id)
        Watcher._read_soon(watcher, task_id)
        assert isinstance(probe.exception(30), RecordLost)


@pytest.mark.parametrize("guarded", [True, False])
def test_a_task_that_ends_before_its_caller_waits(fleet, guarded):
    handle = fleet.client.submit(operations.RESUME)
    until(lambda: fleet.client.operation(handle.id)["state"] == "SUCCESS")
    watcher = subscribed_watcher(fleet, sweep_interval=NEVER)
    if not guarded:
        watcher._read_soon = lambda _: None
    future = watcher.watch(handle.id)
    finish_due_reads(watcher)
    assert future.done() == guarded
    watcher.close()


@pytest.mark.parametrize("guarded", [True, False])
def test_a_notification_that_is_dropped(stack, guarded):
    handle = stack.client.submit(operations.RESUME)
    watcher = subscribed_watcher(stack, sweep_interval=0.05 if guarded else NEVER)
    future = watcher.watch(handle.id, accepted=False)
    until(lambda: watcher._watches[handle.id][0].accepted)  # It has read the record, and found it pending.
    stack.redis.set(records.key(handle.id), records.ending(handle.id, {"paused": False}))
    future.result(30) if guarded else finish_due_reads(watcher)
    assert future.done() == guarded
    watcher.close()


def test_celerys_own_wait_survives_a_dropped_notification(stack):
    result = stack.client.celery.send_task(operations.RESUME)
    ending = records.ending(result.id, {"paused": False})
    assert result.get(30, on_interval=lambda: stack.redis.set(records.key(result.id), ending)) == {"paused": False}


def test_the_record_is_written_before_the_message_on_every_path(stack):
    app = stack.client.celery
    with stack.redis.monitor() as monitor:
        ids = [
            stack.client.submit(operations.PAUSE).id,
            app.send_task(operations.RESUME).id,
            app.tasks[operations.GENERATE].delay(prompt_token_ids=PROMPT).id,
            app.signature(operations.ABORT, kwargs={"abort_all": True}).delay().id,
        ]
        stack.redis.echo("end")
        commands = list(iter(lambda: monitor.next_command()["command"], "ECHO end"))
    for task_id in ids:
        about = [command for command in commands if task_id in command]
        kinds = ("SET celery-task-meta", "LPUSH control", "ZADD regatta:subqueue:")
        writes = [command.split()[0] for command in about if command.startswith(kinds)]
        assert writes == ["SET", "ZADD" if task_id == ids[2] else "LPUSH"]
        assert stack.client.operation(task_id)["state"] == "PENDING"
    assert stack.redis.pubsub_channels("celery-task-meta-*") == []


def test_many_coroutines_wait_while_their_subscription_is_cut(stack):
    """The test ends each task itself and announces nothing, so only the read after resubscribing can see it."""
    watcher = Watcher(Connection(stack.redis_url), sweep_interval=NEVER)
    ids = [stack.client.submit(operations.RESUME).id for _ in range(100)]

    async def run():
        waiters = [asyncio.wrap_future(watcher.watch(task_id, accepted=False)) for task_id in ids]
        until(lambda: all(watcher._watches[task_id][0].accepted for task_id in ids))
        for first in range(0, 100, 10):
            until(lambda: stack.redis.pubsub_numsub(CHANGED) == [(CHANGED, 1)])
            stack.redis.mset({records.key(one): records.ending(one, one) for one in ids[first : first + 10]})
            assert stack.redis.client_kill_filter(_type="pubsub") == 1
            await asyncio.wait_for(asyncio.gather(*waiters[first : first + 10]), 15)
        return [waiter.result()["result"] for waiter in waiters]

    with closing(watcher):
        assert asyncio.run(run()) == ids


def test_the_first_ending_wins(fleet):
    result = fleet.client.celery.send_task(operations.PAUSE, kwargs={"mode": "later"})
    until(result.ready)
    fleet.client.celery.backend.mark_as_done(result.id, "late")
    assert fleet.client.operation(result.id)["state"] == "FAILURE"


def test_a_repeated_key_gets_the_first_answer(fleet):
    client = fleet.client
    first = client.submit(operations.PAUSE, {"mode": "keep"}, idempotency_key="step 7").result()
    client.resume()
    assert client.submit(operations.PAUSE, {"mode": "keep"}, idempotency_key="step 7").result() == first
    assert not client.status()["paused"]
    with pytest.raises(Conflict, match="different request"):
        client.submit(operations.PAUSE, {"mode": "wait"}, idempotency_key="step 7")


def test_an_operation_that_timed_out_never_takes_effect(stack):
    waited_for = stack.client.submit(operations.PAUSE, {"timeout": 0.2})
    forgotten = stack.client.submit(operations.PAUSE, {"timeout": 0.2})
    with pytest.raises(DeadlineExceeded, match="did not take effect"):
        waited_for.result()
    stack.start_coordinator()
    until(lambda: stack.client.operation(forgotten.id)["state"] == "FAILURE")
    assert not stack.client.operation(forgotten.id)["took_effect"]
    assert not stack.client.status()["paused"]


def test_the_history_has_outcomes_and_timings(fleet, models):
    version = fleet.client.update_weights(models[1])["version"]
    latest = fleet.client.operations(limit=1)[0]
    assert (latest["name"], latest["state"], latest["took_effect"]) == (operations.UPDATE_WEIGHTS, "SUCCESS", True)
    assert latest["arguments"] == {"model_path": str(models[1])}
    assert latest["result"]["version"] == version
    assert latest["ended_at"] >= latest["accepted_at"]
    assert latest["workers"][0].keys() == {"id", "outcome", "stage_ms", "stall_ms"}
    with pytest.raises(NotFound):
        fleet.client.operation("no such id")
