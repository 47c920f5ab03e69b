"""Updates that wait for a disk, for a worker that sleeps, or for KV."""

import shutil
import subprocess
import sys

import pytest

from orchestrator import Client
from orchestrator.errors import DeadlineExceeded, UpdateRefused
from orchestrator.protocol.operations import AUDIT, UPDATE_WEIGHTS
from tests.checks import PROMPT, await_progress, labels, start
from tests.deltas import save_model
from tests.stack import ROOT, Stack, clean_environment, until
from tests.tiny import tiny_tensors


@pytest.fixture(scope="module")
def own(tmp_path_factory, models):
    with Stack(tmp_path_factory.mktemp("own"), models[0]) as stack:
        coordinator = {"module": "tests.stalled_disk"}
        yield stack.start(coordinator=coordinator, engine="workers.engine:Engine", dtype="float16")


@pytest.fixture
def stalled(tmp_path, models):
    folder = shutil.copytree(models[1], tmp_path / "network disk")
    (folder / "stalled").touch()
    yield folder
    (folder / "stalled").unlink(missing_ok=True)


def command(stack, *arguments):
    program = [sys.executable, "-m", "orchestrator", *arguments]
    environment = clean_environment() | {"REGATTA_REDIS_URL": stack.redis_url}
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(program, cwd=ROOT, env=environment, text=True, **pipes)


def test_a_sleeping_worker_refuses_what_it_would_refuse_awake(own, models, tmp_path):
    client, tensors = own.client, tiny_tensors(1)
    tensors["lm_head.weight"][5, 5] = 70000
    (worker,) = own.await_workers(1)
    client.sleep()
    with pytest.raises(UpdateRefused, match=r"lm_head\.weight .* infinite as float16"):
        client.update_weights(save_model(tensors, tmp_path / "too large"))
    version = client.update_weights(models[2])["version"]
    assert client.wakeup()["workers"] == [{"id": worker["id"], "outcome": "serving"}]
    assert labels(client.generate(PROMPT, max_tokens=2)["samples"][0]) == [version]


def test_a_read_that_blocks_is_abandoned_at_its_deadline(own, models, stalled):
    client = own.client
    with pytest.raises(DeadlineExceeded, match=f"while reading {stalled}.*did not take effect"):
        client.update_weights(stalled, "stalled", timeout=1)
    later = client.update_weights(models[0], "later", timeout=30)
    assert client.rollback(timeout=30)["version"] == later["previous_version"]

    versions = own.data_dir / "store/versions"
    kept = versions / client.fleet.state().policies[""].kept[-1].folder
    (kept / "stalled").touch()
    with pytest.raises(DeadlineExceeded, match=f"rollback timed out while reading {kept}"):
        client.rollback("later", timeout=1)
    for folder in (stalled, kept):  # The abandoned reads now return, and must change nothing.
        (folder / "stalled").unlink()
    assert client.update_weights(models[1], "stalled")["previous_version"] == later["previous_version"]
    until(lambda: len(list(versions.iterdir())) == len(client.versions()["versions"]))


def test_a_long_update_shows_its_phase_everywhere(own, stalled):
    seen, phase = [], "update: opening the checkpoint"
    update = command(own, "update", str(stalled), "--version", "slow")
    assert update.stderr.readline() == f"regatta: {phase}\n"
    assert phase in command(own, "status").communicate()[0]
    assert [progress["phase"] for progress in own.client.status()["progress"]] == ["opening the checkpoint"]
    until(lambda: phase in own.coordinator.log())
    (stalled / "stalled").unlink()
    assert update.wait(60) == 0
    until(lambda: not own.client.status()["progress"])

    def release(progress):
        seen.append(str(progress))
        (stalled / "stalled").unlink(missing_ok=True)

    (stalled / "stalled").touch()
    with Client(own.redis_url, on_progress=release) as client:
        client.publish(stalled)
    assert seen[0] == phase


def test_the_status_shows_a_workers_bytes_and_its_wait_for_kv(fleet, models):
    client = fleet.client
    fleet.steer("slow")
    await_progress(client, start(client))
    fleet.steer("hold_load")
    update = client.submit(UPDATE_WEIGHTS, {"model_path": str(models[1])})
    staging = until(lambda: [row for row in client.status()["progress"] if row["subject"] == "update"])
    loading = until(lambda: client.status()["workers"][0]["progress"])
    assert staging[0]["phase"] == "staging on the workers"
    assert (loading["phase"], loading["total_bytes"]) == ("loading", client.fleet.state().staging.version.size)
    fleet.steer("hold_load", on=False)
    update.result()
    worker = until(lambda: [worker for worker in client.status()["workers"] if worker["kv_wait_ms"]])[0]
    assert worker["stall_ms"] is not None and worker["progress"] is None


def test_a_load_that_hangs_holds_up_no_later_one(fleet, models):
    client = fleet.client
    client.update_weights(models[1])
    fleet.steer("hold_load")
    with pytest.raises(DeadlineExceeded, match="did not take effect"):
        client.update_weights(models[2], timeout=1)
    update = client.submit(UPDATE_WEIGHTS, {"model_path": str(models[0])})
    staging = until(lambda: (staging := client.fleet.state().staging) and staging.operation == update.id and staging)
    until(lambda: client.fleet.snapshot().workers[0].loading == staging.folder)
    fleet.steer("hold_load", on=False)
    assert update.result()["changed"]


@pytest.mark.parametrize(
    "task, place, thread", [(UPDATE_WEIGHTS, "store/state", "updates"), (AUDIT, "archive", "audits")]
)
def test_a_coordinator_stops_while_an_operation_hangs_on_its_disk(tmp_path, models, task, place, thread):
    with Stack(tmp_path, models[0]) as stack:
        stack.start(0, {"module": "tests.stalled_disk", "lease": 60})
        until(lambda: stack.client.status()["archive"]["bytes"])
        stalled = stack.data_dir / place / "stalled"
        stalled.touch()
        operation = stack.client.submit(task, {"model_path": str(models[1])} if task == UPDATE_WEIGHTS else {})
        until(lambda: f"{thread}_0 is stalled" in stack.coordinator.log())
        assert stack.coordinator.stop() == 0
        assert not stack.client.fleet.snapshot().has_leader
        stalled.unlink()
        stack.start_coordinator()
        assert operation.result()
