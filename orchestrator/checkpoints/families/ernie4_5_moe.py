"""ERNIE 4.5's mixtures of experts."""

from orchestrator.checkpoints.attention import Attention
from orchestrator.checkpoints.config import Config, count, index, number, only
from orchestrator.checkpoints.layers import LayerSpec, layer_indexes, same_attention
from orchestrator.checkpoints.mlps import Mixture, MixtureNames, Mlp, Router

ALIASES = {"num_experts": "moe_num_experts", "num_experts_per_tok": "moe_k"}
DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000.0,
    "max_position_embeddings": 131_072,
    "eos_token_id": 2,
    "num_key_value_heads": 4,
    "tie_word_embeddings": True,
    "moe_intermediate_size": 1536,
    "moe_k": 6,
    "moe_num_experts": 64,
    "moe_num_shared_experts": 2,
    "moe_layer_start_index": 1,
    "moe_layer_end_index": -1,
    "moe_layer_interval": 1,
    "moe_norm_min": 1e-12,
}
RENAMED = {r"\.mlp\.moe_statics\.": ".mlp.gate.moe_statics."}
UNUSED = r"(model\.)?mtp[._]"
_NAMES = MixtureNames(choice_bias="gate.moe_statics.e_score_correction_bias", choice_bias_axes=(1,))


def layers(config: Config) -> list[LayerSpec]:
    # The publisher's own code reads these, and transformers computes only the usual values.
    only(config, "moe_gate_act", "softmax")
    only(config, "moe_use_aux_free", True)
    only(config, "use_bias", False)  # It would give the output head a bias too.
    least = number(config, "moe_norm_min") if config["moe_norm_min"] else 0.0
    router = Router.from_config(config, "moe_num_experts", "moe_k", choice_bias=True, least_total=least)
    size, shared = count(config, "moe_intermediate_size"), index(config, "moe_num_shared_experts")
    mixture = Mixture(router, size, Mlp(size * shared) if shared else None, names=_NAMES)
    indexes, interval = layer_indexes(config), count(config, "moe_layer_interval")
    last = indexes[-1] if config["moe_layer_end_index"] == -1 else index(config, "moe_layer_end_index")
    sparse = range(index(config, "moe_layer_start_index"), last + 1)
    mlps = [mixture if i in sparse and (i + 1) % interval == 0 else Mlp.from_config(config) for i in indexes]
    return same_attention(config, Attention.from_config(config, rope_interleaved=True), mlps)
