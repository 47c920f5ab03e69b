"""vLLM's routes beside generation: sleep, labels, reloading, the tokenizer and the server's description."""

import shutil
import uuid

import openai
import pytest

from tests.api.calls import LONG, PROMPT, expected, first_choice, generated, post, receive, send, version
from tests.stack import until
from tests.tiny import EOS_TOKEN_ID, VOCAB_SIZE


def is_sleeping(http):
    return http.get("/is_sleeping").json()["is_sleeping"]


def assert_serves(http, model, label):
    choice = first_choice(http, max_tokens=3, ignore_eos=True, logprobs=0)
    assert choice["logprobs"]["token_logprobs"] == expected(model, PROMPT, choice["token_ids"])
    assert [span["version"] for span in choice["weight_versions"]] == [label]


def test_a_sleep_aborts_and_only_a_full_wake_up_resumes(http, fleet, models):
    before = generated(fleet)
    fleet.steer("slow")
    running = send(http, "/v1/completions", **LONG)
    until(lambda: generated(fleet) > before)
    assert post(http, "/sleep?level=2") == {"status": "sleeping", "level": 2}
    assert receive(running)[1]["choices"][0]["finish_reason"] == "abort"
    assert post(http, "/wake_up?tags=weights")["status"] == "sleeping"
    assert is_sleeping(http) and fleet.client.status()["asleep"] == ["kv_cache"]
    assert post(http, "/wake_up?tags=kv_cache")["status"] == "awake"
    assert not is_sleeping(http)
    assert_serves(http, models[0], version(fleet))


def test_level_0_only_pauses(http, fleet):
    post(http, "/sleep?level=3", 400)
    post(http, "/sleep?level=0&mode=keep")
    status = fleet.client.status()
    assert (is_sleeping(http), status["pause_mode"], status["asleep"]) == (True, "keep", [])
    post(http, "/wake_up?tags=scheduling")
    assert not is_sleeping(http)


def test_a_new_label_names_the_served_weights_and_no_label_is_reused(http, fleet, models):
    first, second = uuid.uuid4().hex, uuid.uuid4().hex
    for _ in range(2):
        assert post(http, "/update_weight_version", new_version=first)["new_version"] == first
    assert_serves(http, models[0], first)
    post(http, "/collective_rpc", method="reload_weights", kwargs={"weights_path": str(models[1])})
    post(http, "/update_weight_version", 409, new_version=first)
    post(http, "/update_weight_version", new_version=second)
    assert_serves(http, models[1], second)
    fleet.client.rollback(first)
    assert_serves(http, models[0], first)


def test_a_reload_without_a_path_reads_the_last_folder_again(http, fleet, models, tmp_path):
    folder = shutil.copytree(models[1], tmp_path / "latest")
    label = post(http, "/collective_rpc", method="reload_weights", kwargs={"weights_path": str(folder)})
    assert post(http, "/collective_rpc", method="reload_weights") == label
    shutil.copytree(models[2], folder, dirs_exist_ok=True)
    newer = post(http, "/collective_rpc", method="reload_weights")["weight_version"]
    assert newer != label["weight_version"]
    assert_serves(http, models[2], newer)
    for name, body in [("method", {"method": "update_weight"}), ("path", {"kwargs": {"path": str(folder)}})]:
        assert post(http, "/collective_rpc", 400, **{"method": "reload_weights"} | body)["error"]["param"] == name


def test_the_tokenizer_gives_the_ids_that_generation_uses(http):
    ids = first_choice(http, prompt="Grüß the", max_tokens=1)["prompt_token_ids"]
    reply = post(http, "/tokenize", prompt="Grüß the", return_token_strs=True)
    assert (reply["tokens"], reply["count"], reply["max_model_len"]) == (ids, len(ids), 512)
    assert len(reply["token_strs"]) == len(ids)
    assert post(http, "/v1/tokenize", prompt=["Grüß the", ""])["count"] == [len(ids), 0]
    chat = {"messages": [{"role": "user", "content": "hi"}], "add_generation_prompt": False}
    answered = post(http, "/v1/chat/completions", **chat, max_tokens=1, return_token_ids=True)
    assert post(http, "/tokenize", **chat)["tokens"] == answered["prompt_token_ids"]
    assert post(http, "/detokenize", tokens=[*ids, EOS_TOKEN_ID]) == {"prompt": "Grüß the<|end|>", "text": "Grüß the"}
    assert post(http, "/detokenize", tokens=[ids, []])["text"] == ["Grüß the", ""]
    assert post(http, "/detokenize", 400, tokens=[VOCAB_SIZE])["error"]["param"] == "tokens"
    assert post(http, "/tokenize", 400)["error"]["param"] == "prompt"


def test_the_server_describes_itself_and_lists_only_what_it_serves(http):
    assert http.get("/version").json()["version"] == "0.35.0"
    assert http.get("/get_world_size").json() == {"world_size": 1}
    paths = http.get("/openapi.json").json()["paths"]
    assert "/inference/v1/generate" in paths and "/init_communicator" not in paths
    assert "/metrics" in http.post("/start_profile").json()["error"]["message"]
    assert "Warning" not in http.process.log()


def test_the_openai_package_does_not_repeat_a_rollout_that_kills_engines(stack):
    http = stack.start(engine="tests.api.crashing_engine:CrashingEngine").start_api()
    with (
        openai.OpenAI(base_url=str(http.base_url.join("/v1")), api_key="none") as client,
        pytest.raises(openai.InternalServerError) as failure,
    ):
        client.chat.completions.create(model="default", messages=[{"role": "user", "content": "a"}])
    assert failure.value.request.headers["x-stainless-retry-count"] == "0"
