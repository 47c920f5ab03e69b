"""What lies between the kernels and a GPU: the driver's rules, the assembler's hazard and Paddle's devices."""

import os
import subprocess
import sys

import pytest
from triton import knobs

from orchestrator.errors import StartupError
from tests.gpu import stand_in
from tests.gpu.hazards import overwritten_inputs
from tests.stack import ROOT
from workers.backends import allocators
from workers.backends.paddle_tensors import paddle


def test_the_back_end_runs_over_the_stand_in_driver(tmp_path):
    command = [sys.executable, "-m", "pytest", "--noconftest", "-q", "-p", "no:cacheprovider"]
    command += ["-W", "error::pytest.PytestUnraisableExceptionWarning", "tests/gpu/over_stand_in.py"]
    environment = stand_in.environment(stand_in.build(tmp_path))
    child = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stdout + child.stderr


MULTIPLY = "HGMMA.64x64x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0"
OTHER = MULTIPLY.replace("R8", "R16")
WAIT, LEAVE_ONE = "WARPGROUP.DEPBAR.LE gsb0, 0x0", "WARPGROUP.DEPBAR.LE gsb0, 0x1"


@pytest.mark.parametrize(
    ("lines", "is_faulty"),
    [
        ([MULTIPLY, "MOV R11, R2", WAIT], True),
        ([MULTIPLY, "MOV R12, R8", "STS [R8], R9", "ISETP.GT.AND P0, PT, R8, R9, PT", WAIT, "MOV R8, R2"], False),
        ([MULTIPLY, "SHFL.BFLY PT, R9, R2, 0x1, 0x1f", WAIT], True),
        ([MULTIPLY, LEAVE_ONE, "MOV R8, R2", WAIT], True),
        ([MULTIPLY, OTHER, LEAVE_ONE, "MOV R8, R2", WAIT], False),
        (["LDSM.16.M88.4 R8, [R2]", MULTIPLY, LEAVE_ONE, "@P0 BRA `(.L_x_0)", WAIT], True),
        (["LDSM.16.M88.4 R8, [R2]", MULTIPLY, WAIT, "@P0 BRA `(.L_x_0)"], False),
    ],
)
def test_a_write_is_a_hazard_until_the_instruction_that_reads_the_register_has_been_waited_for(lines, is_faulty):
    code = ".L_x_0:\n" + "".join(f"    /*{16 * at:04x}*/    {line} ;\n" for at, line in enumerate([*lines, "EXIT"]))
    assert bool(overwritten_inputs(code)) == is_faulty


WITNESS = """
import triton, triton.language as tl
from tests.gpu.compile import inspect
from workers.backends.cuda.launch import Launch, Pointer

@triton.jit
def doubled_matmul(left, right, target):
    rows, inputs, sums = tl.arange(0, 64), tl.arange(0, 32), tl.zeros((64, 64), tl.float32)
    for start in range(0, 4096, 32):
        places = start + rows[:, None] * 4096 + inputs[None, :]
        sums = tl.dot(2 * tl.load(left + places), tl.trans(tl.load(right + places)), sums)
    tl.store(target + rows[:, None] * 64 + rows[None, :], sums)

pointers = (Pointer(0, "float16"), Pointer(0, "float16"), Pointer(0, "float32"))
print(inspect(Launch(doubled_matmul, (1, 1, 1), pointers, {}, stages=3), 90)[1])
"""


def test_compiling_finds_the_hazard_that_cuda_12_assembles_and_cuda_13_does_not(tmp_path):
    (script := tmp_path / "witness.py").write_text(WITNESS)

    def faults(assembler):
        variables = {"TRITON_INTERPRET": "0", "TRITON_PTXAS_BLACKWELL_PATH": assembler.path, "PYTHONPATH": str(ROOT)}
        return subprocess.check_output([sys.executable, script], env=os.environ | variables, text=True)

    assert "overwrites the inputs of a running HGMMA" in faults(knobs.nvidia.ptxas)
    assert faults(knobs.nvidia.ptxas_blackwell) == "[]\n"


def test_paddle_is_kept_to_the_workers_gpu_before_it_opens_one(monkeypatch):
    calls = []  # Paddle's CPU build has neither the flag nor the device.
    monkeypatch.setattr(paddle, "set_flags", calls.append)
    monkeypatch.setattr(paddle, "set_device", calls.append)
    allocators.PaddleAllocator("gpu:3")
    assert calls == [{"FLAGS_selected_gpus": "3"}, "gpu:3"]


def test_a_gpu_that_only_the_driver_sees_stops_the_worker(monkeypatch):
    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: True)
    monkeypatch.setattr(paddle.device.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(allocators, "_count_with_driver", lambda: (0, ""))
    assert allocators.count_gpus() == (0, "Paddle sees 0 GPUs")
    monkeypatch.setattr(allocators, "_count_with_driver", lambda: (1, ""))
    with pytest.raises(StartupError, match="probably too old"):
        allocators.count_gpus()
