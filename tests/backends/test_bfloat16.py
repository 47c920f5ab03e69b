"""`--compute bfloat16`."""

import logging
import os
import re
import subprocess
import sys

import numpy as np
import pytest

from orchestrator.errors import InvalidCheckpoint, StartupError
from tests.engine.driving import generate, load, rollout, start
from tests.plain_llama import PlainLlama
from tests.stack import ROOT
from tests.tiny import save_sharded, tiny_tensors, write_tiny_model
from workers.backends.cpu import target
from workers.backends.memory import BFLOAT16


def rounded(values):
    return values.astype(np.float32).astype(BFLOAT16).astype(np.float64)


class RoundingLlama(PlainLlama):
    """It rounds both operands of every matmul, and nothing else."""

    def _hold(self, config, weights):
        super()._hold(config, {name: rounded(one) if one.ndim == 2 else one for name, one in weights.items()})

    def _product(self, left, right):
        return rounded(left) @ rounded(right)


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
def test_only_the_operands_of_matmuls_are_rounded(tmp_path, kind):
    folder = write_tiny_model(tmp_path, model_type=kind, hidden_size=35, head_dim=10, intermediate_size=47)
    engine, gaps = start(folder, compute="bfloat16", block_size=4), {RoundingLlama: [], PlainLlama: []}
    for seed in range(9):
        one = rollout([seed, 17, 99], max_tokens=8, seed=seed)
        (sample,) = generate(engine, one)
        for oracle, found in gaps.items():
            table = oracle(folder).logprobs(one.prompt_token_ids + sample.token_ids)
            found.append(np.abs(table[range(2, 10), sample.token_ids] - sample.logprobs).max())
    # A value that lies almost halfway may round the other way in float32, so a few samples differ by more.
    assert np.median(gaps[RoundingLlama]) < 1e-5 and 1e-3 < np.median(gaps[PlainLlama]) < 0.1


def test_the_pool_takes_half_the_memory_and_its_blocks_are_even(model_a):
    wide, narrow, odd = (
        start(model_a, compute=compute, block_size=size).backend
        for compute, size in (("float32", 16), ("bfloat16", 16), ("bfloat16", 15))
    )
    assert wide.memory().units.blocks == 2 * narrow.memory().units.blocks
    assert wide.memory().fixed == 2 * narrow.memory().fixed
    assert (odd.block_size, odd.memory().units) == (16, narrow.memory().units)


def test_what_an_earlier_sequence_left_in_a_block_reaches_no_sum(model_a):
    clean, dirty = (start(model_a, compute="bfloat16", max_num_batched_tokens=3) for _ in range(2))
    dirty.backend.workspace.pools[0].words.view(BFLOAT16)[:] = np.nan
    assert generate(dirty, rollout(n=3)) == generate(clean, rollout(n=3))


def test_emulation_is_announced(model_a, caplog):
    with caplog.at_level(logging.WARNING):
        assert start(model_a).dtype == "float32" and not caplog.text
        assert start(model_a, compute="bfloat16").dtype == "bfloat16"
    assert ("is emulated" in caplog.text) != target.MULTIPLIES_PAIRS


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"dtype": "float16"}, "--dtype cannot be float16"),
        ({"dtype": "float32", "kernels": "cpu"}, "--dtype cannot be float32"),
        ({"kernels": "portable"}, "computes in float32"),
    ],
)
def test_flags_that_contradict_it_are_refused(model_a, flags, cause):
    with pytest.raises(StartupError, match=cause):
        start(model_a, compute="bfloat16", **flags)


def test_a_weight_that_rounds_to_infinity_is_refused(model_a, tmp_path):
    tensors = tiny_tensors(tie_word_embeddings=True)
    tensors["model.layers.1.mlp.up_proj.weight"][3, 5] = np.finfo(np.float32).max
    save_sharded(tensors, tmp_path)
    with pytest.raises(InvalidCheckpoint, match="infinite as bfloat16"):
        load(start(model_a, compute="bfloat16"), tmp_path)


@pytest.mark.skipif(not target.X86, reason="it compiles for an x86 processor")
def test_a_processor_with_the_instruction_gets_it_in_every_matmul():
    code = """
from numba import int64, types
from workers.backends.cpu import attention, dense, simd
then = types.Tuple((simd.floats_t, int64))
for kernel, arguments in ((dense.matmul, [then, *[int64] * 18]), (attention.attend, [int64] * 19)):
    kernel.compile((int64, simd.floats_t, *arguments))
    print(*kernel.inspect_asm().values())
"""
    zen4 = {"NUMBA_CPU_NAME": "znver4", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512bf16"}
    assembly = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=os.environ | zen4, text=True)
    loops = [block for block in re.split(r"\n\.LBB", assembly) if "vdpbf16ps" in block]
    # A matrix's tile has 1 to 13 rows of 2 vectors and takes 4 pairs a turn. Attention's has 1 to 6 rows of 4 vectors.
    # An adapter's has 1 to 8 rows of one vector.
    assert {loop.count("vdpbf16ps") for loop in loops} == {*range(8, 105, 8), *range(4, 25, 4), *range(1, 9)}
    assert len(loops) >= 13 + 2 * 6 + 8
    for loop in loops:
        body = re.split(r"\n\tj", loop[loop.index("vdpbf16ps") :])[0]
        assert not re.search(r"vfmadd|vpslld|vpand|%zmm\d+, -?\d*\(", body), "it emulates, or spills a sum"
