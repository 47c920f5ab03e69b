"""The cuda back end on a GPU, with random weights of real shapes and fewer layers.

`python -m benchmarks.gpu` runs these first, except those named `test_another_shape`, which it runs later.
"""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from benchmarks.gpu import models
from benchmarks.gpu.models import INTERPRETED, MIXTURES, config_of, prompt, random_weights, rollout
from benchmarks.gpu.runs import bits_agree, finish
from tests.plain_llama import PlainLlama
from workers.backends.allocators import count_gpus
from workers.backends.cuda.transfers import Transfers
from workers.backends.portable.sampler import sample
from workers.model.adapters import group_by_target
from workers.model.numpy_step import NumpyStaging, NumpyStep
from workers.model.weights import build_weights

ROOT = Path(__file__).parents[2]
LONG = 140 if INTERPRETED else 1100
"""A context of several splits."""
TOKENS = 3 if INTERPRETED else 24


SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size")
OTHER_SHAPES = {
    "Qwen2.5-0.5B": ("qwen2", 896, 4864, 14, 2, 64, 151_936),
    "SmolLM2-135M": ("llama", 576, 1536, 9, 3, 64, 49_152),
    "odd": ("qwen2", 330, 333, 3, 3, 70, 1001),
}


def start(name="Qwen3-8B", dtype="bfloat16", **settings):
    gc.collect()
    changes = {"num_hidden_layers": 2, "dtype": dtype} | MIXTURES.get(name, {"rope_scaling": None})
    if name in OTHER_SHAPES:
        changes |= dict(zip(("model_type", *SIZES), OTHER_SHAPES[name], strict=True))
    config = config_of(name if name in models.CONFIGS else "Qwen3-0.6B", **changes)
    limits = {"max_model_len": 2 * LONG, "num_kv_blocks": 64 if INTERPRETED else 4096}
    return config, models.start(config, **limits | settings)


def plain_model(config, engine, seed):
    tensors = {name: array.astype(np.float32) for name, array in models.random_tensors(engine, seed)}
    return PlainLlama.of_tensors(config, tensors)


def test_this_assembler_builds_attention_and_adapters_without_a_fault(name="Qwen3-8B", only="^(attend|shrink|expand)"):
    # Triton 3.6 spills a few registers in latent attention, which the pinned Triton does not.
    choice = ["--models", name, "--dtypes", "bfloat16", "--capabilities", "90", "--only", only, "--most-spilled", "64"]
    command, environment = [sys.executable, "-m", "tests.gpu.compile", *choice], os.environ | {"TRITON_INTERPRET": "0"}
    child = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True)
    print(child.stdout)
    assert child.returncode == 0, [line for line in child.stdout.splitlines() if "FAILED" in line]


def test_the_check_at_start_passes(record_property, monkeypatch, name="Qwen3-8B", dtype="bfloat16"):
    # The check's process must find this checkout, which need not be installed.
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    _, engine = start(name, dtype, no_kernel_check=False)
    record_property("check", engine.kernel_check)
    assert engine.is_bit_exact, engine.kernel_check


