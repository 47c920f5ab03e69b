"""A sampling mask has exactly the ids that could have been drawn."""

from collections import defaultdict

import numpy as np
import pytest

from tests.engine.driving import load, rollout, start
from tests.plain_llama import PlainLlama

TRUNCATIONS = [
    {},
    {"temperature": 0.0},
    {"top_k": 7, "n": 3},
    {"top_p": 0.6, "temperature": 1.5, "logprobs_mode": "raw_logprobs"},
    {"min_p": 0.1, "top_k": 12, "top_p": 0.9, "presence_penalty": 2.0},
    {"min_tokens": 3, "stop_token_ids": list(range(30, 70))},
]


def allowed(logprobs, one, output):
    """The definition, for the token that follows `output`."""
    scores = logprobs.copy()
    scores[list(set(output))] -= one.presence_penalty
    if len(output) < one.min_tokens:
        scores[one.stop_token_ids] = -np.inf
    if not one.temperature:
        return [scores.argmax()]
    weights = np.exp((scores - scores.max()) / one.temperature)
    kept = [token for token in np.argsort(-weights) if weights[token] > one.min_p][: max(one.top_k, 0) or None]
    before = (np.cumsum(weights[kept]) - weights[kept]) / weights[kept].sum()
    return sorted(np.array(kept)[before < one.top_p])


def check_masks(engine, folders, truncations, max_tokens=5):
    """`folders` has the weights of each lane. Rollouts that ask for masks alternate with some that do not."""
    batch, outputs = {}, defaultdict(list)
    for seed, fields in enumerate(truncations):
        policy = list(folders)[seed % len(folders)]
        batch[f"plain{seed}"] = rollout(seed=seed, max_tokens=2, policy=policy)
        fields = {"max_tokens": max_tokens - seed % 2, "policy": policy} | fields
        batch[f"masked{seed}"] = rollout(seed=seed, return_sampling_mask=True, **fields)
    plain = {lane: PlainLlama(folder) for lane, folder in folders.items()}
    for name, one in batch.items():
        engine.add(name, one, lane=one.policy or "")
    while engine.has_work:
        output = engine.step_columns()
        ids, bounds = output.masks
        assert (ids.dtype, bounds.dtype, len(bounds)) == (np.int32, np.int64, len(output.samples) + 1)
        for key, token, mask in zip(output.samples, output.drawn.token_ids, np.split(ids, bounds[1:-1]), strict=True):
            one, earlier = batch[key[0]], outputs[key]
            logprobs = plain[one.policy].logprobs(one.prompt_token_ids + earlier)[-1]
            assert mask.tolist() == (allowed(logprobs, one, earlier) if one.return_sampling_mask else [])
            assert token in mask or not one.return_sampling_mask
            earlier.append(token)


def test_masks_follow_every_truncation_across_two_bases(model_a, model_b, kernels):
    engine = start(model_a, kernels=kernels)
    engine.assign("b", load(engine, model_b), None, "b", 0, keep_kv=False)
    check_masks(engine, {None: model_a, "b": model_b}, TRUNCATIONS)


def test_masks_keep_their_rows_when_samples_end_in_an_overlapped_step(model_a):
    check_masks(start(model_a, threads=2), {None: model_a}, TRUNCATIONS[:4])


@pytest.mark.parametrize("asks", [False, True])
def test_a_step_has_masks_only_if_a_rollout_asks(model_a, asks):
    engine = start(model_a, kernels="portable")
    engine.add("r", rollout(return_sampling_mask=asks))
    assert (engine.step_columns().masks is not None) == asks
