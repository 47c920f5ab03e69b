"""One rank's share of a model, for tensor parallelism.

Every matrix is divided by its outputs, so each output keeps its one sum and its bits, whatever the number of ranks.
A rank keeps its own columns of the hidden state. The ranks gather those before a norm, and the inputs of a matmul
that takes every head or all of an MLP's inner values. Norms, routers and the latent of latent attention are small, and
every rank has them whole.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

import numpy as np

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.attention import Attention, LatentAttention
from orchestrator.checkpoints.delta_net import DeltaNet
from orchestrator.checkpoints.weight_specs import HeadMatmul, LowRank, Matmul, Module, Order, Vector, WeightSpec
from orchestrator.errors import StartupError
from workers.model.adapters import Updates

Bounds = tuple[int, ...]
"""Rank r has the columns from `bounds[r]` up to `bounds[r + 1]`."""
_Section = tuple[range, int, int]
"""A run of a weight's outputs: the heads or columns that a rank has, how many there are, and the outputs of each."""
_UNIT = 32
"""A wide matrix is divided at multiples of this, which fill the kernels' vectors."""
_GATHERING = ("output", "down", "experts_down")
"""These matmuls take gathered inputs, and give columns of the hidden state."""


def widest(bounds: Bounds) -> int:
    return max(end - first for first, end in pairwise(bounds))


