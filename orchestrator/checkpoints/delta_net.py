"""The spec of a gated delta net, which keeps a state of fixed size in place of KV."""

from dataclasses import dataclass, replace
from typing import Self

from orchestrator.checkpoints.config import Config, count, refuse
from orchestrator.checkpoints.weight_specs import Matmul, Module, Norm, Vector, WeightSpec

L2_EPSILON = 1e-6
"""A query or a key is divided by the root of its sum of squares and this."""


@dataclass(frozen=True)
class DeltaNet:
    """A row of its `projection` has the queries, keys and values, then `z`, then `b` and `a` for each value head.

    The first three go through a causal convolution and SiLU. Queries and keys are then scaled to length 1, and queries
    by 1 / sqrt(key_dim) too. Each value head has a state S of [key_dim, value_dim], which takes a token like this:

        S *= exp(-exp(A_log) * softplus(a + dt_bias))
        S += outer(key, sigmoid(b) * (value - key @ S))
        result = norm(query @ S) * silu(z)

    Prefill runs this recurrence too, since a chunked algorithm would round differently from decoding.
    """

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    """The convolution reads this many tokens."""

    @classmethod
    def from_config(cls, config: Config) -> Self:
        names = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
        net = cls(*(count(config, f"linear_{name}") for name in names))
        if net.num_value_heads % net.num_key_heads:
            reason = f"{net.num_key_heads} does not divide linear_num_value_heads ({net.num_value_heads})"
            raise refuse("linear_num_key_heads", reason)
        return net

    @property
    def group(self) -> int:
        """The number of neighbouring value heads that share a query and a key."""
        return self.num_value_heads // self.num_key_heads

    @property
    def channels(self) -> int:
        """The width of the convolution."""
        return 2 * self.num_key_heads * self.key_dim + self.num_value_heads * self.value_dim

    @property
    def state_values(self) -> int:
        """A sequence's state has every head's S, and the convolution's last `taps - 1` inputs."""
        return self.num_value_heads * self.key_dim * self.value_dim + (self.taps - 1) * self.channels

    def weights(self, layer: str, norm: Norm) -> dict[str, WeightSpec]:
        name, hidden, heads = f"{layer}.linear_attn", norm.size, self.num_value_heads
        widths = {"qkv": self.channels, "z": heads * self.value_dim, "b": heads, "a": heads}
        modules = tuple(Module(f"{name}.in_proj_{part}", width) for part, width in widths.items())
        return {
            "projection": Matmul(modules, hidden, False, "projected"),
            "convolution": Vector(f"{name}.conv1d.weight", (self.channels, 1, self.taps)),
            "a_log": Vector(f"{name}.A_log", (heads,)),
            "dt_bias": Vector(f"{name}.dt_bias", (heads,)),
            "state_norm": replace(norm, offset=0.0).named(f"{name}.norm", self.value_dim),
            "output": Matmul((Module(f"{name}.out_proj", hidden),), widths["z"], False, "hidden"),
        }
