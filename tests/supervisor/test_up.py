import json
import os
import shutil
import signal
import socket
import stat
import subprocess
import sys
from urllib.parse import urlsplit

import psutil
import pytest
import redis

from orchestrator.errors import StartupError
from orchestrator.settings import EngineSettings
from orchestrator.supervisor import placement
from tests.checks import PROMPT, labels, largest_gap
from tests.stack import ROOT, free_port, until
from tests.up import Up, alive


@pytest.fixture(scope="module")
def up(tmp_path_factory, models):
    folder = tmp_path_factory.mktemp("up")
    (folder / "my chat.jinja").write_text("Q: {{ messages[0].content }}\n")
    with Up(folder, models[0], chat_template="my chat.jinja") as up:
        up.folder = folder
        yield up.await_ready()


def test_the_printed_request_works(up):
    assert up.url in up.log() and up.flower_url in up.log()
    request = next(line for line in up.log().splitlines() if line.strip().startswith("curl"))
    answer = subprocess.run(request, shell=True, capture_output=True, env=os.environ | {"no_proxy": "*"})
    assert json.loads(answer.stdout)["usage"]["completion_tokens"] > 0


def test_the_chat_template_is_the_given_file(up):
    with up.client() as client:
        assert client.encode([{"role": "user", "content": "a"}]) == client.encode("Q: a")


def test_the_private_redis_is_durable_and_closed_to_others(up):
    settings = up.connection()
    assert settings["REGATTA_API_URL"] == up.url
    url = urlsplit(settings["REGATTA_REDIS_URL"])
    wanted = {"appendonly": "yes", "appendfsync": "always", "maxmemory-policy": "noeviction", "bind": "127.0.0.1"}
    with redis.Redis.from_url(url.geturl(), decode_responses=True) as client:
        assert {name: client.config_get(name)[name] for name in wanted} == wanted
        assert 0 < client.info()["maxmemory"] <= client.info()["total_system_memory"] / 4
    with pytest.raises(redis.AuthenticationError), redis.Redis(url.hostname, url.port, retry=None) as stranger:
        stranger.ping()
    assert stat.S_IMODE((up.data_dir / "redis").stat().st_mode) == 0o700
    assert url.password not in up.log() + "".join(word for child in up.children() for word in child.cmdline())


def test_a_second_up_on_the_folder_is_refused(up, models):
    with Up(up.folder, models[0]) as second:
        assert f"already running in {up.data_dir}, as process {up.pid}" in second.cause()
    assert up.healthy()


def test_whatever_dies_is_restarted(up, models):
    roles = ("-server", "coordinator", "api", "worker", "flower")
    victims = [process for role in roles for process in up.processes(role)]
    engines = up.processes("workers.replica.process")
    assert len(victims) == len(roles) and engines
    for victim in victims:
        victim.kill()
    until(lambda: not alive(victims + engines) and all(up.processes(role) for role in roles))
    until(up.healthy)
    with up.client() as client:
        assert largest_gap(client.generate(PROMPT, max_tokens=4), {"0": models[0]}) < 1e-3


def test_a_killed_supervisor_leaves_nothing_and_its_successor_carries_on(tmp_path, models):
    first_model, checkpoint = (shutil.copytree(models[index], tmp_path / str(index)) for index in (0, 1))
    with Up(tmp_path, first_model, no_flower=True) as first, first.await_ready().client() as client:
        client.update_weights(checkpoint, "step-1")
        client.pause("keep")
        shutil.rmtree(first_model)
        shutil.rmtree(checkpoint)
        settings, children = first.connection(), first.children()
        first.kill()
        until(lambda: not alive(children))

        with Up(tmp_path, models[2]) as other:
            assert f"holds the model {first_model}" in other.cause()

        # The settings are in its environment, as they are after `eval "$(regatta connection)"`.
        with Up(tmp_path, first_model, env=settings, workers=2, no_flower=True) as second:
            banner = second.await_ready().log().partition("Regatta is ready")[2]
            assert banner.startswith(f", serving {first_model}, version step-1.\n")
            assert "give a new --data-dir" in banner and "left paused" in banner and "--data-dir" not in first.log()
            workers = client.status()["workers"]
            assert [(worker["state"], worker["version"]) for worker in workers] == [("paused", "step-1")] * 2
            assert {psutil.Process(worker["pid"]).environ()["REGATTA_CPU_SHARE"] for worker in workers} == {"0.5"}
            client.resume()
            result = client.generate(PROMPT, max_tokens=4)
            assert labels(result["samples"][0]) == ["step-1"]
            assert largest_gap(result, {"step-1": models[1]}) < 1e-3
            assert_stops_cleanly(second, signal.SIGINT)


def assert_stops_cleanly(up, number):
    children = up.children()
    os.killpg(up.pid, number)  # As a terminal does.
    assert up.wait(60) == 0
    assert not alive(children)
    assert "Traceback" not in up.log() and "ERROR" not in up.log() and "WARNING" not in up.log()


