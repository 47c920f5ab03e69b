"""`record_scores`, on an archive that works."""

import asyncio
import json
import math
import uuid

import numpy as np
import pytest
from celery import Celery

from orchestrator import Client
from orchestrator.errors import Conflict, InvalidRequest, NotFound
from tests.checks import PROMPT, start
from tests.cli.test_commands import run
from tests.coordinator.archive_feed.test_tags import CHAT
from tests.stack import until


def scores_of(http, rollout_id):
    return http.get(f"/v1/rollouts/{rollout_id}").json().get("scores")


def test_scores_show_as_soon_as_the_call_returns_and_are_no_operation(fleet, http):
    client, history = fleet.client, fleet.client.operations()
    handle = client.rollout(PROMPT, n=2, max_tokens=2)
    result = handle.result()
    answer = client.record_scores(result, {"reward": np.array([1, 0.25]), "correct": [True, False]})
    assert answer == {"id": handle.id, "recorded": True, "reason": None}
    assert scores_of(http, handle.id) == {"reward": [1, 0.25], "correct": [1, 0]}
    client.record_scores(handle, {"reward": [2, 3]})
    assert http.post(f"/v1/rollouts/{handle.id}/scores", json={"gap": [0, 1e-9]}).json() == answer
    assert scores_of(http, handle.id) == {"reward": [2, 3], "correct": [1, 0], "gap": [0, 1e-9]}
    assert client.operations() == history


def test_arrays_of_any_type_are_taken_and_another_api_reads_them_at_once(fleet, keyed):
    client, given = fleet.client, np.array([1, 0])
    scores = {str(kind): given.astype(kind) for kind in ("float16", "float32", "int64", "bool")}
    scores |= {"items": list(given.astype("float32")), "tuple": (1, 0.0)}

    async def train():
        result = await client.aio.generate(PROMPT, n=2, max_tokens=1)
        return await client.aio.record_scores(result, scores)

    answer = asyncio.run(train())
    assert scores_of(keyed, answer["id"]) == {name: [1, 0] for name in scores}
    for bad in (np.ones((2, 1)), np.array([1, np.nan]), np.ones(3), iter([1, 0]), "10"):
        with pytest.raises(InvalidRequest, match="reward"):
            client.record_scores(answer["id"], {"reward": bad})


def test_a_copy_of_a_result_is_scored_as_itself(fleet, http):
    results = [result for _, result in fleet.client.generate_many([PROMPT] * 3, max_tokens=2, temperature=0)]
    for number, result in enumerate(results):
        fleet.client.record_scores(json.loads(json.dumps(result)), {"reward": number})
    assert [scores_of(http, result["id"])["reward"] for result in results] == [[0], [1], [2]]


def test_bad_scores_are_refused_whole(fleet, http):
    handle = fleet.client.rollout(PROMPT, n=2, max_tokens=1)
    handle.result()
    good = {"good": [1, 2]}
    bad = [{"r": [1]}, {"r": [1, math.nan]}, {"r": [1, math.inf]}, {"r": [1, "2"]}, {"r": [1, True]}, {"r": 1}]
    for body in [{}, [1, 2], *(good | one for one in (*bad, {"-r": [1, 2]}, {"": [1, 2]}, {"a\nb": [1, 2]}))]:
        assert http.post(f"/v1/rollouts/{handle.id}/scores", content=json.dumps(body)).status_code == 400, body
    assert scores_of(http, handle.id) == {}
    for unknown in ("unknown", fleet.client.operations()[0]["id"]):
        assert http.post(f"/v1/rollouts/{unknown}/scores", json=good).status_code == 404
    with pytest.raises(NotFound):
        fleet.client.record_scores("unknown", good)


def test_the_id_of_a_reply_is_scored_while_its_stream_is_still_open(http):
    request_id = f"a/{uuid.uuid4()}"
    body = {"prompt": PROMPT, "max_tokens": 2, "stream": True, "request_id": request_id}
    with http.stream("POST", "/v1/completions", json=body) as reply:
        lines = reply.iter_lines()
        next(line for line in lines if '"finish_reason":"' in line)
        assert http.post(f"/v1/rollouts/{request_id}/scores", json={"reward": [1]}).json()["recorded"]
    assert scores_of(http, request_id) == {"reward": [1]}


