"""`/policies/{name}/...`: every route, as if that policy were the whole server."""

import re
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

import orchestrator.api
from orchestrator.api.app import all_routes
from orchestrator.api.http.schemas import declared
from tests.api.calls import LONG, PROMPT, complete, post, queued, receive, send
from tests.api.test_adapter_routes import LOAD, SHORT, UNLOAD, adapters, assert_serves, names, scores  # noqa: F401
from tests.stack import until

CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2}


class At:
    """An HTTP client for the address of a policy that no other test has used."""

    def __init__(self, http, name=None):
        self.name = name or f"run-{uuid.uuid4().hex}"
        self._http, self._prefix = http, f"/policies/{self.name}"

    def request(self, method, path, **options):
        return self._http.request(method, self._prefix + path, **options)

    def post(self, path, **options):
        return self.request("POST", path, **options)

    def get(self, path, **options):
        return self.request("GET", path, **options)

    def send(self, **body):
        return send(self._http, self._prefix + "/v1/completions", **LONG | body)

    def load(self):
        return self.get("/load").json()["server_load"]

    def status(self):
        return self.get("/v1/status").json()


@pytest.fixture
def a(http, fleet):
    yield At(http)
    fleet.client.resume(policy="default")
    fleet.reset()
    while others := fleet.client.status()["policies"][1:]:
        post(http, "/v1/drop_policy", policy=others[0]["policy"])


@pytest.fixture
def b(http, a):
    return At(http)


def policies(fleet):
    return [policy["policy"] for policy in fleet.client.status()["policies"][1:]]


def ending(connection):
    return receive(connection)[1]["choices"][0]["finish_reason"]


def test_no_route_reaches_or_shows_another_policy(http, fleet, models, adapters, a, b):  # noqa: F811
    secret = f"secret-{uuid.uuid4().hex}"
    post(http, "/v1/update_weights", model_path=str(models[2]), version=secret)
    post(b, LOAD, lora_name=secret, lora_path=str(adapters[0]), weight_version=secret)
    rollout = complete(b, model=secret, tags={"name": secret}, max_tokens=1)["choices"][0]["task_id"]
    episode = post(b, "/v1/episodes", tags={"name": secret})
    operation = post(b, "/v1/pause", mode="keep")["request_id"]
    post(http, "/v1/pause", mode="keep", policy="default")
    held = [b.send(model=secret, request_id="shared"), send(http, "/v1/completions", **LONG, request_id="shared")]
    until(lambda: queued(fleet) == 2)

    def everything_else():
        state = fleet.client.fleet.state()
        others = {key: policy for key, policy in state.policies.items() if not key.startswith(a.name)}
        return others, state.pause, state.asleep, state.next_kv_cache, queued(fleet)

    fields = CHAT | {"prompt": "a", "input": "a", "text": "a", "tokens": PROMPT, "token_ids": PROMPT, "url": "a"}
    fields |= dict.fromkeys(("model_path", "weight_dir"), str(models[1])) | {"abort_all": True, "rid": "shared"}
    fields |= {"lora_name": "x", "new_version": "renamed", "method": "reload_weights", "patience": 0}
    fields |= {"max_output_tokens": 16}
    own = {
        "/v1/chat/completions": CHAT,
        "/v1/score": {"token_ids": [PROMPT]},
        "/v1/rollouts/{rollout_id:path}/scores": {"reward": [1]},
        **{path: {"lora_name": "x", "lora_path": str(adapters[1])} for path in (LOAD, "/load_lora_adapter")},
        **{f"/v1/{name}": {"version": "0"} for name in ("pin", "unpin", "retain", "release")},
    }
    in_path = {"rollout_id": rollout, "task_id": operation, "episode_id": episode["id"], "name": "tiny"}
    before, served = everything_else(), set()
    for route in all_routes():
        shape = getattr(route.endpoint, "takes", [declared(route.endpoint, "call")])[0]
        body = own.get(route.path) or {key: fields[key] for key in fields.keys() & getattr(shape, "model_fields", ())}
        path = re.sub(r"{(\w+)}", lambda found: in_path.get(found[1], "0" * 32), route.path_format)
        for method in route.methods:
            answer = a.request(method, path, json=None if method in ("GET", "HEAD") else body)
            assert answer.status_code != 500 and "/openapi.json lists the routes" not in answer.text, path
            assert not any(word.encode() in answer.content for word in (secret, b.name)), path
            if any(theirs in path for theirs in (rollout, operation, episode["id"])):
                assert answer.is_error or answer.json()["recorded"] is False, path
            assert everything_else() == before, path
            served |= {path} if answer.is_success else set()
            if a.get("/is_sleeping").json()["is_sleeping"]:
                post(a, "/wake_up")
    assert {"/generate", "/pause", "/sleep", "/update_weights_from_disk", "/v1/take_over", "/v1/drop_policy"} <= served
    assert {"/abort_requests", "/clear_load_weight", "/metrics", "/v1/operations", "/v1/rollouts", LOAD} <= served
    assert b.get(f"/v1/episodes/{episode['id']}").is_success and b.get(f"/v1/rollouts/{rollout}").is_success
    for connection in held:
        connection.close()


