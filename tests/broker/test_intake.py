"""A stock Celery app's tasks survive the death of any consumer, at any moment."""

import json
import signal

import pytest
from celery import Celery, chord

from orchestrator.errors import InvalidRequest
from orchestrator.ledger import formats
from orchestrator.ledger.connection import FORMAT
from orchestrator.ledger.tickets import accepted_list
from tests.broker.test_plain_celery import generate, outcome
from tests.checks import PROMPT
from tests.ledger.playing import sync, take
from tests.scale.recipes import COLUMNS
from tests.stack import Stack, until


@pytest.fixture(scope="module")
def bare(tmp_path_factory, models):
    with Stack(tmp_path_factory.mktemp("intake"), models[0]) as stack:
        yield stack.start(workers=0, coordinator={"max_queued": 100, "lease": 2})


@pytest.fixture
def stock(bare):
    with Celery(broker=bare.redis_url, backend=bare.redis_url, set_as_current=False) as app:
        yield app
        app.backend.result_consumer.subscribed_to.clear()  # Or results would call a stopped Redis as they are freed.
    bare.reset()


def rollout(stock, **options):
    return stock.signature("regatta.generate", kwargs={"prompt_token_ids": PROMPT, "max_tokens": 2}, **options)


def await_tickets(stack, results):
    until(lambda: all(stack.redis.exists(f"regatta:ticket:{result.id}") for result in results))


def test_priorities_and_order_are_kept(bare, stock):
    results = [rollout(stock, queue="rollouts", priority=priority).delay() for priority in (9, 9, 3, 0, 0)]
    await_tickets(bare, results)
    order = [take(bare, "a").task_id for _ in results]
    bare.client.fleet.evict("a", crashed=False)
    assert order == [results[at].id for at in (3, 4, 2, 0, 1)]


def test_tasks_beyond_the_queues_bound_wait_outside_it_and_are_counted_and_aborted(bare, stock):
    results = [generate(stock) for _ in range(200)]
    await_tickets(bare, results[:100])
    assert bare.client.status()["queued"] == 200
    assert bare.redis.llen("rollouts") > 0
    assert bare.client.abort(abort_all=True)["aborted"] == 200
    assert {outcome(result)["samples"][0]["finish_reason"] for result in results} == {"abort"}


def test_a_task_behind_many_of_the_users_own_is_found(bare, stock):
    bare.redis.lpush("celery", *["x" * 1000] * 1500)
    await_tickets(bare, [generate(stock, None)])
    assert bare.redis.llen("celery") == 1500
    bare.redis.delete("celery")


@pytest.mark.parametrize("route", [{"queue": "control"}, {"queue": "control", "priority": 6}, {}])
def test_the_clients_resume_does_not_overtake_a_stock_apps_pause(bare, stock, route):
    bare.coordinator.send_signal(signal.SIGSTOP)
    pause = stock.send_task("regatta.pause", **route)
    bare.redis.lpush("celery", *["x" * 1000] * 1500)
    resume = bare.client.submit("regatta.resume", {})
    bare.coordinator.send_signal(signal.SIGCONT)
    until(pause.ready)
    assert not resume.result()["paused"] and not bare.client.status()["paused"]
    assert [one["id"] for one in bare.client.operations()[:2]] == [resume.id, pause.id]
    assert bare.redis.llen("celery") == 1500
    bare.redis.delete("celery")


def test_operations_and_scores_are_accepted_in_the_order_in_which_they_were_sent(stack):
    """No consumer runs here, so only the client's own sends accept anything."""
    scores = {"id": "none", "scores": {"reward": [1]}}
    with Celery(broker=stack.redis_url, set_as_current=False) as app:
        for name, arguments, queue in (("pause", {}, "control"), ("record_scores", scores, "control.scores")):
            sent = [app.send_task(f"regatta.{name}", kwargs=arguments, queue=queue).id for _ in range(40)]
            sent.append(stack.client.submit(f"regatta.{name}", arguments).id)
            assert stack.redis.zrange(f"regatta:queued:{queue}", 0, -1) == sent
        sent = [app.send_task("regatta.pause").id, app.send_task("regatta.resume", queue="control").id]
    stack.client.tickets.intake.adopt()
    assert stack.redis.zrange("regatta:queued:control", -2, -1) == sent


def test_a_message_that_cannot_run_is_refused_and_blocks_nothing(bare, stock):
    broken = {"headers": {"task": "regatta.pause", "id": "no properties"}, "body": "?"}
    bare.redis.lpush("control", b"\xff", "[]", json.dumps(broken))
    misnamed = stock.send_task("regatta.generat", queue="rollouts")
    with Celery(broker=bare.redis_url, set_as_current=False) as old:
        old.conf.task_protocol = 1
        old.send_task("regatta.pause", queue="control", task_id="protocol 1")
    assert not outcome(stock.send_task("regatta.resume", queue="control"))["paused"]
    for task_id, reason in (
        (misnamed.id, "no task is called"),
        ("protocol 1", "protocol 2"),
        ("no properties", "JSON"),
    ):
        with pytest.raises(InvalidRequest, match=reason):
            outcome(stock.AsyncResult(task_id))


def test_a_message_that_was_accepted_in_an_earlier_format_moves_on(bare):
    bare.coordinator.send_signal(signal.SIGSTOP)
    handles = [bare.client.submit("regatta.generate", {"prompt_token_ids": PROMPT}) for _ in range(70)]
    bare.redis.lpush("rollouts", *(bare.redis.hget(f"regatta:ticket:{one.id}", "message") for one in handles))
    bare.redis.delete(accepted_list("rollouts"), *bare.redis.keys("regatta:subqueue*"))
    bare.redis.hset("regatta:config", "format", 4)
    formats.upgrade(bare.client._connection)
    bare.redis.hset("regatta:config", "format", FORMAT)
    bare.coordinator.send_signal(signal.SIGCONT)
    assert [take(bare, "a").task_id for _ in handles] == [handle.id for handle in handles]
    assert sync(bare, "a").status == "synced"
    bare.client.fleet.evict("a", crashed=False)
    bare.reset()


@pytest.mark.parametrize("moment", ["claim", "callback"])
def test_nothing_is_lost_with_consumers_that_die(bare, stock, moment):
    """The last test here, since it replaces the coordinator."""
    bare.coordinator.stop()
    resume = stock.signature("regatta.resume", queue="control", priority=3)
    results = [
        (resume.clone() | resume.clone()).delay(),
        chord([rollout(stock, queue="rollouts", priority=6)])(resume.clone()),
        stock.send_task("regatta.record_scores", kwargs={"id": "none", "scores": {"a": [1]}}, queue="control.scores"),
    ]
    dying = {"module": "tests.broker.dying", "env": {"DIE_AT": moment}}
    assert bare.start_coordinator(lease=2, **dying).wait(60) == -signal.SIGKILL
    bare.start_coordinator(lease=2)
    assert bare.start_role("worker", engine=COLUMNS, **dying).wait(60) == -signal.SIGKILL
    worker = bare.start_worker(engine=COLUMNS)
    assert [outcome(result)["paused"] for result in results[:2]] == [False, False]
    until(results[2].ready)
    worker.stop()
    bare.await_workers(0)  # The killed engine is listed until its lease ends, which would fail the reset's wake-up.
