"""Workers that a cluster takes away in the middle of their rollouts."""

import os
import signal
import subprocess
import sys

import pytest

from orchestrator.supervisor.join import JOINED
from tests.checks import await_progress, start, without_id
from tests.stack import ROOT, Process, clean_environment, until
from tests.up import alive


@pytest.mark.parametrize("way", ["a pod gets SIGTERM", "Slurm signals every process", "a job's step ends"])
def test_a_worker_that_is_taken_away_loses_no_token(fleet, http, tmp_path, way):
    client, steering = fleet.client, tmp_path / "steering"
    wanted = [without_id(start(client, 200, n=2, seed=seed).result(60)) for seed in range(4)]
    steering.mkdir()
    (steering / "slow").touch()
    # Like a pod, it has no store, and so fetches the weights.
    settings = {"REDIS_URL": fleet.redis_url, "API_URL": http.base_url, "DATA_DIR": tmp_path / "data", "THREADS": 1}
    settings |= {"NUM_KV_BLOCKS": 512, "ENGINE": "tests.engines:SteeredEngine"}
    environment = clean_environment() | {f"REGATTA_{name}": str(value) for name, value in settings.items()}
    environment |= {"PYTHONPATH": str(ROOT), "STEERING": str(steering)}
    command = [sys.executable, "-m", "orchestrator", *(["worker"] if "pod" in way else ["join", "--until-eof"])]
    (staying,) = fleet.await_workers(1)
    leaving = Process(command, tmp_path / "log", env=environment, stdin=subprocess.PIPE)
    try:
        fleet.await_workers(2)
        until(lambda: "pod" in way or JOINED in leaving.log())
        fleet.steer("slow")
        drawn = client.status()["generated_tokens"]
        handles = [start(client, 200, n=2, seed=seed) for seed in range(4)]
        await_progress(client, *handles)
        (steering / "hold_step").touch()
        assert any(worker["running"] for worker in client.status()["workers"] if worker["id"] != staying["id"])

        children = leaving.children()
        if "step" in way:
            leaving.stdin.close()
        else:
            for process in [leaving, *(children if "every" in way else [])]:
                os.kill(process.pid, signal.SIGTERM)
        assert leaving.wait(60) == 0 and not alive(children)
        # It has handed its rollouts back, so they do not wait for its lease to end.
        assert [worker["id"] for worker in client.status()["workers"]] == [staying["id"]]
        fleet.reset_faults()
        assert [without_id(handle.result(60)) for handle in handles] == wanted
        assert client.status()["generated_tokens"] - drawn == 4 * 2 * 200  # No saved token was drawn again.
        assert "Traceback" not in leaving.log() and "ERROR" not in leaving.log()
    finally:
        leaving.stdin.close()
        leaving.destroy()
        print(leaving.log())
