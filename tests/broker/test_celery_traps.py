"""Why orchestrator/broker/transport.py exists. When one of these fails, Celery has changed and its remedy can go."""

import pytest
from celery import Celery
from kombu import Connection, Queue

from orchestrator.ledger import records
from tests.stack import until


@pytest.fixture
def stock(stack):
    with Celery(broker=stack.redis_url, backend=stack.redis_url, set_as_current=False) as app:
        yield app
        app.backend.result_consumer.subscribed_to.clear()  # Or results would call a stopped Redis as they are freed.


def test_celery_enqueues_without_a_record(stack, stock):
    result = stock.send_task("any", queue="q")
    assert (stack.redis.llen("q"), stack.redis.exists(records.key(result.id))) == (1, 0)


def test_celery_keeps_a_channel_for_each_task_that_nobody_waits_for(stack, stock):
    results = [stock.send_task("any", queue="q") for _ in range(3)]
    until(lambda: len(stack.redis.pubsub_channels("celery-task-meta-*")) == len(results))


def test_celery_lets_a_late_write_replace_an_ending(stock):
    stock.backend.mark_as_failure("task", ValueError("first"))
    stock.backend.mark_as_done("task", "second")
    assert stock.AsyncResult("task").get(5) == "second"


def test_celerys_wait_misses_a_record_that_was_not_announced(stack, stock):
    result = stock.send_task("any", queue="q")
    key, ending = records.key(result.id), records.ending(result.id, "done")
    rounds = stock.backend._wait_for_pending(stock.backend.add_pending_result(result), timeout=60)  # As `get` does.
    next(rounds)
    stack.redis.set(key, ending)
    for _ in range(2):
        next(rounds)
    assert not result.on_ready.ready
    stack.redis.publish(key, ending)
    list(rounds)
    assert result.on_ready.ready


def test_kombu_pops_a_message_before_it_notes_who_has_it(stack, stock):
    stock.send_task("any", queue="q")
    with Connection(stack.redis_url) as connection, connection.Consumer(Queue("q")):
        connection.default_channel.connection.cycle.on_poll_start()  # Sends BRPOP, and reads nothing.
        until(lambda: stack.redis.llen("q") == 0)
        assert not stack.redis.exists("unacked")
        connection.default_channel.handlers["BRPOP"] = lambda: None
        connection.default_channel._in_poll = None


def test_a_stock_apps_first_send_does_not_resize_the_pool_that_a_client_is_using(stack, stock):
    celery = stack.client.celery
    with celery.producer_or_acquire():
        stock.send_task("any", queue="q")
    assert (stack.redis.llen("q"), celery.pool.limit, celery.producer_pool.limit, stock.pool.limit) == (1, 64, 64, 10)
