"""A rollout's mode is settled when it is submitted, so that no worker chooses it."""

from celery import Celery

from orchestrator.archive.database import archive_path
from orchestrator.archive.reader import Reader
from orchestrator.protocol.operations import GENERATE, ROLLOUTS
from tests.checks import PROMPT

ASKED = {"prompt_token_ids": PROMPT, "max_tokens": 4, "temperature": 0.5, "top_k": 3, "seed": 1}


def test_a_rollout_keeps_the_mode_that_the_fleet_had_when_it_was_accepted(stack):
    client = stack.client
    with Celery(broker=client.celery_url, backend=client.celery_url, set_as_current=False) as stock:
        before_the_fleet = stock.send_task(GENERATE, kwargs=ASKED, queue=ROLLOUTS).id
    stack.start(0, {"logprobs_mode": "raw_logprobs"})
    ids = [
        client.rollout(**ASKED, fallback_logprobs_mode="tempered_logprobs").id,
        client.signature(**ASKED).delay().id,
        before_the_fleet,
    ]
    client.tickets.intake.adopt()
    stack.coordinator.stop()
    stack.start()

    raw, processed = (
        client.generate(**ASKED, logprobs_mode=mode)["samples"] for mode in ("raw_logprobs", "processed_logprobs")
    )
    assert client.generate(**ASKED)["samples"] == processed != raw
    for task_id in ids:
        assert client.handle(task_id).result(60)["samples"] == raw
        assert client.record_scores(task_id, {"reward": 1})["recorded"]
        assert Reader(archive_path(stack.data_dir)).get(task_id).rollout.settings["logprobs_mode"] == "raw_logprobs"


def test_a_worker_starts_only_if_the_mode_in_its_environment_is_the_fleets(stack):
    agrees, differs = (
        stack.start_worker({"REGATTA_LOGPROBS_MODE": f"{mode}_logprobs"}) for mode in ("raw", "tempered")
    )
    stack.start_coordinator(logprobs_mode="raw_logprobs")
    assert differs.wait(120) == 1
    assert differs.log().startswith("regatta: REGATTA_LOGPROBS_MODE is tempered_logprobs here, but the coordinator")
    stack.await_workers(1)
    assert agrees.poll() is None
