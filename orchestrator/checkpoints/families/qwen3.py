"""Qwen3, which normalises each head of its queries and keys."""

from orchestrator.checkpoints.attention import Attention
from orchestrator.checkpoints.config import Config, flag
from orchestrator.checkpoints.families import qwen2
from orchestrator.checkpoints.layers import LayerSpec

DEFAULTS = qwen2.DEFAULTS | {"head_dim": 128}


def layers(config: Config) -> list[LayerSpec]:
    bias = flag(config, "attention_bias")
    attention = Attention.from_config(config, qkv_bias=bias, output_bias=bias, qk_norm=True)
    return qwen2.windowed_layers(config, attention)
