"""What surrounds the Triton kernels: graphs, overlap scheduling, memory and the check at start."""

import gc
import logging
import sys

import pytest

from orchestrator.errors import StartupError, UpdateRefused
from orchestrator.protocol.rollouts import MAX_TOP_LOGPROBS
from orchestrator.settings import EngineSettings
from tests.engine.driving import Run, expected_logprobs, generate, load, rollout, start, swap
from tests.engine.test_rescoring import PENALTIES, rescored
from tests.tiny import write_tiny_model
from workers.backends import table
from workers.backends.cuda import check, interpreter, open_cuda
from workers.backends.setup import Setup, Unsuitable
from workers.engine import Engine
from workers.model import draws

SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("old"), **SMALL)


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("new"), seed=1, **SMALL)


def assert_alike(ours, theirs):
    for mine, expected in zip(sum(ours, []), sum(theirs, []), strict=True):  # noqa: RUF017
        assert (mine.token_ids, mine.weight_versions) == (expected.token_ids, expected.weight_versions)
        assert mine.logprobs == pytest.approx(expected.logprobs, abs=1e-4)


def test_a_sample_is_scored_again_to_the_bit_with_room_for_every_rows_penalties(old):
    engine, biases = start(old, kernels="cuda", max_num_seqs=1), dict.fromkeys(range(3, 200), 0.5)
    one = rollout(max_tokens=3, top_k=20, logit_bias=biases, allowed_token_ids=list(range(99)), **PENALTIES)
    (sample,) = generate(engine, one)
    assert rescored(engine, one, sample.token_ids) == sample.logprobs
    assert rescored(engine, one, [200]) == rescored(engine, rollout(top_p=1e-6), [200]) == [float("-inf")]


@pytest.mark.parametrize(
    ("settings", "limits"),
    [
        ({"kernels": "cuda"}, (256, 4096)),
        ({"kernels": "cuda", "max_num_seqs": 64}, (64, 4096)),
        ({"kernels": "cuda", "max_num_batched_tokens": 512}, (256, 512)),
        ({"kernels": "cpu"}, (64, 512)),
        ({"kernels": "portable"}, (64, 512)),
    ],
)
def test_the_back_end_chooses_each_limit_that_is_not_set(old, settings, limits):
    engine = Engine(EngineSettings(device="cpu", **settings), old)
    assert (engine.max_num_seqs, engine.max_num_batched_tokens) == limits
    assert engine.stats().kv_blocks_total == limits[0] * engine.max_model_len // engine.block_size


def test_decoding_replays_graphs_and_queues_the_next_step_before_it_waits(old, monkeypatch):
    engine = start(old, kernels="cuda")
    device, events = engine.backend.device, []
    run = Run(engine, rollout(n=2, max_tokens=9)).step(2)
    mark = device.mark

    def noted_mark():
        wait, number = mark(), events.count("queued")
        events.append("queued")
        return lambda: events.append(f"waited for {number}") or wait()

    monkeypatch.setattr(device, "capture", lambda _: pytest.fail("a decoding step captured a graph"))
    monkeypatch.setattr(device, "mark", noted_mark)
    run.step(3)
    assert events == ["queued", "queued", "waited for 0", "queued", "waited for 1"]


@pytest.mark.parametrize("keep_kv", [False, True])
def test_a_swap_lets_no_token_of_the_overlapped_step_through(old, new, keep_kv):
    def run(kernels):
        engine = start(old, kernels=kernels, block_size=4)
        going = Run(engine, rollout(n=2, max_tokens=5)).step(3)
        swap(engine, load(engine, new), "new", 1, keep_kv=keep_kv)
        return going.finish()

    ours = run("cuda")
    assert [span["end"] for span in ours[0][0].weight_versions] == [3, 5]
    assert_alike(ours, run("portable"))


def test_endings_drops_and_preemptions_around_the_overlapped_step(old):
    def run(kernels):
        engine = start(old, kernels=kernels, block_size=2, num_kv_blocks=11, max_num_seqs=3)
        lengths = (2, 7, 6, 4)
        going = Run(engine, *(rollout(range(seed, 5 + seed), max_tokens=most) for seed, most in enumerate(lengths)))
        going.step(3).engine.drop("r1")
        return going.finish(), engine.stats()

    (ours, stats), (theirs, _) = run("cuda"), run("portable")
    assert_alike(ours, theirs)
    assert (stats.kv_blocks_used, stats.generated_tokens) == (0, sum(len(one.token_ids) for (one,) in ours))
    assert stats.preemptions > 0


