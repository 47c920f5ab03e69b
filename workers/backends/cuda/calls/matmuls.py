"""A matmul with one matrix or with a stack, followed by each row's LoRA update."""

from typing import Any, NamedTuple

from orchestrator.checkpoints.weight_specs import Matmul
from workers.backends.cuda.calls.gathers import gathered
from workers.backends.cuda.calls.recorder import Recorder, Rows
from workers.backends.cuda.kernels import adapters, experts, matmul
from workers.backends.cuda.launch import Launch, Pointer, padded
from workers.backends.cuda.staging import Matrix
from workers.backends.cuda.tuning import ADAPTED_ROWS, TILE_RANKS, Tiling
from workers.backends.cuda.workspace import slots, stack_kind

_ROW_TILES_TOGETHER = 8
_GATED_OUTPUTS = 1024
"""The outputs that one program of `gate` takes."""
_LISTED_ROWS = 512
"""The rows that `group` reads at a time."""


class _Lists(NamedTuple):
    """What `experts.group` and `adapters.list_tasks` write for one kind of stack."""

    counts: Pointer
    lists: Pointer
    list_ends: Pointer
    task_count: Pointer
    tasks: Pointer

    @classmethod
    def of(cls, graph: Recorder, spec: Matmul) -> "_Lists":
        return cls(*(graph.arrays[f"{stack_kind(spec)}_{name}"] for name in cls._fields))


def list_pairs(graph: Recorder, rows: Rows, spec: Matmul, choices: Pointer, choice_stride: int) -> None:
    """Prepare the matmuls of this kind of stack. With a stride of 0, every row has every matrix."""
    lists, first, count = _Lists.of(graph, spec), len(graph.launches), slots(graph.model, spec)
    sizes = {"SLOTS": count, "PADDED_SLOTS": padded(count), "CAPACITY": graph.layout.max_rows}
    pointers = (rows.height, choices, lists.counts, lists.lists, lists.list_ends)
    graph.add(experts.group, (spec.count,), pointers, 4, **sizes, CHOICE_STRIDE=choice_stride, TILE_ROWS=_LISTED_ROWS)
    if graph.adapted:
        runs = (graph.arrays["adapter_counts"].skip(1), graph.arrays["adapter_runs"])
        pointers = (*runs, lists.list_ends, lists.task_count, lists.tasks)
        graph.add(adapters.list_tasks, (1,), pointers, 4, **_stack_sizes(graph, spec), TILE_ROWS=ADAPTED_ROWS)
    graph.listings.setdefault(stack_kind(spec), graph.launches[first:])


