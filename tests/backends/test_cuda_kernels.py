"""Each Triton kernel against the portable back end, and batch invariance, under Triton's interpreter."""

import ctypes
from copy import copy
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.backends.sampler_cases import assert_drawn_as_defined, sampler_cases
from tests.engine.driving import Run, generate, rollout, start
from tests.tiny import write_tiny_model
from workers.backends.cuda import backend as cuda_backend
from workers.backends.cuda import workspace
from workers.backends.cuda.attention import plan_attention
from workers.backends.cuda.calls.recorder import Addresses
from workers.backends.cuda.launch import Pointer
from workers.backends.cuda.step import CudaStep, Part
from workers.backends.cuda.tuning import Tiling
from workers.backends.portable.step import PortableStep
from workers.model import decoder
from workers.model.batch import Batch
from workers.model.draws import Drawn
from workers.scheduling.sequence import Sequence


def view(pointer, *shape):
    """The interpreter's device memory is the host's."""
    size = int(np.prod(shape)) * np.dtype(pointer.dtype).itemsize
    return np.frombuffer((ctypes.c_uint8 * size).from_address(pointer.address), pointer.dtype).reshape(shape)


class Pair:
    """The same thing in the cuda and the portable back end. An attribute is the pair of their attributes."""

    def __init__(self, *both):
        self.both = both

    def __getattr__(self, name):
        both = [getattr(one, name) for one in self.both]
        if name == "layers":
            return [{role: Pair(ours[role], theirs[role]) for role in ours} for ours, theirs in zip(*both, strict=True)]
        return Pair(*both)


def side_of(argument, side):
    if isinstance(argument, dict):
        return {role: pair.both[side] for role, pair in argument.items()}
    return argument.both[side] if isinstance(argument, Pair) else argument


class Lockstep:
    """Runs each of the decoder's calls on both back ends, and compares the rows that it gives."""

    def __init__(self, cuda, portable, batch, weights, tolerance):
        self.compared = set()
        self._device, self._tolerance = cuda.device, tolerance
        addresses = Addresses(cuda._served[weights].address, cuda._workspace.address, cuda._pools)
        height = workspace.graph_rows(len(batch.positions))
        shared = (portable.architecture, portable._rotary, portable._pools, portable.block_size, portable.to_device)
        self._steps = CudaStep(cuda.layout, cuda.tuning, addresses, height, False), PortableStep(*shared, batch, ())

    def routings(self):
        ours, expected = self._steps[0].arrays.get("routed_experts"), self._steps[1].result().routed_experts
        return ours and view(ours, *expected.shape), expected

    def __getattr__(self, name):
        def call(*arguments):
            ours, theirs = (
                getattr(step, name)(*(side_of(one, side) for one in arguments)) for side, step in enumerate(self._steps)
            )
            self._device.capture(self._steps[0].launches)()
            self._steps[0].launches.clear()
            self._device.mark()()
            found, expected = view(ours.values, *theirs.shape).astype(np.float32), theirs.numpy()
            if name == "attend_latent":
                spec = self._steps[0].model.layers[arguments[2]].attention
                assert np.isfinite(found).all()
                found, expected = (one.reshape(-1, spec.head_dim)[:, spec.rotary_dim :] for one in (found, expected))
            np.testing.assert_allclose(found, expected, rtol=self._tolerance, atol=self._tolerance, err_msg=name)
            self.compared.add(name)
            return Pair(ours, theirs)

        return call


