"""An adapter as a single run of bytes, and a batch's adapters as tasks. `kernels/adapters.py` defines both."""

import math
from collections.abc import Sequence

import numpy as np

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.tensors import all_finite
from orchestrator.checkpoints.weight_specs import Matmul
from orchestrator.errors import UpdateRefused
from workers.backends.cuda.kernels.adapters import ENTRY, MOST_RANKS, PADDING
from workers.backends.cuda.launch import aligned
from workers.backends.cuda.tuning import ADAPTED_ROWS
from workers.backends.setup import ITEM_BYTES
from workers.model.adapters import MOST_MODULES, Adapter, Updates, most_growth
from workers.model.batch import AdaptedRows


def pack_adapter(updates: Updates, targets: Sequence[Matmul], dtype: str) -> np.ndarray:
    """An array that several modules have in common is packed once. The gate and `up` of an expert share their A."""
    table = np.zeros((len(targets), MOST_MODULES, len(ENTRY)), np.int64)
    arrays: dict[int, np.ndarray] = {0: table}
    offsets: dict[tuple[int, int | None], int] = {}
    end = aligned(table.nbytes)

    def place(values: np.ndarray, before: int | None = None) -> int:
        """For a B, `before` is the number of zeros before its outputs."""
        nonlocal end
        if (key := (id(values), before)) not in offsets:
            if before is not None:
                after = -(before + values.shape[-2]) % PADDING
                values = np.pad(values.mT, [(0, 0)] * (values.ndim - 1) + [(before, after)])
            offsets[key], arrays[end] = end, _narrowed(values, dtype)
            end += aligned(arrays[end].nbytes)
        return offsets[key]

    for target, parts in updates.items():
        for index, (first_output, a, b) in enumerate(parts):
            # A gated matmul alternates the gate's outputs with those of `up`.
            before = 0 if targets[target].gated else first_output % PADDING
            first_column = min(first_output, 1) if targets[target].gated else first_output - before
            b_offset = place(b, before)
            table[target, index] = b.shape[-1], place(a), b_offset, arrays[b_offset].shape[-1], first_column
    packed = np.zeros(end, np.uint8)
    for offset, array in arrays.items():
        packed[offset : offset + array.nbytes] = array.reshape(-1).view(np.uint8)
    return packed


def packed_bytes(stored_size: int, model: Architecture, dtype: str) -> int:
    """The most that `pack_adapter` makes of a stored adapter of this size, which is in float32."""
    targets = model.lora_targets
    uneven = (spec for spec in targets if any(module.outputs % PADDING for module in spec.modules))
    padding = sum((spec.count or 1) * len(spec.modules) for spec in uneven) * MOST_RANKS * 2 * PADDING
    values = math.ceil(stored_size // 4 * most_growth(model)) + padding
    return values * ITEM_BYTES[dtype] + len(targets) * MOST_MODULES * (8 * len(ENTRY) + 2 * aligned(1))


def plan_adapters(rows: Sequence[AdaptedRows], adapters: Sequence[Adapter]) -> dict[str, np.ndarray]:
    """What the adapters' kernels read of a batch, by the name of its array in the workspace."""
    runs = [(start, end, adapters[adapter].staged.address) for adapter, start, end in rows if start < end]
    tasks = [
        (first, min(end - first, ADAPTED_ROWS), address, 0)
        for start, end, address in runs
        for first in range(start, end, ADAPTED_ROWS)
    ]
    return {
        "adapter_counts": np.array([len(tasks), len(runs)]),
        "adapter_tasks": np.array(tasks, np.int64),
        "adapter_runs": np.array(runs, np.int64),
    }


def _narrowed(values: np.ndarray, dtype: str) -> np.ndarray:
    narrowed = np.ascontiguousarray(values, dtype)
    if not all_finite(narrowed):
        raise UpdateRefused(f"the adapter has a value that is too large for {dtype}, in which this worker computes")
    return narrowed