def test_log_probabilities_agree_with_plain_arithmetic(record_property, name="Qwen3-8B", dtype="bfloat16"):
    config, engine = start(name, dtype, max_num_batched_tokens=LONG // 2 + 5)
    ids, tolerance = prompt(LONG, config["vocab_size"], 0), {"float16": 0.03, "bfloat16": 0.2}[dtype]
    (samples,) = finish(engine, rollout(ids, n=2, max_tokens=TOKENS, prompt_logprobs=0))
    plain, errors = plain_model(config, engine, 0), []
    for one in samples:
        tokens = ids + one.token_ids
        expected = plain.logprobs(tokens)[np.arange(len(tokens) - 1), tokens[1:]]
        errors.append(np.abs(samples[0].prompt_scores["logprobs"][1:] + one.logprobs - expected))
    record_property("largest error", np.max(errors))
    assert np.max(errors) < tolerance
    assert np.mean(errors, axis=1).max() < tolerance / 5


def test_bits_are_equal_alone_in_a_crowd_and_scored_as_a_prompt(name="Qwen3-8B", dtype="bfloat16"):
    _, engine = start(name, dtype)
    assert bits_agree(engine, LONG, TOKENS, crowd=2 if INTERPRETED else 30) == {"in a crowd": True, "scored": True}


def test_bits_are_equal_with_other_chunks_and_blocks_and_after_a_preemption(name="Qwen3-8B"):
    config, engine = start(name)
    # Each prompt ends just before a block does, so the pool below runs out at the second new token.
    length, blocks = LONG // 7 * 7 - 1, LONG // 7
    rollouts = [rollout(prompt(length, config["vocab_size"], seed), max_tokens=TOKENS, top_p=0.9) for seed in (0, 1)]
    expected = finish(engine, *rollouts)
    del engine
    limits = {"block_size": 7, "num_kv_blocks": 2 * blocks, "max_model_len": None}
    _, engine = start(name, max_num_batched_tokens=2 * LONG - 90, **limits)
    assert finish(engine, *rollouts) == expected
    assert engine.stats().preemptions > 0


def test_adapters_and_two_bases_share_a_step_and_change_no_bit_of_one_another():
    config, engine = start()
    model, random, lora = engine.architecture, np.random.default_rng(0), {}
    shapes = model.tensor_shapes()
    ranks = {"self_attn.v_proj": 128, "self_attn.o_proj": 5, "mlp.up_proj": 16, "mlp.down_proj": 40}
    for module, rank in [*((f"model.layers.1.{name}", rank) for name, rank in ranks.items()), ("lm_head", 8)]:
        outputs, inputs = shapes[f"{module}.weight"]
        a, b = (random.standard_normal(shape, np.float32) for shape in ((rank, inputs), (outputs, rank)))
        lora[module] = a / inputs**0.5, b / rank**0.5
    names = ("lora_A.weight", "lora_B.weight", "scale")
    tensors = {
        f"{module}.{name}": part for module in lora for name, part in zip(names, (*lora[module], 1), strict=True)
    }
    adapter = engine.load_adapter(tensors.items())
    engine.assign("adapted", engine.lanes[""].weights, adapter, "adapted", 0, keep_kv=False)
    engine.assign("other", random_weights(engine, 1), adapter, "other", 0, keep_kv=False)

    ids, tokens = prompt(9 if INTERPRETED else 70, config["vocab_size"], 0), 1 if INTERPRETED else TOKENS
    rollouts = [rollout(ids, max_tokens=tokens, policy=lane) for lane in (None, "adapted", "other")]
    together = finish(engine, *rollouts)
    assert together[:2] == [finish(engine, one)[0] for one in rollouts[:2]]
    for seed, (one,) in enumerate(together[1:]):
        plain = plain_model(config, engine, seed)
        expected = plain.with_lora(lora).logprobs(ids + one.token_ids)[len(ids) - 1 :]
        np.testing.assert_allclose(one.logprobs, expected[np.arange(tokens), one.token_ids], atol=0.3)


def test_the_sampler_draws_what_sampling_defines():
    config, engine = start()
    backend, begin, vocab, checked = engine.backend, engine.backend.begin, config["vocab_size"], []

    def draw_and_compare(queue_draws, all_draws):
        pending, (draws,), transfers = queue_draws(all_draws), all_draws, Transfers(backend.device)
        logits = transfers.download(backend.arrays["logits"], (len(draws.logit_rows), vocab))
        backend.device.mark()()
        (drawn,), defined = pending().drawn, sample(logits, draws)
        # A random number within float32's rounding of the boundary between two tokens may fall on either side.
        same = drawn.token_ids == defined.token_ids
        checked.extend(same)
        np.testing.assert_allclose(drawn.logprobs[same], defined.logprobs[same], atol=1e-3)
        np.testing.assert_allclose(drawn.top_logprobs, defined.top_logprobs, atol=1e-3)
        if draws.num_masks:
            np.testing.assert_array_equal(drawn.mask_bits.view(np.uint32), defined.mask_bits)
        return pending

    backend.begin = lambda *given: partial(draw_and_compare, begin(*given))
    cases = [
        {"logprobs": 20},
        {"temperature": 0.0, "repetition_penalty": 1.3, "logprobs": 1},
        {"temperature": 0.7, "top_p": 0.8, "presence_penalty": 0.5, "logprobs": 3},
        {"top_k": 9, "return_sampling_mask": True},
        {"allowed_token_ids": [3, 31, 32, vocab - 1], "logit_bias": {"3": 1.5, "4": 50.0}, "repetition_penalty": 1.2},
        {"top_k": 50, "min_p": 0.02, "logprobs_mode": "raw_logprobs", "min_tokens": 2, "stop_token_ids": [5]},
    ]
    finish(engine, *(rollout(prompt(9, vocab, 0), max_tokens=TOKENS, **fields) for fields in cases))
    assert len(checked) >= 3 * TOKENS
    assert np.mean(checked) > 0.95


@pytest.mark.parametrize("room", [True, False])
def test_an_update_is_staged_on_the_device_or_in_pinned_memory(room, monkeypatch):
    config, engine = start()
    one = rollout(prompt(9, config["vocab_size"], 0), max_tokens=2)
    before = finish(engine, one)
    if not room:
        monkeypatch.setattr(engine.backend.device, "free_memory", lambda: 0)
    for seed in (1, 0):
        staged = random_weights(engine, seed)
        assert (staged.staging.pinned is None) == room
        engine.assign("", staged, None, "0", 0, keep_kv=False)
        assert (finish(engine, one) == before) == (seed == 0)


def test_staging_on_another_thread_changes_no_bit_while_graphs_are_captured_and_run():
    config, engine = start()
    one = rollout(prompt(9, config["vocab_size"], 0), max_tokens=2)
    before = finish(engine, one)
    with ThreadPoolExecutor(1) as loader:
        staged = loader.submit(lambda: [random_weights(engine, seed) for seed in (1, 0)][-1])
        while not staged.done():
            engine.backend._graphs.clear()
            assert finish(engine, one) == before
    engine.assign("", staged.result(), None, "0", 0, keep_kv=False)
    assert finish(engine, one) == before


def test_sleep_frees_the_device_and_changes_no_bit():
    config, engine = start()
    one, device = rollout(prompt(9, config["vocab_size"], 0), max_tokens=2), engine.backend.device
    before = finish(engine, one)
    held = engine.backend.layout.workspace_bytes + 2 * models.parameters(engine.architecture)
    awake = device.free_memory()
    engine.release(weights=True, kv_cache=True)
    assert device.free_memory() - awake > held
    engine.restore_kv()
    engine.assign("", random_weights(engine, 0), None, "0", 0, keep_kv=False)
    assert finish(engine, one) == before


@pytest.mark.parametrize("name", ["Qwen3-8B", "Qwen3.5-35B-A3B"])
def test_two_ranks_give_the_bits_of_one(monkeypatch, name):
    if not INTERPRETED and (count_gpus()[0] < 2 or not find_spec("nccl")):
        pytest.skip("it needs two GPUs and nccl4py")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)

    def served(ranks):
        config, engine = start(name, tensor_parallel_size=ranks)
        engine.assign("adapted", engine.lanes[""].weights, models.random_adapter(engine, 16), "a", 0, keep_kv=False)
        ids = prompt(9 if INTERPRETED else LONG, config["vocab_size"], 0)
        rollouts = [rollout(ids, n=2, max_tokens=TOKENS, policy=lane) for lane in (None, "adapted")]
        before = finish(engine, *rollouts)
        engine.release(weights=False, kv_cache=True)
        engine.restore_kv()
        engine.assign("", random_weights(engine, 1), None, "1", 1, keep_kv=False)
        return before, finish(engine, rollouts[0])

    assert served(2) == served(1)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, "float16") for name in ("Qwen3-0.6B", *OTHER_SHAPES)),
        *((name, "bfloat16") for name in ("Qwen2.5-0.5B", "Llama-3.1-8B")),
    ],
)
def test_another_shape(record_property, monkeypatch, name, dtype):
    test_log_probabilities_agree_with_plain_arithmetic(record_property, name, dtype)
    test_bits_are_equal_alone_in_a_crowd_and_scored_as_a_prompt(name, dtype)
    test_the_check_at_start_passes(record_property, monkeypatch, name, dtype)


