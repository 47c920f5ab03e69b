"""Qwen2 and Qwen2.5, whose queries, keys and values always have a bias."""

from orchestrator.checkpoints.config import Config
from orchestrator.checkpoints.layers import Attention, LayerSpec, Mlp, uniform_layers

DEFAULTS = {
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def layers(config: Config) -> list[LayerSpec]:
    return uniform_layers(config, Attention.from_config(config, qkv_bias=True), Mlp.from_config(config))
