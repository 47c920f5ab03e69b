"""The adapter routes, in the order in which TRL, prime-rl, AReaL and SkyRL call them."""

import re
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.api.calls import LONG, PROMPT, complete, post, queued, receive, send, version
from tests.checks import oracle
from tests.stack import until
from tests.tiny import write_tiny_adapter

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
SHORT = {"max_tokens": 3, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(scope="module")
def adapters(tmp_path_factory, models):
    folder = tmp_path_factory.mktemp("adapters")
    return [write_tiny_adapter(folder / str(seed), models[0], seed) for seed in range(2)]


@pytest.fixture(autouse=True)
def no_policy_is_left(fleet):
    yield
    fleet.reset()
    for policy in fleet.client.status()["policies"][1:]:
        fleet.client.drop_policy(policy["policy"])


def scores(model, adapter, token_ids):
    weights = oracle(model).with_adapter(adapter) if adapter else oracle(model)
    rows = weights.logprobs([*PROMPT, *token_ids])[len(PROMPT) - 1 : -1]
    return pytest.approx(rows[range(len(token_ids)), token_ids], abs=1e-3)


def assert_serves(http, model, adapter, /, **names):
    [choice] = complete(http, **SHORT | names)["choices"]
    assert choice["logprobs"]["token_logprobs"] == scores(model, adapter, choice["token_ids"])


def names(http):
    return [card["id"] for card in http.get("/v1/models").json()["data"]]


def test_every_route_takes_an_adapters_name(http, models, adapters):
    post(http, LOAD, lora_name="team/a", lora_path=str(adapters[0]))
    assert names(http) == ["tiny", "team/a"] and http.get("/v1/models/team/a").json()["max_model_len"] == 512
    for named in ({"model": "team/a"}, {"model": "tiny", "lora_path": "team/a"}, {"policy": "team/a"}):
        assert_serves(http, models[0], adapters[0], **named)
    assert_serves(http, models[0], None, model="default")
    assert "different policies" in post(http, "/v1/completions", 400, model="team/a", policy="b")["error"]["message"]

    for path, body in [
        ("/v1/chat/completions", {"prompt_token_ids": PROMPT, "metadata": {"run": "a label"}} | SHORT),
        ("/inference/v1/generate", {"token_ids": PROMPT, "sampling_params": SHORT}),
    ]:
        reply = post(http, path, model="team/a", return_token_ids=True, **body | {"logprobs": "chat" in path or None})
        [choice] = reply["choices"]
        given = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        assert (reply["model"], given) == ("team/a", scores(models[0], adapters[0], choice["token_ids"]))
    asked = {"input_ids": [PROMPT] * 2, "return_logprob": True, "sampling_params": {"max_new_tokens": 3}}
    outputs = post(http, "/generate", lora_path=["team/a", None], **asked)
    for output, adapter in zip(outputs, (adapters[0], None), strict=True):
        given = [row[0] for row in output["meta_info"]["output_token_logprobs"]]
        assert given == scores(models[0], adapter, output["output_ids"])
    assert post(http, "/tokenize", model="team/a", prompt="a") == post(http, "/tokenize", prompt="a")

    post(http, "/unload_lora_adapter", lora_name="team/a")
    assert post(http, "/generate", 404, lora_path="team/a", **asked)["error"]["param"] in ("lora_path", "model")
    post(http, "/v1/completions", 404, model="team/a", prompt=PROMPT)
    post(http, UNLOAD, 404, lora_name="team/a")


def test_an_unload_waits_for_no_rollout_and_the_name_can_be_used_again(http, fleet, models, adapters):
    post(http, LOAD, lora_name="v1", lora_path=str(adapters[0]))
    post(http, "/pause?mode=keep&clear_cache=false")
    held = send(http, "/v1/completions", model="v1", **LONG | SHORT)
    until(lambda: queued(fleet) == 1)
    post(http, UNLOAD, lora_name="v1")
    post(http, LOAD, lora_name="v1", lora_path=str(adapters[1]), load_inplace=False)
    post(http, "/resume")
    [choice] = receive(held)[1]["choices"]
    assert choice["logprobs"]["token_logprobs"] == scores(models[0], adapters[0], choice["token_ids"])
    assert_serves(http, models[0], adapters[1], model="v1")

    fleet.steer("slow")
    with send(http, "/v1/completions", model="v1", **LONG):
        until(lambda: fleet.total("running"))
        post(http, UNLOAD, lora_name="v1")
        assert names(http) == ["tiny"] and fleet.total("running")


@pytest.mark.parametrize("name", ["fixed", "tiny"])
def test_one_name_and_one_folder_serve_every_step(http, models, adapters, tmp_path, name):
    shutil.copytree(models[1], tmp_path, dirs_exist_ok=True)  # Whole weights beside the adapter are not what is loaded.
    for step in (0, 1, 1, 0):
        shutil.copytree(adapters[step], tmp_path, dirs_exist_ok=True)
        post(http, "/load_lora_adapter", lora_name=name, lora_path=str(tmp_path))
        assert_serves(http, models[0], adapters[step], model=name)
    post(http, UNLOAD, lora_name=name)
    assert_serves(http, models[0], None, model="tiny")
    post(http, UNLOAD, 404, lora_name=name)


def test_a_name_that_is_loaded_again_lies_over_the_current_model(http, fleet, models, adapters):
    post(http, LOAD, lora_name="again", lora_path=str(adapters[0]))
    label = fleet.client.update_weights(models[1])["version"]
    assert post(http, LOAD, lora_name="again", lora_path=str(adapters[0]))["base"] == label
    assert_serves(http, models[1], adapters[0], model="again")


def test_an_adapter_of_another_model_needs_its_base_named(http, fleet, models, tmp_path):
    folder = write_tiny_adapter(tmp_path, models[0], base_model_name_or_path="somebody/tiny-Instruct")
    assert "base_model_name_or_path" in post(http, LOAD, 400, lora_name="other", lora_path=str(folder))["message"]
    post(http, LOAD, lora_name="other", lora_path=str(folder), base=version(fleet))


def test_a_refused_checkpoint_aborts_nothing(http, fleet, tmp_path):
    fleet.client.pause("keep")
    held = fleet.client.rollout(PROMPT, max_tokens=2, ignore_eos=True)
    post(http, "/update_weights_from_disk", 400, model_path=str(tmp_path), abort_all_requests=True)
    fleet.client.resume()
    assert held.result(30)["samples"][0]["finish_reason"] == "length"


def test_a_bad_load_changes_nothing(http, keyed, fleet, models, adapters):
    before = version(fleet)
    for client, name, path, status, named in [
        (http, "tiny", models[1], 404, "adapter_model.safetensors does not exist"),
        (keyed, "a", adapters[0], 400, "--weights-dir"),
    ]:
        assert named in post(client, LOAD, status, lora_name=name, lora_path=str(path))["error"]["message"]
    assert (names(http), version(fleet)) == (["tiny"], before)


def test_a_dialects_call_touches_only_the_policy_that_it_names(http, fleet, models):
    before, label = version(fleet), uuid.uuid4().hex
    post(http, "/update_weights_from_disk", model_path=str(models[1]), policy="b", weight_version=label)
    post(http, "/v1/pin", version=label, policy="b")
    post(http, "/update_weights?policy=b", weight_dir=str(models[2]))
    post(http, "/update_weight_version", new_version="later", policy="b")
    post(http, "/pause", policy="b")
    assert post(http, "/sleep?policy=b", 400)["error"]["param"] == "policy"
    assert [http.get(f"/is_paused{query}").json()["is_paused"] for query in ("", "?policy=b")] == [False, True]
    post(http, "/continue_generation", policy="b")
    assert (version(fleet), http.get("/weight_info?policy=b").json()["weight_version"]) == (before, "later")
    assert_serves(http, models[2], None, model="b")
    assert_serves(http, models[1], None, model="b", weight_version=label, run=0)
    assert post(http, "/v1/completions", 400, prompt=PROMPT, weight_version=label)["error"]["param"] == "weight_version"


def test_trl_finds_what_it_looks_for(http, fleet):
    config = http.get("/server_info").json()["vllm_config"]
    assert config["lora_config"]["max_lora_rank"] == 128 and config["lora_config"]["max_loras"] >= 6
    assert config["model_config"]["return_sampling_mask"]
    assert {"/inference/v1/generate", LOAD} <= http.get("/openapi.json").json()["paths"].keys()

    def figure(name):
        return float(re.search(rf"^vllm:{name}\{{.*\}} (\S+)", http.get("/metrics").text, re.M)[1])

    assert re.search(r'^vllm:cache_config_info\{.*kv_cache_size_tokens="8192"', http.get("/metrics").text, re.M)
    fleet.steer("slow")
    with send(http, "/v1/completions", n=18, **LONG):
        until(lambda: (figure("num_requests_running"), figure("num_requests_waiting")) == (16, 2))
        assert 0 < figure("kv_cache_usage_perc") < 1 and figure("num_preemptions_total") >= 0
        assert http.get("/v1/loads?include=core").json()["loads"][0]["num_reqs"] == 18


def test_an_unknown_model_is_loaded_from_the_weights_folder(stack, models, adapters, tmp_path):
    weights = tmp_path / "weights"
    for number in range(12):
        shutil.copytree(adapters[number % 2], weights / f"run_{number}")
    shutil.copytree(adapters[0], tmp_path / "outside")
    shutil.copytree(models[1], weights / "whole")
    (weights / "link").symlink_to(tmp_path / "outside")
    write_tiny_adapter(weights / "dora", models[0], use_dora=True)
    http = stack.start(coordinator={"weights_dir": weights}).start_api()

    def ask(number):
        assert_serves(http, models[0], adapters[number % 2], model=f"run_{number}", logprobs=True, top_k=-1)

    assert post(http, "/generate", model="run_11", input_ids=PROMPT) and "run_11" in names(http)
    shutil.copytree(adapters[0], weights / "run_11", dirs_exist_ok=True)
    assert_serves(http, models[0], adapters[0], model="run_11")
    stack.client.update_weights(weights / "whole")
    assert_serves(http, models[1], adapters[0], model="run_11")
    stack.client.rollback()
    shutil.copytree(adapters[1], weights / "run_11", dirs_exist_ok=True)
    before = len(stack.client.operations())

    with ThreadPoolExecutor(24) as pool:
        list(pool.map(ask, [0] * 8))
        assert sum(operation["result"]["changed"] for operation in stack.client.operations()[:-before]) == 1
        list(pool.map(ask, [*range(12)] * 2))
    assert len(names(http)) == 1 + 8
    for name in ("missing", "whole", "../outside", str(tmp_path / "outside"), "..", "a\0b", "a" * 300):
        post(http, "/v1/completions", 404, model=name, prompt=PROMPT)
    for name, cause in (("link", "outside the weights folder"), ("dora", "use_dora")):
        assert cause in post(http, "/v1/completions", 400, model=name, prompt=PROMPT)["error"]["message"]
    assert "outside the weights folder" in post(http, LOAD, 400, lora_name="a", lora_path="../outside")["message"]
