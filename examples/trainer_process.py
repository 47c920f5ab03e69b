"""Runs another project's trainer as a child process, in that project's own Python environment."""

import json
import os
import signal
import subprocess
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TextIO

_ROOT = Path(__file__).parent.parent
_REPORT = "report: "
# The trainer is given the model as a folder, so it needs no address but the fleet's.
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled"}


def report(**figures: Any) -> None:
    """The trainer calls this to send one step's figures to its parent."""
    print(f"\n{_REPORT}{json.dumps(figures)}", flush=True)  # A progress bar may have left its line unfinished.


class TrainerProcess:
    def __init__(self, command: Sequence[str], log: TextIO | None, environment: Mapping[str, str] = {}) -> None:
        self._log = log
        threads = str(max(1, (os.cpu_count() or 1) - 1))  # The fleet needs one core.
        self._process = subprocess.Popen(
            command,
            env={"OMP_NUM_THREADS": threads, **os.environ, **_OFFLINE, "PYTHONPATH": str(_ROOT), **environment},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGTERM)  # The trainer's own children would outlive it.

    def reports(self) -> Iterator[dict[str, Any]]:
        """Yield the trainer's reports until it ends. If it fails, exit with its last lines."""
        assert self._process.stdout
        last_lines: deque[str] = deque(maxlen=40)
        for line in self._process.stdout:
            last_lines.append(line)
            if self._log:
                print(line, end="", file=self._log, flush=True)
            if line.startswith(_REPORT):
                yield json.loads(line.removeprefix(_REPORT))
        if self._process.wait():
            raise SystemExit(f"the trainer failed:\n{''.join(last_lines)}")