@pytest.mark.parametrize("adapted", [False, True], ids=["base", "adapter"])
@pytest.mark.parametrize("name", MIXTURES)
def test_another_shape_with_experts_agrees_with_numpy(record_property, name, adapted):
    """NumPy replays the device's routing, since one other expert would hide any smaller error."""
    config, engine = start(name, max_num_batched_tokens=LONG // 2 + 5)
    model, begin, ids = engine.architecture, engine.backend.begin, prompt(LONG, config["vocab_size"], 0)
    routing = np.zeros((LONG + TOKENS, len(model.layers), model.router.top_k), np.int16)
    lora = models.adapter_tensors(model, 20, 0.3) if adapted else {}
    if adapted:
        engine.assign("", engine.lanes[""].weights, engine.load_adapter(lora.items()), "1", 1, keep_kv=False)

    def note_routing(batch, pending):
        routing[batch.positions] = (result := pending()).routed_experts
        return result

    def begin_with_routing(batch, *more):
        queue_draws = begin(batch._replace(returns_routing=True), *more)
        return lambda draws: partial(note_routing, batch, queue_draws(draws))

    engine.backend.begin = begin_with_routing
    ((one,),) = finish(engine, rollout(ids, max_tokens=TOKENS, prompt_logprobs=0))
    tokens = ids + one.token_ids
    plain = NumpyStep(model, tokens[:-1], group_by_target(lora, model), "float32", routing[:-1])
    expected = plain.logprobs(build_weights(models.random_tensors(engine, 0), model, NumpyStaging()))
    errors = np.abs(one.prompt_scores["logprobs"][1:] + one.logprobs - expected[np.arange(len(expected)), tokens[1:]])
    kept = np.mean([(routing[:-1, at, :, None] == own[:, None]).any(2) for at, own in plain.routed_experts.items()])
    record_property("largest error", errors.max())
    record_property("share of float32's experts", kept)
    assert errors.max() < 0.2 and errors.mean() < 0.04
    assert kept > 0.95


@pytest.mark.parametrize("name", MIXTURES)
def test_another_shape_with_experts_keeps_its_bits(record_property, monkeypatch, name):
    test_bits_are_equal_alone_in_a_crowd_and_scored_as_a_prompt(name)
    test_bits_are_equal_with_other_chunks_and_blocks_and_after_a_preemption(name)
    test_the_check_at_start_passes(record_property, monkeypatch, name)


@pytest.mark.parametrize("name", MIXTURES)
def test_another_shape_with_experts_is_assembled_without_a_fault(name):
    test_this_assembler_builds_attention_and_adapters_without_a_fault(
        name, "^(attend|shrink|expand|stack)|'OUTPUTS': ..?.?,"
    )
