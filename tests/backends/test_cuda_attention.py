"""However attention's work is divided into tasks and tiles, a query has the same bits."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.gpu.models import CONFIGS
from orchestrator.checkpoints.architecture import Architecture
from tests.backends.test_cuda_kernels import view
from workers.backends.cuda.attention import plan_attention
from workers.backends.cuda.bench import Bench
from workers.backends.cuda.device import open_device
from workers.backends.cuda.step import CudaStep, Rows
from workers.backends.cuda.tuning import INTERPRETER_TUNING, Tiling, Tuning
from workers.backends.cuda.workspace import Layout
from workers.model.batch import Batch

BLOCK = 16
QWEN3_8B = Layout(Architecture.from_config(CONFIGS["Qwen3-8B"]), "bfloat16", BLOCK, 4096, 256, 40_960)
H100 = Tuning.for_gpu(90, 132)


def batch_of(*sequences, shared_blocks=0):
    """Each sequence is its cached tokens and its new ones. All start with the same `shared_blocks`."""
    cached, counts = np.array(sequences).T
    blocks = -(-(cached + counts) // BLOCK)
    starts = blocks.cumsum() - blocks
    tables = np.concatenate(
        [np.arange(size) + at * (np.arange(size) >= shared_blocks) for at, size in zip(starts, blocks, strict=True)]
    )
    positions = np.concatenate([np.arange(first, first + count) for first, count in sequences])
    return Batch(positions, positions, tables, starts.repeat(counts), np.append(0, counts.cumsum()), ())


@pytest.mark.parametrize("tail", [1, 2, 16, 17, 128])
@pytest.mark.parametrize("others", [[], [(0, 3000)], [(3000, 1)] * 200], ids=["alone", "prefill", "decoding"])
def test_a_short_tail_over_a_long_context_has_a_task_for_each_split(tail, others):
    plan = plan_attention(batch_of((32_000, tail), *others), QWEN3_8B, H100)
    ours = plan["tasks"][plan["tasks"][:, 0] < 4 * tail]
    assert len(ours) == 63 * -(-4 * tail // 64)
    assert set(ours[:, 3] - ours[:, 2]) == {1}


def test_prefills_get_the_large_tile_only_if_they_fill_the_device():
    def bounds(*sequences):
        return plan_attention(batch_of(*sequences), QWEN3_8B, H100)["task_bounds"].tolist()

    assert bounds((0, 512)) == [0, 32, 32]
    assert bounds((0, 512), (0, 512), (100, 1)) == [0, 1, 33]
    assert bounds((8000, 4000)) == [0, 0, 125]


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(
    sequences=st.lists(
        st.tuples(st.integers(0, 36_000), st.sampled_from([1, 1, 2, 17, 40, 300, 600])), min_size=1, max_size=6
    ),
    shared=st.sampled_from([0, 40, 2000]),
)
def test_the_tasks_cover_each_split_of_each_query_once_and_fit(sequences, shared):
    batch = batch_of(*sequences, shared_blocks=shared)
    plan = plan_attention(batch, QWEN3_8B, H100)
    covered, written = np.zeros((4 * len(batch.positions), 72), int), []
    for index, (first, count, first_split, end_split) in enumerate(plan["tasks"].tolist()):
        assert 0 < count <= (64 if index < plan["task_bounds"][1] else 128)
        covered[first : first + count, first_split:end_split] += 1
        queries = np.arange(first, first + count)
        written.append((plan["first_partials"][queries // 4] + first_split) * 4 + queries % 4)
        # The kernel reads as far as its last query sees.
        seen = np.minimum(batch.positions[queries // 4], 512 * end_split - 1)
        assert seen.max() == seen[-1]
    assert (covered[np.arange(72) * 512 <= batch.positions.repeat(4)[:, None]] == 1).all()
    assert np.array_equal(np.sort(np.concatenate(written)), np.arange(4 * plan["first_partials"][-1]))
    assert plan["first_partials"][-1] <= QWEN3_8B.max_partials
    assert plan["tasks"].size <= QWEN3_8B.arrays["tasks"][1]


def test_a_query_has_the_same_bits_in_decoding_in_a_split_tail_and_in_a_prefill_with_either_tile():
    """It is all float32 here, so that no rounding to 16 bits hides a difference."""
    sizes = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8, "vocab_size": 8, "head_dim": 16}
    model = Architecture.from_config(CONFIGS["Qwen3-8B"] | sizes | {"num_attention_heads": 3, "num_key_value_heads": 1})
    layout, device = Layout(model, "float32", BLOCK, 300, 4, 300), open_device("cpu")
    bench, pool = (
        Bench(device, layout, INTERPRETER_TUNING, device.allocate),
        device.allocate(99 * layout.kv.block_bytes),
    )
    arrays, random = layout.pointers(bench.addresses.workspace), np.random.default_rng(0)
    view(arrays["qkv"]._replace(address=pool.address), 99, layout.kv.block_values)[:] = random.normal(size=(99, 512))
    qkv = random.normal(size=(300, 5 * 16))

    def attended(*sequences, tile=128):
        """The result for each row, the partial results for each row, and the number of a prefill's tasks."""
        tuning = replace(INTERPRETER_TUNING, candidates=INTERPRETER_TUNING.candidates | {"prefill": (Tiling(tile),)})
        batch = batch_of(*sequences, shared_blocks=99)
        plan, rows = plan_attention(batch, layout, tuning), len(batch.positions)
        bench._write(batch_counts=np.array([rows]), qkv=qkv[batch.positions], **plan)
        step = CudaStep(layout, tuning, bench.addresses._replace(pool=pool.address), 320, False)
        step.attend(Rows(arrays["qkv"], arrays["batch_counts"]), 0, None, None)
        device.capture(step.launches[1:])()  # The first launch would store new keys and values.
        device.mark()()
        parts = set(np.diff(plan["first_partials"]))
        return view(arrays["attended"], rows, 48).tolist(), parts, np.diff(plan["task_bounds"])[1]

    whole, parts, tasks = attended((0, 300))
    assert (parts, tasks) == ({1}, 8)
    assert attended((0, 300), tile=64) == (whole, {1}, 8)
    assert attended((200, 100)) == (whole[200:], {1}, 3)
    assert attended((299, 1)) == (whole[299:], {3}, 0)
    # This tail crosses into the third split, of which its first tile sees nothing.
    assert attended((230, 40)) == (whole[230:270], {3}, 0)
    # These share the first split, and the first two also the second.
    assert attended((280, 5), (260, 30), (250, 9)) == (whole[280:285] + whole[260:290] + whole[250:259], {3}, 0)
