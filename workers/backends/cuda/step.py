"""The decoder's calls as launches, and the graphs that an engine may capture."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from workers.backends.cuda.calls import attention, delta_net, experts, gathers, matmuls
from workers.backends.cuda.calls.recorder import Addresses, Recorder, Rows, epsilon
from workers.backends.cuda.kernels import matmul, sampler
from workers.backends.cuda.kernels import rows as row_kernels
from workers.backends.cuda.launch import Launch, Pointer, padded
from workers.backends.cuda.staging import Matrix, Values
from workers.backends.cuda.tuning import Tuning
from workers.backends.cuda.workspace import Layout, graph_heights, stack_kind
from workers.backends.geometry import FULL, WINDOWED
from workers.model import decoder
from workers.model.draws import Draws, greedy_draws
from workers.model.weights import Layer, Weights
from workers.scheduling.pools import Pools

_ANY_DRAWS = Draws(np.empty(0, np.int64), greedy_draws(0))
"""The kernels read their draws from the workspace, so the launches are the same for all."""
_NOWHERE = Addresses(0, 0, Pools(0))
"""Launches with these addresses can be compiled and captured, but must never run."""


class CudaStep(Recorder):
    @property
    def hidden(self) -> Rows:
        return Rows(self.arrays["hidden"], self.arrays["batch_counts"])

    def embed(self, table: Matrix) -> Rows:
        model, share, weight = self.model, self.layout.share, self.weight(table.offset, table.dtype)
        look_up = partial(self._gather, "token_ids", weight, width=model.hidden_size, scale=model.embedding_scale)
        if not share:
            return look_up(self.hidden)
        whole = self.hidden._replace(values=self.arrays["whole_hidden"])
        return gathers.own_columns(self, share, look_up(whole, held=share.own(share.vocab_bounds)), self.hidden)

    def norm(self, rows: Rows, weight: Values) -> Rows:
        if (share := self.layout.share) and rows.values in (self.arrays["hidden"], self.arrays["picked"]):
            rows = gathers.gathered(self, rows, share.hidden_bounds, "whole_hidden")
        pointers = (rows.height, rows.values, self.vector(weight), self.arrays["normed"])
        self._for_each_row(row_kernels.norm, pointers, weight.spec.size, EPSILON=epsilon(weight))
        return rows._replace(values=self.arrays["normed"])

    def linear(self, rows: Rows, matrix: Matrix) -> Rows:
        return matmuls.linear(self, rows, matrix)

    gated_linear = linear

    def add_linear(self, residual: Rows, rows: Rows, matrix: Matrix) -> Rows:
        return matmuls.multiply(self, rows, matrix, residual.values, matmul.ADD)

    def head_linear(self, rows: Rows, stack: Matrix) -> Rows:
        if stack_kind(stack.spec) not in self.listings:  # The heads' lists are the same in every layer.
            matmuls.list_pairs(self, rows, stack.spec, rows.height, 0)
        return self.linear(rows, stack)

    def attend(self, qkv: Rows, index: int, layer: Layer) -> Rows:
        return attention.attend(self, qkv, None, index, layer)

    attend_latent = attention.attend
    recur = delta_net.recur
    add_experts = experts.add_experts

    def pick(self, rows: Rows, draws: Draws) -> Rows:
        picked = Rows(self.arrays["picked"], self.arrays["draw_counts"])
        return self._gather("logit_rows", rows.values, picked, self.layout.hidden_width)

    def draw(self, rows: Rows, head: Matrix, draws: Draws) -> None:
        arrays, vocab, most = self.arrays, self.model.vocab_size, self.layout.max_draws
        logits = self.linear(rows, head)
        if share := self.layout.share:
            gathers.gathered(self, logits, share.vocab_bounds, "logits")
        names: tuple[str, ...] = ("draws", "penalised_ids", "penalty_amounts", "allowed_bits")
        names += ("logits", "results", "last_drawn", "mask_bits")
        pointers = (rows.height.skip(1), rows.height.skip(2), *(arrays[name] for name in names))
        chunk = min(self.tuning.chunk, padded(vocab, 32))
        sizes = {"VOCAB": vocab, "CHUNK": chunk, "CHUNKS": padded(-(-vocab // chunk), 2)}
        grid = (min(most, self.height, 4 * self.tuning.processors), 1, 1)
        self.launches.append(
            Launch(sampler.sample, grid, pointers, sizes | {"SPARE_ROW": most}, warps=8, registers=255)
        )

    def copy_blocks(self) -> None:
        kv = self.layout.kv
        for kind, name in ((FULL, "copies"), (WINDOWED, "window_copies")):
            if layers := [size for size, pool in zip(kv.layer_values, kv.layer_pools, strict=True) if pool == kind]:
                pointers, width = (
                    (self.hidden.height.skip(1 + kind), self.arrays[name], self.pool(kind)),
                    math.gcd(*layers),
                )
                grid = (sum(layers) // width, -(-self.tuning.processors // 8))
                self.add(row_kernels.copy_blocks, grid, pointers, 4, PIECES=grid[0], WIDTH=width, TILE=4096)

    def _gather(
        self, indices: str, source: Pointer, target: Rows, width: int, scale: float = 1.0, held: range | None = None
    ) -> Rows:
        pointers = (target.height, self.arrays[indices], self.arrays["last_drawn"], source, target.values)
        first, end = (held.start, held.stop) if held else (None, None)
        self._for_each_row(row_kernels.gather, pointers, width, SCALE=scale, FIRST=first, END=end)
        return target

    def _for_each_row(self, kernel: Any, pointers: tuple[Pointer, ...], width: int, **constants: Any) -> None:
        tile = self.tuning.tile_rows
        self.add(
            kernel, (self.tiles(tile),), pointers, 8, **constants, WIDTH=width, PADDED=padded(width), TILE_ROWS=tile
        )


class Part(NamedTuple):
    """A part of a step that is captured as one graph."""

    name: str
    """It is layers, head or copies."""
    height: int
    adapted: bool = False
    """Every matmul then looks for updates in the rows' adapters, so one graph serves all adapters."""

    def step(self, layout: Layout, tuning: Tuning, addresses: Addresses, weights: Weights) -> CudaStep:
        step = CudaStep(layout, tuning, addresses, self.height, self.adapted)
        if self.name == "layers":
            decoder.run_layers(step, weights)
        elif self.name == "head":
            decoder.run_head(step, weights, step.hidden, [_ANY_DRAWS])
        else:
            step.copy_blocks()
        return step


def every_step(layout: Layout, tuning: Tuning, addresses: Addresses = _NOWHERE) -> dict[Part, CudaStep]:
    """All that an engine may come to launch."""
    parts = [Part("copies", 0)]
    for name, most in (("layers", layout.max_rows), ("head", layout.max_draws)):
        parts += [Part(name, height, adapted) for height in graph_heights(most) for adapted in (False, True)]
    weights = Weights.of(layout.architecture, layout.offsets.of, None)
    return {part: part.step(layout, tuning, addresses, weights) for part in parts}


def every_launch(layout: Layout, tuning: Tuning) -> list[Launch]:
    """A launch of each variant that an engine may compile for its steps, whatever its timing chooses."""
    steps = every_step(layout, tuning).values()
    choices = {choice.problem: choice for step in steps for choice in step.choices}.values()
    launches = [launch for step in steps for launch in step.kernels]
    launches += [choice.launch(tiling) for choice in choices for tiling in choice.tilings]
    return list({launch.variant: launch for launch in launches}.values())
