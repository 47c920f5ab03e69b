"""`python -m benchmarks.exports`: an export's time beside a copy of the same bytes. Prints JSON lines."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from orchestrator import Client
from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.hub import find_model
from orchestrator.settings import DEFAULT_MODEL
from tests.deltas import stepped
from tests.stack import Stack
from tests.tiny import read_tensors


def measure(stack: Stack, api_url: str, rounds: int) -> dict[str, float]:
    """Return each way's median seconds for the served version. All but `cp` and `curl` sync what they write."""
    copy, out = stack.folder / "copy", stack.folder / "out"
    stack.client.export(copy)

    def shell(script: str) -> Callable[[], object]:
        return lambda: subprocess.run(["sh", "-ec", script, "-", copy, out], check=True, stdout=subprocess.DEVNULL)

    command = [sys.executable, "-m", "orchestrator", "export", str(out), "--data-dir", str(stack.data_dir)]
    with Client(stack.redis_url, api_url=api_url) as remote:
        ways: dict[str, Callable[[], object]] = {
            "cp": shell('cp -r --reflink=never "$1" "$2"'),
            "cp_and_sync": shell('cp -r --reflink=never "$1" "$2"; sync "$2"/*'),
            "client": lambda: stack.client.export(out),
            "client_over_http": lambda: remote.export(out),
            "curl": shell(f'mkdir "$2"; curl -fsS --noproxy "*" {api_url}/v1/export | tar -xC "$2"'),
            "command": lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL),
        }
        seconds: dict[str, list[float]] = {name: [] for name in ways}
        for name, way in [*ways.items()] * rounds:
            os.sync()
            start = time.perf_counter()
            way()
            seconds[name].append(time.perf_counter() - start)
            shutil.rmtree(out)
    shutil.rmtree(copy)
    return {name: round(statistics.median(times), 3) for name, times in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--deltas", type=int, default=4, help="The second version is stored as this many deltas.")
    options = parser.parse_args()
    model = find_model(options.model)
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder), model) as stack:
        api_url = str(stack.start(workers=0).start_api().base_url).rstrip("/")
        print(json.dumps({"deltas": 0, **measure(stack, api_url, options.rounds)}), flush=True)
        if options.deltas:
            tensors = dict(read_tensors(model, Architecture.from_folder(model)))
            for seed in range(options.deltas):
                stack.client.publish(tensors := stepped(tensors, seed))
            print(json.dumps({"deltas": options.deltas, **measure(stack, api_url, options.rounds)}))


if __name__ == "__main__":
    main()
