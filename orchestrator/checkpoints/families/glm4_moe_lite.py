"""GLM-4.7-Flash, which has DeepSeek's layers and lists those with experts."""

from orchestrator.checkpoints.attention import LatentAttention
from orchestrator.checkpoints.config import Config
from orchestrator.checkpoints.families import deepseek_v3
from orchestrator.checkpoints.layers import LayerSpec, marked_layers, same_attention

ALIASES = deepseek_v3.ALIASES | {"head_dim": "qk_rope_head_dim"}
DEFAULTS = deepseek_v3.DEFAULTS | {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 202_752,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "moe_intermediate_size": 1536,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.8,
}
PREDICTION_LAYERS = True


def layers(config: Config) -> list[LayerSpec]:
    sparse = marked_layers(config, "mlp_layer_types", ("dense", "sparse"), lambda index: index > 0)
    return same_attention(config, LatentAttention.of(config), deepseek_v3.mlps(config, sparse))
