"""How a sample is computed does not change it, also when its model has a window or a recurrent state."""

import numpy as np
import pytest

from orchestrator.checkpoints.architecture import Architecture
from tests.engine.driving import Run, rollout, start
from tests.tiny import read_tensors, write_tiny_model
from workers.model.numpy_step import NumpyStaging, NumpyStep
from workers.model.weights import build_weights

SHARED = [(7 * index) % 300 for index in range(90)]


@pytest.fixture(scope="module", params=["qwen3_5_moe", "gpt_oss", "mistral"])
def folder(request, tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), model_type=request.param)


def test_samples_are_the_models(folder):
    model = Architecture.from_folder(folder)
    weights = build_weights(read_tensors(folder, model), model, NumpyStaging())
    engine = start(folder, kernels="portable", block_size=4, num_kv_blocks=20, max_num_batched_tokens=9)
    batch = [rollout(SHARED[:length], n=3, max_tokens=14) for length in (22, 3, 41, 24)]
    assert engine.overflows(engine.lanes[""].weights, None) is False
    for one, samples in zip(batch, Run(engine, *batch).finish(), strict=True):
        for sample in samples:
            rows = NumpyStep(model, one.prompt_token_ids + sample.token_ids, {}, "float32").logprobs(weights)
            expected = rows[len(one.prompt_token_ids) - 1 :][np.arange(14), sample.token_ids]
            assert sample.logprobs == pytest.approx(expected, abs=2e-4)
    assert engine.stats().preemptions and engine.stats().prefix_hit_tokens
