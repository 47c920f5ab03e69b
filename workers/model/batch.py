"""A plan as arrays, with one row for each token to compute. It is plain data, and refers to no weights."""

from collections.abc import Iterable
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from workers.model.draws import Draws
from workers.scheduling.plan import Plan
from workers.scheduling.sequence import NO_STATE as NO_STATE


def _integers(values: Iterable[int]) -> np.ndarray:
    return np.fromiter(values, np.int64)


class AdaptedRows(NamedTuple):
    """The rows from `start` up to `end` use one adapter."""

    adapter: int
    """Its index among the adapters that `Backend.run` is given."""
    start: int
    end: int


class Batch(NamedTuple):
    """One pass through the decoder. All its rows have the same base, and may have different adapters."""

    token_ids: np.ndarray
    """A token that the step before is still drawing appears as `-1 - i`, where `i` is the index of that draw."""
    positions: np.ndarray
    block_tables: np.ndarray
    """The block tables of all sequences, end to end, as int32. The other arrays are int64."""
    table_starts: np.ndarray
    """For each row, where its sequence's table starts in `block_tables`."""
    bounds: np.ndarray
    """Sequence i has the rows from `bounds[i]` up to `bounds[i + 1]`."""
    copies: tuple[tuple[int, int], ...]
    """Blocks to copy once every layer has stored its KV, as (source, target)."""
    draws: tuple[Draws, ...] = ()
    """The first holds the plan's own draws, if it has any. The others score prompts."""
    adapters: tuple[AdaptedRows, ...] = ()
    """The ranges of rows that use an adapter, in order and one for each. Other rows use the base alone."""
    window_tables: np.ndarray = np.empty(0, np.int32)
    """Like `block_tables`, and as long, for the pool of the layers that have a window. It is empty if none has.

    Only the blocks that hold a position in the window of one of the batch's rows may be read. The others may be 0.
    """
    window_copies: tuple[tuple[int, int], ...] = ()
    """Like `copies`, for that pool."""
    state_sources: np.ndarray = np.empty(0, np.int64)
    """For each sequence, the recurrent state that it has before its first row. `NO_STATE` stands for zeros.

    Sequences may share a source. This and `state_targets` are empty if the model has no recurrent layer.
    """
    state_targets: np.ndarray = np.empty(0, np.int64)
    """For each row, where the state after it is saved, or `NO_STATE`.

    No two rows have the same target. A target is no sequence's source, except that a sequence's last row may overwrite
    a source that it has to itself.
    """
    returns_routing: bool = False
    """Whether `StepResult.routed_experts` is wanted."""

    def picked_adapters(self, draws: Draws) -> tuple[AdaptedRows, ...]:
        """Like `adapters`, for the rows that `draws.logit_rows` picks."""
        places = draws.logit_rows.searchsorted([rows[1:] for rows in self.adapters]).tolist()
        found = (AdaptedRows(rows.adapter, *pair) for rows, pair in zip(self.adapters, places, strict=True))
        return tuple(rows for rows in found if rows.start < rows.end)

    @classmethod
    def from_plan(cls, plan: Plan, after: Plan | None = None) -> "Batch":
        """`after` is the plan that is still running, if `plan` overlaps it."""
        drawing = {draw[0]: index for index, draw in enumerate(after.draws)} if after else {}
        token_ids: list[int] = []
        for sequence, start, end in plan.work:
            if sequence in drawing:
                token_ids.append(-1 - drawing[sequence])
            else:
                token_ids += sequence.tokens[start:end]
                if plan.drafts:
                    token_ids += plan.drafts.get(sequence, ())
        tables = [work[0].block_table for work in plan.work]
        starts, ends = _integers(map(itemgetter(1), plan.work)), _integers(map(itemgetter(2), plan.work))
        lengths = _integers(map(len, tables))
        counts = ends - starts
        bounds = np.concatenate([[0], counts.cumsum()])
        batch = cls(
            token_ids=_integers(token_ids),
            positions=np.arange(len(token_ids)) + (starts - bounds[:-1]).repeat(counts),
            block_tables=np.frombuffer(b"".join(tables), np.int32),
            table_starts=(lengths.cumsum() - lengths).repeat(counts),
            bounds=bounds,
            copies=plan.copies,
        )
        if plan.work and plan.work[0][0].window_table:
            padded = (bytes(one.window_table).ljust(4 * len(one.block_table), b"\0") for one, _, _ in plan.work)
            window_tables = np.frombuffer(b"".join(padded), np.int32)
            batch = batch._replace(window_tables=window_tables, window_copies=plan.window_copies)
        if plan.work and plan.work[0][0].states:
            sources = _integers(work[0].state_source for work in plan.work)
            batch = batch._replace(state_sources=sources, state_targets=_state_targets(plan))
        return batch


def _state_targets(plan: Plan) -> np.ndarray:
    return _integers(
        sequence.states.get(position + 1, NO_STATE)
        for sequence, start, end in plan.work
        for position in range(start, end)
    )
