import json
import re

import pytest

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.attention import Attention
from orchestrator.checkpoints.canonical import check_config
from orchestrator.checkpoints.rope import Llama3Scaling
from orchestrator.errors import InvalidCheckpoint
from tests.published import nested_config
from tests.tiny import tiny_config, write_tiny_model

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}


def parse(without=(), **overrides):
    return Architecture.from_config(
        {key: value for key, value in tiny_config(**overrides).items() if key not in without}
    )


@pytest.mark.parametrize(
    ("overrides", "biased"),
    [
        ({}, ""),
        ({"attention_bias": True}, "q k v o"),
        ({"mlp_bias": True}, "gate up down"),
        ({"model_type": "qwen2", "attention_bias": False}, "q k v"),
        ({"model_type": "qwen3"}, ""),
        ({"model_type": "qwen3", "attention_bias": True, "mlp_bias": True}, "q k v o"),
        ({"model_type": "ernie4_5", "use_bias": True}, "q k v o gate up down"),
    ],
)
def test_each_family_has_its_own_biases(overrides, biased):
    names = parse(**overrides).tensor_shapes()
    assert {name.split(".")[-2].removesuffix("_proj") for name in names if name.endswith(".bias")} == set(
        biased.split()
    )


def test_qwen3_heads_have_their_own_width_and_norms():
    shapes = parse(model_type="qwen3", without=["head_dim"]).tensor_shapes()
    assert shapes["model.layers.1.self_attn.k_proj.weight"] == (2 * 128, 64)
    assert shapes["model.layers.1.self_attn.o_proj.weight"] == (64, 4 * 128)
    assert shapes["model.layers.1.self_attn.q_norm.weight"] == (128,)


def test_tensors_keep_the_order_that_stored_checksums_depend_on():
    names = parse(model_type="qwen3", attention_bias=True, num_hidden_layers=1).tensor_shapes()
    norms = ("input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm")
    layer = [f"{norm}.weight" for norm in norms]
    layer += [f"self_attn.{module}_proj.{kind}" for module in "qkvo" for kind in ("weight", "bias")]
    layer += [f"mlp.{module}_proj.weight" for module in ("gate", "up", "down")]
    layer = [f"model.layers.0.{name}" for name in layer]
    assert list(names) == ["model.embed_tokens.weight", *layer, "model.norm.weight", "lm_head.weight"]


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("smollm3", "no_rope_layers", [1, 0]),
        ("smollm3", "num_attention_heads", 2),
        ("smollm3", "mlp_bias", True),
        ("qwen3_moe", "norm_topk_prob", False),
        ("qwen3_moe", "num_experts_per_tok", 2),
        ("qwen3_moe", "mlp_only_layers", [1]),
        ("granitemoe", "attention_multiplier", 0.5),
        ("qwen3_5", "partial_rotary_factor", 0.5),
        ("qwen3_5", "linear_conv_kernel_dim", 3),
        ("ernie4_5_moe", "moe_norm_min", 0.5),
        ("deepseek_v3", "routed_scaling_factor", 1.5),
        ("deepseek_v3", "rope_interleave", False),
        ("glm4_moe", "topk_group", 1),
        ("gpt_oss", "swiglu_limit", 7.0),
        ("mistral", "sliding_window", None),
    ],
)
def test_another_model_is_refused_by_the_one_key_that_matters(tmp_path, family, key, value):
    harmless = {"transformers_version": "5.0", "router_aux_loss_coef": 0.5, "eos_token_id": 7}
    (tmp_path / "config.json").write_text(json.dumps(tiny_config(model_type=family, **harmless) | {key: value}))
    with pytest.raises(InvalidCheckpoint, match=rf"architecture: {key} is {re.escape(str(value))}, but [^;]+$"):
        check_config(tmp_path, parse(model_type=family))


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
@pytest.mark.parametrize("tied", [False, True])
def test_a_nested_config_and_a_flat_one_are_one_model(family, tied):
    flat = tiny_config(model_type=family, tie_word_embeddings=tied) | {"model_type": f"{family}_text"}
    nested = nested_config(tiny_config(model_type=family, tie_word_embeddings=tied))
    assert Architecture.from_config(nested) == Architecture.from_config(flat)
    del nested["text_config"]["tie_word_embeddings"]
    assert Architecture.from_config(nested).tied_embeddings == tied
    with pytest.raises(InvalidCheckpoint, match="quantization_config"):
        Architecture.from_config(nested | {"quantization_config": {"quant_method": "fp8"}})


