"""Saves a version store that holds deltas, a dropped name and a claimed one, for later releases to open.

When the store's format changes, run `python -m tests.releases.record_store tests/releases/store-N`.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from tests.deltas import save_model, save_slime_delta, stepped
from tests.releases.record import SHAPE
from tests.stack import Stack
from tests.tiny import tiny_tensors, write_tiny_adapter


def steps():
    """The weights of versions 0 to 3. The fixture has the first three."""
    found = [tiny_tensors(0, **SHAPE)]
    for seed in range(3):
        found.append(stepped(found[-1], seed))
    return found


def main(target):
    weights = steps()
    with tempfile.TemporaryDirectory() as scratch:
        with Stack(Path(scratch), save_model(weights[0], Path(scratch, "0"), **SHAPE)) as stack:
            client = stack.start(coordinator={"keep_versions": 2}).client
            client.publish(weights[1], "step-1")
            client.publish(save_slime_delta(*weights[1:3], Path(scratch), 2, base="step-1"), "step-2")
            client.take_over("dropped")
            client.publish(write_tiny_adapter(Path(scratch, "adapter"), stack.model), policy="dropped")
            client.drop_policy("dropped")
            client.take_over("claimed")
            versions = client.versions()
        shutil.copytree(stack.data_dir / "store", target / "store", ignore=shutil.ignore_patterns("uploads"))
    for path in (target / "store").rglob("*"):
        if path.is_file() and path.suffix != ".safetensors":
            path.write_text(path.read_text().replace(scratch, "/models"))
    (target / "versions.json").write_text(json.dumps(versions, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