def linear(graph: Recorder, rows: Rows, matrix: Matrix) -> Rows:
    """A gated matmul gives its gated result. A stack has a row for each pair, and needs `list_pairs` first."""
    spec, target = matrix.spec, graph.arrays[matrix.spec.writes]
    if not (spec.gated and graph.adapted):
        return multiply(graph, rows, matrix, target, matmul.GATE if spec.gated else matmul.REPLACE)
    sums = multiply(graph, rows, matrix, graph.arrays["ungated"], matmul.REPLACE)
    tile, count = graph.tuning.tile_rows, slots(graph.model, spec)
    grid = (graph.tiles(tile, count), -(-spec.outputs // _GATED_OUTPUTS))
    sizes = {"OUTPUTS": spec.outputs, "SLOTS": count, "TILE_ROWS": tile, "TILE_OUTPUTS": _GATED_OUTPUTS}
    graph.add(matmul.gate, grid, (rows.height, sums.values, target), 4, **sizes, **_clamp(spec))
    return rows._replace(values=target)


def multiply(graph: Recorder, rows: Rows, matrix: Matrix, target: Pointer, action: Any) -> Rows:
    spec, bias = matrix.spec, graph.weight(matrix.bias_offset or 0, "float32")
    if (share := graph.layout.share) and (bounds := share.input_bounds.get(spec.lora_target)):
        rows = gathered(graph, rows, bounds, "whole_inputs", slots(graph.model, spec))
    operands = (rows.values, graph.weight(matrix.offset, matrix.dtype), bias, target)
    sizes = {"INPUTS": spec.inputs, "OUTPUTS": spec.outputs, "HAS_BIAS": spec.bias, "ACTION": action.value}
    sizes |= _clamp(spec)

    def tiled(tiling: Tiling) -> dict[str, Any]:
        return sizes | {"TILE_ROWS": tiling.rows, "TILE_OUTPUTS": tiling.columns, "TILE_INPUTS": tiling.depth}

    def single(tiling: Tiling) -> Launch:
        row_tiles = graph.tiles(tiling.rows)
        together = min(row_tiles, _ROW_TILES_TOGETHER)
        grid = (together, -(-spec.outputs // tiling.columns), -(-row_tiles // together))
        return Launch(matmul.matmul, grid, (rows.height, *operands), tiled(tiling), tiling.warps, tiling.stages)

    def stack(tiling: Tiling) -> Launch:
        lists, grid = _Lists.of(graph, spec), (tiling.programs * graph.tuning.processors, 1, 1)
        constants = tiled(tiling) | _stack_sizes(graph, spec) | {"SPREAD": _spread(graph, spec)}
        pointers = (lists.counts, lists.lists, *operands)
        return Launch(matmul.stack_matmul, grid, pointers, constants, tiling.warps, tiling.stages)

    if spec.count:
        graph.choose("stack", stack, target)
    else:
        graph.choose("router" if spec.keeps_type else "matmul", single, target)
    if graph.adapted:
        _add_updates(graph, rows, spec, target)
    return rows._replace(values=target)


def _add_updates(graph: Recorder, rows: Rows, spec: Matmul, target: Pointer) -> None:
    arrays, modules, (pieces, piece) = graph.arrays, len(spec.modules), adapters.pieces(spec)
    lora_target = arrays["lora_targets"].skip(spec.lora_target)
    if spec.count:
        lists, suffix = _Lists.of(graph, spec), " stack"
        tasks = (lists.task_count, lists.tasks, lora_target, lists.lists)
    else:
        tasks, suffix = (arrays["adapter_counts"], arrays["adapter_tasks"], lora_target, lora_target), ""
    common = {"IS_STACK": bool(spec.count), "MODULES": modules, "PIECES": pieces}
    common |= {"TILE_ROWS": ADAPTED_ROWS, "TILE_RANKS": TILE_RANKS}

    def shrink(tiling: Tiling) -> Launch:
        grid, pointers = (pieces, tiling.programs, modules), (*tasks, rows.values, arrays["reduced"])
        sizes = {"INPUTS": spec.inputs, "SPREAD": _spread(graph, spec), "PIECE": piece, "TILE_INPUTS": tiling.depth}
        return Launch(adapters.shrink, grid, pointers, sizes | common, tiling.warps, tiling.stages)

    def expand(tiling: Tiling) -> Launch:
        grid = (-(-spec.outputs // tiling.columns), tiling.programs, 1)
        stride = 2 if spec.gated else 1  # The outputs of a gated matmul's two modules alternate.
        sizes = {"WIDTH": spec.outputs, "STRIDE": stride, "TILE_OUTPUTS": tiling.columns}
        pointers = (*tasks, arrays["reduced"], target, rows.values)
        return Launch(adapters.expand, grid, pointers, sizes | common, tiling.warps)

    graph.choose(f"shrink{suffix}", shrink, arrays["reduced"])
    graph.choose("expand router" if spec.keeps_type else f"expand{suffix}", expand, target)


def _spread(graph: Recorder, spec: Matmul) -> int:
    """How many pairs read one row of the source. Only the experts' first matmul has its rows in common."""
    return slots(graph.model, spec) if spec.gated else 1


def _stack_sizes(graph: Recorder, spec: Matmul) -> dict[str, int]:
    return {"COUNT": spec.count, "PADDED_COUNT": padded(spec.count), "CAPACITY": graph.layout.max_rows}


def _clamp(spec: Matmul) -> dict[str, Any]:
    return dict(zip(("ALPHA", "LIMIT"), map(float, spec.clamp) if spec.clamp else (None, None), strict=True))
