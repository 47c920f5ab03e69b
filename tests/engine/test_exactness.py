"""On the cpu back end a sample's bits depend on its seed and the weights, and on nothing else."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.chunks import assemble
from tests.engine.driving import Run, generate, rollout, start, step
from tests.tiny import write_tiny_model

SHARED = [(7 * index) % 300 for index in range(90)]

rollouts = st.builds(
    rollout,
    prompt=st.builds(
        lambda length, tail: SHARED[:length] + tail,
        st.integers(0, 90),
        st.lists(st.integers(0, 299), min_size=1, max_size=4),
    ),
    n=st.integers(1, 6),
    seed=st.integers(0, 2**63 - 1),
    max_tokens=st.integers(1, 30),
    temperature=st.sampled_from([1.0, 0.6, 0.0]),
    top_p=st.sampled_from([1.0, 0.8]),
    repetition_penalty=st.sampled_from([1.0, 1.3]),
    logprobs=st.sampled_from([0, 3]),
)


@pytest.fixture(scope="module")
def ragged(tmp_path_factory):
    """No size is a multiple of a vector's."""
    sizes = {"hidden_size": 70, "intermediate_size": 101, "head_dim": 22, "num_attention_heads": 6}
    return write_tiny_model(tmp_path_factory.mktemp("ragged"), dtype="bfloat16", model_type="qwen3", **sizes)


@pytest.mark.parametrize("compute", ["float32", "bfloat16"])
@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(
    batch=st.lists(rollouts, min_size=1, max_size=6),
    block_size=st.sampled_from([1, 3, 16, 20, 64]),
    pool_tokens=st.sampled_from([128, 200, 4000]),
    budget=st.sampled_from([3, 17, 512]),
    slots=st.sampled_from([2, 7, 64]),
    threads=st.integers(1, 5),
)
def test_bits_do_not_depend_on_scheduling_or_threads(
    ragged, compute, batch, block_size, pool_tokens, budget, slots, threads
):
    alone = [generate(start(ragged, compute=compute, threads=1, max_num_seqs=1), one) for one in batch]
    engine = start(
        ragged,
        compute=compute,
        block_size=block_size,
        num_kv_blocks=pool_tokens // block_size + 1,
        max_num_batched_tokens=budget,
        max_num_seqs=slots,
        threads=threads,
    )
    assert Run(engine, *batch).finish() == alone
    assert Run(engine, *reversed(batch)).finish() == alone[::-1]


def test_a_starved_pool_gives_the_results_of_a_roomy_one(model_a, kernels):
    batch = [rollout(SHARED[index : index + 10], n=3, seed=index, max_tokens=20) for index in range(3)]
    roomy = start(model_a, kernels=kernels, block_size=4)
    starved = start(model_a, kernels=kernels, block_size=4, num_kv_blocks=12, max_num_seqs=4)
    for expected, group in zip(Run(roomy, *batch).finish(), Run(starved, *batch).finish(), strict=True):
        for theirs, ours in zip(expected, group, strict=True):
            assert ours.token_ids == theirs.token_ids
            assert ours.logprobs == pytest.approx(theirs.logprobs, rel=0, abs=0 if kernels == "cpu" else 1e-4)
    assert roomy.stats().preemptions == 0 < starved.stats().preemptions
    assert (starved.stats().peak_running, starved.stats().kv_blocks_used) == (4, 0)


@pytest.mark.parametrize("steps", [1, 4, 9])
def test_another_engine_continues_a_rollout_exactly(model_a, steps):
    penalties = {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.2}
    one = rollout(n=5, max_tokens=20, min_tokens=6, stop_token_ids=list(range(60)), stop=["a", "t"], **penalties)
    whole = generate(start(model_a), one)
    begun = Run(start(model_a, max_num_seqs=3), one).step(steps)
    second = start(model_a)
    second.add("r0", one, begun.samples()[0])
    chunks = begun.chunks["r0"]
    while second.has_work:
        chunks += step(second)["r0"]
    assert assemble(one.n, chunks) == whole
