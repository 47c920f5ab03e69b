"""Engines of real models' shapes with random weights, for a machine with no downloads, Paddle or pydantic."""

import json
import math
import os
import tempfile
import zlib
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from orchestrator.checkpoints.architecture import Architecture
from workers.backends.cuda import random_model
from workers.engine import Engine, Weights
from workers.model.adapters import Adapter
from workers.model.weights import NamedTensors

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_QWEN3 = {"model_type": "qwen3", "vocab_size": 151_936, "max_position_embeddings": 40_960, "rope_theta": 1e6}
_LLAMA = {"model_type": "llama", "vocab_size": 128_256, "max_position_embeddings": 131_072, "rope_theta": 5e5}
_QWEN3_5 = {"model_type": "qwen3_5_moe", "vocab_size": 248_320, "max_position_embeddings": 262_144, "rope_theta": 1e7}
_GPT_OSS = {"model_type": "gpt_oss", "vocab_size": 201_088, "num_local_experts": 32}
_MOONLIGHT = {
    "model_type": "deepseek_v3",
    "vocab_size": 163_840,
    "max_position_embeddings": 8192,
    "rope_theta": 5e4,
    "q_lora_rank": None,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.446,
}
_LLAMA_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def _config(family: dict[str, Any], *sizes: int, **more: Any) -> dict[str, Any]:
    common = {"head_dim": 128, "rms_norm_eps": 1e-6, "tie_word_embeddings": False, "dtype": "bfloat16"}
    return common | family | dict(zip(_SIZES, sizes, strict=True)) | more


CONFIGS = {
    "Qwen3-0.6B": _config(_QWEN3, 1024, 3072, 28, 16, 8, tie_word_embeddings=True),
    "Qwen3-8B": _config(_QWEN3, 4096, 12_288, 36, 32, 8),
    "Llama-3.1-8B": _config(_LLAMA, 4096, 14_336, 32, 32, 8, rms_norm_eps=1e-5, rope_scaling=_LLAMA_SCALING),
    "Qwen3-30B-A3B": _config(_QWEN3, 2048, 6144, 48, 32, 4, model_type="qwen3_moe", norm_topk_prob=True),
    "Qwen3.5-35B-A3B": _config(_QWEN3_5, 2048, 512, 40, 16, 2, head_dim=256),
    "Moonlight-16B-A3B": _config(_MOONLIGHT, 2048, 11_264, 27, 16, 16, head_dim=64, rms_norm_eps=1e-5),
    "gpt-oss-20b": _config(_GPT_OSS, 2880, 2880, 24, 64, 8, head_dim=64, rms_norm_eps=1e-5),
}
"""A size that is not given here is the family's default."""
MIXTURES = {
    "Qwen3-30B-A3B": {},
    "Qwen3.5-35B-A3B": {"full_attention_interval": 2},
    "Moonlight-16B-A3B": {},
    "gpt-oss-20b": {},
}
"""The models with experts, and the changes with which two layers have every kind of layer that the model has."""
_SMALL_MIXTURE = {
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "kv_lora_rank"), 32),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "qk_nope_head_dim", "v_head_dim"), 16),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "num_experts_per_tok"), 2),
    "qk_rope_head_dim": 16,
}


def config_of(name: str, **changes: Any) -> dict[str, Any]:
    """A model's configuration. Under Triton's interpreter it is shrunk, but keeps its family and its grouping."""
    config = CONFIGS[name] | changes
    if not INTERPRETED:
        return config
    group = config["num_attention_heads"] // config["num_key_value_heads"]
    small = {"head_dim": 16, "vocab_size": 320, "max_position_embeddings": 2048}
    small |= _SMALL_MIXTURE if name in MIXTURES else {}
    return config | dict(zip(_SIZES, (64, 96, 2, group, 1), strict=True)) | small


