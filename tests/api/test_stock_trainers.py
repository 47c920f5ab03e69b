"""What particular trainers read or send, in the forms that their own sources have."""

import shutil
import uuid

import numpy as np
import pytest

from tests.api.calls import PROMPT, post, queued, receive, send, stream
from tests.api.test_adapter_routes import UNLOAD, adapters, assert_serves  # noqa: F401
from tests.checks import oracle
from tests.stack import until

TOKENS = "/inference/v1/generate"


def test_trl_reads_that_the_weights_are_not_quantised(http):
    config = http.get("/server_info?config_format=json").json()["vllm_config"]
    assert config["model_config"]["quantization"] is None and "weight_transfer_config" in config


@pytest.mark.parametrize("truncation", [{"min_p": 0.2}, {"top_p": 0.9}])
def test_trl_gets_masks_for_any_truncation_whatever_the_groups_size(http, fleet, truncation):
    vocab_size, longest = fleet.client.snapshot().model.vocab_size, 500
    n = 2**27 // (vocab_size * longest) + 1 if "top_p" in truncation else 8  # Whole masks would exceed the limit.
    sampling = {"n": n, "top_k": 0, "max_tokens": longest, "output_kind": 2, "stop_token_ids": list(range(vocab_size))}
    choices = post(http, TOKENS, token_ids=PROMPT, sampling_params=sampling | truncation)["choices"]
    assert len(choices) == n
    for choice in choices:
        [token], [mask] = choice["token_ids"], choice["sampling_mask"]
        assert token in mask and len(mask) < vocab_size


@pytest.mark.parametrize("asked", [None, True])
def test_only_masks_that_were_asked_for_can_cut_a_sample_short(http, fleet, asked):
    sampling = {"n": 2, "top_p": 0.9, "max_tokens": 30, "ignore_eos": True, "return_sampling_mask": asked}
    fleet.client.pause("keep")
    waiting = send(http, TOKENS, token_ids=PROMPT, sampling_params=sampling)
    until(lambda: queued(fleet) == 1)
    [task_id] = fleet.redis.zrange("regatta:open", 0, -1)
    fleet.redis.hset(f"regatta:ticket:{task_id}", "mask_room", 1)  # The real limit would take minutes to reach.
    fleet.client.resume()
    choices = receive(waiting)[1]["choices"]
    if asked:
        assert [choice["stop_reason"] for choice in choices] == ["sampling_mask"] * 2
        return
    assert [(len(choice["token_ids"]), "sampling_mask" in choice) for choice in choices] == [(30, False)] * 2
    first, second = (fleet.client.read_rollout(one) for one in (task_id, choices[0]["task_id"]))
    assert first["settings"]["seed"] == second["settings"]["seed"]


def test_a_stream_gets_no_masks_unasked_that_might_not_fit(http, fleet):
    vocab_size = fleet.client.snapshot().model.vocab_size
    sampling = {"top_p": 0.9, "max_tokens": 500, "stop_token_ids": list(range(vocab_size))}
    for n, has_masks in ((1, True), (2**27 // (vocab_size * 500) + 1, False)):
        events = stream(http, TOKENS, token_ids=PROMPT, sampling_params=sampling | {"n": n})
        assert {"sampling_mask" in event["choices"][0] for event in events} == {has_masks}


def test_the_drawn_token_comes_first_among_the_top_ones(http, models):
    sampling = {"max_tokens": 60, "ignore_eos": True, "logprobs": 20, "seed": 1}
    [choice] = post(http, TOKENS, token_ids=PROMPT, sampling_params=sampling)["choices"]
    rows = oracle(models[0]).logprobs([*PROMPT, *choice["token_ids"]])[len(PROMPT) - 1 : -1]
    for token, entry, row in zip(choice["token_ids"], choice["logprobs"]["content"], rows, strict=True):
        ranks = {int(one): rank for rank, one in enumerate(np.argsort(-row)[:20], 1)}
        listed = [token, *(one for one in ranks if one != token)][:20]
        shown = [(top["token_id"], top["rank"]) for top in entry["top_logprobs"]]
        assert shown == [(one, ranks.get(one)) for one in listed]
        assert [top["logprob"] for top in entry["top_logprobs"]] == pytest.approx(row[listed], abs=1e-3)
        assert entry["rank"] == ranks.get(token)
    assert {entry["rank"] is None for entry in choice["logprobs"]["content"]} == {True, False}


@pytest.mark.parametrize("path", ["/load_lora_adapter", "/skyrl/v1/load_lora_adapter"])
def test_a_load_is_404_until_a_slow_disk_shows_both_files(http, models, adapters, tmp_path, path):  # noqa: F811
    folder = tmp_path / "step_1"
    for name in ("adapter_model.safetensors", "adapter_config.json"):
        post(http, path, 404, lora_name="slow", lora_path=str(folder))
        folder.mkdir(exist_ok=True)
        shutil.copy(adapters[0] / name, folder)
    assert post(http, path, lora_name="slow", lora_path=str(folder))["status"] == "ok"
    assert_serves(http, models[0], adapters[0], model="slow")
    post(http, UNLOAD, lora_name="slow")


def test_miles_finds_the_arguments_that_it_would_have_launched(http):
    wanted = {"host": http.base_url.host, "port": http.base_url.port, "enable_memory_saver": False}
    wanted |= {"nnodes": 1, "node_rank": 0, "gpu_id_step": 1, "base_gpu_id": 0}
    wanted |= {"tp_size": 1, "dp_size": 1, "pp_size": 1, "ep_size": 1}
    assert wanted.items() <= http.get("/get_server_info").json().items()


def test_verifiers_finds_each_rollouts_turns_by_its_session_at_one_base_url(http, fleet):
    name = uuid.uuid4().hex
    base, chat = f"/policies/{name}", {"model": "tiny", "messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    bridged = {"max_tokens": 1, "routed_experts_prompt_start": 2}
    calls = {
        TOKENS: {"model": "tiny", "token_ids": PROMPT, "sampling_params": bridged},
        "/v1/chat/completions": chat,
        "/v1/messages": chat,
        "/v1/responses": {"model": "tiny", "input": "a", "max_output_tokens": 1},
    }
    for path, body in calls.items():
        for trace in ("first", "second"):
            assert http.post(base + path, json=body, headers={"X-Session-ID": trace}).status_code == 200
    turns = http.get(f"{base}/v1/rollouts?session_id=first").json()["rollouts"]
    assert [turn["session_id"] for turn in turns] == ["first"] * len(calls)
    fleet.client.drop_policy(name)