def _evenly(size: int, ranks: int) -> Bounds:
    unit = _UNIT if size >= 8 * _UNIT * ranks else 1
    return (*(size // unit * rank // ranks * unit for rank in range(ranks)), size)


def _heads(spec: Attention | DeltaNet, ranks: int) -> Bounds:
    """Each rank gets whole groups of heads, with their KV. With too few groups, several ranks divide each of them."""
    group = spec.group
    groups = (spec.num_value_heads if isinstance(spec, DeltaNet) else spec.num_heads) // group
    if groups >= ranks:
        return tuple(groups * rank // ranks * group for rank in range(ranks + 1))
    counts = (end - first for first, end in pairwise(ranks * index // groups for index in range(groups + 1)))
    firsts = (index * group + group * rank // count for index, count in enumerate(counts) for rank in range(count))
    return (*firsts, groups * group)


class Part(NamedTuple):
    """What a rank has of one arranged weight."""

    spec: WeightSpec
    """It describes the part to a back end."""
    outputs: Order
    """For a vector, these are its values."""
    matrices: range | None = None
    """It is set if the rank has only some of a stack."""

    def of(self, array: np.ndarray) -> np.ndarray:
        """Cut the part out of the whole weight, or out of its bias."""
        is_stack = isinstance(self.spec, Matmul) and self.spec.count > 0
        return _taken(self._own_matrices(array), self.outputs, int(is_stack))

    def of_update(self, update: LowRank) -> LowRank:
        """Every rank has the whole of A, and the rows of B that belong to its outputs."""
        first, a, b = update
        before = sum(map(len, _within(self.outputs, 0, first)))
        own = _taken(self._own_matrices(b), _within(self.outputs, first, first + b.shape[-2]), b.ndim - 2)
        return LowRank(before, self._own_matrices(a), own)

    def _own_matrices(self, stack: np.ndarray) -> np.ndarray:
        return stack if self.matrices is None else stack[self.matrices.start : self.matrices.stop]


@dataclass(frozen=True, kw_only=True)
class Share(Architecture):
    """A back end runs it like a model whose layers have fewer heads and outputs."""

    whole: Architecture
    rank: int
    ranks: int

    @classmethod
    def of(cls, model: Architecture, rank: int, ranks: int) -> Self:
        same = {field.name: getattr(model, field.name) for field in fields(Architecture)}
        share = cls(**same, whole=model, rank=rank, ranks=ranks)
        for what, bounds in share._divisions():
            if bounds[-1] < ranks:
                raise StartupError(f"--tensor-parallel-size {ranks} is more than the model's {bounds[-1]} {what}")
        layers = (replace(layer, attention=share._own_mixer(layer.attention)) for layer in model.layers)
        return replace(share, layers=tuple(layers))

    def own(self, bounds: Bounds) -> range:
        return range(bounds[self.rank], bounds[self.rank + 1])

    @property
    def hidden_bounds(self) -> Bounds:
        return _evenly(self.hidden_size, self.ranks)

    @property
    def vocab_bounds(self) -> Bounds:
        """They divide the head, and the embedding too, since the two may be one matrix."""
        return _evenly(self.vocab_size, self.ranks)

    @cached_property
    def input_bounds(self) -> dict[int, Bounds]:
        """How the inputs are divided of each matmul that must gather them, by its `lora_target`."""
        found = {}
        for layer, weights in zip(self.whole.layers, self.whole.layer_weights, strict=True):
            heads = _heads(layer.attention, self.ranks)
            for role, spec in weights.items():
                if isinstance(spec, Matmul) and role in _GATHERING:
                    by_head = tuple(head * spec.inputs // heads[-1] for head in heads)
                    found[spec.lora_target] = by_head if role == "output" else _evenly(spec.inputs, self.ranks)
        return found

    @cached_property
    def parts(self) -> dict[WeightSpec, Part]:
        """The rank's part of each of the whole model's weights."""
        model = self.whole
        found: dict[WeightSpec, Part] = {model.final_norm: _part(model.final_norm, ())}
        found |= {table: _part(table, (self.own(self.vocab_bounds),)) for table in (model.embedding, model.head)}
        for layer, weights in zip(model.layers, model.layer_weights, strict=True):
            sections = self._mixer_sections(layer.attention)
            for role, spec in weights.items():
                if isinstance(spec, HeadMatmul):
                    heads = self.own(_heads(layer.attention, self.ranks))
                    found[spec] = Part(replace(spec, count=len(heads)), (range(spec.outputs),), heads)
                elif isinstance(spec, Matmul) and (spec.gated or role in _GATHERING):
                    widths = (module.outputs for module in spec.modules)
                    found[spec] = _part(spec, _joined([(self.own(_evenly(n, self.ranks)), n, 1) for n in widths]))
                else:
                    found[spec] = _part(spec, _joined(sections.get(role, [])))
        return found

    @cached_property
    def layer_weights(self) -> tuple[dict[str, WeightSpec], ...]:
        layers = self.whole.layer_weights
        return tuple({role: self.parts[spec].spec for role, spec in layer.items()} for layer in layers)

    @cached_property
    def lora_targets(self) -> tuple[Matmul, ...]:
        return tuple(map(self._own_matmul, self.whole.lora_targets))

    @property
    def embedding(self) -> Matmul:
        return self._own_matmul(self.whole.embedding)

    def most_sent(self, rows: int, logit_rows: int) -> int:
        """The most values that any rank gives to one gather, in a step of this size."""
        top_k = self.router.top_k if self.router else 1
        slots = {target: top_k if self.lora_targets[target].count else 1 for target in self.input_bounds}
        inputs = (slots[target] * widest(bounds) for target, bounds in self.input_bounds.items())
        per_row, per_logit_row = max(self.hidden_size, *inputs), max(self.hidden_size, widest(self.vocab_bounds))
        return max(rows * per_row, logit_rows * per_logit_row)

    def of_updates(self, updates: Updates) -> Updates:
        parts = {target: self.parts[self.whole.lora_targets[target]] for target in updates}
        return {target: tuple(map(parts[target].of_update, modules)) for target, modules in updates.items()}

    def _own_matmul(self, whole: Matmul) -> Matmul:
        spec = self.parts[whole].spec
        assert isinstance(spec, Matmul)
        return spec

    def _divisions(self) -> Iterator[tuple[str, Bounds]]:
        for layer in self.whole.layers:
            yield "heads in a layer", _heads(layer.attention, self.ranks)
        for bounds in (self.hidden_bounds, self.vocab_bounds, *self.input_bounds.values()):
            yield "outputs in a matrix", bounds

    def _own_heads(self, spec: Attention | DeltaNet) -> tuple[range, range]:
        """The rank's heads, and the KV heads or key heads that those read."""
        heads = self.own(_heads(spec, self.ranks))
        return heads, range(heads.start // spec.group, -(-heads.stop // spec.group))

    def _own_mixer(self, spec: Attention | DeltaNet) -> Attention | DeltaNet:
        heads, groups = map(len, self._own_heads(spec))
        if isinstance(spec, DeltaNet):
            return replace(spec, num_value_heads=heads, num_key_heads=groups)
        return replace(spec, num_heads=heads, num_kv_heads=groups)

    def _mixer_sections(self, spec: Attention | DeltaNet) -> dict[str, list[_Section]]:
        """By role, the outputs of the weights that are divided by heads, in the order that the spec describes."""
        heads, groups = self._own_heads(spec)
        if isinstance(spec, DeltaNet):
            keys, each = (groups, spec.num_key_heads, spec.key_dim), (heads, spec.num_value_heads, 1)
            values = (heads, spec.num_value_heads, spec.value_dim)
            projection, convolution = [keys, keys, values, values, each, each], [keys, keys, values] * spec.taps
            return {"projection": projection, "convolution": convolution, "a_log": [each], "dt_bias": [each]}
        if isinstance(spec, LatentAttention):
            return {"query": [(heads, spec.num_heads, spec.rotary_dim + spec.key_dim)]}
        queries, keys = (heads, spec.num_heads, spec.head_dim), (groups, spec.num_kv_heads, spec.head_dim)
        return {"qkv": [queries] * (1 + spec.output_gate) + [keys, keys], "sinks": [(heads, spec.num_heads, 1)]}


def _joined(sections: list[_Section]) -> Order:
    starts = accumulate((count * width for _, count, width in sections), initial=0)
    placed = zip(sections, starts, strict=False)
    return tuple(range(start + own.start * width, start + own.stop * width) for (own, _, width), start in placed)


def _part(spec: WeightSpec, outputs: Order) -> Part:
    """Without `outputs`, the rank has the whole weight."""
    if not outputs:
        return Part(spec, (range(spec.size if isinstance(spec, Vector) else spec.outputs),))
    if isinstance(spec, Vector):
        return Part(replace(spec, shape=(sum(map(len, outputs)),)), outputs)
    bounds = pairwise(accumulate((module.outputs for module in spec.modules), initial=0))
    widths = (sum(map(len, _within(outputs, first, end))) for first, end in bounds)
    modules = tuple(Module(module.name, width) for module, width in zip(spec.modules, widths, strict=True))
    return Part(replace(spec, modules=modules), outputs)


def _within(outputs: Order, first: int, end: int) -> Order:
    """The outputs from `first` up to `end`, counted from `first`."""
    return tuple(filter(None, (range(max(run.start, first) - first, min(run.stop, end) - first) for run in outputs)))


def _taken(array: np.ndarray, outputs: Order, axis: int) -> np.ndarray:
    runs = [array[(*[slice(None)] * axis, slice(run.start, run.stop))] for run in outputs]
    return np.concatenate(runs, axis) if runs[1:] else np.ascontiguousarray(runs[0])
