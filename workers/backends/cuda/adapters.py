"""An adapter as a single run of bytes, and a batch's adapters as tasks. `kernels/adapters.py` defines both."""

from collections.abc import Iterable, Sequence

import numpy as np

from orchestrator.errors import UpdateRefused
from workers.backends.cuda.kernels.adapters import ENTRY, MOST_MODULES, MOST_RANKS, PADDING
from workers.backends.cuda.launch import aligned, item_bytes
from workers.backends.cuda.tuning import ADAPTED_ROWS
from workers.model.adapters import GATE_UP, SITES_PER_LAYER, Adapter, Updates, head_site
from workers.model.batch import AdaptedRows


def pack_adapter(updates: Updates, num_layers: int, dtype: str) -> np.ndarray:
    table = np.zeros((head_site(num_layers) + 1, MOST_MODULES, len(ENTRY)), np.int64)
    arrays: dict[int, np.ndarray] = {0: table}
    end = aligned(table.nbytes)

    def place(values: np.ndarray) -> int:
        nonlocal end
        offset, arrays[end] = end, _narrowed(values, dtype)
        end += aligned(arrays[offset].nbytes)
        return offset

    for site, parts in updates.items():
        for index, (first_output, a, b) in enumerate(parts):
            # A gated product alternates the gate's outputs with those of `up`.
            first_column = min(first_output, 1) if site % SITES_PER_LAYER == GATE_UP else first_output
            padded = np.pad(b.T, ((0, 0), (0, -len(b) % PADDING)))
            table[site, index] = len(a), place(a), place(padded), len(b), first_column
    packed = np.zeros(end, np.uint8)
    for offset, array in arrays.items():
        packed[offset : offset + array.nbytes] = array.reshape(-1).view(np.uint8)
    return packed


def packed_bytes(stored_size: int, num_layers: int, dtype: str) -> int:
    """The most that `pack_adapter` makes of a stored adapter of this size, which is in float32."""
    besides_values = 8 * len(ENTRY) + 2 * aligned(1) + MOST_RANKS * PADDING * item_bytes(dtype)
    return stored_size * item_bytes(dtype) // 4 + (head_site(num_layers) + 1) * MOST_MODULES * besides_values


def adapter_tasks(rows: Iterable[AdaptedRows], adapters: Sequence[Adapter]) -> np.ndarray:
    tasks = [
        (first, min(end - first, ADAPTED_ROWS), adapters[adapter].staged.address)
        for adapter, start, end in rows
        for first in range(start, end, ADAPTED_ROWS)
    ]
    return np.array(tasks, np.int64)


def _narrowed(values: np.ndarray, dtype: str) -> np.ndarray:
    """The nearest values of the type. A bfloat16 is given as its bits, since NumPy alone does not know that type."""
    values = np.ascontiguousarray(values, np.float32)
    if np.abs(values).max() > (3.38e38 if dtype == "bfloat16" else np.finfo(dtype).max):
        raise UpdateRefused(f"the adapter has a value that is too large for {dtype}, in which this worker computes")
    if dtype != "bfloat16":
        return values.astype(dtype, copy=False)
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
