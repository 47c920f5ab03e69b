import shutil

import pytest

from orchestrator import cgroups
from orchestrator.errors import StartupError
from orchestrator.settings import EngineSettings
from tests.engine.driving import Run, expected_logprobs, generate, load, rollout, start, step
from tests.tiny import write_tiny_model
from workers.backends import host
from workers.engine import Engine


def test_dropping_ends_only_that_rollout_and_frees_its_id(model_a):
    engine = start(model_a, max_num_seqs=3, threads=1)
    engine.add("r1", rollout(n=2))
    engine.add("r10", rollout(n=2))
    step(engine)
    for rollout_id in ("r1", "r1", "unknown"):
        engine.drop(rollout_id)
    assert list(step(engine)) == ["r10"]
    engine.add("r1", rollout())
    assert list(step(engine)) == ["r10", "r1"]
    engine.drop("r1")
    engine.drop("r10")
    assert (engine.has_work, step(engine), engine.stats().kv_blocks_used) == (False, {}, 0)


def test_prompt_ids_are_scored_as_sent_without_a_tokenizer(model_a, tmp_path, kernels):
    shutil.copytree(model_a, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("tokenizer*"))
    one = rollout([258, 0, 131, 1, 119, 100])
    (sample,) = generate(start(tmp_path, kernels=kernels), one)
    assert sample.logprobs == pytest.approx(expected_logprobs(model_a, one, sample), abs=1e-4)


def test_a_sample_may_fill_the_whole_pool(model_a, kernels):
    engine = start(model_a, kernels=kernels, block_size=4, num_kv_blocks=5)
    assert engine.max_model_len == 20
    samples = generate(engine, rollout(n=3, max_tokens=None))
    assert [(len(sample.token_ids), sample.finish_reason) for sample in samples] == [(15, "length")] * 3


def test_stats_count_sequences_and_tokens(model_a):
    engine = start(model_a, max_num_seqs=2, num_kv_blocks=10)
    Run(engine, rollout(range(20), n=3)).step(2)
    assert engine.stats() == (2, 1, 2, 0, 3, 10, 40, 20, 4, 0, 0, False, 0)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"device": "gpu:99"}, "no device gpu:99"),
        ({"device": "gpu", "kernels": "cpu"}, "--kernels cpu cannot run"),
        ({"max_model_len": 513}, "more than the model's 512"),
        ({"max_model_len": 33, "num_kv_blocks": 2}, "too small for --max-model-len 33"),
        ({"block_size": 1, "num_kv_blocks": 1}, "too small for a prompt"),
        ({"num_kv_blocks": 10**12}, "too little memory"),
    ],
)
def test_impossible_settings_get_a_one_line_cause(model_a, settings, cause):
    with pytest.raises(StartupError, match=cause) as raised:
        Engine(EngineSettings(**settings), model_a)
    assert "\n" not in str(raised.value)


def test_the_default_pool_shrinks_with_memory(model_a, monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: 1_000_000)
    engine = Engine(EngineSettings(device="cpu"), model_a)
    assert engine.max_model_len == 16 * engine.stats().kv_blocks_total < 512
    monkeypatch.setattr(host, "available_memory", lambda: 500_000)
    with pytest.raises(StartupError, match="too little memory"):
        Engine(EngineSettings(device="cpu"), model_a)


def test_workers_that_share_a_machine_divide_the_default_pool(model_a, monkeypatch):
    def blocks(**settings):
        return Engine(EngineSettings(device="cpu", **settings), model_a).stats().kv_blocks_total

    monkeypatch.setattr(host, "available_memory", lambda: 10_000_000)
    assert blocks(memory_share=1 / 3) == blocks() // 3
    assert blocks(memory_share=1 / 3, num_kv_blocks=200) == 200


@pytest.mark.parametrize(("cores", "workers", "threads"), [(3, 3, 1), (8, 3, 2), (2, 4, 1), (98, 49, 2), (5, 1, 5)])
def test_workers_that_share_a_machine_divide_its_cores(monkeypatch, cores, workers, threads):
    monkeypatch.setattr(host, "usable_cores", lambda: cores)
    assert host.default_threads(1 / workers) == threads


def test_the_weights_are_paddle_tensors_in_the_checkpoints_type(tmp_path):
    weights = load(start(write_tiny_model(tmp_path, dtype="bfloat16")), tmp_path)
    assert str(weights.layers[0]["down"].panels.dtype) == "paddle.bfloat16"


CGROUPS = {
    "v2": {
        "membership": "0::/outer/inner",
        "outer/inner/memory.max": "max",
        "outer/inner/cpu.max": "max 100000",
        "outer/memory.max": "1000",
        "outer/memory.current": "700",
        "outer/memory.stat": "anon 500\ninactive_file 150\nactive_file 50",
        "outer/cpu.max": "50000 100000",
    },
    "v1": {
        "membership": "5:memory:/hidden\n4:cpu,cpuacct:/hidden",
        "memory/memory.limit_in_bytes": "1000",
        "memory/memory.usage_in_bytes": "700",
        "memory/memory.stat": "total_inactive_file 200",
        "cpu,cpuacct/cpu.cfs_quota_us": "50000",
        "cpu,cpuacct/cpu.cfs_period_us": "100000",
    },
}


@pytest.mark.parametrize("files", CGROUPS.values(), ids=CGROUPS)
def test_container_limits_are_respected(files, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cgroups, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
    assert (host.available_memory(), host.usable_cores()) == (500, 1)
