import math
from collections import Counter

import numpy as np
import pytest

from orchestrator.text.tokenizer import Tokenizer
from tests import plain_llama
from tests.engine.chunks import Sample
from tests.engine.driving import Run, expected_logprobs, generate, rollout, start, step
from tests.tiny import EOS_TOKEN_ID, VOCAB_SIZE, write_tiny_model
from workers.engine.sampling import streams, uniform


@pytest.fixture
def engine(model_a, kernels):
    return start(model_a, kernels=kernels)


def next_distribution(folder, one):
    return np.exp(plain_llama.logprobs(folder, one.prompt_token_ids)[-1])


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({}, lambda ranked: len(ranked)),
        ({"top_k": 4}, lambda ranked: 4),
        ({"top_p": 0.6}, lambda ranked: 1 + (ranked.cumsum() < 0.6).sum()),
        ({"min_p": 0.2}, lambda ranked: (ranked >= 0.2 * ranked[0]).sum()),
        ({"top_k": 6, "top_p": 0.7}, lambda ranked: 1 + (ranked.cumsum() < 0.7 * ranked[:6].sum()).sum()),
    ],
)
def test_draws_and_logprobs_follow_the_processed_distribution(engine, model_a, fields, kept):
    one = rollout(n=1000, max_tokens=1, temperature=1.5, logprobs=20, **fields)
    heated = next_distribution(model_a, one) ** (1 / 1.5)
    order = np.argsort(-heated)
    order = order[: kept(heated[order] / heated.sum())]
    expected = dict(zip(order.tolist(), heated[order] / heated[order].sum(), strict=True))

    samples = generate(engine, one)
    logprobs = [math.log(expected[sample.token_ids[0]]) for sample in samples]
    assert [sample.logprobs[0] for sample in samples] == pytest.approx(logprobs, abs=1e-4)
    top = {token: math.log(share) for token, share in list(expected.items())[:20]}
    assert [token for token, _ in samples[0].top_logprobs[0]] == list(top)
    assert dict(samples[0].top_logprobs[0]) == pytest.approx(top, abs=1e-4)
    counts = Counter(sample.token_ids[0] for sample in samples)
    for token, share in expected.items():
        assert abs(counts[token] - 1000 * share) < 2 + 4 * math.sqrt(1000 * share)


@pytest.mark.parametrize(
    ("setting", "fields"),
    [
        ("processed_logprobs", {"temperature": 0.5, "logprobs_mode": "raw_logprobs"}),
        ("raw_logprobs", {"temperature": 0.5}),
        ("processed_logprobs", {"temperature": 0.0}),
    ],
)
def test_raw_logprobs_are_the_models_own(model_a, kernels, setting, fields):
    one = rollout(top_p=0.5, repetition_penalty=2.0, **fields)
    (sample,) = generate(start(model_a, kernels=kernels), one.settled(setting))
    assert sample.logprobs == pytest.approx(expected_logprobs(model_a, one, sample), abs=1e-4)


def test_presence_and_frequency_count_only_the_output(engine, model_a):
    one = rollout(max_tokens=30, presence_penalty=-1.5, frequency_penalty=0.4)
    (sample,) = generate(engine, one)
    assert len(set(sample.token_ids)) < 30
    rows = plain_llama.logprobs(model_a, one.prompt_token_ids + sample.token_ids)[len(one.prompt_token_ids) - 1 :]
    for position, token in enumerate(sample.token_ids):
        counts = np.bincount(np.array(sample.token_ids[:position], int), minlength=VOCAB_SIZE)
        scores = rows[position] + 1.5 * (counts > 0) - 0.4 * counts
        assert sample.logprobs[position] == pytest.approx(scores[token] - np.logaddexp.reduce(scores), abs=1e-4)


def test_repetition_counts_the_prompt_too(engine):
    def repeats(penalty):
        (sample,) = generate(engine, rollout(range(200), max_tokens=20, temperature=0.0, repetition_penalty=penalty))
        return 220 - len({*range(200), *sample.token_ids})

    assert (repeats(100.0), repeats(0.01)) == (0, 20)


