"""Several policies in one engine: every sequence is computed by the base and the adapter of its own lane."""

import weakref

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from orchestrator.errors import InvalidCheckpoint, StartupError
from orchestrator.settings import EngineSettings
from tests.engine.driving import Run, generate, load, load_adapter, rollout, start
from tests.engine.lanes import LANES, Lanes
from tests.tiny import save_adapter, tiny_adapter
from workers.engine import Engine

PROMPT = [(7 * index) % 300 for index in range(70)]


@pytest.fixture(scope="module")
def lanes(tmp_path_factory):
    return Lanes(tmp_path_factory.mktemp("lanes"))


def of(lane, prompt=PROMPT, **fields):
    return rollout(prompt, policy=lane or None, **fields)


def test_each_lane_draws_and_scores_with_its_own_weights(lanes, kernels):
    engine = lanes.start(kernels=kernels, max_num_batched_tokens=200)
    batch = [of(lane, n=2, max_tokens=5, logprobs=len(lane), prompt_logprobs=0) for lane in LANES]
    for lane, group in zip(LANES, Run(engine, *batch).finish(), strict=True):
        assert group[0].prompt_scores["version"] == f"v-{lane}"
        scores = group[0].prompt_scores["logprobs"][1:]
        assert scores == pytest.approx(lanes.expected(lane, PROMPT[:1], PROMPT[1:]), abs=2e-4)
        for sample in group:
            assert sample.logprobs == pytest.approx(lanes.expected(lane, PROMPT, sample.token_ids), abs=2e-4)
            assert {span["version"] for span in sample.weight_versions} == {f"v-{lane}"}
            assert all(len(top) == len(lane) for top in sample.top_logprobs)


def test_no_cached_block_crosses_from_one_set_of_weights_to_another(lanes, kernels):
    engine = lanes.start(kernels=kernels)

    def shared_tokens(lane, weights_of=None):
        before = engine.stats().prefix_hit_tokens
        (sample,) = generate(engine, of(lane, max_tokens=2))
        assert sample.logprobs == pytest.approx(lanes.expected(weights_of or lane, PROMPT, sample.token_ids), abs=2e-4)
        return engine.stats().prefix_hit_tokens - before

    assert [shared_tokens(lane) for lane in LANES] == [0] * len(LANES)
    assert [shared_tokens(lane) for lane in LANES] == [64] * len(LANES)
    weights, uneven = load(engine, lanes.bases["a"]), load_adapter(engine, lanes.adapters["uneven"])
    engine.assign("all", weights, uneven, "next", 1, keep_kv=True)
    engine.unassign("b")
    engine.assign("b", weights, uneven, "afresh", 0, keep_kv=False)
    assert [shared_tokens(lane, "uneven") for lane in ("all", "b")] == [0, 0]
    assert [shared_tokens(lane) for lane in ("", "pin", "b-uneven")] == [64] * 3


@pytest.mark.parametrize("keep_kv", [False, True])
def test_changing_one_lane_leaves_the_others_alone(lanes, keep_kv):
    batch = [of(lane, n=2, max_version_lag=0) for lane in ("", "pin", "b", "all")] + [of("all", seed=2)]
    expected = Run(lanes.start(), *batch).finish()
    engine = lanes.start()
    going = Run(engine, *batch).step(4)
    engine.assign("all", load(engine, lanes.bases["b"]), None, "next", 1, keep_kv=keep_kv)
    assert engine.stats().running == (9 if keep_kv else 6)
    *others, stale, (moved,) = going.finish()
    assert others == expected[:3]
    assert [(sample.finish_reason, sample.stop_reason) for sample in stale] == [("abort", "stale")] * 2
    spans = [(span["version"], span.get("stale_kv", False)) for span in moved.weight_versions]
    assert spans == [("v-all", False), ("next", keep_kv)]
    if not keep_kv:
        assert moved.logprobs[4:] == pytest.approx(lanes.expected("b", PROMPT, moved.token_ids)[4:], abs=2e-4)


rollouts = st.builds(
    of,
    lane=st.sampled_from(list(LANES)),
    prompt=st.integers(1, 70).map(lambda length: PROMPT[:length]),
    n=st.integers(1, 4),
    seed=st.integers(0, 2**63 - 1),
    max_tokens=st.integers(1, 30),
    logprobs=st.sampled_from([0, 3]),
    prompt_logprobs=st.sampled_from([None, None, None, 1]),
)


