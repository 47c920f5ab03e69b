"""Deltas from a trainer to the workers, on the built-in engine and on one that overrides `load`."""

import shutil

import pytest

from orchestrator import Client
from orchestrator.client import publishing
from orchestrator.errors import Conflict, UpdateRefused
from orchestrator.protocol.operations import UPDATE_WEIGHTS
from orchestrator.store.upkeep import MIN_DELTAS
from tests.checks import PROMPT, labels, largest_gap
from tests.deltas import save_model, save_slime_delta, stepped
from tests.relay import Relay
from tests.stack import until
from tests.tiny import tiny_tensors


@pytest.fixture
def serves(tmp_path):
    def serves(client, update, tensors):
        result, label = client.generate(PROMPT, max_tokens=6, ignore_eos=True), update["version"]
        folder = save_model(tensors, tmp_path / f"oracle-{label}")
        return labels(result["samples"][0]) == [label] and largest_gap(result, {label: folder}) < 1e-3

    return serves


def stored_bytes(stack):
    files = (stack.data_dir / "store").rglob("*.safetensors")
    return sum({file.stat().st_ino: file.stat().st_size for file in files}.values())


def test_publish_sends_only_what_changed(fleet, serves):
    client, tensors = fleet.client, stepped(tiny_tensors(), 1)
    before = stored_bytes(fleet)
    update = client.publish(tensors)
    size = client.versions()["versions"][-1]["size"]
    assert update["delta"] and max(update["stored_bytes"], stored_bytes(fleet) - before) < size / 20
    assert serves(client, update, tensors)
    again, whole = client.publish(tensors), client.publish(tensors, "the same, whole", delta=False)
    assert (again["changed"], whole["delta"], whole["checksum"]) == (False, False, update["checksum"])


@pytest.mark.parametrize("as_folder", [False, True])
def test_an_upload_is_a_delta_until_someone_else_publishes(fleet, http, models, serves, tmp_path, as_folder):
    with Relay(http.base_url.port) as relay, Client(fleet.redis_url, api_url=relay.url) as client:
        tensors, sent = tiny_tensors(4), []
        for step in range(4):
            if step == 2:
                fleet.client.update_weights(models[1])
            tensors, before = stepped(tensors, step), relay.sent
            update = client.publish(save_model(tensors, tmp_path / "step") if as_folder else tensors)
            shutil.rmtree(tmp_path / "step", ignore_errors=True)
            sent.append(relay.sent - before)
            assert update["delta"] == (step in (1, 3)) and serves(client, update, tensors)
    assert max(sent[1::2]) < min(sent[::2]) / 20


def test_a_refused_delta_is_followed_by_the_whole(fleet, models, serves, monkeypatch):
    client, tensors, encode = fleet.client, stepped(tiny_tensors(), 1), publishing.write_delta

    def encode_while_another_trainer_publishes(*arguments):
        client.update_weights(models[1])
        return encode(*arguments)

    monkeypatch.setattr(publishing, "write_delta", encode_while_another_trainer_publishes)
    update = client.publish(tensors, "after the refusal")
    whole, refused = client.operations(2)
    assert (whole["state"], refused["took_effect"]) == ("SUCCESS", False) and "made against" in refused["error"]
    assert not update["delta"] and serves(client, update, tensors)


def test_a_folder_by_path_is_stored_as_a_delta_and_patched_into_the_bits_of_a_whole_load(fleet, tmp_path):
    def sample():
        (one,) = client.generate(PROMPT, max_tokens=6, ignore_eos=True, seed=0)["samples"]
        return one["token_ids"], one["logprobs"]

    client, tensors = fleet.client, tiny_tensors()
    client.pin(first := client.status()["version"])
    pinned = sample()
    for seed in range(MIN_DELTAS + 1):
        tensors = stepped(tensors, seed)
        assert client.update_weights(save_model(tensors, tmp_path / "step"))["delta"]
    patched = sample()
    until(lambda: list((fleet.data_dir / "store/working").glob("*/stamp.json")))
    (kept,) = client.generate(PROMPT, max_tokens=6, ignore_eos=True, seed=0, weight_version=first)["samples"]
    client.unpin(first)
    client.sleep()
    client.wakeup()
    assert sample() == patched != pinned == (kept["token_ids"], kept["logprobs"])
    save_model(stepped(tensors, 9), tmp_path / "step")
    assert client.submit(UPDATE_WEIGHTS, {"reload": True}).result()["changed"]


def test_slimes_folders_come_by_path_and_by_upload(fleet, http, serves, tmp_path):
    first, second = stepped(tiny_tensors(), 1), stepped(stepped(tiny_tensors(), 1), 2)
    by_path = save_slime_delta(tiny_tensors(), first, tmp_path, 1, base=fleet.client.status()["version"])
    reply = http.post("/update_weights_from_disk", json={"model_path": str(by_path), "weight_version": "slime-1"})
    assert reply.json()["success"] and serves(fleet.client, {"version": "slime-1"}, first)
    assert http.post("/v1/update_weights", json={"model_path": str(by_path)}).status_code == 409
    with Client(fleet.redis_url, api_url=str(http.base_url)) as client:
        update = client.publish(save_slime_delta(first, second, tmp_path, 2, encoding="overwrite", checksum="blake3"))
        assert update["delta"] and serves(client, update, second)
        assert client.publish(save_slime_delta(second, second, tmp_path, 3))["changed"] is False
        assert serves(client, client.publish(save_slime_delta(second, first, tmp_path, 4)), first)
        with pytest.raises(Conflict, match="made against version '000008'"):
            client.publish(save_slime_delta(second, first, tmp_path, 9))


def test_rollback_restart_and_a_late_joiner_outlive_the_pruned_base(stack, models, serves, tmp_path):
    client = stack.start(coordinator={"keep_versions": 2}, engine="workers.engine:Engine").client
    steps = [tiny_tensors()]
    for seed in range(4):
        steps.append(stepped(steps[-1], seed))
        assert client.publish(steps[-1])["delta"]
    assert [kept["version"] for kept in client.versions()["versions"]] == ["3", "4"]
    assert serves(client, client.rollback(), steps[3])

    for process in (stack.workers[0], stack.coordinator):
        process.stop()
    stack.redis.flushall()
    stack.start_coordinator(keep_versions=2)
    with Relay(stack.start_api().base_url.port) as relay:
        stack.start_worker(data_dir=tmp_path / "another host", api_url=relay.url, engine="workers.engine:Engine")
        stack.await_workers(1)
        assert serves(client, {"version": "3"}, steps[3])
        whole, fifth = relay.received, stepped(steps[3], 9)
        assert serves(client, client.publish(fifth), fifth)
        assert serves(client, client.rollback("4"), steps[4])
        assert relay.received - whole < whole / 10
        for model in models[1:]:
            client.update_weights(model)
    until(lambda: len(list((stack.data_dir / "store/versions").iterdir())) == 2)
    assert len(list((tmp_path / "another host").rglob("*.safetensors"))) == 1


def test_a_delta_that_a_worker_refuses_leaves_its_base_alone(fleet, serves):
    client, first = fleet.client, stepped(tiny_tensors(), 1)
    update = client.publish(first)
    fleet.steer("refuse_load")
    with pytest.raises(UpdateRefused, match="told to refuse"):
        client.publish(stepped(first, 2))
    fleet.reset_faults()
    client.sleep()
    client.wakeup()
    assert serves(client, update, first)
