"""The back end for NVIDIA GPUs: batch-invariant Triton kernels, replayed as CUDA graphs."""

import importlib.util
import logging
from dataclasses import replace

from workers.backends.setup import Setup, Unsuitable
from workers.model.interface import Backend

logger = logging.getLogger(__name__)


def open_cuda(setup: Setup) -> Backend:
    if not all(map(importlib.util.find_spec, ("triton", "cuda"))):
        raise Unsuitable("it needs Triton and NVIDIA's Python bindings; install Regatta as regatta-rl[triton]")
    if setup.device != "cpu" and setup.weights_dtype == "float32":
        raise Unsuitable("it computes in 16 bits, and rounds float32 weights only with --dtype bfloat16 or float16")

    from workers.backends.cuda import check, nccl
    from workers.backends.cuda.backend import CudaBackend
    from workers.backends.cuda.device import open_device

    if setup.device != "cpu":
        from workers.backends.cuda.gpu import usable_capability

        usable_capability(int(setup.device.partition(":")[2]))
        if setup.share:
            nccl.require()
    # A rank checks its device alone, on a whole model that has only the rank's own heads.
    model = replace(share.whole, layers=share.layers) if (share := setup.share) else setup.architecture
    # The check ends before this process opens the device, which may allow only one process at a time.
    finding = (
        None if setup.settings.no_kernel_check else check.run(setup._replace(architecture=model, shared_memory=None))
    )
    backend = CudaBackend(setup, open_device(setup.device))
    if finding:
        backend.is_bit_exact, backend.kernel_check = finding.has_equal_bits, str(finding)
        logger.log(logging.INFO if finding.has_equal_bits else logging.WARNING, "checked the cuda kernels: %s", finding)
    return backend