def test_penalties_count_the_token_before(old):
    one = rollout(max_tokens=4, temperature=0.0, frequency_penalty=-2.0, repetition_penalty=0.5)
    assert_alike(*([generate(start(old, kernels=kernels), one)] for kernels in ("cuda", "portable")))


def test_grammars_lists_and_biases_mask_as_on_the_portable_back_end(old):
    asked = [
        {"structured_outputs": {"regex": "[a-f][0-9][x-z]"}, "n": 2},
        {"allowed_token_ids": [7, 31, 32], "logit_bias": {31: 2.0, 8: 90.0}, "repetition_penalty": 2.0},
        {},
    ]
    rollouts = [rollout(max_tokens=3, **fields) for fields in asked]
    assert_alike(*(Run(start(old, kernels=kernels), *rollouts).finish() for kernels in ("cuda", "portable")))


def test_an_update_that_would_be_rounded_is_refused_unless_dtype_allows_it(tmp_path, new):
    folder = write_tiny_model(tmp_path, dtype="bfloat16", **SMALL)
    engine = start(folder, kernels="cuda")
    assert engine.dtype == "bfloat16"
    with pytest.raises(UpdateRefused, match="would have to round it to bfloat16"):
        load(engine, new)
    assert start(new, kernels="cuda", dtype="float16").dtype == "float16"


def test_without_room_an_update_is_copied_over_the_served_weights(old, new):
    engine = start(old, kernels="cuda")
    device, one = engine.backend.device, rollout(max_tokens=2)
    filler = device.allocate(device.free_memory() - 1000)
    staged = load(engine, new)
    assert engine.overflows(staged, None) is None  # The worker then tries them on the host.
    pinned, (before,) = staged.staging.pinned, generate(engine, one)
    overwritten = swap(engine, staged, "new", 1, keep_kv=False)
    (after,) = generate(engine, one)
    assert before.logprobs == pytest.approx(expected_logprobs(old, one, before), abs=1e-4)
    assert after.logprobs == pytest.approx(expected_logprobs(new, one, after), abs=1e-4)
    with pytest.raises(RuntimeError, match="load them again"):
        swap(engine, overwritten, "old", 2, keep_kv=False)
    assert load(engine, old).staging.pinned is pinned
    del filler


def test_waking_on_a_full_device_names_the_cause(old):
    engine = start(old, kernels="cuda")
    engine.release(weights=True, kv_cache=True)
    assert engine.backend.device.free_memory() == interpreter.MEMORY
    filler = engine.backend.device.allocate(interpreter.MEMORY - 1000)
    with pytest.raises(UpdateRefused, match="too little memory on the GPU for the weights"):
        load(engine, old)
    with pytest.raises(StartupError, match="too little memory on the GPU for the KV pool"):
        engine.restore_kv()
    del filler


@pytest.fixture
def shared_device(monkeypatch):
    """Engines then open the same device, of 64 MiB."""
    monkeypatch.setattr(interpreter, "MEMORY", 64 << 20)
    from workers.backends.cuda import device

    opened = device.open_device("cpu")
    monkeypatch.setattr(device, "open_device", lambda _: opened)
    return opened


def test_workers_that_share_a_device_count_each_other_even_asleep(old, shared_device):
    def open_engine(**settings):
        return Engine(EngineSettings(kernels="cuda", max_num_seqs=1000, **settings), old)

    first = open_engine(memory_share=0.5, device_workers=2)
    first.release(weights=True, kv_cache=True)
    second = open_engine(memory_share=0.5, device_workers=2)
    pools = [engine.stats().kv_blocks_total for engine in (first, second)]
    assert pools[1] == pytest.approx(pools[0], abs=1)
    with pytest.raises(StartupError, match="too little memory"):
        open_engine(num_kv_blocks=pools[0])
    first.restore_kv()
    del first
    gc.collect()
    assert open_engine(num_kv_blocks=pools[0]).stats().kv_blocks_total == pools[0]


