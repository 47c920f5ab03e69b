"""A LoRA adapter, and how its tensors are grouped by the matmuls that they change."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.weight_specs import LowRank

Updates = dict[int, tuple[LowRank, ...]]
"""For each `Matmul.lora_target` that an adapter changes, the adapted modules in the order of their outputs."""
MOST_MODULES = 4
"""No matmul has more modules than this."""


@dataclass(frozen=True, eq=False, slots=True, weakref_slot=True)
class Adapter:
    """A staged adapter. It can be used with any weights of the engine's model."""

    lora_targets: frozenset[int]
    staged: Any
    """Its `Updates`, in the back end's own layout."""


def group_by_target(tensors: Mapping[str, np.ndarray], architecture: Architecture) -> Updates:
    """`tensors` has `lora_A.weight`, `lora_B.weight` and `scale` for each adapted name in a `Matmul.adaptable`."""
    found = {matmul.lora_target: tuple(matmul.low_ranks(tensors)) for matmul in architecture.lora_targets}
    return {target: modules for target, modules in found.items() if modules}


def most_growth(architecture: Architecture) -> float:
    """How many times as many values `group_by_target` may give as it takes. Stacks repeat parts of an adapter."""
    stored: dict[str, int] = {}
    staged: dict[str, int] = {}
    for matmul in architecture.lora_targets:
        for name, (*experts, outputs, inputs) in matmul.adaptable.items() if matmul.count else ():
            stored[name] = math.prod(experts) * (outputs + inputs)
            staged[name] = staged.get(name, 0) + matmul.count * (matmul.outputs + len(matmul.modules) * matmul.inputs)
    return max([1, *(staged[name] / stored[name] for name in stored)])
