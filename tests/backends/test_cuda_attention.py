"""However attention's work is divided into tasks and tiles, a query has the same bits."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.gpu.models import CONFIGS
from orchestrator.checkpoints.architecture import Architecture
from tests.backends.test_cuda_kernels import view
from tests.tiny import tiny_config
from workers.backends.cuda.attention import plan_attention
from workers.backends.cuda.bench import Bench
from workers.backends.cuda.calls.recorder import Rows
from workers.backends.cuda.device import open_device
from workers.backends.cuda.launch import Pointer
from workers.backends.cuda.step import CudaStep
from workers.backends.cuda.tuning import INTERPRETER_TUNING, Tiling, Tuning
from workers.backends.cuda.workspace import Layout, pool_prefix
from workers.model.batch import Batch
from workers.model.weights import Weights
from workers.scheduling.pools import Pools

BLOCK = 16
QWEN3_8B = Layout(Architecture.from_config(CONFIGS["Qwen3-8B"]), "bfloat16", BLOCK, 4096, 256, 40_960)
H100 = Tuning.for_gpu(90, 132)


def batch_of(*sequences, shared_blocks=0, window=None):
    """Each sequence is its cached tokens and its new ones. All start with the same `shared_blocks`."""
    cached, counts = np.array(sequences).T
    blocks = -(-(cached + counts) // BLOCK)
    starts = blocks.cumsum() - blocks
    tables = np.concatenate(
        [np.arange(size) + at * (np.arange(size) >= shared_blocks) for at, size in zip(starts, blocks, strict=True)]
    )
    positions = np.concatenate([np.arange(first, first + count) for first, count in sequences])
    batch = Batch(positions, positions, tables, starts.repeat(counts), np.append(0, counts.cumsum()), ())
    if not window:
        return batch
    # Block 0 stands for those behind the window, and so every other has the next number.
    is_behind = (np.arange(len(tables)) - starts.repeat(blocks) + 1) * BLOCK <= (cached - window + 1).repeat(blocks)
    return batch._replace(window_tables=np.where(is_behind, 0, tables + 1))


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


def attention_of(kind, window=None, **options):
    """A function that attends over one pool of noise. It is all float32, so that no rounding hides a difference."""
    sizes = {
        "num_hidden_layers": 1,
        "hidden_size": 8,
        "head_dim": 16,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
    }
    model = Architecture.from_config(tiny_config(model_type=kind, sliding_window=window, **sizes | options))
    layout, device, random = Layout(model, "float32", BLOCK, 300, 4, 400), open_device("cpu"), np.random.default_rng(0)
    bench, pool = Bench(device, layout, INTERPRETER_TUNING, device.allocate), device.allocate(99 * 512 * 4)
    arrays, blocks = layout.pointers(bench.addresses.workspace), view(Pointer(pool.address, "float32"), 99, 512)
    blocks[:], qkv, prefix = random.normal(size=(99, 512)), random.normal(size=(400, 5 * 16)), pool_prefix(window)
    if window:
        blocks[0] = np.nan
    layer = Weights.of(model, layout.offsets.of, None).layers[0]

    def attended(*sequences, tile=128):
        """The result for each row, the numbers of partial results of the rows, and the tasks of each launch."""
        tuning = replace(INTERPRETER_TUNING, candidates=INTERPRETER_TUNING.candidates | {"prefill": (Tiling(tile),)})
        batch = batch_of(*sequences, shared_blocks=99, window=window)
        plan, rows = plan_attention(batch, layout, tuning), len(batch.positions)
        bench._write(batch_counts=np.array([rows]), qkv=qkv[batch.positions], **plan)
        step = CudaStep(layout, tuning, bench.addresses._replace(pools=Pools(pool.address, pool.address)), 320, False)
        step.attend(Rows(arrays["qkv"], arrays["batch_counts"]), 0, layer)
        device.capture(step.launches[1:])()  # The first launch would store new keys and values.
        device.mark()()
        parts, tasks = set(np.diff(plan[f"{prefix}first_partials"])), np.diff(plan[f"{prefix}task_bounds"]).tolist()
        return view(arrays["attended"], rows, 48).tolist(), parts, tasks

    return attended


def test_a_query_has_the_same_bits_in_decoding_in_a_split_tail_and_in_a_prefill_with_either_tile():
    attended = attention_of("qwen3")
    whole, parts, tasks = attended((0, 300))
    assert (parts, tasks) == ({1}, [0, 8])
    assert attended((0, 300), tile=64) == (whole, {1}, [0, 8])
    assert attended((200, 100)) == (whole[200:], {1}, [0, 3])
    assert attended((299, 1)) == (whole[299:], {3}, [3, 0])
    # This tail crosses into the third split, of which its first tile sees nothing.
    assert attended((230, 40)) == (whole[230:270], {3}, [6, 0])
    # These share the first split, and the first two also the second.
    shared = whole[280:285] + whole[260:290] + whole[250:259]
    assert attended((280, 5), (260, 30), (250, 9)) == (shared, {3}, [10, 0])


def test_a_window_with_sinks_skips_what_lies_behind_it_and_keeps_its_bits():
    attended = attention_of("gpt_oss", window=150)
    whole = attended((0, 300))[0] + attended((300, 100))[0]
    assert np.isfinite(whole).all()
    assert attended((270, 100), tile=64) == (whole[270:370], {1}, [0, 3])
    assert attended((299, 1)) == (whole[299:300], {2}, [2, 0])
    # The last rows of this tail see nothing of its first split.
    assert attended((265, 20)) == (whole[265:285], {3}, [3, 0])
    # The first two share the second split, though it is only the first one's first.
    assert attended((277, 1), (260, 2)) == (whole[277:278] + whole[260:262], {2, 3}, [4, 0])
    # The first one's table lacks blocks of the second split that its neighbour needs.
    assert attended((380, 1), (260, 2)) == (whole[380:381] + whole[260:262], {2, 3}, [5, 0])