def test_the_pool_leaves_room_for_what_the_graphs_were_measured_to_take(old, shared_device, monkeypatch):
    def pool_bytes():
        gc.collect()
        engine = Engine(EngineSettings(kernels="cuda", max_num_seqs=1000), old)
        return engine.stats().kv_blocks_total * engine.backend.memory().units.blocks

    plain, capture = pool_bytes(), shared_device.capture

    def costly_capture(launches):
        graph = capture(launches)
        graph.memory = shared_device.allocate(1 << 18)
        return graph

    monkeypatch.setattr(shared_device, "capture", costly_capture)
    # There are eleven graphs of layers and nine of heads, each with and without adapters, and one that copies blocks.
    assert plain - pool_bytes() == pytest.approx(0.9 * 0.9 * (41 << 18), rel=0.01)


def test_back_ends_can_list_as_many_top_logprobs_as_a_rollout_may_ask_for():
    assert MAX_TOP_LOGPROBS <= draws.MAX_TOP_LOGPROBS


@pytest.fixture
def auto(monkeypatch, tmp_path, caplog):
    """Opens an engine with --kernels auto as on a GPU, where the cpu back end is no candidate."""
    candidates = table.candidates("auto")
    monkeypatch.setattr(table, "candidates", lambda _: {name: candidates[name] for name in ("cuda", "portable")})
    caplog.set_level(logging.WARNING)
    folder = write_tiny_model(tmp_path, dtype="bfloat16", model_type="qwen3", **SMALL)

    def open_engine(code):
        monkeypatch.setattr(check, "COMMAND", [sys.executable, "-c", code])
        return Engine(EngineSettings(no_kernel_check=False), folder)

    return open_engine


def with_logprobs_changed(change):
    """The check, over kernels whose log-probabilities are off."""
    return f"""
import numpy as np
from workers.backends.cuda import check
distributions = check._distributions
def changed(backend, batch, *more):
    logprobs, routing = distributions(backend, batch, *more)
    return {change}, routing
check._distributions = changed
check.main()
"""


def test_a_worker_whose_bits_follow_the_batch_serves_with_cuda_and_is_not_bit_exact(auto, caplog):
    engine = auto(with_logprobs_changed("np.nextafter(logprobs, 0) if len(batch.bounds) > 2 else logprobs"))
    assert (type(engine.backend).__name__, engine.is_bit_exact) == ("CudaBackend", False)
    assert "bits are NOT equal" in engine.kernel_check and engine.kernel_check in caplog.text


# Only a long prefill's attention is wrong, on a device with as many processors as an H100.
WRONG_SCALE = """
from dataclasses import replace
from workers.backends.cuda import check, interpreter, tuning
interpreter.INTERPRETER_TUNING = replace(tuning.INTERPRETER_TUNING, processors=132)
interpret = interpreter._interpret
def wrong(launch):
    if launch.constants.get("TILE_QUERIES") == tuning.PREFILL_QUERIES:
        launch = launch._replace(constants=launch.constants | {"SCALE": 1.05 * launch.constants["SCALE"]})
    interpret(launch)
interpreter._interpret = wrong
check.main()
"""


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (WRONG_SCALE, "status 1: Mismatch: log-probabilities differ from float32's"),
        ("import os; os.kill(os.getpid(), 9)", "status -9"),
    ],
    ids=["wrong", "killed"],
)
def test_auto_falls_back_and_reports_the_cause(auto, caplog, code, cause):
    engine = auto(code)
    assert (type(engine.backend).__name__, engine.is_bit_exact) == ("PortableBackend", False)
    assert cause in engine.kernel_check and engine.kernel_check in caplog.text


def test_a_check_that_hangs_is_ended(auto, monkeypatch):
    monkeypatch.setattr(check, "TIMEOUT", 0.2)
    assert "did not end within 0.2 s" in auto("import signal; signal.pause()").kernel_check


def test_kernels_that_were_not_checked_are_not_bit_exact(old):
    engine = start(old, kernels="cuda", no_kernel_check=True)
    assert (engine.is_bit_exact, engine.kernel_check) == (False, None)


def test_a_gpu_does_not_round_float32_weights_unasked(old):
    with pytest.raises(Unsuitable, match="only with --dtype bfloat16"):
        open_cuda(Setup(EngineSettings(), None, old, "gpu:0"))


def test_cuda_needs_a_gpu_or_the_interpreter(old, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(StartupError, match="--kernels cuda cannot run on --device cpu"):
        start(old, kernels="cuda")
    with pytest.raises(StartupError, match="no device gpu:0"):
        start(old, kernels="cuda", device="auto")
