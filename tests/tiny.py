"""Tiny random models, saved as transformers would save them."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import load, load_file, save_file

from orchestrator.checkpoints.adapter import open_adapter
from orchestrator.checkpoints.adapter_config import AdapterConfig
from orchestrator.checkpoints.adapter_layout import targeted_pairs
from orchestrator.checkpoints.architecture import EMBEDDING, OUTPUT_HEAD, Architecture
from orchestrator.checkpoints.canonical import canonical_pieces
from orchestrator.checkpoints.reader import open_checkpoint
from orchestrator.checkpoints.tensors import as_array

VOCAB_SIZE = 300
SPECIAL_TOKENS = ["<|pad|>", "<|start|>", "<|end|>"]
EOS_TOKEN_ID = 2
CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)

_CLASSES = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3", "ernie4_5": "Ernie4_5"}
_DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
_EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 40}
_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
_GROUPED = _EXPERTS | {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "n_group": 3,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}
_LATENT = {"q_lora_rank": 24, "kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 12, "v_head_dim": 20}
FAMILY_OPTIONS = {
    "qwen3_moe": _EXPERTS | {"num_experts": 8, "norm_topk_prob": True},
    "granitemoe": {
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "intermediate_size": 40,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "attention_multiplier": 0.4,
        "logits_scaling": 1.3,
    },
    "qwen3_5": _HYBRID,
    "qwen3_5_moe": _HYBRID | _EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 48},
    "ernie4_5_moe": {"num_hidden_layers": 3, "moe_num_experts": 8, "moe_k": 3, "moe_intermediate_size": 40},
    "glm4_moe": _GROUPED | {"attention_bias": True, "use_qk_norm": True},
    "deepseek_v3": _GROUPED | _LATENT,
    "glm4_moe_lite": _GROUPED | _LATENT | {"q_lora_rank": None, "n_group": 1, "topk_group": 1},
    "gpt_oss": {
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "intermediate_size": 40,
        "sliding_window": 11,
        "swiglu_limit": 1.5,
    },
    "mistral": {"sliding_window": 11},
}
"""What makes a tiny model of each family that has experts, a recurrent state or a window."""


def tiny_config(**overrides):
    model_type = overrides.get("model_type", "llama")
    config = (
        {
            "architectures": [f"{_CLASSES.get(model_type, model_type)}ForCausalLM"],
            "model_type": model_type,
            "vocab_size": VOCAB_SIZE,
            "hidden_size": 64,
            "intermediate_size": 128,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "hidden_act": "silu",
            "max_position_embeddings": 512,
            "rms_norm_eps": 1e-5,
            "rope_theta": 10000.0,
            "tie_word_embeddings": False,
            "bos_token_id": 1,
            "eos_token_id": EOS_TOKEN_ID,
        }
        | FAMILY_OPTIONS.get(model_type, {})
        | overrides
    )
    if "kv_lora_rank" in config:  # transformers takes `head_dim` for the size of the rotated part.
        return config | {"num_key_value_heads": config["num_attention_heads"]}
    return {"head_dim": config["hidden_size"] // config["num_attention_heads"]} | config


def tiny_tensors(seed=0, dtype="float32", **config_overrides):
    """Logits spread by about 2, so a wrong token, position or version moves a log-probability a long way."""
    architecture = Architecture.from_config(tiny_config(**config_overrides))
    head = EMBEDDING if architecture.tied_embeddings else OUTPUT_HEAD
    generator = np.random.default_rng(seed)
    tensors = {}
    for name, shape in architecture.tensor_shapes().items():
        noise = generator.standard_normal(shape, dtype=np.float32)
        if name.endswith("norm.weight"):
            values = (1 if "linear_attn" in name else 1 - architecture.norm_offset) + 0.2 * noise
        elif name.endswith(("A_log", "dt_bias")):  # Some heads remember for a few tokens, and others for a hundred.
            values = noise - 1.5
        elif name.endswith("sinks"):
            values = 1 + noise
        elif name.endswith("bias"):
            values = 0.2 * noise
        else:
            inputs = shape[1] if architecture.model_type == "gpt_oss" else shape[-1]
            values = noise * (2 if name in (EMBEDDING, head) else 1) / inputs**0.5
        tensors[name] = values.astype(_DTYPES[dtype])
    return tensors


def write_tiny_model(folder, seed=0, dtype="float32", **config_overrides):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = tiny_config(**config_overrides) | {"dtype": dtype}
    documents = {
        "config.json": config,
        "generation_config.json": {"eos_token_id": config["eos_token_id"]},
        "tokenizer.json": byte_level_tokenizer(),
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            **dict(zip(("pad_token", "bos_token", "eos_token"), SPECIAL_TOKENS, strict=True)),
            "chat_template": CHAT_TEMPLATE,
        },
    }
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document))
    save_file(tiny_tensors(seed, dtype, **config_overrides), folder / "model.safetensors", metadata={"format": "pt"})
    return folder


FUSED_EXPERTS = ("model.layers.0.mlp.experts",)
SEPARATE_EXPERTS = ("model.layers.0.mlp.experts.0.up_proj",)
_EXPERT_PARAMETERS = ["experts.gate_up_proj", "experts.down_proj", "gate.weight", "router.weight"]


def tiny_adapter(model_folder, seed=0, rank=4, dtype="float32", like=FUSED_EXPERTS, **config):
    """Return a LoRA adapter's config and tensors, as PEFT saves them. It moves a log-probability a long way.

    `like` has names of modules in the trainer's model, which show how that model is built.
    """
    architecture = Architecture.from_folder(model_folder)
    defaults = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": 2 * rank, "bias": "none"}
    if architecture.router and tuple(like) == FUSED_EXPERTS and "target_modules" not in config:
        defaults["target_parameters"] = _EXPERT_PARAMETERS
    config = defaults | {"target_modules": "all-linear"} | config
    generator, tensors = np.random.default_rng(seed), {}
    for pair in targeted_pairs(AdapterConfig.model_validate(config), architecture, like):
        (a, a_shape), (b, b_shape) = pair.shapes.items()
        down = generator.standard_normal(a_shape, dtype=np.float32) / pair.inputs**0.5
        up = generator.standard_normal(b_shape, dtype=np.float32) * 0.2 / pair.rank**0.5
        tensors[f"base_model.model.{a}"] = down.astype(_DTYPES[dtype])
        tensors[f"base_model.model.{b}"] = up.astype(_DTYPES[dtype])
    return config, tensors


def write_tiny_adapter(folder, model_folder, seed=0, rank=4, dtype="float32", **config):
    """`config` holds fields of PEFT's `LoraConfig`. By default, every matrix of every layer is adapted."""
    return save_adapter(folder, *tiny_adapter(model_folder, seed, rank, dtype, **config))


