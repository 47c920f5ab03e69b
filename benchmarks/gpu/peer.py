"""What the engine is compared with: PyTorch's copies and matmuls, and transformers' `generate`."""

import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import Any

# The cache of `generate` grows at each token. With fixed segments, PyTorch would keep asking the driver for memory.
os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")

import torch
from torch.nn import functional

from benchmarks.gpu import workloads
from benchmarks.gpu.models import INTERPRETED, config_of
from benchmarks.gpu.parts import Steps
from benchmarks.gpu.results import Values
from orchestrator.checkpoints.architecture import Architecture

DEVICE = "cpu" if INTERPRETED else "cuda"


def _seconds(call: Callable[[], object], repeats: int = 10) -> float:
    """The median time of one call. The first round warms up."""
    rounds = []
    for _ in range(6):
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        torch.get_device_module(DEVICE).synchronize()
        rounds.append((time.perf_counter() - start) / repeats)
    return statistics.median(rounds[1:])


def _random(*shape: int) -> Any:
    """A GPU runs faster on zeros than on real values."""
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE) / shape[-1] ** 0.5


def _bandwidth() -> Values:
    source = _random(1 << (20 if INTERPRETED else 30))
    target = torch.empty_like(source)
    return {"GB/s": 2 * source.nbytes / _seconds(lambda: target.copy_(source)) / 1e9}


def _tensor_cores() -> Values:
    size = 64 if INTERPRETED else 8192
    return {"TFLOP/s": 2 * size**3 / _seconds(partial(functional.linear, *_random(2, size, size))) / 1e12}


def limits(_model: str) -> Steps:
    yield "bandwidth", _bandwidth
    yield "tensor cores", _tensor_cores


@torch.inference_mode()
def _groups(config: dict[str, Any]) -> Values:
    import transformers

    # On an H100 PyTorch prefers cuDNN's attention, which would compile anew for each length, inside the timing.
    torch.backends.cuda.enable_cudnn_sdp(False)
    shape = transformers.AutoConfig.for_model(**config)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(shape, dtype=torch.bfloat16).eval()
    ids = torch.tensor(workloads.new_prompts(config["vocab_size"]), device=DEVICE).repeat_interleave(workloads.GROUP, 0)
    plain = {"do_sample": True, "top_k": None, "eos_token_id": None, "pad_token_id": 0}

    def generate(tokens: int) -> float:
        start = time.perf_counter()
        output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, **plain).cpu()
        return (output.numel() - ids.numel()) / (time.perf_counter() - start)

    generate(2)
    return {"tokens/s": generate(workloads.TOKENS), "transformers": transformers.__version__}


def _matmuls(config: dict[str, Any], rows: int) -> Values:
    """Microseconds for each shape. Several weights take turns, so that none stays in the L2 cache."""
    found = {}
    for inputs, outputs in dict.fromkeys(
        (spec.inputs, spec.outputs) for spec in Architecture.from_config(config).lora_targets
    ):
        left, weights = _random(rows, inputs), cycle(_random(8, outputs, inputs))
        seconds = _seconds(lambda left=left, weights=weights: functional.linear(left, next(weights)), 16)
        found[f"{inputs} to {outputs}, µs"] = seconds * 1e6
    return found


def steps(model: str) -> Steps:
    yield "groups", partial(_groups, config_of(model))
    for rows in workloads.HEIGHTS:
        yield f"cuBLAS, {rows} rows", partial(_matmuls, config_of(model), rows)
