"""Collects one graph's launches. They name addresses only, so they serve every batch of up to the graph's height."""

from collections.abc import Callable
from typing import Any, NamedTuple

from orchestrator.checkpoints.weight_specs import Norm
from workers.backends.cuda.launch import Launch, Pointer
from workers.backends.cuda.staging import Values
from workers.backends.cuda.tuning import Problem, Tiling, Tuning
from workers.backends.cuda.workspace import Layout
from workers.backends.geometry import RECURRENT
from workers.scheduling.pools import Pools


class Addresses(NamedTuple):
    weights: int
    workspace: int
    pools: Pools


class Rows(NamedTuple):
    values: Pointer
    height: Pointer
    """Where the device holds the number of rows."""


class Choice(NamedTuple):
    """A launch that can be made with any of several tilings."""

    problem: Problem
    tilings: tuple[Tiling, ...]
    launch: Callable[[Tiling], Launch]
    writes: tuple[Pointer, ...]
    """The arrays of the workspace that hold its result."""


class Recorder:
    def __init__(self, layout: Layout, tuning: Tuning, addresses: Addresses, height: int, adapted: bool) -> None:
        self.layout, self.tuning, self.height, self.adapted = layout, tuning, height, adapted
        self.model, self.arrays, self._addresses = layout.architecture, layout.pointers(addresses.workspace), addresses
        self.launches: list[Launch] = []
        self.choices: list[Choice] = []
        self.listings: dict[str, list[Launch]] = {}
        """For each kind of stack, the first launches that list its pairs. Its matmuls cannot be tried without them."""

    @property
    def kernels(self) -> list[Launch]:
        return [launch for launch in self.launches if not launch.is_gather]

    def add(self, kernel: Any, grid: tuple[int, ...], pointers: tuple[Pointer, ...], warps: int, **sizes: Any) -> None:
        x, y, z = (*grid, 1, 1)[:3]
        self.launches.append(Launch(kernel, (x, y, z), pointers, sizes, warps))

    def choose(self, kernel: str, launch: Callable[[Tiling], Launch], *writes: Pointer) -> None:
        """Add a launch with the tiling that was timed fastest of `Tuning.candidates[kernel]`."""
        tilings = self.tuning.candidates[kernel]
        constants = launch(tilings[0]).constants.items()
        sizes = (f"{name}={value}" for name, value in constants if "TILE" not in name and value is not None)
        problem = Problem(kernel, " ".join([*sizes, writes[0].dtype]), self.height)
        self.choices.append(Choice(problem, tilings, launch, writes))
        self.launches.append(launch(self.tuning.chosen.get(problem, tilings[0])))

    def tiles(self, tile: int, per_row: int = 1) -> int:
        """How many programs of `tile` items cover the graph's rows."""
        return -(-self.height * per_row // tile)

    def weight(self, offset: int, dtype: str) -> Pointer:
        return Pointer(self._addresses.weights + offset, dtype)

    def vector(self, values: Values | None) -> Pointer:
        """For `None` this is an address that the kernel must not read."""
        return self.weight(values.offset if values else 0, "float32")

    def pool(self, kind: int) -> Pointer:
        return Pointer(self._addresses.pools[kind], "float32" if kind == RECURRENT else self.layout.dtype)

    def cache(self, layer: int) -> tuple[Pointer, int]:
        """Where a layer lies in the first block or state of its pool, and how many values it is from the next."""
        kv = self.layout.kv
        return self.pool(kv.layer_pools[layer]).skip(kv.layer_starts[layer]), kv.unit_values[kv.layer_pools[layer]]


def epsilon(norm: Values) -> float:
    assert isinstance(norm.spec, Norm)
    return norm.spec.epsilon
