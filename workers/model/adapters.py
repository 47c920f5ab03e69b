"""A LoRA adapter, and how its tensors are grouped by the matmuls that they change."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from orchestrator.checkpoints.architecture import Architecture
from workers.model import rotary


class LowRank(NamedTuple):
    """One adapted module. The matmul's outputs from `first_output` on gain `b @ (a @ x)`."""

    first_output: int
    """It counts the rows of the weight that `Staging.matrix` was given, so a gate's outputs come before `up`'s."""
    a: np.ndarray
    """[rank, inputs], in float32."""
    b: np.ndarray
    """[the module's outputs, rank], in float32. The adapter's scale is part of it."""


Updates = dict[int, tuple[LowRank, ...]]
"""For each `Matmul.lora_target` that an adapter changes, the adapted modules in the order of their outputs."""


@dataclass(frozen=True, eq=False, slots=True, weakref_slot=True)
class Adapter:
    """A staged adapter. It can be used with any weights of the engine's model."""

    lora_targets: frozenset[int]
    staged: Any
    """Its `Updates`, in the back end's own layout."""


def group_by_target(tensors: Mapping[str, np.ndarray], architecture: Architecture) -> Updates:
    """`tensors` has `lora_A.weight`, `lora_B.weight` and `scale` for each adapted module."""
    updates: Updates = {}
    for target, matmul in enumerate(architecture.lora_targets):
        first_output = 0
        for module in matmul.modules:
            if (scale := tensors.get(f"{module.name}.scale")) is not None:
                a, b = (tensors[f"{module.name}.{half}.weight"] for half in ("lora_A", "lora_B"))
                update = LowRank(first_output, a, rotary.deinterleaved(b * scale, module))
                updates[target] = (*updates.get(target, ()), update)
            first_output += module.outputs
    return updates
