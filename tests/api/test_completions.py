import pytest

from tests.api.calls import LONG, PROMPT, complete, expected, first_choice, post, queued, version
from tests.plain_llama import logprobs
from tests.tiny import EOS_TOKEN_ID, VOCAB_SIZE


def test_choices_are_grouped_by_prompt_and_scored_by_their_version(http, fleet, models):
    prompts = ["the hat", PROMPT]
    reply = complete(http, prompt=prompts, n=3, max_tokens=8, logprobs=0, ignore_eos=True, model="tiny")
    ids = [fleet.client.text().encode("the hat"), PROMPT]
    assert [choice["index"] for choice in reply["choices"]] == list(range(6))
    for choice in reply["choices"]:
        prompt = ids[choice["index"] // 3]
        assert choice["prompt_token_ids"] == prompt
        assert choice["token_ids"] == choice["completion_token_ids"]
        assert choice["text"] == fleet.client.text().decode(choice["token_ids"])
        assert choice["logprobs"]["token_logprobs"] == expected(models[0], prompt, choice["token_ids"])
        assert choice["weight_versions"] == [{"version": version(fleet), "start": 0, "end": 8}]
        assert choice["finish_reason"] == "length"
    prompt_tokens = sum(map(len, ids))
    assert reply["usage"] == {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": 48,
        "total_tokens": prompt_tokens + 48,
    }


def test_ids_that_do_not_survive_decoding_are_echoed_and_scored_as_sent(http, fleet, models):
    text = fleet.client.text()
    prompt = [ord("t") + 3, ord("h") + 3, 0xC3 + 3, 1]
    assert text.encode(text.decode(prompt)) != prompt
    choice = first_choice(http, prompt=None, prompt_token_ids=prompt, max_tokens=4, logprobs=0)
    assert choice["prompt_token_ids"] == prompt
    assert choice["logprobs"]["token_logprobs"] == expected(models[0], prompt, choice["token_ids"])


def test_top_logprobs_are_the_likeliest_tokens_and_the_sampled_one(http, models):
    choice = first_choice(http, max_tokens=6, logprobs=3, return_tokens_as_token_ids=True, ignore_eos=True)
    rows = logprobs(models[0], PROMPT + choice["token_ids"])[len(PROMPT) - 1 : -1]
    assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in choice["token_ids"]]
    for row, token, top in zip(rows, choice["token_ids"], choice["logprobs"]["top_logprobs"], strict=True):
        assert top == pytest.approx({f"token_id:{id}": row[id] for id in [*row.argsort()[-3:], token]}, abs=1e-3)


def test_logprobs_follow_the_declared_mode(http, models):
    asked = {"max_tokens": 4, "logprobs": 0, "temperature": 0.5, "top_k": 1, "ignore_eos": True}
    assert first_choice(http, **asked)["logprobs"]["token_logprobs"] == pytest.approx([0] * 4, abs=1e-6)
    raw = first_choice(http, **asked, logprobs_mode="raw_logprobs")
    assert raw["logprobs"]["token_logprobs"] == expected(models[0], PROMPT, raw["token_ids"])


def test_max_tokens_defaults_to_16_or_what_fits_and_null_means_no_limit(http):
    def length(**body):
        return len(first_choice(http, ignore_eos=True, **body)["token_ids"])

    assert length() == 16
    assert length(prompt=[5] * 510) == 2
    assert length(min_tokens=20) == 20
    assert length(prompt=[5] * 480, max_tokens=None) == 32


def test_a_stop_token_is_in_the_ids_but_not_in_the_text(http, fleet):
    asked = {"seed": 1, "ignore_eos": True}
    tokens = first_choice(http, **asked)["token_ids"]
    stop = next(token for token in tokens[3:] if token > EOS_TOKEN_ID)
    kept = tokens[: tokens.index(stop) + 1]
    choice = first_choice(http, **asked, stop_token_ids=[stop])
    assert (choice["token_ids"], choice["finish_reason"], choice["stop_reason"]) == (kept, "stop", stop)
    assert choice["text"] == fleet.client.text().decode(kept[:-1])
    included = first_choice(http, **asked, stop_token_ids=[stop], include_stop_str_in_output=True)
    assert included["text"] == fleet.client.text().decode(kept)


def test_echo_shows_ids_that_had_to_be_converted(http):
    prompt = [float(ord("x") + 3), str(ord("y") + 3)]
    assert first_choice(http, prompt=prompt, echo=True, max_tokens=0)["text"] == "xy"


def test_echo_puts_the_scored_prompt_first(http, models):
    choice = first_choice(http, prompt="a b c", echo=True, logprobs=2, max_tokens=3, ignore_eos=True)
    ids, scores = choice["prompt_token_ids"] + choice["token_ids"], choice["logprobs"]
    assert choice["text"].startswith("a b c")
    assert (scores["token_logprobs"][0], scores["top_logprobs"][0]) == (None, None)
    assert scores["token_logprobs"][1:] == expected(models[0], ids[:1], ids[1:])
    assert len(scores["top_logprobs"]) == len(scores["text_offset"]) == len(ids)
    assert scores["text_offset"][len(choice["prompt_token_ids"])] == len("a b c")


