"""Experts, delta nets, latent attention and windows in a whole cuda engine, under Triton's interpreter."""

import tracemalloc
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.gpu import models
from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.mlps import Mixture, Router
from orchestrator.errors import UpdateRefused
from tests.backends.test_cuda_kernels import view
from tests.engine.driving import Run, generate, rollout, start
from tests.engine.test_updates import altered
from tests.tiny import read_adapter, read_tensors, tiny_config, tiny_tensors, write_tiny_adapter, write_tiny_model
from tests.up import Up
from workers.backends.cuda import check, interpreter
from workers.backends.cuda.calls.recorder import Addresses, Rows
from workers.backends.cuda.device import open_device
from workers.backends.cuda.launch import Pointer
from workers.backends.cuda.staging import CudaStaging, Offsets
from workers.backends.cuda.step import CudaStep
from workers.backends.cuda.tuning import INTERPRETER_TUNING
from workers.backends.cuda.workspace import Layout
from workers.backends.setup import Setup
from workers.engine import Engine
from workers.model.adapters import group_by_target
from workers.model.numpy_step import NumpyStaging, NumpyStep
from workers.model.routing import choose_experts
from workers.model.trial import trial_batch
from workers.model.weights import Weights, build_weights
from workers.scheduling.pools import Pools

PROMPT = [(7 * index) % 300 for index in range(70)]
FAMILIES = {
    "qwen3_5_moe": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "num_experts": 3},
    "deepseek_v3": {"num_hidden_layers": 1, "first_k_dense_replace": 0, "n_routed_experts": 6},
    "gpt_oss": {"num_hidden_layers": 1, "num_local_experts": 3},
}
SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts_per_tok": 2}


def write_model(folder, kind, seed=0, **more):
    return write_tiny_model(folder, seed, model_type=kind, **SMALL | FAMILIES[kind] | more)


def expected_logprobs(folder, prompt, token_ids, lora=()):
    model = Architecture.from_folder(folder)
    step = NumpyStep(model, prompt + token_ids, group_by_target(dict(lora), model), "float32")
    rows = step.logprobs(build_weights(read_tensors(folder, model), model, NumpyStaging()))
    return rows[len(prompt) - 1 :][np.arange(len(token_ids)), token_ids]


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_group_and_two_adapters_share_steps_and_each_has_the_bits_that_it_has_alone(tmp_path, kind):
    folder, loras = write_model(tmp_path, kind), {"": ()}
    engine = start(folder, kernels="cuda", block_size=4, max_num_batched_tokens=100)
    for lane, rank in (("narrow", 3), ("wide", 20)):
        loras[lane] = read_adapter(write_tiny_adapter(tmp_path / lane, folder, rank, rank), engine.architecture)
        before, stored = engine.backend.device.free_memory(), sum(array.nbytes for _, array in loras[lane])
        engine.assign(lane, engine.lanes[""].weights, engine.load_adapter(loras[lane]), lane, 0, keep_kv=False)
        assert before - engine.backend.device.free_memory() <= engine.bytes_for(stored, is_adapter=True)
    # One adapter has more rows than a task, and the other's prompt is chunked. The group forks inside a block.
    prompts = {"": PROMPT[:14], "wide": PROMPT, "narrow": PROMPT[:18]}
    batch = [rollout(ids, n=2, policy=lane or None, max_tokens=2) for lane, ids in prompts.items()]
    together = Run(engine, *batch).finish()
    for (lane, ids), samples in zip(prompts.items(), together, strict=True):
        for one in samples:
            assert one.logprobs == pytest.approx(expected_logprobs(folder, ids, one.token_ids, loras[lane]), abs=2e-4)
    scoring = rollout(prompts[""] + together[0][1].token_ids, max_tokens=1, prompt_logprobs=0)
    assert generate(engine, scoring)[0].prompt_scores["logprobs"][-2:] == together[0][1].logprobs
    assert generate(engine, batch[2]) == together[2]
    assert engine.stats().prefix_hit_tokens


ROUTERS = [
    Router(5, 5, least_total=None),
    Router(11, 3, choice_bias=True, least_total=0.9),
    Router(18, 4, sigmoid=True, choice_bias=True, num_groups=6, top_groups=2, scale=2.5),
    Router(300, 2),
]


@settings(max_examples=12, derandomize=True, database=None, deadline=None)
@given(seed=st.integers(0, 1000), router=st.sampled_from(ROUTERS))
def test_the_router_breaks_ties_by_id_and_survives_logits_that_are_not_finite(seed, router):
    model = Architecture.from_config(tiny_config(num_hidden_layers=1, hidden_size=8, vocab_size=8))
    model = replace(model, layers=(replace(model.layers[0], mlp=Mixture(router, 1)),))
    layout, device, random = Layout(model, "float32", 16, 70, 1, 70), open_device("cpu"), np.random.default_rng(seed)
    weights, workspace = device.allocate(layout.offsets.size), device.allocate(layout.workspace_bytes)
    step = CudaStep(layout, INTERPRETER_TUNING, Addresses(weights.address, workspace.address, Pools(0)), 128, False)
    arrays, layer, bias = step.arrays, Weights.of(model, layout.offsets.of, None).layers[0], None
    logits = view(arrays["router_logits"], 70, router.num_experts)
    logits[:] = random.integers(-2, 3, logits.shape)
    logits[[0, 1, 2], random.integers(router.num_experts, size=3)] = np.nan, np.inf, -np.inf
    if router.choice_bias:
        bias = view(step.vector(layer["choice_bias"]), router.num_experts)
        bias[:] = 0.37 * random.integers(-1, 2, len(bias))
    view(arrays["batch_counts"], 1)[:] = 70
    step.add_experts(step.hidden, step.hidden, Rows(arrays["router_logits"], step.hidden.height), None, 0, layer)
    device.capture(step.launches[:1])()
    device.mark()()
    experts, shares = choose_experts(router, logits, bias)
    chosen = view(arrays["routed_experts"], 70, router.top_k)
    np.testing.assert_array_equal(chosen[3:], experts[3:])
    assert chosen[:3].tolist() == [list(range(router.top_k))] * 3
    np.testing.assert_allclose(view(arrays["pair_weights"], 70, router.top_k), shares, rtol=1e-5)


