"""Layer specs, and the weights that each of them has."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from orchestrator.checkpoints.config import Config, count, refuse

Shapes = dict[str, tuple[int, ...]]


class Module(NamedTuple):
    """A linear layer or a norm, under its name in a checkpoint."""

    name: str
    outputs: int
    interleaved_head: int = 0
    """The head size, if the checkpoint puts the two outputs that rotate together side by side. Otherwise it is 0."""


class Norm(Module):
    @property
    def shapes(self) -> Shapes:
        return {f"{self.name}.weight": (self.outputs,)}


class Matmul(NamedTuple):
    """Linear layers that have the same input. They are stacked, and multiplied as one matrix."""

    modules: tuple[Module, ...]
    inputs: int
    bias: bool
    writes: str
    """The name of the activations that it writes. Back ends keep working memory for each name."""
    gated: bool = False
    """Whether its result is `silu(first module) * second module`."""
    lora_target: int = 0
    """Its index in `Architecture.lora_targets`, which the architecture fills in."""

    @property
    def outputs(self) -> int:
        return sum(module.outputs for module in self.modules)

    @property
    def shapes(self) -> Shapes:
        shapes: Shapes = {}
        for name, outputs, _ in self.modules:
            shapes[f"{name}.weight"] = (outputs, self.inputs)
            if self.bias:
                shapes[f"{name}.bias"] = (outputs,)
        return shapes


WeightSpec = Norm | Matmul


@dataclass(frozen=True)
class Attention:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    rotates: bool = True
    """Whether queries and keys get rotary embeddings."""
    rope_interleaved: bool = False
    """Whether dimension 2i rotates with 2i + 1, instead of i with i + head_dim / 2."""

    @classmethod
    def from_config(cls, config: Config, **options: Any) -> Self:
        heads = count(config, "num_attention_heads")
        kv_heads = count(config, "num_key_value_heads", heads)
        if heads % kv_heads:
            raise refuse("num_key_value_heads", f"{kv_heads} does not divide num_attention_heads ({heads})")
        head_dim = count(config, "head_dim", count(config, "hidden_size") // heads)
        if head_dim % 2:
            raise refuse("head_dim", f"{head_dim} is odd, and rotary embeddings need pairs")
        return cls(heads, kv_heads, head_dim, **options)

    @property
    def group(self) -> int:
        """The number of query heads that share a KV head."""
        return self.num_heads // self.num_kv_heads

    def weights(self, name: str, hidden: int) -> dict[str, WeightSpec]:
        queries, keys = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        head = self.head_dim if self.rope_interleaved else 0
        norms = {
            "query_norm": Norm(f"{name}.q_norm", self.head_dim, head),
            "key_norm": Norm(f"{name}.k_norm", self.head_dim, head),
        }
        query, key = Module(f"{name}.q_proj", queries, head), Module(f"{name}.k_proj", keys, head)
        return {
            **(norms if self.qk_norm else {}),
            "qkv": Matmul((query, key, Module(f"{name}.v_proj", keys)), hidden, self.qkv_bias, "qkv"),
            "output": Matmul((Module(f"{name}.o_proj", hidden),), queries, self.output_bias, "hidden"),
        }


@dataclass(frozen=True)
class Mlp:
    intermediate_size: int
    bias: bool = False

    @classmethod
    def from_config(cls, config: Config, *, bias: bool = False) -> Self:
        if config.get("hidden_act", "silu") not in ("silu", "swish"):
            raise refuse("hidden_act", f"{config['hidden_act']!r} is not supported (only silu)")
        return cls(count(config, "intermediate_size"), bias)

    def weights(self, name: str, hidden: int) -> dict[str, WeightSpec]:
        inner = self.intermediate_size
        gate, up = Module(f"{name}.gate_proj", inner), Module(f"{name}.up_proj", inner)
        return {
            "gate_up": Matmul((gate, up), hidden, self.bias, "gated", gated=True),
            "down": Matmul((Module(f"{name}.down_proj", hidden),), inner, self.bias, "hidden"),
        }


@dataclass(frozen=True)
class LayerSpec:
    attention: Attention
    mlp: Mlp

    def weights(self, name: str, hidden: int) -> dict[str, WeightSpec]:
        """Return the layer's weights by their roles in the decoder. Stored checksums depend on this order."""
        return {
            "attention_norm": Norm(f"{name}.input_layernorm", hidden),
            "mlp_norm": Norm(f"{name}.post_attention_layernorm", hidden),
            **self.attention.weights(f"{name}.self_attn", hidden),
            **self.mlp.weights(f"{name}.mlp", hidden),
        }


def uniform_layers(config: Config, attention: Attention, mlp: Mlp) -> list[LayerSpec]:
    """Return the layers of a model whose layers are all alike, and refuse a config that gives any of them a window."""
    layers, unwindowed = count(config, "num_hidden_layers"), config.get("max_window_layers")
    check_full_attention(config, has_window_layers=not isinstance(unwindowed, int) or unwindowed < layers)
    return [LayerSpec(attention, mlp)] * layers


def check_full_attention(config: Config, *, has_window_layers: bool) -> None:
    """`has_window_layers` says whether `use_sliding_window` would apply to any layer, by the family's rule."""
    layer_types = config.get("layer_types")
    if isinstance(layer_types, list):
        for layer_type in layer_types:
            if layer_type != "full_attention":
                raise refuse("layer_types", f"{layer_type!r} is not supported (only full_attention)")
    elif has_window_layers and config.get("use_sliding_window") and config.get("sliding_window") is not None:
        raise refuse("use_sliding_window", "is not supported")
