"""Qwen2 and Qwen2.5, whose queries, keys and values always have a bias."""

from orchestrator.checkpoints.attention import Attention
from orchestrator.checkpoints.config import Config, index
from orchestrator.checkpoints.layers import LayerSpec, asked_window, layer_indexes, with_windows
from orchestrator.checkpoints.mlps import Mlp

DEFAULTS = {
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def layers(config: Config) -> list[LayerSpec]:
    return windowed_layers(config, Attention.from_config(config, qkv_bias=True))


def windowed_layers(config: Config, attention: Attention) -> list[LayerSpec]:
    """Despite its name, `max_window_layers` is the first layer that has the window."""
    full = [LayerSpec(attention, Mlp.from_config(config))] * len(layer_indexes(config))
    return with_windows(config, full, asked_window(config), lambda layer: layer >= index(config, "max_window_layers"))
