"""The specs of attention: over keys and values, or over a latent that stands for both."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from orchestrator.checkpoints.config import Config, count, flag, number, refuse
from orchestrator.checkpoints.rope import rope_parameters, yarn_gain
from orchestrator.checkpoints.weight_specs import HeadMatmul, Matmul, Module, Norm, Order, Vector, WeightSpec

_LATENT_EPSILON = 1e-6
"""transformers gives latent attention's own norms this, whatever the config says."""


@dataclass(frozen=True)
class Attention:
    """A row of its `qkv` has the output gates if there are any, then the queries, the keys and the values."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    rotates: bool = True
    """Whether queries and keys get rotary embeddings."""
    unrotated: int = 0
    """How many dimensions at the end of each head they leave out."""
    rope_interleaved: bool = False
    """Whether the checkpoint rotates dimension 2i with 2i + 1. The kernels rotate i with i + rotary_dim / 2."""
    scale: float | None = None
    """What scores are multiplied by, if not by 1 / sqrt(head_dim)."""
    window: int | None = None
    """A query sees this many positions at most, its own included."""
    sinks: bool = False
    """Whether each head has one more score, which joins the softmax unscaled and has no value."""
    output_gate: bool = False
    """Whether each attended value is multiplied by the sigmoid of a gate."""

    @classmethod
    def from_config(cls, config: Config, *, partial_rotation: bool = False, **options: Any) -> Self:
        heads = count(config, "num_attention_heads")
        kv_heads = count(config, "num_key_value_heads", heads)
        if heads % kv_heads:
            raise refuse("num_key_value_heads", f"{kv_heads} does not divide num_attention_heads ({heads})")
        head_dim = count(config, "head_dim", count(config, "hidden_size") // heads)
        if head_dim % 2:
            raise refuse("head_dim", f"{head_dim} is odd, and rotary embeddings need pairs")
        return cls(heads, kv_heads, head_dim, unrotated=_unrotated(config, head_dim, partial_rotation), **options)

    @property
    def group(self) -> int:
        """The number of query heads that share a KV head."""
        return self.num_heads // self.num_kv_heads

    @property
    def rotary_dim(self) -> int:
        return self.head_dim - self.unrotated

    @property
    def score_scale(self) -> float:
        return self.scale or 1 / math.sqrt(self.head_dim)

    def weights(self, layer: str, norm: Norm) -> dict[str, WeightSpec]:
        """`norm` is the model's norm of a hidden state, under any name."""
        name, hidden, size = f"{layer}.self_attn", norm.size, self.head_dim
        queries, keys = self.num_heads * size, self.num_kv_heads * size

        def heads(starts: range) -> Order:
            whole = ((*self._rotary(start), range(start + self.rotary_dim, start + size)) for start in starts)
            return tuple(part for head in whole for part in head if part)

        def order(outputs: int) -> Order:
            return heads(range(0, outputs, size)) if self.rope_interleaved else ()

        query = Module(f"{name}.q_proj", queries, order(queries))
        if self.output_gate:  # The checkpoint has each head's gate after its query.
            gates = tuple(range(start, start + size) for start in range(size, 2 * queries, 2 * size))
            query = Module(query.name, 2 * queries, gates + heads(range(0, 2 * queries, 2 * size)))
        modules = (query, Module(f"{name}.k_proj", keys, order(keys)), Module(f"{name}.v_proj", keys))
        head_norm = replace(norm, order=order(size))
        norms = {f"{role}_norm": head_norm.named(f"{name}.{role[0]}_norm", size) for role in ("query", "key")}
        return {
            **(norms if self.qk_norm else {}),
            **({"sinks": Vector(f"{name}.sinks", (self.num_heads,))} if self.sinks else {}),
            "qkv": Matmul(modules, hidden, self.qkv_bias, "qkv"),
            "output": Matmul((Module(f"{name}.o_proj", hidden),), queries, self.output_bias, "hidden"),
        }

    def _rotary(self, start: int) -> Order:
        """Queries and keys meet only in dot products, so reordering both alike changes nothing."""
        end = start + self.rotary_dim
        return (range(start, end, 2), range(start + 1, end, 2)) if self.rope_interleaved else (range(start, end),)


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Attention):
    """It is computed as attention with one KV head, whose key is also its value: a rotated part, then the latent.

    So `unrotated` is the size of the latent. `HeadMatmul` takes queries to that head's space and brings results back.
    """

    query_rank: int | None
    key_dim: int
    """The part of a head's query and key that does not rotate, as the checkpoint has it."""
    value_dim: int

    @classmethod
    def of(cls, config: Config) -> Self:
        heads, bias = count(config, "num_attention_heads"), flag(config, "attention_bias")
        rotary, latent, key = (count(config, key) for key in ("qk_rope_head_dim", "kv_lora_rank", "qk_nope_head_dim"))
        for name, size in (("qk_rope_head_dim", rotary), ("kv_lora_rank", latent)):
            if size % 2:
                raise refuse(name, f"{size} is odd, which is not supported")
        _unrotated(config, rotary, supported=False)
        rope = rope_parameters(config)
        scales_scores = rope["rope_type"] != "default" and rope.get("mscale_all_dim")
        gain = yarn_gain(number(rope, "factor"), number(rope, "mscale_all_dim")) if scales_scores else 1
        return cls(
            heads,
            1,
            rotary + latent,
            qkv_bias=bias,
            output_bias=bias,
            unrotated=latent,
            rope_interleaved=flag(config, "rope_interleave"),
            scale=gain**2 / math.sqrt(key + rotary),
            query_rank=None if config["q_lora_rank"] is None else count(config, "q_lora_rank"),
            key_dim=key,
            value_dim=count(config, "v_head_dim"),
        )

    def weights(self, layer: str, norm: Norm) -> dict[str, WeightSpec]:
        name, hidden, own_norm = f"{layer}.self_attn", norm.size, replace(norm, epsilon=_LATENT_EPSILON)
        heads, rotary, latent, key = self.num_heads, self.rotary_dim, self.unrotated, self.key_dim

        def module(short_name: str, count: int, unrotated: int) -> tuple[Module]:
            """The checkpoint has the rotated part of each head last."""
            size = unrotated + rotary
            parts = ((*self._rotary(at + unrotated), range(at, at + unrotated)) for at in range(0, count * size, size))
            return (Module(f"{name}.{short_name}", count * size, tuple(part for head in parts for part in head)),)

        def half(outputs: int, inputs: int, writes: str, *, for_keys: bool) -> HeadMatmul:
            sizes = partial(HeadMatmul, key_dim=key, value_dim=self.value_dim, rotary_dim=rotary, latent_dim=latent)
            return sizes((Module(f"{name}.kv_b_proj", outputs),), inputs, False, writes, count=heads, for_keys=for_keys)

        weights: dict[str, WeightSpec] = {}
        if rank := self.query_rank:
            weights["query_down"] = Matmul((Module(f"{name}.q_a_proj", rank),), hidden, self.qkv_bias, "query_latent")
            weights["query_norm"] = own_norm.named(f"{name}.q_a_layernorm", rank)
        return weights | {
            "query": Matmul(module("q_b_proj" if rank else "q_proj", heads, key), rank or hidden, False, "queries"),
            "latent": Matmul(module("kv_a_proj_with_mqa", 1, latent), hidden, self.qkv_bias, "latent"),
            "latent_norm": own_norm.named(f"{name}.kv_a_layernorm", latent),
            "keys_up": half(self.head_dim, rotary + key, "qkv", for_keys=True),
            "values_up": half(self.value_dim, self.head_dim, "head_values", for_keys=False),
            "output": Matmul((Module(f"{name}.o_proj", hidden),), heads * self.value_dim, self.output_bias, "hidden"),
        }


def _unrotated(config: Config, head_dim: int, supported: bool) -> int:
    factor = number(rope_parameters(config), "partial_rotary_factor", 1)
    rotated = int(head_dim * factor)
    if factor != 1 and not supported:
        raise refuse("partial_rotary_factor", f"{factor!r} is not supported for this model_type (only 1)")
    if rotated % 2 or not 0 < rotated <= head_dim:
        raise refuse("partial_rotary_factor", f"{factor!r} must leave an even number of a head's {head_dim} dimensions")
    return head_dim - rotated
