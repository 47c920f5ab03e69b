"""A full version, as transformers saves a model."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

from more_itertools import constrained_batches

from orchestrator.checkpoints.families import text_model_config
from orchestrator.checkpoints.layout import INDEX_FILE, SINGLE_FILE
from orchestrator.checkpoints.shard import safetensors_header
from orchestrator.checkpoints.tensors import DTYPES
from orchestrator.export.stored import Entry, StoredTensors
from orchestrator.export.streams import File

SHARD_BYTES = 5 * 10**9
"""A larger model is divided into files of at most this size. A tensor that is larger still has a file to itself."""
_CONFIG = "config.json"
_PREDICTION_HEADS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")


def model_files(tensors: StoredTensors, base_files: Mapping[str, str]) -> Iterator[File]:
    """The config comes last, so that transformers cannot load a part of these files."""
    yield from (File.of_text(name, text) for name, text in base_files.items() if name != _CONFIG)
    batches = constrained_batches(tensors.entries.items(), SHARD_BYTES, get_len=lambda one: one[1].size, strict=False)
    shards = list(map(dict, batches))
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else SINGLE_FILE
        header, size = safetensors_header(shard, {"format": "pt"}), sum(entry.size for entry in shard.values())
        yield File(name, len(header) + size, chain([header], tensors.content.take(size)))
        weight_map |= dict.fromkeys(shard, name)
    if len(shards) > 1:
        metadata = {"total_size": sum(entry.size for entry in tensors.entries.values())}
        yield File.of_json(INDEX_FILE, {"metadata": metadata, "weight_map": weight_map})
    yield File.of_json(_CONFIG, _config(json.loads(base_files[_CONFIG]), tensors.entries))


def _config(given: dict[str, Any], entries: Mapping[str, Entry]) -> dict[str, Any]:
    """Make the model's config describe what is exported, which has no vision tower, prediction heads or code."""
    config = text_model_config(given)
    config.pop("auto_map", None)
    config |= {key: 0 for key in _PREDICTION_HEADS if key in config}
    # transformers converts weights to the config's type, and a trainer may have published another than the model's.
    values: Counter[str] = Counter()
    for entry in entries.values():
        values[entry.dtype] += math.prod(entry.shape)
    dtype = DTYPES[values.most_common(1)[0][0]].name
    return config | {"dtype": dtype} | ({"torch_dtype": dtype} if "torch_dtype" in config else {})
