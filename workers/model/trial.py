"""The short forward pass by which staged weights show that they do not overflow."""

from array import array

import numpy as np

from workers.model.batch import AdaptedRows, Batch
from workers.model.draws import Draws, greedy_draws
from workers.scheduling.plan import Plan
from workers.scheduling.sequence import Sequence

TRIAL_BLOCK = 0
"""The scheduler never hands out this block of the KV pool, so a trial has room however full the pool is."""
_PLACES = (0.13, 0.377, 0.237, 0.545)
"""Where in the vocabulary the trial's tokens lie. They avoid its ends, where special tokens may be untrained."""


def trial_tokens(vocab_size: int) -> list[int]:
    return [int(place * vocab_size) for place in _PLACES]


def trial_batch(tokens: list[int], adapted: bool) -> Batch:
    """Return a batch that draws after each token. The tokens must fit in one block."""
    sequence, rows = Sequence(tokens, len(tokens), block_table=array("i", [TRIAL_BLOCK])), np.arange(len(tokens))
    table = greedy_draws(len(tokens))
    table["source"] = rows
    batch = Batch.from_plan(Plan(((sequence, 0, len(tokens)),), (), ()))
    adapters = (AdaptedRows(0, 0, len(tokens)),) if adapted else ()
    return batch._replace(draws=(Draws(rows, table),), adapters=adapters)
