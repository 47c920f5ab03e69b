"""Scoring a sample's tokens again gives the log-probabilities with which they were drawn."""

import math
from concurrent.futures import wait

import pytest

from orchestrator.coordinator.audit.spans import rescoring
from orchestrator.errors import InvalidRequest
from orchestrator.protocol.rollouts import Rollout
from tests.engine.driving import Run, generate, rollout, start
from tests.tiny import EOS_TOKEN_ID, VOCAB_SIZE
from workers.engine import scoring

PENALTIES = {"presence_penalty": 0.4, "frequency_penalty": 0.3, "repetition_penalty": 1.3}
ENDS_SOON = {"ignore_eos": False, "logit_bias": {EOS_TOKEN_ID: 4, 9: 3}, "min_tokens": 7}
SETTINGS = {
    "plain": {},
    "greedy": {"temperature": 0},
    "cuts": {"temperature": 0.7, "top_k": 40, "top_p": 0.8, "min_p": 0.05, "logprobs": 2},
    "penalties": PENALTIES | {"top_k": 4},
    "output only": {"repetition_penalty": 2.0, "repetition_includes_prompt": False, "temperature": 0},
    "min_tokens": ENDS_SOON | PENALTIES | {"stop_token_ids": [9]},
    "allowed": ENDS_SOON | {"allowed_token_ids": [EOS_TOKEN_ID, 9, 10, 11], "temperature": 0},
    "grammar": ENDS_SOON | PENALTIES | {"structured_outputs": {"regex": "[a-f]{3}-[0-9]+"}, "top_p": 0.9},
    "closed early": {"structured_outputs": {"choice": ["yes", "no"]}, "min_tokens": 9},
    "raw": PENALTIES | {"logprobs_mode": "raw_logprobs", "temperature": 0.5, "top_k": 3},
    "tempered": PENALTIES | {"logprobs_mode": "tempered_logprobs", "temperature": 0.5, "top_k": 3},
}


def question(one, output, first=0):
    return Rollout.parse(rescoring(one, output, first))


def rescored(engine, one, output, first=0):
    return generate(engine, question(one, output, first))[0].prompt_scores["logprobs"][1:]


@pytest.fixture(scope="module", params=["cpu", "portable"])
def engine(model_a, request):
    return start(model_a, kernels=request.param, max_num_batched_tokens=11, block_size=4)


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_under_any_settings_and_from_any_token(engine, settings, monkeypatch, caplog):
    monkeypatch.setattr(scoring, "SCORED_ROWS", 4)
    one, tolerance = rollout(max_tokens=16, **settings), 0 if engine.backend.is_bit_exact else 1e-4
    (sample,) = generate(engine, one)
    for first in {0, len(sample.token_ids) // 3, len(sample.token_ids) - 1}:
        expected = pytest.approx(sample.logprobs[first:], abs=tolerance, rel=0)
        assert rescored(engine, one, sample.token_ids, first) == expected
    assert "grammar has failed" not in caplog.text


def test_a_token_that_could_not_have_been_drawn_scores_minus_infinity_and_harms_no_other_sample(engine):
    for settings in ({"top_k": 1}, {"allowed_token_ids": [7]}, {"structured_outputs": {"regex": "a+"}}):
        run = Run(engine, question(rollout(**settings), [200, 201, 202]), rollout())
        (asked,), (other,) = run.finish()
        assert asked.prompt_scores["logprobs"][1] == -math.inf and len(other.token_ids) == 12


def test_a_sample_that_fills_the_context_and_is_preempted_while_it_is_scored(model_a):
    engine = start(model_a, block_size=4, num_kv_blocks=12, max_model_len=40, max_num_batched_tokens=6)
    one = rollout(max_tokens=None, **PENALTIES, structured_outputs={"regex": "[0-9]{200}"})
    (sample,) = generate(engine, one)
    asked = question(one, sample.token_ids)
    asked.check_fits(vocab_size=VOCAB_SIZE, max_model_len=40, has_tokenizer=True)
    run = Run(engine, rollout([1, 2, 3, 4, 5]), asked)
    wait([future for _, future in engine._stepper._runner.slow_masks.audits.values()])
    _, (answer,) = run.finish()
    assert (len(sample.token_ids), engine.stats().preemptions) == (35, 1)
    assert answer.prompt_scores["logprobs"][1:] == sample.logprobs


def test_a_groups_prompt_is_computed_once_and_its_output_in_one_step(model_a):
    engine, one = start(model_a, block_size=4), rollout(range(3, 44), n=3, max_tokens=30)
    samples = generate(engine, one)
    engine = start(model_a, block_size=4)
    run = Run(engine, *(question(one, sample.token_ids) for sample in samples)).step()
    assert [answer.prompt_scores["logprobs"][1:] for (answer,) in run.samples()] == [one.logprobs for one in samples]
    assert engine.stats().prefix_hit_tokens == 2 * 40


@pytest.mark.parametrize("change", [{"start": 3}, {"last_token_id": VOCAB_SIZE}, {"prompt_length": 9}])
def test_a_question_outside_its_tokens_is_refused(change):
    asked = rescoring(rollout(), [7, 8, 9])
    asked["rescore"] |= change
    with pytest.raises(InvalidRequest, match="rescore"):
        Rollout.parse(asked).check_fits(vocab_size=VOCAB_SIZE, max_model_len=99, has_tokenizer=True)
