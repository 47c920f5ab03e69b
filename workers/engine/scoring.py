"""Log-probabilities of given tokens, gathered as a prompt is computed."""

import zlib
from typing import TYPE_CHECKING

import numpy as np

from workers.engine.constraints import Allowed, Constraint, next_masks
from workers.engine.sampling import Penalties, draw_table, with_penalties
from workers.model.draws import SCORED_ROWS, Drawn, Draws, greedy_draws
from workers.scheduling.sequence import Sequence

if TYPE_CHECKING:
    from orchestrator.protocol.rollouts import Rollout


class Scoring:
    """The model's own log-probabilities of `tokens[start:]`."""

    def __init__(self, tokens: list[int], num_top_logprobs: int, start: int = 1) -> None:
        self.scores = Drawn.from_pairs(Drawn.blank_pairs(len(tokens) - start, num_top_logprobs))
        """Row i is for token `start + i`. A sequence that is preempted computes its rows again."""
        self.first_position = start - 1
        """The first position whose logits are needed."""
        self._tokens = tokens
        self._draw = greedy_draws(1)
        self._draw["num_top_logprobs"] = num_top_logprobs

    def draws(self, start: int, end: int, first_row: int) -> dict[int, Draws]:
        """Return the draws that score the tokens after positions `start` to `end`.

        The key of each is its first row in `scores`. Position `start` is row `first_row` of the batch.
        """
        found, end = {}, min(end, len(self._tokens) - 1)
        for position in range(max(start, self.first_position), end, SCORED_ROWS):
            tokens = self._tokens[position + 1 : min(position + SCORED_ROWS, end) + 1]
            table, places = self._draw.repeat(len(tokens)), np.arange(len(tokens))
            table["forced_token"], table["source"] = tokens, places
            draws = Draws(first_row + position - start + places, table)
            found[position - self.first_position] = self._adjusted(draws, position + 1)
        return found

    def are_sound(self, logprobs: np.ndarray) -> bool:
        return bool(np.isfinite(logprobs).all())

    def _adjusted(self, draws: Draws, first_token: int) -> Draws:
        return draws


class Rescoring(Scoring):
    """The log-probabilities that a sample's tokens had when they were drawn, under all its rollout's settings.

    It feeds the tokens, one at a time, to the same classes that give a running sample its penalties and allowed ids.
    Under a constraint, `find_masks` has to run first.
    """

    def __init__(
        self, request: "Rollout", settings: bytes, constraint: Constraint | None, forbidden_early: frozenset[int]
    ) -> None:
        """`settings` is from `sample_settings`."""
        rescore, prompt = request.rescore, request.prompt_token_ids
        assert rescore is not None
        super().__init__([*prompt, rescore.last_token_id], 0, rescore.prompt_length + rescore.start)
        as_drawn = {"prompt_token_ids": prompt[: rescore.prompt_length], "min_tokens": rescore.min_tokens}
        self._rollout = request.model_copy(update=as_drawn)
        self._draw = draw_table([settings])
        self._constraint = constraint
        self._forbidden_early = frozenset() if self._constraint else forbidden_early
        self._masks: list[bytes] = []
        """The allowed ids of each scored token. They are compressed, since a long sample's would take gigabytes."""
        self.is_abandoned = False
        self._begin_at(self.first_position + 1)

    def find_masks(self) -> None:
        """Any thread may call this, since it shares no lexer with a running sample."""
        assert self._constraint
        sequence = Sequence(self._tokens[: self.first_position + 1], len(self._rollout.prompt_token_ids))
        allowed = Allowed(self._constraint.apart(), sequence, self._rollout.min_tokens)
        distinct: dict[bytes, bytes] = {}
        for token_id in self._tokens[self.first_position + 1 :]:
            bits, _ = next_masks([allowed])
            # Only a token that the constraint forbids leads to a dead end, and that token's own score shows it.
            if allowed.dead_end or self.is_abandoned:
                return
            mask = zlib.compress(bits[0].tobytes(), 1)
            self._masks.append(distinct.setdefault(mask, mask))
            sequence.tokens.append(token_id)

    def are_sound(self, logprobs: np.ndarray) -> bool:
        """A token that could not have been drawn has minus infinity, which is no fault of the model."""
        return bool((logprobs < np.inf).all())

    def _begin_at(self, length: int) -> None:
        self._sequence = sequence = Sequence(self._tokens[:length], len(self._rollout.prompt_token_ids))
        self._penalties = Penalties.of(self._rollout, sequence, self._forbidden_early)

    def _advance(self) -> None:
        sequence = self._sequence
        sequence.tokens.append(self._tokens[len(sequence.tokens)])
        if len(sequence.tokens) - sequence.prompt_length == self._rollout.min_tokens:
            self._penalties = Penalties.of(self._rollout, sequence, self._forbidden_early)

    def _adjusted(self, draws: Draws, first_token: int) -> Draws:
        if len(self._sequence.tokens) != first_token:  # The sequence was preempted, and is being computed again.
            self._begin_at(first_token)
        penalties = []
        for _ in draws.table:
            penalties.append(self._penalties and self._penalties.catch_up().copied())
            self._advance()
        first = first_token - self.first_position - 1
        if masks := self._masks[first : first + len(draws.table)]:
            draws.table["allowed_row"][: len(masks)] = np.arange(len(masks))
            bits = [np.frombuffer(zlib.decompress(mask), np.uint32) for mask in masks]
            draws = draws._replace(allowed_bits=np.array(bits))
        return with_penalties(draws, penalties)
