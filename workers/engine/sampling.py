"""Turns a rollout's sampling fields into draws."""

import math
from array import array
from collections import abc
from copy import copy
from operator import itemgetter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from workers.model.batch import Batch
from workers.model.draws import DRAW, FIELD, PROCESSED, RAW, TEMPERED, Draws, greedy_draws
from workers.scheduling.plan import Plan
from workers.scheduling.sequence import Sequence

if TYPE_CHECKING:
    from orchestrator.protocol.rollouts import Rollout

# Kernels hold the inverse temperature in float32. Beyond these bounds the distribution no longer changes.
_COLDEST, _HOTTEST = 1e-30, 1e30

_REPORTED = {"processed_logprobs": PROCESSED, "raw_logprobs": RAW, "tempered_logprobs": TEMPERED}
_SETTINGS = np.dtype([("draw", DRAW), ("stream", "u8")])
"""These fields are the same in all of a sample's draws. They are kept as bytes, which a step joins into one array."""


def _mix(state: np.ndarray, words: np.ndarray) -> np.ndarray:
    """One round of SplitMix64."""
    state = state + words.astype(np.uint64) + 0x9E3779B97F4A7C15
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9
    state = (state ^ state >> 27) * 0x94D049BB133111EB
    return np.asarray(state ^ state >> 31)


def streams(seed: int, samples: int) -> np.ndarray:
    """Return, for each sample of a rollout, the number from which all its random numbers follow."""
    return _mix(_mix(np.zeros(1, np.uint64), np.array([seed])), np.arange(samples))


def uniform(stream: np.ndarray, position: np.ndarray) -> np.ndarray:
    """Return the random number for a position of a sample. It has no state, so any worker draws the same.

    Positions count from the start of the prompt, so a request that goes on from an earlier one replays no number.
    """
    return np.asarray((_mix(stream, position) >> 11) / (1 << 53))


def sample_settings(rollout: "Rollout", vocab_size: int) -> list[bytes]:
    """Return the settings of each of a rollout's samples, for `plan_draws`."""
    if rollout.seed is None:
        raise ValueError("a rollout needs a seed before it reaches the engine")
    draw = greedy_draws(1)
    if rollout.temperature:
        draw["inverse_temperature"] = 1 / min(max(rollout.temperature, _COLDEST), _HOTTEST)
    reported = _REPORTED[rollout.logprobs_mode or rollout.fallback_logprobs_mode]
    greedy = TEMPERED if rollout.is_constrained else RAW
    draw["reported"] = greedy if reported == PROCESSED and not rollout.temperature else reported
    draw["top_k"] = rollout.top_k if 0 < rollout.top_k < vocab_size else 0
    draw["top_p"], draw["min_p"] = rollout.top_p, rollout.min_p
    draw["num_top_logprobs"], draw["repetition_penalty"] = rollout.logprobs, rollout.repetition_penalty
    settings = np.empty(rollout.n, _SETTINGS)
    settings["draw"], settings["stream"] = draw, streams(rollout.seed, rollout.n)
    return [row.tobytes() for row in settings]


def draw_table(settings: list[bytes]) -> np.ndarray:
    """Return a draw for each of these samples' settings."""
    # NumPy copies rows of plain numbers much faster than records.
    numbers = np.frombuffer(b"".join(settings), np.float64).reshape(len(settings), -1)
    return numbers[:, : len(FIELD)].flatten().view(DRAW)


class CopiedPenalties(NamedTuple):
    token_ids: "array[int]"
    amounts: "array[float]"


