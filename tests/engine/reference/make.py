"""Writes values.json: greedy continuations and their log-probabilities, from transformers in float32.

Run it from the repository's root, in an environment that has torch, transformers and ml-dtypes:

    python -m tests.engine.reference.make
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers

from tests.tiny import VOCAB_SIZE, write_tiny_model

NEW_TOKENS = 8
TOP = 3
HUB_MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"]
TEXTS = [
    "Three boats left the harbour at dawn. The first carried nets, the second carried ice, and the third, which was "
    "older than the other two and much slower, carried",
    "def mean(values):\n",
]
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN_ROPE = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
YARN_OPTIONS = {"beta_fast": 8, "beta_slow": 2, "truncate": False, "mscale": 1.0, "mscale_all_dim": 0.5}
SMOLLM3 = {"model_type": "smollm3", "architectures": ["SmolLM3ForCausalLM"], "pad_token_id": 0}
TINY_MODELS = {
    "llama3": {"rope_scaling": LLAMA3_ROPE, "dtype": "bfloat16"},
    "llama-biased": {"attention_bias": True, "mlp_bias": True, "dtype": "float16"},
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen3": {"model_type": "qwen3", "head_dim": 32},
    "ernie4_5": {"model_type": "ernie4_5", "head_dim": 24, "tie_word_embeddings": True},
    "linear": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "yarn": {"model_type": "qwen3", "rope_scaling": YARN_ROPE},
    "yarn-tuned": {"model_type": "qwen2", "rope_parameters": YARN_ROPE | YARN_OPTIONS},
    "yarn-given-gain": {"rope_scaling": YARN_ROPE | {"attention_factor": 1.5}},
    "smollm3": SMOLLM3 | {"num_hidden_layers": 5, "tie_word_embeddings": True},
    "smollm3-listed": SMOLLM3 | {"no_rope_layers": [0, 1], "mlp_bias": True, "rope_scaling": YARN_ROPE},
    "ernie4_5-biased": {"model_type": "ernie4_5", "use_bias": True},
}


def load(source):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, attn_implementation="eager")


@torch.no_grad()
def continuations(model, prompts):
    cases = []
    for prompt in prompts:
        tokens, tops = list(prompt), []
        for _ in range(NEW_TOKENS):
            values, ids = model(torch.tensor([tokens])).logits[0, -1].log_softmax(-1).topk(TOP)
            tops.append([[token, round(value, 6)] for token, value in zip(ids.tolist(), values.tolist(), strict=True)])
            tokens.append(tops[-1][0][0])
        cases.append({"prompt": prompt, "top_logprobs": tops})
    return cases


def main():
    values = {"made_with": {"transformers": transformers.__version__, "torch": torch.__version__}}
    tokenizer = transformers.AutoTokenizer.from_pretrained(HUB_MODELS[0])
    for name in HUB_MODELS:
        values[name] = {"cases": continuations(load(name), [tokenizer.encode(text) for text in TEXTS])}
    prompts = [[(37 * index + 11) % VOCAB_SIZE for index in range(length)] for length in (70, 3)]
    for name, arguments in TINY_MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            model = load(write_tiny_model(folder, **arguments))
            values[name] = {"tiny": arguments, "cases": continuations(model, prompts)}
    write("values.json", values)


def write(file, values):
    lines = [f"{json.dumps(name)}: {json.dumps(value, separators=(',', ':'))}" for name, value in values.items()]
    Path(__file__).with_name(file).write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
