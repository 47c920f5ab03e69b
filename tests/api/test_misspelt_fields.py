"""A field that is nearly one of ours, or one of ours in the wrong place, is never ignored."""

import pytest

from tests.api.calls import PROMPT, post
from tests.api.test_peer_fields import BODIES, CHAT, COMPLETIONS, GENERATE, TOKENS, ask, sampled

PLACES = [(COMPLETIONS, False), (CHAT, False), (TOKENS, False), (TOKENS, True), (GENERATE, False), (GENERATE, True)]
MISSPELT = {
    "temprature": "temperature",
    "tempature": "temperature",
    "Temperature": "temperature",
    "weight_verison": "weight_version",
    "maxTokens": "max_tokens",
    "max_token": "max_tokens",
    "max_new_token": "max_new_tokens",
    "topp": "top_p",
    "top-k": "top_k",
    "sede": "seed",
    "sed": "seed",
    "modle": "model",
    "polcy": "policy",
    "strem": "stream",
    "stop_sequences": "stop",
    "log_probs": "logprobs",
}
UNLIKE = ["user", "store", "step", "speed", "service_tier", "prompt_cache_key", "prediction", "x_trace_id", "prompt_id"]


def refusal(response):
    assert response.status_code == 400, response.text
    return response.json()["error"]


@pytest.mark.parametrize(("route", "nested"), PLACES)
def test_a_misspelt_field_is_refused_with_the_nearest_name_and_an_unlike_one_passes(http, route, nested):
    for name, meant in MISSPELT.items():
        error = refusal(ask(http, route, nested, {name: 0}))
        assert error["param"] == name and f"did you mean {meant}" in error["message"]
    assert sampled(ask(http, route, nested, dict.fromkeys(UNLIKE, 1))) == sampled(ask(http, route, nested, {}))


@pytest.mark.parametrize(
    ("route", "nested", "fields", "advice"),
    [
        (COMPLETIONS, False, {"sampling_params": {"temperature": 0}}, "belong in the body"),
        (CHAT, False, {"extra_body": {"top_k": 1}}, "belong in the body"),
        (COMPLETIONS, False, {"top_logprobs": 3}, "not read by this route"),
        (COMPLETIONS, False, {"enable_thinking": False}, "not read by this route"),
        (COMPLETIONS, False, {"include_usage": True}, "belongs in stream_options"),
        (COMPLETIONS, False, {"stream_options": {"include_usge": True}}, "did you mean include_usage"),
        (CHAT, False, {"chat_template_kwargs": {"enableThinking": False}}, "did you mean enable_thinking"),
        (CHAT, False, {"metadata": {"temprature": 0}}, "did you mean temperature"),
        (CHAT, False, {"metadata": {"weight_version": 3}}, "belongs at the top"),
        (TOKENS, True, {"guided_decoding": {"regex": "a"}}, "not supported"),
        (TOKENS, False, {"logprobs": 0}, "belongs in sampling_params"),
        (GENERATE, False, {"temperature": 0}, "belongs in sampling_params"),
        (GENERATE, False, {"skip_special_tokens": False}, "belongs in sampling_params"),
        (GENERATE, True, {"return_logprob": True}, "belongs at the top"),
        (GENERATE, True, {"logprobs": 2}, "not read by this route"),
    ],
)
def test_a_misplaced_field_is_refused(http, route, nested, fields, advice):
    assert advice in refusal(ask(http, route, nested, fields))["message"]


@pytest.mark.parametrize(
    ("route", "fields", "advice"),
    [
        ("/update_weights_from_disk", {"model_path": ".", "weight_verison": "a"}, "did you mean weight_version"),
        ("/update_weights_from_disk", {"model_path": ".", "version": "a"}, "calls it weight_version"),
        ("/update_weights", {"weight_dir": ".", "polcy": "side"}, "did you mean policy"),
        ("/load_lora_adapter", {"lora_name": "a", "lora_path": ".", "bsae": "0"}, "did you mean base"),
        ("/pause", {"mdoe": "keep"}, "did you mean mode"),
        ("/pause_generation?mdoe=in_place", {}, "did you mean mode"),
        ("/resume", {"polcy": "side"}, "did you mean policy"),
        ("/sleep?levle=0", {}, "did you mean level"),
        ("/release_memory_occupation", {"tag": ["kv_cache"]}, "did you mean tags"),
        (f"{COMPLETIONS}?weight_version=0", {"prompt": PROMPT}, "belongs in the body"),
    ],
)
def test_a_control_call_or_a_query_with_such_a_field_is_refused_and_changes_nothing(fleet, http, route, fields, advice):
    before = fleet.client.status()["epoch"]
    assert advice in refusal(http.post(route, json=fields))["message"]
    assert fleet.client.status()["epoch"] == before


def test_a_control_calls_field_is_read_from_its_query_too(fleet, http):
    post(http, "/pause_generation?mode=retract")
    assert fleet.client.status()["pause_mode"] == "keep"
    assert "did you mean policy" in refusal(http.get("/is_paused?polcy=side"))["message"]


@pytest.mark.parametrize(
    ("route", "meant"),
    [("/v1/versions?polcy=side", "policy"), ("/v1/operations?limt=1", "limit"), ("/v1/policy_health?aftr=1", "after")],
)
def test_a_misspelt_query_is_refused(http, route, meant):
    response = http.get(route)
    assert response.status_code == 400 and f"did you mean {meant}" in response.text


def test_a_misplaced_field_passes_if_it_asks_for_nothing(http):
    idle = {"top_logprobs": 0, "return_logprob": False, "add_generation_prompt": True, "tools": [], "topp": None}
    assert sampled(ask(http, COMPLETIONS, False, idle)) == sampled(ask(http, COMPLETIONS, False, {}))


def test_a_turn_and_the_tokenizers_routes_refuse_a_misspelt_field(http):
    turn = post(http, "/v1/episodes")["base_url"] + "/chat/completions"
    assert post(http, turn, 400, **BODIES[CHAT], temprature=0)["error"]["param"] == "temprature"
    assert post(http, "/tokenize", 400, prompt="a", add_special_token=False)["error"]["param"] == "add_special_token"
    assert (
        post(http, "/detokenize", 400, tokens=PROMPT, skipSpecialTokens=True)["error"]["param"] == "skipSpecialTokens"
    )


def test_a_prompts_token_outside_the_top_has_no_rank(http):
    (choice,) = post(http, COMPLETIONS, prompt=PROMPT, prompt_logprobs=1, max_tokens=0)["choices"]
    for token, entries in zip(PROMPT[1:], choice["prompt_logprobs"][1:], strict=True):
        assert entries.pop(str(token))["rank"] is None
        assert [entry["rank"] for entry in entries.values()] == [1]


def test_a_text_in_metadata_is_a_label(http):
    labels = {
        "seed": "7",
        "n": "2",
        "temperature": "0",
        "stop": "a",
        "enable_thinking": "no",
        "reasoning_effort": "some",
    }
    body = {"messages": BODIES[CHAT]["messages"], "max_tokens": 8, "ignore_eos": True, "return_token_ids": True}

    def draw(metadata):
        (choice,) = post(http, CHAT, **body, metadata=metadata)["choices"]
        return choice["token_ids"]

    assert draw(labels | {"temprature": "0"}) != draw(labels)
    assert draw({"seed": 7}) == draw({"seed": 7})
