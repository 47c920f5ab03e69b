import json
import os
import pickle
import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from orchestrator.checkpoints.architecture import EMBEDDING, OUTPUT_HEAD, Architecture
from orchestrator.errors import InvalidCheckpoint
from tests.tiny import read_tensors, save_sharded, tiny_config, tiny_tensors, write_tiny_model

UNTIED = Architecture.from_config(tiny_config())
TIED = Architecture.from_config(tiny_config(tie_word_embeddings=True))
NORM = "model.norm.weight"
INDEX = "model.safetensors.index.json"


def assert_reads(source, expected, architecture=UNTIED, **options):
    tensors = dict(read_tensors(source, architecture, **options))
    assert list(tensors) == list(expected)
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(tensor, expected[name], strict=True)


def refusal(source, architecture=UNTIED, **options):
    """What can be known from the headers is refused before the first tensor."""
    with pytest.raises(InvalidCheckpoint) as caught:
        next(read_tensors(source, architecture, **options))
    return str(caught.value)


def save(tensors, folder, name="model.safetensors"):
    save_file(tensors, folder / name)
    return folder / name


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3", "ernie4_5"])
def test_tensors_keep_their_values_and_type(tmp_path, dtype, model_type):
    folder = write_tiny_model(tmp_path / "step 10", 3, dtype, model_type=model_type)
    assert_reads(folder, tiny_tensors(3, dtype, model_type=model_type), Architecture.from_folder(folder))


def test_shards_are_read_with_or_without_their_index(tmp_path):
    save_sharded(tiny_tensors(), tmp_path)
    assert_reads(tmp_path, tiny_tensors())
    (tmp_path / INDEX).unlink()
    assert_reads(tmp_path, tiny_tensors())


def test_one_file_of_any_name_is_found_among_training_state(tmp_path):
    file = save(tiny_tensors(), tmp_path, "policy.safetensors")
    save({"step": np.zeros(1)}, tmp_path, "optimizer.safetensors")
    (tmp_path / "optimizer.pt").write_bytes(pickle.dumps({}))
    assert_reads(tmp_path, tiny_tensors())
    assert_reads(file, tiny_tensors())


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"_orig_mod.{name}",
        lambda name: f"module._orig_mod.{name}",
        lambda name: re.sub(r"(layers\.\d+)", r"\1._fsdp_wrapped_module._checkpoint_wrapped_module", name),
    ],
)
def test_wrapper_names_and_derived_buffers_are_dropped(tmp_path, rename):
    tensors = tiny_tensors() | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8)}
    save({rename(name): tensor for name, tensor in tensors.items()}, tmp_path)
    assert_reads(tmp_path, tiny_tensors())


def test_a_tied_model_takes_either_name_or_both_if_equal(tmp_path):
    tensors = tiny_tensors(tie_word_embeddings=True)
    both = tensors | {OUTPUT_HEAD: tensors[EMBEDDING].copy()}
    assert_reads(save(both, tmp_path), tensors, TIED)
    assert_reads(save({name: both[name] for name in both if name != EMBEDDING}, tmp_path), tensors, TIED)
    both[OUTPUT_HEAD][-1, -1] += 1
    assert "lm_head.weight differs" in refusal(save(both, tmp_path), TIED)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({NORM: None}, f"missing tensor {NORM}"),
        ({OUTPUT_HEAD: None}, f"missing tensor {OUTPUT_HEAD}"),
        ({"v_head.weight": np.ones(1, np.float32)}, "unexpected tensor v_head.weight"),
        ({NORM: np.ones(63, np.float32)}, f"{NORM} has shape [63], not [64]"),
        ({NORM: np.ones(64, np.float64)}, f"{NORM} has unsupported dtype F64"),
        ({f"module.{NORM}": np.ones(64, np.float32)}, f"{NORM} twice"),
        ({"base_model.model.q_proj.lora_A.weight": np.ones(1, np.float32)}, "LoRA"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, change, expected):
    save({name: tensor for name, tensor in (tiny_tensors() | change).items() if tensor is not None}, tmp_path)
    assert expected in refusal(tmp_path)


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda data: b"", "cut short"),
        (lambda data: data[:100], "cut short"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data + b"x", "after its last tensor"),
        (lambda data: bytes(len(data)), "half-written"),
        (lambda data: data.replace(b"{", b"[", 1), "damaged"),
        (lambda data: data.replace(b'"data_offsets":[0,', b'"data_offsets":[4,'), "wrong offsets"),
        (lambda data: pickle.dumps({"weight": [1.0]}), "pickle"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage, expected):
    file = save(tiny_tensors(), tmp_path)
    file.write_bytes(damage(file.read_bytes()))
    assert refusal(tmp_path).startswith(str(file))
    assert expected in refusal(tmp_path).removeprefix(str(file))


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["optimizer.pt", "training_args.bin"], "no .safetensors weights"),
        (["optimizer.pt", "pytorch_model.bin"], "only a pickle (pytorch_model.bin)"),
        (["adapter_config.json", "adapter_model.safetensors"], "LoRA adapter"),
        (["actor.safetensors", "critic.safetensors"], "is ambiguous"),
        ([INDEX], "not valid JSON"),
    ],
)
def test_a_folder_without_usable_weights_says_why(tmp_path, names, expected):
    for name in names:
        (tmp_path / name).touch()
    assert expected in refusal(tmp_path)


