import json
import math

import numpy as np
import pytest

from orchestrator.checkpoints import patterns
from orchestrator.checkpoints.architecture import Architecture
from orchestrator.errors import InvalidCheckpoint
from tests.tiny import read_adapter, save_adapter, tiny_adapter, write_tiny_adapter

Q0, Q1 = (f"model.layers.{layer}.self_attn.q_proj" for layer in (0, 1))
V0, V1 = (f"model.layers.{layer}.self_attn.v_proj" for layer in (0, 1))
A, B = (f"base_model.model.{Q0}.lora_{half}.weight" for half in "AB")
ONES = np.ones((4, 64), np.float32)

# These are the other fields that PEFT 0.22 saves, at their defaults.
UNSET = (
    "alora_invocation_tokens arrow_config astra_config auto_mapping corda_config eva_config exclude_modules "
    "kasa_config layer_replication layers_pattern layers_to_transform lora_ga_config megatron_config modules_to_save "
    "monteclora_config revision target_parameters trainable_token_indices use_bdlora velora_config"
)
OFF = "ensure_weight_tying fan_in_fan_out lora_bias use_dora use_qalora use_rslora"
SAVED = dict.fromkeys(UNSET.split()) | dict.fromkeys(OFF.split(), False)
SAVED |= {"alpha_pattern": {}, "rank_pattern": {}, "loftq_config": {}, "lora_dropout": 0.05, "qalora_group_size": 16}
SAVED |= {"inference_mode": True, "init_lora_weights": True, "megatron_core": "megatron.core", "peft_version": "0.22.0"}


@pytest.fixture
def read(models):
    return lambda folder, model=models[0]: dict(read_adapter(folder, Architecture.from_folder(model)))


def layers(arrays):
    modules = [name.removesuffix(".scale") for name in arrays if name.endswith(".scale")]
    return {name: (len(arrays[f"{name}.lora_A.weight"]), arrays[f"{name}.scale"].item()) for name in modules}


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name,
        lambda name: name.removeprefix("base_model.model."),
        lambda name: "module._orig_mod." + name.replace(".weight", ".mine.weight"),
        lambda name: name.replace(".self_attn", "._fsdp_wrapped_module._checkpoint_wrapped_module.self_attn"),
    ],
)
def test_values_arrive_exactly_under_any_wrapper(read, model_a, tmp_path, dtype, rename):
    config, tensors = tiny_adapter(model_a, rank=128, dtype=dtype, target_modules=["down_proj", "k_proj", "lm_head"])
    folder = save_adapter(tmp_path, SAVED | config, {rename(name): array for name, array in tensors.items()})
    arrays = read(folder, model_a)
    assert len(arrays) == 15 and {array.dtype.name for array in arrays.values()} == {"float32"}
    for name, array in tensors.items():
        assert np.array_equal(arrays[name.removeprefix("base_model.model.")], array.astype(np.float32))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"use_rslora": True}, dict.fromkeys((Q0, Q1), (4, 4))),
        ({"rank_pattern": {"0.self_attn.q_proj": 2}}, {Q0: (2, 4), Q1: (4, 2)}),
        ({"rank_pattern": {"proj": 2, "^layers.0.self_attn.q_proj": 2}}, dict.fromkeys((Q0, Q1), (4, 2))),
        ({"alpha_pattern": {r"[1-9]\..*": 2, "q_proj": 12}}, {Q0: (4, 3), Q1: (4, 0.5)}),
        ({"rank_pattern": {f"^{Q1}": 9}, "use_rslora": True}, {Q0: (4, 4), Q1: (9, pytest.approx(8 / math.sqrt(9)))}),
        ({"target_modules": r".*\.1\..*[qv]_proj"}, dict.fromkeys((Q1, V1), (4, 2))),
        ({"target_modules": "(?x) .* \\.1\\. .* ( q | v ){1}_proj  # Layer 1."}, dict.fromkeys((Q1, V1), (4, 2))),
        ({"target_modules": ["q_proj", "proj", "experts", V1]}, dict.fromkeys((Q0, Q1, V1), (4, 2))),
        ({"target_modules": ["q_proj", V1], "layers_to_transform": 0}, dict.fromkeys((Q0, V1), (4, 2))),
        ({"layers_to_transform": [1], "layers_pattern": "layers"}, {Q1: (4, 2)}),
        ({"target_modules": "all-linear", "exclude_modules": r"(?!.*0.*v_proj).*"}, {V0: (4, 2)}),
        ({"exclude_modules": ["1.self_attn.q_proj"], "init_lora_weights": "eva", "new_idea": False}, {Q0: (4, 2)}),
    ],
)
def test_modules_ranks_and_scales_are_pefts(read, models, tmp_path, config, expected):
    assert layers(read(write_tiny_adapter(tmp_path, models[0], **{"target_modules": ["q_proj"]} | config))) == expected


