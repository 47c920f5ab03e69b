"""A stored adapter, as PEFT saves one for transformers 5. This undoes what `checkpoints/adapter.py` does."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from orchestrator.checkpoints.adapter_layout import PeftTarget, peft_targets
from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.layout import ADAPTER_CONFIG, ADAPTER_FILE
from orchestrator.checkpoints.shard import safetensors_header
from orchestrator.checkpoints.tensors import raw
from orchestrator.export.stored import Entry, StoredTensors
from orchestrator.export.streams import File, Piece

_A, _B, _SCALE = ".lora_A.weight", ".lora_B.weight", ".scale"
_LAYER = re.compile(r"model\.layers\.\d+\.")


def adapter_files(tensors: StoredTensors, architecture: Architecture, base_model: str | None) -> Iterator[File]:
    """The config comes last, because it needs the scales, and so that PEFT cannot load a part of these files."""
    ranks = {name.removesuffix(_A): entry.shape[-2] for name, entry in tensors.entries.items() if name.endswith(_A)}
    targets = peft_targets(architecture, ranks)
    halves, scales = dict[str, Entry](), dict[str, np.float32]()
    for name, rank in ranks.items():
        for half, shape in replace(targets[name].pair, rank=rank).shapes.items():
            halves[f"base_model.model.{half}"] = Entry("F32", shape, 4 * math.prod(shape))
    header = safetensors_header(halves, {"format": "pt"})

    def pieces() -> Iterator[Piece]:
        yield header
        for name, entry in tensors.entries.items():
            if name.endswith(_SCALE):
                scales[name.removesuffix(_SCALE)] = np.frombuffer(tensors.content.read(entry.size), np.float32)[0]
            elif name.endswith(_B) and len(entry.shape) == 3:  # PEFT's columns of B go through the experts in turn.
                stack = np.frombuffer(tensors.content.read(entry.size), np.float32).reshape(entry.shape)
                yield from (raw(rows.ravel()) for rows in np.array_split(stack.transpose(1, 2, 0), entry.shape[0]))
            else:
                yield from tensors.content.take(entry.size)

    yield File(ADAPTER_FILE, len(header) + sum(entry.size for entry in halves.values()), pieces())
    alphas = {name: _alpha(scales[name], rank) for name, rank in ranks.items()}
    yield File.of_json(ADAPTER_CONFIG, _lora_config(targets, ranks, alphas) | base_fields(base_model))


def base_fields(base_model: str | None) -> dict[str, str | None]:
    """Return the fields by which PEFT finds a base: a folder's absolute path, or a hub id and perhaps `@revision`."""
    model, revision = base_model, ""
    if base_model and not base_model.startswith("/"):
        model, _, revision = base_model.partition("@")
    return {"base_model_name_or_path": model, "revision": revision or None}


def _alpha(scale: np.float32, rank: int) -> float:
    """Return the shortest number that gives exactly this scale, which is usually the one that the trainer chose."""
    exact = float(scale) * rank
    rounded = (round(exact), *(float(f"{exact:.{digits}g}") for digits in range(1, 10)))
    return next((alpha for alpha in rounded if np.float32(alpha / rank) == scale), exact)


def _lora_config(
    targets: Mapping[str, PeftTarget], ranks: Mapping[str, int], alphas: Mapping[str, float]
) -> dict[str, Any]:
    every = [target.key for target in targets.values()]

    def endings(names: Collection[str]) -> list[str]:
        return _endings({targets[name].key for name in names}, every)

    config: dict[str, Any] = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "bias": "none", "inference_mode": True}
    config["target_modules"] = endings([name for name in ranks if not targets[name].is_parameter])
    config["target_parameters"] = endings([name for name in ranks if targets[name].is_parameter]) or None
    for field, patterns, values in (("r", "rank_pattern", ranks), ("lora_alpha", "alpha_pattern", alphas)):
        usual, *others = (value for value, _ in Counter(values.values()).most_common())
        config[field] = usual
        config[patterns] = {
            re.escape(ending): value
            for value in others
            for ending in endings([name for name in values if values[name] == value])
        }
    return config


def _endings(chosen: set[str], every: Collection[str]) -> list[str]:
    """Return ends of names by which PEFT finds exactly the chosen ones. One end serves all layers, if it can.

    An end has the block's name too, because PEFT may take a bare `down_proj` to mean the experts'.
    """
    partly = {_LAYER.sub("", name) for name in every if name not in chosen}
    return sorted({name if (end := _LAYER.sub("", name)) in partly else end for name in chosen})
