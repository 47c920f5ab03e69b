import json
import re
import shutil

import httpx
import openai
import pytest
from pydantic import SecretStr
from starlette.responses import Response

from orchestrator.api.app import openapi_document
from orchestrator.api.http.access import AccessMiddleware
from orchestrator.errors import StartupError
from orchestrator.net.access import check_start
from orchestrator.settings import ApiSettings, ConnectionSettings
from tests.checks import open_rollouts
from tests.stack import free_port, until
from tests.tiny import save_sharded, tiny_tensors


def test_every_route_but_two_needs_the_key(keyed, fleet):
    paths = openapi_document()["paths"]
    routes = [(method, re.sub(r"{.*?}", "x", path)) for path in paths for method in paths[path]]
    assert {("get", "/metrics"), ("post", "/v1/completions"), ("get", "/v1/weights/x")} < set(routes)
    epoch = fleet.client.status()["epoch"]
    with httpx.Client(base_url=keyed.url, trust_env=False) as stranger:
        for method, path in [*routes, ("get", "/"), ("post", "/"), ("get", "/health/"), ("get", "/unknown")]:
            is_public = (method, path) in (("get", "/"), ("get", "/health"), ("head", "/health"))
            assert stranger.request(method, path).status_code == (200 if is_public else 401), path
        assert "tiny" not in stranger.get("/").text
    assert fleet.client.status()["epoch"] == epoch


def test_only_the_whole_key_in_the_bearer_scheme_opens_it(keyed):
    key = keyed.key
    for header in ("", "Bearer", key, f"Basic {key}", f"Bearer {key[:-1]}", f"Bearer {key}x", b"Bearer \xff"):
        refusal = keyed.get("/v1/status", headers={"Authorization": header})
        assert (refusal.status_code, refusal.headers["WWW-Authenticate"]) == (401, "Bearer")
        assert key[:-1] not in refusal.text
    assert keyed.get("/v1/status", headers={"Authorization": f"bearer {key}", "Host": "fleet.example"}).is_success
    shown = [keyed.get(path).text for path in ("/", "/v1/status", "/v1/overview", "/metrics")]
    assert key[:-1] not in "".join([*shown, keyed.process.log()])


def test_the_openai_package_streams_with_and_without_a_key(keyed, http):
    def tokens(api, key):
        client = openai.OpenAI(base_url=str(api.base_url.join("/v1")), api_key=key)
        messages = [{"role": "user", "content": "hello"}]
        stream = client.chat.completions.create(model="tiny", messages=messages, max_tokens=8, seed=1, stream=True)
        return "".join(chunk.choices[0].delta.content or "" for chunk in stream)

    assert tokens(keyed, keyed.key) == tokens(http, "anything") != ""
    with pytest.raises(openai.AuthenticationError):
        tokens(keyed, "wrong")


def test_a_disconnect_is_noticed_through_the_access_middleware(keyed, fleet):
    fleet.steer("slow")
    body = {"prompt": [5], "max_tokens": 500, "ignore_eos": True, "stream": True}
    with keyed.stream("POST", "/v1/completions", json=body) as reply:
        lines = reply.iter_lines()  # Dropping this iterator would close the connection.
        next(lines)
        fleet.client.pause("keep")  # Now only an abort can end the rollout.
        assert open_rollouts(fleet.client)
    until(lambda: not open_rollouts(fleet.client))


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "other.example", "Origin": "http://other.example", "Sec-Fetch-Site": "same-origin"},
        {"Host": "127.0.0.1.other.example"},
        {"Host": "["},
    ],
    ids=json.dumps,
)
def test_another_sites_page_can_neither_post_nor_read(http, fleet, headers):
    assert http.post("/v1/pause", headers=headers).status_code == 403
    assert http.get("/v1/status", headers=headers).status_code == 403
    assert not fleet.client.status()["paused"]


