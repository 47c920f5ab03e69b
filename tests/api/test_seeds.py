"""A seeded trajectory is the same sample, however many requests it takes."""

import pytest

from tests.api.calls import PROMPT, post


def sglang(http, ids, count):
    sampling = {"sampling_seed": 5, "max_new_tokens": count, "ignore_eos": True}
    return post(http, "/generate", input_ids=ids, sampling_params=sampling)["output_ids"]


def vllm(http, ids, count):
    sampling = {"seed": 5, "max_tokens": count, "ignore_eos": True}
    return post(http, "/inference/v1/generate", token_ids=ids, sampling_params=sampling)["choices"][0]["token_ids"]


def openai(path):
    def draw(http, ids, count):
        body = {"seed": 5, "max_tokens": count, "ignore_eos": True, "return_token_ids": True}
        return post(http, path, prompt_token_ids=ids, **body)["choices"][0]["token_ids"]

    return draw


@pytest.mark.parametrize("draw", [sglang, vllm, openai("/v1/completions"), openai("/v1/chat/completions")])
def test_two_requests_draw_the_tokens_of_one(fleet, http, draw):
    (whole,) = fleet.client.generate(PROMPT, seed=5, max_tokens=12, ignore_eos=True)["samples"]
    first = draw(http, PROMPT, 6)
    assert first + draw(http, PROMPT + first, 6) == whole["token_ids"]