@pytest.mark.parametrize("compute", ["float32", "bfloat16"])
def test_bits_do_not_depend_on_the_other_lanes_of_a_batch(lanes, compute):
    single, preemptions, overlapped = lanes.start(compute=compute, threads=1, max_num_seqs=1), [], []

    @settings(max_examples=6, derandomize=True, database=None, deadline=None)
    @given(
        batch=st.lists(rollouts, min_size=2, max_size=7),
        blocks=st.sampled_from([26, 500]),
        budget=st.sampled_from([17, 512]),
        threads=st.integers(1, 3),
    )
    @example(
        batch=[of(lane, [1, 2, 3], n=2, max_tokens=30) for lane in ("uneven", "", "all", "pin")],
        blocks=26,
        budget=17,
        threads=2,
    )
    def check(batch, blocks, budget, threads):
        sizes = {"block_size": 4, "num_kv_blocks": blocks, "max_num_batched_tokens": budget}
        going = Run(engine := lanes.start(compute=compute, threads=threads, **sizes), *batch)
        while engine.has_work:
            overlapped.append(going.step().engine._stepper.overlapped)
        assert going.samples() == [generate(single, one) for one in batch]
        preemptions.append(engine.stats().preemptions)

    check()
    assert any(preemptions)
    assert any(len(step.passes[0].batch.adapters) > 1 for step in overlapped if step)


def test_a_second_base_joins_under_overlap_scheduling(lanes):
    engine, first, second = lanes.start(threads=2, max_num_batched_tokens=16), of("b", [1, 2]), of("all", [3])
    expected = [generate(engine, one) for one in (first, second)]
    going = Run(engine, first).step(3)
    going.add(second)
    assert len(going.step().engine._stepper.overlapped.passes) == 2
    engine.unassign("pin")  # This rolls back the overlapped step.
    assert going.finish() == expected


def test_a_lane_holds_its_weights_until_it_goes_or_the_engine_sleeps(lanes, kernels):
    engine = start(lanes.bases["a"], kernels=kernels)
    with pytest.raises(ValueError, match="has not been assigned"):
        engine.add("early", rollout(), lane="all")
    expected = generate(lanes.assign(engine), of("b-uneven"))
    going = Run(engine, of("b-uneven")).step(3)
    with pytest.raises(ValueError, match="while it has rollouts"):
        engine.unassign("b-uneven")
    held = [weakref.ref(part) for part in engine.unassign("b")[:1] + engine.unassign("uneven")[:2]]
    assert all(part() for part in held)
    engine.release(weights=True, kv_cache=False)
    assert not any(part() for part in held)
    lanes.assign(engine)
    assert going.finish()[0][0].token_ids == expected[0].token_ids


def test_an_adapter_that_overflows_once_it_is_scaled_is_refused(lanes, tmp_path):
    config, tensors = tiny_adapter(lanes.bases["a"], lora_alpha=1e30)
    save_adapter(tmp_path, config, {name: tensor * 1e20 for name, tensor in tensors.items()})
    with pytest.raises(InvalidCheckpoint, match="infinite once it is scaled"):
        load_adapter(start(lanes.bases["a"]), tmp_path)


def test_the_budget_for_weights(model_a, kernels, monkeypatch):
    monkeypatch.setattr("workers.backends.host.available_memory", lambda: 20_000_000)
    default, asked = (
        Engine(EngineSettings(device="cpu", kernels=kernels, weights_memory=size), model_a)
        for size in (None, 16_000_000)
    )
    assert (
        10 * default.bytes_for((model_a / "model.safetensors").stat().st_size, is_adapter=False)
        < default.weights_memory
    )
    assert default.weights_memory < asked.weights_memory == 16_000_000
    assert asked.stats().kv_blocks_total < default.stats().kv_blocks_total / 4
    for size, message in ((1000, "too small: two copies of the weights"), (30_000_000, "too little memory")):
        with pytest.raises(StartupError, match=message):
            start(model_a, kernels=kernels, weights_memory=size)


def test_of_several_bases_that_are_dropped_only_one_stays_mapped_for_the_next_update(model_a):
    engine = start(model_a)
    dropped = [load(engine, model_a) for _ in range(3)]
    newest = load(engine, model_a)
    dropped.clear()
    arena = newest.staging._arena
    assert sum(map(len, arena._spare)) == arena._size
