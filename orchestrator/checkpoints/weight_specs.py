"""Weight specs: the tensors that a weight has in a checkpoint, and how they are arranged for the kernels."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

Shapes = dict[str, tuple[int, ...]]
Arrays = Mapping[str, np.ndarray]
Order = tuple[range, ...]
"""The checkpoint's outputs in the order in which the kernels take them. It is empty if that is their own order."""
Join = Callable[[list[np.ndarray]], np.ndarray]
"""Joins arrays along their first axis."""


def reordered(array: np.ndarray, order: Order, axis: int = 0) -> np.ndarray:
    return array.take(np.concatenate(order), axis) if order else array


class Places(NamedTuple):
    """Where a back end keeps an arranged weight. A value's index is the sum of its matrix's, output's and input's.

    A bias or a vector has a single input.
    """

    matrices: np.ndarray
    outputs: np.ndarray
    inputs: np.ndarray

    @classmethod
    def in_order(cls, count: int, outputs: int, inputs: int = 1) -> "Places":
        return cls(np.arange(count or 1) * outputs * inputs, np.arange(outputs) * inputs, np.arange(inputs))


class Grid(NamedTuple):
    """Where a back end keeps a checkpoint's tensor, seen as rows. A value's index is its row's plus its column's."""

    rows: np.ndarray
    """It is negative for a row that the weight leaves out."""
    columns: np.ndarray


@dataclass(frozen=True)
class Vector:
    """A small tensor, which every back end keeps in float32."""

    name: str
    shape: tuple[int, ...]

    @property
    def shapes(self) -> Shapes:
        return {self.name: self.shape}

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def arranged(self, tensors: Arrays) -> np.ndarray:
        """Return flat values, with the tensor's first axis running fastest. So a convolution is [taps, channels]."""
        return tensors[self.name].astype(np.float32).T.ravel()


@dataclass(frozen=True)
class Norm(Vector):
    """An RMS norm that multiplies by `scale * (offset + weight)`. That product is what a back end is given."""

    epsilon: float
    offset: float = 0.0
    scale: float = 1.0
    order: Order = ()

    def named(self, module: str, size: int | None = None) -> Self:
        return replace(self, name=f"{module}.weight", shape=(size or self.size,))

    def arranged(self, tensors: Arrays) -> np.ndarray:
        return reordered((super().arranged(tensors) + self.offset) * self.scale, self.order)


class Module(NamedTuple):
    """A linear layer, under its name in a checkpoint."""

    name: str
    outputs: int
    order: Order = ()


class LowRank(NamedTuple):
    """One adapted module. The matmul's outputs from `first_output` on gain `b @ (a @ x)`.

    For a stack of matrices, `a` and `b` are stacks too.
    """

    first_output: int
    """It counts the rows of the weight that `Matmul.arranged` gives, so a gate's outputs come before `up`'s."""
    a: np.ndarray
    """[rank, inputs], in float32."""
    b: np.ndarray
    """[the module's outputs, rank], in float32. The adapter's scale is part of it."""


class Clamp(NamedTuple):
    """gpt-oss's gate, `g * sigmoid(alpha * g) * (u + 1)`, where `g` is at most `limit` and `u` lies within it."""

    alpha: float
    limit: float


