import numpy as np
import pytest

from tests import plain_llama
from tests.engine.chunks import Sample
from tests.engine.driving import Run, generate, load, rollout, start, step, swap
from workers.engine import scoring as prompt_scoring

PROMPT = [(11 * index) % 300 for index in range(45)]


def assert_scored_by(folder, version, one, sample):
    prompt, scores = one.prompt_token_ids, sample.prompt_scores
    rows = plain_llama.logprobs(folder, prompt)[:-1]
    assert scores["version"] == sample.weight_versions[0]["version"] == version
    assert "stale_kv" not in sample.weight_versions[0]
    expected = [row[token] for row, token in zip(rows, prompt[1:], strict=True)]
    assert scores["logprobs"] == pytest.approx([None, *expected], abs=1e-4)
    tops = [[(t, pytest.approx(row[t], abs=1e-4)) for t in np.argsort(-row)[: one.prompt_logprobs]] for row in rows]
    assert scores["top_logprobs"] == ([[], *tops] if one.prompt_logprobs else [])


@pytest.mark.parametrize(("length", "count", "budget"), [(1, 0, 512), (1, 2, 512), (45, 0, 512), (45, 3, 11)])
def test_scores_are_the_models_own_and_come_once(model_a, kernels, length, count, budget):
    fields = {"temperature": 0.5, "top_k": 3, "repetition_penalty": 1.5, "min_tokens": 2}
    one = rollout(PROMPT[:length], n=3, prompt_logprobs=count, **fields)
    run = Run(start(model_a, kernels=kernels, max_num_batched_tokens=budget), rollout(), one)
    assert_scored_by(model_a, "0", one, run.finish()[1][0])
    assert [chunk.sample for chunk in run.chunks["r0"] + run.chunks["r1"] if chunk.prompt_scores] == [0]


def test_a_cached_prompt_and_a_twin_in_the_same_step_are_scored_in_full(model_a, kernels):
    engine, one = start(model_a, kernels=kernels, block_size=4), rollout(PROMPT, prompt_logprobs=1)
    generate(engine, rollout(PROMPT))
    for (sample,) in Run(engine, rollout(PROMPT), one, one).finish()[1:]:
        assert_scored_by(model_a, "0", one, sample)


def test_a_preemption_in_mid_prompt(model_a, kernels):
    engine = start(model_a, kernels=kernels, block_size=4, num_kv_blocks=14, max_num_batched_tokens=6)
    one = rollout(PROMPT, prompt_logprobs=2, max_tokens=2)
    run = Run(engine, rollout(), one).step(6)
    assert (engine.stats().preemptions, run.chunks["r1"]) == (1, [])
    assert_scored_by(model_a, "0", one, run.finish()[1][0])


@pytest.mark.parametrize("keep_kv", [False, True])
def test_a_swap_in_mid_prompt(model_a, model_b, kernels, keep_kv):
    engine, one = start(model_a, kernels=kernels, max_num_batched_tokens=16), rollout(PROMPT, prompt_logprobs=2)
    run = Run(engine, rollout(), one).step(2)
    swap(engine, load(engine, model_b), "b", 1, keep_kv=keep_kv)
    (other,), (sample,) = run.finish()
    assert_scored_by(model_b, "b", one, sample)
    assert other.weight_versions[-1].get("stale_kv", False) == keep_kv


@pytest.mark.parametrize("begun", [0, 1])
def test_a_continued_rollout_scores_only_if_sample_0_has_no_token(model_a, begun):
    engine, saved = start(model_a), [Sample(), Sample()]
    saved[begun] = Sample([7], first_commit=0)
    engine.add("r", rollout(PROMPT, n=2, prompt_logprobs=0), saved)
    assert [chunk.prompt_scores is not None for chunk in step(engine)["r"]] == [begun == 1, False]


def test_logits_are_made_a_few_rows_at_a_time(model_a, kernels, monkeypatch):
    engine, one, heights = start(model_a, kernels=kernels), rollout(PROMPT, prompt_logprobs=1, max_tokens=1), []
    run = engine.backend.run

    def watched(batch, *more):
        heights.extend(len(draws.logit_rows) for draws in batch.draws)
        return run(batch, *more)

    monkeypatch.setattr(prompt_scoring, "SCORED_ROWS", 16)
    monkeypatch.setattr(engine.backend, "run", watched)
    assert_scored_by(model_a, "0", one, generate(engine, one)[0])
    assert heights == [1, 16, 16, 12]


def test_scoring_changes_no_sample_and_its_group_still_shares_the_prompt(model_a):
    plain, scoring = start(model_a), start(model_a)
    assert generate(scoring, rollout(PROMPT, n=3, prompt_logprobs=5)) == generate(plain, rollout(PROMPT, n=3))
    assert scoring.stats() == plain.stats()
