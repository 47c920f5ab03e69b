"""Mistral, whose window applies to every layer unless `layer_types` says otherwise."""

from orchestrator.checkpoints.attention import Attention
from orchestrator.checkpoints.config import Config, count
from orchestrator.checkpoints.layers import LayerSpec, layer_indexes, with_windows
from orchestrator.checkpoints.mlps import Mlp

DEFAULTS = {
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "max_position_embeddings": 131_072,
    "eos_token_id": 2,
    "num_key_value_heads": 8,
    "sliding_window": 4096,
}


def layers(config: Config) -> list[LayerSpec]:
    window = None if config["sliding_window"] is None else count(config, "sliding_window")
    layer = LayerSpec(Attention.from_config(config), Mlp.from_config(config))
    return with_windows(config, [layer] * len(layer_indexes(config)), window, lambda _: True)
