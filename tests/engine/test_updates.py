import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save_file

from orchestrator.errors import InvalidCheckpoint, UpdateRefused
from tests.engine.chunks import Sample
from tests.engine.driving import Run, expected_logprobs, generate, load, rollout, start, step, swap
from tests.tiny import write_tiny_model
from workers.backends import host

DOWN = "model.layers.1.mlp.down_proj.weight"


def altered(source, target, change):
    shutil.copytree(source, target)
    tensors = load_file(source / "model.safetensors")
    change(tensors)
    save_file(tensors, target / "model.safetensors")
    return target


@pytest.mark.parametrize("keep_kv", [False, True])
def test_a_warm_prompt_after_an_update_equals_a_cold_start(model_a, model_b, kernels, keep_kv):
    """The embeddings are tied, so this also fails if the output head is left behind."""
    one, engine = rollout(range(50)), start(model_a, kernels=kernels)
    generate(engine, one)
    swap(engine, load(engine, model_b), "0", 1, keep_kv=keep_kv)
    assert generate(engine, one) == generate(start(model_b, kernels=kernels), one)


def test_every_token_has_the_logprob_of_the_version_that_it_names(model_a, model_b, kernels):
    one, engine = rollout(range(20), n=2), start(model_a, kernels=kernels)
    run = Run(engine, one).step(5)
    swap(engine, load(engine, model_b), "b", 1, keep_kv=False)
    for sample in run.finish()[0]:
        assert sample.weight_versions == [
            {"version": "0", "start": 0, "end": 5},
            {"version": "b", "start": 5, "end": 12},
        ]
        expected = expected_logprobs(model_a, one, sample)[:5] + expected_logprobs(model_b, one, sample)[5:]
        assert sample.logprobs == pytest.approx(expected, abs=1e-4)


def test_kept_kv_is_marked_and_never_shared(model_a, model_b):
    one, engine = rollout(range(10), max_tokens=30), start(model_a, block_size=4)
    run = Run(engine, one).step(3)
    swap(engine, load(engine, model_b), "b", 1, keep_kv=True)
    ((sample,),) = run.finish()
    assert sample.weight_versions[1] == {"version": "b", "start": 3, "end": 30, "stale_kv": True}
    assert sample.logprobs[3:] != pytest.approx(expected_logprobs(model_b, one, sample)[3:], abs=1e-2)
    follower = rollout(one.prompt_token_ids + sample.token_ids)
    assert generate(engine, follower)[0].logprobs == generate(start(model_b), follower)[0].logprobs


def test_a_preemption_clears_the_stale_mark(model_a, model_b):
    engine = start(model_a, block_size=4, num_kv_blocks=6)
    one = rollout(range(4), n=2, max_tokens=18)
    run = Run(engine, one).step(2)
    swap(engine, load(engine, model_b), "b", 1, keep_kv=True)
    preempted = run.finish()[0][1]
    assert [span.get("stale_kv", False) for span in preempted.weight_versions] == [False, True, False]
    first = preempted.weight_versions[-1]["start"]
    assert preempted.logprobs[first:] == pytest.approx(expected_logprobs(model_b, one, preempted)[first:], abs=1e-4)


def test_max_version_lag_counts_commits_from_the_first_token(model_a):
    engine = start(model_a, max_num_seqs=3)
    weights = load(engine, model_a)
    run = Run(engine, *(rollout(max_version_lag=lag) for lag in (0, 1, None, 2))).step(2)
    for commit in (1, 2):
        swap(engine, weights, str(commit), commit, keep_kv=False)
        run.step(2)
    endings = [(len(sample.token_ids), sample.finish_reason, sample.stop_reason) for (sample,) in run.finish()]
    assert endings == [(2, "abort", "stale"), (4, "abort", "stale"), (12, "length", None), (12, "length", None)]


def test_a_saved_sample_that_is_too_old_or_too_long_ends_without_a_token(model_a):
    engine = start(model_a, max_model_len=8)
    swap(engine, load(engine, model_a), "5", 5, keep_kv=False)
    step(engine)
    saved = [Sample([1], first_commit=3), Sample([1, 2, 3, 4], first_commit=5), Sample([1], first_commit=4)]
    engine.add("r", rollout(n=3, max_tokens=None, max_version_lag=1), saved)
    endings = [(len(chunk.token_ids), chunk.finish_reason) for chunk in step(engine)["r"]]
    assert endings == [(0, "abort"), (0, "length"), (1, None)]