@pytest.mark.parametrize(
    ("moment", "number"),
    [("-server", signal.SIGTERM), ("api", signal.SIGINT), ("workers.replica.process", signal.SIGTERM)],
)
def test_a_signal_while_the_roles_start(tmp_path, models, moment, number):
    with Up(tmp_path, models[0]) as up:
        until(lambda: up.processes(moment), interval=0.002)
        assert_stops_cleanly(up, number)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_the_first_imports(tmp_path, models, number):
    (tmp_path / "click.py").write_text("import signal; print('importing', flush=True); signal.pause()")
    with Up(tmp_path, models[0], env={"PYTHONPATH": str(tmp_path)}) as up:
        until(lambda: "importing" in up.log())
        assert_stops_cleanly(up, number)


def test_a_signal_during_the_download(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{silent_hub.getsockname()[1]}", "no_proxy": "*"}
        with Up(tmp_path, "some/model", env=hub | {"HF_HOME": str(tmp_path)}) as up, silent_hub.accept()[0]:
            assert_stops_cleanly(up, signal.SIGINT)


@pytest.mark.parametrize("option", ["port", "flower_port"])
def test_a_taken_port(tmp_path, models, option):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with Up(tmp_path, models[0], **{option: port}) as up:
            assert f"port {port} on 127.0.0.1 is in use; choose another with --{option.replace('_', '-')}" in up.cause()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model": "./missing"}, "cannot load the model ./missing"),
        ({"chat_template": "missing"}, "--chat-template missing cannot be read"),
        ({"env": {"PATH": "/nowhere"}}, "apt-get install redis-server"),
        ({"host": "0.0.0.0"}, "REGATTA_API_KEY"),
    ],
)
def test_a_refusal_is_one_line(tmp_path, models, options, cause):
    with Up(tmp_path, **{"model": models[0]} | options) as up:
        assert cause in up.cause()
        assert len(up.log().splitlines()) == 1


def test_an_unreachable_redis_is_named_without_its_password(tmp_path, models):
    address = f"127.0.0.1:{free_port()}/0"
    with Up(tmp_path, models[0], redis_url=f"redis://:hunter2@{address}") as up:
        assert f"Redis at redis://{address} is unavailable" in up.cause()
        assert "hunter2" not in up.log()


def test_a_role_that_cannot_start_stops_everything(tmp_path, models):
    with Up(tmp_path, models[0], num_kv_blocks=10**12, no_flower=True) as up:
        until(lambda: up.processes("workers.replica.process"))
        children = up.children()
        assert "too little memory" in up.cause()
        assert not alive(children)


def test_a_redis_that_keeps_failing_is_quoted(tmp_path, models):
    (tmp_path / "redis-server").write_text("#!/bin/sh\necho Bad file format; exit 1\n")
    (tmp_path / "redis-server").chmod(0o755)
    with Up(tmp_path, models[0], env={"PATH": str(tmp_path)}) as up:
        assert up.cause() == "regatta: Redis cannot start: it exited with status 1 (Bad file format)"
        assert "restarting it in 0.1 s" in up.log() and "restarting it in 0.2 s" in up.log()


def test_workers_are_spread_over_the_gpus(monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda _: "3.3.1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")
    shares = placement.divide(3, EngineSettings(), weight_bytes=1)
    assert [(share["CUDA_VISIBLE_DEVICES"], share["REGATTA_MEMORY_SHARE"]) for share in shares] == [
        ("4", "0.5"),
        ("7", "1.0"),
        ("4", "0.5"),
    ]


def test_each_worker_gets_a_gpu_for_each_of_its_ranks(monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda _: "3.3.1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,4,7,9")
    shares = placement.divide(3, EngineSettings(tensor_parallel_size=2), weight_bytes=1)
    given = [(share["CUDA_VISIBLE_DEVICES"], share["REGATTA_DEVICE_WORKERS"]) for share in shares]
    assert given == [("0,1", "2"), ("4,7", "1"), ("0,1", "2")]
    with pytest.raises(StartupError, match="--tensor-parallel-size 6 needs as many GPUs, and this host has 5"):
        placement.divide(2, EngineSettings(tensor_parallel_size=6), weight_bytes=1)


def test_more_workers_than_memory_holds_are_refused():
    with pytest.raises(StartupError, match="use fewer --workers"):
        placement.divide(4, EngineSettings(device="cpu"), weight_bytes=psutil.virtual_memory().total // 4)


def test_a_start_shows_its_phase_before_redis_is_there(tmp_path, models):
    model = shutil.copytree(models[0], tmp_path / "network disk")
    (model / "stalled").touch()
    program = (sys.executable, "-m", "tests.stalled_disk")
    with Up(tmp_path, model, env={"PYTHONPATH": str(ROOT)}, program=program) as up:
        until(lambda: "start: opening the checkpoint" in up.log())
        status = subprocess.run([*program, "status"], env=up.environment, capture_output=True, text=True)
        assert (status.stdout, status.stderr) == ("starting\nstart: opening the checkpoint\n", "")
        assert up.stop() == 0
