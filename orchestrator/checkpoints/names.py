"""The names that publishers and trainers give to a model's tensors, where they are not transformers 5's own."""

import re
from collections.abc import Collection

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.families import FAMILIES
from orchestrator.checkpoints.weight_specs import ExpertMatmul, Shapes

SINGLE_EXPERT = re.compile(r"\.experts\.\d+\.")
_LAYER = re.compile(r"model\.layers\.(\d{1,6})\.([^.]+)")
_ONLY_IN_PREDICTION_LAYERS = {"eh_proj", "enorm", "hnorm", "shared_head"}


def own_name(name: str, architecture: Architecture) -> str | None:
    """Return the name in a text model's state dict, or `None` for a part of the model that sampling never runs."""
    family = FAMILIES[architecture.model_type]
    for pattern, replacement in getattr(family, "RENAMED", {}).items():
        name = re.sub(pattern, replacement, name)
    return None if hasattr(family, "UNUSED") and re.match(family.UNUSED, name) else name


def in_prediction_layers(names: Collection[str], architecture: Architecture, *, whole: bool) -> list[str]:
    """Return the names that belong to prediction heads which are saved as layers past the last.

    Among a `whole` model's names, such a layer must show what it is. Otherwise a deeper model would be cut short.
    """
    if not hasattr(FAMILIES[architecture.model_type], "PREDICTION_LAYERS"):
        return []
    past = [match for name in names if (match := _LAYER.match(name)) and int(match[1]) >= len(architecture.layers)]
    heads = {match[1] for match in past if not whole or match[2] in _ONLY_IN_PREDICTION_LAYERS}
    return [match.string for match in past if match[1] in heads]


def has_unused_parts(architecture: Architecture) -> bool:
    return any(hasattr(FAMILIES[architecture.model_type], name) for name in ("UNUSED", "PREDICTION_LAYERS"))


def single_experts(architecture: Architecture) -> dict[str, Shapes]:
    """For each fused tensor of experts, return the tensors whose values it has one after another."""
    stacks = (spec for spec in architecture.weights() if isinstance(spec, ExpertMatmul) and not spec.transposed)
    return {stack.name: _parts(stack) for stack in stacks}


def _parts(stack: ExpertMatmul) -> Shapes:
    experts, kinds = stack.name.rpartition(".")[0], ("gate", "up") if stack.gated else ("down",)
    shape = (stack.modules[0].outputs, stack.inputs)
    return {f"{experts}.{index}.{kind}_proj.weight": shape for index in range(stack.count) for kind in kinds}
