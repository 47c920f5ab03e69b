"""The real engine, with faults that a test switches on by making files in the folder $STEERING."""

import os
import time
from pathlib import Path

from orchestrator.errors import InvalidCheckpoint
from tests.engine.driving import FreeRows
from tests.tiny import read_tensors
from workers.engine import Engine

POISON = "poison"
"""A rollout with this `cache_salt` makes a test's engine raise."""


def _is_on(switch):
    return (Path(os.environ["STEERING"]) / switch).exists()


def _hold_while(switch):
    while _is_on(switch):
        time.sleep(0.01)


def _before_load():
    _hold_while("hold_load")
    if _is_on("refuse_load"):
        raise InvalidCheckpoint("this worker was told to refuse")


class SteeredEngine(Engine):
    def __init__(self, *args):
        super().__init__(*args)
        self._poisoned = set()

    def load(self, tensors, **options):
        _before_load()
        wrong = Path(os.environ["STEERING"]) / "wrong_weights"
        return super().load(read_tensors(wrong.resolve(), self.architecture) if wrong.exists() else tensors, **options)

    def patch(self, weights, changes):
        _before_load()
        return None if (Path(os.environ["STEERING"]) / "wrong_weights").exists() else super().patch(weights, changes)

    def load_adapter(self, tensors):
        _before_load()
        return super().load_adapter(tensors)

    def compile_grammar(self, rollout):
        if rollout.structured_outputs:
            _hold_while("hold_compile")
        return super().compile_grammar(rollout)

    def add(self, rollout_id, rollout, saved=(), lane=""):
        if rollout.cache_salt == POISON:
            self._poisoned.add(rollout_id)
        if _is_on("no_scores"):
            rollout = rollout.model_copy(update={"prompt_logprobs": None})
        super().add(rollout_id, rollout, saved, lane)

    def drop(self, rollout_id):
        self._poisoned.discard(rollout_id)
        super().drop(rollout_id)

    def step_columns(self):
        _hold_while("hold_step")
        if self._poisoned or _is_on("raise"):
            raise RuntimeError("this engine was told to raise")
        if _is_on("slow"):
            time.sleep(0.02)
        return super().step_columns()


class DraftingEngine(SteeredEngine):
    """It takes every row for free, so its drafts do not depend on timing."""

    def __init__(self, *args):
        super().__init__(*args)
        speculation = self._stepper._speculation
        speculation.cost, speculation.is_due = FreeRows(), lambda _: not _is_on("no_drafts")
