"""Updates, versions and sleep, on one worker."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from orchestrator.errors import Conflict, DeadlineExceeded, InvalidCheckpoint, InvalidRequest, NotFound, UpdateRefused
from orchestrator.protocol import operations
from tests.checks import PROMPT, await_progress, labels, largest_gap, start, without_id
from tests.logs import log_of
from tests.stack import until
from tests.tiny import tiny_tensors, write_tiny_model

LONG_PROMPT = list(range(3, 70))
TENSOR = "model.layers.1.mlp.up_proj.weight"


def probe(client):
    return without_id(client.generate(LONG_PROMPT, max_tokens=8, seed=0, ignore_eos=True))


def stored_folders(fleet):
    return sorted((fleet.data_dir / "store/versions").iterdir())


def test_a_warm_prompt_follows_the_update_though_the_folder_is_deleted(fleet, models, tmp_path):
    client = fleet.client
    before = probe(client)
    client.pause("keep")
    client.submit(operations.PAUSE, {"mode": "keep", "clear_cache": False}).result()
    update = client.update_weights(shutil.copytree(models[1], tmp_path / "step"))
    shutil.rmtree(tmp_path / "step")
    assert (update["kv_cache"], update["paused"]) == ("keep", True)
    client.resume()
    after = probe(client)
    assert after["samples"][0]["weight_versions"] == [{"version": update["version"], "start": 0, "end": 8}]
    assert after["samples"][0]["logprobs"] != before["samples"][0]["logprobs"]
    assert largest_gap(after, {update["version"]: models[1]}) < 1e-3


@pytest.mark.parametrize("kv_cache", ["recompute", "keep"])
def test_an_update_while_running_labels_every_token(fleet, models, kv_cache):
    client = fleet.client
    old = client.status()["version"]
    fleet.steer("slow")
    handle = start(client, n=3)
    await_progress(client, handle)
    update = client.update_weights(models[1], kv_cache=kv_cache)
    fleet.steer("slow", on=False)
    assert not update["paused"] and not client.status()["paused"]
    result = handle.result(60)
    for sample in result["samples"]:
        assert labels(sample) == [old, update["version"]]
        assert [span.get("stale_kv", False) for span in sample["weight_versions"]] == [False, kv_cache == "keep"]
    assert largest_gap(result, {old: models[0], update["version"]: models[1]}) < 1e-3


@pytest.mark.parametrize("lag", [0, 1])
def test_max_version_lag_ends_a_sample_with_its_tokens(fleet, models, lag):
    client = fleet.client
    fleet.steer("slow")
    handle = start(client, max_tokens=500, max_version_lag=lag)
    for model in models[1 : lag + 2]:
        await_progress(client, handle)
        client.update_weights(model)
    (sample,) = handle.result(60)["samples"]
    assert (sample["finish_reason"], sample["stop_reason"], len(labels(sample))) == ("abort", "stale", lag + 1)


def _rewrite(change):
    def damage(folder):
        tensors = tiny_tensors(seed=1)
        change(tensors)
        save_file(tensors, folder / "model.safetensors")

    return damage


def _cut(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


def _reconfigure(folder):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model_type": "gpt2", "architectures": ["GPT2"]}))


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (_rewrite(lambda tensors: tensors.pop(TENSOR)), TENSOR),
        (_rewrite(lambda tensors: tensors.update({TENSOR: tensors[TENSOR][:-1]})), TENSOR),
        (_rewrite(lambda tensors: tensors[TENSOR].put(-1, np.nan)), TENSOR),
        (_cut, "model.safetensors"),
        (_reconfigure, "gpt2"),
        (shutil.rmtree, "bad"),
    ],
)
def test_a_bad_checkpoint_is_refused_and_changes_nothing(fleet, tmp_path, damage, named):
    before, folders = probe(fleet.client), stored_folders(fleet)
    damage(write_tiny_model(tmp_path / "bad", seed=1))
    with pytest.raises(InvalidCheckpoint, match=named):
        fleet.client.update_weights(tmp_path / "bad", "never")
    assert (probe(fleet.client), stored_folders(fleet)) == (before, folders)


def test_labels(fleet, models):
    client = fleet.client
    assert client.update_weights(models[1], 7000)["version"] == "7000"
    for label in ("7000", None):
        again = client.update_weights(models[1], label)
        assert (again["version"], again["changed"]) == ("7000", False)
    with pytest.raises(Conflict):
        client.update_weights(models[2], "7000")
    assert client.update_weights(models[1], "same weights")["changed"]
    assert [client.update_weights(models[n % 2])["version"] for n in range(4)] == ["7001", "7002", "7003", "7004"]
    with pytest.raises(Conflict):  # It has been pruned by now, and is still taken.
        client.update_weights(models[1], "7000")
    with pytest.raises(InvalidRequest, match="weights-dir"):
        client.update_weights(version="somewhere")


def test_the_served_weights_can_be_relabelled_and_reloaded(fleet, models, tmp_path):
    def update(**arguments):
        return client.submit(operations.UPDATE_WEIGHTS, arguments).result()

    client, folder = fleet.client, shutil.copytree(models[1], tmp_path / "latest")
    first = client.update_weights(folder)
    for label in ("renamed 1", "renamed 2", "renamed 3"):  # The label that brought the folder is pruned meanwhile.
        assert update(relabel=True, version=label)["checksum"] == first["checksum"]
    client.sleep()
    client.wakeup()
    assert largest_gap(probe(client), {"renamed 3": models[1]}) < 1e-3
    assert not update(relabel=True, version="renamed 3")["changed"] and not update(reload=True)["changed"]
    with pytest.raises(Conflict):
        update(relabel=True, version="renamed 1")

    folder = shutil.copytree(folder, tmp_path / "the same weights elsewhere")
    assert not client.update_weights(folder)["changed"]
    shutil.copytree(models[2], folder, dirs_exist_ok=True)
    reloaded = update(reload=True)["version"]
    assert largest_gap(probe(client), {reloaded: models[2]}) < 1e-3
    client.publish(tiny_tensors(1))
    assert not update(reload=True)["changed"]


def test_rollback(fleet, models):
    client = fleet.client
    first, second, third = (client.update_weights(models[n], f"to roll {n}")["version"] for n in range(3))
    assert [kept["version"] for kept in client.versions()["versions"]] == [first, second, third]
    assert [client.rollback()["version"] for _ in range(2)] == [second, first]
    assert largest_gap(probe(client), {first: models[0]}) < 1e-3
    with pytest.raises(NotFound, match=f"it keeps {first}"):
        client.rollback()
    assert not client.rollback(first)["changed"]
    assert client.rollback(third)["previous_version"] == first
    assert largest_gap(probe(client), {third: models[2]}) < 1e-3


def test_a_damaged_stored_version_is_not_rolled_back_to(fleet, models):
    client = fleet.client
    client.update_weights(models[1])
    stored = fleet.data_dir / "store/versions" / client.fleet.state().version.folder / "model.safetensors"
    current = client.update_weights(models[2])["version"]
    stored.write_bytes(stored.read_bytes()[:-4] + bytes(4))
    with pytest.raises(InvalidCheckpoint, match="checksum"):
        client.rollback()
    assert labels(probe(client)["samples"][0]) == [current]


def test_staging_blocks_neither_rollouts_nor_control_and_times_out_cleanly(fleet, models):
    client, folders = fleet.client, stored_folders(fleet)
    before = probe(client)
    fleet.steer("hold_load")
    update = client.submit(operations.UPDATE_WEIGHTS, {"model_path": str(models[1]), "version": "late", "timeout": 2})
    until(lambda: client.fleet.snapshot().workers[0].loading)
    assert probe(client) == before
    assert client.pause()["paused"] and not client.resume()["paused"]
    with pytest.raises(DeadlineExceeded, match="did not take effect"):
        update.result()
    fleet.steer("hold_load", on=False)
    until(lambda: stored_folders(fleet) == folders)
    assert probe(client) == before
    assert client.update_weights(models[1], "late")["changed"]


def test_updates_run_one_at_a_time_in_the_order_they_were_sent(fleet, models):
    sent = [{"model_path": str(models[n % 3]), "version": f"turn {n}"} for n in range(6)]
    results = [handle.result(60) for handle in [fleet.client.submit(operations.UPDATE_WEIGHTS, one) for one in sent]]
    assert [result["previous_version"] for result in results[1:]] == [one["version"] for one in sent[:-1]]


def test_a_full_disk_refuses_the_update_and_harms_nothing(fleet, models):
    resource = pytest.importorskip("resource")
    if not hasattr(resource, "prlimit"):
        pytest.skip("needs prlimit")
    before, folders = probe(fleet.client), stored_folders(fleet)
    limits = resource.prlimit(fleet.coordinator.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(fleet.coordinator.pid, resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(UpdateRefused, match="could not take the weights"):
            fleet.client.update_weights(models[1])
        assert fleet.client.pause()["paused"] and not fleet.client.resume()["paused"]
    finally:
        resource.prlimit(fleet.coordinator.pid, resource.RLIMIT_FSIZE, limits)
    assert (probe(fleet.client), stored_folders(fleet)) == (before, folders)


@pytest.mark.parametrize("tags", [None, ["kv_cache"], ["weight"]])
def test_rollouts_outlast_a_sleep_and_wake_on_the_update_made_meanwhile(fleet, models, tags):
    client = fleet.client
    old = client.status()["version"]
    fleet.steer("slow")
    handle = start(client, n=2)
    await_progress(client, handle)
    assert [worker["outcome"] for worker in client.sleep(tags)["workers"]] == ["asleep"]
    fleet.steer("slow", on=False)
    held = start(client, max_tokens=3, prompt=PROMPT[:2])
    new = client.update_weights(models[1])["version"]
    assert not log_of(client, held.id)
    assert [worker["outcome"] for worker in client.wakeup()["workers"]] == ["serving"]
    assert [labels(rollout.result(60)["samples"][0]) for rollout in (handle, held)] == [[old, new], [new]]
    assert largest_gap(handle.result(), {old: models[0], new: models[1]}) < 1e-3
