"""Random weights and adapters of any architecture, for the check at start, the timing and the benchmarks."""

from collections.abc import Callable, Iterable

import numpy as np

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.weight_specs import ExpertMatmul, Matmul, Norm

Noise = Callable[[tuple[int, ...]], np.ndarray]
"""Gives float32 values of this shape, with a mean of 0 and a deviation of 1."""


def distributions(model: Architecture) -> dict[str, tuple[float, float]]:
    """A mean and a deviation for each tensor, with which every layer keeps its activations near 1."""
    found = {}
    for spec in model.weights():
        for name, shape in spec.shapes.items():
            if isinstance(spec, Matmul) and not name.endswith("bias"):
                found[name] = 0.0, (spec.inputs if isinstance(spec, ExpertMatmul) else shape[-1]) ** -0.5
            elif name.endswith(("A_log", "dt_bias")):  # A state then remembers tens of tokens.
                found[name] = -1.5, 0.5
            else:
                found[name] = 1 - spec.offset if isinstance(spec, Norm) else 0.0, 0.2
    return found


def random_adapter(targets: Iterable[Matmul], rank: int, strength: float, noise: Noise) -> dict[str, np.ndarray]:
    """A stored adapter that moves each of these matmuls' outputs by about `strength`."""
    tensors = {}
    for matmul in targets:
        for name, (*experts, outputs, inputs) in matmul.adaptable.items():
            tensors[f"{name}.lora_A.weight"] = noise((*experts, rank, inputs))
            tensors[f"{name}.lora_B.weight"] = noise((*experts, outputs, rank))
            tensors[f"{name}.scale"] = np.full(1, strength / (rank * inputs) ** 0.5, np.float32)
    return tensors
