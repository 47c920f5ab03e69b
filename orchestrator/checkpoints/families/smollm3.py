"""SmolLM3, some of whose layers have no rotary embeddings."""

from dataclasses import replace

from orchestrator.checkpoints.attention import Attention
from orchestrator.checkpoints.config import Config, count, flag, refuse
from orchestrator.checkpoints.layers import LayerSpec, asked_window, with_windows
from orchestrator.checkpoints.mlps import Mlp

DEFAULTS = {
    "rms_norm_eps": 1e-6,
    "rope_theta": 2_000_000.0,
    "max_position_embeddings": 32_768,
    "eos_token_id": 128_001,
    "num_key_value_heads": 4,
    "tie_word_embeddings": True,
    "no_rope_layer_interval": 4,
}


def layers(config: Config) -> list[LayerSpec]:
    rotating, bias = _rotating_layers(config), flag(config, "attention_bias")
    attention = Attention.from_config(config, qkv_bias=bias, output_bias=bias)
    mlp = Mlp.from_config(config, bias=flag(config, "mlp_bias"))
    full = [LayerSpec(replace(attention, rotates=rotates), mlp) for rotates in rotating]
    return with_windows(config, full, asked_window(config), lambda index: not rotating[index])


def _rotating_layers(config: Config) -> list[bool]:
    """In `no_rope_layers`, despite its name, a 1 marks a layer that does rotate."""
    total, marks = count(config, "num_hidden_layers"), config.get("no_rope_layers")
    if marks is None:
        interval = count(config, "no_rope_layer_interval")
        return [(index + 1) % interval != 0 for index in range(total)]
    if not isinstance(marks, list) or len(marks) < total or any(mark not in (0, 1) for mark in marks):
        raise refuse("no_rope_layers", f"must have a 0 or a 1 for each of the {total} layers")
    return [bool(mark) for mark in marks[:total]]
