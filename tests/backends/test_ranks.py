"""Tensor parallelism changes no bit."""

import gc
from collections import defaultdict
from functools import cache
from unittest.mock import patch

import numpy as np
import pytest

from benchmarks.gpu.models import CONFIGS
from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.families import FAMILIES
from orchestrator.checkpoints.tensors import PIECE
from orchestrator.errors import InvalidCheckpoint, StartupError
from tests.backends import test_patching as patching
from tests.engine.driving import Run, generate, load, load_adapter, rollout, speculating, start, swap
from tests.engine.lanes import LANES, SIZES, Lanes
from tests.store.runs import Run as StoreRun
from tests.tiny import read_tensors, write_diverged_adapter, write_tiny_adapter, write_tiny_model
from workers.backends.ranks import backend, processes
from workers.model.share import Share

PROMPT = [(7 * index) % 300 for index in range(37)]


@pytest.fixture(scope="module", autouse=True)
def ranks_are_used_again():
    """A rank takes seconds to import its kernels, so each new engine opens its back ends in the same processes."""
    with patch.object(backend, "Processes", cache(processes.Processes)):
        yield
    gc.collect()


class FullRun(Run):
    """Its result also has what samples leave out of their comparison."""

    def finish(self):
        step_columns, experts = self.engine.step_columns, defaultdict(list)

        def noting_experts():
            output = step_columns()
            for row, key in enumerate(output.samples if output.experts is not None else ()):
                experts[key] += [output.experts[row].tolist(), np.asarray(output.prompt_experts.get(row)).tolist()]
            return output

        with patch.object(self.engine, "step_columns", noting_experts):
            samples = super().finish()
        assert bool(experts) == self.rollouts[0].return_routed_experts and samples[0][0].prompt_scores
        return [samples, samples[0][0].prompt_scores, experts]


def served(model, update, adapter, prompt, tokens, **settings):
    """Serve a group with scores, an adapter, drafts and constraints, before and after an update and a sleep."""
    engine = speculating(model, max_num_seqs=16, max_num_batched_tokens=24, **settings)
    engine.assign("adapted", engine.lanes[""].weights, load_adapter(engine, adapter), "a", 0, keep_kv=False)
    common = {"max_tokens": tokens, "logprobs": 3, "return_routed_experts": engine.architecture.router is not None}
    group = rollout(prompt, n=2, prompt_logprobs=1, **common)
    adapted = rollout(prompt[:5], policy="adapted", allowed_token_ids=[3, 150, 299], presence_penalty=0.5, **common)
    found = FullRun(engine, group, adapted).finish()
    found.append(generate(engine, adapted))
    assert engine.stats().accepted_tokens > 0

    engine.release(weights=True, kv_cache=True)
    engine.restore_kv()
    engine.unassign("adapted")
    swap(engine, staged := load(engine, update), "1", 1, keep_kv=False)
    assert engine.overflows(staged, None) is False
    return [*found, generate(engine, rollout(prompt[:5], max_tokens=2))]


def assert_equal_bits(folder, config, sizes, prompt=PROMPT, tokens=8, **settings):
    models = [write_tiny_model(folder / f"model {seed}", seed, **config) for seed in (0, 1)]
    adapter = write_tiny_adapter(folder / "adapter", models[0])
    expected = served(*models, adapter, prompt, tokens, **settings)
    for ranks in sizes:
        assert served(*models, adapter, prompt, tokens, tensor_parallel_size=ranks, **settings) == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_has_equal_bits_on_one_two_and_three_ranks(tmp_path, family):
    assert_equal_bits(tmp_path, {"model_type": family}, (2, 3), threads=1)


@pytest.mark.parametrize(
    "config",
    [
        SIZES | {"model_type": "qwen2", "num_attention_heads": 5, "num_key_value_heads": 5},
        SIZES | {"model_type": "gpt_oss", "intermediate_size": 41, "num_key_value_heads": 1},
        {"model_type": "qwen3_5_moe", "linear_num_key_heads": 1, "linear_value_head_dim": 13},
        {"model_type": "deepseek_v3", "v_head_dim": 11},
        {"hidden_size": 800, "intermediate_size": 777, "vocab_size": 1001, "head_dim": 16, "tie_word_embeddings": True},
    ],
    ids=["five heads", "one KV head", "one key head", "latent", "wide"],
)
def test_sizes_that_the_ranks_do_not_divide_keep_their_bits_in_bfloat16(tmp_path, config):
    assert_equal_bits(tmp_path, config, (2, 3), threads=4, compute="bfloat16")


