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

from tests.engine.reference.make import HUB_MODELS, TEXTS, continuations, load, write
from tests.tiny import write_tiny_adapter, write_tiny_model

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


def lanes(base, prompts):
    found = {"": {"cases": continuations(load(base), prompts)}}
    for name, arguments in ADAPTERS.items():
        with tempfile.TemporaryDirectory() as folder:
            model = peft.PeftModel.from_pretrained(load(base), str(write_tiny_adapter(folder, base, **arguments)))
            found[name] = {"adapter": arguments, "cases": continuations(model, prompts)}
    return found


def main():
    values = {"made_with": {package.__name__: package.__version__ for package in (peft, transformers, torch)}}
    real = snapshot_download(HUB_MODELS[0], allow_patterns=["*.json", "*.safetensors"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(real)
    values[HUB_MODELS[0]] = {"lanes": lanes(Path(real), [tokenizer.encode(text) for text in TEXTS])}
    with tempfile.TemporaryDirectory() as folder:
        values["ernie4_5"] = {"tiny": TINY, "lanes": lanes(write_tiny_model(folder, **TINY), [list(range(5, 45))])}
    write("adapters.json", values)


if __name__ == "__main__":
    main()
