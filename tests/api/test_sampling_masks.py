import base64

import numpy as np
import pytest

from tests.api.calls import PROMPT, first_choice, post, stream
from tests.checks import oracle

SAMPLING = {"top_k": 5, "ignore_eos": True}
TOKENS = "/inference/v1/generate"


def top_five(model, token_ids):
    """Return each token's mask, and its log-probability within that mask."""
    rows = oracle(model).logprobs([*PROMPT, *token_ids])[len(PROMPT) - 1 : -1]
    masks = np.sort(np.argsort(rows)[:, -5:])
    within = rows[range(len(rows)), token_ids] - np.logaddexp.reduce(np.take_along_axis(rows, masks, 1), axis=1)
    return masks.tolist(), pytest.approx(within, abs=1e-3)


def test_a_choice_has_masks_if_they_are_asked_for_or_trl_would_read_them(http, models):
    sampling = SAMPLING | {"max_tokens": 4, "seed": 1}
    choice = first_choice(http, return_sampling_mask=True, **sampling)
    masks, _ = top_five(models[0], choice["token_ids"])
    assert choice["sampling_mask"] == masks and "sampling_mask" not in first_choice(http, **sampling)
    events = stream(http, TOKENS, token_ids=PROMPT, sampling_params=sampling)
    assert [mask for event in events for mask in event["choices"][0]["sampling_mask"]] == masks
    for changes in ({"top_k": 0}, {"return_sampling_mask": False}):
        [choice] = post(http, TOKENS, token_ids=PROMPT, sampling_params=sampling | changes)["choices"]
        assert "sampling_mask" not in choice


def test_sglang_and_slime_get_masks_with_the_log_probabilities_within_them(http, models):
    sampling = SAMPLING | {"max_new_tokens": 4}
    output = post(http, "/generate", input_ids=PROMPT, sampling_params=sampling, return_sampling_mask=True)
    meta = output["meta_info"]
    given = meta["output_token_sampling_mask"], meta["output_token_sampling_logprobs"]
    assert given == top_five(models[0], output["output_ids"])

    sampling["custom_params"] = {"return_top_p_token_ids": True}
    output = post(http, "/generate", input_ids=PROMPT, sampling_params=sampling, return_logprob=True)
    meta = output["meta_info"]
    ids, offsets = (np.frombuffer(base64.b64decode(meta[f"top_p_token_{name}"]), "<i4") for name in ("ids", "offsets"))
    given = ids.reshape(4, 5).tolist(), [row[0] for row in meta["output_token_logprobs"]]
    assert given == top_five(models[0], output["output_ids"]) and offsets.tolist() == [0, 5, 10, 15, 20]
