"""Weights that overflow are found by a trial, or else cost only the rollouts on which they do."""

import numpy as np
import pytest

from tests.engine.driving import Run, generate, load, load_adapter, rollout, start
from tests.engine.lanes import SIZES
from tests.engine.test_updates import altered
from tests.tiny import (
    OVERFLOWING_TOKEN,
    read_adapter,
    read_tensors,
    write_diverged_adapter,
    write_fragile_adapter,
    write_tiny_adapter,
    write_tiny_model,
)

ENGINES = {
    "cpu": {"kernels": "cpu", "threads": 2},
    "bfloat16": {"kernels": "cpu", "compute": "bfloat16"},
    "portable": {"kernels": "portable"},
    "cuda": {"kernels": "cuda"},
}
SAFE = {"logit_bias": {OVERFLOWING_TOKEN: -100}, "max_tokens": 3}
PREFIX = list(range(10, 19))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = SIZES | {"num_attention_heads": 2, "num_key_value_heads": 1}
    return write_tiny_model(tmp_path_factory.mktemp("model"), model_type="qwen3", **sizes)


@pytest.fixture(params=ENGINES)
def engine(request, model):
    return start(model, block_size=4, **ENGINES[request.param])


def assert_same(engine, ours, theirs):
    tolerance = 1e-4 if type(engine.backend).__name__ == "PortableBackend" else 0
    assert [one.token_ids for one in ours] == [one.token_ids for one in theirs]
    for mine, expected in zip(ours, theirs, strict=True):
        assert mine.logprobs == pytest.approx(expected.logprobs, rel=0, abs=tolerance)


def test_a_trial_finds_overflow_on_the_device_and_on_the_host_and_changes_no_sample(engine, model, tmp_path):
    def scaled(name, factor):
        return altered(model, tmp_path / name, lambda tensors: np.multiply(tensors[name], factor, out=tensors[name]))

    cases = [
        (model, write_tiny_adapter(tmp_path / "sound", model), False),
        (model, write_diverged_adapter(tmp_path / "diverged", model), True),
        (scaled("model.norm.weight", 1e38), None, True),
        # The next norm's squares overflow, which would leave logits that are all zero.
        (scaled("model.layers.1.mlp.down_proj.weight", 1e22), None, True),
    ]
    one = rollout(max_tokens=4)
    alone, run = generate(engine, one), Run(engine, one).step(2)
    for base, adapter, expected in cases:
        assert engine.overflows(load(engine, base), adapter and load_adapter(engine, adapter)) is expected
        shape = engine.architecture
        tensors = read_tensors(base, shape), read_adapter(adapter, shape) if adapter else []
        assert engine.overflows_on_host(*tensors, known_finite=False) is expected
    assert_same(engine, run.finish()[0], alone)


def test_an_overflow_costs_only_its_own_rollouts(engine, model, tmp_path):
    adapter = load_adapter(engine, write_fragile_adapter(tmp_path, model))
    assert engine.overflows(engine.lanes[""].weights, adapter) is False
    engine.assign("p", engine.lanes[""].weights, adapter, "fragile", 1, keep_kv=False)
    healthy = [
        rollout([*PREFIX, 20], policy="p", n=2, **SAFE),
        rollout(PREFIX, max_tokens=3, return_sampling_mask=True),
    ]
    expected = Run(engine, *(one.model_copy(update={"cache_salt": "apart"}) for one in healthy)).finish()
    poisoned = [*PREFIX, OVERFLOWING_TOKEN]
    doomed = [
        rollout(poisoned, policy="p", n=2, logprobs=2, return_sampling_mask=True),
        rollout([*poisoned, 5], policy="p", temperature=0, prompt_logprobs=1),
        rollout([5], policy="p", allowed_token_ids=[OVERFLOWING_TOKEN]),
    ]
    # The first healthy rollout shares the blocks of its prefix with the first doomed one.
    run = Run(engine, *doomed, *healthy)
    samples = run.finish()
    assert sorted(run.overflowed) == ["r0", "r1", "r2"]
    assert [one.token_ids for group in samples[:3] for one in group] == [[], [], [], [OVERFLOWING_TOKEN]]
    for ours, theirs in zip(samples[3:], expected, strict=True):
        assert_same(engine, ours, theirs)
    assert_same(engine, generate(engine, healthy[0]), expected[0])
    assert engine.stats().kv_blocks_used == 0


@pytest.mark.parametrize("name", ["cpu", "bfloat16"])
def test_overflows_in_a_crowded_pool_change_no_other_sample(model, tmp_path, name):
    def serve(**settings):
        engine = start(model, **ENGINES[name] | {"threads": 2}, **settings)
        adapter = load_adapter(engine, write_fragile_adapter(tmp_path, model))
        engine.assign("p", engine.lanes[""].weights, adapter, "fragile", 1, keep_kv=False)
        return engine

    chance, roomy = np.random.default_rng(0), serve()
    tokens = [5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, OVERFLOWING_TOKEN]
    prompts = [PREFIX[: chance.integers(9)] + chance.choice(tokens, 4).tolist() for _ in range(60)]
    rollouts = [
        rollout(prompt, policy="p" if seed % 3 else None, seed=seed, max_tokens=8, allowed_token_ids=tokens)
        for seed, prompt in enumerate(prompts)
    ]
    crowded = serve(block_size=4, num_kv_blocks=20, max_num_batched_tokens=11, max_num_seqs=8)
    run = Run(crowded, *rollouts)
    for index, (one, ours) in enumerate(zip(rollouts, run.finish(), strict=True)):
        assert ours == generate(roomy, one.model_copy(update={"cache_salt": str(index)}))
        is_doomed = bool(one.policy) and ours[0].finish_reason is None
        assert (f"r{index}" in run.overflowed) == is_doomed
        assert not is_doomed or OVERFLOWING_TOKEN in one.prompt_token_ids + ours[0].token_ids
    assert 10 < len(run.overflowed) < 40
