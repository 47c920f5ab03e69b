"""`gpu.py` and Triton's launcher over the stand-in driver. tests/backends/test_cuda_driver.py runs these."""

import ctypes
import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from cuda.bindings import driver

from benchmarks.gpu import models
from benchmarks.gpu.runs import finish
from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.attention import Attention, LatentAttention
from orchestrator.checkpoints.changes import Change
from orchestrator.checkpoints.delta_net import DeltaNet
from orchestrator.checkpoints.families import FAMILIES
from orchestrator.checkpoints.layers import LayerSpec
from orchestrator.checkpoints.mlps import Mixture, Mlp, Router
from orchestrator.errors import StartupError
from workers.backends.cuda.device import open_device
from workers.backends.cuda.kernels import rows
from workers.backends.cuda.launch import Launch, Pointer
from workers.backends.cuda.timing import sweep
from workers.backends.cuda.tuning import Tiling, Tuning
from workers.backends.cuda.workspace import Layout
from workers.backends.libcuda import call
from workers.backends.setup import Unsuitable

CONFIG = models.config_of("Qwen3-0.6B", num_hidden_layers=1, vocab_size=128, intermediate_size=256)
faults = ctypes.CDLL("libcuda.so.1").stand_in_faults


def start(config=CONFIG, **settings):
    """The second GPU shows up any call that falls back on the first."""
    limits = {"max_num_seqs": 8, "max_num_batched_tokens": 200, "max_model_len": 536, "num_kv_blocks": 64}
    return models.start(config, device="gpu:1", **limits | settings)


def serve(engine, **fields):
    (samples,) = finish(engine, models.rollout([1] * 100, n=2, max_tokens=3, **fields))
    assert [one.token_ids for one in samples] == [[0, 0, 0]] * 2


def copying(address, grid=(1, 1, 1)):
    pointers = (Pointer(address, "int32"), Pointer(address, "int32"), Pointer(address, "float16"))
    return Launch(rows.copy_blocks, grid, pointers, {"PIECES": 1, "WIDTH": 64, "TILE": 64})


def test_the_timing_stays_within_the_drivers_rules_and_leaves_out_what_does_not_fit():
    device, before = open_device("gpu:1"), faults()
    reference, too_large = device.tuning.candidates["shrink"][0], Tiling(depth=256, stages=8, programs=1)
    tuning = device.tuning.untimed()
    tuning = replace(tuning, candidates=tuning.candidates | {"shrink": (reference, too_large)})
    layout = Layout(Architecture.from_config(CONFIG), "bfloat16", 16, 200, 8, 536)
    _, run = next(sweep(device, layout, tuning))
    trial = run()
    # Nothing is computed here, so no candidate is shown to have the reference's bits.
    assert [(one.seconds is None, one.same_bits) for one in trial.results] == [(False, False), (True, False)]
    assert (trial.best, faults()) == (0, before)


def test_an_engine_serves_updates_and_sleeps_within_the_drivers_rules(monkeypatch):
    for_gpu, before = Tuning.for_gpu, faults()
    monkeypatch.setattr(Tuning, "for_gpu", lambda *gpu: for_gpu(*gpu).untimed())
    engine = start()
    device = engine.backend.device
    engine.assign("adapted", engine.lanes[""].weights, models.random_adapter(engine, 16), "0", 0, keep_kv=False)
    serve(engine, policy="adapted", logprobs=2, presence_penalty=1.0, prompt_logprobs=0)

    with ThreadPoolExecutor(1) as loader:
        staged = loader.submit(lambda: [models.random_weights(engine, seed) for seed in range(5)][-1])
        while not staged.done():
            engine.backend._graphs.clear()
            serve(engine)
    engine.assign("", staged.result(), None, "1", 1, keep_kv=False)
    serve(engine)

    def changes(name):
        yield Change(0, np.arange(3), np.ones(3, np.float32))

    with ThreadPoolExecutor(1) as loader:
        staged = loader.submit(engine.patch, engine.lanes[""].weights, changes)
        while not staged.done():
            engine.backend._graphs.clear()
            serve(engine)
    engine.assign("", staged.result(), None, "patched", 1, keep_kv=False)
    serve(engine)

    device.trim()
    filler = device.allocate(device.free_memory() - 1000)
    assert engine.patch(engine.lanes[""].weights, changes) is None
    staged = models.random_weights(engine, 2)
    assert staged.staging.pinned is not None
    engine.assign("", staged, None, "2", 2, keep_kv=False)
    serve(engine)

    del filler, staged
    engine.release(weights=True, kv_cache=True)
    assert device.free_memory() == call(driver.cuMemGetInfo)[1]
    engine.restore_kv()
    engine.assign("", models.random_weights(engine, 0), None, "3", 3, keep_kv=False)
    serve(engine)

    with ThreadPoolExecutor(1) as collector:  # Any thread may be the one that frees graphs, events and pinned memory.
        engine = device = None
        collector.submit(gc.collect).result()
    assert faults() == before


