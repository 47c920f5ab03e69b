"""Chooses a step's drafts. A draft is accepted only if it is the token that is drawn, so none changes a bit."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from workers.engine.ngrams import CONTEXT, Ngrams, Text, context_of
from workers.engine.step_cost import StepCost
from workers.scheduling.plan import NO_DRAFTS, Drafts
from workers.scheduling.sequence import Sequence

MOST_DRAFTS = 12
_LEAST_CHANCE = 0.04
_GIVEN_TOKENS = 4096
"""Only this many of a given text's last tokens are learnt, and a step learns about this many such tokens at most."""
_LEARNING_INTERVAL = 8
"""Drawn tokens are learnt after this many steps, since one large call costs much less and few repeat sooner."""
_MOST_PATIENCE, _LEAST_PATIENCE, _REST = 32, 3, 24
"""Trying drafts keeps steps from overlapping. Patience is what they have gained beyond that, counted in fruitless
tries. When it runs out, the engine does not try for `_REST` steps."""


@dataclass(slots=True)
class _Given:
    """Tokens that this engine did not draw: a rollout's prompt, or the saved output of a sample that goes on."""

    start: int
    end: int
    """It is `start` once they have been learnt."""

    @classmethod
    def last_of(cls, start: int, end: int) -> "_Given":
        return cls(max(start, end - _GIVEN_TOKENS), end)


@dataclass(slots=True)
class _Source:
    """What there is to learn from one sequence."""

    scopes: tuple[int, int]
    given: tuple[_Given, _Given]
    drawn_from: int
    """The tokens from here on were drawn by this engine, and are not learnt yet."""


class Speculation:
    def __init__(self, max_rows: int) -> None:
        """`max_rows` is the most that a step with drafts may have. With 0, nothing is drafted or learnt."""
        self.cost = StepCost()
        self._max_rows, self._ngrams = max_rows, Ngrams()
        self._sources: dict[Sequence, _Source] = {}
        self._unlearnt: list[Text] = []
        self._steps = self._rests_until = 0
        self._patience: float = _MOST_PATIENCE

    def enter(self, sequences: list[Sequence]) -> None:
        """These are a rollout's samples."""
        if not self._sources:  # The text that led to a rest has ended.
            self._rests_until = 0
        first, length = sequences[0], sequences[0].prompt_length
        prompt = _Given.last_of(0, length)
        scopes = hash((first.salt, length, *first.tokens[prompt.start : length])), hash((first.salt,))
        for sequence in sequences:
            saved = _Given.last_of(length, len(sequence.tokens))
            self._sources[sequence] = _Source(scopes, (prompt, saved), saved.end)

    def forget(self, sequence: Sequence) -> None:
        self._collect_outputs([sequence])
        del self._sources[sequence]

    def is_due(self, rows: int) -> bool:
        """Return whether the next step should try drafts, if it decodes this many sequences."""
        return rows < self._max_rows and self._steps >= self._rests_until

    def after_step(self, running: Collection[Sequence]) -> None:
        self._steps += 1
        if self._steps % _LEARNING_INTERVAL == 0:
            self._collect_outputs(running)
            self._learn()

    def drafts(self, decoding: list[Sequence], allows: Callable[[Sequence, list[int]], int]) -> Drafts:
        """Return the drafts that give the most tokens a second. `allows` says how much of one a sequence may have."""
        self._collect_given(decoding)
        self._learn()
        rows = len(decoding)
        costs = self.cost.relative(np.arange(rows, min(rows * (1 + MOST_DRAFTS), self._max_rows) + 1))
        # A row cannot pay unless its chance exceeds the share of a step's tokens that the cheapest rows cost.
        least = max(rows * ((costs[1:] - 1) / np.arange(1, len(costs))).min(initial=1), _LEAST_CHANCE)
        tokens, chances = self._guess(decoding, least)
        order = np.argsort(-chances, axis=None, kind="stable")[: min(len(costs) - 1, (chances >= least).sum())]
        gains = (1 + np.append(0, chances.take(order).cumsum()) / rows) / costs[: len(order) + 1]
        taken = int(gains.argmax())
        self._patience = min(self._patience + (gains.item(taken) - 1) / self.cost.idle_share - 1, _MOST_PATIENCE)
        if self._patience <= 0:
            self._patience, self._rests_until = _LEAST_PATIENCE, self._steps + _REST
        if self.cost.is_stuck_at(rows + taken):
            taken //= 2
        if not taken:
            return NO_DRAFTS
        counts = np.bincount(order[:taken] // chances.shape[1]).tolist()
        guessed = ((decoding[row], tokens[row, :count].tolist()) for row, count in enumerate(counts) if count)
        return {sequence: draft[:count] for sequence, draft in guessed if (count := allows(sequence, draft))}

    def _guess(self, decoding: list[Sequence], least: float) -> tuple[np.ndarray, np.ndarray]:
        """Return [sequences, depth] tokens, and the chance that each is accepted. It ends where none has `least`."""
        scopes = np.array([self._sources[sequence].scopes for sequence in decoding])
        text, chances = (
            np.zeros((len(decoding), CONTEXT + MOST_DRAFTS), np.int64),
            np.zeros((len(decoding), MOST_DRAFTS)),
        )
        text[:, :CONTEXT] = [context_of(sequence.tokens, len(sequence.tokens)) for sequence in decoding]
        live, so_far = np.arange(len(decoding)), np.ones(len(decoding))
        for depth in range(MOST_DRAFTS):
            text[live, CONTEXT + depth], chance = self._ngrams.guess(scopes[live], text[live, depth : CONTEXT + depth])
            chances[live, depth] = so_far = so_far * chance
            live, so_far = live[so_far >= least], so_far[so_far >= least]
            if not len(live):
                break
        return text[:, CONTEXT:], chances

    def _learn(self) -> None:
        if self._unlearnt:
            self._ngrams.learn(self._unlearnt)
            self._unlearnt = []

    def _collect_given(self, sequences: list[Sequence]) -> None:
        """Given tokens are learnt only once a draft is wanted for them, so that a full batch does not pay for that."""
        left = _GIVEN_TOKENS
        for sequence in sequences:
            source = self._sources[sequence]
            for given in source.given:
                if left > 0 and given.start < given.end:
                    tokens = context_of(sequence.tokens, given.start, given.end)
                    self._unlearnt.append(Text(source.scopes, tokens, False))
                    left, given.end = left - (given.end - given.start), given.start

    def _collect_outputs(self, sequences: Collection[Sequence]) -> None:
        for sequence in sequences if self._max_rows else ():
            if (source := self._sources[sequence]).drawn_from < len(sequence.tokens):
                self._unlearnt.append(Text(source.scopes, context_of(sequence.tokens, source.drawn_from), True))
                source.drawn_from = len(sequence.tokens)