FEW_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "norm_topk_prob": False, "moe_intermediate_size": 33}
WIDE_LATENT = {"kv_lora_rank": 260, "qk_rope_head_dim": 18, "q_lora_rank": 70, "n_routed_experts": 6}
ODD_HYBRID = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 256,
    "num_experts": 4,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 3,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 21,
}
SHAPES = [
    # Sizes that are no multiple of any tile, and a context that ends at the edge of a split.
    ("qwen2", "float32", {"hidden_size": 70, "intermediate_size": 33, "head_dim": 10}, (3, 3), 5, (128, 1)),
    # Seven queries to a KV head, so a tile of queries ends inside a row.
    ("qwen3", "float32", {"hidden_size": 3, "intermediate_size": 1, "head_dim": 70}, (7, 1), 16, (15, 16, 17)),
    # More queries to a KV head than a tile holds.
    ("ernie4_5", "float32", {"hidden_size": 64, "head_dim": 2, "use_bias": True}, (67, 1), 1, (1, 4)),
    # A layer that does not rotate.
    ("smollm3", "float32", {"no_rope_layers": [0], "head_dim": 16}, (2, 2), 16, (5,)),
    ("llama", "bfloat16", {"hidden_size": 130, "head_dim": 64, "mlp_bias": True}, (4, 2), 40, (129, 39)),
    ("qwen3", "float16", {"intermediate_size": 200, "head_dim": 128, "attention_bias": True}, (2, 1), 64, (63, 64)),
    # An expert has more rows than a tile, its weights are not renormalised, and the layer has a window.
    ("qwen3_moe", "float32", FEW_EXPERTS | {"use_sliding_window": True, "sliding_window": 3}, (2, 1), 4, (70, 9)),
    ("granitemoe", "float32", {"num_local_experts": 3, "intermediate_size": 70, "hidden_size": 132}, (2, 2), 16, (9,)),
    ("ernie4_5_moe", "float32", {"num_hidden_layers": 2, "moe_num_experts": 19, "moe_k": 1}, (2, 1), 16, (9, 2)),
    ("glm4_moe", "float32", {"first_k_dense_replace": 0, "head_dim": 20}, (2, 1), 16, (20,)),
    # The window ends in the first split, and then leaves it behind.
    ("gpt_oss", "float32", {"num_hidden_layers": 2, "num_local_experts": 4, "hidden_size": 70}, (5, 1), 7, (137, 3)),
    ("deepseek_v3", "float32", WIDE_LATENT, (3, 3), 5, (130, 1)),
    ("glm4_moe_lite", "float32", {"mlp_layer_types": ["dense"], "kv_lora_rank": 6}, (2, 2), 16, (6,)),
    ("qwen3_5_moe", "float32", ODD_HYBRID, (2, 1), 16, (1, 2, 19)),
    # It has no attention, and its convolution has no tail.
    ("qwen3_5", "float32", {"layer_types": ["linear_attention"], "linear_conv_kernel_dim": 1}, (2, 1), 16, (3,)),
]


@pytest.mark.parametrize(("kind", "dtype", "sizes", "heads", "block_size", "lengths"), SHAPES)
def test_each_kernel(tmp_path, kind, dtype, sizes, heads, block_size, lengths):
    heads = dict(zip(("num_attention_heads", "num_key_value_heads"), heads, strict=True))
    folder = write_tiny_model(tmp_path, dtype=dtype, model_type=kind, **{"num_hidden_layers": 1} | sizes | heads)
    limits = {"block_size": block_size, "num_kv_blocks": 64, "max_num_seqs": 8, "max_num_batched_tokens": 100}
    engines = [start(folder, kernels=name, **limits) for name in ("cuda", "portable")]
    (cuda, portable), scheduler = (engine.backend for engine in engines), engines[0]._scheduler
    # A GPU's programs each take a part of a state, and a tile of a stack has few rows.
    candidates = cuda.tuning.candidates | {"stack": (Tiling(32, 64, 64, programs=2),)}
    cuda.tuning = replace(cuda.tuning, candidates=candidates, state_heads=2, state_values=16)
    for address, count, size in zip(cuda._pools, scheduler.cache.sizes, cuda.layout.kv.unit_bytes, strict=True):
        view(Pointer(address, "uint8"), count * size).fill(255)  # This is NaN in any dtype.
    cuda._replay = lambda *_: None  # `run` then only uploads the batch.
    for length in lengths:
        scheduler.add(Sequence([(7 * index + length) % 300 for index in range(length)], length))
    for turn in range(3):  # A prefill, its rest over cached KV beside decoding, and decoding.
        plan = scheduler.plan()
        batch, weights = Batch.from_plan(plan)._replace(returns_routing=True), engines[0].lanes[""].weights
        cuda.run(batch, weights)()
        step = Lockstep(cuda, portable, batch, weights, {"float32": 1e-4, "float16": 0.02, "bfloat16": 0.1}[dtype])
        decoder.run_layers(step, Pair(*(engine.lanes[""].weights for engine in engines)))
        assert step.compared >= {"embed", "norm", "linear", "add_linear"}
        np.testing.assert_array_equal(*step.routings())
        scheduler.commit(plan, [turn] * len(plan.draws))


