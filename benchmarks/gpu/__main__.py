"""Tests and measures the cuda back end on a GPU. It saves each result at once, and goes on where it last stopped."""

import argparse
import re
import signal
import sys
from functools import partial
from pathlib import Path

from cuda.bindings import driver

from benchmarks.gpu.models import INTERPRETED
from benchmarks.gpu.parts import run_parts
from benchmarks.gpu.report import report
from benchmarks.gpu.results import Results
from workers.backends.libcuda import call

PARTS = {
    "tests": "benchmarks.gpu.checks:steps",
    "limits": "benchmarks.gpu.peer:limits",
    "engine": "benchmarks.gpu.figures:steps",
    "peer": "benchmarks.gpu.peer:steps",
    "kernels": "benchmarks.gpu.kernels:steps",
    "sweep": "benchmarks.gpu.kernels:sweep",
    "shapes": "benchmarks.gpu.checks:shapes",
    "mixtures": "benchmarks.gpu.kernels:mixtures",
}
_STOPS = (signal.SIGINT, signal.SIGTERM)


def _stop(number: int, _frame: object) -> None:
    # `timeout` sends its signal twice, and the second must not interrupt the ending of the child or the report.
    for stop in _STOPS:
        signal.signal(stop, signal.SIG_IGN)
    sys.exit(128 + number)


def device_name() -> str:
    if INTERPRETED:
        return "interpreter"
    try:
        call(driver.cuInit, 0)
        return call(driver.cuDeviceGetName, 256, call(driver.cuDeviceGet, 0)).partition(b"\0")[0].decode()
    except RuntimeError as error:
        sys.exit(f"There is no GPU to use ({error}). Set TRITON_INTERPRET=1 to rehearse without one.")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--model", choices=["Qwen3-8B", "Qwen3-0.6B"], default="Qwen3-8B", help="The shape that is measured.")
    add("--output", type=Path, default=Path("build/gpu"), help="The folder for the results, the report and the log.")
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="The parts to run, in this order.")
    add("--again", type=re.compile, metavar="REGEX", help="Repeat the results whose line matches, such as FAILED.")
    add("--timeout", type=int, default=240, metavar="SECONDS", help="A step that takes longer is ended, and fails.")
    asked = parser.parse_args()
    if asked.timeout < 1:
        parser.error("--timeout must be at least 1")

    # Each model and device has files of its own, so that no report mixes two.
    title = f"{asked.model} on {device_name()}"
    results = Results(asked.output, re.sub(r"[^\w.]+", "-", title), partial(report, title, PARTS))
    if asked.again:
        results.forget(asked.parts, asked.again)
    if kept := len(list(results)):
        print(f"Keeping {kept} results of an earlier run. If the code has changed, add `--again .`", flush=True)
    for number in _STOPS:
        signal.signal(number, _stop)
    try:
        run_parts({name: PARTS[name] for name in asked.parts}, (asked.model,), results, asked.timeout)
    finally:
        print(f"\n{report(title, PARTS, results, brief=True)}\nAll results are in {results.path('md')}.", flush=True)
    sys.exit(any(result.failed for result in results if result.part in asked.parts))


if __name__ == "__main__":
    main()
