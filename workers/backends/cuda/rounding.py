"""Tests on the device that a matmul's bits do not depend on its tiling. NVIDIA does not promise that."""

import ml_dtypes  # noqa: F401  (It teaches NumPy the name bfloat16.)
import numpy as np

from workers.backends.cuda.device import Device
from workers.backends.cuda.kernels import matmul
from workers.backends.cuda.launch import Launch, Pointer, aligned
from workers.backends.cuda.step import Rows, matmul_launch
from workers.backends.cuda.transfers import Transfers
from workers.backends.cuda.tuning import Tuning

_ROWS, _INPUTS, _OUTPUTS = 128, 256, 128


def probes(tuning: Tuning, dtype: str, address: int) -> list[Launch]:
    """One matmul with each tiling. From `address` on lie the number of rows, the rows, the weight and the result."""
    rows = Rows(Pointer(address + aligned(4), dtype), Pointer(address, "int32"))
    weight = rows.values.skip(_ROWS * _INPUTS)
    target = Pointer(weight.skip(_OUTPUTS * _INPUTS).address, "float32")
    sizes = {"INPUTS": _INPUTS, "OUTPUTS": _OUTPUTS, "ACTION": matmul.REPLACE.value}
    return [matmul_launch(tiling, _ROWS, rows, weight, None, target, **sizes) for tiling in tuning.tilings]


def tilings_round_alike(device: Device, dtype: str) -> bool:
    values = np.random.default_rng(0).standard_normal((_ROWS + _OUTPUTS) * _INPUTS, np.float32)
    operands = values.astype(dtype)
    buffer = device.allocate(aligned(4) + operands.nbytes + 4 * _ROWS * _OUTPUTS)
    launches = probes(device.tuning, dtype, buffer.address)
    count, rows, *_, target = launches[0].pointers
    device.write(count.address, np.array([_ROWS], np.int32))
    device.write(rows.address, operands)
    device.load(launches)
    transfers, graphs, results = Transfers(device), [device.capture([launch]) for launch in launches], []
    for graph in graphs:
        transfers.upload(target, np.full((_ROWS, _OUTPUTS), np.nan))
        graph()
        results.append(transfers.download(target, (_ROWS, _OUTPUTS)))
    device.mark()()
    return all(np.array_equal(result, results[0]) for result in results)
