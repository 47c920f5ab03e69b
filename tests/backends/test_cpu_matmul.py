"""The cpu back end's matmuls, bit for bit against their definitions."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from orchestrator.checkpoints.weight_specs import LowRank, Matmul
from workers.backends.cpu import dense, lora, program, target
from workers.backends.cpu.lora_packing import pack_adapter
from workers.backends.cpu.packing import CpuStaging, padded
from workers.backends.memory import BFLOAT16

SMALLEST = np.finfo(np.float32).tiny


def multiply(rows, weight, paired, threads=2, adapters=(), gated=False):
    """rows @ weight.T. `adapters` has each row's adapted modules, or None if the row has no adapter."""
    height, width = rows.shape
    spec = Matmul((), width, False, "out", gated)
    matrix = CpuStaging(paired=paired).matrix(spec, weight, None)
    source = np.zeros((height, width + 64), np.float32)
    source.view(BFLOAT16 if paired else np.float32)[:, :width] = rows
    out, jobs = np.zeros((height, len(weight) + target.PANEL), np.float32), program.Program()
    tasks, *division = dense.plan_tasks(height, matrix.turns, matrix.num_panels, threads)
    arrays = (out.ctypes.data, out.shape[1], source.ctypes.data, width + 64, height)
    lora_target, action, per_word, update = 1, dense.GATE if gated else dense.REPLACE, 1 + paired, ()
    if adapters:
        packed = {id(one): pack_adapter({lora_target: one} if one else {}, [spec] * 2, per_word) for one in adapters}
        records = np.array([0 if one is None else packed[id(one)].records.ctypes.data for one in adapters])
        shrunk = np.full((height, 400), np.nan, np.float32)
        count, vectors = lora.shrink_tasks(height, max(one.records[lora_target, lora.RANKS] for one in packed.values()))
        update = (shrunk.ctypes.data, 400, records.ctypes.data, lora_target)
        jobs.add(program.SHRINK, count, *update[:2], *arrays[2:], vectors, *update[2:], per_word)
    jobs.add(program.MATMUL, tasks, *arrays, *division, *matrix.layout, matrix.num_panels, 0, action, *update)
    scratch = np.full((threads, dense.SCRATCH_FLOATS), np.nan, np.float32)
    program.ThreadTeam(threads, flushes_subnormals=paired).start(jobs, scratch.ctypes.data, scratch.strides[0])()
    return out.view(BFLOAT16 if paired and gated else np.float32)[:, : matrix.outputs].astype(np.float32)


def flushed(values):
    return np.where(np.abs(values) < SMALLEST, 0, values)


def by_the_instruction(rows, weight):
    """What Intel's manual gives for `vdpbf16ps`. Products are exact in float64, and its sums round as float32's do."""
    rows, weight = (flushed(array.astype(BFLOAT16).astype(np.float64)) for array in (rows, weight))
    total = np.zeros((len(rows), len(weight)), np.float32)
    for k in sorted(range(rows.shape[1]), key=lambda k: k ^ 1):
        total = flushed((total + np.outer(rows[:, k], weight[:, k])).astype(np.float32))
    return total