def test_a_route_can_get_a_client_only_through_its_context():
    sources = {path.name: path.read_text() for path in Path(orchestrator.api.__file__).parent.rglob("*.py")}
    assert {name for name, text in sources.items() if re.search(r"state\.services|\bClient\(", text)} == {
        "app.py",
        "context.py",
        "main.py",
    }


def test_the_first_task_makes_the_policy_and_reading_does_not(http, fleet, models, a, b):
    for path in ("/health", "/v1/models", "/v1/status", "/v1/versions", "/server_info", "/metrics"):
        assert a.get(path).status_code == 200
    assert a.get("/v1/modles").status_code == 404
    post(a, "/ping")
    post(a, "/v1/abort_requests", 400)
    post(a, "/v1/completions", 404, model="typo", prompt=PROMPT)
    assert (names(a), a.status()["version"], policies(fleet)) == (["tiny"], "0", [])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: assert_serves(a, models[0], None, model=name), ["tiny", "default", a.name, ""]))
    assert post(b, "/v1/score", token_ids=[PROMPT])["weight_version"] == "0"
    assert policies(fleet) == [a.name, b.name]
    assert len({lane.version.folder for lane in fleet.client.fleet.state().lanes}) == 1

    fleet.client.drop_policy(a.name)
    assert_serves(a, models[0], None)
    fleet.client.make_policy("by hand")
    assert_serves(At(http, "by%20hand"), models[0], None)
    assert policies(fleet) == [b.name, a.name, "by hand"]


def test_each_address_has_its_own_weights_labels_and_adapters(http, fleet, models, adapters, a, b):  # noqa: F811
    key = {"Idempotency-Key": "step 1"}
    for address, model, adapter in zip((a, b), models[1:], adapters, strict=True):
        update = {"model_path": str(model), "weight_version": "1"}
        assert address.post("/update_weights_from_disk", json=update, headers=key).json()["weight_version"] == "1"
        post(address, LOAD, lora_name="same", lora_path=str(adapter))
    for address, model, adapter in zip((a, b), models[1:], adapters, strict=True):
        assert_serves(address, model, None, model="tiny")
        assert_serves(address, model, adapter, model="same")
        assert names(address) == ["tiny", "same"]
        assert [one["version"] for one in address.get("/v1/versions").json()["result"]["versions"]] == ["0", "1"]
    assert_serves(http, models[0], None)
    assert_serves(http, models[1], adapters[0], model=f"{a.name}::same")
    for name in (b.name, f"{b.name}::same"):
        post(a, "/v1/completions", 404, model=name, prompt=PROMPT)
        post(a, "/v1/drop_policy", 404, policy=name)

    post(a, "/v1/rollback")
    post(a, LOAD, lora_name="same", lora_path=str(adapters[0]))
    assert_serves(a, models[0], adapters[0], model="same")
    post(b, LOAD, lora_name="tiny", lora_path=str(adapters[0]))
    assert_serves(b, models[2], adapters[0])
    post(b, UNLOAD, lora_name="tiny")
    assert_serves(b, models[2], None)
    fleet.client.drop_policy(a.name)
    assert policies(fleet) == [b.name, f"{b.name}::same"]


