"""A trial in NumPy, for an engine that has no memory to try weights in. It holds one layer at a time."""

from typing import Any

import numpy as np

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.weight_specs import WeightSpec
from workers.model import decoder
from workers.model.adapters import Updates
from workers.model.numpy_step import NumpyStaging, NumpyStep
from workers.model.trial import trial_tokens
from workers.model.weights import NamedTensors, stage


def overflows_on_host(source: NamedTensors, model: Architecture, updates: Updates, dtype: str) -> bool:
    """`dtype` is the engine's compute dtype, whose range may be less than float32's."""
    arriving = stage(source, model, NumpyStaging())
    step = NumpyStep(model, trial_tokens(model.vocab_size), updates, dtype)
    staged: dict[WeightSpec, Any] = {}

    def take(spec: WeightSpec) -> Any:
        while spec not in staged:
            staged.update([next(arriving)])
        return staged.pop(spec)

    with np.errstate(all="ignore"):
        hidden = step.embed(embedding := take(model.embedding))
        for index, layer in enumerate(model.layer_weights):
            hidden = decoder.run_layer(step, hidden, {role: take(spec) for role, spec in layer.items()}, index)
        normed = step.norm(hidden, take(model.final_norm))
        logits = step.linear(normed, embedding if model.tied_embeddings else take(model.head))
    staged.update(arriving)  # A source verifies what it gave only once it is read to its end.
    return not np.isfinite(logits).all()
