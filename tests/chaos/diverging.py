"""A policy whose training diverges again and again. It must cost the other policies nothing."""

import math
import re
from itertools import count

from orchestrator.errors import RolloutFailed, Unavailable, UpdateRefused
from orchestrator.protocol import operations
from tests.chaos.orders import PATIENCE
from tests.tiny import OVERFLOWING_TOKEN, write_diverged_adapter, write_fragile_adapter

DIVERGING = "diverging"
FIRST_ID_OF_A_DIVERGING_PROMPT = 2


def is_overflow(message):
    """Return whether a rollout's or an update's error blames this policy's weights."""
    return re.search(rf"(of policy '{DIVERGING}'|version 'diverged \d+') overflows", message) is not None


class DivergingTrainer:
    def __init__(self, client, orders, model, folder, counts, stopping):
        self._client, self._orders, self._counts, self._stopping = client, orders, counts, stopping
        self._diverged = write_diverged_adapter(folder / "diverged", model)
        self._fragile = write_fragile_adapter(folder / "fragile", model)
        self._publish(model, "base")
        self._publish(self._fragile, "0")

    def train(self, chance):
        for label in map(str, count(1)):
            if self._stopping.wait(chance.uniform(0.5, 3)):
                return
            try:
                self._publish(self._diverged, f"diverged {label}")
                self._counts["diverged adapters that no worker was there to try"] += 1
            except UpdateRefused as refusal:
                assert is_overflow(str(refusal)), refusal
                self._counts["diverged adapters refused"] += 1
            self._publish(self._fragile, label)
            for last_id in (OVERFLOWING_TOKEN, 9):
                self._sample([FIRST_ID_OF_A_DIVERGING_PROMPT, *range(9, chance.randint(10, 40)), last_id], label)

    def _publish(self, folder, label):
        self._orders.give(operations.UPDATE_WEIGHTS, policy=DIVERGING, model_path=str(folder), version=label)

    def _sample(self, prompt, label):
        try:
            handle = self._client.rollout(prompt, policy=DIVERGING, n=2, max_tokens=8)
        except Unavailable:
            return
        try:
            samples = handle.result(PATIENCE)["samples"]
        except RolloutFailed as failure:  # A sample may draw the token itself, or faults may use up its attempts.
            assert (is_overflow(str(failure)) and repr(label) in str(failure)) or "have the cause" in str(failure)
            return
        assert all(math.isfinite(logprob) for sample in samples for logprob in sample["logprobs"])
        assert OVERFLOWING_TOKEN not in prompt or not any(sample["token_ids"] for sample in samples), samples
