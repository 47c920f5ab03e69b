"""GLM-4.5 and its successors, which have DeepSeek's experts and rotate half of each head."""

from orchestrator.checkpoints.attention import Attention
from orchestrator.checkpoints.config import Config, flag
from orchestrator.checkpoints.families import deepseek_v3
from orchestrator.checkpoints.layers import LayerSpec, same_attention

ALIASES = deepseek_v3.ALIASES
DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "rope_theta": 10_000.0,
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 8,
    "partial_rotary_factor": 0.5,
    "moe_intermediate_size": 1408,
    "n_shared_experts": 1,
    "n_routed_experts": 128,
    "num_experts_per_tok": 8,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
    "first_k_dense_replace": 1,
}
PREDICTION_LAYERS = True


def layers(config: Config) -> list[LayerSpec]:
    bias, qk_norm = flag(config, "attention_bias"), flag(config, "use_qk_norm")
    attention = Attention.from_config(config, partial_rotation=True, qkv_bias=bias, qk_norm=qk_norm)
    return same_attention(config, attention, deepseek_v3.mlps(config))
