"""The text model of Qwen3.5, which has several gated delta nets to each layer of attention."""

from orchestrator.checkpoints.attention import Attention
from orchestrator.checkpoints.config import Config, count, flag, only
from orchestrator.checkpoints.delta_net import DeltaNet
from orchestrator.checkpoints.layers import LayerSpec, marked_layers
from orchestrator.checkpoints.mlps import Mixture, Mlp

DEFAULTS = {
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
MULTIMODAL_CLASS = "Qwen3_5ForConditionalGeneration"
RENAMED = {r"^(model\.)?(language_model\.)+(model\.)?": "model.", r"^model\.lm_head\.": "lm_head."}
UNUSED = r"(model\.)?(visual|mtp)\."


def options(config: Config) -> dict[str, float]:
    return {"norm_offset": 1.0}


def layers(config: Config) -> list[LayerSpec]:
    return hybrid_layers(config, Mlp.from_config(config))


def hybrid_layers(config: Config, mlp: Mlp | Mixture) -> list[LayerSpec]:
    only(config, "attn_output_gate", True)
    only(config, "output_gate_type", "swish", "silu")
    bias, interval = flag(config, "attention_bias"), count(config, "full_attention_interval")
    attention = Attention.from_config(
        config, partial_rotation=True, qkv_bias=bias, output_bias=bias, qk_norm=True, output_gate=True
    )
    kinds, net = ("linear_attention", "full_attention"), DeltaNet.from_config(config)
    attends = marked_layers(config, "layer_types", kinds, lambda index: (index + 1) % interval == 0)
    return [LayerSpec(attention if marked else net, mlp) for marked in attends]
