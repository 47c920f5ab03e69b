"""The model's own log-probabilities of a prompt, gathered as the prompt is computed."""

import numpy as np

from workers.model.draws import SCORED_ROWS, Drawn, Draws, greedy_draws


class Scoring:
    def __init__(self, prompt: list[int], num_top_logprobs: int) -> None:
        self.scores = Drawn.from_pairs(Drawn.blank_pairs(len(prompt) - 1, num_top_logprobs))
        """Row i is for the prompt's token i + 1. A prompt that starts again overwrites what it had."""
        self._next_tokens = np.array(prompt[1:], np.int64)
        self._num_top_logprobs = num_top_logprobs

    def draws(self, start: int, end: int, first_row: int) -> dict[int, Draws]:
        """What scores the tokens that follow positions `start` to `end`, by first position.

        Position `start` is row `first_row` of the batch.
        """
        found = {}
        for position in range(start, min(end, len(self._next_tokens)), SCORED_ROWS):
            tokens = self._next_tokens[position : min(position + SCORED_ROWS, end)]
            table = greedy_draws(len(tokens))
            table["forced_token"], table["source"] = tokens, np.arange(len(tokens))
            table["num_top_logprobs"] = self._num_top_logprobs
            found[position] = Draws(first_row + position - start + np.arange(len(tokens)), table)
        return found