OVERFLOWING_TOKEN = 77


def write_diverged_adapter(folder, model_folder, seed=0, **config):
    """Its values are finite, but it overflows on every prompt, so staging refuses it."""
    config, tensors = tiny_adapter(model_folder, seed, **config)
    return save_adapter(
        folder, config, {name: value * 1e22 if "lora_B" in name else value for name, value in tensors.items()}
    )


def write_fragile_adapter(folder, model_folder, seed=0, **config):
    """It passes staging, and over that model's weights overflows once a sequence has `OVERFLOWING_TOKEN`.

    A sample may draw that token itself. One row of the first layer's A points at its embedding, and is so long that
    only this token's product is infinite. B's column for that row is zero, so no other token feels it.
    """
    config, tensors = tiny_adapter(model_folder, seed, **config)
    base = {
        name: value.astype(np.float32) for name, value in load_file(Path(model_folder, "model.safetensors")).items()
    }
    embedding = base[EMBEDDING][OVERFLOWING_TOKEN]
    scale = base["model.layers.0.input_layernorm.weight"] + Architecture.from_folder(model_folder).norm_offset
    normed = embedding / np.sqrt(np.mean(embedding**2)) * scale
    is_recurrent = "model.layers.0.linear_attn.A_log" in base
    module = "base_model.model.model.layers.0." + ("linear_attn.in_proj_qkv" if is_recurrent else "self_attn.v_proj")
    tensors[f"{module}.lora_A.weight"][0] = normed * (np.finfo(np.float32).max / (0.85 * normed @ normed))
    tensors[f"{module}.lora_B.weight"][:, 0] = 0
    return save_adapter(folder, config, tensors)


def save_adapter(folder, config, tensors):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    return folder


def read_adapter(folder, architecture):
    """Return the named tensors that the store would keep of a PEFT folder."""
    with open_adapter(Path(folder), architecture) as adapter:
        arrays = load(b"".join(canonical_pieces(folder, adapter.tensors)))
    return [(name, arrays[name]) for name in adapter.tensors]


def save_sharded(tensors, folder, count=3):
    """Weights alone, with an index. Returns the shards' paths."""
    folder.mkdir(parents=True, exist_ok=True)
    shards = [folder / f"model-{number + 1:05}-of-{count:05}.safetensors" for number in range(count)]
    weight_map = {name: shards[position % count].name for position, name in enumerate(tensors)}
    for shard in shards:
        save_file({name: tensors[name] for name in tensors if weight_map[name] == shard.name}, shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return shards


def byte_level_tokenizer():
    """Byte-level BPE: the special tokens, then byte b as id b + 3, then pairs of letters up to VOCAB_SIZE."""
    visible = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    stand_ins = iter(range(0x100, 0x200))
    tokens = SPECIAL_TOKENS + [chr(byte if byte in visible else next(stand_ins)) for byte in range(256)]
    merges = [[first, second] for first in "\u0120tshrnl" for second in "aehiot"][: VOCAB_SIZE - len(tokens)]
    tokens += ["".join(pair) for pair in merges]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [{"id": index, "content": token, **flags} for index, token in enumerate(SPECIAL_TOKENS)],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {token: index for index, token in enumerate(tokens)}, "merges": merges},
    }


def sentencepiece_tokenizer():
    """Llama 2's and ERNIE's kind: a mark for spaces, bytes as a fallback, and a leading space that is dropped.

    As in `byte_level_tokenizer`, byte b is id b + 3.
    """
    space = "\N{LOWER ONE EIGHTH BLOCK}"
    merges = [[space, letter] for letter in "abcdefghijklmnopqrst"]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), space]
    pieces += [piece for first, letter in merges for piece in (letter, first + letter)]
    mark_spaces = [
        {"type": "Prepend", "prepend": space},
        {"type": "Replace", "pattern": {"String": " "}, "content": space},
    ]
    steps = [
        {"type": "Replace", "pattern": {"String": space}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    saved, vocab = byte_level_tokenizer(), {piece: index for index, piece in enumerate(pieces)}
    return saved | {
        "added_tokens": [token | {"content": pieces[token["id"]]} for token in saved["added_tokens"]],
        "normalizer": {"type": "Sequence", "normalizers": mark_spaces},
        "pre_tokenizer": None,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
            "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "decoder": {"type": "Sequence", "decoders": steps},
        "model": {"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": True, "unk_token": "<unk>"},
    }


def read_tensors(folder, architecture, *, within=None):
    """Yield a checkpoint's tensors as `Engine.load` takes them. This raises if a file changes while it is read."""
    with open_checkpoint(Path(folder), architecture, within=within) as tensors:
        for name, tensor in tensors.items():
            yield name, as_array(tensor)
