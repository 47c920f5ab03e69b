"""`make compile-gpu`: builds every kernel that real models select, for real GPUs, without one."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from subprocess import DEVNULL
from typing import NamedTuple

import triton

from benchmarks.gpu.models import CONFIGS
from orchestrator.checkpoints.architecture import Architecture
from tests.gpu.hazards import overwritten_inputs
from workers.backends.cuda.step import every_launch
from workers.backends.cuda.tuning import Tuning
from workers.backends.cuda.workspace import Layout
from workers.model.share import Share


class Gpu(NamedTuple):
    processors: tuple[int, ...]
    shared_bytes: int
    instruction: str


# The processors are those of an A30 and an A100; an L4, an RTX 4090 and an L40S; and an H100 for PCIe and for SXM.
GPUS = {
    80: Gpu((56, 108), 163 << 10, "HMMA"),
    89: Gpu((58, 128, 142), 99 << 10, "HMMA"),
    90: Gpu((114, 132), 227 << 10, "HGMMA"),
}
MATMULS = ("matmul", "stack_matmul", "attend", "shrink", "expand")
PIPELINED = ("matmul", "stack_matmul", "attend", "shrink")


def variants(model, dtype, capability, ranks=1):
    """The distinct launches of an engine with up to 1,024 sequences and 16,384 tokens in a step."""
    architecture = Architecture.from_config(CONFIGS[model])
    architecture = Share.of(architecture, 0, ranks) if ranks > 1 else architecture
    layout = Layout(architecture, dtype, 16, 16_384, 1024, architecture.max_positions)
    tunings = [Tuning.for_gpu(capability, processors) for processors in GPUS[capability].processors]
    return {launch.variant: launch for tuning in tunings for launch in every_launch(layout, tuning)}


def fetches_ahead(code):
    """Whether the loop that multiplies copies asynchronously, and leaves copies in flight whenever it waits."""
    loop = re.split(r"tt\.dot|warp_group_dot", code)[0].rpartition("scf.for")[2]
    in_flight = re.findall(r"async_wait.*num = (\d+)", loop)
    return bool(in_flight) and "0" not in in_flight


def inspect(launch, capability, most_spilled=0):
    """A line about the compiled launch, and its faults."""
    compiled, gpu = launch.compile(capability), GPUS[capability]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
        code = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, cubin.name], text=True, stderr=DEVNULL)
    used = {name: int(value) for name, value in re.findall(r"(REG|STACK|LOCAL|SHARED):(\d+)", usage)}
    shared, instructions = compiled.metadata.shared, set(re.findall(r"\b(HG?MMA)\.", code))
    faults = []
    if used["STACK"] + used["LOCAL"] > most_spilled:
        faults.append(f"spills {used['STACK'] + used['LOCAL']} bytes")
    if shared > gpu.shared_bytes:
        faults.append(f"needs {shared} bytes of shared memory, and the GPU has {gpu.shared_bytes}")
    if launch.kernel.__name__ in MATMULS and instructions != {gpu.instruction}:
        faults.append(f"multiplies with {sorted(instructions) or 'no tensor-core instruction'}, not {gpu.instruction}")
    if launch.kernel.__name__ in PIPELINED and not fetches_ahead(compiled.asm["ttgir"]):
        faults.append("waits for all its loads before it multiplies")
    if hazards := overwritten_inputs(code):
        faults.append(f"overwrites the inputs of a running HGMMA, with {hazards[0]}")
    sizes = " ".join(f"{name}={value}" for name, value in launch.constants.items() if re.search("PUTS|TILE", name))
    types = "/".join(sorted({pointer.dtype for pointer in launch.pointers if pointer.dtype.endswith("16")}))
    line = f"{capability} {launch.kernel.__name__} {types} {sizes}: {used['REG']} registers, {shared >> 10} KiB shared"
    return line, faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CONFIGS, default=list(CONFIGS))
    parser.add_argument("--dtypes", nargs="+", choices=["bfloat16", "float16"], default=["bfloat16", "float16"])
    parser.add_argument("--capabilities", nargs="+", type=int, choices=GPUS, default=list(GPUS))
    parser.add_argument("--ranks", type=int, default=1, help="Compile for the first of this many ranks.")
    parser.add_argument("--only", default="", help="A regular expression for the kernels' names and constants.")
    parser.add_argument("--most-spilled", type=int, default=0, metavar="BYTES", help="What a thread may spill.")
    asked = parser.parse_args()
    jobs = {
        (capability, variant): (launch, capability)
        for capability, model, dtype in product(asked.capabilities, asked.models, asked.dtypes)
        for variant, launch in variants(model, dtype, capability, asked.ranks).items()
        if re.search(asked.only, f"{launch.kernel.__name__} {launch.constants}")
    }
    failed = 0
    with ThreadPoolExecutor(os.cpu_count()) as compilers:
        for line, faults in compilers.map(lambda job: inspect(*job, asked.most_spilled), jobs.values()):
            print("; FAILED: ".join([line, *faults]), flush=True)
            failed += bool(faults)
    print(f"{len(jobs) - failed} passed, {failed} failed")
    sys.exit(1 if failed or not jobs else 0)


if __name__ == "__main__":
    main()
