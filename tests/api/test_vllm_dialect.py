import asyncio
import uuid

import openai
import pytest
from renderers.client import generate
from renderers.default import DefaultRenderer

from tests.api.calls import PROMPT, expected, post, queued, receive, send, stream, streaming, version
from tests.stack import until
from tests.tiny import EOS_TOKEN_ID, SPECIAL_TOKENS

PATH = "/inference/v1/generate"


class RendererTokenizer:
    """The part of a transformers tokenizer that a renderer uses, over the fleet's own."""

    eos_token_id = EOS_TOKEN_ID
    all_special_tokens = SPECIAL_TOKENS
    unk_token_id = None

    def __init__(self, text):
        self.encode, self._text = text.encode, text

    def apply_chat_template(self, messages, add_generation_prompt, **_):
        return self._text.encode_chat(messages, add_generation_prompt=add_generation_prompt)

    def decode(self, ids, skip_special_tokens=False):
        return self._text.decode(ids, skip_special_tokens=skip_special_tokens)

    def convert_tokens_to_ids(self, token):
        return SPECIAL_TOKENS.index(token) if token in SPECIAL_TOKENS else None


def scores(choice):
    return [entry["logprob"] for entry in choice["logprobs"]["content"]]


def test_prime_rls_renderers_client(http, fleet, models):
    messages = [{"role": "user", "content": "hello"}]

    async def ask():
        async with openai.AsyncOpenAI(base_url=str(http.base_url.join("/v1")), api_key="none") as client:
            return await generate(
                client=client,
                renderer=DefaultRenderer(RendererTokenizer(fleet.client.text())),
                messages=messages,
                model="tiny",
                sampling_params={"max_tokens": 12, "min_tokens": 0, "temperature": 1.0, "top_k": -1},
                cache_salt="7",
                priority=1,
            )

    reply = asyncio.run(ask())
    assert reply["prompt_ids"] == fleet.client.text().encode_chat(messages)
    assert reply["completion_logprobs"] == expected(models[0], reply["prompt_ids"], reply["completion_ids"])
    assert reply["usage"]["completion_tokens"] == len(reply["completion_ids"]) > 0
    assert reply["request_id"]


def test_a_warm_prompt_equals_a_cold_one_after_an_update_without_clearing(http, models):
    prompt = list(range(10, 90))
    asked = {"token_ids": prompt, "sampling_params": {"max_tokens": 6, "logprobs": 1, "ignore_eos": True}}
    post(http, PATH, **asked)
    assert post(http, "/pause?mode=keep&clear_cache=false") == {"status": "paused"}
    assert http.get("/is_paused").json() == {"is_paused": True}
    new = post(http, "/update_weights", weight_dir=str(models[1]))["weight_version"]
    assert post(http, "/resume") == {"status": "resumed"}
    [choice] = post(http, PATH, **asked)["choices"]
    assert scores(choice) == expected(models[1], prompt, choice["token_ids"])
    assert choice["weight_versions"] == [{"version": new, "start": 0, "end": 6}]
    assert http.get("/weight_info").json() == {"weight_version": new}
    for token, entry in zip(choice["token_ids"], choice["logprobs"]["content"], strict=True):
        assert (entry["token"], entry["token_id"], len(entry["top_logprobs"])) == (f"token_id:{token}", token, 1)


@pytest.mark.parametrize("clear_cache", [True, False])
def test_clear_cache_decides_whether_running_rollouts_keep_their_kv(http, fleet, models, clear_cache):
    fleet.steer("slow")
    with streaming(http, PATH, token_ids=PROMPT, sampling_params={"ignore_eos": True}) as events:
        next(events)
        post(http, f"/pause?mode=keep&clear_cache={clear_cache}")
        new = post(http, "/update_weights", weight_dir=str(models[1]))["weight_version"]
        post(http, "/resume")
        spans = (span for event in events for span in event["choices"][0]["weight_versions"])
        assert next(span for span in spans if span["version"] == new).get("stale_kv", False) != clear_cache


def test_streamed_tokens_add_up(http):
    asked = {"token_ids": PROMPT, "sampling_params": {"max_tokens": 30, "seed": 4}, "output_mode": "text"}
    [whole] = post(http, PATH, **asked)["choices"]
    pieces = [event["choices"][0] for event in stream(http, PATH, **asked)]
    assert [token for piece in pieces for token in piece["token_ids"]] == whole["token_ids"]
    assert "".join(piece["text"] for piece in pieces) == whole["text"]


def test_abort_by_id_and_of_everything(http, fleet):
    post(http, "/pause")
    names = [uuid.uuid4().hex for _ in range(3)]
    held = [send(http, PATH, token_ids=PROMPT, request_id=name) for name in names]
    until(lambda: queued(fleet) == 3)
    post(http, "/abort_requests", 400, request_id=names[0])
    assert post(http, "/abort_requests", request_ids=names[:1])["aborted"] == 1
    assert post(http, "/abort_requests")["aborted"] == 2
    replies = [receive(connection)[1] for connection in held]
    assert [reply["request_id"] for reply in replies] == names
    assert {reply["choices"][0]["finish_reason"] for reply in replies} == {"abort"}


def test_server_info(http, stack):
    config = http.get("/server_info?config_format=json").json()["vllm_config"]
    assert config["model_config"]["dtype"] == "torch.float32"
    assert config["model_config"]["logprobs_mode"] == "processed_logprobs"
    assert config["parallel_config"]["data_parallel_size"] == 1
    assert post(http, "/reset_prefix_cache") == {"success": True}

    stack.start(coordinator={"logprobs_mode": "raw_logprobs"}, compute="bfloat16")
    info = stack.start_api().get("/server_info").json()
    assert (http.get("/server_info").json()["compute"], info["compute"]) == ("float32", "bfloat16")
    other = info["vllm_config"]["model_config"]
    assert (other["dtype"], other["logprobs_mode"]) == ("torch.bfloat16", "raw_logprobs")


def test_what_is_not_supported_says_so(http, fleet):
    old = version(fleet)
    for path, body, named in [
        ("/update_weights", {}, "weight_dir"),
        ("/init_communicator", {}, "process group"),
        ("/v1/load_lora_adapter", {"lora_name": "a"}, "lora_path"),
        ("/pause?mode=later", {}, "mode"),
        (PATH, {}, "token_ids"),
        (PATH, {"token_ids": PROMPT, "sampling_params": []}, "sampling_params"),
        (PATH, {"token_ids": PROMPT, "features": {"mm_hashes": {}}}, "features"),
        (PATH, {"token_ids": PROMPT, "sampling_params": {"bad_words": ["a"]}}, "bad_words"),
    ]:
        assert named in post(http, path, 400, **body)["error"]["message"]
    assert version(fleet) == old
