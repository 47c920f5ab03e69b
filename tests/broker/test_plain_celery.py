"""The tasks as a stock Celery app sends them, and in Celery's workflows."""

import uuid
from types import SimpleNamespace

import pytest
from celery import Celery, chain, chord, group
from celery.exceptions import TaskRevokedError

from orchestrator.errors import InvalidRequest
from tests.checks import PROMPT, await_progress, labels, start, without_id
from tests.stack import until


@pytest.fixture
def stock(fleet):
    with Celery(broker=fleet.redis_url, backend=fleet.redis_url, set_as_current=False) as app:
        yield app
        app.backend.result_consumer.subscribed_to.clear()  # Or results would call a stopped Redis as they are freed.


def outcome(result):
    """Polls, because a stock app's own wait can miss an ending."""
    until(result.ready)
    return result.get(30)


def generate(app, queue="rollouts", **kwargs):
    return app.send_task("regatta.generate", kwargs={"prompt_token_ids": PROMPT, **kwargs}, queue=queue)


def test_a_stock_app_samples_and_updates(fleet, stock, models):
    ours = fleet.client.generate(PROMPT, n=2, max_tokens=5, seed=1)
    assert without_id(outcome(generate(stock, n=2, max_tokens=5, seed=1))) == without_id(ours)
    arguments = {"model_path": str(models[1]), "version": "from stock"}
    assert outcome(stock.send_task("regatta.update_weights", kwargs=arguments, queue="control"))["changed"]
    assert labels(outcome(generate(stock, max_tokens=5))["samples"][0]) == ["from stock"]


@pytest.mark.parametrize("queue", [None, "control"])
def test_a_task_sent_to_the_wrong_queue_still_runs(stock, queue):
    assert outcome(generate(stock, queue, max_tokens=1))["prompt_token_ids"] == PROMPT


@pytest.mark.parametrize(
    ("kwargs", "named"),
    [
        ({"prompt_token_ids": []}, "prompt_token_ids"),
        ({"prompt_token_ids": [300]}, "prompt_token_ids: id 300 is outside the vocabulary"),
        ({"prompt_token_ids": [-1]}, r"prompt_token_ids\[0\]"),
        ({"prompt_token_ids": [1.5]}, r"prompt_token_ids\[0\]"),
        ({"prompt_token_ids": [1] * 512}, "max_model_len"),
        ({"max_tokens": 508}, "max_tokens"),
        ({"min_tokens": 9, "max_tokens": 8}, "min_tokens"),
        ({"n": 0}, "n: "),
        ({"n": 1025}, "n: "),
        ({"logprobs": 129}, "logprobs: "),
        ({"prompt_token_ids": [10**30]}, "prompt_token_ids"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_p": 0}, "top_p"),
        ({"seed": 2**63}, "seed"),
        ({"stop_token_ids": [10**30]}, "stop_token_ids"),
        ({"bad_words": ["a"]}, "bad_words: not supported"),
        ({"logit_bias": {"300": 2}}, "logit_bias: id 300"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs: .*invalid regex"),
        ({"self": 1, "task": 2}, "self: not supported"),
    ],
)
def test_bad_arguments_are_refused_by_name(fleet, stock, kwargs, named):
    pid = fleet.await_workers(1)[0]["pid"]
    with pytest.raises(InvalidRequest, match=named):
        outcome(generate(stock, **kwargs))
    with pytest.raises(InvalidRequest, match=named):
        fleet.client.submit("regatta.generate", {"prompt_token_ids": PROMPT, **kwargs})
    assert fleet.client.generate(PROMPT, max_tokens=1)["samples"][0]["token_ids"]
    assert fleet.await_workers(1)[0]["pid"] == pid


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"args": ["keep"]}, "keyword"),
        ({"countdown": 60}, "countdown"),
        ({"serializer": "pickle"}, "JSON"),
        ({"time_limit": 5}, "^time_limit"),
        ({"soft_time_limit": 5}, "^soft_time_limit"),
    ],
)
def test_ways_of_sending_that_are_not_supported(fleet, stock, options, named):
    with pytest.raises(InvalidRequest, match=named):
        outcome(stock.send_task("regatta.pause", queue="control", **options))
    assert not fleet.client.status()["paused"]


