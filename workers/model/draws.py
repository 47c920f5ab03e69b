"""How to draw tokens from rows of logits, and what was drawn. Both are columns with a row for each draw."""

from typing import NamedTuple

import numpy as np

NO_TOKEN = NO_MASK = ALL_ALLOWED = -1
PROCESSED, RAW, TEMPERED = range(3)
"""Which distribution a draw reports: the one drawn from, the model's own, or the one before truncation.

The last has the allowed tokens, the penalties and the temperature, which for a greedy draw counts as 1.
"""
MAX_TOP_LOGPROBS = 128
"""Every back end can list this many top log-probabilities for a draw."""
SCORED_ROWS = 64
"""A prompt's logits are made this many rows at a time, since each row is as long as the vocabulary."""

DRAW = np.dtype(
    [
        # The drawn token is where the cumulative probability, in order of id, passes this number in [0, 1).
        ("uniform", "f8"),
        # Zero takes the most likely token.
        ("inverse_temperature", "f8"),
        # Zero keeps every token.
        ("top_k", "f8"),
        ("top_p", "f8"),
        ("min_p", "f8"),
        # This is PROCESSED, RAW or TEMPERED. A greedy draw has no distribution of its own, so it is never PROCESSED.
        ("reported", "f8"),
        ("num_top_logprobs", "f8"),
        # This token is scored in place of a drawn one, unless it is NO_TOKEN.
        ("forced_token", "f8"),
        # The draw's logits are those of this entry of `Draws.logit_rows`.
        ("source", "f8"),
        # The draw's penalties are this range of `Draws.penalised_ids`. Each of those logits is divided by
        # `repetition_penalty` (multiplied, if it is negative) and then lowered by its amount.
        ("penalty_start", "f8"),
        ("penalty_end", "f8"),
        ("repetition_penalty", "f8"),
        # The ids that could have been drawn go to this row of `Drawn.mask_bits`, unless it is NO_MASK.
        ("mask_row", "f8"),
        # Only the ids in this row of `Draws.allowed_bits` can be drawn, unless it is ALL_ALLOWED.
        ("allowed_row", "f8"),
    ]
)
"""Every field is a float64, which holds these integers exactly, so a kernel reads a draw as one row of numbers.

The order of a draw is allowed ids, penalties, temperature, `min_p`, `top_k`, `top_p`. Truncation keeps all the
tokens that tie with the last one that it keeps.
"""

FIELD = {name: index for index, name in enumerate(DRAW.names or ())}
"""Where each field is in a draw's row."""


def greedy_draws(count: int) -> np.ndarray:
    """Draws that take the most likely token of the first row of logits. Callers set the fields that differ."""
    draws = np.zeros(count, DRAW)
    draws["top_p"] = draws["repetition_penalty"] = 1
    draws["reported"], draws["forced_token"], draws["mask_row"] = RAW, NO_TOKEN, NO_MASK
    draws["allowed_row"] = ALL_ALLOWED
    return draws


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


class Draws(NamedTuple):
    """Draws whose logits are computed together."""

    logit_rows: np.ndarray
    """The rows of the batch that need logits, ascending, as int64."""
    table: np.ndarray
    """The draws, as an array of `DRAW`."""
    penalised_ids: np.ndarray = np.empty(0, np.int64)
    """An id appears at most once in a draw's range. One that is written as `-1 - id` has no repetition penalty."""
    penalty_amounts: np.ndarray = np.empty(0, np.float32)
    """Infinity forbids the token, and a negative amount favours it."""
    num_masks: int = 0
    """How many of the draws have a `mask_row`. Those count up from 0 in the order of the draws."""
    allowed_bits: np.ndarray = np.empty((0, 0), np.uint32)
    """[at most one row for each draw, `mask_words`], with bits as in `Drawn.mask_bits`. The score of an id whose bit is
    clear becomes minus infinity. A row leaves at least one id that no penalty forbids, and none past the vocabulary.
    The rows need not be adjacent in memory."""

    @property
    def num_top_logprobs(self) -> int:
        return int(self.table["num_top_logprobs"].max(initial=0))


class Drawn(NamedTuple):
    token_ids: np.ndarray
    logprobs: np.ndarray
    """float64. It is NaN for a draw that met a logit that was not finite."""
    top_ids: np.ndarray
    """[draws, the largest `num_top_logprobs`], the most likely first. Of equal ones, the lower id is first."""
    top_logprobs: np.ndarray
    """Minus infinity marks the places that a draw did not ask for, and tokens that it could not have drawn."""
    mask_bits: np.ndarray | None = None
    """[`Draws.num_masks`, `mask_words`] of 32-bit words. Bit `id % 32` of word `id // 32` is set for each id that is
    neither forbidden nor truncated. A greedy draw has only its token."""

    @staticmethod
    def blank_pairs(draws: int, num_top_logprobs: int) -> np.ndarray:
        """An array for `from_pairs`, in which no place is filled yet."""
        pairs = np.zeros((draws, 1 + num_top_logprobs, 2))
        pairs[..., 1] = -np.inf
        return pairs

    @classmethod
    def from_pairs(cls, pairs: np.ndarray, mask_bits: np.ndarray | None = None) -> "Drawn":
        """Copy [draws, 1 + num_top_logprobs, 2], which has ids and log-probabilities, the drawn token's first."""
        ids, logprobs = pairs[..., 0].astype(np.int32), pairs[..., 1].astype(np.float64)
        return cls(ids[:, 0], logprobs[:, 0], ids[:, 1:], logprobs[:, 1:], mask_bits)

    @classmethod
    def joined(cls, parts: list["Drawn"]) -> "Drawn":
        if len(parts) == 1:
            return parts[0]
        ends = np.cumsum([len(part.token_ids) for part in parts])
        bits = [part.mask_bits for part in parts if part.mask_bits is not None]
        pairs = cls.blank_pairs(ends[-1], max(part.top_ids.shape[1] for part in parts))
        whole = cls.from_pairs(pairs, np.concatenate(bits) if bits else None)
        for part, end in zip(parts, ends, strict=True):
            whole.put(end - len(part.token_ids), part)
        return whole

    def put(self, first: int, part: "Drawn") -> None:
        """Overwrite the draws from `first` on. `part` may list fewer top log-probabilities."""
        rows, width = slice(first, first + len(part.token_ids)), part.top_ids.shape[1]
        self.token_ids[rows], self.logprobs[rows] = part.token_ids, part.logprobs
        self.top_ids[rows, :width], self.top_logprobs[rows, :width] = part.top_ids, part.top_logprobs

    def take(self, rows: list[int]) -> "Drawn":
        """These draws, without their masks."""
        return Drawn(*(column[rows] for column in self.columns))

    @property
    def columns(self) -> tuple[np.ndarray, ...]:
        """The arrays that have a row for every draw."""
        return self.token_ids, self.logprobs, self.top_ids, self.top_logprobs
