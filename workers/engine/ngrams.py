"""Guesses a text's next token from what followed its last few tokens before.

One hashed table of fixed size has an entry for each context that was seen lately: the token that it predicts, and
whether its last few predictions came true. Contexts have several lengths, and two scopes: the samples of one prompt,
and everything under one `cache_salt`. A collision or a lost entry only makes a guess worse.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_LENGTHS = np.array([1, 2, 3, 4, 6, 10, 16, 1, 2, 3, 5])
_SCOPES = np.array([0] * 7 + [1] * 4)
CONTEXT = int(_LENGTHS.max())

_SLOT_BITS = 22
_RECORDS = 16
"""A record has a bit for each of an entry's last three predictions, after a leading 1. It is 0 without an entry."""
_TOKEN_BITS = 24
_CHECK_SHIFT = _TOKEN_BITS + 4
"""An entry is the low bits of its context's hash, then its token, then its record."""
_KINDS = np.arange(len(_LENGTHS)) * _RECORDS
_MULTIPLIERS = np.random.default_rng(0).integers(-(2**63), 2**63, (CONTEXT, len(_LENGTHS))) | 1
_MULTIPLIERS *= np.arange(CONTEXT)[::-1, None] < _LENGTHS
_LEVELS = 12
_MEMORY = 20_000
"""The odds follow about this many of the latest tokens."""


class Text(NamedTuple):
    """Tokens to learn from."""

    scopes: tuple[int, int]
    """A hash of the salt and the prompt, and one of the salt alone."""
    tokens: list[int]
    """The first `CONTEXT` are only context."""
    was_drawn: bool


def context_of(tokens: list[int], start: int, end: int | None = None) -> list[int]:
    """Return `tokens[start:end]`, after the `CONTEXT` tokens before it. Zeros stand for those that there are not."""
    return [0] * (CONTEXT - start) + tokens[max(start - CONTEXT, 0) : end]


class _Odds:
    """How often each kind of prediction has come true."""

    def __init__(self, first_guesses: np.ndarray) -> None:
        self.chances = self._first_guesses = first_guesses
        self._hits, self._trials = np.zeros((2, len(first_guesses)))

    def note(self, kinds: np.ndarray, hits: np.ndarray) -> None:
        kept, size = np.exp(-len(kinds) / _MEMORY), len(self.chances)
        self._hits = kept * self._hits + np.bincount(kinds.ravel(), hits.ravel(), size)
        self._trials = kept * self._trials + np.bincount(kinds.ravel(), minlength=size)
        self.chances = (self._hits + 8 * self._first_guesses) / (self._trials + 8)


class _Found(NamedTuple):
    """Each array has a row for each context, and a column for each length and scope."""

    slots: np.ndarray
    checks: np.ndarray
    tokens: np.ndarray
    records: np.ndarray


class Ngrams:
    def __init__(self) -> None:
        self._table = np.zeros(1 << _SLOT_BITS, np.int64)
        records = np.arange(_RECORDS)
        hits, trials = np.bitwise_count(records) - 1.0, np.log2(np.maximum(records, 1)).astype(int)
        unproven = _LENGTHS[:, None] / (_LENGTHS[:, None] + 3)
        self._of_entries = _Odds(((hits + unproven) / (trials + 1.2) * (records > 0)).ravel())
        self._of_guesses = _Odds(np.repeat((np.arange(_LEVELS) + 0.5) / _LEVELS, 4))

    def guess(self, scopes: np.ndarray, contexts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the likeliest token after each row of `contexts`, and the chance that it is drawn."""
        tokens, kinds = self._choose(self._find(scopes, contexts))
        return tokens, self._of_guesses.chances[kinds]

    def learn(self, texts: Sequence[Text]) -> None:
        """Of the tokens that have one context in one call, only the last is learnt."""
        lengths = np.array([len(text.tokens) for text in texts])
        joined, counts = np.concatenate([text.tokens for text in texts]), lengths - CONTEXT
        places = np.arange(counts.sum()) + CONTEXT * np.arange(len(texts)).repeat(counts)
        windows = joined[places[:, None] + np.arange(CONTEXT + 1)]
        found = self._find(np.repeat([text.scopes for text in texts], counts, axis=0), windows[:, :-1])
        (slots, checks, tokens, records), actual = found, windows[:, -1:]
        hits = (tokens == actual) & (records > 0)
        if (drawn := np.repeat([text.was_drawn for text in texts], counts)).any():
            guesses, kinds = self._choose(found)
            self._of_guesses.note(kinds[drawn], (guesses == actual[:, 0])[drawn])
            self._of_entries.note((records + _KINDS)[drawn], hits[drawn])
        # A token that was right the last time survives one miss.
        tokens = np.where((records > 1) & (records % 2 == 1), tokens, actual)
        records = np.where(records < 8, 2 * records + hits, 8 + (2 * records + hits) % 8).clip(1)
        self._table[slots] = checks | tokens % (1 << _TOKEN_BITS) << 4 | records

    def _find(self, scopes: np.ndarray, contexts: np.ndarray) -> _Found:
        hashes = (contexts + 1) @ _MULTIPLIERS + scopes.take(_SCOPES, axis=1)
        slots, checks = hashes >> (64 - _SLOT_BITS), hashes << _CHECK_SHIFT
        entries = self._table[slots] ^ checks
        entries *= entries >> _CHECK_SHIFT == 0
        return _Found(slots, checks, entries >> 4, entries % _RECORDS)

    def _choose(self, found: _Found) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's best token, and its kind: how good its entry is, and how far the others agree."""
        chances = self._of_entries.chances[found.records + _KINDS]
        tokens = found.tokens[np.arange(len(chances)), chances.argmax(1)]
        support = (chances * (found.tokens == tokens[:, None])).sum(1) / (chances.sum(1) + 1e-9)
        return tokens, (chances.max(1) * (_LEVELS - 1e-6)).astype(int) * 4 + (support * 3.5).astype(int)
