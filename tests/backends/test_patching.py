"""A patched copy of loaded weights has the bits of a whole load, on every back end."""

import ctypes

import numpy as np
import pytest

from orchestrator.checkpoints.architecture import EMBEDDING
from orchestrator.checkpoints.tensors import PIECE, bits
from orchestrator.errors import InvalidCheckpoint, UpdateRefused
from orchestrator.settings import EngineSettings
from tests.backends.test_families import RAGGED
from tests.store.runs import Run
from tests.tiny import FAMILY_OPTIONS
from workers.backends.cuda.staging import CudaStaging, Values
from workers.backends.setup import ITEM_BYTES
from workers.engine import Engine

FAMILIES = ["qwen2", "qwen3_5_moe", "gpt_oss", "deepseek_v3", "ernie4_5_moe", "granitemoe"]
"""Between them these have biases, reordered outputs, computed norms, stacks, transposed stacks and latents."""
SMALL = {"device": "cpu", "max_model_len": 64, "max_num_seqs": 2, "max_num_batched_tokens": 64, "num_kv_blocks": 16}


def nudged(tensors, seed):
    """Change one value in twenty of every tensor, vectors and biases included."""
    generator, result = np.random.default_rng(seed), {name: tensor.copy() for name, tensor in tensors.items()}
    for tensor in result.values():
        chosen = generator.choice(tensor.size, tensor.size // 20 + 1, replace=False)
        bits(tensor.reshape(-1))[chosen] ^= generator.integers(1, 128, len(chosen), np.uint8)
    return result


def staged_bytes(engine, weights):
    """Every staged array, padding included, as the kernels are given it."""
    staged = [
        weights.embedding,
        weights.head,
        weights.final_norm,
        *(one for layer in weights.layers for one in layer.values()),
    ]
    if not isinstance(weights.staging, CudaStaging):
        return [
            (field.dtype, field.shape, field.numpy().tobytes()) if hasattr(field, "numpy") else field
            for one in staged
            for field in one
        ]
    runs = []
    for one in staged:
        if isinstance(one, Values):
            runs.append((one.offset, 4 * one.spec.size))
        else:
            outputs = (one.spec.count or 1) * one.spec.outputs
            runs.append((one.offset, outputs * one.spec.inputs * ITEM_BYTES[one.dtype]))
            runs += [(one.bias_offset, 4 * outputs)] if one.spec.bias else []
    return [ctypes.string_at(weights.staging.on_device.address + offset, size) for offset, size in runs]


def patched(engine, run, base, known=1):
    with run.store.reader(run.served).changes_after(known) as changes:
        return engine.patch(base, changes)


def start(run, kind=Engine, **settings):
    engine = kind(EngineSettings(**SMALL | settings), run.store.base)
    base = engine.load(run.store.reader(run.served).arrays())
    engine.assign("", base, None, "0", 0, keep_kv=False)
    return engine, base


def check(run, **settings):
    engine, base = start(run, **settings)
    before = staged_bytes(engine, base)
    for seed in range(2):
        run.step(nudged(run.tensors, seed))
    twice = patched(engine, run, base)
    run.step(nudged(run.tensors, 2))
    thrice, whole = patched(engine, run, twice, 3), engine.load(run.store.reader(run.served).arrays())
    assert staged_bytes(engine, thrice) == staged_bytes(engine, whole) != before
    assert staged_bytes(engine, base) == before


@pytest.mark.parametrize(
    "settings", [{"kernels": "cpu"}, {"compute": "bfloat16"}, {"kernels": "portable"}, {"kernels": "cuda"}], ids=str
)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_kind_of_weight_is_patched_bit_for_bit(tmp_path, family, settings):
    latent = "kv_lora_rank" in FAMILY_OPTIONS.get(family, ())
    sizes = RAGGED | ({"kv_lora_rank": 26} if latent else {"head_dim": 24})
    check(Run(tmp_path, model_type=family, **sizes), **settings)


@pytest.mark.parametrize(
    ("stored", "settings"),
    [
        ("float32", {}),
        ("float16", {}),
        ("float32", {"compute": "bfloat16"}),
        ("float16", {"kernels": "portable"}),
        ("float32", {"kernels": "cuda", "dtype": "float16"}),
    ],
    ids=str,
)
def test_values_are_converted_as_in_a_whole_load(tmp_path, stored, settings):
    check(Run(tmp_path, stored, model_type="qwen3_moe"), **settings)


def test_a_row_may_lie_across_two_pieces(tmp_path):
    check(Run(tmp_path, hidden_size=72, vocab_size=PIECE // 72 + 100, tie_word_embeddings=True))


def test_a_change_that_the_back_ends_type_cannot_hold_is_refused(tmp_path):
    run = Run(tmp_path, "float32")
    engine, base = start(run, kernels="cuda", dtype="float16")
    (embedding := run.tensors[EMBEDDING].copy())[5, 5] = 1e6
    run.step(run.tensors | {EMBEDDING: embedding})
    with pytest.raises((InvalidCheckpoint, UpdateRefused), match=f"{EMBEDDING} has a value that is NaN or infinite"):
        patched(engine, run, base)


def test_an_engine_with_a_load_of_its_own_is_not_patched_behind_its_back(tmp_path):
    class Halving(Engine):
        def load(self, tensors, **options):
            return super().load(((name, tensor / 2) for name, tensor in tensors), **options)

    run = Run(tmp_path, "float32")
    engine, base = start(run, Halving)
    run.step(nudged(run.tensors, 0))
    assert patched(engine, run, base) is None