def test_other_names_of_a_family_or_a_key_are_the_same_model():
    assert parse(["num_experts"], model_type="qwen3_moe", num_local_experts=8) == parse(model_type="qwen3_moe")
    kimi = tiny_config(model_type="deepseek_v3") | {"model_type": "kimi_k2"}
    assert Architecture.from_config(kimi) == parse(model_type="deepseek_v3")
    assert parse(model_type="gpt_oss", rope_parameters=None).rope_scaling.factor == 32


def test_absent_keys_take_the_familys_defaults():
    absent = ["tie_word_embeddings", "rope_theta", "num_key_value_heads", "head_dim"]
    llama, ernie = parse(absent), parse(absent, model_type="ernie4_5")
    assert (llama.rope_theta, llama.attentions) == (1e4, {Attention(4, 4, 16)})
    assert (ernie.rope_theta, ernie.attentions) == (5e5, {Attention(4, 2, 128, rope_interleaved=True)})
    assert "lm_head.weight" in llama.tensor_shapes()
    assert "lm_head.weight" not in ernie.tensor_shapes()


def test_old_and_new_rope_spellings_agree():
    oldest = parse(rope_theta=500000, rope_scaling={"type": "llama3", **LLAMA3})
    old = parse(rope_theta=500000, rope_scaling={"rope_type": "llama3", **LLAMA3})
    new = parse(["rope_theta"], rope_parameters={"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3})
    assert oldest == old == new
    assert (new.rope_theta, new.rope_scaling) == (5e5, Llama3Scaling(8.0, 1.0, 4.0, 64))


def test_a_sliding_window_that_no_layer_uses_is_accepted():
    plain = parse(model_type="qwen2")
    assert parse(model_type="qwen2", sliding_window=8, use_sliding_window=False, max_window_layers=0) == plain
    assert parse(model_type="qwen2", sliding_window=8, use_sliding_window=True, max_window_layers=2) == plain


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ({"model_type": "nemotron_h"}, "nemotron_h"),
        ({"model_type": "ernie4_5_moe", "moe_gate_act": "sigmoid"}, "moe_gate_act"),
        ({"model_type": "deepseek_v3", "scoring_func": "softmax"}, "scoring_func"),
        ({"model_type": "deepseek_v3", "topk_method": "greedy"}, "topk_method"),
        ({"model_type": "glm4_moe", "n_group": 5}, "n_group"),
        ({"model_type": "qwen3_moe", "num_experts_per_tok": 9}, "num_experts_per_tok"),
        ({"model_type": "qwen3_5", "attn_output_gate": False}, "attn_output_gate"),
        ({"model_type": "qwen3_5", "text_config": []}, "text_config"),
        ({"model_type": "qwen3_5", "architectures": ["Qwen3_5ForTokenClassification"]}, "TokenClassification"),
        ({"model_type": "qwen3_5_moe", "mlp_only_layers": [0]}, "mlp_only_layers"),
        ({"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}, "quantization_config"),
        ({"model_type": "ernie4_5_moe", "use_bias": True}, "use_bias"),
        ({"is_causal": False}, "is_causal"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4.0}}, "dynamic"),
        ({"rope_scaling": {"type": "yarn", "factor": "4"}}, "factor must be a positive number"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "no_rope_layers must have"),
        ({"rope_parameters": {"full_attention": {"rope_type": "longrope"}}}, "longrope"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "factor is missing"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "qwen3", "layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"head_dim": 15}, "head_dim"),
        ({"vocab_size": "300"}, "vocab_size"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
    ],
)
def test_what_is_unsupported_is_refused_by_name(overrides, named):
    with pytest.raises(InvalidCheckpoint, match=named):
        parse(**overrides)


def test_end_tokens_come_from_both_files(tmp_path):
    write_tiny_model(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 2, 9, -1]}))
    assert Architecture.from_folder(tmp_path).eos_token_ids == (2, 7, 9)
    (tmp_path / "generation_config.json").unlink()
    assert Architecture.from_folder(tmp_path).eos_token_ids == (2,)


@pytest.mark.parametrize("content", ["", '{"model_type": "lla', "[]"])
def test_a_broken_config_is_named(tmp_path, content):
    (tmp_path / "config.json").write_text(content)
    with pytest.raises(InvalidCheckpoint, match=r"config\.json"):
        Architecture.from_folder(tmp_path)


def test_scaling_lengthens_the_context_as_in_vllm():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 400}
    assert parse(rope_scaling=yarn).max_positions == 1600
    assert parse(rope_scaling={"type": "linear", "factor": 2}).max_positions == 1024
    assert parse(rope_scaling={"type": "llama3", **LLAMA3}).max_positions == 512
