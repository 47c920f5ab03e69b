"""The short forward pass by which staged weights show that they do not overflow."""

from array import array

import numpy as np

from workers.model.batch import NO_STATE, AdaptedRows, Batch
from workers.model.draws import Draws, greedy_draws
from workers.scheduling.plan import Plan
from workers.scheduling.pools import Pools
from workers.scheduling.sequence import Sequence

TRIAL_BLOCK = 0
"""The scheduler never hands out this block of either KV pool, so a trial has room however full they are."""
_PLACES = (0.13, 0.377, 0.237, 0.545)
"""Where in the vocabulary the trial's tokens lie. They avoid its ends, where special tokens may be untrained."""


def trial_tokens(vocab_size: int) -> list[int]:
    return [int(place * vocab_size) for place in _PLACES]


def trial_batch(tokens: list[int], adapted: bool, pools: Pools) -> Batch:
    """Return a batch that draws after each token, and saves no state. The tokens must fit in one block."""
    sequence, rows = Sequence(tokens, len(tokens), block_table=array("i", [TRIAL_BLOCK])), np.arange(len(tokens))
    table = greedy_draws(len(tokens))
    table["source"] = rows
    batch = Batch.from_plan(Plan(((sequence, 0, len(tokens)),), (), ()))
    if pools.window_blocks:
        batch = batch._replace(window_tables=batch.block_tables)
    if pools.states:
        batch = batch._replace(state_sources=np.full(1, NO_STATE), state_targets=np.full(len(tokens), NO_STATE))
    adapters = (AdaptedRows(0, 0, len(tokens)),) if adapted else ()
    return batch._replace(draws=(Draws(rows, table),), adapters=adapters)