@pytest.fixture(scope="module")
def samplers(tmp_path_factory):
    """By the size of the vocabulary. The largest takes several chunks, and ends inside one."""
    folders = {size: write_tiny_model(tmp_path_factory.mktemp("vocab"), vocab_size=size) for size in (3, 31, 700)}
    backends = {size: start(folder, kernels="cuda", num_kv_blocks=2).backend for size, folder in folders.items()}
    backends[700].tuning = replace(backends[700].tuning, chunk=256)
    return backends


@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(case=sampler_cases(vocabularies=(700, 31, 3), masks=True, constraints=True))
def test_the_sampler(samplers, case):
    logits, draws = case
    backend = samplers[logits.shape[1]]
    view(backend.arrays["logits"], *logits.shape)[...] = logits
    ((weights, buffer),), part = backend._served.items(), Part("head", workspace.graph_rows(len(draws.table)))
    backend._graphs[buffer, part] = backend.device.capture(backend.launches(part, weights)[-1:])
    backend._transfers[0].reset()
    result = backend._draw(None, draws, weights, ())
    backend.device.mark()()
    assert_drawn_as_defined(Drawn.from_pairs(*result), logits, draws)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """A model, and a sample of it whose decoding crosses from the first split of attention into the second."""
    folder = tmp_path_factory.mktemp("invariance")
    write_tiny_model(folder, dtype="bfloat16", model_type="qwen3", num_key_value_heads=1, num_attention_heads=2)
    one = rollout([(11 * index) % 300 for index in range(127)], max_tokens=4, logprobs=2)
    return folder, one, generate(start(folder, kernels="cuda"), one)[0]


@settings(max_examples=6, derandomize=True, database=None, deadline=None)
@given(
    budget=st.integers(45, 200),
    block_size=st.sampled_from([3, 16, 50]),
    others=st.lists(st.tuples(st.integers(1, 70), st.integers(1, 3), st.booleans()), min_size=1, max_size=3),
    place=st.integers(0, 3),
)
def test_a_sample_has_the_same_bits_in_any_batch(alone, budget, block_size, others, place):
    folder, one, expected = alone
    crowd = [
        rollout(one.prompt_token_ids[:length] if shared else range(length), n=n, max_tokens=3, top_p=0.8)
        for length, n, shared in others
    ]
    crowd.insert(place, one)
    engine = start(folder, kernels="cuda", max_num_batched_tokens=budget, block_size=block_size)
    assert Run(engine, *crowd).finish()[crowd.index(one)] == [expected]


def test_a_scored_token_has_the_bits_that_it_had_when_drawn(alone):
    folder, one, drawn = alone
    scoring = rollout(one.prompt_token_ids + drawn.token_ids, max_tokens=1, prompt_logprobs=2)
    scores = generate(start(folder, kernels="cuda", max_num_batched_tokens=50), scoring)[0].prompt_scores
    assert (scores["logprobs"][-4:], scores["top_logprobs"][-4:]) == (drawn.logprobs, drawn.top_logprobs)


def without_room(batch, layout, tuning):
    """A plan that has room for only one partial result in each row, and so splits nothing."""
    layout = copy(layout)
    layout.max_partials = len(batch.positions)
    return plan_attention(batch, layout, tuning)


def test_a_group_reads_its_shared_split_once_and_keeps_its_bits(alone, monkeypatch):
    folder, one, _ = alone
    # 33 samples of two heads need a second tile. The neighbour shares blocks with them, but no whole split.
    prompt, plans = [*one.prompt_token_ids, *range(7)], []
    crowd = [rollout(prompt[:120] + prompt[:14], max_tokens=2), rollout(prompt, n=33, max_tokens=2)]
    monkeypatch.setattr(
        cuda_backend, "plan_attention", lambda *asked: plans.append(plan_attention(*asked)) or plans[-1]
    )
    together = Run(start(folder, kernels="cuda", block_size=7), *crowd).finish()
    first_split = sorted(task[:2] for task in plans[1]["tasks"].tolist() if task[2] == 0)
    assert first_split == [[0, 2], [2, 64], [66, 2]]
    monkeypatch.setattr(cuda_backend, "plan_attention", without_room)
    assert Run(start(folder, kernels="cuda"), *crowd).finish() == together


def test_decoding_has_the_same_bits_when_its_splits_share_a_program(alone, monkeypatch):
    folder, one, expected = alone
    monkeypatch.setattr(cuda_backend, "plan_attention", without_room)
    assert generate(start(folder, kernels="cuda"), one) == [expected]
