import subprocess
import sys

from tests.stack import ROOT

PROGRAM = """
import atexit, gc, sys
from orchestrator.cli import main
atexit.register(lambda: print(gc.isenabled(), {"httpx", "ml_dtypes", "llguidance", "fastapi"} & set(sys.modules)))
main()
"""


def test_an_operations_command_imports_only_what_it_needs_and_then_collects_garbage():
    done = subprocess.run([sys.executable, "-c", PROGRAM, "resume", "--help"], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.endswith("True set()\n")
