"""The dense ERNIE 4.5 models, which rotate neighbouring dimensions together."""

from orchestrator.checkpoints.attention import Attention
from orchestrator.checkpoints.config import Config, flag
from orchestrator.checkpoints.layers import LayerSpec, uniform_layers
from orchestrator.checkpoints.mlps import Mlp

DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000.0,
    "max_position_embeddings": 131_072,
    "eos_token_id": 2,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "tie_word_embeddings": True,
}


def layers(config: Config) -> list[LayerSpec]:
    bias = flag(config, "use_bias")
    attention = Attention.from_config(config, qkv_bias=bias, output_bias=bias, rope_interleaved=True)
    return uniform_layers(config, attention, Mlp.from_config(config, bias=bias))
