"""Builds the images and drives the fleet as a trainer on the host would. The tests run in order, on one fleet.

Pytest does not collect this file by itself, because it takes minutes: run `make test-compose`.
"""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from orchestrator.client import Client
from tests.checks import PROMPT, labels, largest_gap, start
from tests.compose.project import Project, base_images, docker, inspect
from tests.stack import free_port, until
from tests.tiny import write_tiny_adapter
from tests.up import read_exports

pytestmark = pytest.mark.timeout(3600)


def eventually(condition):
    return until(condition, timeout=600, interval=0.5)


@pytest.fixture(scope="module")
def compose(tmp_path_factory, models):
    weights = tmp_path_factory.mktemp("weights")
    shutil.copytree(models[0], weights / "base")
    (weights / "chat.jinja").write_text("Q: {{ messages[0].content }}\n")
    for path in (weights, *weights.rglob("*")):
        path.chmod(0o755)  # The containers run as another user.
    ports = {f"REGATTA_{name}PORT": free_port() for name in ("", "REDIS_", "FLOWER_")}
    settings = {"REGATTA_HOST_WEIGHTS": weights, "REGATTA_MODEL": "/weights/base", "REGATTA_THREADS": 1}
    settings["REGATTA_CHAT_TEMPLATE"] = "/weights/chat.jinja"
    settings["REGATTA_ARCHIVE_BYTES"] = 2**28
    compose = Project(base_images() | ports | settings | {"REGATTA_LEASE": 15})
    compose.flower_url = f"http://127.0.0.1:{ports['REGATTA_FLOWER_PORT']}"
    for service in ("worker", "api", "coordinator", "flower", "redis"):  # Together, they would miss the cache.
        compose("build", service)
    try:
        compose("down", "--volumes")
        compose("up", "--detach")
        eventually(compose.healthy)
        yield compose
    finally:
        print(compose("logs", "--tail", "60"))
        compose("down", "--volumes")


def connection(compose):
    return read_exports(compose("exec", "-T", "api", "regatta", "connection"))


@pytest.fixture(scope="module")
def settings(compose):
    return connection(compose)


@pytest.fixture(scope="module")
def client(settings):
    url, api_url, key = (settings[f"REGATTA_{name}"] for name in ("REDIS_URL", "API_URL", "API_KEY"))
    with Client(url, api_url=api_url, api_key=key) as client:
        yield client


def loaded(client):
    """Each loaded worker's status, by its container."""
    workers = client.status()["workers"]
    return {worker["id"].rpartition("-")[0]: worker for worker in workers if worker["state"] != "starting"}


def assert_serves(client, label, folder):
    result = client.generate(PROMPT, max_tokens=8)
    assert labels(result["samples"][0]) == [label]
    assert largest_gap(result, {label: folder}) < 1e-3


def test_sample_and_update(client, models):
    assert_serves(client, "0", models[0])
    client.publish(models[1], "uploaded")
    assert_serves(client, "uploaded", models[1])


def test_the_api_reads_what_the_coordinator_archives(compose, client):
    result = client.generate(PROMPT, n=2, max_tokens=8, tags={"test": "compose"})
    assert client.record_scores(result, {"reward": [1, 0]})["recorded"]
    (rollout,) = client.list_rollouts(tags={"test": "compose"})
    assert (rollout["samples"], rollout["scores"]) == (result["samples"], {"reward": [1, 0]})
    assert rollout["id"] in compose("exec", "-T", "api", "regatta", "rollouts", "--tag", "test:compose")
    assert {"max_bytes": 2**28, "missed": {}, "error": None}.items() <= client.status()["archive"].items()


def test_the_chat_template_is_the_hosts_file(client):
    assert client.encode([{"role": "user", "content": "a"}]) == client.encode("Q: a")


def test_an_uploaded_adapter_is_served_beside_its_base(client, models, tmp_path):
    adapter = write_tiny_adapter(tmp_path, models[1], rank_pattern={"q_proj": 2})
    client.publish(adapter, "lora", policy="adapted")
    assert largest_gap(client.generate(PROMPT, max_tokens=8, policy="adapted"), {"lora": (models[1], adapter)}) < 1e-3


