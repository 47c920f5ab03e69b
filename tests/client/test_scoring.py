"""`score` through the client, the route, the task and the command."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx
import numpy as np
import pytest
from celery import Celery
from click.testing import CliRunner

from orchestrator import pad
from orchestrator.cli.commands import cli
from orchestrator.client import scoring
from orchestrator.errors import DeadlineExceeded, InvalidRequest, NotFound
from tests.checks import PROMPT, open_rollouts, oracle, start
from tests.logs import log_of
from tests.stack import until


def drawn(client, prompt=PROMPT, **sampling):
    return client.generate(prompt, **{"n": 3, "max_tokens": 9, "ignore_eos": True} | sampling)


def by_oracle(batch, folder):
    wanted = np.zeros(batch.logprobs.shape)
    for row, ids in enumerate(batch.token_ids):
        wanted[row, 1:] = oracle(folder).logprobs(ids.tolist())[range(len(ids) - 1), ids[1:]]
    return pytest.approx(wanted * batch.loss_mask, abs=1e-3)


@pytest.mark.parametrize("temperature", [1.0, 0.7, 0])
def test_a_batch_gets_its_own_bits_under_its_own_weights_and_is_not_archived(fleet, http, models, temperature):
    client = fleet.client
    results = [drawn(client, PROMPT * size, max_tokens=size, temperature=temperature) for size in (1, 7, 3)]
    batch = pad(results)
    scores = client.score(batch, temperature=temperature)
    assert scores.dtype == np.float32 and np.array_equal(scores, batch.logprobs)
    assert client.score(batch) == by_oracle(batch, models[0])
    (newest,) = client.list_rollouts(order="newest", finish_reason="length", limit=1)
    assert newest["id"] == results[-1]["id"]


def test_a_trajectory_and_a_row_without_output(fleet, http):
    client, messages = fleet.client, []
    episode = client.episode()
    for text in ("Hello", "Go on"):
        messages.append({"role": "user", "content": text})
        body = {"messages": messages, "max_tokens": 5}
        reply = httpx.post(f"{episode['base_url']}/chat/completions", json=body, timeout=60, trust_env=False)
        messages.append(reply.json()["choices"][0]["message"])
    with client.paused():
        (empty := client.rollout(PROMPT)).cancel()
    batch = pad([client.end_episode(episode), empty.result()])
    assert len(batch.token_ids) == 2 and np.array_equal(client.score(batch), batch.logprobs)
    assert client.score(pad([])).shape == (0, 0)


def test_a_shared_prompt_is_computed_once(fleet):
    def computed():
        counters = fleet.client.fleet.snapshot().counters
        return counters["prompt_tokens"] - counters["prefix_hit_tokens"]

    batch = pad([drawn(fleet.client, list(range(3, 195)), n=8, max_tokens=4)])
    before = computed()
    fleet.client.score(batch)
    assert computed() - before < 2 * 192


def test_all_rows_get_one_version_through_an_aborting_pause_and_an_update(fleet, models, monkeypatch):
    monkeypatch.setattr(scoring, "MAX_OPEN_ROWS", 1)
    client, batch = fleet.client, pad([drawn(fleet.client, n=6)])
    with ThreadPoolExecutor() as threads:
        with client.paused():
            scores = threads.submit(client.score, batch)
            until(lambda: open_rollouts(client))
            assert client.pause("abort")["aborted"] == 1
            client.update_weights(models[1])
        assert np.array_equal(scores.result(60), batch.logprobs)
    assert client.score(batch) == by_oracle(batch, models[1])
    until(lambda: not client.fleet.state().held)


def test_rows_of_a_higher_priority_pass_the_queue(fleet):
    client, batch = fleet.client, pad([drawn(fleet.client)])
    fleet.steer("slow")
    last = [start(client, 60, n=8) for _ in range(12)][-1]
    assert np.array_equal(client.score(batch, priority=-1), batch.logprobs)
    assert not log_of(client, last.id)


def test_a_pinned_reference_and_another_policy(fleet, models):
    client = fleet.client
    reference = client.status()["version"]
    client.pin(reference)
    client.update_weights(models[1])
    client.update_weights(models[2], policy="teacher")
    batch = pad([drawn(client)])
    assert client.score(batch, weight_version=reference) == by_oracle(batch, models[0])
    assert client.score(batch, policy="teacher") == by_oracle(batch, models[2])
    client.unpin(reference)
    client.drop_policy("teacher")


def test_what_cannot_be_scored_is_refused_and_leaves_nothing_open(fleet):
    client, result = fleet.client, drawn(fleet.client)
    batch = pad([result])
    outside = batch.token_ids.copy()
    outside[-1, -1] = 10**6
    with client.paused():
        for given, options, error, cause in [
            ([result], {}, InvalidRequest, "what pad returns"),
            (replace(batch, token_ids=outside), {}, InvalidRequest, "vocabulary"),
            (replace(batch, token_ids=np.where(outside == 10**6, -100, outside)), {}, InvalidRequest, "row 2 has id"),
            (replace(batch, token_ids=[[1, 2], [3]]), {}, InvalidRequest, "one length"),
            (replace(batch, loss_mask=batch.attention_mask), {}, InvalidRequest, "first token"),
            (batch, {"weight_version": "never"}, InvalidRequest, "not pinned"),
            (batch, {"policy": "nobody"}, NotFound, "nobody"),
            (batch, {"timeout": 0.1}, DeadlineExceeded, "3 rows"),
        ]:
            with pytest.raises(error, match=cause):
                client.score(given, **options)
            assert not open_rollouts(client)


def test_the_route_the_task_and_the_command_agree(fleet, http):
    result = drawn(fleet.client)
    batch, weights = pad([result]), {"weight_version": fleet.client.status()["version"]}
    weights["run"] = fleet.client.find_policy()[1].version.run
    body = {"token_ids": batch.token_ids.tolist(), "loss_mask": batch.loss_mask.tolist()}
    own = [sample["logprobs"] for sample in result["samples"]]
    wanted = weights | {"logprobs": [[0] * len(PROMPT) + row for row in own]}
    assert http.post("/v1/score", json=body).json() == wanted
    assert http.post("/v1/score", json=body | {"loss_mask": [[True]]}).status_code == 400
    (whole,) = http.post("/v1/score", json={"token_ids": [PROMPT]}).json()["logprobs"]
    assert whole[0] == 0 and max(whole[1:]) < 0
    with Celery(broker=fleet.redis_url, backend=fleet.redis_url, set_as_current=False) as app:
        assert app.send_task("regatta.score", kwargs=body, queue="control.scores").get(60) == wanted

    def command(text):
        return CliRunner().invoke(cli, ["score", "--redis-url", fleet.redis_url], input=text)

    assert json.loads(command(json.dumps(result) + "\n\n").stdout) == weights | {"id": result["id"], "logprobs": own}
    assert "line 2" in str(command(json.dumps(result) + "\n{}\n").exception)
