"""What the archive gets of a rollout, by whichever way the rollout came."""

import json
import uuid

import pytest
from celery import Celery

from orchestrator.errors import InvalidRequest
from tests.checks import PROMPT, await_progress, start
from tests.cli.test_commands import run
from tests.stack import until

CHAT = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 2}


@pytest.fixture
def mark():
    """A tag that no other test's rollouts have."""
    return {"test": uuid.uuid4().hex}


def archived(http, mark, count=1):
    def read():
        rollouts = http.get("/v1/rollouts", params={"tag": f"test:{mark['test']}"}).json()["rollouts"]
        return len(rollouts) >= count and rollouts

    return until(read)


def test_a_rollout_is_archived_as_it_ended(fleet, http, mark):
    handle = fleet.client.rollout(PROMPT, n=2, max_tokens=4, temperature=0.7, tags=mark | {"<b>": "é:\n"})
    result = handle.result()
    (rollout,) = archived(http, mark)
    assert result.keys() == {"id", "prompt_token_ids", "samples"} and result.items() <= rollout.items()
    assert (rollout["id"], rollout["policy"], rollout["tags"]) == (handle.id, "tiny", mark | {"<b>": "é:\n"})
    again = {name: rollout["settings"][name] for name in ("n", "max_tokens", "temperature", "seed", "logprobs_mode")}
    assert fleet.client.generate(PROMPT, **again)["samples"] == result["samples"]
    until(lambda: not fleet.redis.exists(f"regatta:log:{handle.id}", f"regatta:ended:{handle.id}"))


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", lambda tags: {"prompt": PROMPT, "stream": True, "tags": tags}),
        ("/v1/chat/completions", lambda tags: CHAT | {"tags": tags}),
        ("/generate", lambda tags: {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 2}, "tags": tags}),
        ("/generate", lambda tags: {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 2, "tags": tags}}),
        (
            "/inference/v1/generate",
            lambda tags: {"token_ids": PROMPT, "sampling_params": {"max_tokens": 2}, "tags": tags},
        ),
    ],
)
def test_every_route_takes_tags_and_refuses_bad_ones(http, mark, path, body):
    assert http.post(path, json=body(mark)).status_code == 200
    assert [rollout["tags"] for rollout in archived(http, mark)] == [mark]
    for bad in ({"a:b": "c"}, {"a": 1}, {"": "c"}, {"a": "c" * 1025}, ["a"], dict.fromkeys(map(str, range(65)), "")):
        reply = http.post(path, json=body(bad))
        assert reply.status_code == 400 and "tags" in reply.text


def test_a_proxys_own_labels_are_still_ignored(http):
    body = CHAT | {"metadata": {"tags": ["production"]}, "episode": 3}
    assert http.post("/v1/chat/completions", json=body).status_code == 200


def test_a_turn_has_its_episodes_id_and_tags(fleet, http, mark):
    episode = http.post("/v1/episodes", json={"tags": mark}).json()
    http.post(f"{episode['base_url']}/chat/completions", json=CHAT | {"tags": {"role": "planner"}}).raise_for_status()
    (turn,) = archived(http, mark)
    assert (turn["episode"], turn["tags"]) == (episode["id"], mark | {"role": "planner"})


def test_a_rows_tags_join_the_commands_and_a_datasets_own_column_is_left_alone(fleet, http, mark, tmp_path):
    columns = [{"level": "hard", "gap": None}, ["algebra"], {"year": 2020}]
    source = tmp_path / "prompts.jsonl"
    source.write_text(
        "\n".join(json.dumps({"prompt_token_ids": [5 + i], "tags": one}) for i, one in enumerate(columns))
    )
    code, output, _ = run(fleet, "generate", source, "--max-tokens", 1, "--tag", f"test:{mark['test']}")
    assert code == 0 and [json.loads(line)["tags"] for line in output.splitlines()] == columns
    found = {rollout["prompt_token_ids"][0]: rollout["tags"] for rollout in archived(http, mark, 3)}
    assert found == {5: mark | {"level": "hard"}, 6: mark, 7: mark}


def test_a_continued_rollout_is_one_whole_row_with_its_tags_and_scores(fleet, http, mark):
    fleet.steer("slow")
    handle = start(fleet.client, 300, tags=mark)
    await_progress(fleet.client, handle)
    handle.cancel()
    fleet.steer("slow", on=False)
    whole = fleet.client.continue_rollout(handle.result())
    assert fleet.client.record_scores(whole, {"reward": [1]})["recorded"]
    (row,) = archived(http, mark)
    assert (row["id"], row["samples"], row["scores"]) == (handle.id, whole["samples"], {"reward": [1]})


def test_a_rollout_for_an_unknown_policy_is_not_the_default_policys(fleet, http, mark):
    with Celery(broker=fleet.client.celery_url, set_as_current=False) as app:
        arguments = {"prompt_token_ids": PROMPT, "tags": mark, "policy": "no"}
        app.send_task("regatta.generate", kwargs=arguments, queue="rollouts")
    archived(http, mark)
    for policy, count in (("no", 1), ("default", 0)):
        assert len(http.get(f"/v1/rollouts?tag=test:{mark['test']}&policy={policy}").json()["rollouts"]) == count


@pytest.mark.parametrize("arguments", [{"prompt_token_ids": [2**70]}, {"prompt_token_ids": [2**40]}, {"n": "two"}])
def test_a_failed_rollout_is_archived_with_its_error(fleet, http, mark, arguments):
    task = fleet.client.celery.send_task("regatta.generate", kwargs=arguments | {"tags": mark})
    with pytest.raises(InvalidRequest) as raised:
        fleet.client.handle(task.id).result()
    until(lambda: http.get(f"/v1/rollouts/{task.id}").status_code == 200)
    rollout = http.get(f"/v1/rollouts/{task.id}").json()
    assert (rollout["error"], rollout["samples"], rollout["tags"]) == (raised.value.message, [], mark)