def test_routing_is_downloaded_only_on_request_and_an_unused_expert_is_not_read(tmp_path):
    folder = write_model(tmp_path, "deepseek_v3", num_hidden_layers=2, first_k_dense_replace=1)
    engine = start(folder, kernels="cuda")
    weights, batch = engine.lanes[""].weights, trial_batch([9], False, engine._scheduler.cache.sizes)
    with patch.object(engine.backend.device, "queue_download", wraps=engine.backend.device.queue_download) as download:
        plain = engine.backend.run(batch, weights)()
    assert (plain.routed_experts, download.call_count) == (None, 1)
    ((dense, chosen),) = engine.backend.run(batch._replace(returns_routing=True), weights)().routed_experts.tolist()
    assert dense == [-1, -1]
    for matrix in (weights.layers[1]["experts_gate_up"], weights.layers[1]["experts_down"]):
        stack = Pointer(weights.staging.on_device.address + matrix.offset, "float32")
        view(stack, 6, matrix.spec.size // 6)[np.setdiff1d(range(6), chosen)] = np.nan
    assert engine.backend.run(batch, weights)().drawn[0].logprobs == plain.drawn[0].logprobs


def test_a_float32_router_keeps_every_bit_in_a_bfloat16_engine(tmp_path):
    engine, name = (
        start(write_model(tmp_path, "gpt_oss", dtype="bfloat16"), kernels="cuda"),
        "model.layers.0.mlp.router",
    )
    config = SMALL | FAMILIES["gpt_oss"] | {"model_type": "gpt_oss"}
    router = tiny_tensors(**config)[f"{name}.weight"]
    weights = engine.load((tiny_tensors(dtype="bfloat16", **config) | {f"{name}.weight": router}).items())
    staged = Pointer(weights.staging.on_device.address + weights.layers[0]["router"].offset, "float32")
    np.testing.assert_array_equal(view(staged, *router.shape), router)


def test_the_check_at_start_finds_a_router_that_ignores_its_bias(tmp_path, monkeypatch):
    """The reference replays those experts, so the log-probabilities alone would not show it."""
    folder, interpret = (
        write_model(tmp_path, "deepseek_v3", n_routed_experts=3, n_group=1, topk_group=1),
        interpreter._interpret,
    )

    def unbiased(launch):
        fault = {"HAS_CHOICE_BIAS": False} if "HAS_CHOICE_BIAS" in launch.constants else {}
        interpret(launch._replace(constants=launch.constants | fault))

    monkeypatch.setattr(interpreter, "_interpret", unbiased)
    with pytest.raises(check.Mismatch, match="other experts than in float32"):
        check.compare(Setup(models.settings(), Architecture.from_folder(folder), folder, "cpu"))


@pytest.mark.parametrize("pinned", [True, False])
@pytest.mark.parametrize(("kind", "copies"), [("qwen3_moe", 0), ("gpt_oss", 1)])
def test_staging_copies_a_whole_stack_on_the_host_only_to_transpose_it(kind, copies, pinned):
    model = Architecture.from_config(tiny_config(model_type=kind, num_local_experts=64))
    offsets, device = Offsets(model, "float32"), open_device("cpu")
    staging = CudaStaging(device, offsets, (device.pinned if pinned else device.allocate)(offsets.size))
    for spec in (model.layer_weights[0][role] for role in ("experts_gate_up", "experts_down")):
        tensors = {name: np.ones(shape, np.float32) for name, shape in spec.shapes.items()}
        tracemalloc.start()
        staging.matrix(spec, *spec.arranged(tensors, np.concatenate))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < (copies + 0.1) * tensors[spec.name].nbytes


class TightEngine(Engine):
    """Its device holds the weights one and a half times, beside a step's working memory."""

    def __init__(self, settings, base):
        layout = Layout.of(Setup(settings, Architecture.from_folder(base), base, "cpu"))
        interpreter.MEMORY = layout.workspace_bytes + 3 * layout.offsets.size // 2
        super().__init__(settings, base)


def test_a_worker_whose_device_holds_one_copy_tries_updates_and_serves_them(tmp_path):
    folders = [write_model(tmp_path / str(seed), "qwen3_5_moe", seed, moe_intermediate_size=256) for seed in range(3)]
    huge = altered(folders[1], tmp_path / "huge", lambda tensors: tensors["model.norm.weight"].fill(3e38))
    options = {"kernels": "cuda", "no_flower": True, "no_kernel_check": True, "engine": f"{__name__}:TightEngine"}
    with (
        Up(tmp_path, folders[0], **options, num_kv_blocks=16, max_num_seqs=2) as up,
        up.await_ready().client() as client,
    ):
        with pytest.raises(UpdateRefused, match="overflows"):
            client.update_weights(huge, "huge")
        for label, folder in enumerate(folders):
            if label:
                assert [one["outcome"] for one in client.update_weights(folder, str(label))["workers"]] == ["swapped"]
            (one,) = client.generate(PROMPT[:5], max_tokens=1)["samples"]
            assert one["logprobs"] == pytest.approx(expected_logprobs(folder, PROMPT[:5], one["token_ids"]), abs=2e-4)
        # A pin would keep a second copy on the device after the next update.
        with pytest.raises(UpdateRefused, match="there is room for"):
            client.pin("2")
