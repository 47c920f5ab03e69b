"""DeepSeek-V3, Moonlight and Kimi K2: latent attention, and experts that are chosen within groups."""

from orchestrator.checkpoints.attention import LatentAttention
from orchestrator.checkpoints.config import Config, count, flag, index, number, only
from orchestrator.checkpoints.layers import LayerSpec, layer_indexes, same_attention
from orchestrator.checkpoints.mlps import Mixture, Mlp, Router

ALIASES = {"num_local_experts": "n_routed_experts"}
DEFAULTS = {
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "max_position_embeddings": 4096,
    "eos_token_id": 1,
    "rope_interleave": True,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "moe_intermediate_size": 2048,
    "n_shared_experts": 1,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 3,
}
PREDICTION_LAYERS = True


def layers(config: Config) -> list[LayerSpec]:
    return same_attention(config, LatentAttention.of(config), mlps(config))


def mlps(config: Config, sparse: list[bool] | None = None) -> list[Mlp | Mixture]:
    """`sparse` says which layers have experts, if `first_k_dense_replace` does not."""
    # The publishers' own code reads these, and transformers computes only the usual values.
    only(config, "scoring_func", "sigmoid")
    only(config, "topk_method", "noaux_tc")
    only(config, "moe_layer_freq", 1)
    router = Router.from_config(
        config,
        "n_routed_experts",
        sigmoid=True,
        choice_bias=True,
        num_groups=count(config, "n_group"),
        top_groups=count(config, "topk_group"),
        least_total=1e-20 if flag(config, "norm_topk_prob") else None,
        scale=number(config, "routed_scaling_factor"),
    )
    size, shared = count(config, "moe_intermediate_size"), index(config, "n_shared_experts")
    mixture = Mixture(router, size, Mlp(size * shared) if shared else None)
    sparse = sparse or [layer >= index(config, "first_k_dense_replace") for layer in layer_indexes(config)]
    return [mixture if marked else Mlp.from_config(config) for marked in sparse]
