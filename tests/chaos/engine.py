"""The real engine, noting when it began each token. $PLANT adds a bug for the checker to find."""

import json
import os
import time
from collections import Counter
from pathlib import Path

from tests.engine.driving import FreeRows
from tests.engines import SteeredEngine
from workers.engine import Engine

PLANT = os.environ.get("PLANT")


class RecordingEngine(SteeredEngine):
    def __init__(self, *args):
        super().__init__(*args)
        self._draws = Path(f"draws-{os.getpid()}.jsonl").open("a", buffering=1)  # noqa: SIM115
        self._stepper._speculation.cost = FreeRows()
        self._drawn, self._long = {}, set()
        self._first_weights = self._late = None

    def add(self, rollout_id, rollout, saved=(), lane=""):
        lengths = Counter({index: len(sample.token_ids) for index, sample in enumerate(saved)})
        self._drawn[rollout_id] = None if rollout.rescore else list(rollout.prompt_token_ids), lengths, lane
        if rollout.logprobs:
            self._long.add(rollout_id)
        super().add(rollout_id, rollout, saved, lane)

    def drop(self, rollout_id):
        self._drawn.pop(rollout_id, None)
        self._long.discard(rollout_id)
        super().drop(rollout_id)

    def assign(self, lane, weights, adapter, *args, **options):
        if lane or adapter:
            return super().assign(lane, weights, adapter, *args, **options)
        if PLANT == "late_swap" and self._first_weights:
            self._late = [5, lambda: SteeredEngine.assign(self, lane, weights, None, *args, **options)]
            return None
        self._first_weights = self._first_weights or weights
        return super().assign(lane, self._first_weights if PLANT == "mislabel" else weights, None, *args, **options)

    def step_columns(self):
        if self._late:
            time.sleep(0.1)  # The late steps must outlast the update's reply.
            self._late[0] -= 1
            if self._late[0] == 0:
                self._late.pop()()
                self._late = None
        # A long rollout would never end at the slowed pace, so the engine runs at full speed while it holds one.
        began, output, rows = time.monotonic(), (Engine if self._long else SteeredEngine).step_columns(self), []
        for rollout_id, index in output.samples:
            prompt, lengths, lane = self._drawn[rollout_id]
            if prompt:
                rows.append([prompt, index, lengths[index], output.versions[lane][0], began])
                lengths[index] += 1
        self._draws.write(json.dumps(rows) + "\n")
        return output
