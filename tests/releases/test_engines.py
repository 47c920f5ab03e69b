"""`--engine` classes written against release 0.1.0 still work. The two here are its own, and must not be edited."""

import pytest

from orchestrator.errors import UpdateRefused
from tests.checks import PROMPT, labels, largest_gap


def sample_around_an_update(stack, model):
    before = stack.client.generate(PROMPT, n=2, max_tokens=3, ignore_eos=True)
    assert [worker["outcome"] for worker in stack.client.update_weights(model, "next")["workers"]] == ["swapped"]
    after = stack.client.generate(PROMPT, n=2, max_tokens=3, ignore_eos=True)
    samples = before["samples"] + after["samples"]
    assert [labels(sample) for sample in samples] == [["0"], ["0"], ["next"], ["next"]]
    assert [len(sample["token_ids"]) for sample in samples] == [3] * 4
    return before, after


def test_an_engine_written_from_scratch(stack, models):
    stack.start(engine="tests.releases.light_engine:LightEngine")
    _, after = sample_around_an_update(stack, models[1])
    assert after["samples"][0]["token_ids"] == [0, 0, 0]
    assert stack.client.status()["workers"][0]["dtype"] is None
    asked = {"token_ids": PROMPT, "sampling_params": {"max_tokens": 2, "top_k": 3}}
    choice = stack.start_api().post("/inference/v1/generate", json=asked).raise_for_status().json()["choices"][0]
    assert choice["token_ids"] == [0, 0] and "sampling_mask" not in choice
    with pytest.raises(UpdateRefused, match="LightEngine, cannot serve adapters, pins or further policies"):
        stack.client.pin("next")
    (skipped,) = stack.client.audit()["skipped"]
    assert (skipped["reason"], skipped["tokens"]) == ("load_failed", 14) and "LightEngine" in skipped["detail"]


def test_a_subclass_of_the_real_engine(stack, models, tmp_path):
    steps = tmp_path / "steps"
    stack.start(engine="tests.releases.timed_engine:TimedEngine", env={"STEP_LOG": str(steps)})
    for result in sample_around_an_update(stack, models[1]):
        assert largest_gap(result, {"0": models[0], "next": models[1]}) < 1e-3
    assert {line.split()[-1] for line in steps.read_text().splitlines()} == {"0", "next"}
    assert stack.client.status()["workers"][0]["dtype"] == "float32"
    audit = stack.client.audit()
    assert (audit["checked"]["tokens"], audit["largest_difference"]) == (12, 0)
