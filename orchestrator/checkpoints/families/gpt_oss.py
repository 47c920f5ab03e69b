"""gpt-oss, from unquantised weights. Its attention has sinks, and every other layer has a window."""

from orchestrator.checkpoints.attention import Attention
from orchestrator.checkpoints.config import Config, count, flag, number
from orchestrator.checkpoints.layers import LayerSpec, layer_indexes, with_windows
from orchestrator.checkpoints.mlps import Mixture, MixtureNames, Router
from orchestrator.checkpoints.weight_specs import Clamp

ALIASES = {"num_experts": "num_local_experts"}
DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000.0,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
}


def layers(config: Config) -> list[LayerSpec]:
    bias, router = flag(config, "attention_bias"), Router.from_config(config, "num_local_experts", bias=True)
    clamp = Clamp(number(config, "swiglu_alpha", 1.702), number(config, "swiglu_limit", 7))
    mixture = Mixture(router, count(config, "intermediate_size"), clamp=clamp, names=MixtureNames(router="router"))
    layer = LayerSpec(Attention.from_config(config, qkv_bias=bias, output_bias=bias, sinks=True), mixture)
    window = None if config["sliding_window"] is None else count(config, "sliding_window")
    return with_windows(config, [layer] * len(layer_indexes(config)), window, lambda index: index % 2 == 0)