@pytest.mark.parametrize(
    ("config", "ranks"),
    [
        ({"model_type": "gpt_oss", "num_hidden_layers": 1, "tie_word_embeddings": True, "dtype": "bfloat16"}, 3),
        ({"model_type": "qwen3_5", "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}, 2),
        ({"model_type": "deepseek_v3", "num_hidden_layers": 1, "first_k_dense_replace": 0}, 3),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else value,
)
def test_the_cuda_kernels_have_equal_bits_on_several_ranks(tmp_path, config, ranks):
    assert_equal_bits(tmp_path, config, [ranks], PROMPT[:9], 3, kernels="cuda")


def test_pins_and_uneven_adapters_share_a_step_on_several_ranks(tmp_path):
    lanes, rollouts = Lanes(tmp_path), [rollout(PROMPT, policy=lane or None) for lane in LANES]
    assert Run(lanes.start(tensor_parallel_size=3), *rollouts).finish() == Run(lanes.start(), *rollouts).finish()


@pytest.mark.parametrize(
    ("config", "kernels"),
    [
        *(({"model_type": family}, "cpu") for family in patching.FAMILIES),
        ({"hidden_size": 72, "vocab_size": PIECE // 72 + 100, "tie_word_embeddings": True}, "cpu"),
        ({"model_type": "gpt_oss", "num_hidden_layers": 1}, "cuda"),
    ],
    ids=str,
)
def test_ranks_patch_their_shares_to_the_bits_of_a_whole_load(tmp_path, config, kernels):
    run, one = StoreRun(tmp_path, **config), rollout(max_tokens=2, logprobs=5)
    engine, base = patching.start(run, tensor_parallel_size=3, kernels=kernels)
    for seed in range(2):
        run.step(patching.nudged(run.tensors, seed))
    swap(engine, patching.patched(engine, run, base), "0", 0, keep_kv=False)
    assert generate(engine, one) == generate(patching.start(run, kernels=kernels)[0], one)


def held_keys(engine):
    """How many bases and adapters each rank has."""
    return engine.backend.processes.ask("count_held")


def test_a_version_that_is_damaged_or_overflows_is_noticed_and_the_ranks_keep_nothing_of_it(tmp_path, model_a):
    def damaged():
        yield from read_tensors(model_a, engine.architecture)
        raise InvalidCheckpoint("the checksum is wrong")

    engine = start(model_a, tensor_parallel_size=2)
    gc.collect()
    expected, held = generate(engine, rollout()), held_keys(engine)
    with pytest.raises(InvalidCheckpoint, match="checksum"):
        engine.load(damaged())
    adapter = load_adapter(engine, write_diverged_adapter(tmp_path, model_a))
    assert engine.overflows(engine.lanes[""].weights, adapter) is True
    assert held_keys(engine) == [count + 1 for count in held]
    del adapter
    assert (generate(engine, rollout()), held_keys(engine)) == (expected, held)


@pytest.mark.parametrize("ranks", [2, 3, 8])
@pytest.mark.parametrize("name", CONFIGS)
def test_a_rank_of_a_real_model_holds_little_more_than_an_even_share(name, ranks):
    model = Architecture.from_config(CONFIGS[name])
    whole = sum(spec.size for spec in model.weights())
    sizes = [sum(spec.size for spec in Share.of(model, rank, ranks).weights()) for rank in range(ranks)]
    assert whole <= sum(sizes) and max(sizes) < 1.1 * whole / ranks


@pytest.mark.parametrize(
    ("config", "settings", "reason"),
    [
        ({}, {"tensor_parallel_size": 5}, "--tensor-parallel-size 5 is more than the model's 4 heads"),
        ({"intermediate_size": 2}, {"tensor_parallel_size": 3}, "more than the model's 2 outputs in a matrix"),
        ({}, {"tensor_parallel_size": 2, "kernels": "portable"}, "--kernels portable has no tensor parallelism"),
        ({}, {"tensor_parallel_size": 2, "weights_memory": 1000}, "--weights-memory 1000 is too small"),
    ],
)
def test_a_size_that_cannot_work_is_refused_with_the_reason(tmp_path, config, settings, reason):
    with pytest.raises(StartupError, match=reason):
        start(write_tiny_model(tmp_path, **config), **settings)


def test_there_must_be_a_gpu_for_each_rank(model_a, monkeypatch):
    monkeypatch.setattr("workers.backends.table.count_gpus", lambda: (2, "Paddle sees 2 GPUs"))
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with pytest.raises(StartupError, match="needs as many GPUs from gpu:1 on: Paddle sees 2 GPUs"):
        start(model_a, tensor_parallel_size=2, device="gpu:1")