@pytest.mark.parametrize(
    ("fields", "greedy"),
    [
        ({"temperature": 1e-30}, True),
        ({"temperature": 5e-324, "min_p": 5e-324}, True),
        ({"temperature": 1e30, "top_k": 1}, True),
        ({"top_p": 5e-324}, True),
        ({"min_p": 1.0}, True),
        ({"temperature": 1e30}, False),
        ({"temperature": 1.7e308, "top_p": 0.5, "min_p": 5e-324}, False),
        ({"top_k": 10**40, "max_version_lag": 10**40, "seed": 2**63 - 1, "cache_salt": "\N{SAILBOAT}"}, False),
        ({"top_p": 1 - 1e-16, "top_k": VOCAB_SIZE - 1, "min_tokens": 12, "stop_token_ids": [1, 2, 3]}, False),
        ({"min_tokens": 12, "stop_token_ids": list(range(VOCAB_SIZE))}, False),
    ],
)
def test_extreme_values_give_finite_results(engine, fields, greedy):
    (sample,), (most_likely,) = Run(engine, rollout(logprobs=20, **fields), rollout(temperature=0.0)).finish()
    assert len(sample.token_ids) == 12
    assert (sample.token_ids == most_likely.token_ids) == greedy
    assert all(-math.inf < logprob <= 0 for logprob in sample.logprobs)
    assert all(-math.inf < logprob <= 0 for top in sample.top_logprobs for _, logprob in top)


def test_random_numbers_are_uniform_and_independent_along_each_argument():
    grid = np.array([uniform(streams(seed, 24)[:, None], np.arange(24)) for seed in range(24)])
    assert len(np.unique(grid)) == grid.size
    assert np.histogram(grid, bins=8, range=(0, 1))[0] == pytest.approx([grid.size / 8] * 8, rel=0.1)
    for axis in range(3):
        assert abs(np.corrcoef(grid.ravel(), np.roll(grid, 1, axis).ravel())[0, 1]) < 0.04


def test_a_stop_token_is_kept_and_named(engine):
    (free,) = generate(engine, rollout())
    token = free.token_ids[3]
    (sample,) = generate(engine, rollout(stop_token_ids=[token]))
    assert sample.token_ids == free.token_ids[: free.token_ids.index(token) + 1]
    assert (sample.finish_reason, sample.stop_reason, free.finish_reason) == ("stop", token, "length")


def test_end_tokens_wait_for_min_tokens(tmp_path, kernels):
    engine = start(write_tiny_model(tmp_path, eos_token_id=list(range(EOS_TOKEN_ID, VOCAB_SIZE))), kernels=kernels)
    (sample,) = generate(engine, rollout(ignore_eos=False, min_tokens=4, logprobs=5))
    assert [token >= EOS_TOKEN_ID for token in sample.token_ids] == [False] * 4 + [True]
    assert [len(top) for top in sample.top_logprobs] == [2] * 4 + [5]
    assert (sample.finish_reason, sample.stop_reason) == ("stop", None)
    assert len(generate(engine, rollout(ignore_eos=True))[0].token_ids) == 12


def test_a_stop_string_may_span_tokens_and_workers(engine, model_a):
    tokenizer = Tokenizer.from_folder(model_a)
    (free,) = generate(engine, rollout(max_tokens=60))
    pieces = [tokenizer.decode([token]) for token in free.token_ids]
    last = next(index for index in range(2, 60) if all(p and p.isascii() for p in pieces[index - 2 : index + 1]))
    string = "".join(pieces[last - 2 : last + 1])
    one = rollout(max_tokens=60, stop=["never drawn", string])

    (sample,) = generate(engine, one)
    assert (sample.token_ids, sample.stop_reason) == (free.token_ids[: last + 1], string)
    engine.add("moved", one, [Sample(free.token_ids[:last])])
    (chunk,) = step(engine)["moved"]
    assert (chunk.finish_reason, chunk.stop_reason) == ("stop", string)
    (early,) = generate(engine, rollout(max_tokens=60, stop=[string], min_tokens=last + 2))
    assert len(early.token_ids) > last + 2


@pytest.mark.parametrize(("temperature", "divisor"), [(0.7, 0.7), (0.0, 1.0)])
def test_tempered_logprobs_have_the_temperature_and_no_truncation(engine, model_a, temperature, divisor):
    one = rollout(temperature=temperature, top_p=0.5, max_tokens=1, logprobs_mode="tempered_logprobs")
    (sample,) = generate(engine, one)
    scaled = plain_llama.logprobs(model_a, one.prompt_token_ids)[-1] / divisor
    assert sample.logprobs == pytest.approx([scaled[sample.token_ids[0]] - np.logaddexp.reduce(scaled)], abs=1e-4)
