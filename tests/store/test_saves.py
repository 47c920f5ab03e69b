"""Folders that are saved again in place."""

import shutil

import pytest

from orchestrator import Client
from orchestrator.errors import InvalidCheckpoint
from orchestrator.protocol.operations import UPDATE_WEIGHTS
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


@pytest.mark.parametrize("order", [1, -1])
def test_an_adapters_two_files_are_saved_together(store, models, tmp_path, order):
    folder = write_tiny_adapter(tmp_path / "adapter", models[0])
    before = store().ingest(folder, "a").checksum
    first, second = sorted(write_tiny_adapter(tmp_path / "next", models[0], 1, lora_alpha=32).iterdir())[::order]
    overwrite(first, into=folder)
    with pytest.raises(InvalidCheckpoint, match="half-written"):
        store().ingest(folder / "adapter_model.safetensors", "b")
    overwrite(second, into=folder)
    assert store().ingest(folder, "b").checksum != before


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
