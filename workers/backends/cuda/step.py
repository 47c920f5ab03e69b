"""The decoder's calls as launches. They name addresses only, so they serve every batch of up to their height."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import triton

from orchestrator.checkpoints.weight_specs import Matmul
from workers.backends.cuda.attention import prefill_rows
from workers.backends.cuda.kernels import adapters, attention, matmul, sampler
from workers.backends.cuda.kernels import rows as row_kernels
from workers.backends.cuda.launch import Launch, Pointer
from workers.backends.cuda.staging import Matrix
from workers.backends.cuda.tuning import (
    ADAPTED_ROWS,
    PREFILL_QUERIES,
    TILE_QUERIES,
    TILE_RANKS,
    Problem,
    Tiling,
    Tuning,
)
from workers.backends.cuda.workspace import Layout, graph_heights
from workers.model import decoder
from workers.model.draws import Draws, greedy_draws
from workers.model.weights import Layer, Weights

_ROW_TILES_TOGETHER = 8
_GATED_OUTPUTS = 1024
"""The outputs that one program of `gate` takes."""
_ANY_DRAWS = Draws(np.empty(0, np.int64), greedy_draws(0))
"""The kernels read their draws from the workspace, so the launches are the same for all."""


class Addresses(NamedTuple):
    weights: int
    workspace: int
    pool: int


_NOWHERE = Addresses(0, 0, 0)
"""Launches with these addresses can be compiled and captured, but must never run."""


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


class CudaStep:
    def __init__(self, layout: Layout, tuning: Tuning, addresses: Addresses, height: int, adapted: bool) -> None:
        self.launches: list[Launch] = []
        self.choices: list[Choice] = []
        self._layout, self._tuning, self._addresses, self._height = layout, tuning, addresses, height
        self._model, self._adapted = layout.architecture, adapted
        self._arrays = layout.pointers(addresses.workspace)
        self.hidden = Rows(self._arrays["hidden"], self._arrays["batch_counts"])

    def embed(self, table: Matrix) -> Rows:
        return self._gather("token_ids", self._weight(table.offset), self.hidden)

    def norm(self, rows: Rows, weight: int) -> Rows:
        pointers = (rows.height, rows.values, self._vector(weight), self._arrays["normed"])
        self._for_each_row(row_kernels.norm, pointers, EPSILON=self._model.rms_norm_eps)
        return rows._replace(values=self._arrays["normed"])

    def linear(self, rows: Rows, matrix: Matrix) -> Rows:
        return self._matmul(rows, matrix, self._arrays[matrix.spec.writes], matmul.REPLACE)

    def add_linear(self, residual: Rows, rows: Rows, matrix: Matrix) -> Rows:
        return self._matmul(rows, matrix, residual.values, matmul.ADD)

    def gated_linear(self, rows: Rows, matrix: Matrix) -> Rows:
        gated, outputs, tile = self._arrays[matrix.spec.writes], matrix.spec.outputs, self._tuning.tile_rows
        if not self._adapted:
            return self._matmul(rows, matrix, gated, matmul.GATE)
        sums = self._matmul(rows, matrix, self._arrays["ungated"], matmul.REPLACE)
        grid = (-(-self._height // tile), -(-outputs // _GATED_OUTPUTS), 1)
        sizes = {"OUTPUTS": outputs, "TILE_ROWS": tile, "TILE_OUTPUTS": _GATED_OUTPUTS}
        self.launches.append(Launch(matmul.gate, grid, (rows.height, sums.values, gated), sizes))
        return rows._replace(values=gated)

    def attend(self, qkv: Rows, layer: int, weights: Layer) -> Rows:
        query_norm, key_norm = weights.get("query_norm"), weights.get("key_norm")
        layout, tuning, arrays = self._layout, self._tuning, self._arrays
        spec = self._model.layers[layer].attention
        pool = Pointer(self._addresses.pool, layout.dtype).skip(layout.kv.layer_starts[layer])
        tables = (arrays["positions"], arrays["table_starts"], arrays["block_tables"])
        partials = (arrays["partial_sums"], arrays["partial_totals"])
        heads = {"HEADS": spec.num_heads, "HEAD_DIM": spec.head_dim, "PADDED": layout.padded_head_dim}
        paged = heads | {
            "KV_HEADS": spec.num_kv_heads,
            "BLOCK_SIZE": layout.block_size,
            "BLOCK_STRIDE": layout.kv.unit_values.blocks,
        }

        norms = (self._vector(query_norm or 0), self._vector(key_norm or 0))
        rotating = (qkv.height, *tables, arrays["rotations"], *norms, qkv.values, pool)
        options = {"HAS_NORM": query_norm is not None, "EPSILON": self._model.rms_norm_eps, "ROTATES": spec.rotates}
        grid = (-(-self._height * (spec.num_heads + 2 * spec.num_kv_heads) // tuning.tile_heads), 1, 1)
        options["TILE_HEADS"] = tuning.tile_heads
        self.launches.append(Launch(attention.rotate_and_store, grid, rotating, paged | options))

        attending = (arrays["tasks"], *tables, arrays["first_partials"], qkv.values, pool, *partials)
        # The tile of keys sets the order of the sums, so it follows the model and the device but never a timing.
        keys = max(tuning.tile_keys * 128 // max(layout.padded_head_dim, 128), 16)
        sizes = paged | {
            "SCALE": math.log2(math.e) / math.sqrt(spec.head_dim),
            "SPLIT": tuning.split,
            "TILE_KEYS": keys,
        }

        def attend(task_range: Pointer, queries: int, tiling: Tiling) -> Launch:
            tiles = queries // tiling.rows
            grid = (spec.num_kv_heads, max(tiling.programs * tuning.processors // spec.num_kv_heads // tiles, 1), tiles)
            constants = sizes | {"TILE_QUERIES": tiling.rows}
            return Launch(attention.attend, grid, (task_range, *attending), constants, tiling.warps, tiling.stages)

        def finish(tiling: Tiling) -> Launch:
            grid = (-(-self._height * spec.num_heads // tiling.rows), 1, 1)
            pointers = (qkv.height, arrays["first_partials"], *partials, arrays["attended"])
            constants = heads | {"TILE_HEADS": tiling.rows, "TILE_STAGES": tiling.stages}
            return Launch(attention.finish, grid, pointers, constants, tiling.warps)

        self.choose("attend", partial(attend, arrays["task_bounds"], TILE_QUERIES), *partials)
        if self._height >= prefill_rows(layout, tuning):
            self.choose("prefill", partial(attend, arrays["task_bounds"].skip(1), PREFILL_QUERIES), *partials)
        self.choose("finish", finish, arrays["attended"])
        return qkv._replace(values=arrays["attended"])

    def pick(self, rows: Rows, draws: Draws) -> Rows:
        return self._gather("logit_rows", rows.values, Rows(self._arrays["picked"], self._arrays["draw_counts"]))

    def draw(self, rows: Rows, head: Matrix, draws: Draws) -> None:
        arrays, vocab, most = self._arrays, self._model.vocab_size, self._layout.max_draws
        self.linear(rows, head)
        names: tuple[str, ...] = ("draws", "penalised_ids", "penalty_amounts", "allowed_bits")
        names += ("logits", "results", "last_drawn", "mask_bits")
        pointers = (rows.height.skip(1), rows.height.skip(2), *(arrays[name] for name in names))
        chunk = min(self._tuning.chunk, max(triton.next_power_of_2(vocab), 32))
        sizes = {"VOCAB": vocab, "CHUNK": chunk, "CHUNKS": max(triton.next_power_of_2(-(-vocab // chunk)), 2)}
        grid = (min(most, self._height, 4 * self._tuning.processors), 1, 1)
        self.launches.append(
            Launch(sampler.sample, grid, pointers, sizes | {"SPARE_ROW": most}, warps=8, registers=255)
        )

    def copy_blocks(self) -> None:
        layout, width = self._layout, math.gcd(*self._layout.kv.layer_values)
        pointers = (self.hidden.height.skip(1), self._arrays["copies"], Pointer(self._addresses.pool, layout.dtype))
        constants = {"PIECES": layout.kv.unit_values.blocks // width, "WIDTH": width, "TILE": 4096}
        grid = (constants["PIECES"], -(-self._tuning.processors // 8), 1)
        self.launches.append(Launch(row_kernels.copy_blocks, grid, pointers, constants))

    def choose(self, kernel: str, launch: Callable[[Tiling], Launch], *writes: Pointer) -> None:
        """Add a launch with the tiling that was timed fastest of `Tuning.candidates[kernel]`."""
        tilings = self._tuning.candidates[kernel]
        sizes = (f"{name}={value}" for name, value in launch(tilings[0]).constants.items() if "TILE" not in name)
        problem = Problem(kernel, " ".join([*sizes, writes[0].dtype]), self._height)
        self.choices.append(Choice(problem, tilings, launch, writes))
        self.launches.append(launch(self._tuning.chosen.get(problem, tilings[0])))

    def _weight(self, offset: int) -> Pointer:
        return Pointer(self._addresses.weights + offset, self._layout.dtype)

    def _vector(self, offset: int) -> Pointer:
        return Pointer(self._addresses.weights + offset, "float32")

    def _gather(self, indices: str, source: Pointer, target: Rows) -> Rows:
        pointers = (target.height, self._arrays[indices], self._arrays["last_drawn"], source, target.values)
        self._for_each_row(row_kernels.gather, pointers)
        return target

    def _for_each_row(self, kernel: Any, pointers: tuple[Pointer, ...], **constants: Any) -> None:
        width, tile = self._model.hidden_size, self._tuning.tile_rows
        constants |= {"WIDTH": width, "PADDED": triton.next_power_of_2(width), "TILE_ROWS": tile}
        self.launches.append(Launch(kernel, (-(-self._height // tile), 1, 1), pointers, constants, warps=8))

    def _matmul(self, rows: Rows, matrix: Matrix, target: Pointer, action: Any) -> Rows:
        spec, weight = matrix.spec, self._weight(matrix.offset)
        bias = self._vector(matrix.bias_offset or 0)
        pointers, height = (rows.height, rows.values, weight, bias, target), self._height
        sizes = {"INPUTS": spec.inputs, "OUTPUTS": spec.outputs, "HAS_BIAS": spec.bias, "ACTION": action.value}

        def launch(tiling: Tiling) -> Launch:
            row_tiles = -(-height // tiling.rows)
            together = min(row_tiles, _ROW_TILES_TOGETHER)
            grid = (together, -(-spec.outputs // tiling.columns), -(-row_tiles // together))
            tile = {"TILE_ROWS": tiling.rows, "TILE_OUTPUTS": tiling.columns, "TILE_INPUTS": tiling.depth}
            return Launch(matmul.matmul, grid, pointers, sizes | tile, tiling.warps, tiling.stages)

        self.choose("matmul", launch, target)
        if self._adapted:
            self._add_updates(rows, spec, target)
        return rows._replace(values=target)

    def _add_updates(self, rows: Rows, spec: Matmul, target: Pointer) -> None:
        arrays, modules, (pieces, piece) = self._arrays, len(spec.modules), adapters.pieces(spec.inputs)
        tasks = (arrays["adapter_task_count"], arrays["adapter_tasks"], arrays["lora_targets"].skip(spec.lora_target))
        common = {"PIECES": pieces, "TILE_ROWS": ADAPTED_ROWS, "TILE_RANKS": TILE_RANKS}

        def shrink(tiling: Tiling) -> Launch:
            grid, pointers = (pieces, tiling.programs, modules), (*tasks, rows.values, arrays["reduced"])
            sizes = common | {"INPUTS": spec.inputs, "PIECE": piece, "TILE_INPUTS": tiling.depth}
            return Launch(adapters.shrink, grid, pointers, sizes, tiling.warps, tiling.stages)

        def expand(tiling: Tiling) -> Launch:
            grid = (-(-spec.outputs // tiling.columns), tiling.programs, 1)
            stride = 2 if spec.gated else 1  # The outputs of a gated matmul's two modules alternate.
            sizes = common | {
                "WIDTH": spec.outputs,
                "MODULES": modules,
                "STRIDE": stride,
                "TILE_OUTPUTS": tiling.columns,
            }
            pointers = (*tasks, arrays["reduced"], target, rows.values)
            return Launch(adapters.expand, grid, pointers, sizes, tiling.warps)

        self.choose("shrink", shrink, arrays["reduced"])
        self.choose("expand", expand, target)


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
    launches = [launch for step in steps for launch in step.launches]
    launches += [choice.launch(tiling) for choice in choices for tiling in choice.tilings]
    return list({launch.variant: launch for launch in launches}.values())
