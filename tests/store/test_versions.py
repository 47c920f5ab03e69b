import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from xxhash import xxh3_128_hexdigest

from orchestrator.errors import InvalidCheckpoint, InvalidRequest, StartupError, Unavailable, UpdateRefused
from orchestrator.store.ingest import Intake
from orchestrator.store.versions import VersionStore
from tests.stack import until
from tests.tiny import save_sharded, tiny_tensors, write_tiny_model

DIE_AT_RENAME = """
import os, pathlib, signal, sys
from orchestrator.store.versions import VersionStore
root, model, name = sys.argv[1:]
sys.addaudithook(lambda event, args: event == "os.rename" and str(args[1]).endswith(name) and os.kill(os.getpid(), 9))
store = VersionStore(pathlib.Path(root))
store.initialise(model)
store.ingest(pathlib.Path(model), "next")
"""


@pytest.fixture
def model(tmp_path):
    return write_tiny_model(tmp_path / "model")


@pytest.fixture
def store(tmp_path, model):
    store = VersionStore(tmp_path / "store")
    store.initialise(str(model))
    return store


def contents(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


def kill_before_writing(name, root, model):
    assert subprocess.run([sys.executable, "-c", DIE_AT_RENAME, root, model, name]).returncode == -signal.SIGKILL


def fill_the_disk(monkeypatch):
    def no_space(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", no_space)


def test_an_empty_store_is_not_touched_until_it_is_initialised(tmp_path):
    store = VersionStore(tmp_path / "store")
    assert (store.initialised, store.folders()) == (False, [])
    with pytest.raises(Unavailable):
        _ = store.architecture
    assert not store.root.exists()


def test_the_store_outlives_the_models_folder(store, model):
    shutil.rmtree(model)
    again = VersionStore(store.root)
    again.initialise(f"{model}/")
    assert (again.origin, again.initial, len(again.architecture.layers)) == (str(model), store.initial, 2)
    assert (again.base / "tokenizer.json").is_file()
    again.reader(again.initial).check()


def test_the_same_model_is_recognised_under_another_path(store, model, tmp_path):
    store.remove("initial")
    store.initialise(str(model.rename(tmp_path / "moved")))
    assert (store.origin, store.folders()) == (str(model), [])


@pytest.mark.parametrize("difference", [{"seed": 1}, {"rope_theta": 5.0}, {"eos_token_id": 0}])
def test_another_model_is_refused_naming_both(store, model, tmp_path, difference):
    other = write_tiny_model(tmp_path / "other", **difference)
    with pytest.raises(StartupError, match=f"{model}, not {other}.*--data-dir"):
        store.initialise(str(other))


@pytest.mark.parametrize(("manifest", "cause"), [('{"format": 6}', "format 6.*upgrade"), ("{", "is damaged")])
def test_an_unknown_manifest_is_refused(store, model, manifest, cause):
    (store.root / "store.json").write_text(manifest)
    with pytest.raises(StartupError, match=cause):
        VersionStore(store.root).initialise(str(model))


@pytest.mark.parametrize("broken", ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"])
def test_a_broken_model_leaves_the_store_empty(tmp_path, model, broken):
    os.truncate(model / broken, 20)
    store = VersionStore(tmp_path / "store")
    with pytest.raises(StartupError, match=broken):
        store.initialise(str(model))
    assert (store.initialised, store.folders()) == (False, [])


def test_of_racing_models_exactly_one_gets_the_store(tmp_path):
    models = [str(write_tiny_model(tmp_path / str(seed), seed)) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        attempts = [pool.submit(VersionStore(tmp_path / "store").initialise, model) for model in models]
    store = VersionStore(tmp_path / "store")
    assert [model for model, attempt in zip(models, attempts, strict=True) if not attempt.exception()] == [store.origin]
    store.reader(store.initial).check()


def test_nothing_of_a_killed_first_start_survives_the_next(tmp_path, model):
    store = VersionStore(tmp_path / "store")
    kill_before_writing("store.json", store.root, model)
    assert not store.initialised
    other = write_tiny_model(tmp_path / "other", num_hidden_layers=1)
    (other / "tokenizer.json").unlink()
    store.initialise(str(other))
    assert len(store.architecture.layers) == 1
    assert not [*store.root.rglob("*.partial"), *store.root.rglob("tokenizer.json")]


def test_a_killed_ingest_is_listed_but_never_valid(store, model):
    kill_before_writing("next/model.safetensors", store.root, model)
    assert store.folders() == ["initial", "next"]
    with pytest.raises(InvalidCheckpoint, match="does not exist"):
        store.reader(store.initial.replace(folder="next")).check()
    store.remove("next")
    store.remove("next")
    assert store.folders() == ["initial"]


def test_ingest_replaces_the_folder_with_a_standard_file(store, model, tmp_path):
    store.ingest(model, "next")
    stored = store.ingest(write_tiny_model(tmp_path / "step", 1, "bfloat16"), "next")
    (file,) = store.path("next").iterdir()
    data = file.read_bytes()
    assert (stored.digest, stored.size) == (xxh3_128_hexdigest(data), len(data))
    header = data[: 8 + int.from_bytes(data[:8], "little")]
    each = (xxh3_128_hexdigest(load_file(file)[name].tobytes()) for name in store.architecture.tensor_shapes())
    assert stored.checksum == xxh3_128_hexdigest(header + "".join(each).encode())
    copy = load_file(file)
    for name, tensor in tiny_tensors(1, "bfloat16").items():
        np.testing.assert_array_equal(copy[name], tensor, strict=True)


def test_ingest_drops_only_earlier_versions_from_the_page_cache(store, model, tmp_path, monkeypatch):
    gone, earlier = store.ingest(model, "gone"), store.ingest(model, "earlier")
    shutil.rmtree(store.path("gone"))
    dropped = []
    monkeypatch.setattr(os, "posix_fadvise", lambda file, *advice: dropped.append((os.fstat(file).st_ino, advice)))
    store.ingest(write_tiny_model(tmp_path / "step", 1), "next", Intake(kept=[gone, earlier]))
    until(lambda: all(thread.name != "uncache" for thread in threading.enumerate()))
    (file,) = store.path("earlier").iterdir()
    assert dropped == [(file.stat().st_ino, (0, 0, os.POSIX_FADV_DONTNEED))]


def test_the_checksum_depends_on_the_content_alone(store, tmp_path):
    save_sharded({f"_orig_mod.{name}": tensor for name, tensor in reversed(tiny_tensors().items())}, tmp_path / "step")
    assert store.ingest(tmp_path / "step", "same").checksum == store.initial.checksum
    assert store.ingest(store.path("same"), "same").checksum == store.initial.checksum
    assert store.ingest(write_tiny_model(tmp_path / "other", 1), "other").checksum != store.initial.checksum


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (np.inf, "infinity"), (-np.inf, "infinity")])
def test_a_value_that_is_not_finite_is_refused_and_changes_nothing(store, tmp_path, dtype, value, word):
    tensors = tiny_tensors(1, dtype)
    tensors["model.norm.weight"][:2] = 65504, -65504
    tensors["lm_head.weight"][-1, -1] = value
    save_file(tensors, tmp_path / "bad.safetensors")
    before = contents(store.root)
    for folder in ("next", "initial"):
        with pytest.raises(InvalidCheckpoint, match=f"lm_head.weight contains {word}"):
            store.ingest(tmp_path / "bad.safetensors", folder)
    assert contents(store.root) == before


@pytest.mark.parametrize(
    "change", [{"rope_theta": 5e5}, {"rms_norm_eps": 1e-3}, {"num_hidden_layers": 3}, {"model_type": "ernie4_5"}]
)
def test_a_config_that_computes_differently_is_refused_by_field(store, tmp_path, change):
    with pytest.raises(InvalidCheckpoint, match=f"another architecture: {next(iter(change))} is"):
        store.ingest(write_tiny_model(tmp_path / "step", **change), "next")


def test_an_update_never_changes_the_base(store, tmp_path):
    before = contents(store.base)
    store.ingest(write_tiny_model(tmp_path / "step", eos_token_id=[0, 5], max_position_embeddings=64), "next")
    assert contents(store.base) == before


def test_ingest_confines_the_config_too(store, model, tmp_path):
    step = write_tiny_model(tmp_path / "weights" / "step")
    (step / "config.json").unlink()
    (step / "config.json").symlink_to(model / "config.json")
    with pytest.raises(InvalidCheckpoint, match=r"config\.json is outside"):
        store.ingest(step, "next", Intake(within=step.parent))


def test_a_full_disk_refuses_the_update_and_harms_nothing(store, model, tmp_path, monkeypatch):
    before = contents(store.root)
    fill_the_disk(monkeypatch)
    for folder in ("next", "initial"):
        with pytest.raises(UpdateRefused, match="No space"):
            store.ingest(model, folder)
    assert contents(store.root) == before
    with pytest.raises(StartupError, match="No space"):
        VersionStore(tmp_path / "second").initialise(str(model))


def test_ingest_never_holds_a_whole_tensor(tmp_path):
    model = write_tiny_model(tmp_path / "model", vocab_size=400_000, tie_word_embeddings=True)
    store = VersionStore(tmp_path / "store")
    store.initialise(str(model))
    tracemalloc.start()
    try:
        stored = store.ingest(model, "next")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < stored.size / 2


def test_verify_finds_one_flipped_bit(store):
    file = store.path("initial") / "model.safetensors"
    data = bytearray(file.read_bytes())
    data[-5] ^= 1
    file.write_bytes(data)
    with pytest.raises(InvalidCheckpoint, match="is damaged"):
        store.reader(store.initial).check()


@pytest.mark.parametrize("folder", ["", "..", "../base", "a/b"])
def test_a_folder_name_cannot_leave_the_versions(store, folder):
    with pytest.raises(InvalidRequest):
        store.remove(folder)
    assert json.loads((store.root / "store.json").read_text())["format"] == 5


def test_only_filling_the_store_imports_transformers(store, model):
    program = f"""
import pathlib, sys
import orchestrator.api.main, orchestrator.coordinator.main
from orchestrator.store.versions import VersionStore
from orchestrator.text.model_text import ModelText
store = VersionStore(pathlib.Path({str(store.root)!r}))
store.initialise({str(model)!r})
store.ingest(pathlib.Path({str(model)!r}), "next")
assert store.base_files() and ModelText(store.base).encode_chat([{{"role": "user", "content": "a"}}])
assert "transformers" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
