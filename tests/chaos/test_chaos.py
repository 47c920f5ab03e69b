import copy
from functools import partial

import pytest

from tests.chaos.agent import APIS
from tests.chaos.archive import archive_problems, archived_episode_problems
from tests.chaos.checker import TOLERANCE, check, results_by_task
from tests.chaos.run import FAULTS, run_chaos
from tests.chaos.trainer import HYBRID
from tests.chaos.trajectories import episode_problems
from tests.chaos.transfers import transfer_problems
from tests.checks import largest_gap
from tests.torch_python import TORCH_PYTHON


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    folder, python = tmp_path_factory.mktemp("chaos"), TORCH_PYTHON if TORCH_PYTHON.exists() else None
    return run_chaos(folder, faults=len(FAULTS), seed=1, model_type=HYBRID, torch_python=python)


def test_a_short_run_has_no_violation(history):
    violations, figures = check(history)
    assert violations == []
    assert len(figures["faults"]) == len(FAULTS)
    assert figures["updates"] > 3 and figures["samples that span versions"] > 0
    assert figures["turns that went on from another"] > 0 and figures["constrained rollouts"] > 0
    assert figures["tasks of a stock Celery app"] > 0 and figures["diverged adapters refused"] > 0
    assert figures["rollouts archived"] > 0 and figures["episodes archived"] > 0
    assert figures["rollouts split among workers"] > 0 and figures["times that samples were given back"] > 0
    assert figures["tokens compared with whole groups"] > 0
    assert figures["samples with routed experts"] > 0
    assert all(figures[f"turns through {api.path}"] > 0 for api in APIS)


def test_the_checker_catches_a_broken_transfer_that_became_a_version(history, torch_python):
    transfers = copy.deepcopy(history.transfers)
    assert transfers.has_both_kinds
    transfers.sent[min(transfers.confirmed)] = "ended early", None
    assert any("was broken" in problem for problem in transfer_problems(transfers, history.writes))


def test_the_audit_of_an_honest_fleet_finds_no_bit_changed(history):
    last = history.audits[-1]
    assert (last["passed"], last["tolerance"], last["largest_difference"]) == (True, 0, 0)
    assert len(history.audits) > 1 and not any(result["largest_difference"] for result in history.audits)


def _last_rollout(history):
    """Turns and the parts of a continued rollout are left out."""
    plain = {prompt for prompt, asked in history.notes.rollouts.items() if not asked.joined}
    return next(
        (task_id, record)
        for task_id, record in reversed(history.writes)
        if record["status"] == "SUCCESS" and record["result"].get("samples", [{}])[0].get("finish_reason") == "length"
        if tuple(record["result"]["prompt_token_ids"]) in plain and task_id not in history.questions
    )


def end_twice(history):
    history.writes.append(_last_rollout(history))


def never_end(history):
    history.writes.remove(_last_rollout(history))


def overspend(history):
    history.notes.rollouts[tuple(_last_rollout(history)[1]["result"]["prompt_token_ids"])].max_tokens -= 1


def repeat_in_stream(history):
    asked = next(asked for asked in history.notes.rollouts.values() if asked.whole and asked.delivered[0])
    asked.delivered[0].append(asked.delivered[0][-1])


@pytest.mark.parametrize(
    ("falsify", "found"),
    [(end_twice, "ended 2 times"), (never_end, "ended 0 times"), (overspend, "budget"), (repeat_in_stream, "stream")],
)
def test_the_checker_catches_a_falsified_history(history, falsify, found, monkeypatch):
    monkeypatch.setattr("tests.chaos.checker.largest_gap", lambda *_: 0.0)  # Scoring is most of the time.
    falsified = copy.deepcopy(history)
    falsify(falsified)
    assert any(found in violation for violation in check(falsified)[0])


def test_the_checker_catches_a_falsified_expert(history):
    plain = {prompt: asked for prompt, asked in history.notes.rollouts.items() if not asked.joined}
    result = next(
        copy.deepcopy(result)
        for result in results_by_task(history).values()
        if result["samples"][0].get("routed_experts") and tuple(result["prompt_token_ids"]) in plain
        if not result["samples"][0]["weight_versions"][-1].get("stale_kv")
    )
    asked = plain[tuple(result["prompt_token_ids"])]
    gap = partial(largest_gap, result, history.notes.weights[asked.policy], asked.allowed, asked.experts_start)
    assert gap() < TOLERANCE
    chosen = result["samples"][0]["routed_experts"][-1][0]
    chosen[0] = min({0, 1, 2, 3} - set(chosen))
    assert gap() > TOLERANCE


def lose_a_turn(trajectories, given):
    for trajectory in trajectories:
        trajectory["turns"] = [turn for turn in trajectory["turns"] if turn["task_id"] != given.task_id]


def repeat_turns(trajectories, given):
    trajectories += trajectories


def change_an_id(trajectories, given):
    given.token_ids[0] += 1


def encode_anew(trajectories, given):
    given.parent.token_ids.append(0)


@pytest.mark.parametrize(
    ("falsify", "found"),
    [(lose_a_turn, "is lost"), (repeat_turns, "2 times"), (change_an_id, "was given"), (encode_anew, "turn before")],
)
def test_the_checker_catches_a_falsified_episode(history, falsify, found):
    turns = ((played, given) for played in history.notes.episodes.values() for given in played.given)
    played, given = copy.deepcopy(next(pair for pair in turns if pair[1].parent and pair[1].token_ids))
    falsify(played.readings[-1]["trajectories"], given)
    assert any(found in problem for problem in episode_problems(played, results_by_task(history)))


@pytest.mark.parametrize(
    ("falsify", "found"),
    [
        (lambda kept, rollout: kept.rollouts.append(rollout), "2 times"),
        (lambda kept, rollout: kept.rollouts.remove(rollout), "is not archived"),
        (lambda kept, rollout: rollout["samples"][0]["logprobs"].append(0.0), "otherwise"),
    ],
)
def test_the_checker_catches_a_falsified_archive(history, falsify, found):
    kept = copy.deepcopy(history.archive)
    falsify(kept, next(one for one in kept.rollouts if one["samples"]))
    assert any(found in problem for problem in archive_problems(kept, results_by_task(history), {}))


@pytest.mark.parametrize(
    ("falsify", "found"),
    [
        (lambda kept, episode: kept.episodes.append(episode), "2 times"),
        (lambda kept, episode: kept.episodes.remove(episode), "0 times"),
        (lambda kept, episode: episode["trajectories"][0]["logprobs"].append(0.0), "otherwise"),
        (lambda kept, episode: episode["messages"].pop(), "otherwise"),
    ],
)
def test_the_checker_catches_a_falsified_archived_episode(history, falsify, found):
    kept = copy.deepcopy(history.archive)
    falsify(kept, next(one for one in kept.episodes if one["trajectories"]))
    assert any(found in problem for problem in archived_episode_problems(kept, history.notes.episodes))


@pytest.mark.parametrize(("plant", "found"), [("mislabel", "log-probability"), ("late_swap", "had returned")])
def test_the_checker_catches_a_bug_planted_in_the_engine(tmp_path, plant, found):
    history = run_chaos(tmp_path, faults=0, seed=2, workers=1, plant=plant)
    assert any(found in violation for violation in check(history)[0])
    # A late swap still gives each token its true label, so only the other bug is the audit's to find.
    assert any(result["different"]["tokens"] for result in history.audits) == (plant == "mislabel")
