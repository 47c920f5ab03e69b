"""The cpu back end against the portable one."""

import os
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.backends.sampler_cases import assert_drawn_as_defined, sampler_cases
from tests.engine.driving import Run, generate, load, load_adapter, rollout, start, swap
from tests.tiny import write_tiny_adapter, write_tiny_model
from workers.backends import memory
from workers.backends.cpu import program, sampler, target
from workers.backends.cpu.step import CpuStep, add_draws
from workers.model import decoder
from workers.model.draws import Drawn


@settings(max_examples=25, derandomize=True, database=None, deadline=None)
@given(
    kind=st.sampled_from(["llama", "qwen2", "qwen3", "ernie4_5"]),
    dtype=st.sampled_from(["float32", "bfloat16", "float16"]),
    hidden=st.integers(3, 100),
    inner=st.integers(1, 100),
    vocab=st.integers(3, 1200),
    kv_heads=st.integers(1, 3),
    group=st.sampled_from([1, 2, 3, 7, 13, 67]),
    head_dim=st.sampled_from([2, 10, 64, 70, 128]),
    block_size=st.sampled_from([1, 5, 16, 40]),
    length=st.sampled_from([1, 14, 150]),
    flag=st.booleans(),
)
def test_any_shape(
    tmp_path_factory, kind, dtype, hidden, inner, vocab, kv_heads, group, head_dim, block_size, length, flag
):
    folder = write_tiny_model(
        tmp_path_factory.mktemp("shape"),
        dtype=dtype,
        model_type=kind,
        hidden_size=hidden,
        intermediate_size=inner,
        vocab_size=vocab,
        num_key_value_heads=kv_heads,
        num_attention_heads=kv_heads * group,
        head_dim=head_dim,
        **dict.fromkeys(["tie_word_embeddings", "attention_bias", "mlp_bias", "use_bias"], flag),
    )
    prompts = [[(5 * index + first) % vocab for index in range(length + first)] for first in (0, 1)]
    batch = [rollout(prompt, n=2, max_tokens=3, logprobs=3) for prompt in prompts]
    ours, theirs = (
        Run(start(folder, kernels=kernels, block_size=block_size), *batch).finish() for kernels in ("cpu", "portable")
    )
    for mine, expected in zip(ours[0] + ours[1], theirs[0] + theirs[1], strict=True):
        assert mine.token_ids == expected.token_ids
        assert mine.logprobs == pytest.approx(expected.logprobs, abs=2e-4)

    # bfloat16 may draw other tokens, so it is compared on the best log-probability after each prompt.
    rough = Run(start(folder, compute="bfloat16", block_size=block_size), *batch).finish()
    for mine, expected in zip(rough, theirs, strict=True):
        assert mine[0].top_logprobs[0][0][1] == pytest.approx(expected[0].top_logprobs[0][0][1], abs=0.1)


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(case=sampler_cases(masks=True, constraints=True))
def test_the_sampler(case):
    logits, draws = case
    scratch, jobs = np.zeros(sampler.scratch_floats(logits.shape[1]), np.float32), program.Program()
    results = add_draws(jobs, draws, logits.ctypes.data, 0, logits.shape[1])
    program.ThreadTeam(1).start(jobs, scratch.ctypes.data, scratch.nbytes)()
    assert_drawn_as_defined(Drawn.from_pairs(*results), logits, draws)


NARROWER = [
    (name, features)
    for lanes, name, features in [(8, "haswell", "+avx,+avx2,+fma,+f16c"), (4, "x86-64", "+sse2")]
    if target.X86 and lanes < target.LANES
]


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("name", "features"), NARROWER)
def test_narrower_vectors(name, features):
    narrow = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    chosen = "any_shape or sampler or matmul or qwen3_5_moe-cpu or deepseek_v3-cpu or gpt_oss-cpu"
    tests = [__file__, *map(Path(__file__).with_name, ["test_cpu_matmul.py", "test_families.py"]), "-k", chosen]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests]
    child = subprocess.run(command, env=os.environ | narrow, capture_output=True, text=True, check=False)
    assert "10 passed" in child.stdout, child.stdout + child.stderr


def test_a_second_process_finds_the_compiled_kernels_and_keeps_its_logger_and_signals():
    program.ThreadTeam(1)
    code = """
import logging, signal
signal.signal(signal.SIGTERM, lambda *_: print("terminated"))
from workers.backends.cpu.backend import program
print(len(program.compiled().stats.cache_hits), logging.root.handlers)
signal.raise_signal(signal.SIGTERM)
"""
    output = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2], text=True)
    assert output == "1 []\nterminated\n"


def test_a_replayed_step_follows_new_weights_a_new_pool_and_a_growing_table(model_a, model_b, monkeypatch):
    def run():
        engine = start(model_a, block_size=1)
        going = Run(engine, rollout(n=2, max_tokens=90)).step(70)
        swap(engine, load(engine, model_b), "1", 1, keep_kv=True)
        going.step(10)
        engine.release(weights=False, kv_cache=True)
        engine.restore_kv()
        return going.finish()

    built, embed = [], CpuStep.embed
    monkeypatch.setattr(CpuStep, "embed", lambda *arguments: built.append(1) or embed(*arguments))
    replayed = run()
    assert len(built) < 15
    monkeypatch.setattr(CpuStep, "layers", decoder.run_layers)
    assert replayed == run()


def test_a_recorded_step_does_not_keep_old_weights_alive(model_a, model_b):
    engine = start(model_a)
    generate(engine, rollout())
    old = weakref.ref(swap(engine, load(engine, model_b), "1", 1, keep_kv=False))
    assert old() is None


def test_each_base_replays_its_own_pass_whichever_adapter_its_rows_have(model_a, model_b, tmp_path, monkeypatch):
    engine = start(model_a, threads=1)
    other, ranks = load(engine, model_b), {"first": 4, "second": 4, "wider": 20}
    for seed, (lane, rank) in enumerate(ranks.items()):
        adapter = load_adapter(engine, write_tiny_adapter(tmp_path / lane, model_a, seed, rank))
        engine.assign(lane, other, adapter, "0", 0, keep_kv=False)

    def run():
        return [Run(engine, rollout([5]), rollout([5], policy=lane)).finish() for lane in ranks]

    run()  # The working tensors grow to their sizes, which drops the recordings.
    engine.backend.workspace.recordings.clear()
    built, embed = [], CpuStep.embed
    monkeypatch.setattr(CpuStep, "embed", lambda *arguments: built.append(1) or embed(*arguments))
    replayed = run()
    assert len(built) == 3, "each base is recorded once, and one of them again for the higher rank"
    monkeypatch.setattr(CpuStep, "layers", decoder.run_layers)
    assert replayed == run()


def test_a_full_update_after_an_adapter_still_stages_into_used_memory(model_a, model_b, tmp_path, monkeypatch):
    engine = start(model_a)
    swap(engine, load(engine, model_b), "1", 1, keep_kv=False)
    load_adapter(engine, write_tiny_adapter(tmp_path, model_a))
    sizes, new_mapping = [], memory._new_mapping
    monkeypatch.setattr(memory, "_new_mapping", lambda size: sizes.append(size) or new_mapping(size))
    staged = [load(engine, model_a)]
    assert not sizes
    staged.append(load(engine, model_a))
    assert sizes, "a third copy needs new memory"
