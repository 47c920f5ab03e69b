"""An adapter as a single run of bytes, and a batch's adapters as tasks. `kernels/adapters.py` defines both."""

from collections.abc import Iterable, Sequence

import numpy as np

from orchestrator.checkpoints.tensors import all_finite
from orchestrator.checkpoints.weight_specs import Matmul
from orchestrator.errors import UpdateRefused
from workers.backends.cuda.kernels.adapters import ENTRY, MOST_MODULES, MOST_RANKS, PADDING
from workers.backends.cuda.launch import aligned
from workers.backends.cuda.tuning import ADAPTED_ROWS
from workers.backends.setup import ITEM_BYTES
from workers.model.adapters import Adapter, Updates
from workers.model.batch import AdaptedRows


def pack_adapter(updates: Updates, targets: Sequence[Matmul], dtype: str) -> np.ndarray:
    table = np.zeros((len(targets), MOST_MODULES, len(ENTRY)), np.int64)
    arrays: dict[int, np.ndarray] = {0: table}
    end = aligned(table.nbytes)

    def place(values: np.ndarray) -> int:
        nonlocal end
        offset, arrays[end] = end, _narrowed(values, dtype)
        end += aligned(arrays[offset].nbytes)
        return offset

    for target, parts in updates.items():
        for index, (first_output, a, b) in enumerate(parts):
            # A gated matmul alternates the gate's outputs with those of `up`.
            before = 0 if targets[target].gated else first_output % PADDING
            first_column = min(first_output, 1) if targets[target].gated else first_output - before
            padded = np.pad(b.T, ((0, 0), (before, -(before + len(b)) % PADDING)))
            table[target, index] = len(a), place(a), place(padded), padded.shape[1], first_column
    packed = np.zeros(end, np.uint8)
    for offset, array in arrays.items():
        packed[offset : offset + array.nbytes] = array.reshape(-1).view(np.uint8)
    return packed


def packed_bytes(stored_size: int, targets: Sequence[Matmul], dtype: str) -> int:
    """The most that `pack_adapter` makes of a stored adapter of this size, which is in float32."""
    padded = sum(len(spec.modules) for spec in targets if any(module.outputs % PADDING for module in spec.modules))
    values = stored_size // 4 + padded * MOST_RANKS * 2 * PADDING
    return values * ITEM_BYTES[dtype] + len(targets) * MOST_MODULES * (8 * len(ENTRY) + 2 * aligned(1))


def adapter_tasks(rows: Iterable[AdaptedRows], adapters: Sequence[Adapter]) -> np.ndarray:
    tasks = [
        (first, min(end - first, ADAPTED_ROWS), adapters[adapter].staged.address)
        for adapter, start, end in rows
        for first in range(start, end, ADAPTED_ROWS)
    ]
    return np.array(tasks, np.int64)


def _narrowed(values: np.ndarray, dtype: str) -> np.ndarray:
    narrowed = np.ascontiguousarray(values, dtype)
    if not all_finite(narrowed):
        raise UpdateRefused(f"the adapter has a value that is too large for {dtype}, in which this worker computes")
    return narrowed
