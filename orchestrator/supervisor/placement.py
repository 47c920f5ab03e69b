"""Divides one machine among its workers."""

import importlib.metadata
import os
import pkgutil
import subprocess

import psutil
from more_itertools import grouper

from orchestrator.errors import StartupError
from orchestrator.settings import EngineSettings


def divide(workers: int, engine: EngineSettings, weight_bytes: int) -> list[dict[str, str]]:
    """Return the variables that give each worker its devices, and its share of the cores and the memory."""
    if workers == 1:
        return [{}]
    # The table is found by name, as the worker role is, because the orchestrator also installs without the workers.
    backends = pkgutil.resolve_name("workers.backends.table:candidates")(engine.kernels).values()
    may_use_gpu = engine.device in ("auto", "gpu") and any("gpu" in backend.devices for backend in backends)
    gpus = _find_gpus() if may_use_gpu else []
    if not gpus and not engine.device.startswith("gpu"):
        _check_memory(workers, weight_bytes)
    ranks = engine.tensor_parallel_size
    if 0 < len(gpus) < ranks:
        raise StartupError(f"--tensor-parallel-size {ranks} needs as many GPUs, and this host has {len(gpus)}")
    groups = [",".join(group) for group in grouper(gpus, ranks, incomplete="ignore")]
    devices = [groups[index % len(groups)] if groups else None for index in range(workers)]
    return [
        {
            "REGATTA_CPU_SHARE": str(engine.cpu_share / workers),
            "REGATTA_MEMORY_SHARE": str(engine.memory_share / devices.count(device)),
            "REGATTA_DEVICE_WORKERS": str(engine.device_workers * devices.count(device)),
        }
        | ({"CUDA_VISIBLE_DEVICES": device} if device else {})
        for device in devices
    ]


def _find_gpus() -> list[str]:
    """The GPUs that workers may be spread over. Asking Paddle would cost seconds."""
    try:
        importlib.metadata.version("paddlepaddle-gpu")
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        if listed is None:
            query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
            listed = subprocess.check_output(query, text=True, timeout=30)
    except (importlib.metadata.PackageNotFoundError, OSError, subprocess.SubprocessError):
        return []
    return [gpu for gpu in listed.replace(",", " ").split() if gpu != "-1"]


def _check_memory(workers: int, weight_bytes: int) -> None:
    """An engine checks its own needs, but several that start together would all count the same free memory."""
    needed, free = 2 * workers * weight_bytes, psutil.virtual_memory().available
    if needed > free:
        raise StartupError(
            f"too little memory: {free >> 20:,} MiB is free, but {workers} workers need {needed >> 20:,} MiB "
            "for 2 copies of the weights each; use fewer --workers"
        )
