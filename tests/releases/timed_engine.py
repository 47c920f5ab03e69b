"""The real engine, writing each step's start, end, tokens and version to $STEP_LOG."""

import os
import time
from pathlib import Path
from typing import Any

from orchestrator.protocol.samples import Chunk
from workers.engine import Engine


class TimedEngine(Engine):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._log = Path(os.environ["STEP_LOG"]).open("a", buffering=1)  # noqa: SIM115

    def step(self) -> dict[str, list[Chunk]]:
        start, chunks = time.monotonic(), super().step()
        self._log.write(f"{start} {time.monotonic()} {sum(map(len, chunks.values()))} {self._version}\n")
        return chunks
