"""Weights on their way to the ranks. The engine reads and verifies a version once, and sends each rank its parts."""

import weakref
from collections.abc import Iterable
from itertools import count, repeat
from typing import Any

import numpy as np

from orchestrator.checkpoints.tensors import bits
from orchestrator.checkpoints.weight_specs import Matmul, Vector, WeightSpec
from workers.backends.ranks.processes import Processes
from workers.model.share import Part, Share

_keys = count()


class Held:
    """The ranks hold a base or an adapter under `key` for as long as this lives."""

    def __init__(self, processes: Processes) -> None:
        self.key, self._processes = next(_keys), processes
        weakref.finalize(self, processes.ask_aside, "drop", repeat((self.key,))).atexit = False

    def ask(self, method: str, arguments: Iterable[tuple[Any, ...]] = repeat(())) -> list[Any]:
        return self._processes.ask_aside(method, ((self.key, *own) for own in arguments))


class RanksStaging(Held):
    def __init__(self, processes: Processes, shares: list[Share]) -> None:
        super().__init__(processes)
        self._shares, self.ranks = shares, len(shares)
        self.indexes = {spec: index for index, spec in enumerate(shares[0].whole.weights())}

    def matrix(self, spec: Matmul, weight: np.ndarray, bias: np.ndarray | None) -> None:
        # NumPy cannot lend out the memory of a bfloat16 array, so the values travel as integers.
        cuts = ((part.of(bits(weight)), None if bias is None else part.of(bias)) for part in self.parts(spec))
        self.ask("matrix", ((self.indexes[spec], own, weight.dtype, own_bias) for own, own_bias in cuts))

    def vector(self, spec: Vector, values: np.ndarray) -> None:
        self.ask("vector", ((self.indexes[spec], part.of(values)) for part in self.parts(spec)))

    def parts(self, spec: WeightSpec) -> list[Part]:
        return [share.parts[spec] for share in self._shares]
