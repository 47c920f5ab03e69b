"""The one form in which weights are stored, so that equal weights give equal bytes.

Checksums outlive releases: any change to these bytes needs a new store format.
"""

from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path

import numpy as np

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.files import confine, exists, read_json
from orchestrator.checkpoints.shard import safetensors_header
from orchestrator.checkpoints.tensors import Tensors, all_finite, byte_size, raw
from orchestrator.errors import InvalidCheckpoint

_NO_EFFECT_ON_LOGITS = {"eos_token_ids", "max_positions"}
_CONFIG_KEYS = {
    "layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "tied_embeddings": "tie_word_embeddings",
    "qkv_bias": "attention_bias (or use_bias)",
    "bias": "mlp_bias",
}


def canonical_header(tensors: Tensors) -> bytes:
    entries = {name: (tensor.dtype, tensor.shape, byte_size(tensor)) for name, tensor in tensors.items()}
    return safetensors_header(entries, {"format": "pt"})


def canonical_size(tensors: Tensors) -> int:
    return len(canonical_header(tensors)) + sum(map(byte_size, tensors.values()))


def canonical_pieces(source: Path | str, tensors: Tensors, *, check: bool = True) -> Iterator[memoryview]:
    """Yield the tensors as one safetensors file, in pieces of a few megabytes. `check` refuses NaN and infinity.

    Checks go on until the last piece, so the bytes are valid only if the iterator ends without an error.
    """
    yield memoryview(canonical_header(tensors))
    for name, tensor in tensors.items():
        pieces = tensor.pieces()
        for values in pieces:
            if check and not all_finite(values):
                for _ in pieces:  # If a delta has the wrong base, its checksum gives the better explanation.
                    pass
                found = "NaN" if np.isnan(values.astype(np.float32)).any() else "infinity"
                raise InvalidCheckpoint(f"{source}: tensor {name} contains {found}")
            yield raw(values)


def check_config(source: Path, served: Architecture, within: Path | None = None) -> None:
    """Refuse a checkpoint whose config.json, if it has one, computes differently from the served model."""
    if not exists(confine(source, within) / "config.json"):
        return
    given = Architecture.from_config(read_json(source / "config.json", within))
    for (name, theirs, place), (_, ours, _) in zip(_options(given), _options(served), strict=True):
        if theirs != ours and name not in _NO_EFFECT_ON_LOGITS:
            raise InvalidCheckpoint(
                f"{source / 'config.json'} is for another architecture: "
                f"{_CONFIG_KEYS.get(name, name)} is {theirs}{place}, but the served model's is {ours}"
            )


def _options(architecture: Architecture) -> Iterator[tuple[str, object, str]]:
    """Yield each option's name, its value and where it applies. The number of layers comes before their options."""
    for field in fields(architecture):
        value = getattr(architecture, field.name)
        yield field.name, len(value) if field.name == "layers" else value, ""
    for index, layer in enumerate(architecture.layers):
        for block in vars(layer).values():
            yield from ((name, value, f" in layer {index}") for name, value in vars(block).items())
