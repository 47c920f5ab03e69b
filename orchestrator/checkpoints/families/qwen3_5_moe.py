"""Qwen3.5's mixtures of experts, whose shared expert has a gate of its own."""

from orchestrator.checkpoints.config import Config, count, only
from orchestrator.checkpoints.families import qwen3_5
from orchestrator.checkpoints.layers import LayerSpec
from orchestrator.checkpoints.mlps import Mixture, MixtureNames, Mlp, Router

DEFAULTS = qwen3_5.DEFAULTS | {
    "num_key_value_heads": 2,
    "num_experts_per_tok": 8,
    "num_experts": 256,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
MULTIMODAL_CLASS = "Qwen3_5MoeForConditionalGeneration"
RENAMED, UNUSED = qwen3_5.RENAMED, qwen3_5.UNUSED
options = qwen3_5.options


def layers(config: Config) -> list[LayerSpec]:
    only(config, "mlp_only_layers", [])
    only(config, "decoder_sparse_step", 1)
    router, size = Router.from_config(config, "num_experts"), count(config, "moe_intermediate_size")
    shared, names = Mlp(count(config, "shared_expert_intermediate_size")), MixtureNames(shared="shared_expert")
    return qwen3_5.hybrid_layers(config, Mixture(router, size, shared, shared_gate=True, names=names))
