"""The back ends that serve a GPU take drafts too."""

import pytest

from tests.engine.driving import generate, rollout, speculating
from tests.tiny import write_tiny_model

HYBRID = {"model_type": "qwen3_5_moe", "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}


@pytest.mark.parametrize("kernels", ["portable", "cuda"])
def test_a_sample_that_was_drafted_is_the_same(tmp_path, kernels):
    engine = speculating(write_tiny_model(tmp_path, **HYBRID), kernels=kernels, max_num_seqs=16)
    one = rollout(max_tokens=5, presence_penalty=0.5)
    (first,), (second,) = generate(engine, one), generate(engine, one)
    assert first.token_ids == second.token_ids and engine.stats().accepted_tokens > 0
    assert second.logprobs == pytest.approx(first.logprobs, rel=0, abs=1e-4 if kernels == "portable" else 0)