def test_an_abort_ends_a_stock_apps_queued_rollouts(fleet, stock):
    fleet.client.pause("keep")
    results = [
        generate(stock, n=2),
        stock.send_task("regatta.generate", (), {"prompt_token_ids": [1]}, queue="rollouts", priority=6),
    ]
    until(lambda: fleet.client.status()["queued"] == 2)
    assert fleet.client.pause("abort")["aborted"] == 2
    for result in results:
        assert {(len(s["token_ids"]), s["finish_reason"]) for s in outcome(result)["samples"]} == {(0, "abort")}
    assert fleet.client.status()["queued"] == 0


def test_a_chain_of_operations(fleet, models):
    tasks = fleet.client.celery.tasks
    steps = chain(
        tasks["regatta.pause"].s(mode="keep"),
        tasks["regatta.update_weights"].s(model_path=str(models[1]), version="chained"),
        tasks["regatta.resume"].s(),
        tasks["regatta.generate"].s(prompt_token_ids=PROMPT, max_tokens=2),
    )
    assert labels(steps.delay().get(60)["samples"][0]) == ["chained"]


def test_a_group_and_a_chord(fleet):
    tasks = fleet.client.celery.tasks

    def rollouts():
        return group(tasks["regatta.generate"].s(prompt_token_ids=[first], max_tokens=2) for first in range(5))

    assert [result["prompt_token_ids"] for result in rollouts().delay().get(60)] == [[first] for first in range(5)]
    assert chord(rollouts())(tasks["regatta.pause"].s(mode="keep")).get(60)["paused"]


def test_an_aborted_rollouts_callbacks_run_during_the_pause(fleet):
    tasks = fleet.client.celery.tasks
    fleet.client.pause("keep")
    last = chain(tasks["regatta.generate"].s(prompt_token_ids=PROMPT), tasks["regatta.resume"].s()).delay()
    fleet.client.abort(abort_all=True)
    assert not last.get(60)["paused"]


def test_revoking_stops_a_running_rollout(fleet):
    fleet.steer("slow")
    drawn = fleet.client.status()["generated_tokens"]
    handle = start(fleet.client, max_tokens=500)
    await_progress(fleet.client, handle)
    result = fleet.client.celery.AsyncResult(handle.id)
    result.revoke(terminate=True)
    with pytest.raises(TaskRevokedError):
        result.get(60)
    until(lambda: fleet.total("running") == 0 and not fleet.redis.exists(f"regatta:ticket:{handle.id}"))
    assert fleet.client.status()["generated_tokens"] - drawn < 500
    fleet.client.generate(PROMPT, max_tokens=1)
    assert f"[{handle.id}] raised unexpected" not in fleet.workers[0].log()


def test_odd_ids_and_headers_harm_nobody(fleet, stock):
    options = {"kwargs": {"prompt_token_ids": PROMPT, "max_tokens": 1}, "queue": "rollouts", "ignore_result": True}
    task_id = uuid.uuid4()
    stock.send_task("regatta.generate", task_id="\ud800", result_cls=lambda _: SimpleNamespace(), **options)
    stock.send_task("regatta.generate", task_id=task_id, headers={"regatta_alias": "\ud800"}, **options)
    assert outcome(stock.AsyncResult(str(task_id)))["samples"][0]["token_ids"]
    assert fleet.workers[0].poll() is None


def test_one_of_a_stock_apps_queued_rollouts_is_aborted_by_id(fleet, stock):
    fleet.client.pause("keep")
    results = [generate(stock, max_tokens=1, ignore_eos=True) for _ in range(3)]
    assert fleet.client.abort([results[2].id])["req_ids"] == [results[2].id]
    fleet.client.resume()
    assert [outcome(result)["samples"][0]["finish_reason"] for result in results] == ["length", "length", "abort"]