def test_an_episodes_score_goes_to_each_turn(fleet, http):
    episode = http.post("/v1/episodes").json()
    for _ in range(2):
        http.post(f"{episode['base_url']}/chat/completions", json=CHAT).raise_for_status()
    assert fleet.client.record_scores(fleet.client.end_episode(episode), {"reward": 0.5})["recorded"]
    turns = http.get("/v1/rollouts", params={"episode": episode["id"]}).json()["rollouts"]
    assert [turn["scores"] for turn in turns] == [{"reward": [0.5]}] * 2


def test_a_turn_that_the_agent_never_got_takes_no_share_of_the_score(fleet, http):
    episode = http.post("/v1/episodes").json()
    for _ in range(2):
        http.post(f"{episode['base_url']}/chat/completions", json=CHAT).raise_for_status()
    first, second = (
        turn["id"] for turn in http.get("/v1/rollouts", params={"episode": episode["id"]}).json()["rollouts"]
    )
    fleet.redis.zadd(f"regatta:turns:{episode['id']}", {second: 1})  # So it is if the API dies before it answers.
    assert fleet.client.record_scores(episode, {"reward": 1})["recorded"]
    assert (scores_of(http, first), scores_of(http, second)) == ({"reward": [1]}, {})


def test_scores_that_nobody_waits_for_apply_in_order_once_the_rollout_has_ended(fleet, http):
    fleet.client.pause("keep")
    handle = start(fleet.client, 2)
    for number in range(20):
        assert not fleet.client.record_scores(handle, {"reward": [number]}, wait=False)["recorded"]
    assert not http.post(f"/v1/rollouts/{handle.id}/scores?wait=false", json={"last": [1]}).json()["recorded"]
    until(lambda: not fleet.redis.exists("control.scores"))
    fleet.client.resume()
    until(lambda: "last" in (scores_of(http, handle.id) or ()))
    assert scores_of(http, handle.id) == {"reward": [19], "last": [1]}


def test_a_superseded_trainers_scores_are_refused(fleet, http, models):
    policy = f"scored-{uuid.uuid4().hex}"
    fleet.client.update_weights(models[0], policy=policy)
    with Client(fleet.redis_url, policy=policy) as old, Client(fleet.redis_url, policy=policy) as new:
        result = old.generate(PROMPT, max_tokens=1)
        current = new.take_over()["run"]
        with pytest.raises(Conflict):
            old.record_scores(result, {"old": 1})
        for sender, status in ((current - 1, 409), (current, 200)):
            route, headers = f"/v1/rollouts/{result['id']}/scores", {"X-Regatta-Run": str(sender)}
            assert http.post(route, json={str(status): [1]}, headers=headers).status_code == status
        assert run(fleet, "record-scores", result["id"], "old=1", f"--sender-run={current - 1}")[0] == 1
        assert new.record_scores(result, {"new": 1})["recorded"]
        assert scores_of(http, result["id"]).keys() == {"200", "new"}
        new.drop_policy()


def test_a_rollout_for_the_policy_default_is_the_served_models(fleet, http):
    rollout_id = fleet.client.generate(PROMPT, max_tokens=1, policy="default")["id"]
    assert http.get(f"/v1/rollouts/{rollout_id}").json()["policy"] == "tiny"
    assert {row["policy"] for row in http.get("/v1/policy_health?policy=default").json()["versions"]} == {"tiny"}


def test_a_stock_celery_app_and_the_command_record_scores(fleet, http):
    handle = fleet.client.rollout(PROMPT, n=2, max_tokens=1)
    handle.result()
    with Celery(broker=fleet.client.celery_url, set_as_current=False) as app:
        arguments = {"id": handle.id, "scores": {"task": [1, 2]}}
        app.send_task("regatta.record_scores", kwargs=arguments, queue="control.scores")
    code, output, _ = run(fleet, "record-scores", handle.id, "a=b=-1,0.5")
    assert code == 0 and json.loads(output)["recorded"]
    assert scores_of(http, handle.id) == {"task": [1, 2], "a=b": [-1, 0.5]}
