"""A LoRA adapter, and how its tensors are grouped by the decoder's products."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from orchestrator.checkpoints.architecture import Architecture
from workers.model import rotary

SITES_PER_LAYER = 4
QKV, OUTPUT, GATE_UP, DOWN = range(SITES_PER_LAYER)
"""A site is one of the decoder's products. Layer i has the sites `SITES_PER_LAYER * i` plus these. The head is last."""

_MODULES = {
    QKV: ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    OUTPUT: ("self_attn.o_proj",),
    GATE_UP: ("mlp.gate_proj", "mlp.up_proj"),
    DOWN: ("mlp.down_proj",),
}


class LowRank(NamedTuple):
    """One adapted module. The product's outputs from `first_output` on gain `b @ (a @ x)`."""

    first_output: int
    """It counts the rows of the weight that `Staging.matrix` was given, so a gate's outputs come before `up`'s."""
    a: np.ndarray
    """[rank, inputs], in float32."""
    b: np.ndarray
    """[the module's outputs, rank], in float32. The adapter's scale is part of it."""


Updates = dict[int, tuple[LowRank, ...]]
"""The adapted modules of each site that has any, in the order of their outputs."""


@dataclass(frozen=True, eq=False, slots=True, weakref_slot=True)
class Adapter:
    """It suits any weights of the engine's model."""

    sites: frozenset[int]
    staged: Any
    """Its `Updates`, in the back end's own layout."""


def head_site(num_layers: int) -> int:
    return SITES_PER_LAYER * num_layers


def group_by_site(tensors: Mapping[str, np.ndarray], architecture: Architecture) -> Updates:
    """`tensors` has `lora_A.weight`, `lora_B.weight` and `scale` for each adapted module."""
    shapes = architecture.tensor_shapes()

    def low_rank(module: str, first_output: int) -> LowRank:
        b = tensors[f"{module}.lora_B.weight"] * tensors[f"{module}.scale"]
        if architecture.rope_interleaved and module.endswith(("q_proj", "k_proj")):
            b = rotary.pairs_apart(b, architecture.head_dim)
        return LowRank(first_output, tensors[f"{module}.lora_A.weight"], b)

    updates: Updates = {}
    for layer in range(architecture.num_layers):
        for product, names in _MODULES.items():
            site, first_output = SITES_PER_LAYER * layer + product, 0
            for module in (f"model.layers.{layer}.{name}" for name in names):
                if f"{module}.scale" in tensors:
                    updates[site] = (*updates.get(site, ()), low_rank(module, first_output))
                first_output += shapes[f"{module}.weight"][0]
    if "lm_head.scale" in tensors:
        updates[head_site(architecture.num_layers)] = (low_rank("lm_head", 0),)
    return updates