def test_a_config_without_targets_leaves_them_to_the_file(read, models, tmp_path):
    config, tensors = tiny_adapter(models[0], target_modules=["v_proj"])
    assert set(layers(read(save_adapter(tmp_path, config | {"target_modules": None}, tensors)))) == {V0, V1}


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *((flag, True) for flag in ("use_dora", "use_qalora", "lora_bias", "use_something_new")),
        *((variant, {}) for variant in ("arrow_config", "kasa_config", "monteclora_config", "velora_config")),
        *(("init_lora_weights", start) for start in ("pissa", "pissa_niter_4", "OLoRA", "corda", "loftq", "lora_ga")),
        ("peft_type", "ADALORA"),
        ("task_type", "SEQ_CLS"),
        ("bias", "lora_only"),
        ("modules_to_save", ["lm_head"]),
        ("trainable_token_indices", [0]),
        ("alora_invocation_tokens", [5]),
        ("layer_replication", [[0, 2]]),
        ("target_parameters", ["input_layernorm.weight"]),
        ("use_bdlora", {"nblocks": 2}),
        ("use_rslora", "maybe"),
        ("r", 129),
        ("r", 0),
        ("lora_alpha", None),
        ("lora_alpha", math.nan),
        ("rank_pattern", {"q_proj": 256}),
        ("rank_pattern", {"(": 2}),
        ("alpha_pattern", {r"(.|.)*\d{3}": 2}),
        ("exclude_modules", r"(.|.)*\d{3}"),
        ("exclude_modules", "(a{1000}){1000}"),
        *(("exclude_modules", f"(?x)(a{{{count}}}){{{count}}}") for count in (" 500", "5 00", "#\n500", "5#\n00")),
        *(("exclude_modules", "(?x)" + "(" * 14 + "a" + end * 14) for end in (") +", ")#\n+")),
        ("exclude_modules", "(" * 18 + "a" + ")+" * 18),
        ("exclude_modules", "(" * 5000 + ")" * 5000),
    ],
)
def test_a_config_is_refused_by_the_name_of_its_field(read, models, tmp_path, monkeypatch, field, value):
    monkeypatch.setattr(patterns, "_CPU_SECONDS", 0.2)
    config, tensors = tiny_adapter(models[0])
    with pytest.raises(InvalidCheckpoint, match=rf"adapter_config.json: {field}\b"):
        read(save_adapter(tmp_path, config | {field: value}, tensors))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({B: None}, f"missing tensor {Q0}.lora_B"),
        ({A: None, B: None}, f"no tensors for {Q0}, which its config targets"),
        ({A: ONES[:3]}, r"has shape \[3, 64\], not \[4, 64\]"),
        ({A: ONES.astype(np.int8)}, "unsupported dtype"),
        ({A: ONES * np.inf}, "contains infinity"),
        ({A.replace(".weight", ".other.weight"): ONES}, "adapters default and other"),
        ({f"module.{A}": ONES}, "twice"),
        ({A.replace("q_proj", "k_proj"): ONES}, "k_proj, which its config does not target"),
        ({A.replace("layers.0", "layers.2"): ONES}, "layers.2.* is not the lora_A or lora_B weight"),
        ({B.replace(".weight", ".bias"): ONES[0]}, "lora_B.bias is not"),
        ({f"base_model.model.{Q0}.lora_magnitude_vector": ONES[0]}, "DoRA"),
        ({"base_model.model.model.embed_tokens.lora_embedding_A": ONES}, "adapts the embeddings"),
        ({"base_model.model.lm_head.weight": np.ones((301, 64), np.float32)}, r"has shape \[301, 64\]"),
    ],
)
def test_tensors_are_checked_whole(read, models, tmp_path, changes, message):
    config, tensors = tiny_adapter(models[0], target_modules=["q_proj"])
    tensors = {name: array for name, array in (tensors | changes).items() if array is not None}
    with pytest.raises(InvalidCheckpoint, match=message):
        read(save_adapter(tmp_path, config, tensors))


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_a_half_written_folder_is_refused(read, models, tmp_path, name):
    path = write_tiny_adapter(tmp_path, models[0]) / name
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InvalidCheckpoint, match=f"{name}.*half-written"):
        read(tmp_path)
    path.unlink()
    with pytest.raises(InvalidCheckpoint, match=f"{name}.*half-written"):
        read(tmp_path)


def test_a_pickle_is_never_loaded(read, models, tmp_path):
    (write_tiny_adapter(tmp_path, models[0]) / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    with pytest.raises(InvalidCheckpoint, match="is a pickle"):
        read(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_was_edited_on_windows_is_read(read, models, tmp_path, encoding):
    expected, path = layers(read(write_tiny_adapter(tmp_path, models[0]))), tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding=encoding, newline="\r\n")
    assert layers(read(tmp_path)) == expected
