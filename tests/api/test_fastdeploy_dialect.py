"""What FastDeploy's clients send, and what its words mean."""

import uuid
from contextlib import closing

import numpy as np
import pytest

from tests.api.calls import PROMPT, complete, expected, first_choice, post, stream, version
from tests.plain_llama import logprobs

CHAT = "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "hi"}]
ASKED = {"max_tokens": 6, "seed": 3, "ignore_eos": True, "logprobs": 0}


def fastdeploy_logprobs(model, tokens, temperature, top_p):
    """The model's own scores, divided by the temperature, then cut to `top_p` and normalised again."""
    scores = []
    for row, token in zip(logprobs(model, PROMPT + tokens)[len(PROMPT) - 1 :], tokens, strict=False):
        weights = np.exp(row / temperature)
        ranked = np.sort(weights / weights.sum())[::-1]
        kept = ranked[ranked.cumsum() - ranked <= top_p]
        scores.append(np.log(weights[token] / weights.sum() / kept.sum()))
    return pytest.approx(scores, abs=2e-3)


@pytest.mark.parametrize(
    ("scaled", "normalized", "temperature", "top_p"),
    [
        (False, False, 0.7, 0.5),
        (False, None, 0.7, 0.5),
        (True, None, 0.7, 0.5),
        (True, True, 0.7, 0.5),
        (None, True, 1, 0.5),
        (False, True, 0.7, 1),
        (True, False, 0.8, 0),
        (False, True, 0.8, 0),
        (False, False, 0.8, 0),
    ],
)
def test_its_flags_choose_the_log_probabilities(http, models, scaled, normalized, temperature, top_p):
    flags = {"temp_scaled_logprobs": scaled, "top_p_normalized_logprobs": normalized}
    choice = first_choice(http, **ASKED, **flags, temperature=temperature, top_p=top_p)
    assert choice["token_ids"] == first_choice(http, **ASKED, temperature=temperature, top_p=top_p)["token_ids"]
    assert choice["logprobs"]["token_logprobs"] == fastdeploy_logprobs(
        models[0], choice["token_ids"], temperature if scaled else 1, top_p if normalized else 1
    )


def test_flags_that_no_mode_matches_are_refused_if_log_probabilities_are_wanted(http):
    for name, body in [
        ("top_p_normalized_logprobs", {"top_p_normalized_logprobs": True}),
        ("top_p_normalized_logprobs", {"top_p_normalized_logprobs": True, "temp_scaled_logprobs": True, "top_k": 3}),
        ("temp_scaled_logprobs", {"temp_scaled_logprobs": True, "repetition_penalty": 1.2}),
        ("logprobs_mode", {"temp_scaled_logprobs": True, "logprobs_mode": "raw_logprobs"}),
    ]:
        body |= {"prompt": PROMPT, "temperature": 0.7, "top_p": 0.5, "max_tokens": 1}
        assert post(http, "/v1/completions", 400, **body, logprobs=0)["error"]["param"] == name
        post(http, "/v1/completions", **body)


def test_its_usual_request_is_greedy_and_ends_when_the_context_is_full(http, models):
    prompt = [5] * 500
    usual = {"model": "null", "top_p": 0, "logprobs": True, "max_tokens": 10_000, "stop": "", "ignore_eos": True}
    choice = first_choice(http, **usual, prompt=prompt, temperature=0.9)
    assert (len(choice["token_ids"]), choice["finish_reason"]) == (12, "length")
    assert choice["token_ids"] == logprobs(models[0], prompt + choice["token_ids"])[499:-1].argmax(axis=1).tolist()
    assert choice["logprobs"]["token_logprobs"] == expected(models[0], prompt, choice["token_ids"])
    assert post(http, "/v1/completions", 400, **usual, prompt=prompt, min_tokens=13)["error"]["param"] == "min_tokens"


def test_values_are_converted(http):
    loose = {"max_tokens": 6.0, "seed": "3", "ignore_eos": "true", "n": "1", "stream": 0, "use_beam_search": "false"}
    choice = first_choice(http, **loose, prompt=[float(token) for token in PROMPT], temperature="0.5")
    assert choice["token_ids"] == first_choice(http, **ASKED, temperature=0.5)["token_ids"]


def test_a_negative_seed_repeats_but_minus_one_is_random(http):
    def draws(seed):
        return {tuple(first_choice(http, seed=seed, temperature=5, ignore_eos=True)["token_ids"]) for _ in range(2)}

    assert (len(draws(-7)), len(draws(-1))) == (1, 2)


def test_ids_are_also_in_the_message_and_its_deltas(http):
    asked = {"messages": MESSAGES, "max_tokens": 8, "seed": 1}
    assert post(http, CHAT, **asked)["choices"][0]["message"].keys() == {"role", "content"}
    [choice] = post(http, CHAT, **asked, return_token_ids=True)["choices"]
    assert choice["message"]["prompt_token_ids"] == choice["prompt_token_ids"]
    assert choice["message"]["completion_token_ids"] == choice["token_ids"]
    deltas = [event["choices"][0]["delta"] for event in stream(http, CHAT, **asked, return_token_ids=True)]
    assert [delta["prompt_token_ids"] for delta in deltas if delta["prompt_token_ids"]] == [choice["prompt_token_ids"]]
    assert [token for delta in deltas for token in delta["completion_token_ids"]] == choice["token_ids"]


def test_metadata_holds_fields_that_the_body_lacks(http):
    metadata = ASKED | {"max_tokens": 2, "prompt_token_ids": PROMPT, "return_token_ids": True, "task": "sums"}
    [choice] = post(http, CHAT, messages=[], metadata=metadata, max_tokens=6)["choices"]
    assert choice["token_ids"] == first_choice(http, **ASKED)["token_ids"]
    assert post(http, CHAT, 400, messages=MESSAGES, metadata={"bad_words": ["a"]})["error"]["param"] == "bad_words"


def test_weights_are_cleared_published_and_loaded(http, fleet, models):
    assert http.get("/ping").status_code == http.post("/ping").status_code == 200
    assert http.get("/clear_load_weight").json()["result"]["asleep"] == ["kv_cache", "weight"]
    label = uuid.uuid4().hex
    post(http, "/v1/update_weights", model_path=str(models[1]), version=label)
    result = http.get("/update_model_weight").json()["result"]
    assert (result["asleep"], result["paused"], result["version"], version(fleet)) == ([], False, label, label)
    [choice] = complete(http, **ASKED)["choices"]
    assert choice["logprobs"]["token_logprobs"] == expected(models[1], PROMPT, choice["token_ids"])


def test_a_greedy_top_p_keeps_the_temperature_in_the_fleets_tempered_mode(stack):
    stack.start(1, {"logprobs_mode": "tempered_logprobs"})
    with closing(stack.start_api()) as http:
        asked = {"top_p": 0, "temperature": 0.5, "logprobs": 0, "max_tokens": 4}
        named = first_choice(http, **asked, logprobs_mode="tempered_logprobs")
        assert first_choice(http, **asked)["logprobs"] == named["logprobs"]
