import json
import subprocess
import sys

import numpy as np
import psutil
import pytest

from examples.grpo import sums
from examples.trainer_process import TrainerProcess
from tests.stack import ROOT, clean_environment, until
from tests.up import alive


def test_held_out_pairs_are_never_trained_on():
    training, held_out = ({frozenset(problem) for problem in part} for part in sums.split())
    assert held_out
    assert training.isdisjoint(held_out)


def test_only_a_finished_and_correct_reply_is_rewarded():
    replies = [("7 + 5 = 12.", "stop"), ("7 + 5 = 12", "length"), ("12 or 13", "stop"), ("3.12", "stop"), ("", "stop")]
    assert [sums.reward(sums.Problem(7, 5), *reply) for reply in replies] == [1, 0, 0, 0, 0]


def test_the_trainer_learns_from_lagging_samples(fleet, http, models):
    from examples.grpo.policy import Policy
    from examples.grpo.train import Trainer

    def share_of_letters(_problem, reply, _finish_reason):
        """A random model never adds correctly, so it gets something that it can learn."""
        return sum(letter.isascii() and letter.islower() for letter in reply) / max(len(reply), 1)

    trainer = Trainer(fleet.client, Policy(models[0], trained_layers=2), share_of_letters)
    first, last = trainer.run(steps=8, evaluate_every=8, learning_rate=1e-2, seed=0)
    assert last["held_out_reward"] > first["held_out_reward"] + 0.15
    assert last["mean_lag"] > 0
    assert max(first["logprob_gap"], last["logprob_gap"]) <= 1e-3
    assert fleet.client.status()["version"] == "seed-0-step-8"

    def archived_reward():
        query = {"tag": "split:held_out", "version": "seed-0-step-8", "limit": 1000}
        rollouts = http.get("/v1/rollouts", params=query).json()["rollouts"]
        rewards = [rollout["scores"].get("held_out_reward") for rollout in rollouts]
        return len(rewards) == len(trainer.held_out) and all(rewards) and np.mean(rewards)

    assert until(archived_reward) == pytest.approx(last["held_out_reward"], abs=1e-3)


def test_the_demo_runs_on_a_fleet_of_its_own(models, tmp_path):
    log = tmp_path / "log.jsonl"
    command = [sys.executable, "-m", "examples.grpo.train", f"--model={models[0]}", "--steps=1", f"--log={log}"]
    environment = clean_environment() | {"TMPDIR": str(tmp_path)}
    demo = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert demo.returncode == 0, demo.stderr
    assert [json.loads(line)["step"] for line in demo.stdout.splitlines()] == [0, 1]
    assert log.read_text() == demo.stdout
    assert not list(tmp_path.glob("regatta-example-*"))


def test_a_trainer_is_killed_together_with_its_children():
    script = """
import os, subprocess, sys
from examples.trainer_process import report
child = subprocess.Popen([sys.executable, "-c", "import signal; signal.pause()"])
print("an unfinished progress bar", end="")
report(pids=[os.getpid(), child.pid])
child.wait()
"""
    with TrainerProcess([sys.executable, "-c", script], log=None) as trainer:
        parent, child = map(psutil.Process, next(trainer.reports())["pids"])
    assert not parent.is_running()
    until(lambda: not alive([child]))


def test_a_trainer_that_fails_is_quoted():
    with (
        TrainerProcess([sys.executable, "-c", "import a_missing_trainer"], log=None) as trainer,
        pytest.raises(SystemExit, match="No module named 'a_missing_trainer'"),
    ):
        list(trainer.reports())
