"""Which tokens a sample may draw next, under its rollout's `structured_outputs` and `allowed_token_ids`."""

from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np

from workers.engine.output import Ending
from workers.engine.stopping import Stopping
from workers.model.draws import mask_words
from workers.scheduling.sequence import Sequence

if TYPE_CHECKING:
    from orchestrator.protocol.rollouts import Rollout
    from orchestrator.text.grammars import Grammar

_MAX_FAILURES = 8
"""After this many failures in a rollout's grammar its samples stop retrying, since a retry may compile it again."""


def _packed(token_ids: Collection[int], vocab_size: int) -> np.ndarray:
    chosen = np.zeros(32 * mask_words(vocab_size), bool)
    chosen[list(token_ids)] = True
    return np.packbits(chosen, bitorder="little").view(np.uint32)


class Constraint:
    """The part of a constraint that all of a rollout's samples share."""

    def __init__(self, rollout: "Rollout", grammar: "Grammar | None", stopping: Stopping, vocab_size: int) -> None:
        listed = rollout.allowed_token_ids
        self.grammar = grammar
        self.failures = 0
        self.listed = _packed(listed, vocab_size) if listed else None
        self.ends = _packed(stopping.end_tokens, vocab_size)
        self.last_resort = _packed(stopping.end_tokens | stopping.model_end_tokens, vocab_size)
        """These are the end tokens, including those that `ignore_eos` disregards."""


class Allowed:
    """The ids that one sample's next draw may take. They follow from its tokens alone."""

    def __init__(self, constraint: Constraint, sequence: Sequence, min_tokens: int) -> None:
        self.bits = constraint.ends
        self.is_closing = False
        """Only end tokens are left, so the next one ends the sample in spite of `min_tokens` and `ignore_eos`."""
        self.is_fixed = False
        """No later token will change `bits`."""
        self.dead_end: Ending | None = None
        self._constraint, self._sequence, self._min_tokens = constraint, sequence, min_tokens
        self._cursor = constraint.grammar.cursor() if constraint.grammar else None
        self.update()

    def update(self) -> None:
        """Take in the sequence's new tokens."""
        constraint, sequence = self._constraint, self._sequence
        is_early = len(sequence.tokens) - sequence.prompt_length < self._min_tokens
        if self._cursor is None:
            assert constraint.listed is not None
            bits, is_complete, self.is_fixed = constraint.listed, True, not is_early
        else:
            may_retry = constraint.failures < _MAX_FAILURES
            found = self._cursor.allowed(sequence.tokens, sequence.prompt_length, may_retry=may_retry)
            if found is None:
                constraint.failures += 1
                self.dead_end = "abort", "grammar"
                return
            bits, is_complete = found
            bits = self._within_list(bits | constraint.ends if is_complete else bits)
        self.bits = bits & ~constraint.ends if is_early else bits
        if not np.count_nonzero(self.bits):
            self.bits, self.is_closing = self._within_list(constraint.last_resort), True
            if not (is_complete and self.bits.any()):
                self.dead_end = "abort", "constraint"

    def _within_list(self, bits: np.ndarray) -> np.ndarray:
        return bits if self._constraint.listed is None else bits & self._constraint.listed
