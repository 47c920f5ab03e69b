import uuid

import numpy as np
import pytest

from tests.api.calls import PROMPT, expected, generated, post, queued, receive, send, stream, streaming
from tests.plain_llama import logprobs
from tests.stack import until


def asking(prompt=PROMPT, **sampling):
    return {"input_ids": prompt, "return_logprob": True, "sampling_params": {"ignore_eos": True} | sampling}


def scores(output, name="output_token_logprobs"):
    return [row[0] for row in output["meta_info"][name]]


def test_abort_update_and_continue(http, fleet, models):
    old, label, before = http.get("/model_info").json()["weight_version"], uuid.uuid4().hex, generated(fleet)
    fleet.steer("slow")
    running = send(http, "/generate", **asking(max_new_tokens=500, top_k=10**8), image_data=[], stream=False)
    until(lambda: generated(fleet) > before + 2)
    post(http, "/pause_generation", mode="retract")
    asked = {"model_path": str(models[1]), "weight_version": label, "abort_all_requests": True}
    assert post(http, "/update_weights_from_disk", **asked)["success"]
    status, cut = receive(running)
    assert (status, cut["meta_info"]["finish_reason"]["type"], cut["meta_info"]["weight_version"]) == (
        200,
        "abort",
        old,
    )
    assert [row[1:] for row in cut["meta_info"]["output_token_logprobs"]] == [
        [token, None] for token in cut["output_ids"]
    ]
    assert cut["output_ids"] and scores(cut) == expected(models[0], PROMPT, cut["output_ids"])
    post(http, "/continue_generation")
    rest = post(http, "/generate", **asking(PROMPT + cut["output_ids"], max_new_tokens=4))
    assert scores(rest) == expected(models[1], PROMPT + cut["output_ids"], rest["output_ids"])
    assert rest["meta_info"]["finish_reason"] == {"type": "length", "length": 4}
    assert rest["meta_info"]["weight_version"] == http.get("/get_weight_version").json()["weight_version"] == label


@pytest.mark.parametrize(("mode", "stale"), [("retract", False), ("in_place", True)])
def test_in_place_keeps_kv_and_retract_does_not(http, fleet, models, mode, stale):
    fleet.steer("slow")
    with streaming(http, "/generate", **asking(max_new_tokens=500)) as events:
        next(events)
        post(http, "/pause_generation", mode=mode)
        new = post(http, "/update_weights_from_disk", model_path=str(models[1]))["weight_version"]
        post(http, "/continue_generation")
        meta = next(event["meta_info"] for event in events if event["meta_info"]["weight_version"] == new)
    assert [span.get("stale_kv", False) for span in meta["weight_versions"]] == [False, stale]


def test_a_held_request_can_be_aborted_by_its_rid(http, fleet):
    post(http, "/pause_generation")
    held = send(http, "/generate", **asking(), rid="mine")
    until(lambda: queued(fleet) == 1)
    post(http, "/abort_request", rid="mine")
    meta = receive(held)[1]["meta_info"]
    assert (meta["id"], meta["finish_reason"]["type"], meta["output_token_logprobs"]) == ("mine", "abort", [])


def test_batches_and_groups_are_lists(http):
    outputs = post(http, "/generate", text=["a", "bbb"], sampling_params={"n": 2, "max_new_tokens": 1})
    assert [output["meta_info"]["prompt_tokens"] for output in outputs] == [1, 1, 3, 3]
    assert len(post(http, "/generate", **asking([PROMPT], max_new_tokens=1))) == 1


def test_a_stream_is_cumulative_and_a_stop_names_its_match(http, fleet):
    tokens = post(http, "/generate", **asking(sampling_seed=9))["output_ids"]
    assert len(tokens) == 128
    asked = asking(sampling_seed=9, stop_token_ids=[tokens[12]], no_stop_trim=True) | {"rid": "same"}
    whole = post(http, "/generate", **asked)
    assert whole["meta_info"]["finish_reason"] == {"type": "stop", "matched": tokens[12]}
    assert whole["text"] == fleet.client.text().decode(whole["output_ids"])
    fleet.steer("slow")
    last = stream(http, "/generate", **asked)[-1]
    assert (last["text"], last["output_ids"]) == (whole["text"], whole["output_ids"])
    assert last["meta_info"]["weight_versions"] == whole["meta_info"]["weight_versions"]


