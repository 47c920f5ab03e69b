"""Qwen3's mixtures of experts, such as Qwen3-30B-A3B."""

from orchestrator.checkpoints.attention import Attention
from orchestrator.checkpoints.config import Config, count, flag, refuse
from orchestrator.checkpoints.layers import LayerSpec, asked_window, layer_indexes, same_attention
from orchestrator.checkpoints.mlps import Mixture, Mlp, Router

ALIASES = {"num_local_experts": "num_experts"}
DEFAULTS = {
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "decoder_sparse_step": 1,
    "num_experts_per_tok": 8,
    "num_experts": 128,
    "moe_intermediate_size": 768,
}


def layers(config: Config) -> list[LayerSpec]:
    bias, window = flag(config, "attention_bias"), asked_window(config)
    attention = Attention.from_config(config, qkv_bias=bias, output_bias=bias, qk_norm=True, window=window)
    router = Router.from_config(config, "num_experts", least_total=0.0 if flag(config, "norm_topk_prob") else None)
    mixture = Mixture(router, count(config, "moe_intermediate_size"))
    step, dense = count(config, "decoder_sparse_step"), config.get("mlp_only_layers") or []
    if not isinstance(dense, list):
        raise refuse("mlp_only_layers", f"must be a list of layers, not {dense!r}")
    mlps = [Mlp.from_config(config) if i in dense or (i + 1) % step else mixture for i in layer_indexes(config)]
    return same_attention(config, attention, mlps)