def test_the_fleets_own_pages_and_links_to_them_work(http):
    own = str(http.base_url).rstrip("/")
    for headers in ({"Origin": own}, {"Sec-Fetch-Site": "same-origin"}, {"Host": "localhost:1"}, {"Host": "[::1]:1"}):
        assert http.post("/v1/resume", headers=headers).status_code == 200
    assert http.get("/", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 200


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_an_open_fleet_answers_programs_but_not_pages_under_any_name(anyio_backend):
    settings = ApiSettings(host="0.0.0.0", allow_open=True)
    transport = httpx.ASGITransport(AccessMiddleware(Response(), ConnectionSettings(api_key=None), settings))
    async with httpx.AsyncClient(transport=transport, base_url="http://fleet.example") as client:
        assert (await client.post("/v1/pause")).status_code == 200
        assert (await client.post("/v1/pause", headers={"Origin": "http://fleet.example"})).status_code == 403


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.7", "fleet.example"])
def test_listening_beyond_loopback_needs_a_key_or_consent(host):
    keyless = ConnectionSettings(api_key=None)
    with pytest.raises(StartupError, match="REGATTA_API_KEY, or pass --allow-open"):
        check_start(keyless, ApiSettings(host=host))
    check_start(keyless, ApiSettings(host=host, allow_open=True))
    check_start(ConnectionSettings(api_key=SecretStr("key")), ApiSettings(host=host))


@pytest.mark.parametrize("key", ["", "secret\n", " secret", "secreté"])
def test_a_key_that_no_header_could_carry_is_refused_unquoted(key):
    with pytest.raises(StartupError, match="printable ASCII") as refusal:
        check_start(ConnectionSettings(api_key=SecretStr(key)), ApiSettings())
    assert "secret" not in str(refusal.value)


def test_the_api_command_refuses_in_one_line(fleet):
    api = fleet.start_role("api", host="0.0.0.0", port=free_port())
    assert api.wait(60) == 1
    assert re.fullmatch(r"regatta: --host 0\.0\.0\.0 .* --allow-open\n", api.log())


def test_beyond_loopback_a_path_needs_a_weights_dir(keyed, http, models):
    refusal = keyed.post("/v1/update_weights", json={"model_path": str(models[1])})
    assert refusal.status_code == 400
    assert "--weights-dir" in refusal.json()["error_message"]
    assert http.post("/v1/update_weights", json={"model_path": str(models[1])}).status_code == 200


def test_nothing_outside_the_weights_dir_is_read(stack, models, tmp_path):
    inside = tmp_path / "weights"
    shutil.copytree(models[1], inside / "good")
    (inside / "linked folder").symlink_to(models[2])
    (inside / "linked file").mkdir()
    (inside / "linked file/model.safetensors").symlink_to(models[2] / "model.safetensors")
    shards = save_sharded(tiny_tensors(2), tmp_path / "weights-elsewhere")
    for name, prefix in (("relative index", "../../weights-elsewhere"), ("absolute index", shards[0].parent)):
        (inside / name).mkdir()
        index = {"weight_map": {shard.name: f"{prefix}/{shard.name}" for shard in shards}}
        (inside / name / "model.safetensors.index.json").write_text(json.dumps(index))
    stack.start_coordinator(weights_dir=inside)
    http = stack.start_api(host="0.0.0.0", api_key="key")
    http.headers["Authorization"] = "Bearer key"
    stack.await_workers(0)

    paths = [models[2], "../weights-elsewhere", "linked folder", "linked file", "relative index", "absolute index"]
    for body in [*({"model_path": str(path)} for path in paths), {"version": "../weights-elsewhere"}]:
        refusal = http.post("/v1/update_weights", json=body)
        assert refusal.status_code == 400, body
        assert "outside the weights folder" in refusal.json()["error_message"]
    assert http.post("/v1/update_weights", json={"model_path": str(inside / "good")}).json()["result"]["version"] == "1"
