"""What this process may use of its machine, container limits included."""

import ctypes
import math
import os
from contextlib import suppress

from orchestrator.cgroups import control_groups

POOL_SHARE = 0.25
"""Of the memory that the weights leave, a KV pool on the host takes this much. Redis and the trainer need the rest."""


def available_memory() -> int:
    import psutil  # An engine that keeps everything on a GPU runs without it.

    available = int(psutil.virtual_memory().available)
    for group in control_groups("memory"):
        for limit, usage, cache in (
            ("memory.max", "memory.current", "{}_file"),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_{}_file"),
        ):
            with suppress(OSError, ValueError):  # The group is of the other cgroup version, or has no limit.
                room = int((group / limit).read_text()) - int((group / usage).read_text())
                counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                # Usage counts the page cache, which the kernel gives up before it refuses memory.
                room += sum(int(counts.get(cache.format(state), 0)) for state in ("active", "inactive"))
                available = min(available, max(room, 0))
    return available


def trim_heap() -> None:
    """glibc keeps freed memory for the process until it is told otherwise."""
    with suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in control_groups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = (int(word) for file in files for word in (group / file).read_text().split())
                if quota > 0:
                    cores = min(cores, math.ceil(quota / period))
    return cores


def default_threads(cpu_share: float) -> int:
    # A share such as 1/3 is not exact, and the product must not fall just short of a whole core.
    return max(1, math.floor(usable_cores() * cpu_share + 1e-3))
