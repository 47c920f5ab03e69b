"""The tests for a GPU, each as a step."""

import os
from functools import partial
from pathlib import Path

import pytest

from benchmarks.gpu.parts import Steps
from benchmarks.gpu.results import Values

_ROOT = Path(__file__).parents[2]


class _Observer:
    def __init__(self) -> None:
        self.tests: list[str] = []
        self.values: Values = {}
        self.error = ""

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.tests = [item.name for item in session.items]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.values |= dict(report.user_properties)

    def pytest_exception_interact(self, call: pytest.CallInfo) -> None:
        self.error = call.excinfo.exconly()


def _pytest(*arguments: str) -> _Observer:
    # The suite's conftest needs the servers' packages, and an installed plugin might take over the alarm.
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    options = ["-qs", "--noconftest", "-pno:cacheprovider", "-pno:faulthandler", "-Wignore::pytest.PytestConfigWarning"]
    observer = _Observer()
    if status := pytest.main([*options, *arguments], [observer]):
        raise RuntimeError(observer.error or f"pytest ended with status {status}")
    return observer


def _run(test: str) -> Values:
    return _pytest(test).values


def steps(_model: str, file: Path = _ROOT / "tests/gpu/on_device.py", *, other_shapes: bool = False) -> Steps:
    """A test's values are what it gave to pytest's `record_property`."""
    for name in _pytest("--collect-only", str(file)).tests:
        if name.startswith("test_another_shape") == other_shapes:
            yield name.removeprefix("test_"), partial(_run, f"{file}::{name}")


shapes = partial(steps, other_shapes=True)
"""Each further shape needs kernels of its own. That takes minutes in all, so these tests come after the figures."""
