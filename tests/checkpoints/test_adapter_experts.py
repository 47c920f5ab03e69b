"""The layouts in which PEFT saves a mixture's adapter. tests/engine/test_peft.py checks what they compute."""

import numpy as np
import pytest

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.client.state_dict import adapter_tensors
from orchestrator.errors import InvalidCheckpoint
from tests.tiny import SEPARATE_EXPERTS, read_adapter, save_adapter, tiny_adapter, tiny_tensors, write_tiny_model

EXPERTS = "model.layers.1.mlp.experts"
MLP = ["gate_proj", "up_proj", "down_proj"]
BOTH = {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}


@pytest.fixture
def model(tmp_path):
    return lambda family: write_tiny_model(tmp_path / family, model_type=family)


@pytest.fixture
def read(tmp_path):
    def read(folder, config, tensors):
        return dict(read_adapter(save_adapter(tmp_path / "adapter", config, tensors), Architecture.from_folder(folder)))

    return read


def change(stored, name):
    return stored[f"{name}.scale"] * stored[f"{name}.lora_B.weight"] @ stored[f"{name}.lora_A.weight"]


def renamed(tensors, old, new):
    return {name.replace(old, new): array for name, array in tensors.items()}


def test_each_experts_own_modules_keep_their_ranks_and_scales(model, read):
    folder = model("glm4_moe")
    uneven = {"rank_pattern": {r"3\.up_proj": 9}, "alpha_pattern": {"gate_proj": 2}, "use_rslora": True}
    chosen = {"target_modules": MLP, "layers_to_transform": [1], "exclude_modules": ["5.gate_proj"]}
    config, tensors = tiny_adapter(folder, like=SEPARATE_EXPERTS, **uneven, **chosen)
    stored = read(folder, config, tensors)

    def product(module):
        a, b = (tensors[f"base_model.model.{EXPERTS}.{module}.lora_{half}.weight"] for half in "AB")
        return b @ a

    assert stored[f"{EXPERTS}.gate_up_proj.lora_A.weight"].shape == (12, 4 + 9, 64)
    assert all(name.startswith("model.layers.1.") for name in stored)
    gates, ups = np.split(change(stored, f"{EXPERTS}.gate_up_proj"), 2, axis=1)
    np.testing.assert_allclose(gates[3], product("3.gate_proj") * 2 / 2, atol=1e-6)
    np.testing.assert_allclose(ups[3], product("3.up_proj") * 8 / 3, atol=1e-6)
    np.testing.assert_allclose(ups[5], product("5.up_proj") * 8 / 2, atol=1e-6)
    assert not gates[5].any()


def test_a_vision_tower_changes_only_the_names(model, read):
    folder, nested = model("qwen3_5_moe"), "model.language_model.layers"
    config, tensors = tiny_adapter(folder, alpha_pattern={r"^model\.layers\.1\..*": 3})
    expected = read(folder, config, tensors)
    tower = {"base_model.model.model.visual.blocks.0.attn.qkv.lora_A.weight": np.ones((4, 16), np.float32)}
    config["alpha_pattern"] = {rf"^{nested}\.1\..*": 3}
    np.testing.assert_equal(read(folder, config, renamed(tensors, "model.layers", nested) | tower), expected)
    with pytest.raises(InvalidCheckpoint, match="no lora_A or lora_B tensors for the text model"):
        read(folder, config, tower)


def test_granites_router_is_read_under_its_older_name(model, read):
    folder = model("granitemoe")
    config, tensors = tiny_adapter(folder, target_modules=[], target_parameters=["router.weight"])
    older = config | {"target_modules": ["layer"], "target_parameters": None}
    np.testing.assert_equal(
        read(folder, older, renamed(tensors, "router", "router.layer")), read(folder, config, tensors)
    )


def test_a_peft_models_own_state_dict_has_the_base_under_two_wrappers(model, read):
    folder = model("qwen3_moe")
    config, tensors = tiny_adapter(folder)
    base = renamed(tiny_tensors(model_type="qwen3_moe"), "experts.", "experts.base_layer.base_layer.")
    state = base | renamed(tensors, ".weight", ".default.weight")
    sent = adapter_tensors(state, config, Architecture.from_folder(folder))
    arrays = {name: next(tensor.pieces()).reshape(tensor.shape) for name, tensor in sent.items()}
    np.testing.assert_equal(read(folder, config, arrays), read(folder, config, tensors))


def test_an_older_peft_may_have_passed_over_the_experts(model, read):
    folder = model("qwen3_moe")
    config, tensors = tiny_adapter(folder, target_modules=["q_proj"])
    config["target_modules"] += MLP
    assert len(read(folder, config | {"peft_version": "0.18.1"}, tensors)) == 6
    with pytest.raises(InvalidCheckpoint, match=r"has no tensors for .*experts"):
        read(folder, config | {"peft_version": "0.22.0"}, tensors)


@pytest.mark.parametrize(
    ("family", "made_with", "changes", "message"),
    [
        ("qwen3_moe", {}, {"r": 65}, "rank 130.*PEFT doubles r.*64 or less"),
        ("qwen3_moe", {"like": SEPARATE_EXPERTS, "rank": 65}, {}, "rank 130.*gate_proj and up_proj add up"),
        ("granitemoe", BOTH, {"r": 2}, r"shape \[32, 64\], not \[16, 64\].*each of the 8 experts"),
        ("granitemoe", BOTH, {"target_parameters": None}, "only target_parameters says which"),
        ("granitemoe", BOTH, {"target_parameters": ["down_proj"]}, "experts.base_layer.* does not target"),
        ("granitemoe", BOTH | {"target_parameters": ["down_proj"]}, BOTH, "no tensors for .*experts.base_layer"),
        ("granitemoe", BOTH, {"peft_version": "0.18.1"}, "peft_version is 0.18.1.*swapped"),
        ("gpt_oss", BOTH, {"peft_version": "0.19.0"}, "peft_version is 0.19.0.*swapped"),
        ("gpt_oss", BOTH, {"target_parameters": ["down_proj_bias"]}, "target_parameters has .*down_proj_bias"),
        ("qwen3_moe", {"target_modules": ["gate"]}, {"alpha_pattern": {"gate.weight": 1}}, "router one scale"),
    ],
)
def test_what_is_unclear_or_not_computed_is_refused(model, read, family, made_with, changes, message):
    folder = model(family)
    config, tensors = tiny_adapter(folder, **made_with)
    with pytest.raises(InvalidCheckpoint, match=message):
        read(folder, config | changes, tensors)
