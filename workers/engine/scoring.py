"""Log-probabilities of given tokens, gathered as a prompt is computed."""

from typing import TYPE_CHECKING

import numpy as np

from workers.engine.constraints import Allowed, Constraint, next_masks
from workers.engine.sampling import Penalties, draw_table, with_penalties
from workers.model.draws import ALL_ALLOWED, SCORED_ROWS, Drawn, Draws, greedy_draws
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
        self._begin_at(self.first_position + 1)

    def are_sound(self, logprobs: np.ndarray) -> bool:
        """A token that could not have been drawn has minus infinity, which is no fault of the model."""
        return bool((logprobs < np.inf).all())

    def _begin_at(self, length: int) -> None:
        self._sequence = sequence = Sequence(self._tokens[:length], len(self._rollout.prompt_token_ids))
        self._penalties = Penalties.of(self._rollout, sequence, self._forbidden_early)
        self._allowed = self._constraint and Allowed(self._constraint, sequence, self._rollout.min_tokens)

    def _advance(self) -> None:
        sequence = self._sequence
        sequence.tokens.append(self._tokens[len(sequence.tokens)])
        if len(sequence.tokens) - sequence.prompt_length == self._rollout.min_tokens:
            self._penalties = Penalties.of(self._rollout, sequence, self._forbidden_early)

    def _adjusted(self, draws: Draws, first_token: int) -> Draws:
        if len(self._sequence.tokens) != first_token:  # The sequence was preempted, and is being computed again.
            self._begin_at(first_token)
        penalties, allowed = [], self._allowed
        bits: list[np.ndarray] = []
        for draw in draws.table:
            penalties.append(self._penalties and self._penalties.catch_up().copied())
            # Only a token that the constraint forbids leads to a dead end, and that token's own score shows it.
            if allowed and not allowed.dead_end:
                mask, rows = next_masks([allowed])
                if rows[allowed] != ALL_ALLOWED:
                    draw["allowed_row"] = len(bits)
                    bits.append(mask[0])
            # No draw follows the last token. It may be an end token, which a grammar would refuse.
            if len(self._sequence.tokens) + 1 < len(self._tokens):
                self._advance()
        return with_penalties(draws._replace(allowed_bits=np.array(bits)) if bits else draws, penalties)
