"""Runs the snippets of docs/training.md and docs/scores.md, with the reward worker that they describe."""

import re
import sys

import pytest
from celery import chord, group

from tests.checks import PROMPT
from tests.stack import ROOT, Process, clean_environment, until

GUIDE = (ROOT / "docs/training.md").read_text()
SNIPPETS = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)
REWARDS = next(snippet for snippet in SNIPPETS if snippet.startswith("# rewards.py"))
SCORING, SCORING_TASK = re.findall(r"```python\n(.*?)```", (ROOT / "docs/scores.md").read_text(), re.DOTALL)


@pytest.fixture(scope="module")
def rewards(_shared_fleet, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rewards")
    (folder / "rewards.py").write_text(REWARDS + SCORING_TASK)
    command = re.search(r"^celery .*", GUIDE, re.MULTILINE)[0].split()
    environment = clean_environment() | {"REGATTA_REDIS_URL": _shared_fleet.redis_url, "PYTHONPATH": str(ROOT)}
    options = ["--queues=celery,named", "--concurrency=1", "--without-mingle"]
    worker = Process([sys.executable, "-m", *command, *options], folder / "log", cwd=folder, env=environment)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("REGATTA_REDIS_URL", _shared_fleet.redis_url)
            patch.delenv("REGATTA_API_URL", raising=False)
            patch.syspath_prepend(folder)
            yield __import__("rewards")
    finally:
        worker.destroy()
        sys.modules.pop("rewards", None)


def test_the_snippets_run_in_order(fleet, rewards, models, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda model, **_: str({"tiny": models[0]}[model]))
    names = {}
    for number, snippet in enumerate(snippet for snippet in SNIPPETS if snippet != REWARDS):
        exec(compile(snippet, f"snippet {number + 1}", "exec"), names)
    names["client"].close()
    assert fleet.client.status()["version"] == "step-4"


def test_rollouts_work_in_groups_and_as_a_chords_header(fleet, rewards):
    def rollouts():
        return [fleet.client.signature(PROMPT, max_tokens=length, ignore_eos=True) for length in (3, 1, 2)]

    results = group(rollouts()).delay().get(timeout=60)
    assert [rewards.score(result) for result in results] == [[3], [1], [2]]
    first = rewards.app.signature("celery.accumulate", kwargs={"index": 0})
    assert [rewards.score(result) for result in chord(rollouts())(first).get(timeout=60)] == [[3], [1], [2]]


def test_a_reward_follows_a_cancelled_rollout_to_a_named_queue(fleet, rewards):
    with fleet.client.paused():
        scored = (fleet.client.signature(PROMPT, n=2) | rewards.score.s().set(queue="named")).delay()
        fleet.client.abort([scored.parent.id])
        assert scored.get(timeout=60) == [0, 0]


def test_a_rollout_follows_a_trainers_task(fleet, rewards):
    rollout = fleet.client.signature(PROMPT, max_tokens=2, ignore_eos=True)
    assert (rewards.total.s([[1]]) | rollout | rewards.score.s()).delay().get(timeout=60) == [2]


def test_a_trainer_and_a_task_record_scores(fleet, http, rewards):
    names = {}
    exec(SCORING, names)
    with names["client"] as client:
        scores = http.get(f"/v1/rollouts/{client.rollout_id(names['result'])}").json()["scores"]
    assert scores == {"reward": names["rewards"]}
    scored = (fleet.client.signature(PROMPT, n=2, max_tokens=3, ignore_eos=True) | rewards.reward.s()).delay()
    assert until(lambda: http.get(f"/v1/rollouts/{scored.parent.id}").json().get("scores")) == {"length": [3, 3]}
