"""PyTorch stays out of .venv, so tests that need it run their torch code in the environment of `make trl`."""

import os
from pathlib import Path

import pytest

TORCH_PYTHON = Path(__file__).parents[1] / ".tools/trl/bin/python"


@pytest.fixture(scope="session")
def torch_python():
    """A Python with torch, transformers, PEFT, TRL and the client's dependencies.

    It finds Regatta and these tests when it runs with `-m` in the repository's root, or with that in PYTHONPATH.
    """
    if not TORCH_PYTHON.exists():
        (pytest.fail if "CI" in os.environ else pytest.skip)("needs PyTorch: run `make trl`")
    return TORCH_PYTHON
