"""A batch's recurrent states as segments, which `kernels/delta_net.py` defines."""

import numpy as np

from workers.model.batch import NO_STATE, Batch


def plan_recurrence(batch: Batch) -> dict[str, np.ndarray]:
    """What the delta net's kernels read of a batch, by the name of its array in the workspace."""
    counts = np.diff(batch.bounds)
    ends = np.union1d(np.flatnonzero(batch.state_targets != NO_STATE) + 1, batch.bounds[1:])
    return {
        "sequence_count": np.array([len(counts)]),
        "bounds": batch.bounds,
        "row_sequences": np.arange(len(counts)).repeat(counts),
        "state_sources": batch.state_sources,
        "first_segments": ends.searchsorted(batch.bounds, side="right"),
        "segments": np.stack([ends, batch.state_targets[ends - 1]], axis=1),
    }
