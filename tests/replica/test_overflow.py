"""A policy that diverges, in a running fleet."""

import pytest
from celery import Celery

from orchestrator.errors import RolloutFailed, UpdateRefused
from tests.api.calls import PROMPT, post, stream
from tests.engine.test_updates import altered
from tests.tiny import OVERFLOWING_TOKEN, write_diverged_adapter, write_fragile_adapter

NAMED = "version 'v7' of policy 'fragile' overflows"


def engines(fleet):
    return [(worker["id"], worker["pid"]) for worker in fleet.client.status()["workers"]]


@pytest.mark.parametrize("asleep", [None, ["kv_cache"], ["weight", "kv_cache"]])
def test_staging_refuses_weights_that_overflow(fleet, models, tmp_path, asleep):
    client, before = fleet.client, (engines(fleet), fleet.client.status()["version"])
    huge = altered(models[0], tmp_path / "huge", lambda tensors: tensors["model.norm.weight"].fill(3e38))
    if asleep:
        client.sleep(asleep)
    for folder in (huge, write_diverged_adapter(tmp_path / "diverged", models[0])):
        with pytest.raises(UpdateRefused, match="version 'bad' overflows"):
            client.update_weights(folder, "bad")
    assert (engines(fleet), client.status()["version"]) == before
    version = client.update_weights(write_fragile_adapter(tmp_path / "fragile", models[0]))["version"]
    client.wakeup()
    (sample,) = client.generate(PROMPT, max_tokens=1)["samples"]
    assert sample["weight_versions"][0]["version"] == version


def test_a_rollout_that_overflows_fails_by_policy_and_version_at_every_door(fleet, http, models, tmp_path):
    client, before, prompt = fleet.client, engines(fleet), [*PROMPT, OVERFLOWING_TOKEN]
    client.update_weights(write_fragile_adapter(tmp_path, models[0]), "v7", policy="fragile")
    asked = {"max_tokens": 300, "ignore_eos": True, "seed": 1}
    healthy = client.rollout(prompt, **asked)

    with pytest.raises(RolloutFailed, match=NAMED):
        client.generate(prompt, policy="fragile", n=4)
    with Celery(broker=fleet.redis_url, backend=fleet.redis_url, set_as_current=False) as app:
        task = app.send_task(
            "regatta.generate", kwargs={"prompt_token_ids": prompt, "policy": "fragile"}, queue="rollouts"
        )
        with pytest.raises(RolloutFailed, match=NAMED):
            task.get(timeout=60)
        del task
    assert NAMED in post(http, "/v1/completions", 500, prompt=prompt, model="fragile")["error"]["message"]
    midway = {"prompt": PROMPT, "model": "fragile", "allowed_token_ids": [OVERFLOWING_TOKEN]}
    assert NAMED in stream(http, **midway)[-1]["error"]["message"]
    episode = post(http, "/v1/episodes", policy="fragile")
    turn, letter = episode["base_url"] + "/chat/completions", client.decode([OVERFLOWING_TOKEN])
    assert NAMED in post(http, turn, 500, messages=[{"role": "user", "content": letter}])["error"]["message"]
    post(http, turn, messages=[{"role": "user", "content": "a"}], max_tokens=1)
    trajectories = http.delete(f"/v1/episodes/{episode['id']}").json()["trajectories"]
    assert sum(sum(one["loss_mask"]) for one in trajectories) == 1

    assert healthy.result()["samples"] == client.generate(prompt, **asked)["samples"]
    assert engines(fleet) == before