@pytest.mark.parametrize(("stop", "go"), [("/pause?mode=keep", "/resume"), ("/sleep?mode=keep", "/wake_up")])
def test_a_pause_holds_the_adapters_under_it_and_nothing_else(http, fleet, models, adapters, a, b, stop, go):  # noqa: F811
    post(a, LOAD, lora_name="old", lora_path=str(adapters[0]))
    fleet.steer("slow")
    running = a.send(model="old", max_tokens=200)
    until(lambda: fleet.total("running"))
    post(a, stop)
    post(a, UNLOAD, lora_name="old")
    post(a, LOAD, lora_name="new", lora_path=str(adapters[1]))
    waiting = a.send(model="new", **SHORT)
    until(lambda: a.load() == 2)
    fleet.steer("slow", on=False)
    for other in (http, b):
        assert_serves(other, models[0], None)
        post(other, go)
        assert not other.get("/is_sleeping").json()["is_sleeping"]
    assert (a.status()["paused"], a.status()["queued"], b.load(), fleet.total("running")) == (True, 2, 0, 0)
    post(a, go)
    [choice] = receive(waiting)[1]["choices"]
    assert choice["logprobs"]["token_logprobs"] == scores(models[0], adapters[1], choice["token_ids"])
    assert ending(running) == "length"


def test_a_sleep_alone_holds_rollouts_and_a_pause_chooses_the_next_kv_cache(models, a, b):
    post(a, "/release_memory_occupation")
    held = a.send(**SHORT)
    until(lambda: a.load() == 1)
    assert_serves(b, models[0], None)
    assert (a.status()["asleep"], a.load(), b.status()["asleep"]) == (["kv_cache", "weight"], 1, [])
    post(a, "/resume_memory_occupation")
    assert ending(held) == "length"
    post(a, "/pause_generation", mode="in_place")
    updates = [post(one, "/v1/update_weights", model_path=str(models[at])) for one, at in ((b, 1), (a, 1), (a, 2))]
    assert [update["result"]["kv_cache"] for update in updates] == ["recompute", "keep", "recompute"]


@pytest.mark.parametrize("path", ["/abort_request?rid=shared", "/abort_requests", "/pause", "/v1/take_over"])
def test_an_abort_ends_the_addresss_own_rollouts(fleet, adapters, a, b, path):  # noqa: F811
    post(a, LOAD, lora_name="x", lora_path=str(adapters[0]))
    for address in (a, b):
        post(address, "/pause?mode=keep")
    own = [a.send(request_id="shared", model=name) for name in ("tiny", "x")]
    other = b.send(request_id="shared", **SHORT)
    until(lambda: queued(fleet) == 3)
    post(a, path)
    assert list(map(ending, own)) == ["abort", "abort"]
    post(b, "/resume")
    assert ending(other) == "length"


def test_a_request_id_and_a_run_belong_to_their_address(adapters, a, b):  # noqa: F811
    post(a, LOAD, lora_name="x", lora_path=str(adapters[0]))
    for reward, (address, name) in enumerate([(a, "x"), (b, "tiny")]):
        complete(address, model=name, request_id="row-1", max_tokens=1)
        assert post(address, "/v1/rollouts/row-1/scores", reward=[reward])["recorded"]
    for reward, (address, name) in enumerate([(a, "x"), (b, "tiny")]):
        assert address.get("/v1/rollouts/row-1").json()["scores"] == {"reward": [reward]}
        assert len(address.get("/v1/rollouts").json()["rollouts"]) == 1
        assert [one["policy"] for one in address.get("/v1/policy_health").json()["versions"]] == [name]

    assert post(a, "/v1/take_over")["result"]["run"] == 1
    post(a, LOAD, 409, lora_name="x", lora_path=str(adapters[1]), sender_run=0)
    post(a, LOAD, lora_name="x", lora_path=str(adapters[1]), sender_run=1)
    post(b, "/resume", sender_run=0)


def test_the_default_policy_has_an_address_too(http, fleet, models, adapters, a):  # noqa: F811
    default = At(http, "tiny")
    post(default, LOAD, lora_name="x", lora_path=str(adapters[0]))
    assert_serves(At(http, "default"), models[0], adapters[0], model="x")
    post(default, "/pause")
    assert_serves(a, models[0], None)
    assert default.status()["paused"] and names(default) == ["tiny", "x"]


