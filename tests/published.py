"""Tiny models as their publishers save them, which is not how a transformers 5 state dict has them."""

import json
import re

import numpy as np

from tests.tiny import save_sharded, tiny_config, tiny_tensors, write_tiny_model

_OLDER_NAMES = {
    "granitemoe": {
        "experts.gate_up_proj": "input_linear.weight",
        "experts.down_proj": "output_linear.weight",
        "router.weight": "router.layer.weight",
    },
    "ernie4_5_moe": {"gate.moe_statics": "moe_statics"},
    "qwen3_5": {"model.": "model.language_model."},
    "qwen3_5_moe": {"model.": "model.language_model."},
}
_PREDICTION_LAYER = ["model.layers.{}.eh_proj.weight", "model.layers.{}.mlp.experts.0.up_proj.weight"]
_UNUSED = {
    "qwen3_5": ["model.visual.blocks.0.attn.qkv.weight", "mtp.fc.weight"],
    "qwen3_5_moe": ["model.visual.pos_embed.weight", "mtp.layers.0.mlp.experts.0.up_proj.weight"],
    "ernie4_5_moe": ["model.mtp_block.0.mlp.up_proj.weight", "model.mtp_emb_norm.0.weight"],
    "glm4_moe": _PREDICTION_LAYER,
    "glm4_moe_lite": _PREDICTION_LAYER,
    "deepseek_v3": _PREDICTION_LAYER,
}
_IN_FLOAT32 = re.compile(r"A_log|linear_attn\.norm|e_score_correction_bias")


def nested_config(config):
    """Return a Qwen3.5 config with the text model's under `text_config`."""
    family = config["model_type"]
    return {
        "architectures": [f"Qwen3_5{'Moe' if family.endswith('moe') else ''}ForConditionalGeneration"],
        "model_type": family,
        "text_config": config | {"architectures": None, "model_type": f"{family}_text"},
        "tie_word_embeddings": config["tie_word_embeddings"],
        "vision_config": {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16},
    }


def as_published(tensors, family):
    """Split the experts, use the older names, widen what is published in float32, and add what sampling never runs."""
    depth = sum(name.endswith("input_layernorm.weight") for name in tensors)
    result = {name.format(depth): np.ones((8, 64), np.float32) for name in _UNUSED.get(family, ())}
    for own, tensor in tensors.items():
        name = own
        for new, old in _OLDER_NAMES.get(family, {}).items():
            name = name.replace(new, old)
        experts, _, kind = name.rpartition(".")
        if experts.endswith("experts") and family != "gpt_oss":
            kinds = kind.removesuffix("_proj").split("_")
            for index, matrices in enumerate(tensor):
                for part, matrix in zip(kinds, np.split(matrices, len(kinds)), strict=True):
                    result[f"{experts}.{index}.{part}_proj.weight"] = matrix
        else:
            result[name] = tensor.astype(np.float32) if _IN_FLOAT32.search(name) else tensor
    return result


def write_published_model(folder, family, seed=0, dtype="float32", **options):
    """It is the model that `write_tiny_model` writes for the same arguments."""
    (write_tiny_model(folder, seed, dtype, model_type=family, **options) / "model.safetensors").unlink()
    save_sharded(as_published(tiny_tensors(seed, dtype, model_type=family, **options), family), folder)
    if family.startswith("qwen3_5"):
        config = tiny_config(model_type=family, **options) | {"dtype": dtype}
        (folder / "config.json").write_text(json.dumps(nested_config(config)))
    return folder
