"""The cuda back end as users run it: the whole stack, and `make compile-gpu`."""

import os
import subprocess
import sys

import numpy as np
import pytest

from tests import plain_llama
from tests.stack import ROOT
from tests.tiny import write_tiny_model
from tests.up import Up


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
def test_the_whole_stack_serves_before_and_after_an_update(tmp_path, kind):
    folders = [write_tiny_model(tmp_path / str(seed), seed, model_type=kind) for seed in range(2)]
    prompt = list(range(3, 23))
    options = {"kernels": "cuda", "no_flower": True} | ({} if kind == "qwen2" else {"no_kernel_check": True})
    with Up(tmp_path, folders[0], **options) as up, up.await_ready().client() as client:
        assert "using the cuda back end" in up.log()
        (worker,) = client.status()["workers"]
        assert worker["is_bit_exact"] == (kind == "qwen2")
        if kind == "qwen2":
            assert "bits are equal" in worker["kernel_check"] and worker["kernel_check"] in up.log()
        for label, folder in enumerate(folders):
            client.publish(folder)
            for sample in client.generate(prompt, n=2, max_tokens=3, ignore_eos=True)["samples"]:
                rows = plain_llama.logprobs(folder, prompt + sample["token_ids"])[len(prompt) - 1 :]
                assert sample["logprobs"] == pytest.approx(rows[np.arange(3), sample["token_ids"]], abs=2e-3)
                assert sample["weight_versions"] == [{"version": str(label), "start": 0, "end": 3}]


def run_python(*arguments, interpreted):
    environment = os.environ | {"TRITON_INTERPRET": str(int(interpreted))}
    child = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    return child.returncode, child.stdout + child.stderr


@pytest.mark.parametrize(
    ("model", "capability", "only", "count"),
    [
        (
            "Qwen3-8B",
            "90",
            "^(?!matmul|shrink|expand)|'INPUTS': 12288.*'TILE_OUTPUTS': (32|256)|shrink.*12288|'STRIDE': 2",
            19,
        ),
        ("Qwen3-8B", "89", "attend|: 24576.*'TILE_ROWS': 128.*'TILE_OUTPUTS': 128, 'TILE_INPUTS': 64", 5),
        ("Qwen3-8B", "80", "attend.*'TILE_QUERIES': 128", 1),
        ("Qwen3.5-35B-A3B", "90", "^recur|^stack.*'INPUTS': 512.*'TILE_ROWS': 128|: 257.*'TILE_OUTPUTS': 16", 4),
        ("Moonlight-16B-A3B", "89", "^attend.*'TILE_QUERIES': 32", 1),
    ],
)
def test_kernels_compile_for_real_gpus(model, capability, only, count):
    choice = ["--models", model, "--dtypes", "bfloat16", "--capabilities", capability, "--only", only]
    status, output = run_python("-m", "tests.gpu.compile", *choice, interpreted=False)
    assert (status, output.splitlines()[-1]) == (0, f"{count} passed, 0 failed"), output


def test_compiling_finds_spills_too_much_shared_memory_other_instructions_and_no_pipeline():
    code = """
from tests.gpu.compile import inspect, variants
matmul = next(launch for launch in variants("Qwen3-0.6B", "float16", 90).values() if "ACTION" in launch.constants)
for rows, outputs, warps, stages, capability in ((128, 128, 2, 5, 89), (16, 32, 4, 2, 90)):
    constants = matmul.constants | {"TILE_ROWS": rows, "TILE_OUTPUTS": outputs}
    print(inspect(matmul._replace(constants=constants, warps=warps, stages=stages), capability)[1])
attend = next(launch for launch in variants("Qwen3-8B", "bfloat16", 90).values() if "SPLIT" in launch.constants)
print("Three stages:", inspect(attend._replace(stages=3), 90)[1])
"""
    _, output = run_python("-c", code, interpreted=False)
    assert all(fault in output for fault in ("spills", "bytes of shared memory", "['HMMA'], not HGMMA")), output
    assert "Three stages: ['waits for all its loads before it multiplies']" in output