@pytest.mark.parametrize("count", [0, 2])
def test_prompt_logprobs_score_given_tokens(http, fleet, models, count):
    reply = complete(http, prompt_logprobs=count, max_tokens=0, n=2)
    assert reply["usage"]["completion_tokens"] == 0
    for choice in reply["choices"]:
        assert (choice["text"], choice["token_ids"], choice["finish_reason"]) == ("", [], "length")
        assert choice["prompt_weight_version"] == version(fleet)
        first, *rest = choice["prompt_logprobs"]
        assert first is None
        for row, token, entries in zip(logprobs(models[0], PROMPT)[:-1], PROMPT[1:], rest, strict=True):
            best = (-row).argsort()[:count]
            scores = {int(id): entry["logprob"] for id, entry in entries.items()}
            assert scores == pytest.approx({id: row[id] for id in [*best, token]}, abs=1e-3)
            assert [entries[str(id)]["rank"] for id in best] == list(range(1, count + 1))


def test_one_bad_prompt_enqueues_none(http, fleet):
    fleet.client.pause("keep")
    before = fleet.redis.get("regatta:order")
    error = post(http, "/v1/completions", 400, prompt=[PROMPT, PROMPT, [VOCAB_SIZE]])["error"]
    assert f"id {VOCAB_SIZE} is outside the vocabulary" in error["message"]
    assert queued(fleet) == 0
    assert before and fleet.redis.get("regatta:order") == before


REFUSED = [
    ("prompt", [None, "", [], [[]], 5, {"a": 1}, [1, "a"], ["a", 1], [-1], [1.5], [[[1]]], [5] * 512]),
    ("prompt", [["a"] * 257, [2**70]]),
    ("max_tokens", [0, -1, "five", 1.5]),
    ("n", [0, 1025, False]),
    ("temperature", [-1, "hot", [1]]),
    ("top_p", [-0.1, 1.5]),
    ("seed", [-(2**63) - 1, 2**63]),
    ("stop", [5, [1]]),
    ("logprobs", [129, -1]),
    ("prompt_logprobs", [129]),
    ("stream", ["maybe"]),
    ("stream_options", [3, {"include_usage": "maybe"}]),
    ("request_id", [5]),
    ("model", [5]),
    ("best_of", [2]),
    ("logit_bias", [{"5": 101}, {"300": 1}, {"-1": 1}, {"a": 1}, {"5": "x"}, [5]]),
    ("allowed_token_ids", [[], [300], [-1], 5]),
    ("suffix", ["x"]),
    ("response_format", [{"type": "structural_tag"}, {"type": "json_schema"}, "json"]),
    ("use_beam_search", [True]),
    ("structured_outputs", [{}, {"regex": "a", "json_object": True}, {"choice": []}, {"structural_tag": "a"}]),
    ("truncate_prompt_tokens", [2]),
    ("bad_words", [["a"]]),
    ("temp_scaled_logprobs", [2]),
]


def test_bad_and_unsupported_fields_are_refused_by_name(http):
    for name, values in REFUSED:
        for value in values:
            error = post(http, "/v1/completions", 400, **{"prompt": PROMPT, name: value})["error"]
            assert (error["param"], error["type"]) == (name, "invalid_request_error"), value
            assert error["message"].startswith(name)


def test_values_that_change_nothing_are_accepted(http):
    harmless = {"best_of": 2, "logit_bias": {}, "suffix": None, "use_beam_search": False, "user": "me", "stop": None}
    assert len(complete(http, n=2, model="default", top_k=10**8, **harmless)["choices"]) == 2


def test_another_model_is_not_found(http):
    assert "'tiny'" in post(http, "/v1/completions", 404, **LONG, model="other")["error"]["message"]


def test_malformed_bodies_are_refused_on_every_route(http):
    bodies = [b"{", b"[1]", b'"a"', b"\xff\xfe", b"[" * 100_000, b'{"prompt": "\\ud800"}', b"prompt=a"]
    for path in ("/v1/completions", "/v1/chat/completions", "/inference/v1/generate", "/generate", "/pause"):
        for body in bodies:
            response = http.post(path, content=body)
            assert response.status_code == 400, (path, body[:20])
            assert "body" in response.json()["error"]["message"]
    assert http.post("/v1/completions", content=b'{"prompt": "a", "temperature": NaN}').status_code == 400


def test_unknown_routes_and_methods_have_openai_errors(http):
    assert http.get("/v1/nothing").json()["error"]["code"] == 404
    assert http.get("/v1/completions").json()["error"]["code"] == 405


def test_fields_of_another_route_are_refused_and_not_dropped(http):
    for path, body, name in [
        ("/v1/completions", {"prompt": PROMPT, "max_new_tokens": 200}, "max_new_tokens"),
        ("/v1/completions", {"prompt": PROMPT, "max_completion_tokens": 200}, "max_completion_tokens"),
        ("/inference/v1/generate", {"token_ids": PROMPT, "sampling_params": {"sampling_seed": 1}}, "sampling_seed"),
        ("/generate", {"input_ids": PROMPT, "max_version_lag": 0}, "max_version_lag"),
    ]:
        assert post(http, path, 400, **body)["error"]["param"] == name


def test_a_choice_names_its_task(http):
    (choice,) = complete(http)["choices"]
    assert http.get(f"/v1/operations/{choice['task_id']}").json()["result"]["state"] == "SUCCESS"


def test_an_explicit_false_does_not_abort_everything(fleet, http):
    fleet.client.pause()
    held = fleet.client.rollout(PROMPT, max_tokens=1)
    assert post(http, "/abort_requests", abort_all=False, req_ids=[])["aborted"] == 0
    assert held.cancel()
