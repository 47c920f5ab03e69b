"""A batch's attention as tasks, which `kernels/attention.py` defines."""

import numpy as np

from workers.backends.cuda.tuning import PREFILL_QUERIES, TILE_QUERIES, Tuning
from workers.backends.cuda.workspace import Layout
from workers.model.batch import Batch


def prefill_rows(layout: Layout, tuning: Tuning) -> int:
    """The fewest rows whose queries give every processor a task of `PREFILL_QUERIES`."""
    return -(-tuning.processors * PREFILL_QUERIES // max(spec.num_heads for spec in layout.architecture.attentions))


def plan_attention(batch: Batch, layout: Layout, tuning: Tuning) -> dict[str, np.ndarray]:
    """What attention's kernels read of a batch, by the name of its array in the workspace.

    A sequence with too few rows to fill the device has a part for each split of its context, and any other has one
    part. Neighbours that share a whole split, as the samples of a group do, read it together.
    """
    group, split, enough = layout.group, tuning.split, prefill_rows(layout, tuning)
    firsts, ends = batch.bounds[:-1], batch.bounds[1:]
    counts, lengths = ends - firsts, batch.positions[ends - 1] + 1
    splits = -(-lengths // split)
    parts = np.where(counts < enough, splits, 1)
    # Few rows over a long context gain most from splitting, so they get the room for partial results first.
    order = np.lexsort((-parts, counts))
    parts[order[(counts * (parts - 1))[order].cumsum() > layout.max_partials - len(batch.positions)]] = 1

    sequence, part = _numbered(parts)
    by_part = part.argsort(kind="stable")
    sequence, part = sequence[by_part], part[by_part]
    end_split = part + (splits - parts + 1)[sequence]
    end = np.minimum(end_split * split, lengths[sequence])
    # Two sequences that hold the same block have the same KV up to its end, so one block of a split tells.
    last_block = batch.block_tables[batch.table_starts[firsts[sequence]] + (end - 1) // layout.block_size]
    may_share = end <= (lengths - counts)[sequence]
    joins = may_share[1:] & may_share[:-1] & (last_block[1:] == last_block[:-1]) & (np.diff(sequence) == 1)
    leaders = np.flatnonzero(np.append(True, ~joins))
    rows = np.add.reduceat(counts[sequence], leaders)

    # Prefills get larger tasks and a launch of their own, if together they have enough rows to fill the device.
    is_prefill = (parts[sequence[leaders]] == 1) & (rows * group > TILE_QUERIES)
    is_prefill &= rows[is_prefill].sum() >= enough
    widths = np.where(is_prefill, PREFILL_QUERIES, TILE_QUERIES)
    run, tile = _numbered(-(-rows * group // widths))
    leader, skipped = leaders[run], tile * widths[run]
    tasks = np.empty((len(run), 4), np.int32)
    tasks[:, 0] = firsts[sequence[leader]] * group + skipped
    tasks[:, 1] = np.minimum(rows[run] * group - skipped, widths[run])
    tasks[:, 2], tasks[:, 3] = part[leader], end_split[leader]
    # The longest tasks of a launch go first, so that the programs end at about the same time.
    keys = (end - part * split)[leader] - rows[run] + skipped // group
    return {
        "positions": batch.positions,
        "table_starts": batch.table_starts,
        "block_tables": batch.block_tables,
        "tasks": tasks[np.lexsort((-keys, is_prefill[run]))],
        "task_bounds": np.array([0, len(run) - is_prefill[run].sum(), len(run)]),
        "first_partials": np.concatenate([[0], parts.repeat(counts).cumsum()]),
    }


def _numbered(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """If owner i has `counts[i]` items: each item's owner, and its number among that owner's."""
    owner = np.arange(len(counts)).repeat(counts)
    return owner, np.arange(len(owner)) - (counts.cumsum() - counts)[owner]
