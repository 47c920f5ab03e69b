"""`python -m benchmarks.gpu`: what it needs, what it survives, and how it works out its figures."""

import json
import os
import re
import select
import signal
import subprocess
import sysconfig
import venv
from importlib.metadata import distribution
from pathlib import Path

import pytest

from benchmarks.gpu import models
from benchmarks.gpu.__main__ import PARTS
from benchmarks.gpu.figures import prefill_operations
from benchmarks.gpu.parts import run_parts
from benchmarks.gpu.report import report
from benchmarks.gpu.results import Result, Results
from benchmarks.gpu.workloads import DECODING
from orchestrator.checkpoints.architecture import Architecture
from orchestrator.settings import EngineSettings
from tests.stack import ROOT

# These are the packages that docs/how-to/gpu.md lists, and those that come with them. Only the peer needs PyTorch.
LISTED = ("triton", "cuda-bindings", "pytest", "ml-dtypes", "psutil")
THEIR_NEEDS = ("numpy", "typing-extensions", "pluggy", "iniconfig", "packaging", "pygments")


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for package in map(distribution, LISTED + THEIR_NEEDS):
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            (site / name).symlink_to(package.locate_file(name))
    return folder / "bin/python"


def start(python, output, *arguments, **environment):
    command = [python, "-m", "benchmarks.gpu", "--output", output, *arguments]
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": ""} | environment
    return subprocess.Popen(
        command, cwd=ROOT, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def test_it_runs_with_the_listed_packages_and_goes_on_after_being_cut_off(bare_python, tmp_path):
    parts = ("--parts", "tests", "engine", "kernels", "sweep")
    quick = {"PYTEST_ADDOPTS": "-k 'check or sampler or update or sleep'"}

    def saved():
        return json.loads((tmp_path / "Qwen3-8B-on-interpreter.json").read_text())["results"]

    with start(bare_python, tmp_path, *parts, **quick) as first:
        assert any(line.startswith("engine, decoding 1: ") for line in first.stdout)
        first.terminate()
        assert "Unfinished: limits, engine, peer, kernels, sweep, shapes, mixtures." in first.stdout.read()
    before = saved()
    with start(bare_python, tmp_path, *parts, **quick) as second:
        output = second.stdout.read()
    assert second.returncode == 0, output
    assert output.startswith(f"Keeping {len(before)} results of an earlier run")
    assert saved()[: len(before)] == before
    assert "| Bits alone and scored | equal | equal | met |" in output
    assert re.search(r"kernels, adapters: .*shrink.*", output)
    assert re.search(r"sweep, matmul .*fastest", output)


def test_without_a_gpu_it_says_how_to_rehearse(bare_python, tmp_path):
    with start(bare_python, tmp_path, TRITON_INTERPRET="0", CUDA_VISIBLE_DEVICES="") as command:
        assert re.fullmatch(r"There is no GPU to use .* TRITON_INTERPRET=1 .*\n", command.stdout.read())
    assert command.returncode == 1


def test_its_settings_are_a_workers_defaults():
    ours = vars(models.settings())
    assert {name for name in ours if ours[name] != EngineSettings.model_fields[name].default} <= {
        "kernels",
        "no_kernel_check",
    }


def troubled():
    def hang():
        signal.setitimer(signal.ITIMER_REAL, min(signal.getitimer(signal.ITIMER_REAL)[0], 0.01))
        while True:
            signal.pause()

    yield "first", lambda: {"process": os.getpid()}
    yield "raises", lambda: 1 / 0
    yield "dies", lambda: os.kill(os.getpid(), signal.SIGKILL)
    yield "hangs", hang
    yield "differs", lambda: {"equal": False}
    yield "last", lambda: {"process": os.getpid()}


def without_setup():
    raise MemoryError("no room")


def healthy():
    yield "one", lambda: {"ms": 0.0}
    yield "two", dict


def run(folder, *parts, **more):
    results = Results(folder, "results", lambda _: "")
    run_parts({part: f"{__name__}:{part}" for part in parts}, (), results, 200, **more)
    return results


def test_a_fault_or_a_hang_costs_one_step_and_is_repeated_only_on_request(tmp_path, capsys):
    results = run(tmp_path, "troubled", "without_setup", "healthy")
    assert [str(result) for result in results if "process" not in result.values] == [
        "troubled, raises: FAILED: ZeroDivisionError: division by zero",
        "troubled, dies: FAILED: its process ended with status -9",
        "troubled, hangs: FAILED: it did not end within 200 s",
        "troubled, differs: FAILED: equal: False",
        "without_setup, setup: FAILED: MemoryError: no room",
        "healthy, one: ms: 0",
        "healthy, two: passed",
    ]
    assert results.get("troubled", "first").values != results.get("troubled", "last").values
    assert " in hang\n" in results.path("log").read_text()

    results.forget(["troubled", "healthy"], re.compile("differs|no room"))
    capsys.readouterr()
    run(tmp_path, "troubled", "without_setup", "healthy")
    assert capsys.readouterr().out == "troubled, differs: FAILED: equal: False\n"


def leaves_a_process(fifo):
    def step():
        subprocess.Popen(["sleep", "1000"], stdout=os.open(fifo, os.O_WRONLY))
        raise TimeoutError

    yield "step", step


def test_the_processes_of_a_failed_step_are_ended(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    with os.fdopen(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)) as held_by_the_process:
        results = Results(tmp_path, "results", lambda _: "")
        run_parts({"part": f"{__name__}:leaves_a_process"}, (fifo,), results, 200)
        assert results.get("part", "step").error == "TimeoutError:"
        assert select.select([held_by_the_process], [], [], 30)[0]


def test_a_part_that_has_had_its_turn_lets_the_others_go_first(tmp_path):
    results = Results(tmp_path, "results", lambda _: "")
    run_parts(dict.fromkeys("ab", f"{__name__}:healthy"), (), results, 200, turn=1e-9)
    assert [result[:2] for result in results] == [("a", "one"), ("b", "one"), ("a", "two"), ("b", "two")]


def test_a_failing_test_is_reported_with_its_cause_and_a_passing_one_with_its_values(tmp_path):
    file = tmp_path / "test_three.py"
    tests = ("another_shape(): pass", "bad(): 1 / 0", "good(record_property): record_property('error', 0.5)")
    file.write_text("".join(f"def test_{test}\n" for test in tests))
    results = Results(tmp_path, "results", lambda _: "")
    run_parts({part: PARTS[part] for part in ("tests", "shapes")}, ("", file), results, 200)
    assert list(map(str, results)) == [
        "tests, bad: FAILED: RuntimeError: ZeroDivisionError: division by zero",
        "tests, good: error: 0.5",
        "shapes, another_shape: passed",
    ]


def test_figures_are_set_against_their_targets(tmp_path):
    results = Results(tmp_path, "results", lambda saved: report("Title", (), saved))
    for part, step, values in [
        ("limits", "bandwidth", {"GB/s": 3000}),
        ("limits", "tensor cores", {"TFLOP/s": 800}),
        ("engine", f"decoding {DECODING[0]}", {"GB": 15, "ms": 6.25}),
        ("engine", f"decoding {DECODING[1]}", {"GB": 21, "ms": 10}),
        ("engine", "prefill", {"TFLOP": 60, "ms": 100}),
        ("engine", "groups", {"tokens/s": 10_000}),
        ("engine", "adapters", {"tokens/s": 8000}),
        ("peer", "groups", {"tokens/s": 800}),
        ("engine", "bits", {"in a crowd": True, "scored": False}),
    ]:
        results.add(Result(part, step, 1, values))
    rows = [line.split(" | ", 1)[1] for line in results.path("md").read_text().splitlines() if " | " in line]
    assert rows[1:] == [
        "80.0% | 75.0% | met |",
        "70.0% | 75.0% | missed |",
        " | 75.0% | not measured |",
        "75.0% | 70.0% | met |",
        "80.0% | 85.0% | missed |",
        "12.5 times | 10.0 times | met |",
        "equal | equal | met |",
        "different | equal | missed |",
    ]


def test_the_work_of_qwen3_8b_is_counted_from_its_published_sizes():
    model = Architecture.from_config(models.CONFIGS["Qwen3-8B"])
    layer, head = 4096 * (6144 + 4096 + 3 * 12_288), 4096 * 151_936
    attention = 4 * 32 * 128 * sum(range(4001))
    assert prefill_operations(model, 4000) == 36 * (2 * 4000 * layer + attention) + 2 * head
    assert models.parameters(model) == 8_190_735_360 - head
