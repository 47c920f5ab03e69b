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
from workers.model.decoder import decode
from workers.model.kernels.interface import Kernels
from workers.model.kernels.portable import PortableKernels
from workers.model.weights import Weights, load_weights
from workers.scheduling.plan import Plan

# A host is shared with other workers, Redis and often the trainer. A GPU must still hold activations.
_HOST_KV_SHARE = 0.25
_GPU_KV_SHARE = 0.6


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
            kv_share=_HOST_KV_SHARE if gpu is None else _GPU_KV_SHARE,
        )
        self._dtype = None if settings.dtype == "auto" else np.dtype(settings.dtype)
        self._frequencies = rotary.frequencies(architecture)
        threads = settings.threads or host.usable_cores()
        self.kernels: Kernels
        if portable:
            self.kernels = PortableKernels(architecture, settings.block_size, threads, gpu)
        else:
            from workers.model.kernels.cpu.backend import CpuKernels  # only this back end needs Numba

            self.kernels = CpuKernels(architecture, settings.block_size, threads)

    def load(self, folder: Path) -> Weights:
        return load_weights(folder, self.architecture, self.kernels, self._dtype)

    def run(self, plan: Plan, weights: Weights, choices: list[Choice]) -> list[Chosen]:
        """`choices` and the result have one entry for each of the plan's draws."""
        chosen = decode(self.kernels.begin(Batch.from_plan(plan, self._frequencies)), weights, choices)
        if not all(math.isfinite(one.logprob) for one in chosen):
            raise FloatingPointError("the model produced logits that are NaN or infinite")
        for source, target in plan.copies:
            self.kernels.copy_block(source, target)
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
