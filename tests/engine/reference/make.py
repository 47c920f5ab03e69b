"""Writes values.json and families.json: greedy continuations, log-probabilities and experts, from transformers.

It computes in float32. Run it from the repository's root, in an environment that has torch, transformers and ml-dtypes:

    python -m tests.engine.reference.make
"""

import json
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
import transformers

from tests.published import write_published_model
from tests.tiny import FAMILY_OPTIONS, VOCAB_SIZE, write_tiny_model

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
WINDOW = {"use_sliding_window": True, "sliding_window": 9}
RAGGED = {"hidden_size": 50, "intermediate_size": 37, "moe_intermediate_size": 19, "tie_word_embeddings": True}
THREE_HEADS = {"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 24}
FAMILIES = {family: {} for family in FAMILY_OPTIONS} | {
    "qwen3_moe-dense-between": {"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    "qwen3_moe-not-renormalised": WINDOW | {"norm_topk_prob": False, "attention_bias": True, "dtype": "bfloat16"},
    "granitemoe-ragged": RAGGED | THREE_HEADS | {"num_local_experts": 5, "attention_bias": True},
    "qwen3_5-yarn": {"rope_parameters": YARN_ROPE | {"partial_rotary_factor": 0.5}, "attention_bias": True},
    "qwen3_5_moe-ragged": RAGGED
    | THREE_HEADS
    | {"linear_num_key_heads": 3, "linear_num_value_heads": 3, "linear_key_head_dim": 10, "linear_value_head_dim": 7}
    | {"linear_conv_kernel_dim": 3, "num_experts": 5, "num_experts_per_tok": 1, "shared_expert_intermediate_size": 21},
    "ernie4_5_moe-floored": {"moe_norm_min": 0.6, "moe_num_shared_experts": 0, "moe_layer_interval": 2},
    "glm4_moe-plain": {"n_group": 1, "topk_group": 1, "norm_topk_prob": False, "use_qk_norm": False},
    "deepseek_v3-yarn": {"rope_scaling": YARN_ROPE | YARN_OPTIONS, "n_shared_experts": 2, "attention_bias": True},
    "deepseek_v3-ragged": RAGGED
    | {"num_attention_heads": 3, "q_lora_rank": 11, "kv_lora_rank": 18, "qk_nope_head_dim": 5, "v_head_dim": 7}
    | {"rope_interleave": False, "first_k_dense_replace": 0, "n_shared_experts": 0},
    "glm4_moe_lite-listed": {"mlp_layer_types": ["sparse", "dense", "sparse"], "dtype": "bfloat16"},
    "gpt_oss-ragged": RAGGED | THREE_HEADS | {"layer_types": ["sliding_attention"] * 2, "attention_bias": False},
    "mistral-listed": {"layer_types": ["full_attention", "sliding_attention"]},
    "qwen2-window": WINDOW | {"max_window_layers": 1},
    "qwen3-window": WINDOW | {"layer_types": ["sliding_attention", "full_attention"]},
    "smollm3-window": WINDOW | {"no_rope_layers": [1, 0], "pad_token_id": 0},
}
"""Each name begins with a family. transformers reads these models in the form that their publishers save."""


def load(source):
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, **eager)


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


@torch.no_grad()
def experts(model, case):
    """For each layer with experts, give a word for each token but the last. Its sorted hex digits are the experts."""
    tokens, found = case["prompt"] + [top[0][0] for top in case["top_logprobs"][:-1]], {}

    def record(_, inputs, layer):
        found[layer] = " ".join("".join(f"{expert:x}" for expert in sorted(row)) for row in inputs[1].tolist())

    named = [(name.split("."), module) for name, module in model.named_modules() if name.endswith(".experts")]
    with ExitStack() as hooks:
        for name, module in named:
            hooks.enter_context(module.register_forward_pre_hook(partial(record, layer=name[2])))
        model(torch.tensor([tokens]))
    return found


def main():
    made_with = {"made_with": {"transformers": transformers.__version__, "torch": torch.__version__}}
    values, families = dict(made_with), dict(made_with)
    tokenizer = transformers.AutoTokenizer.from_pretrained(HUB_MODELS[0])
    for name in HUB_MODELS:
        values[name] = {"cases": continuations(load(name), [tokenizer.encode(text) for text in TEXTS])}
    prompts = [[(37 * index + 11) % VOCAB_SIZE for index in range(length)] for length in (70, 3)]
    for name, arguments in TINY_MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            model = load(write_tiny_model(folder, **arguments))
            values[name] = {"tiny": arguments, "cases": continuations(model, prompts)}
    for name, options in FAMILIES.items():
        arguments = {"family": name.partition("-")[0], **options}
        with tempfile.TemporaryDirectory() as folder:
            model = load(write_published_model(Path(folder), **arguments))
            cases = [case | {"experts": experts(model, case)} for case in continuations(model, prompts)]
            families[name] = {"published": arguments, "cases": cases}
    write("values.json", values)
    write("families.json", families)


def write(file, values):
    lines = [f"{json.dumps(name)}: {json.dumps(value, separators=(',', ':'))}" for name, value in values.items()]
    Path(__file__).with_name(file).write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
