"""A stock Celery app sends a burst, a canvas with a member that cannot run, or an id that it has forgotten."""

import pytest
from celery import Celery, chord
from celery.exceptions import ChordError

from orchestrator.errors import InvalidRequest
from orchestrator.ledger.backlog import Backlog
from orchestrator.ledger.intake import Intake
from tests.broker.test_intake import rollout
from tests.broker.test_plain_celery import outcome
from tests.checks import PROMPT
from tests.ledger.playing import entry, sync, take
from tests.scale.recipes import COLUMNS, await_settled
from tests.stack import Stack, until


def stock_app(stack):
    with Celery(broker=stack.redis_url, backend=stack.redis_url, set_as_current=False) as app:
        yield app
        app.backend.result_consumer.subscribed_to.clear()  # Or results would call a stopped Redis as they are freed.


@pytest.fixture(scope="module")
def served(tmp_path_factory, models):
    with Stack(tmp_path_factory.mktemp("edges"), models[0]) as stack:
        yield stack.start(engine=COLUMNS)


@pytest.fixture
def stock(served):
    yield from stock_app(served)


@pytest.fixture
def unserved(stack):
    yield from stock_app(stack)


def send(app, task_id, max_tokens=2):
    arguments = {"prompt_token_ids": PROMPT, "max_tokens": max_tokens}
    return app.send_task("regatta.generate", kwargs=arguments, queue="rollouts", task_id=task_id)


def test_a_page_takes_one_call_and_losing_it_takes_no_search(stack, unserved, monkeypatch):
    send(unserved, "ID000")
    message = stack.redis.rpop("rollouts")
    stack.redis.lpush("rollouts", *[message.replace("ID000", f"ID{number:03}") for number in range(640)])
    connection, commands = stack.client._connection, []
    real, stale = connection.call, [connection.call("read_intake", binary=True)]

    def call(command, *arguments, **options):
        commands.append(command)
        if command == "read_intake" and commands.count(command) == 2:
            return stale.pop()  # Another process has adopted this page since it was read.
        return real(command, *arguments, **options)

    monkeypatch.setattr(connection, "call", call)
    assert Intake(connection).adopt()
    assert stack.redis.zrange("regatta:open", 0, -1) == [f"ID{number:03}" for number in range(640)]
    assert commands.count("adopt") == 11
    assert stack.redis.info("commandstats")["cmdstat_lrem"]["calls"] == 640


@pytest.mark.parametrize("fault", ["name", "expiry", "protocol"])
def test_a_member_that_cannot_run_fails_its_canvas(served, stock, fault):
    def member():
        if fault == "expiry":
            return rollout(stock, queue="rollouts", headers={"expires": "soon"})
        return stock.signature("regatta.generat", queue="rollouts")

    resume = stock.signature("regatta.resume", queue="control", immutable=True)
    if fault == "protocol":
        stock.conf.task_protocol = 1
    else:
        last = (member() | resume.clone()).delay()
        until(last.ready, 20)
        assert isinstance(last.result, InvalidRequest)
    body = chord([rollout(stock, queue="rollouts"), member()])(resume.clone())
    until(body.ready, 20)
    assert isinstance(body.result, ChordError) and "InvalidRequest" in str(body.result)
    await_settled(served)


def test_every_use_of_an_id_runs_and_is_archived(served, stock):
    until(lambda: not served.client.status()["archive"]["backlog"])
    before = served.client.status()["archive"]["rollouts"]
    for length in range(2, 12):
        result = send(stock, "same", length)
        until(result.ready, 20, 0.001)
        assert len(outcome(result)["samples"][0]["token_ids"]) == length
        result.forget()
    until(lambda: served.client.status()["archive"]["rollouts"] == before + 10, 20)
    await_settled(served)
    assert served.client.status()["archive"]["missed"] == {}
    assert not served.redis.keys("regatta:*:same\x06*")


def test_an_id_is_used_again_before_its_release_and_while_the_archiver_reads(stack, unserved):
    stack.start(workers=0).coordinator.stop()
    tickets, backlog, logs = stack.client.tickets, Backlog(stack.client._connection), []
    send(unserved, "same")
    tickets.intake.adopt()
    for reason in ("length", "stop"):
        claim = take(stack, "a")
        logs.append([(write := entry(claim, 0, reason)).entry])
        sync(stack, "a", write)
        tickets.finish(claim, {})
        backlog.oldest()
        unserved.AsyncResult("same").forget()
        send(unserved, "same")
        tickets.intake.adopt()
        tickets.release(claim)
    assert take(stack, "a").log_length == 0
    for log in logs:
        (ended,), _ = backlog.oldest()
        assert (ended.id, list(ended.pages)) == ("same", [log])
        backlog.acknowledge({"same": None})
    assert backlog.oldest() == ([], 0)
