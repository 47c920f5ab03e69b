"""Writes adapters.json: greedy continuations under LoRA adapters, from PEFT in float32.

The adapters are made from seeds, here and in the test. Run this from the repository's root, in an environment that has
torch, transformers, peft, pydantic and ml-dtypes:

    python -m tests.engine.reference.make_adapters
"""

import tempfile
from pathlib import Path

import peft
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

from tests.engine.reference.make import HUB_MODELS, TEXTS, continuations, load, write
from tests.tiny import FAMILY_OPTIONS, SEPARATE_EXPERTS, write_tiny_adapter, write_tiny_model

ADAPTERS = {
    "all": {"seed": 1, "rank": 16, "lora_alpha": 16},
    "uneven": {
        "seed": 2,
        "rank": 8,
        "lora_alpha": 4,
        "use_rslora": True,
        "target_modules": ["q_proj", "k_proj", "v_proj", "up_proj", "down_proj", "lm_head"],
        "rank_pattern": {"v_proj": 128, "layers.1.mlp.down_proj": 3},
        "alpha_pattern": {"k_proj": 9, r"layers\.0\..*up_proj": 1},
    },
}
TINY = {"model_type": "ernie4_5", "head_dim": 24, "use_bias": True}
"""This family interleaves its rotary pairs."""

MLP = ["gate_proj", "up_proj", "down_proj"]
UNEVEN = {"seed": 2, "rank": 5, "lora_alpha": 4, "use_rslora": True, "alpha_pattern": {r"layers\.1\..*": 7}}
ONE_FOR_EACH_EXPERT = {"seed": 2, "like": SEPARATE_EXPERTS, "target_modules": [*MLP, "gate", "o_proj"]}
SECOND_ADAPTERS = {
    "qwen3_moe": ONE_FOR_EACH_EXPERT,
    "granitemoe": UNEVEN | {"target_modules": ["lm_head"], "target_parameters": ["gate_up_proj"]},
    "qwen3_5": UNEVEN | {"target_modules": ["in_proj_qkv", "in_proj_a", "q_proj"], "rank_pattern": {"in_proj_a": 2}},
    "qwen3_5_moe": UNEVEN | {"target_modules": [*MLP, "shared_expert_gate"], "target_parameters": ["down_proj"]},
    "ernie4_5_moe": UNEVEN | {"target_modules": [*MLP, "k_proj"], "layers_to_transform": [1]},
    "glm4_moe": UNEVEN | {"target_modules": r".*\.(gate|q_proj|down_proj)", "rank_pattern": {"gate.weight": 2}},
    "deepseek_v3": UNEVEN | {"target_modules": "all-linear", "rank_pattern": {"kv_b_proj": 9, "experts.down_proj": 3}},
    "glm4_moe_lite": UNEVEN | {"target_modules": [], "target_parameters": ["gate_up_proj", "kv_b_proj.weight"]},
    "gpt_oss": UNEVEN | {"target_modules": [], "target_parameters": ["0.mlp.experts.down_proj", "gate_up_proj"]},
    "mistral": UNEVEN,
}
"""Each family's first adapter changes every matrix of every layer."""
REWRITTEN = ("target_modules", "target_parameters", "rank_pattern", "alpha_pattern")
"""PEFT changes these fields as it adapts a model, so what it saves differs from what it was given."""


def lanes(base, prompts, adapters=ADAPTERS):
    found = {"": {"cases": continuations(load(base), prompts)}}
    for name, arguments in adapters.items():
        with tempfile.TemporaryDirectory() as folder:
            model = peft.PeftModel.from_pretrained(load(base), str(write_tiny_adapter(folder, base, **arguments)))
            check_all_was_loaded(model, Path(folder))
            found[name] = {"adapter": arguments, "cases": continuations(model, prompts)}
            if adapters is not ADAPTERS and arguments is not ONE_FOR_EACH_EXPERT:
                fields = {key: getattr(model.peft_config["default"], key) for key in REWRITTEN}
                found[name]["saved"] = {key: sorted(v) if isinstance(v, set) else v for key, v in fields.items()}
    return found


def check_all_was_loaded(model, folder):
    """PEFT passes over a tensor whose name it does not expect, and leaves a B at zero if the file lacks it."""
    loaded = [tensor for name, tensor in model.named_parameters() if ".lora_" in name]
    saved = load_file(folder / "adapter_model.safetensors").values()
    assert all(tensor.any() for tensor in loaded)
    assert sum(map(torch.count_nonzero, loaded)) == sum(map(torch.count_nonzero, saved))


def main():
    values = {"made_with": {package.__name__: package.__version__ for package in (peft, transformers, torch)}}
    real = snapshot_download(HUB_MODELS[0], allow_patterns=["*.json", "*.safetensors"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(real)
    values[HUB_MODELS[0]] = {"lanes": lanes(Path(real), [tokenizer.encode(text) for text in TEXTS])}
    with tempfile.TemporaryDirectory() as folder:
        values["ernie4_5"] = {"tiny": TINY, "lanes": lanes(write_tiny_model(folder, **TINY), [list(range(5, 45))])}
    for family, options in FAMILY_OPTIONS.items():
        # transformers would read a flat config of the type `qwen3_5` as the full-sized model, with its vision tower.
        tiny = options | {"model_type": family + "_text" * family.startswith("qwen3_5"), "pad_token_id": 0}
        adapters = {"all": {"seed": 1}, "other": SECOND_ADAPTERS[family]}
        with tempfile.TemporaryDirectory() as folder:
            base = write_tiny_model(folder, **tiny)
            values[family] = {"tiny": tiny, "lanes": lanes(base, [list(range(5, 35))], adapters)}
    write("adapters.json", values)


if __name__ == "__main__":
    main()
