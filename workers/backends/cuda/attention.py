"""A batch's attention as tasks, which `kernels/attention.py` defines."""

import numpy as np

from workers.backends.cuda.tuning import PREFILL_QUERIES, TILE_QUERIES, Tuning
from workers.backends.cuda.workspace import Layout, pool_prefix
from workers.model.batch import Batch


def prefill_rows(layout: Layout, tuning: Tuning) -> int:
    """The fewest rows whose queries give every processor a task of `PREFILL_QUERIES`."""
    return -(-tuning.processors * PREFILL_QUERIES // max(spec.num_heads for spec in layout.architecture.attentions))


def plan_attention(batch: Batch, layout: Layout, tuning: Tuning) -> dict[str, np.ndarray]:
    """What attention's kernels read of a batch, by the name of its array in the workspace."""
    arrays = {"positions": batch.positions, "table_starts": batch.table_starts}
    for window in {spec.window for spec in layout.architecture.attentions}:
        planned = _plan_pool(batch, layout, tuning, window)
        arrays |= {pool_prefix(window) + name: values for name, values in planned.items()}
    return arrays


def _plan_pool(batch: Batch, layout: Layout, tuning: Tuning, window: int | None) -> dict[str, np.ndarray]:
    """The tasks of the layers that have this window, or of those that have none.

    A sequence with too few rows to fill the device has a part for each split of its context, and any other has one
    part. Neighbours that share a whole split, as the samples of a group do, read it together.
    """
    group, split, enough = layout.group, tuning.split, prefill_rows(layout, tuning)
    firsts, ends = batch.bounds[:-1], batch.bounds[1:]
    counts, lengths = ends - firsts, batch.positions[ends - 1] + 1
    tables = batch.window_tables if window else batch.block_tables
    earliest = np.maximum(lengths - counts - window + 1, 0) if window else np.zeros_like(lengths)
    behind = earliest // split
    splits = -(-lengths // split) - behind
    parts = np.where(counts < enough, splits, 1)
    # Few rows over a long context gain most from splitting, so they get the room for partial results first.
    order = np.lexsort((-parts, counts))
    parts[order[(counts * (parts - 1))[order].cumsum() > layout.max_partials - len(batch.positions)]] = 1

    sequence, part = _numbered(parts)
    first_split = part + behind[sequence]
    by_split = first_split.argsort(kind="stable")
    sequence, first_split = sequence[by_split], first_split[by_split]
    end_split = first_split + (splits - parts + 1)[sequence]
    start, end = np.maximum(first_split * split, earliest[sequence]), np.minimum(end_split * split, lengths[sequence])
    # Two sequences that hold the same block have the same KV up to its end, so one block of a split tells. They are
    # read through the first one's table, which has all the blocks only if its window covers the split.
    last_block = tables[batch.table_starts[firsts[sequence]] + (end - 1) // layout.block_size]
    may_share = (end <= (lengths - counts)[sequence]) & (start % split == 0)
    joins = may_share[1:] & may_share[:-1] & (np.diff(last_block) == 0) & (np.diff(end) == 0) & (np.diff(sequence) == 1)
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
    tasks[:, 2], tasks[:, 3] = first_split[leader], end_split[leader]
    # The longest tasks of a launch go first, so that the programs end at about the same time.
    keys = (end - start)[leader] - rows[run] + skipped // group
    first_partials = np.concatenate([[0], parts.repeat(counts).cumsum()])
    return {
        "block_tables": tables,
        "tasks": tasks[np.lexsort((-keys, is_prefill[run]))],
        "task_bounds": np.array([0, len(run) - is_prefill[run].sum(), len(run)]),
        "first_partials": first_partials,
        "split_partials": first_partials[:-1] - behind.repeat(counts),
    }


def _numbered(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """If owner i has `counts[i]` items: each item's owner, and its number among that owner's."""
    owner = np.arange(len(counts)).repeat(counts)
    return owner, np.arange(len(owner)) - (counts.cumsum() - counts)[owner]