def test_every_kind_of_layer_is_launched_within_the_drivers_rules(monkeypatch):
    """One small model has them all, since each shape takes its time to compile."""
    mixture = Mixture(Router(4, 2, choice_bias=True), 64, Mlp(64), shared_gate=True)
    latent = LatentAttention(2, 1, 48, unrotated=32, query_rank=None, key_dim=16, value_dim=32)
    mixers = (DeltaNet(1, 2, 32, 32, 4), Attention(2, 1, 32, unrotated=16, window=40, sinks=True), latent)
    family = SimpleNamespace(DEFAULTS={}, layers=lambda _: [LayerSpec(mixer, mixture) for mixer in mixers])
    monkeypatch.setitem(FAMILIES, "every_kind", family)
    for_gpu, before = Tuning.for_gpu, faults()
    monkeypatch.setattr(Tuning, "for_gpu", lambda *gpu: for_gpu(*gpu).untimed())
    engine = start(CONFIG | {"model_type": "every_kind", "hidden_size": 64})
    engine.assign("adapted", engine.lanes[""].weights, models.random_adapter(engine, 16), "0", 0, keep_kv=False)
    serve(engine, return_routed_experts=True)
    serve(engine, policy="adapted")
    assert faults() == before


def test_a_device_that_is_opened_again_frees_what_was_left_on_it():
    open_device("gpu:1").allocate(60 << 30)
    device = open_device("gpu:1")
    device.trim()
    assert device.free_memory() > 60 << 30


def test_the_check_at_start_refuses_a_device_that_computes_nothing():
    with pytest.raises(StartupError, match="--kernels cuda cannot be used: its check ended with status 1: Mismatch"):
        start(no_kernel_check=False)


@pytest.mark.parametrize("kernels", ["auto", "cuda"])
def test_a_driver_that_is_too_old_stops_the_worker(kernels, monkeypatch):
    monkeypatch.setenv("STAND_IN_VERSION", "12080")
    with pytest.raises(StartupError, match=r"driver is too old: it supports CUDA 12\.8, .* need CUDA 13"):
        start(kernels=kernels, no_kernel_check=False)


def test_an_earlier_gpu_needs_only_cuda_12_and_one_before_ampere_is_unsuitable(monkeypatch):
    monkeypatch.setenv("STAND_IN_VERSION", "12020")
    monkeypatch.setenv("STAND_IN_CAPABILITY", "80")
    device = open_device("gpu:1")
    buffer, before = device.allocate(256), faults()
    device.capture([copying(buffer.address)])()
    assert faults() == before
    monkeypatch.setenv("STAND_IN_CAPABILITY", "75")
    with pytest.raises(Unsuitable, match=r"this GPU has 7\.5"):
        open_device("gpu:1")


def test_a_pytorch_without_cuda_is_not_asked_for_the_device(monkeypatch):
    names = ("is_available", "current_device", "set_device", "get_device_capability")
    cuda = SimpleNamespace(**dict.fromkeys(names, lambda *_: pytest.fail("Triton asked PyTorch")))
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    device = open_device("gpu:1")
    buffer, before = device.allocate(256), faults()
    device.capture([copying(buffer.address)])()
    assert faults() == before


def test_the_stand_in_refuses_what_a_driver_would(capfd):
    device, other = open_device("gpu:1"), open_device("gpu:0")
    buffer, freed, pinned = device.allocate(256), device.allocate(256).address, device.pinned(512)
    device.trim()

    def allocate_in_a_capture():
        call(driver.cuStreamBeginCapture, device._stream, driver.CUstreamCaptureMode(1))
        driver.cuMemAlloc(256)
        call(driver.cuStreamEndCapture, device._stream)

    refusals = {
        "the target is out of bounds": lambda: device.queue_upload(buffer.address, pinned),
        "the source is out of bounds": lambda: device.queue_download(pinned, buffer.address),
        "the target is not pinned": lambda: device.queue_download(np.empty(8), buffer.address),
        "the grid is too large": lambda: device.capture([copying(buffer.address, (1, 1 << 16, 1))]),
        "cuGraphLaunch: copy_blocks": lambda: device.capture([copying(freed)])(),
        "the capture was spoiled": allocate_in_a_capture,
        "this thread has no context": lambda: ThreadPoolExecutor().submit(call, driver.cuMemGetInfo).result(),
        "not of this context": lambda: call(driver.cuStreamSynchronize, other._stream),
    }
    for cause, attempt in refusals.items():
        with pytest.raises(RuntimeError):
            attempt()
        assert cause in capfd.readouterr().err
    with pytest.raises(MemoryError):
        device.allocate(device.free_memory() + 1)