def test_links_and_redirects_stay_at_the_address(http, a):
    slashed = At(http, "team%2Fa")
    assert slashed.post("/pause/").headers["location"].endswith("/policies/team%2Fa/pause")
    assert slashed.get("").headers["location"].endswith("/policies/team%2Fa/")
    assert slashed.get("/workers").json()["urls"][0].endswith("/policies/team%2Fa")
    assert http.get(slashed.post("/v1/resume?wait=false").headers["location"]).is_success
    for name in ("a::b", "a:", "a%0Ab", "a" * 201):
        assert At(http, name).get("/health").json()["error"]["param"] == "policy"


def test_access_is_as_at_the_root(keyed, fleet, a, b):
    with httpx.Client(base_url=keyed.url) as stranger:
        assert At(stranger, a.name).get("/health").status_code == 200
        for path in ("/pause", "/v1/completions", "/v1/episodes", "/health/../pause"):
            assert At(stranger, a.name).post(path).status_code == 401
        post(At(stranger, a.name), "/v1/episodes/agent-00/v1/chat/completions", 404, **CHAT)
        assert policies(fleet) == []

        episode = post(At(keyed, a.name), "/v1/episodes")
        url = episode["base_url"]
        assert f"/policies/{a.name}/v1/episodes/agent-" in url
        post(stranger, url + "/chat/completions", model="any", **CHAT)
        assert stranger.get(url + "/models").json()["data"][0]["id"] == "tiny"
        post(stranger, url.replace(a.name, b.name) + "/chat/completions", 404, **CHAT)
        post(stranger, url.removesuffix("/v1") + "/pause", 403)
        assert len(a.get(f"/v1/episodes/{episode['id']}").json()["trajectories"]) == 1
        fleet.client.drop_policy(a.name)
        assert stranger.post(url + "/chat/completions", json=CHAT).is_client_error
        assert policies(fleet) == []
        assert a.request("DELETE", f"/v1/episodes/{episode['id']}").is_success


def test_a_policy_that_is_only_named_like_an_addresss_adapter_is_its_own(http, fleet, models, adapters, a):  # noqa: F811
    name = f"{a.name}::x"
    fleet.client.update_weights(models[1], policy=a.name)
    fleet.client.update_weights(adapters[0], policy=name)
    fleet.client.pause(policy=a.name)
    assert_serves(http, models[0], adapters[0], model=name)
    for listed in (http.get(f"/v1/rollouts?policy={a.name}"), a.get("/v1/rollouts")):
        assert listed.json()["rollouts"] == []
    assert names(a) == ["tiny"]
    post(a, LOAD, 409, lora_name="x", lora_path=str(adapters[1]))
    post(a, "/v1/drop_policy", 409, policy="x")
    post(a, "/v1/completions", 404, model="x", prompt=PROMPT)
    post(a, "/v1/score", 404, policy="x", token_ids=[PROMPT])
    fleet.client.drop_policy(a.name)
    assert policies(fleet) == [name]


def test_an_adapters_name_means_one_thing_however_often_it_repeats_the_address(models, adapters, a):  # noqa: F811
    post(a, LOAD, lora_name=f"{a.name}::{a.name}::x", lora_path=str(adapters[0]))
    for name in ("x", f"{a.name}::x", f"{a.name}::{a.name}::x"):
        assert_serves(a, models[0], adapters[0], model=name)


def test_addresses_keep_their_own_adapters_on_demand_and_outlast_redis(stack, models, adapters, tmp_path):  # noqa: F811
    for number in range(10):
        shutil.copytree(adapters[number % 2], tmp_path / "weights" / str(number))
    http = stack.start(coordinator={"weights_dir": tmp_path / "weights"}).start_api()
    a, b = At(http), At(http)
    assert_serves(b, models[0], adapters[0], model="0")
    shutil.rmtree(tmp_path / "weights" / "0")
    for number in range(1, 10):
        complete(a, model=str(number), max_tokens=1)
    post(a, "/pause?mode=keep")
    generation = stack.client.fleet.state().generation
    stack.redis.flushall()
    until(lambda: (state := stack.client.fleet.state()) and state.generation > generation)
    until(lambda: http.get("/health").is_success)
    assert (names(a)[1:], names(b)[1:]) == (list("23456789"), ["0"])
    held = a.send(model="9", **SHORT)
    assert_serves(b, models[0], adapters[0], model="0")
    until(lambda: a.load() == 1)
    post(a, "/resume")
    assert ending(held) == "length"
