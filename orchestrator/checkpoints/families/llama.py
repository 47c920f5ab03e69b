"""Llama, and the models that share its `model_type`, such as SmolLM2."""

from orchestrator.checkpoints.attention import Attention
from orchestrator.checkpoints.config import Config, flag, refuse
from orchestrator.checkpoints.layers import LayerSpec, uniform_layers
from orchestrator.checkpoints.mlps import Mlp

DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 10_000.0, "max_position_embeddings": 2048, "eos_token_id": 2}


def layers(config: Config) -> list[LayerSpec]:
    if config.get("rope_interleaved"):
        raise refuse("rope_interleaved", "is not supported for llama")
    bias = flag(config, "attention_bias")
    attention = Attention.from_config(config, qkv_bias=bias, output_bias=bias)
    return uniform_layers(config, attention, Mlp.from_config(config, bias=flag(config, "mlp_bias")))
