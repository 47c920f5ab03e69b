"""What can be checked of the deployment without building an image."""

import os
import subprocess
from shutil import which

import pytest
import yaml

from orchestrator.settings import variable
from tests.compose.project import Project, find_compose
from tests.deploy.settings import DEPLOYED, ROLES, settings_of
from tests.stack import ROOT

needs_compose = pytest.mark.skipif(find_compose() is None and "CI" not in os.environ, reason="needs Docker Compose")


@needs_compose
@pytest.mark.parametrize(("override", "worker"), [((), "worker"), (("-f", "compose.gpu.yaml"), "gpu-worker")])
def test_the_compose_files_need_no_variables(override, worker):
    services = yaml.safe_load(Project({})(*override, "config"))["services"]
    assert set(services) == {"redis", "coordinator", "api", "worker", "flower"}
    assert services["worker"]["build"]["target"] == worker
    assert "ports" not in services["worker"]  # A second replica could not have the same one.
    for service in services.values():
        assert f" AS {service['build']['target']}\n" in (ROOT / "Dockerfile").read_text()
        assert service["restart"] == "unless-stopped" and service["healthcheck"]["test"]
        assert all("127.0.0.1" in str(port) for port in service.get("ports", ()))


@needs_compose
def test_every_setting_reaches_the_roles_that_read_it():
    """If this fails for a new setting, add its variable to its role's `environment` in compose.yaml."""
    given = {name: str(number) for number, name in enumerate(sorted(DEPLOYED), 2)}
    compose = Project({variable(name): value for name, value in given.items()} | {"REGATTA_WORKERS": 3})
    services = yaml.safe_load(compose("config"))["services"]
    wanted = [(role, name) for role in ROLES for name in sorted(settings_of(role))]
    assert {name for _, name in wanted} == DEPLOYED
    assert [
        (role, name) for role, name in wanted if services[role]["environment"].get(variable(name)) != given[name]
    ] == []
    assert services["worker"]["deploy"]["replicas"] == 3


@pytest.mark.skipif(which("flock") is None, reason="needs flock, as the image has")
@pytest.mark.parametrize(("ranks", "shares"), [("", ["GPU-a", "GPU-b"]), ("2", ["GPU-a,GPU-b", "GPU-c,GPU-d"])])
def test_each_gpu_worker_claims_gpus_of_its_own(tmp_path, ranks, shares):
    gpus = ",".join(shares).split(",") + (["GPU-odd"] if ranks else [])
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '%s\\n' {' '.join(gpus)}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "REGATTA_TENSOR_PARALLEL_SIZE": ranks}

    def replica():
        command = [ROOT / "scripts/container/claim-gpu", tmp_path, "sh", "-c", "echo $CUDA_VISIBLE_DEVICES; exec cat"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(command, env=environment, text=True, **pipes)

    with replica() as first:
        assert first.stdout.readline().strip() == shares[0]
        with replica() as second:
            assert second.stdout.readline().strip() == shares[1]
            with replica() as third:
                assert "too few GPUs are free" in third.stdout.read() and third.wait() == 1
            first.kill()
            first.wait()
            with replica() as successor:
                assert successor.stdout.readline().strip() == shares[0]
