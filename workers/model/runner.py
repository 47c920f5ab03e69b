"""Runs plans on one device with one back end."""

import math
from pathlib import Path

import numpy as np
import paddle

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.files import read_json
from orchestrator.errors import StartupError
from orchestrator.settings import EngineSettings
from workers.model import host, rotary
from workers.model.batch import Batch
from workers.model.capacity import plan_capacity
from workers.model.choice import Choice, Chosen
from workers.model.decoder import run_head, run_layers
from workers.model.kernels.interface import Kernels
from workers.model.kernels.portable import PortableKernels
from workers.model.weights import Weights, load_weights
from workers.scheduling.plan import Plan

# A host is shared with other workers, Redis and often the trainer. A GPU must still hold activations.
_HOST_KV_SHARE = 0.25
_GPU_KV_SHARE = 0.6
SCORED_ROWS = 64
"""A prompt's logits are made this many rows at a time, since each row is as long as the vocabulary."""


class Runner:
    def __init__(self, settings: EngineSettings, base: Path) -> None:
        self.architecture = architecture = Architecture.from_folder(base)
        gpu = _choose_gpu(settings)
        portable = gpu is not None or settings.kernels == "portable"
        self.capacity = plan_capacity(
            settings,
            architecture,
            weight_item_bytes=4 if portable else _weight_item_bytes(settings, base),
            available=host.available_memory() if gpu is None else _free_gpu_memory(gpu),
            kv_share=settings.memory_share * (_HOST_KV_SHARE if gpu is None else _GPU_KV_SHARE),
        )
        self._dtype = None if settings.dtype == "auto" else np.dtype(settings.dtype)
        self._frequencies = rotary.frequencies(architecture)
        threads = settings.threads or default_threads(settings.cpu_share)
        self.kernels: Kernels
        if portable:
            self.kernels = PortableKernels(architecture, settings.block_size, threads, gpu)
        else:
            from workers.model.kernels.cpu.backend import CpuKernels  # only this back end needs Numba

            self.kernels = CpuKernels(architecture, settings.block_size, threads)

    def load(self, folder: Path) -> Weights:
        return load_weights(folder, self.architecture, self.kernels, self._dtype)

    def run(
        self, plan: Plan, weights: Weights, choices: list[Choice], scoring: dict[int, list[Choice]]
    ) -> tuple[list[Chosen], dict[int, list[Chosen]]]:
        """`choices` has one entry for each draw. `scoring[i]` has one for each leading token of `plan.work[i]`."""
        batch = Batch.from_plan(plan, self._frequencies)
        step = self.kernels.begin(batch)
        hidden = run_layers(step, weights)
        drawn = _finite(run_head(step, weights, hidden, choices))
        scored: dict[int, list[Chosen]] = {index: [] for index in scoring}
        for index, forced in scoring.items():
            for first in range(0, len(forced), SCORED_ROWS):
                some = forced[first : first + SCORED_ROWS]
                head = self.kernels.begin(batch.choosing_from(batch.bounds[index] + first, len(some)))
                scored[index] += _finite(run_head(head, weights, hidden, some))
        for source, target in plan.copies:
            self.kernels.copy_block(source, target)
        return drawn, scored


def default_threads(cpu_share: float) -> int:
    # A share such as 1/3 is not exact, and the product must not fall just short of a whole core.
    return max(1, math.floor(host.usable_cores() * cpu_share + 1e-3))


def _finite(chosen: list[Chosen]) -> list[Chosen]:
    if not all(math.isfinite(one.logprob) for one in chosen):
        raise FloatingPointError("the model produced logits that are NaN or infinite")
    return chosen


def _choose_gpu(settings: EngineSettings) -> int | None:
    count = paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0
    if settings.device == "cpu" or (settings.device == "auto" and (not count or settings.kernels == "cpu")):
        paddle.set_device("cpu")
        return None
    if settings.kernels == "cpu":
        raise StartupError(f"--kernels cpu cannot run on --device {settings.device}")
    index = int(settings.device.partition(":")[2] or 0)
    if index >= count:
        cause = f"Paddle sees {count} GPUs" if paddle.is_compiled_with_cuda() else "this Paddle is built without CUDA"
        raise StartupError(f"no device {settings.device}: {cause}")
    paddle.set_device(f"gpu:{index}")
    return index


def _free_gpu_memory(index: int) -> int:
    free, _total = paddle.cuda.mem_get_info(index)
    return int(free)


def _weight_item_bytes(settings: EngineSettings, base: Path) -> int:
    config = read_json(base / "config.json")
    name = config.get("dtype") or config.get("torch_dtype") if settings.dtype == "auto" else settings.dtype
    return 2 if name in ("bfloat16", "float16") else 4
