"""What can be checked of the deployment without building an image."""

import os
import subprocess
from shutil import which

import pytest
import yaml

from tests.compose.project import Project, find_compose
from tests.stack import ROOT


@pytest.mark.skipif(find_compose() is None and "CI" not in os.environ, reason="needs Docker Compose")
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


@pytest.mark.skipif(which("flock") is None, reason="needs flock, as the image has")
def test_each_gpu_worker_claims_a_gpu_of_its_own(tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU-a; echo GPU-b\n")
    (tmp_path / "nvidia-smi").chmod(0o755)

    def replica():
        command = [ROOT / "scripts/container/claim-gpu", tmp_path, "sh", "-c", "echo $CUDA_VISIBLE_DEVICES; exec cat"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(command, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}, text=True, **pipes)

    with replica() as first:
        assert first.stdout.readline() == "GPU-a\n"
        with replica() as second:
            assert second.stdout.readline() == "GPU-b\n"
            with replica() as third:
                assert "no GPU is free" in third.stdout.read() and third.wait() == 1
            first.kill()
            first.wait()
            with replica() as successor:
                assert successor.stdout.readline() == "GPU-a\n"