@settings(max_examples=40, derandomize=True, database=None, deadline=None)
@given(
    height=st.integers(1, 30),
    width=st.integers(1, 140),
    outputs=st.integers(1, 70),
    scales=st.sampled_from([(1, 1), (1e-19, 1e-19), (1e-38, 1e20), (1e20, 1e-38)]),
)
@example(height=101, width=4100, outputs=300, scales=(1, 1))
def test_a_bfloat16_matmul_has_the_bits_of_the_instruction(height, width, outputs, scales):
    generator = np.random.default_rng(width)
    rows = (generator.standard_normal((height, width)) * scales[0]).astype(np.float32)
    weight = (generator.standard_normal((outputs, width)) * scales[1]).astype(BFLOAT16)
    assert np.array_equal(multiply(rows, weight, paired=True), by_the_instruction(rows, weight))
    assert np.float32(SMALLEST) / np.float32(4) > 0, "this thread still flushes subnormal numbers"


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16, np.float16])
def test_a_float32_matmul_that_is_taken_in_pieces_has_the_bits_of_single_rows(dtype):
    generator = np.random.default_rng(0)
    rows, weight = (
        generator.standard_normal((101, 4101), np.float32),
        generator.standard_normal((610, 4101)).astype(dtype),
    )
    assert dense.plan_tasks(101, 1026, 20, 3)[3] > 1 == dense.plan_tasks(1, 1026, 20, 3)[3]
    product = multiply(rows, weight, paired=False, threads=3)
    assert product == pytest.approx(rows.astype(np.float64) @ weight.astype(np.float64).T, abs=2e-3)
    for row in (0, 50, 51, 100):
        assert np.array_equal(product[row], multiply(rows[row, None], weight, paired=False)[0])


def with_update(row, weight, modules, paired):
    """One row's product. Each output goes on from the base's sum, and adds the terms of `B @ (A @ x)` to it."""
    product = by_the_instruction if paired else lambda rows, matrix: rows.astype(np.float64) @ matrix.T
    inputs, columns = [row], [weight.astype(np.float32).T]
    for first, a, b in modules or ():
        inputs.append(product(row[None], a)[0])
        columns.append(np.pad(b, ((first, len(weight) - first - len(b)), (0, 0))).T)
    inputs, columns = (np.concatenate([padded(part, 2) for part in parts]) for parts in (inputs, columns))
    return product(inputs[None], columns.T)[0]


_RANKS = st.tuples(*[st.sampled_from([0, 1, 3, 16, 17, 128])] * 3)


@settings(max_examples=40, derandomize=True, database=None, deadline=None)
@given(
    width=st.integers(1, 140),
    sizes=st.lists(st.integers(1, 70), min_size=1, max_size=3),
    ranks=st.tuples(_RANKS, _RANKS),
    runs=st.lists(st.tuples(st.integers(0, 2), st.integers(1, 20)), min_size=1, max_size=4),
    paired=st.booleans(),
    gated=st.booleans(),
)
@example(4100, [70, 9, 40], ((3, 0, 17), (16, 16, 1)), [(0, 45), (2, 7), (1, 60)], False, False)
def test_a_matmul_gives_each_row_its_own_adapter(width, sizes, ranks, runs, paired, gated):
    generator, sizes = np.random.default_rng(width), sizes[:1] * 2 if gated else sizes

    def random(rows, columns):
        return generator.standard_normal((rows, columns), np.float32) / np.float32(columns**0.5)

    def adapter(ranks):
        modules = zip(np.cumsum([0, *sizes]).tolist(), sizes, ranks, strict=False)
        return tuple(LowRank(first, random(rank, width), random(size, rank)) for first, size, rank in modules if rank)

    choices = [*map(adapter, ranks), None]
    adapters = [choices[choice] for choice, count in runs for _ in range(count)]
    rows, weight = generator.standard_normal((len(adapters), width), np.float32), random(sum(sizes), width)
    weight = weight.astype(BFLOAT16)
    product, plain = multiply(rows, weight, paired, 3, adapters, gated), multiply(rows, weight, paired, gated=gated)
    bare = [not modules for modules in adapters]
    assert np.array_equal(product[bare], plain[bare])
    for end in np.cumsum([count for _, count in runs]):
        row, modules, found = rows[end - 1], adapters[end - 1], product[end - 1]
        assert np.array_equal(found, multiply(row[None], weight, paired, 1, [modules], gated)[0])
        expected = with_update(row, weight, modules, paired)
        if gated:
            gate, up = np.split(expected, 2)
            assert found == pytest.approx(gate / (1 + np.exp(-gate)) * up, rel=2**-7 if paired else 0, abs=1e-4)
        else:
            assert found == pytest.approx(expected, rel=0, abs=0 if paired else 1e-4)