def test_staging_on_another_thread_changes_no_output(model_a, model_b, kernels):
    one, engine = rollout(max_tokens=40), start(model_a, kernels=kernels)
    with ThreadPoolExecutor(1) as staging:
        staged = [staging.submit(load, engine, model_b) for _ in range(5)]
        assert generate(engine, one) == generate(start(model_a, kernels=kernels), one)
    assert swap(engine, staged[-1].result(), "0", 1, keep_kv=False) is not None
    assert generate(engine, one) == generate(start(model_b, kernels=kernels), one)


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: tensors.pop(DOWN),
        lambda tensors: tensors.update({DOWN: tensors[DOWN][:-1]}),
        lambda tensors: tensors[DOWN].put(7, np.nan),
        lambda tensors: tensors[DOWN].put(7, -np.inf),
    ],
    ids=["missing", "shape", "nan", "infinite"],
)
def test_a_bad_tensor_is_refused_by_name(model_a, model_b, tmp_path, change):
    engine = start(model_a)
    before = generate(engine, rollout())
    with pytest.raises(InvalidCheckpoint, match=DOWN):
        load(engine, altered(model_b, tmp_path / "bad", change))
    assert generate(engine, rollout()) == before


def test_a_cut_file_and_another_architecture_are_refused(model_a, tmp_path):
    engine = start(model_a)
    other = write_tiny_model(tmp_path, model_type="qwen3", tie_word_embeddings=True)
    with pytest.raises(InvalidCheckpoint, match="_norm"):
        load(engine, other)
    (other / "model.safetensors").write_bytes((model_a / "model.safetensors").read_bytes()[:-100])
    with pytest.raises(InvalidCheckpoint, match=r"model\.safetensors"):
        load(engine, other)


def test_staging_is_refused_when_memory_is_short(model_a, kernels, monkeypatch):
    engine = start(model_a, kernels=kernels)
    monkeypatch.setattr(host, "available_memory", lambda: 1 << 20)
    with pytest.raises(UpdateRefused, match="too little memory"):
        load(engine, model_a)


def test_weights_are_rounded_only_when_asked(model_a, tmp_path, kernels):
    def round_matrices(tensors):
        tensors.update({name: value.astype("bfloat16") for name, value in tensors.items() if value.ndim == 2})

    asked = generate(start(model_a, kernels=kernels, dtype="bfloat16"), rollout())
    assert asked == generate(start(altered(model_a, tmp_path / "b", round_matrices), kernels=kernels), rollout())
    assert asked != generate(start(model_a, kernels=kernels), rollout())


def test_sleep_keeps_rollouts(model_a, kernels):
    one, engine = rollout(range(20), n=2), start(model_a, kernels=kernels)
    run = Run(engine, one).step(4)
    engine.release(weights=True, kv_cache=True)
    assert (engine.stats().waiting, engine.stats().kv_blocks_used) == (2, 0)
    with pytest.raises(RuntimeError, match="cannot step"):
        step(engine)
    engine.restore_kv()
    assert swap(engine, load(engine, model_a), "0", 0, keep_kv=True) is None
    for sample in run.finish()[0]:
        assert sample.weight_versions == [{"version": "0", "start": 0, "end": 12}]
        assert sample.logprobs == pytest.approx(expected_logprobs(model_a, one, sample), abs=1e-4)


def test_memory_is_taken_as_it_is_used_and_given_back_in_sleep(tmp_path, kernels):
    def resident_mib():
        return psutil.Process().memory_info().rss / 2**20

    # 8 MiB of weights, and a pool of 512 MiB of which the prompts fill 32.
    folder = write_tiny_model(tmp_path, num_key_value_heads=4, head_dim=1024)
    generate(start(folder, kernels=kernels), rollout())
    before = resident_mib()
    engine = start(folder, kernels=kernels, num_kv_blocks=512)
    assert resident_mib() - before < 128
    Run(engine, *(rollout([index] * 64, max_tokens=1) for index in range(8))).finish()
    awake = resident_mib()
    engine.release(weights=False, kv_cache=True)
    without_kv = resident_mib()
    engine.release(weights=True, kv_cache=True)
    assert awake - without_kv > 28
    assert without_kv - resident_mib() > 7


def test_one_thread_may_free_tensors_while_another_makes_them():
    """In a child, because such a deadlock holds the GIL."""
    code = """
from concurrent.futures import ThreadPoolExecutor
from workers.backends.memory import reserve
from workers.backends.paddle_tensors import as_tensor
with ThreadPoolExecutor(2) as threads:
    print(sum(threads.map(lambda _: sum(as_tensor(reserve((1,))).shape[0] for _ in range(3000)), range(2))))
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2], timeout=60) == b"6000\n"


@pytest.mark.parametrize("keep_kv", [False, True])
def test_the_wait_for_kv_lasts_until_every_interrupted_sample_draws_again(model_a, keep_kv):
    engine = start(model_a, max_num_batched_tokens=16)
    run = Run(engine, rollout(range(40))).step(5)
    swap(engine, load(engine, model_a), "1", 1, keep_kv=keep_kv)
    waits = [run.step().engine.stats().kv_wait_ms for _ in range(5)]
    if keep_kv:
        assert waits == [0] * 5
    else:  # Its 43 tokens take three steps.
        assert 0 < waits[0] < waits[1] < waits[2] == waits[4]
