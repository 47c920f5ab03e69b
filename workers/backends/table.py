"""Which back end an engine uses, and on which device."""

import logging
import os
import pkgutil
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.errors import StartupError
from workers.backends.allocators import count_gpus
from workers.backends.ranks.backend import RanksBackend
from workers.backends.setup import Setup, Unsuitable
from workers.model.interface import Backend

if TYPE_CHECKING:
    from orchestrator.settings import EngineSettings

logger = logging.getLogger(__name__)


class Entry(NamedTuple):
    """What is known of a back end without importing it."""

    path: str
    """Called with a `Setup`, this gives the back end or raises `Unsuitable`."""
    devices: tuple[str, ...]
    has_ranks: bool = True
    """Whether it can run a `Share`."""


def candidates(kernels: str) -> dict[str, Entry]:
    """The back ends that `--kernels` allows, the most preferred first."""
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    table = {
        "cpu": Entry("workers.backends.cpu.backend:CpuBackend", ("cpu",)),
        "cuda": Entry("workers.backends.cuda:open_cuda", ("cpu",) if interpreted else ("gpu",)),
        "portable": Entry("workers.backends.portable.backend:PortableBackend", ("cpu", "gpu"), has_ranks=False),
    }
    return {name: entry for name, entry in table.items() if kernels in ("auto", name)}


def open_backend(settings: "EngineSettings", architecture: Architecture, base: Path) -> Backend:
    is_parallel = settings.tensor_parallel_size > 1
    entries = {
        name: entry for name, entry in candidates(settings.kernels).items() if entry.has_ranks or not is_parallel
    }
    if not entries:
        raise StartupError(f"--kernels {settings.kernels} has no tensor parallelism; use the cpu or the cuda kernels")
    device = _choose_device(settings, {kind for entry in entries.values() for kind in entry.devices})
    setup = Setup(settings, architecture, base, device)
    names = [name for name, entry in entries.items() if device.partition(":")[0] in entry.devices]
    refusal = None
    while True:
        path = entries[name := names.pop(0)].path
        try:
            backend: Backend = RanksBackend(path, setup) if is_parallel else pkgutil.resolve_name(path)(setup)
            if settings.compute not in ("float32", backend.dtype):  # The default leaves a GPU its own compute dtype.
                raise Unsuitable(f"it computes in {backend.dtype} here, and --compute asks for {settings.compute}")
        except Unsuitable as cause:
            if not names:
                raise StartupError(f"--kernels {name} cannot be used: {cause}") from None
            refusal = f"using the slower {names[0]} back end on {device}, and not the {name} one: {cause}"
            logger.warning("%s", refusal)
        else:
            backend.kernel_check = backend.kernel_check or refusal
            logger.info("using the %s back end on %s, in %s", name, device, backend.dtype)
            return backend


def _choose_device(settings: "EngineSettings", kinds: set[str]) -> str:
    kind, _, number = settings.device.partition(":")
    if kind == "auto":
        kind = "gpu" if "cpu" not in kinds or ("gpu" in kinds and count_gpus()[0]) else "cpu"
    if kind not in kinds:
        raise StartupError(f"--kernels {settings.kernels} cannot run on --device {settings.device}")
    if kind == "cpu":
        return kind
    index, (count, explanation) = int(number or 0), count_gpus()
    if index >= count:
        raise StartupError(f"no device gpu:{index}: {explanation}")
    if index + (ranks := settings.tensor_parallel_size) > count:
        raise StartupError(f"--tensor-parallel-size {ranks} needs as many GPUs from gpu:{index} on: {explanation}")
    return f"gpu:{index}"
