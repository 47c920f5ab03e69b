"""Folders that are saved again in place."""

import os
import shutil

import pytest

from orchestrator import Client
from orchestrator.errors import InvalidCheckpoint
from orchestrator.protocol.operations import UPDATE_WEIGHTS
from orchestrator.store.ingest import Intake
from orchestrator.store.versions import VersionStore
from tests.deltas import stepped
from tests.tiny import save_sharded, tiny_tensors, write_tiny_adapter


def overwrite(*files, into):
    for file in files:
        shutil.copyfile(file, into / file.name)


@pytest.fixture
def folder(tmp_path, models):
    folder = shutil.copytree(models[0], tmp_path / "latest", ignore=shutil.ignore_patterns("*.safetensors"))
    save_sharded(tiny_tensors(0), folder, 2)
    return folder


@pytest.fixture
def store(tmp_path, folder):
    """Each call gives the store as a new process finds it."""
    VersionStore(tmp_path / "store").initialise(str(folder))
    return lambda: VersionStore(tmp_path / "store")


def test_the_models_own_folder_is_refused_until_every_shard_is_saved_again(store, folder, tmp_path):
    first, _ = save_sharded(tiny_tensors(1), tmp_path / "next", 2)
    (tmp_path / "link").symlink_to(folder)
    overwrite(first, into=folder)
    for path in (folder, tmp_path / "link"):
        with pytest.raises(InvalidCheckpoint, match=r"00001-of-00002.* has been saved .*00002-of-00002.* has not"):
            store().ingest(path, "a")
    _, frozen = save_sharded(tiny_tensors(0), tmp_path / "frozen", 2)
    overwrite(frozen, into=folder)
    assert store().ingest(folder, "a").checksum != store().initial.checksum
    frozen = folder / frozen.name
    frozen.chmod(0o600)
    assert store().ingest(folder, "b").checksum == store().ingest(folder, "c").checksum


def test_a_save_with_more_shards_is_refused_until_its_index_is_there(store, folder, tmp_path):
    overwrite(*save_sharded(tiny_tensors(1), tmp_path / "next", 3), into=folder)
    with pytest.raises(InvalidCheckpoint, match="00001-of-00003"):
        store().ingest(folder, "a")
    overwrite(tmp_path / "next/model.safetensors.index.json", into=folder)
    assert store().ingest(folder, "a").checksum != store().initial.checksum


def test_an_adapters_weights_may_change_alone_but_its_config_may_not(store, models, tmp_path):
    folder = write_tiny_adapter(tmp_path / "adapter", models[0])
    checksums = {store().ingest(folder, "a").checksum}
    config, weights = sorted(write_tiny_adapter(tmp_path / "same", models[0], 1).iterdir())
    for file in (weights, config):
        overwrite(file, into=folder)
        checksums.add(store().ingest(folder, file.stem).checksum)
    config, weights = sorted(write_tiny_adapter(tmp_path / "next", models[0], 2, lora_alpha=32).iterdir())
    overwrite(config, into=folder)
    with pytest.raises(InvalidCheckpoint, match="half-written"):
        store().ingest(folder / weights.name, "b")
    overwrite(weights, into=folder)
    assert len(checksums | {store().ingest(folder, "b").checksum}) == 3


@pytest.mark.parametrize("before", ["chmod", "link", "nan", "same time"])
def test_a_mix_is_refused_whatever_came_before_it(store, folder, tmp_path, before):
    shards = sorted(folder.glob("*.safetensors"))
    if before == "chmod":
        shards[1].chmod(0o400)
        shards[1].chmod(0o644)
    elif before == "link":
        os.link(shards[1], tmp_path / "backup")
    elif before == "nan":
        save_sharded({name: tensor * float("nan") for name, tensor in tiny_tensors(2).items()}, folder, 2)
        with pytest.raises(InvalidCheckpoint, match="NaN"):
            store().ingest(folder, "a")

    def save(shard):
        old = (folder / shard.name).stat()
        overwrite(shard, into=folder)
        if before == "same time":
            os.utime(folder / shard.name, ns=(old.st_atime_ns, old.st_mtime_ns))

    first, second = save_sharded(tiny_tensors(1), tmp_path / "next", 2)
    save(first)
    with pytest.raises(InvalidCheckpoint, match="half-written"):
        store().ingest(folder, "a")
    save(second)
    assert store().ingest(folder, "a").checksum == store().ingest(tmp_path / "next", "b").checksum


def test_naming_the_file_does_not_leave_out_the_adapter_that_was_trained(store, models, tmp_path):
    folder = shutil.copytree(models[1], tmp_path / "verl")
    write_tiny_adapter(folder / "lora_adapter", folder)
    with pytest.raises(InvalidCheckpoint, match="lora_adapter"):
        store().ingest(folder / "model.safetensors", "a")
    assert store().ingest(folder / "model.safetensors", "a", Intake(merged=True)).rank is None


@pytest.mark.parametrize("door", ["path", "upload", "delta"])
def test_a_refusal_leaves_the_label_free(fleet, http, folder, tmp_path, door):
    first, second = save_sharded(stepped(tiny_tensors(0), 0), tmp_path / "next", 2)
    with Client(fleet.redis_url, api_url=None if door == "path" else str(http.base_url)) as client:
        client.publish(folder, f"{door} 1", delta=door == "delta")
        (folder / first.name).unlink()  # The client's open file stays as it was, so it can make a delta.
        overwrite(first, into=folder)
        with pytest.raises(InvalidCheckpoint, match="half-written"):
            client.publish(folder, f"{door} 2", delta=door == "delta")
        if door == "path":
            with pytest.raises(InvalidCheckpoint, match="half-written"):
                client.submit(UPDATE_WEIGHTS, {"reload": True}).result()
        (folder / second.name).unlink()
        overwrite(second, into=folder)
        assert client.publish(folder, f"{door} 2", delta=door == "delta")["delta"] == (door == "delta")


def test_an_upload_does_not_leave_out_the_adapter_that_was_trained(fleet, http, folder):
    write_tiny_adapter(folder / "lora_adapter", folder)
    with Client(fleet.redis_url, api_url=str(http.base_url)) as client:
        with pytest.raises(InvalidCheckpoint, match="lora_adapter"):
            client.publish(folder)
        assert not client.publish(folder, merged=True)["changed"]


def test_a_state_dict_goes_whole_if_its_stored_base_is_damaged(fleet):
    fleet.client.publish(tiny_tensors(5), delta=False)
    (stored,) = (fleet.data_dir / "store").rglob(f"{fleet.client.fleet.state().version.folder}/*.safetensors")
    whole = stored.read_bytes()
    stored.write_bytes(whole[:-4] + bytes([whole[-4] ^ 1]) + whole[-3:])
    assert not fleet.client.publish(stepped(tiny_tensors(5), 0))["delta"]
    stored.write_bytes(whole)
