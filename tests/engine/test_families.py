"""Mixtures, hybrids and windows against transformers, and proof that the reference values notice each part."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.attention import Attention
from orchestrator.checkpoints.mlps import Mixture
from tests.engine.driving import rollout, start
from tests.engine.test_routed_experts import Worker
from tests.engine.test_transformers import check_cases
from tests.published import write_published_model
from tests.tiny import read_tensors
from workers.model import numpy_step
from workers.model.numpy_step import NumpyStaging, NumpyStep
from workers.model.routing import choose_experts
from workers.model.weights import build_weights

_SAVED = json.loads((Path(__file__).parent / "reference/families.json").read_text())
REFERENCE = {name: entry for name, entry in _SAVED.items() if "cases" in entry}
TOLERANCE = 1e-3


def as_words(by_layer):
    """Spell each layer's experts as the reference does. transformers promises no order among a token's."""
    return {
        str(layer): " ".join("".join(f"{expert:x}" for expert in sorted(row)) for row in rows.tolist())
        for layer, rows in by_layer
        if rows.max() >= 0
    }


class Model:
    """A reference model in NumPy, whose parts a test may break."""

    def __init__(self, name, folder):
        write_published_model(folder, **REFERENCE[name]["published"])
        self.architecture, self.cases = Architecture.from_folder(folder), REFERENCE[name]["cases"]
        self.tensors = dict(read_tensors(folder, self.architecture))

    def compare(self, step_class=NumpyStep):
        """Return the largest gap in log-probability, and whether all the experts are the same."""
        weights, gaps, same = build_weights(self.tensors.items(), self.architecture, NumpyStaging()), [], []
        for case in self.cases:
            prompt, tops = case["prompt"], case["top_logprobs"]
            step = step_class(self.architecture, prompt + [top[0][0] for top in tops[:-1]], {}, "float32")
            rows = step.logprobs(weights)[len(prompt) - 1 :]
            gaps += [abs(row[token] - value) for row, top in zip(rows, tops, strict=True) for token, value in top]
            same.append(as_words(step.routed_experts.items()) == case["experts"])
        return max(gaps), all(same)

    def assert_noticed(self, step_class=NumpyStep):
        assert self.compare(step_class)[0] > 10 * TOLERANCE

    def change(self, part, kind, change):
        layers = [
            replace(layer, **{part: change(spec)}) if isinstance(spec := getattr(layer, part), kind) else layer
            for layer in self.architecture.layers
        ]
        self.architecture = replace(self.architecture, layers=tuple(layers))


@pytest.mark.parametrize("name", REFERENCE)
def test_the_decoder_in_numpy(name, tmp_path):
    gap, has_same_experts = Model(name, tmp_path).compare()
    assert gap < TOLERANCE and has_same_experts


@pytest.mark.parametrize("name", REFERENCE)
def test_the_engine(name, kernels, tmp_path):
    folder, cases = write_published_model(tmp_path, **REFERENCE[name]["published"]), REFERENCE[name]["cases"]
    engine = start(folder, kernels=kernels, max_num_seqs=4, max_num_batched_tokens=24, num_kv_blocks=32)
    if engine.architecture.router:
        asked = {"temperature": 0.0, "max_tokens": len(cases[0]["top_logprobs"]), "return_routed_experts": True}
        worker = Worker(engine, *(rollout(case["prompt"], **asked) for case in cases)).step()
        for index, case in enumerate(cases):
            rows = np.array(worker.samples(index)[0]["routed_experts"])
            assert as_words(enumerate(rows.swapaxes(0, 1))) == case["experts"]
    check_cases(engine, cases)


@pytest.mark.parametrize(
    ("name", "broken"),
    [
        ("qwen3_moe", {"least_total": None}),
        ("qwen3_moe", {"top_k": 2}),
        ("qwen3_moe", {"sigmoid": True}),
        ("qwen3_moe-not-renormalised", {"least_total": 0.0}),
        ("qwen3_5_moe", {"least_total": None}),
        ("granitemoe", {"least_total": None}),
        ("gpt_oss", {"least_total": None}),
        ("ernie4_5_moe", {"sigmoid": True}),
        ("ernie4_5_moe-floored", {"least_total": 0.0}),
        ("glm4_moe", {"sigmoid": False}),
        ("glm4_moe", {"top_groups": 3}),
        ("glm4_moe-plain", {"least_total": 0.0}),
        ("deepseek_v3", {"top_groups": 3}),
        ("deepseek_v3", {"scale": 1.0}),
        ("glm4_moe_lite", {"least_total": None}),
    ],
    ids=str,
)
def test_each_rule_of_a_router_matters(name, broken, tmp_path):
    model = Model(name, tmp_path)
    model.change("mlp", Mixture, lambda mixture: replace(mixture, router=replace(mixture.router, **broken)))
    model.assert_noticed()


@pytest.mark.parametrize("name", ["ernie4_5_moe", "glm4_moe", "deepseek_v3"])
def test_it_matters_that_a_choice_bias_does_not_weight_the_experts(name, tmp_path, monkeypatch):
    def weighted_with_bias(router, logits, bias):
        experts, scores = choose_experts(replace(router, least_total=None, scale=1.0), logits, bias)
        keys = scores + bias[experts]
        return experts, keys / keys.sum(1, keepdims=True) * router.scale

    monkeypatch.setattr(numpy_step, "choose_experts", weighted_with_bias)
    Model(name, tmp_path).assert_noticed()


@pytest.mark.parametrize("broken", [{"limit": 1e9}, {"alpha": 1.0}], ids=str)
def test_the_clamp_matters(broken, tmp_path):
    model = Model("gpt_oss", tmp_path)
    model.change("mlp", Mixture, lambda mixture: replace(mixture, clamp=mixture.clamp._replace(**broken)))
    model.assert_noticed()


@pytest.mark.parametrize("more", [-1, 1])
@pytest.mark.parametrize("name", [name for name in REFERENCE if name.startswith(("gpt", "mis")) or "window" in name])
def test_one_position_of_a_window_matters(name, more, tmp_path):
    model = Model(name, tmp_path)
    model.change("attention", Attention, lambda spec: replace(spec, window=spec.window and spec.window + more))
    model.assert_noticed()


@pytest.mark.parametrize(
    ("name", "broken"),
    [
        ("granitemoe", {"scale": None}),
        ("qwen3_5", {"unrotated": 0}),
        ("glm4_moe", {"unrotated": 0}),
        ("ernie4_5_moe", {"rope_interleaved": False}),
        ("deepseek_v3", {"rope_interleaved": False}),
        ("deepseek_v3-ragged", {"rope_interleaved": True}),
        ("deepseek_v3-yarn", {"scale": 20**-0.5}),
    ],
    ids=str,
)
def test_each_option_of_attention_matters(name, broken, tmp_path):
    model = Model(name, tmp_path)
    model.change("attention", Attention, lambda spec: replace(spec, **broken))
    model.assert_noticed()


@pytest.mark.parametrize(
    ("name", "field"),
    [("granitemoe", field) for field in ("embedding_multiplier", "residual_multiplier", "logits_scaling")]
    + [("qwen3_moe", "norm_offset")],
)
def test_each_scale_of_a_model_matters(name, field, tmp_path):
    model = Model(name, tmp_path)
    model.architecture = replace(model.architecture, **{field: 1.0})
    model.assert_noticed()


@pytest.mark.parametrize("name", [name for name in REFERENCE if "-" not in name] + ["deepseek_v3-yarn"])
def test_every_tensor_matters(name, tmp_path):
    """That covers each bias, gate, sink, norm and shared expert."""
    model = Model(name, tmp_path)
    whole, model.cases = model.tensors, model.cases[:1]
    for kind in {tensor.split(".", 3)[3] for tensor in whole if tensor.startswith("model.layers.")}:
        model.tensors = {key: value * 0 if key.endswith(f".{kind}") else value for key, value in whole.items()}
        assert model.compare()[0] > 10 * TOLERANCE, kind


@pytest.mark.parametrize("place", [24, 48, 64, 70])
@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_a_state_that_is_lost_between_chunks_matters(name, place, tmp_path):
    class Forgetful(NumpyStep):
        def recur(self, projected, index, layer):
            chunks = [chunk for chunk in np.split(projected, [place]) if len(chunk)]
            return np.concatenate([NumpyStep.recur(self, chunk, index, layer) for chunk in chunks])

    Model(name, tmp_path).assert_noticed(Forgetful)