@dataclass(frozen=True)
class Matmul:
    """Linear layers that have the same input. They are multiplied as one matrix."""

    modules: tuple[Module, ...]
    inputs: int
    bias: bool
    writes: str
    """The name of the activations that it writes. Back ends keep working memory for each name."""
    gated: bool = False
    """Whether its result is `silu(first module) * second module`, or what `clamp` makes of the two."""
    lora_target: int = 0
    """Its index in `Architecture.lora_targets`, which the architecture fills in."""
    count: int = 0
    """For a stack, which has a matrix for each expert or head, the number of its matrices. Otherwise it is 0."""
    clamp: Clamp | None = None
    keeps_type: bool = False
    """Whether its weight reaches a back end as it was stored. Routers are often float32 in a bfloat16 model."""

    @property
    def outputs(self) -> int:
        return sum(module.outputs for module in self.modules)

    @property
    def size(self) -> int:
        """The number of values in the arranged weight and bias."""
        return (self.count or 1) * self.outputs * (self.inputs + self.bias)

    @property
    def shapes(self) -> Shapes:
        shapes: Shapes = {}
        for name, outputs, _ in self.modules:
            shapes[f"{name}.weight"] = (outputs, self.inputs)
            if self.bias:
                shapes[f"{name}.bias"] = (outputs,)
        return shapes

    @property
    def adaptable(self) -> Shapes:
        """The shape of each matrix that an adapter may change, by the name under which the adapter is stored.

        A shape is (outputs, inputs), after the number of experts if there are any. The outputs are in the checkpoint's
        order. The adapter's A has its rank in place of the outputs, and its B in place of the inputs.
        """
        return {module.name: (module.outputs, self.inputs) for module in self.modules}

    def arranged(self, tensors: Arrays, join: Join) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the weight as [outputs, inputs] and the bias as [outputs], each after `count` for a stack."""

        def parts(kind: str) -> list[np.ndarray]:
            return [reordered(tensors[f"{name}.{kind}"], order) for name, _, order in self.modules]

        return join(parts("weight")), np.concatenate(parts("bias"), dtype=np.float32) if self.bias else None

    def grids(self, places: Places, is_bias: bool) -> dict[str, Grid]:
        """Return where `arranged` and then a back end put each tensor of the weight, or of the bias."""
        grids, first = {}, 0
        for name, outputs, order in self.modules:
            rows = np.full(outputs, -1)
            rows[reordered(np.arange(outputs), order)] = places.outputs[first : first + outputs]
            grids[f"{name}.{'bias' if is_bias else 'weight'}"], first = Grid(rows, places.inputs), first + outputs
        return grids

    def low_ranks(self, adapter: Arrays) -> Iterator[LowRank]:
        """Yield what a stored adapter adds to the arranged weight, in the order of the outputs."""
        first_output = 0
        for name, outputs, order in self.modules:
            if halves := _halves(adapter, name):
                yield LowRank(first_output, halves[0], reordered(halves[1], order))
            first_output += outputs


@dataclass(frozen=True)
class ExpertMatmul(Matmul):
    """One matrix of every expert, which a checkpoint has as a single tensor. A gated one's modules share its name."""

    transposed: bool = False
    """Whether the tensor is [experts, inputs, outputs], with a gate's outputs and those of `up` alternating."""

    @property
    def name(self) -> str:
        return self.modules[0].name

    @property
    def shapes(self) -> Shapes:
        matrix = (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)
        bias: Shapes = {f"{self.name}_bias": (self.count, self.outputs)} if self.bias else {}
        return {self.name: (self.count, *matrix), **bias}

    @property
    def adaptable(self) -> Shapes:
        return {self.name: (self.count, self.outputs, self.inputs)}

    def arranged(self, tensors: Arrays, join: Join) -> tuple[np.ndarray, np.ndarray | None]:
        weight = tensors[self.name].mT if self.transposed else tensors[self.name]
        bias = self._reordered(tensors[f"{self.name}_bias"].astype(np.float32)) if self.bias else None
        return np.ascontiguousarray(self._reordered(weight)), bias

    def grids(self, places: Places, is_bias: bool) -> dict[str, Grid]:
        outputs = places.outputs.reshape(2, -1).T.ravel() if self.transposed and self.gated else places.outputs
        rows, columns = (places.inputs, outputs) if self.transposed and not is_bias else (outputs, places.inputs)
        return {self.name + "_bias" * is_bias: Grid(np.add.outer(places.matrices, rows).ravel(), columns)}

    def low_ranks(self, adapter: Arrays) -> Iterator[LowRank]:
        if halves := _halves(adapter, self.name):
            for index, b in enumerate(np.split(self._reordered(halves[1]), len(self.modules), axis=1)):
                yield LowRank(index * b.shape[1], halves[0], b)

    def _reordered(self, stack: np.ndarray) -> np.ndarray:
        if not (self.transposed and self.gated):
            return stack
        # This copies the stack once. `take` would first make a contiguous copy of it.
        return stack.reshape(self.count, -1, 2, *stack.shape[2:]).swapaxes(1, 2).reshape(stack.shape)


@dataclass(frozen=True, kw_only=True)
class HeadMatmul(Matmul):
    """One half of latent attention's `kv_b_proj`, as a matrix for each head. The latent is then never expanded.

    The keys' half is transposed, and takes a query to the latent's space. The values' half takes an attended latent to
    the head's values. Both have `rotary_dim` more inputs at the start. The keys' half passes those on unchanged, as its
    first outputs, and the values' half ignores them.
    """

    for_keys: bool
    key_dim: int
    value_dim: int
    rotary_dim: int
    latent_dim: int

    @property
    def shapes(self) -> Shapes:
        return {f"{name}.weight": shape for name, shape in self.adaptable.items()}

    @property
    def adaptable(self) -> Shapes:
        return {self.modules[0].name: (self.count * (self.key_dim + self.value_dim), self.latent_dim)}

    def arranged(self, tensors: Arrays, join: Join) -> tuple[np.ndarray, None]:
        half, rotary = self._half(tensors[f"{self.modules[0].name}.weight"]), self.rotary_dim
        weight = np.zeros((self.count, self.outputs, self.inputs), half.dtype)
        if self.for_keys:
            weight[:, :rotary, :rotary], weight[:, rotary:, rotary:] = np.eye(rotary), half.mT
        else:
            weight[:, :, rotary:] = half
        return weight, None

    def grids(self, places: Places, is_bias: bool) -> dict[str, Grid]:
        latent = places.inputs[self.rotary_dim :]
        own, columns = (latent, places.outputs[self.rotary_dim :]) if self.for_keys else (places.outputs, latent)
        rows = np.full(self.count * (self.key_dim + self.value_dim), -1)
        self._half(rows)[..., 0] = np.add.outer(places.matrices, own)
        return {f"{self.modules[0].name}.weight": Grid(rows, columns)}

    def low_ranks(self, adapter: Arrays) -> Iterator[LowRank]:
        if halves := _halves(adapter, self.modules[0].name):
            a, b = np.broadcast_to(halves[0], (self.count, *halves[0].shape)), self._half(halves[1])
            before = ((0, 0), (0, 0), (self.rotary_dim, 0))
            a = np.pad(a, before)
            yield LowRank(0, np.pad(b.mT, before), a.mT) if self.for_keys else LowRank(0, a, b)

    def _half(self, matrix: np.ndarray) -> np.ndarray:
        heads = matrix.reshape(self.count, self.key_dim + self.value_dim, -1)
        return heads[:, : self.key_dim] if self.for_keys else heads[:, self.key_dim :]


WeightSpec = Vector | Matmul


def _halves(adapter: Arrays, name: str) -> tuple[np.ndarray, np.ndarray] | None:
    """Return a module's A and its scaled B, if the adapter changes it."""
    if (scale := adapter.get(f"{name}.scale")) is None:
        return None
    return adapter[f"{name}.lora_A.weight"], adapter[f"{name}.lora_B.weight"] * scale
