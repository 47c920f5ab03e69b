"""Granite's mixtures of experts, which scale their embeddings, scores, residuals and logits."""

from orchestrator.checkpoints.attention import Attention
from orchestrator.checkpoints.config import Config, count, flag, number
from orchestrator.checkpoints.layers import LayerSpec, uniform_layers
from orchestrator.checkpoints.mlps import Mixture, MixtureNames, Router

DEFAULTS = {
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "max_position_embeddings": 2048,
    "eos_token_id": 2,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}
RENAMED = {
    r"\.input_linear\.weight$": ".experts.gate_up_proj",
    r"\.output_linear\.weight$": ".experts.down_proj",
    r"\.router\.layer\.": ".router.",
}


def options(config: Config) -> dict[str, float]:
    return {key: number(config, key, 1) for key in ("embedding_multiplier", "residual_multiplier", "logits_scaling")}


def layers(config: Config) -> list[LayerSpec]:
    bias, scale = flag(config, "attention_bias"), number(config, "attention_multiplier", 1)
    attention = Attention.from_config(config, qkv_bias=bias, output_bias=bias, scale=scale)
    router, names = Router.from_config(config, "num_local_experts"), MixtureNames("block_sparse_moe", "router")
    return uniform_layers(config, attention, Mixture(router, count(config, "intermediate_size"), names=names))
