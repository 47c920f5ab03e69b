"""A plan as arrays: one row for each token to compute."""

from typing import NamedTuple

import numpy as np

from workers.model import rotary
from workers.scheduling.plan import Plan


class Batch(NamedTuple):
    token_ids: np.ndarray
    positions: np.ndarray
    rotations: np.ndarray
    blocks: np.ndarray
    """The block tables of all sequences, end to end."""
    tables: np.ndarray
    """For each row, where its sequence's table starts in `blocks`."""
    bounds: list[int]
    """Sequence i has the rows from `bounds[i]` up to `bounds[i + 1]`."""
    logit_rows: np.ndarray
    """The rows that some draw needs logits for."""
    sources: list[int]
    """For each draw, its index in `logit_rows`."""

    @classmethod
    def from_plan(cls, plan: Plan, frequencies: np.ndarray) -> "Batch":
        token_ids: list[int] = []
        positions: list[int] = []
        blocks: list[int] = []
        tables: list[int] = []
        bounds = [0]
        for sequence, start, end in plan.work:
            token_ids += sequence.tokens[start:end]
            positions += range(start, end)
            tables += [len(blocks)] * (end - start)
            blocks += sequence.blocks
            bounds.append(len(token_ids))
        wanted: dict[int, int] = {}
        sources = [wanted.setdefault(bounds[draw.source + 1] - 1, len(wanted)) for draw in plan.draws]
        position_array = np.array(positions, np.int64)
        return cls(
            token_ids=np.array(token_ids, np.int64),
            positions=position_array,
            rotations=rotary.rotations(position_array, frequencies),
            blocks=np.array(blocks, np.int64),
            tables=np.array(tables, np.int64),
            bounds=bounds,
            logit_rows=np.array(list(wanted), np.int64),
            sources=sources,
        )

    def choosing_from(self, first_row: int, count: int) -> "Batch":
        """The same rows, with one choice from each of `count` consecutive ones in place of the draws."""
        return self._replace(logit_rows=first_row + np.arange(count, dtype=np.int64), sources=list(range(count)))
