"""A batch's attention as tasks, which `kernels/attention.py` defines."""

from typing import NamedTuple

import numpy as np

from workers.backends.cuda.tuning import TILE_QUERIES, Tuning
from workers.backends.cuda.workspace import SPARE_PARTIALS, Layout
from workers.model.batch import Batch


class AttentionWork(NamedTuple):
    """The arguments of the same names of the `attend` kernel."""

    tasks: np.ndarray
    first_partials: np.ndarray


def attention_inputs(batch: Batch, layout: Layout, tuning: Tuning) -> dict[str, np.ndarray]:
    """What attention's kernels read of a batch, by the name of its array in the workspace."""
    work = plan_attention(batch, layout.group, layout.block_size, tuning.split)
    tables = {"positions": batch.positions, "table_starts": batch.table_starts, "block_tables": batch.block_tables}
    return tables | {"task_counts": np.array([len(work.tasks)])} | work._asdict()


def plan_attention(batch: Batch, group: int, block_size: int, split: int) -> AttentionWork:
    """A decoding sequence has a part for each split of its context. A prefill has enough tasks with one part.

    Neighbours that share a whole split, as the samples of a group do, read it together.
    """
    firsts, ends = batch.bounds[:-1], batch.bounds[1:]
    counts, lengths = ends - firsts, batch.positions[ends - 1] + 1
    splits = -(-lengths // split)
    parts = np.where(counts == 1, splits, 1)
    if parts.sum() - len(parts) > SPARE_PARTIALS:
        # The longest contexts gain most from splitting, so they get the room.
        order = np.argsort(-parts, kind="stable")
        parts[order[(parts[order] - 1).cumsum() > SPARE_PARTIALS]] = 1

    sequence, part = _numbered(parts)
    by_part = part.argsort(kind="stable")
    sequence, part = sequence[by_part], part[by_part]
    end_split = part + (splits - parts + 1)[sequence]
    end = np.minimum(end_split * split, lengths[sequence])
    # Two sequences that hold the same block have the same KV up to its end, so one block of a split tells.
    last_block = batch.block_tables[batch.table_starts[firsts[sequence]] + (end - 1) // block_size]
    may_share = part < parts[sequence] - 1
    joins = may_share[1:] & may_share[:-1] & (last_block[1:] == last_block[:-1]) & (np.diff(sequence) == 1)
    leaders = np.flatnonzero(np.append(True, ~joins))
    rows = np.add.reduceat(counts[sequence], leaders)

    run, tile = _numbered(-(-rows * group // TILE_QUERIES))
    leader = leaders[run]
    tasks = np.empty((len(run), 4), np.int32)
    tasks[:, 0] = firsts[sequence[leader]] * group + tile * TILE_QUERIES
    tasks[:, 1] = np.minimum(rows[run] * group - tile * TILE_QUERIES, TILE_QUERIES)
    tasks[:, 2], tasks[:, 3] = part[leader], end_split[leader]
    # The longest tasks go first, so that the programs end at about the same time.
    keys = (end - part * split)[leader] - rows[run] + tile * TILE_QUERIES // group
    return AttentionWork(tasks[np.argsort(-keys)], np.concatenate([[0], parts.repeat(counts).cumsum()]))


def _numbered(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """If owner i has `counts[i]` items: each item's owner, and its number among that owner's."""
    owner = np.arange(len(counts)).repeat(counts)
    return owner, np.arange(len(owner)) - (counts.cumsum() - counts)[owner]
