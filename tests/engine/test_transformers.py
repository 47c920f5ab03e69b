"""Log-probabilities against those that transformers and PEFT gave in float32."""

import json
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.engine.driving import Run, load, load_adapter, rollout, start, swap
from tests.tiny import FAMILY_OPTIONS, write_tiny_adapter, write_tiny_model

REFERENCE = json.loads((Path(__file__).parent / "reference/values.json").read_text())
ADAPTED = json.loads((Path(__file__).parent / "reference/adapters.json").read_text())
INSTRUCT, BASE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"


def download(name):
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))


def check(engine, name):
    check_cases(engine, REFERENCE[name]["cases"])


def check_cases(engine, cases):
    greedy = {"temperature": 0.0, "logprobs": 5}
    rollouts = [
        rollout(case["prompt"], max_tokens=len(case["top_logprobs"]), policy=case.get("lane"), **greedy)
        for case in cases
    ]
    for case, (sample,) in zip(cases, Run(engine, *rollouts).finish(), strict=True):
        assert sample.token_ids == [top[0][0] for top in case["top_logprobs"]]
        assert sample.logprobs == pytest.approx([top[0][1] for top in case["top_logprobs"]], abs=1e-3)
        for ours, theirs in zip(sample.top_logprobs, case["top_logprobs"], strict=True):
            assert {token: dict(ours).get(token) for token, _ in theirs} == pytest.approx(dict(theirs), abs=1e-3)


def test_the_real_model_cold_and_after_an_update(kernels):
    engine = start(download(INSTRUCT), kernels=kernels, num_kv_blocks=32, max_num_batched_tokens=24)
    check(engine, INSTRUCT)
    swap(engine, load(engine, download(BASE)), "1", 1, keep_kv=True)
    check(engine, BASE)


@pytest.mark.parametrize("name", [name for name, entry in REFERENCE.items() if "tiny" in entry])
def test_each_architecture(name, kernels, tmp_path):
    check(start(write_tiny_model(tmp_path, **REFERENCE[name]["tiny"]), kernels=kernels), name)


@pytest.mark.parametrize("name", [INSTRUCT, "ernie4_5", *FAMILY_OPTIONS])
def test_two_adapters_and_the_base_in_one_batch(name, kernels, tmp_path):
    reference = ADAPTED[name]
    base = write_tiny_model(tmp_path / "base", **reference["tiny"]) if "tiny" in reference else download(name)
    engine = start(base, kernels=kernels, num_kv_blocks=32)
    for lane, entry in reference["lanes"].items():
        if lane:
            adapter = load_adapter(engine, write_tiny_adapter(tmp_path / lane, base, **entry["adapter"]))
            engine.assign(lane, engine.lanes[""].weights, adapter, lane, 0, keep_kv=False)
    cases = [case | {"lane": lane or None} for lane, entry in reference["lanes"].items() for case in entry["cases"]]
    check_cases(engine, cases)
    assert engine.stats().peak_running == len(cases)