def test_the_fleet_is_closed(compose, settings):
    key, completions = settings["REGATTA_API_KEY"], settings["REGATTA_API_URL"] + "/v1/completions"
    with httpx.Client(trust_env=False, timeout=60) as http:
        request = {"prompt": PROMPT, "max_tokens": 2}
        assert http.post(completions, json=request).status_code == 401
        assert http.post(completions, json=request, headers={"Authorization": f"Bearer {key}"}).status_code == 200
        assert http.get(settings["REGATTA_API_URL"] + "/v1/rollouts").status_code == 401
        assert http.post(settings["REGATTA_API_URL"] + "/v1/rollouts/any/scores", json={"r": [1]}).status_code == 401
        assert http.get(f"{compose.flower_url}/metrics").status_code == 401
        eventually(lambda: "regatta.generate" in http.get(f"{compose.flower_url}/api/tasks", auth=("", key)).text)
    shown = compose("logs")
    for container in compose.containers():
        details = inspect(container)
        shown += str(details) + docker("top", container)
        assert docker("exec", container, "id", "-u") != "0"
        published = [binding for bindings in details["HostConfig"]["PortBindings"].values() for binding in bindings]
        assert all(binding["HostIp"] == "127.0.0.1" for binding in published)
    assert key not in shown and httpx.URL(settings["REGATTA_REDIS_URL"]).password not in shown


def test_only_the_worker_has_paddle_and_it_shares_no_store(compose):
    find = "import importlib.util; print(importlib.util.find_spec('paddle') is not None)"
    found = [compose("exec", "-T", service, "python", "-c", find).strip() for service in ("api", "worker")]
    assert found == ["False", "True"]
    mounts = inspect(*compose.containers("worker"))["Mounts"]
    assert {mount["Destination"] for mount in mounts} == {"/secrets", "/cache"}


def test_scale_to_two_workers(compose, client):
    compose("up", "--detach", "--scale", "worker=2")
    eventually(lambda: [worker["version"] for worker in loaded(client).values()] == ["uploaded"] * 2)


def test_kill_a_worker_that_holds_rollouts(client, models):
    handles = [start(client, n=4, seed=seed) for seed in range(200)]
    victim = until(lambda: next((name for name, worker in loaded(client).items() if worker["running"]), None))
    client.pause("keep")
    assert loaded(client)[victim]["running"] + loaded(client)[victim]["waiting"] > 0
    # From inside, because Docker takes `docker kill` as a wish that the container stay down.
    subprocess.run(["docker", "exec", victim, "sh", "-c", "kill -9 $(cat /proc/1/task/1/children)"])
    client.resume()
    results = [handle.result() for handle in handles]
    assert {len(sample["token_ids"]) for result in results for sample in result["samples"]} == {400}
    assert max(largest_gap(result, {"uploaded": models[1]}) for result in results[:32]) < 1e-3
    eventually(lambda: inspect(victim)["RestartCount"] == 1 and len(loaded(client)) == 2)


def test_a_worker_cut_off_during_an_update_rejoins_on_the_committed_version(compose, client, models):
    victim, survivor = loaded(client)
    (network,) = inspect(victim)["NetworkSettings"]["Networks"]
    docker("pause", victim)  # So that it cannot finish staging before the cut.
    with ThreadPoolExecutor() as pool:
        update = pool.submit(client.publish, models[2], "cut")
        until(lambda: client.fleet.state().staging or update.done())
        assert not update.done()
        docker("network", "disconnect", network, victim)
        docker("unpause", victim)
        assert update.result()["version"] == "cut"
    assert list(loaded(client)) == [survivor]
    assert_serves(client, "cut", models[2])

    docker("network", "connect", network, victim)
    eventually(lambda: loaded(client).get(victim, {}).get("version") == "cut")  # It joins first, and then loads.
    docker("stop", survivor)
    assert inspect(survivor)["State"]["ExitCode"] == 0
    assert_serves(client, "cut", models[2])


def test_down_and_up_keep_the_version_the_secrets_and_the_kernels(compose, settings, client, models):
    def kernels():
        return compose("exec", "-T", "worker", "find", "/cache", "-name", "*.nbc", "-printf", "%p %T@\n")

    compose("up", "--detach", "--scale", "worker=1")
    compiled = kernels()
    compose("stop")
    assert {inspect(container)["State"]["ExitCode"] for container in compose.containers()} == {0}
    compose("down")
    compose("up", "--detach")
    eventually(compose.healthy)
    assert connection(compose) == settings
    assert_serves(client, "cut", models[2])
    assert labels(client.generate(PROMPT, max_tokens=2, policy="adapted")["samples"][0]) == ["lora"]
    assert [rollout["scores"] for rollout in client.list_rollouts(tags={"test": "compose"})] == [{"reward": [1, 0]}]
    assert kernels() == compiled != ""
    assert "Traceback" not in compose("logs")