def settings(**changes: Any) -> Any:
    """What an engine reads of `EngineSettings`."""
    fixed = {"compute": "float32", "device": "auto", "kernels": "cuda", "dtype": "auto", "no_kernel_check": True}
    limits = {"max_num_seqs": None, "max_num_batched_tokens": None, "max_model_len": None, "block_size": 16}
    memory = {"num_kv_blocks": None, "weights_memory": None, "memory_share": 1, "device_workers": 1}
    fixed |= {"threads": None, "cpu_share": 1, "speculation": "auto", "tensor_parallel_size": 1}
    return SimpleNamespace(**fixed | limits | memory | changes)


def rollout(prompt: list[int], **changes: Any) -> Any:
    """What an engine reads of `Rollout`."""
    fields = {"n": 1, "max_tokens": 16, "min_tokens": 0, "seed": 1, "ignore_eos": True, "logprobs": 0, "priority": 0}
    fields |= {"return_sampling_mask": False, "return_routed_experts": False, "routed_experts_start": 0}
    constraints = {"structured_outputs": None, "allowed_token_ids": None, "logit_bias": {}, "rescore": None}
    constraints["is_constrained"] = any(map(changes.get, ("structured_outputs", "allowed_token_ids", "logit_bias")))
    sampling = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "stop": [], "stop_token_ids": []}
    penalties = {"presence_penalty": 0.0, "frequency_penalty": 0.0, "repetition_penalty": 1.0}
    dialect = {"repetition_includes_prompt": True, "fallback_logprobs_mode": "processed_logprobs"}
    unset = dict.fromkeys(("prompt_logprobs", "logprobs_mode", "cache_salt", "max_version_lag", "policy"))
    return SimpleNamespace(
        prompt_token_ids=array("i", prompt), **fields | constraints | sampling | penalties | dialect | unset | changes
    )


def prompt(length: int, vocab_size: int, seed: int) -> list[int]:
    return np.random.default_rng(seed).integers(vocab_size, size=length).tolist()


@cache
def _noise(scale: float, mean: float, dtype: str) -> np.ndarray:
    return (mean + scale * np.random.default_rng(0).standard_normal(3_000_017, np.float32)).astype(dtype)


def random_tensors(engine: Engine, seed: int) -> NamedTensors:
    """Each tensor repeats a few million random numbers, since drawing eight billion would take minutes."""
    distributions = random_model.distributions(engine.architecture)
    for name, shape in engine.architecture.tensor_shapes().items():
        mean, deviation = distributions[name]
        noise = _noise(deviation * (2 if len(shape) == 2 and "layers" not in name else 1), mean, engine.dtype)
        start = zlib.crc32(f"{seed} {name}".encode()) % len(noise)
        yield name, np.resize(np.roll(noise, -start)[: math.prod(shape)], shape)


def random_weights(engine: Engine, seed: int) -> Weights:
    return engine.load(random_tensors(engine, seed), known_finite=True)


def adapter_tensors(model: Architecture, rank: int, strength: float) -> dict[str, np.ndarray]:
    """The adapter changes every matmul of every layer."""
    noise = partial(np.resize, _noise(1, 0, "float32")[:99_991])
    return random_model.random_adapter(model.lora_targets[:-1], rank, strength, noise)


def random_adapter(engine: Engine, rank: int) -> Adapter:
    return engine.load_adapter(adapter_tensors(engine.architecture, rank, 0.02).items())


@contextmanager
def folder_of(config: dict[str, Any]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        yield Path(folder)


def start(config: dict[str, Any], **changes: Any) -> Engine:
    with folder_of(config) as folder:
        engine = Engine(settings(**changes), folder)
    engine.assign("", random_weights(engine, 0), None, "0", 0, keep_kv=False)
    return engine


def parameters(architecture: Architecture) -> int:
    """How many weights a decoding step reads. Of an embedding that is not also the head, it reads next to none."""
    unread = 0 if architecture.tied_embeddings else architecture.vocab_size * architecture.hidden_size
    return sum(map(math.prod, architecture.tensor_shapes().values())) - unread
