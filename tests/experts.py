"""The experts that a tiny model chooses, by the decoder in NumPy."""

from functools import cache

import numpy as np

from orchestrator.checkpoints.architecture import Architecture
from tests.tiny import read_tensors
from workers.model.numpy_step import NumpyStaging, NumpyStep
from workers.model.weights import build_weights


@cache
def _model(folder):
    architecture = Architecture.from_folder(folder)
    return architecture, build_weights(read_tensors(folder, architecture), architecture, NumpyStaging())


def chosen(folder, token_ids):
    """Return [tokens - 1, layers, k], with -1 for a dense layer."""
    architecture, weights = _model(folder)
    step = NumpyStep(architecture, list(token_ids), {}, "float32")
    step.logprobs(weights)
    experts = np.full((len(token_ids), *architecture.expert_shape[:2]), -1)
    for layer, found in step.routed_experts.items():
        experts[:, layer] = found
    return experts[:-1]


def expected_rows(folders, prompt, sample, start=0):
    """A row is from the version that drew the next token, and the prompt's from the first. `folders` is by label."""
    ids, rows = [*prompt, *sample["token_ids"]], []
    for span in sample["weight_versions"]:
        rows += chosen(folders[span["version"]], ids)[len(rows) : len(prompt) + span["end"] - 1].tolist()
    return rows[start:]
