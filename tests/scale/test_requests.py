"""What a large or a waiting request costs the API."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from orchestrator.errors import ContextFull
from tests.scale.recipes import COLUMNS, size, waiting_requests
from tests.stack import Stack, until

TOKENS, CONTEXT = 50_000, 2**17
TEXT = "7" * TOKENS


def chat(text):
    return [{"role": "user", "content": text}]


WITH_TEXT = {
    "/v1/completions": lambda text: {"prompt": text, "max_tokens": 1},
    "/generate": lambda text: {"text": text, "sampling_params": {"max_new_tokens": 1}},
    "/v1/chat/completions": lambda text: {"messages": chat(text), "max_tokens": 1, "stream": True},
    "/v1/responses": lambda text: {"input": text, "max_output_tokens": 16},
    "/v1/messages": lambda text: {"messages": chat(text), "max_tokens": 1},
    "{episode}/chat/completions": lambda text: {"messages": chat(text), "max_tokens": 1},
}
IDS = [1000 + place for place in range(TOKENS)]
WAITING = [(route, body(TEXT)) for route, body in WITH_TEXT.items()] + [
    ("/v1/completions", {"prompt": IDS, "max_tokens": 1}),
    ("/generate", {"input_ids": IDS}),
    ("/v1/chat/completions", {"metadata": {"prompt_token_ids": IDS}, "max_tokens": 1}),
    ("/inference/v1/generate", {"token_ids": IDS, "sampling_params": {"max_tokens": 1}}),
]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, long_model):
    with Stack(tmp_path_factory.mktemp("requests"), long_model) as stack:
        stack.http = stack.start(engine=COLUMNS, max_model_len=CONTEXT).start_api()
        yield stack


def url_of(http, route):
    if route.startswith("/"):
        return str(http.base_url.join(route))
    return route.format(episode=http.post("/v1/episodes").json()["base_url"])


def peak(http):
    status = Path(f"/proc/{http.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def test_a_waiting_request_holds_a_few_bytes_for_each_token_on_every_route(fleet):
    api = psutil.Process(fleet.http.process.pid)
    for route, body in WAITING:
        fleet.http.post(url_of(fleet.http, route), json=body).raise_for_status()
    # The padding shows a body that is kept. One route that kept a list of ids would add 4 bytes to the mean.
    sent = [(url_of(fleet.http, route), json.dumps(body).encode() + b" " * 300_000) for route, body in WAITING]
    before, each = api.memory_info().rss, size(10, 40)
    with waiting_requests(fleet, sent * each):
        assert (api.memory_info().rss - before) / (len(sent) * each * TOKENS) < 8


def test_a_full_process_refuses_prompts_until_some_end_and_still_takes_control_calls(fleet):
    http = fleet.start_api(max_in_flight_bytes=14 * TOKENS)
    body = WITH_TEXT["/v1/completions"](TEXT)
    with waiting_requests(fleet, [(url_of(http, "/v1/completions"), json.dumps(body).encode())] * 2) as waiting:
        # The first is refused for its ids, and the second for its body.
        for route, prompt in (("/v1/completions", TEXT), ("/tokenize", TEXT * 5)):
            refusal = http.post(route, json={"prompt": prompt})
            assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
            assert "--max-in-flight-bytes" in refusal.json()["error"]["message"]
        assert http.post("/resume").status_code == 200
        assert [connection.getresponse().status for connection in waiting] == [200, 200]
    assert http.post("/v1/completions", json={"prompt": [-1]}).status_code == 400
    # Only a request that is alone may exceed the bound, so this shows that every share was given back.
    until(lambda: http.post("/v1/completions", json=body | {"prompt": [TEXT] * 6}).status_code == 200)
    http.process.stop()


def test_a_text_that_cannot_fit_is_refused_without_being_encoded(fleet):
    digits, before = "7" * 15_000_000, peak(fleet.http)
    with ThreadPoolExecutor() as pool:
        sent = {url_of(fleet.http, route): body(digits) for route, body in WITH_TEXT.items()}
        for refusal in pool.map(lambda url: fleet.http.post(url, json=sent[url]), sent):
            assert refusal.status_code == 400 and f"maximum context length is {CONTEXT} tokens" in refusal.text
    assert peak(fleet.http) - before < 400 * 2**20
    with pytest.raises(ContextFull, match="at least"):
        fleet.client.generate(digits)


def test_a_text_beyond_the_context_can_still_be_counted(fleet):
    text = "7" * (2 * CONTEXT)
    counted = fleet.http.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    assert (counted["tokens"], counted["token_strs"]) == (fleet.client.encode(text), list(text))
    assert fleet.http.post("/detokenize", json={"tokens": counted["tokens"]}).json()["text"] == text
    assert "at least" in fleet.http.post("/tokenize", json={"prompt": text * 50}).json()["error"]["message"]


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/tokenize", "/v1/episodes", "/pause"])
def test_a_body_with_too_many_objects_is_refused_before_it_is_parsed(fleet, route):
    refusal = fleet.http.post(route, content=b'{"messages": [' + b"{}," * 2**20)
    assert refusal.status_code == 400 and "524288 strings, arrays and objects" in refusal.text
