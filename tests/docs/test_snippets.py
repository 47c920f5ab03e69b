"""Runs each page's snippets in order against a real fleet, as its reader would."""

import json
import subprocess
from functools import partial
from pathlib import Path

import pytest
from celery import chord, group

from tests.checks import PROMPT
from tests.docs.pages import PAGES, shell_lines, snippets
from tests.stack import until

_ROLES = {"up", "api", "coordinator", "worker", "flower"}


def runs_here(snippet):
    """A shell snippet runs if it only talks to a fleet. test_names.py checks the others against the code."""
    if snippet.language != "sh":
        is_file = snippet.code.startswith("# rewards.py")  # The fixture `rewards` imports it.
        return snippet.language == "python" and not snippet.marked_not_run and not is_file
    lines = shell_lines(snippet.code)
    return all(words[0] in ("curl", "regatta", ".venv/bin/regatta") and words[1] not in _ROLES for words in lines)


def run_page(page, reader):
    """Returns the names that the page's Python has defined."""
    names = {}
    for snippet in filter(runs_here, snippets(page)):
        code = snippet.code.replace("127.0.0.1:8000", reader.http.base_url.netloc.decode())
        if snippet.language == "python":
            exec(compile(code, page, "exec"), names)
        else:
            rollout = names.get("result", {}).get("id", "")
            script = f'ID={rollout}\ncurl() {{ command curl -sS --fail-with-body "$@"; }}\n{code}'
            subprocess.run(["bash", "-ec", script], check=True)
    if "client" in names:
        names["client"].close()
    return names


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def run(reader, at_home):
    return partial(run_page, reader=reader)


def test_the_readme(run, reader, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: "checkpoint")
    names = run("README.md")
    assert len(reader.client.read_rollout(names["group"])["scores"]["reward"]) == 4


def test_the_tutorial(run, reader):
    names = run("docs/tutorial.md")
    assert reader.client.read_rollout(names["group"])["scores"] == {"reward": names["scores"]}
    assert reader.client.status()["version"] == names["update"]["version"]


def test_sampling(run):
    names = run("docs/how-to/sample.md")
    assert len(names["batch"].token_ids) == 32 and (names["logprobs"] == names["batch"].logprobs).all()
    assert names["result"]["id"] == names["handle"].id
    assert all(sample["finish_reason"] != "abort" for sample in names["result"]["samples"])


def test_dynamic_sampling_and_its_log(run, reader):
    pytest.importorskip("tensorboardX")
    reader.steer("slow")
    spared = reader.client.rollout(PROMPT, max_tokens=2000, ignore_eos=True)
    names = run("docs/how-to/recipes.md")
    reader.reset_faults()
    assert spared.cancel()
    assert [len(set(rewards)) for _, rewards in names["groups"]] == [2, 2] and len(names["carried"]) == 5
    assert "abort" not in names["batch"].finish_reasons
    (events,) = (reader.home / "runs/sums").iterdir()
    assert b"rollouts/reward" in events.read_bytes()


def test_publishing(run, reader):
    run("docs/how-to/publish.md")
    assert reader.client.status()["version"] == "step-3"


def test_exporting(run, reader):
    run("docs/how-to/export.md")
    assert (reader.home / "best/config.json").exists() and (reader.home / "latest.tar").stat().st_size


def test_adapters_and_pins(run):
    names = run("docs/how-to/adapters.md")
    assert names["kl"] > 0


def test_a_restart_reuses_a_label(run, reader):
    for _ in range(2):
        run("docs/how-to/restart.md")
        assert reader.client.status()["version"] == "40"
    reader.client.take_over()


def test_an_episode(run):
    batch = run("docs/how-to/agents.md")["batch"]
    assert len(batch.token_ids) == 1 and batch.loss_mask.any()


def test_harnesses(run):
    names = run("docs/how-to/harnesses.md")
    assert names["response"].usage.input_tokens == names["message"].usage.input_tokens > 0


def test_tools(run):
    assert run("docs/how-to/tools.md")["messages"][1].role == "assistant"


def test_a_schema(run, reader):
    for sample in run("docs/how-to/constraints.md")["result"]["samples"]:
        assert reader.client.decode(sample["token_ids"]).startswith("{")


def test_rewards_and_their_export(run, reader, rewards):
    names = run("docs/how-to/rewards.md")
    assert reader.client.read_rollout(names["result"])["scores"] == {"reward": [1, 0, 0, 1]}
    scored = f"/v1/rollouts/{names['task'].parent.id}"
    assert until(lambda: reader.http.get(scored).json().get("scores")) == {"length": [5, 5]}

    reader.client.update_weights(reader.model, "410")
    worst = reader.client.generate(PROMPT, max_tokens=2)
    reader.client.record_scores(worst, {"reward": [0]})
    run("docs/how-to/archive.md")
    assert [row["id"] for row in lines_of(reader.home / "worst.jsonl")] == [worst["id"]]
    assert (reader.home / "run.parquet").stat().st_size


def test_files_of_prompts(run, reader):
    run("docs/how-to/prompt-files.md")
    assert [len(row["samples"]) for row in lines_of(reader.home / "samples.jsonl")] == [4, 4]


def test_status_and_curl(run, reader, capfd):
    run("docs/how-to/monitor.md")
    assert "serving" in capfd.readouterr().out
    run("docs/reference/http.md")
    assert not reader.client.update_weights(reader.home / "checkpoint")["changed"]


def test_an_audit(run, reader, capfd):
    reader.client.read_rollout(reader.client.generate(PROMPT, max_tokens=2))
    run("docs/how-to/audit.md")
    assert "Passed" in capfd.readouterr().out


def test_no_page_with_snippets_is_left_out():
    source = Path(__file__).read_text()
    assert [page for page in PAGES if any(map(runs_here, snippets(page))) and f'run("{page}")' not in source] == []


def test_rollouts_work_in_groups_and_as_a_chords_header(reader, at_home, rewards):
    def rollouts():
        return [reader.client.signature(PROMPT, max_tokens=length, ignore_eos=True) for length in (3, 1, 2)]

    results = group(rollouts()).delay().get(timeout=60)
    assert [rewards.score(result) for result in results] == [[3], [1], [2]]
    first = rewards.app.signature("celery.accumulate", kwargs={"index": 0})
    assert [rewards.score(result) for result in chord(rollouts())(first).get(timeout=60)] == [[3], [1], [2]]
    assert chord(each | rewards.score.s() for each in rollouts())(first).get(timeout=60) == [[3], [1], [2]]


def test_a_reward_follows_a_cancelled_rollout_to_a_named_queue(reader, at_home, rewards):
    with reader.client.paused():
        scored = (reader.client.signature(PROMPT, n=2) | rewards.score.s().set(queue="named")).delay()
        reader.client.abort([scored.parent.id])
        assert scored.get(timeout=60) == [0, 0]


def test_a_rollout_follows_a_trainers_task(reader, at_home, rewards):
    rollout = reader.client.signature(PROMPT, max_tokens=2, ignore_eos=True)
    first = rewards.app.signature("celery.accumulate", args=[1])
    assert (first | rollout | rewards.score.s()).delay().get(timeout=60) == [2]


def test_a_stock_app_sends_an_operation(reader, at_home, rewards):
    reader.client.pause("keep")
    assert rewards.app.send_task("regatta.resume", queue="control").get(timeout=60)["paused"] is False
