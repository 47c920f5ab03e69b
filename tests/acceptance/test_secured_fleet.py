"""Every role on a Redis with TLS and a password, and Flower behind the API key."""

import subprocess
from shutil import which

import httpx
import pytest
import redis

from tests.checks import PROMPT, largest_gap, start
from tests.stack import Process, free_port, until
from tests.up import Up

KEY = "key:with,punctuation"
PASSWORD = "redis-secret"


@pytest.fixture(scope="module")
def tls_url(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("tls"), free_port()
    request = "req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=regatta-test"
    subprocess.run(["openssl", *request.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=folder, check=True)
    options = f"--bind 127.0.0.1 --port 0 --tls-port {port} --requirepass {PASSWORD} --tls-auth-clients no"
    options += " --tls-cert-file cert.pem --tls-key-file key.pem"
    server = Process([which("redis-server") or which("valkey-server"), *options.split()], folder / "log", cwd=folder)
    url = f"rediss://:{PASSWORD}@127.0.0.1:{port}/0?ssl_ca_certs={folder}/cert.pem"
    try:
        until(lambda: server.poll() is not None or redis.Redis.from_url(url).ping())
        if "Bad directive" in server.log():
            pytest.skip("this Redis was built without TLS")
        yield url
    finally:
        server.destroy()


@pytest.fixture(scope="module")
def up(tmp_path_factory, models, tls_url):
    secrets = {"REGATTA_API_KEY": KEY, "REGATTA_REDIS_URL": tls_url}
    with Up(tmp_path_factory.mktemp("secured"), models[0], env=secrets, flower_max_tasks=20) as up:
        yield up.await_ready()


@pytest.fixture(scope="module")
def client(up):
    with up.client() as client:
        yield client


@pytest.fixture
def flower(up):
    with httpx.Client(base_url=up.flower_url, auth=("anyone", KEY), timeout=30, trust_env=False) as flower:
        yield flower


def test_the_roles_work_over_tls(up, client, models):
    assert largest_gap(client.generate(PROMPT, max_tokens=4), {"0": models[0]}) < 1e-3
    assert client.signature(PROMPT, max_tokens=2).delay().get(timeout=60)["prompt_token_ids"] == PROMPT
    assert up.healthy()


def test_an_untrusted_certificate_is_refused(tmp_path, models, tls_url):
    with Up(tmp_path, models[0], redis_url=tls_url.partition("?")[0]) as up:
        assert "certificate verify failed" in up.cause()


@pytest.mark.parametrize("path", ["/", "/tasks", "/broker", "/metrics", "/api/tasks", "/static/js/flower.js"])
def test_flower_needs_the_key(flower, path):
    assert flower.get(path, auth=None).status_code == 401
    assert flower.get(path, auth=("anyone", "wrong")).status_code == 401
    assert flower.get(path).status_code == 200


def test_flower_changes_nothing_and_serves_no_other_site(flower):
    assert flower.post("/api/task/send-task/regatta.pause", json={}).status_code == 403
    assert flower.get("/api/tasks", headers={"Origin": "http://other.example"}).status_code == 403


def test_flower_follows_tasks_from_queued_to_ended(flower, client):
    def state(task_id):
        return flower.get("/api/tasks").json().get(task_id, {}).get("state")

    pause = client.submit("regatta.pause")
    pause.result()
    aborted, finished = start(client, 4), start(client, 4)
    until(lambda: state(aborted.id) == state(finished.id) == "PENDING")
    until(lambda: {"name": "rollouts", "messages": 2} in flower.get("/api/queues/length").json()["active_queues"])
    client.abort([aborted.id])
    client.resume()
    until(lambda: [state(task.id) for task in (pause, aborted, finished)] == ["SUCCESS"] * 3)


def test_flower_forgets_old_tasks(flower, client):
    last = [start(client, 1) for _ in range(30)][-1]
    until(lambda: flower.get("/api/tasks").json().get(last.id, {}).get("state") == "SUCCESS")
    assert len(flower.get("/api/tasks").json()) <= 20


def test_no_secret_is_shown(up, flower, client):
    consumers = until(lambda: len(found := flower.get("/api/workers?refresh=1").json()) == 2 and found)
    paths = ["/", "/broker", "/metrics", "/api/workers", "/api/tasks", *(f"/worker/{name}" for name in consumers)]
    shown = [flower.get(path).raise_for_status().text for path in paths]
    inspect = client.celery.control.inspect(timeout=30, limit=2)
    shown += [str(answer.popitem()) for answer in (inspect.conf(), inspect.stats(), inspect.report())]
    shown += [up.log(), *(" ".join(child.cmdline()) for child in up.children())]
    assert [text for text in shown if PASSWORD in text or KEY in text] == []


def test_flower_without_a_key_stays_on_loopback(stack):
    port = free_port()
    refused = stack.start_role("flower", host="0.0.0.0", flower_port=free_port())
    local = stack.start_role("flower", flower_port=port)
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as flower:
        until(lambda: flower.get("/api/tasks").status_code == 200)
        assert flower.get("/api/tasks", headers={"Host": "other.example"}).status_code == 403
    assert refused.wait(60) == 1 and "REGATTA_API_KEY" in refused.log()
    assert local.stop() == 0
