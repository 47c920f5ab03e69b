"""`python -m tests.chaos`: a fleet under random faults, and a check of everything that it did."""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

from tests.chaos.checker import check
from tests.chaos.run import run_chaos
from tests.chaos.trainer import HYBRID
from tests.torch_python import TORCH_PYTHON

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--faults", type=int, default=200)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument(
    "--model-type", choices=["llama", HYBRID], default="llama", help="the second has experts and states"
)
parser.add_argument("--plant", choices=["mislabel", "late_swap"], help="a bug for the checker to find")
arguments = parser.parse_args()

folder = Path(tempfile.mkdtemp(prefix="regatta-chaos-"))
options = {"plant": arguments.plant, "progress": print, "torch_python": TORCH_PYTHON}
history = run_chaos(folder, arguments.faults, arguments.seed, arguments.model_type, **options)
violations, figures = check(history)
print(json.dumps(figures, indent=2), *violations[:20], f"{len(violations)} violations", sep="\n")
if violations:
    sys.exit(f"The logs are in {folder}")
shutil.rmtree(folder)
