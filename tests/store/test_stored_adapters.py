import shutil

import ml_dtypes
import numpy as np
import pytest

from orchestrator.checkpoints.architecture import OUTPUT_HEAD
from orchestrator.errors import InvalidCheckpoint, StartupError
from orchestrator.protocol.weights import Version
from orchestrator.store.ingest import Intake
from orchestrator.store.versions import VersionStore
from tests.tiny import read_adapter, save_adapter, tiny_adapter, tiny_tensors, write_tiny_adapter


@pytest.fixture
def store(tmp_path, models):
    store = VersionStore(tmp_path / "store")
    store.initialise(str(models[0]))
    return store


def test_an_adapter_is_stored_as_it_is_read_and_verified(store, models, tmp_path):
    folder = write_tiny_adapter(tmp_path / "adapter", models[0], dtype="bfloat16", rank_pattern={"up_proj": 7})
    stored = store.ingest(folder, "a")
    assert stored.rank == 7 and store.ingest(folder / "adapter_model.safetensors", "b").checksum == stored.checksum
    np.testing.assert_equal(list(store.reader(stored).arrays()), list(read_adapter(folder, store.architecture)))

    path = store.path("a") / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1] + b"\x01")
    with pytest.raises(InvalidCheckpoint, match="is damaged"):
        store.reader(stored).check()


@pytest.mark.parametrize("alpha", [8, 1e300])
def test_a_value_that_is_not_finite_leaves_nothing(store, models, tmp_path, alpha):
    config, tensors = tiny_adapter(models[0], lora_alpha=alpha)
    tensors[max(tensors)][0, 0] = np.nan
    with pytest.raises(InvalidCheckpoint, match="NaN" if alpha == 8 else "scale contains infinity"):
        store.ingest(save_adapter(tmp_path / "adapter", config, tensors), "a")
    assert store.folders() == ["initial"]


@pytest.mark.parametrize("place", [".", "lora_adapter", "lora_adapters/default", "adapter"])
def test_whole_weights_beside_an_adapter_are_read_only_if_they_are_merged(store, models, tmp_path, place):
    folder = shutil.copytree(models[0], tmp_path / "both")
    adapter = write_tiny_adapter(folder / place, models[0])
    with pytest.raises(InvalidCheckpoint, match="whole weights and also an adapter"):
        store.ingest(folder, "a")
    with pytest.raises(StartupError, match="whole weights and also an adapter"):
        VersionStore(tmp_path / "another store").initialise(str(folder))
    assert store.ingest(folder, "a", Intake(merged=True)).checksum == store.initial.checksum
    assert store.ingest(adapter / "adapter_model.safetensors", "b").rank


@pytest.mark.parametrize("field", [{"lora_alpha": 0}, {"lora_alpha": 1e-60}, {"alpha_pattern": {"q_proj": 0}}])
def test_an_adapter_without_effect_is_refused(store, models, tmp_path, field):
    config, tensors = tiny_adapter(models[0])
    with pytest.raises(InvalidCheckpoint, match=f"{next(iter(field))} gives .* the scale 0"):
        store.ingest(save_adapter(tmp_path / "adapter", config | field, tensors), "a")


def test_a_saved_output_head_must_be_the_bases(store, models, tmp_path):
    config, tensors = tiny_adapter(models[0], target_modules=["lm_head"])
    intake = Intake(served=Version(label="0", created_at=0, **vars(store.initial)))

    def ingest(head):
        saved = tensors | {"base_model.model.lm_head.base_layer.weight": head.astype(ml_dtypes.bfloat16)}
        return store.ingest(save_adapter(tmp_path / "adapter", config, saved), "a", intake)

    assert len(list(store.reader(ingest(tiny_tensors(0)[OUTPUT_HEAD])).arrays())) == 3
    with pytest.raises(InvalidCheckpoint, match=r"lm_head.base_layer.weight differs from that of the base"):
        ingest(tiny_tensors(1)[OUTPUT_HEAD])


def test_an_adapters_files_obey_the_weights_folder(store, models, tmp_path):
    outside, inside = (write_tiny_adapter(tmp_path / name, models[0]) for name in ("outside", "weights/inside"))
    for name in ("adapter_model.safetensors", "adapter_config.json"):
        (inside / name).unlink()
        (inside / name).symlink_to(outside / name)
        with pytest.raises(InvalidCheckpoint, match=f"{name} is outside the weights folder"):
            store.ingest(inside, "a", Intake(within=inside.parent))


def test_an_adapter_cannot_be_the_served_model(models, tmp_path):
    folder = write_tiny_adapter(tmp_path / "adapter", models[0])
    shutil.copy(models[0] / "config.json", folder)
    with pytest.raises(StartupError, match="serve its base model"):
        VersionStore(tmp_path / "store").initialise(str(folder))