class Penalties:
    """The logits that one sample's next draw lowers or raises. Each new token updates one entry.

    Presence and frequency count only the output. Repetition counts the prompt too, unless the rollout says otherwise.
    """

    def __init__(self, rollout: "Rollout", sequence: Sequence, forbidden: frozenset[int]) -> None:
        self.token_ids, self.amounts = array("q"), array("f")
        self._tokens, self._counted, self._forbidden = sequence.tokens, sequence.prompt_length, forbidden
        self._counts_tokens = penalises(rollout)
        self._presence, self._frequency = rollout.presence_penalty, rollout.frequency_penalty
        self._places: dict[int, int] = {}
        self._counts: dict[int, int] = {}
        self._biases = {int(token_id): bias for token_id, bias in rollout.logit_bias.items()}
        for token_id in self._biases:
            self._set(token_id, 0.0, repeats=False)
        for token_id in forbidden:
            self._set(token_id, math.inf)
        if rollout.repetition_penalty != 1 and rollout.repetition_includes_prompt:
            for token_id in set(rollout.prompt_token_ids) - forbidden:
                self._set(token_id, 0.0)

    @classmethod
    def of(cls, rollout: "Rollout", sequence: Sequence, end_tokens: frozenset[int]) -> "Penalties | None":
        """Return `None` if the sample has no penalties. Call this again when the sample reaches `min_tokens`."""
        early = len(sequence.tokens) - sequence.prompt_length < rollout.min_tokens
        forbidden = end_tokens if early else frozenset()
        is_needed = forbidden or penalises(rollout) or rollout.logit_bias
        return cls(rollout, sequence, forbidden) if is_needed else None

    def catch_up(self) -> "Penalties":
        """Count the sequence's new tokens."""
        for token_id in self._tokens[self._counted :] if self._counts_tokens else ():
            if token_id not in self._forbidden:
                count = self._counts[token_id] = self._counts.get(token_id, 0) + 1
                self._set(token_id, self._presence + self._frequency * count)
        self._counted = len(self._tokens)
        return self

    def after(self, token_id: int) -> "Penalties":
        """Return the penalties of the draw after the next, if the next takes this token. `catch_up` comes first."""
        if not self._counts_tokens:
            return self
        other = copy(self)
        other.token_ids, other.amounts = self.copied()
        other._places, other._counts, other._tokens, other._counted = (
            self._places.copy(),
            self._counts.copy(),
            [token_id],
            0,
        )
        return other.catch_up()

    def copied(self) -> CopiedPenalties:
        """Return the next draw's penalties in a copy that later tokens do not change."""
        return CopiedPenalties(self.token_ids[:], self.amounts[:])

    def _set(self, token_id: int, amount: float, *, repeats: bool = True) -> None:
        place = self._places.setdefault(token_id, len(self._places))
        entry, amount = token_id if repeats else -1 - token_id, amount - self._biases.get(token_id, 0.0)
        if place == len(self.token_ids):
            self.token_ids.append(entry)
            self.amounts.append(amount)
        else:
            self.token_ids[place], self.amounts[place] = entry, amount


def penalises(rollout: "Rollout") -> bool:
    return bool(rollout.presence_penalty or rollout.frequency_penalty or rollout.repetition_penalty != 1)


def with_penalties(draws: Draws, found: abc.Sequence[Penalties | CopiedPenalties | None]) -> Draws:
    """`found` has each draw's penalties, or `None`."""
    lengths = np.array([len(one.token_ids) if one else 0 for one in found])
    draws.table["penalty_end"] = lengths.cumsum()
    draws.table["penalty_start"] = draws.table["penalty_end"] - lengths
    token_ids = np.frombuffer(b"".join(one.token_ids for one in found if one), np.int64)
    amounts = np.frombuffer(b"".join(one.amounts for one in found if one), np.float32)
    return draws._replace(penalised_ids=token_ids, penalty_amounts=amounts)


def plan_draws(plan: Plan, batch: Batch, settings: list[bytes], masked: set[Sequence]) -> Draws:
    """Return the plan's draws, without penalties or allowed ids. `settings` has an entry for each."""
    samples, table = np.frombuffer(b"".join(settings), _SETTINGS), draw_table(settings)
    work, positions = (np.fromiter(map(itemgetter(field), plan.draws), np.int64, len(table)) for field in (1, 2))
    first_rows = batch.bounds[work]
    rows = first_rows + (positions - 1 - batch.positions[first_rows])
    # Draws from the same row are neighbours in a plan.
    is_new = np.append(True, rows[1:] != rows[:-1])
    logit_rows, table["source"] = rows[is_new], is_new.cumsum() - 1
    table["uniform"] = uniform(samples["stream"], positions)
    asking = [index for index, draw in enumerate(plan.draws) if draw[0] in masked] if masked else []
    if asking:
        table["mask_row"][asking] = range(len(asking))
    return Draws(logit_rows, table, num_masks=len(asking))