def test_a_prompt_is_scored_from_logprob_start_len(http, models):
    output = post(http, "/generate", **asking(max_new_tokens=0), logprob_start_len=2, top_logprobs_num=3)
    assert scores(output, "input_token_logprobs") == expected(models[0], PROMPT[:2], PROMPT[2:])
    assert [len(top) for top in output["meta_info"]["input_top_logprobs"]] == [3, 3]
    assert output["output_ids"] == []


def test_memory_is_released_and_resumed(http, fleet):
    assert http.get("/flush_cache").status_code == http.get("/health_generate").status_code == 200
    post(http, "/release_memory_occupation")
    post(http, "/resume_memory_occupation", tags=["weights"])
    assert fleet.client.status()["asleep"] == ["kv_cache"]
    post(http, "/resume_memory_occupation", tags=["kv_cache", "cuda_graph"])
    assert fleet.client.status()["asleep"] == []


def test_refusals_say_why(http, tmp_path):
    for path, body, named in [
        ("/update_weights_from_disk", {"model_path": str(tmp_path / "gone")}, "gone"),
        ("/update_weights_from_disk", {}, "model_path"),
        ("/update_weights_from_tensor", {}, "process group"),
        ("/load_lora_adapter_from_tensors", {}, "/load_lora_adapter"),
        ("/pause_generation", {"mode": "keep"}, "mode"),
        ("/abort_request", {}, "rid"),
        ("/generate", {}, "input_ids"),
        ("/generate", asking() | {"lora_path": ["a", "b"]}, "lora_path"),
        ("/generate", asking() | {"rid": ["a", "b"]}, "rid"),
        ("/generate", asking(max_new_tokens=600), "max_new_tokens"),
        ("/generate", asking(regex="("), "regex"),
        ("/generate", asking(custom_params={"thinking_budget": 1}), "custom_params"),
    ]:
        refusal = post(http, path, 400, **body)
        assert not refusal["success"] and named in refusal["message"]


def tempered(model, tokens, temperature):
    rows = logprobs(model, PROMPT + tokens)[len(PROMPT) - 1 : -1] / temperature
    return pytest.approx(rows[range(len(tokens)), tokens] - np.logaddexp.reduce(rows, axis=1), abs=2e-3)


@pytest.mark.parametrize(("temperature", "effective"), [(0.7, 0.7), (0, 1), (1e-9, 1)])
def test_log_probabilities_are_after_temperature_and_before_truncation(http, models, temperature, effective):
    output = post(http, "/generate", **asking(max_new_tokens=8, temperature=temperature, top_p=0.5))
    assert scores(output) == tempered(models[0], output["output_ids"], effective)


def test_the_repetition_penalty_counts_only_the_output(http):
    def drawn(**sampling):
        asked = asking(list(range(3, 200)), max_new_tokens=2, sampling_seed=1, **sampling)
        return scores(post(http, "/generate", **asked))

    plain, penalised = drawn(), drawn(repetition_penalty=5)
    assert penalised[0] == plain[0] and penalised[1] != plain[1]
    assert drawn(repetition_penalty=5, repetition_includes_prompt=True)[0] != plain[0]


def test_the_request_or_a_workers_flag_chooses_another_mode(http, stack, models):
    sampling = {"max_new_tokens": 4, "temperature": 0.7, "top_k": 1}
    output = post(http, "/generate", **asking(**sampling, logprobs_mode="raw_logprobs"))
    assert scores(output) == expected(models[0], PROMPT, output["output_ids"])
    flagged = stack.start(coordinator={"logprobs_mode": "processed_logprobs"}).start_api()
    assert scores(post(flagged, "/generate", **asking(**sampling))) == pytest.approx([0] * 4, abs=1e-6)


def test_its_words_on_the_chat_route(http):
    asked = {"messages": [], "input_ids": PROMPT, "rid": "mine", "return_prompt_token_ids": True, "max_tokens": 1}
    reply = post(http, "/v1/chat/completions", **asked)
    assert (reply["id"], reply["choices"][0]["prompt_token_ids"]) == ("mine", PROMPT)


def test_model_means_nothing_to_a_fleet_with_one_policy(http):
    assert len(post(http, "/generate", model="any name", **asking(max_new_tokens=2))["output_ids"]) == 2


@pytest.mark.parametrize("name", ["min_new_tokens", "min_tokens"])
def test_the_default_length_grows_to_the_least_that_is_asked_for(http, name):
    assert len(post(http, "/generate", **asking(**{name: 130}))["output_ids"]) == 130
