"""What can be checked of a Slurm job without Slurm. slurm_scenario.py has the rest."""

import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from orchestrator.errors import StartupError
from orchestrator.net.listening import listen
from orchestrator.supervisor.slurm.allocation import Node, Share, default_trainer_gpus, divide
from orchestrator.supervisor.slurm.job import _reserve_port
from tests.stack import ROOT, clean_environment


def nodes(*gpus):
    return [Node(f"n{number}", list(own)) for number, own in enumerate(gpus, 1)]


@pytest.mark.parametrize(
    ("job", "trainer_gpus", "ranks", "wanted"),
    [
        (nodes("", ""), None, 2, {"n1": ("", 1), "n2": ("", 1)}),
        (nodes("0"), None, 1, {"n1": ("0", 1)}),
        (nodes("4567"), None, 1, {"n1": ("67", 2)}),
        (nodes("0123", "0123", "01"), None, 2, {"n2": ("0123", 2), "n3": ("01", 1)}),
        (nodes("0123", "0123", "0123"), 5, 2, {"n2": ("12", 1), "n3": ("0123", 2)}),
        (nodes("01", "23"), 0, 1, {"n1": ("01", 2), "n2": ("23", 2)}),
    ],
)
def test_the_workers_get_what_the_trainer_leaves(job, trainer_gpus, ranks, wanted):
    shares = divide(job, default_trainer_gpus(job) if trainer_gpus is None else trainer_gpus, ranks, None)
    assert shares == [Share(name, list(gpus), workers) for name, (gpus, workers) in wanted.items()]


def test_a_job_that_leaves_no_room_for_a_worker_is_refused():
    with pytest.raises(StartupError, match="--trainer-gpus"):
        divide(nodes("012", "012"), 4, 3, None)


@pytest.mark.skipif(sys.platform != "linux", reason="Slurm runs on Linux")
def test_a_reserved_port_is_taken_but_its_role_can_listen_on_it():
    with ExitStack() as held:
        port = _reserve_port("127.0.0.1", held)
        for _ in range(2):
            with socket.socket() as other, pytest.raises(OSError, match="in use"):
                other.bind(("127.0.0.1", port))
            listen("127.0.0.1", port, "--port").close()


@pytest.mark.parametrize(
    ("variables", "arguments", "cause"),
    [
        ({}, ["true"], "inside a Slurm job"),
        ({"SLURM_JOB_ID": "1"}, ["no-such-trainer", "--workers=none"], "no-such-trainer is not a program"),
        ({"SLURM_JOB_ID": "1"}, ["--workers=none", "--", "true"], "--workers"),
    ],
)
def test_the_script_refuses_a_mistake_before_it_starts_anything(tmp_path, variables, arguments, cause):
    environment = {name: value for name, value in clean_environment().items() if not name.startswith("SLURM_")}
    environment |= variables | {"PATH": f"{Path(sys.executable).parent}:{environment['PATH']}"}
    command = [ROOT / "deploy/slurm/regatta.sbatch", *arguments]
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith("regatta: ") and cause in done.stderr
