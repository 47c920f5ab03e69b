"""The real engine, writing each step's start, end, tokens and version to $STEP_LOG."""

import os
import time
from pathlib import Path
from typing import Any

from workers.engine import Engine
from workers.engine.output import StepOutput


class TimedEngine(Engine):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._log = Path(os.environ["STEP_LOG"]).open("a", buffering=1)  # noqa: SIM115

    def step_columns(self) -> StepOutput:
        start, output = time.monotonic(), super().step_columns()
        self._log.write(f"{start} {time.monotonic()} {len(output.samples)} {output.versions[''][0]}\n")
        return output