def test_a_missing_shard_is_named_with_or_without_the_index(tmp_path):
    shard = save_sharded(tiny_tensors(), tmp_path)[1]
    shard.unlink()
    assert shard.name in refusal(tmp_path)
    (tmp_path / INDEX).unlink()
    assert shard.name in refusal(tmp_path)


def test_an_index_beside_a_single_file_is_not_guessed_at(tmp_path):
    save_sharded(tiny_tensors(0), tmp_path)
    save(tiny_tensors(1), tmp_path)
    assert "is ambiguous" in refusal(tmp_path)


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
def test_only_regular_files_are_read(tmp_path, make):
    make(tmp_path / "model.safetensors")
    assert "not a regular file" in refusal(tmp_path)


@pytest.mark.parametrize("already_read", [1, len(UNTIED.tensor_shapes())])
@pytest.mark.parametrize(
    "change", [lambda file: os.truncate(file, 10), lambda file: file.write_bytes(file.read_bytes())]
)
def test_a_file_that_changes_during_the_read_is_refused(tmp_path, change, already_read):
    file = save(tiny_tensors(), tmp_path)
    os.utime(file, (0, 0))
    tensors = read_tensors(tmp_path, UNTIED)
    for _ in range(already_read):
        next(tensors)
    change(file)
    with pytest.raises(InvalidCheckpoint, match="changed while"):
        list(tensors)


def test_deleting_the_folder_during_the_read_does_no_harm(tmp_path):
    save_sharded(tiny_tensors(), tmp_path / "step")
    tensors = read_tensors(tmp_path / "step", UNTIED)
    next(tensors)
    shutil.rmtree(tmp_path / "step")
    np.testing.assert_array_equal(dict(tensors)[OUTPUT_HEAD], tiny_tensors()[OUTPUT_HEAD])


def test_links_that_stay_inside_the_weights_folder_are_followed(tmp_path):
    write_tiny_model(tmp_path / "disk" / "step")
    (tmp_path / "disk" / "latest").symlink_to("step")
    (tmp_path / "weights").symlink_to("disk")
    assert_reads(tmp_path / "weights" / "latest", tiny_tensors(), within=tmp_path / "weights")


@pytest.mark.parametrize("route", ["path", "dots", "folder link", "file link", "index entry", "index link"])
def test_nothing_outside_the_weights_folder_is_read_or_revealed(tmp_path, route):
    within, outside = tmp_path / "weights", tmp_path / "weights-private"
    source = within / "step"
    source.mkdir(parents=True)
    match route:
        case "path":
            source = outside
        case "dots":
            source = within / ".." / outside.name
        case "folder link":
            source.rmdir()
            source.symlink_to(outside)
        case "file link":
            (source / "model.safetensors").symlink_to(outside / "model.safetensors")
        case "index entry":
            (source / INDEX).write_text(json.dumps({"weight_map": {NORM: f"../../{outside.name}/model.safetensors"}}))
        case "index link":
            (source / INDEX).symlink_to(outside / "config.json")
    while_absent = refusal(source, within=within)
    write_tiny_model(outside)
    assert refusal(source, within=within) == while_absent
    assert "outside the weights folder" in while_absent
