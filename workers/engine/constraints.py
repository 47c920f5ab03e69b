"""Which tokens a sample may draw next, under its rollout's `structured_outputs` and `allowed_token_ids`."""

from collections.abc import Collection
from copy import copy
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from workers.engine.output import Ending
from workers.engine.stopping import Stopping
from workers.model.draws import ALL_ALLOWED, mask_words
from workers.scheduling.sequence import Sequence

if TYPE_CHECKING:
    from orchestrator.protocol.rollouts import Rollout
    from orchestrator.text.grammars import Grammar


def _packed(token_ids: Collection[int], vocab_size: int) -> np.ndarray:
    chosen = np.zeros(32 * mask_words(vocab_size), bool)
    chosen[list(token_ids)] = True
    return np.packbits(chosen, bitorder="little").view(np.uint32)


class Constraint:
    """The part of a constraint that all of a rollout's samples share."""

    def __init__(self, rollout: "Rollout", grammar: "Grammar | None", stopping: Stopping, vocab_size: int) -> None:
        listed = rollout.allowed_token_ids
        self.grammar, self.vocab_size = grammar, vocab_size
        self.listed = _packed(listed, vocab_size) if listed else None
        self.ends = stopping.end_tokens
        self.last_resort = _packed(stopping.possible_ends.intersection(listed or stopping.possible_ends), vocab_size)
        """These are the end tokens that the list allows, including those that `ignore_eos` disregards."""

    def apart(self) -> "Constraint":
        """Return a copy whose grammar has a lexer of its own."""
        other = copy(self)
        other.grammar = self.grammar and self.grammar.apart()
        return other


class Allowed:
    """What one sample's next draw may take. It follows from the sample's tokens alone."""

    def __init__(self, constraint: Constraint, sequence: Sequence, min_tokens: int) -> None:
        self.constraint, self.tokens = constraint, sequence.tokens
        self.early_until = sequence.prompt_length + min_tokens
        self.cursor = constraint.grammar.cursor(sequence.tokens, sequence.prompt_length) if constraint.grammar else None
        self.is_closing = False
        """Only end tokens are left, so the next one ends the sample in spite of `min_tokens` and `ignore_eos`."""
        self.dead_end: Ending | None = None

    def after(self, token_id: int) -> "Allowed":
        """Return what the draw after the next may take, if the next takes this token."""
        other = copy(self)
        other.tokens = [*self.tokens, token_id]
        other.cursor = self.cursor and self.cursor.branch(other.tokens)
        return other


def next_masks(samples: list[Allowed], doubted: list[Allowed] | None = None) -> tuple[np.ndarray, dict[Allowed, int]]:
    """Return `Draws.allowed_bits` for the next draw of these distinct samples, and the row of each.

    This also sets their `is_closing` and `dead_end`. The row of a sample at a dead end is `ALL_ALLOWED`.
    With `doubted`, a sample whose grammar may have failed is added to that, and is left for a later call to settle.
    """
    owners = [one for one in samples if one.cursor]
    cursors = [one.cursor for one in owners if one.cursor]
    rows = dict(zip(owners, range(len(owners)), strict=True))
    # Samples without a grammar share a row with those of their rollout that are on the same side of `min_tokens`.
    shared: dict[tuple[Constraint, bool], int] = {}
    for one in samples if len(owners) < len(samples) else ():
        if not one.cursor:
            rows[one] = row = shared.setdefault((one.constraint, len(one.tokens) < one.early_until), len(owners))
            if row == len(owners):
                owners.append(one)

    vocab_size = samples[0].constraint.vocab_size
    masks, complete = np.empty((len(owners), vocab_size // 32 + 1), np.uint32), np.ones(len(owners), bool)
    masks[len(cursors) :] = 2**32 - 1
    if cursors:
        complete[: len(cursors)], doubtful = cursors[0].grammar.grammars.fill_masks(cursors, masks[: len(cursors)])
        for row in doubtful:
            if doubted is not None:
                doubted.append(owners[row])
                continue
            complete[row] = bool(found := cursors[row].recheck(masks[row]))
            if found is None:
                owners[row].dead_end = "abort", "grammar"
    bits = masks[:, : mask_words(vocab_size)]
    _apply_ends_and_lists(bits, owners, complete)

    # A vocabulary begins with the single bytes, and nearly every mask has one, so few rows have to be read whole.
    empty = {row for row in np.flatnonzero(bits[:, :16].max(axis=1) == 0).tolist() if not bits[row].max()}
    for one, row in rows.items() if empty else ():
        if row in empty and one not in (doubted or ()):
            bits[row], one.is_closing = one.constraint.last_resort, True
            if not (complete[row] and bits[row].any()):
                rows[one], one.dead_end = ALL_ALLOWED, one.dead_end or ("abort", "constraint")
    return bits, rows


def _apply_ends_and_lists(bits: np.ndarray, samples: list[Allowed], complete: np.ndarray) -> None:
    """End tokens are forbidden before `min_tokens`, and allowed after it wherever the output is complete."""
    early = np.array([len(one.tokens) < one.early_until for one in samples])
    if len(changed := np.flatnonzero(complete | early)):
        ends = [samples[row].constraint.ends for row in changed.tolist()]
        rows, ids = changed.repeat(list(map(len, ends))), np.fromiter(chain.from_iterable(ends), np.uint32)
        np.bitwise_or.at(bits, (rows, ids // 32), 1 << ids % 32)
        np.bitwise_xor.at(bits, (rows, ids // 32), early[rows].astype(np.uint32) << ids % 32)
    for row, one in enumerate(samples):
        if one.constraint.listed is not None:
            bits[row] &= one.constraint.listed
