"""Attention of every kind: the batch's KV is stored, each split is attended to, and the splits are folded."""

import math
from functools import partial
from typing import Any

from orchestrator.checkpoints.attention import Attention
from workers.backends.cuda.attention import prefill_rows
from workers.backends.cuda.calls.recorder import Recorder, Rows, epsilon
from workers.backends.cuda.kernels import attention, rotation
from workers.backends.cuda.launch import Launch, Pointer, padded
from workers.backends.cuda.tuning import PREFILL_QUERIES, TILE_QUERIES, Tiling
from workers.backends.cuda.workspace import padded_values, pool_prefix
from workers.model.weights import Layer

_NARROW = 128
"""The most values of a head whose sums one program keeps."""


def attend(graph: Recorder, qkv: Rows, latent: Rows | None, index: int, layer: Layer) -> Rows:
    """In latent attention, `qkv` has only the queries."""
    spec, layout, tuning, arrays = graph.model.layers[index].attention, graph.layout, graph.tuning, graph.arrays
    assert isinstance(spec, Attention)
    (pool, stride), prefix, width = graph.cache(index), pool_prefix(spec.window), padded_values(spec)
    gate_heads, lead = spec.num_heads * spec.output_gate, spec.rotary_dim if latent else 0
    row_heads = gate_heads + spec.num_heads + (0 if latent else 2 * spec.num_kv_heads)
    queries = qkv.values.skip(gate_heads * spec.head_dim)
    tables = (arrays["positions"], arrays["table_starts"], arrays[f"{prefix}block_tables"])
    partials = (arrays["partial_sums"], arrays["partial_totals"])
    heads: dict[str, Any] = {"HEADS": spec.num_heads, "ROW_HEADS": row_heads, "HEAD_DIM": spec.head_dim}
    paged = {"KV_HEADS": spec.num_kv_heads, "BLOCK_SIZE": layout.block_size, "BLOCK_STRIDE": stride}

    key_norm = layer.get("latent_norm" if latent else "key_norm")
    norms = (graph.vector(None if latent else layer.get("query_norm")), graph.vector(key_norm))
    keys = latent.values if latent else queries.skip(spec.num_heads * spec.head_dim)
    graph.add(
        rotation.rotate_and_store,
        (graph.tiles(tuning.tile_heads, spec.num_heads + (1 if latent else 2 * spec.num_kv_heads)),),
        (qkv.height, *tables, arrays["rotations"], *norms, queries, keys, pool),
        4,
        **heads | paged,
        HALF=spec.rotary_dim // 2,
        PADDED_HALF=padded(spec.rotary_dim // 2),
        PADDED_REST=padded(spec.unrotated),
        IS_LATENT=latent is not None,
        HAS_NORM=key_norm is not None,
        EPSILON=epsilon(key_norm) if key_norm else None,
        ROTATES=spec.rotates,
        TILE_HEADS=tuning.tile_heads,
    )

    slices = max(width // _NARROW, 1)
    heads |= {"LEAD": lead, "PADDED_LEAD": padded(lead, 16), "PADDED": width, "SLICE": width // slices}
    attending = (arrays[f"{prefix}tasks"], *tables, arrays[f"{prefix}split_partials"], queries, pool, *partials)
    sizes = heads | paged | {"SCALE": math.log2(math.e) * spec.score_scale, "WINDOW": spec.window}
    # The tile of keys sets the order of the sums, so it follows the model and the device but never a timing.
    sizes |= {"SPLIT": tuning.split, "TILE_KEYS": max(tuning.tile_keys // min(slices, 2), 16)}

    def launch(task_range: Pointer, task_queries: int, tiling: Tiling) -> Launch:
        tiles, columns = task_queries // tiling.rows, spec.num_kv_heads * slices
        grid = (columns, max(tiling.programs * tuning.processors // columns // tiles, 1), tiles)
        constants = sizes | {"TILE_QUERIES": tiling.rows}
        return Launch(attention.attend, grid, (task_range, *attending), constants, tiling.warps, tiling.stages)

    def finish(tiling: Tiling) -> Launch:
        grid, sinks = (graph.tiles(tiling.rows, spec.num_heads), slices, 1), graph.vector(layer.get("sinks"))
        pointers = (qkv.height, arrays[f"{prefix}first_partials"], *partials, sinks, qkv.values, arrays["attended"])
        options = {"HAS_SINKS": spec.sinks, "HAS_GATES": spec.output_gate}
        constants = heads | options | {"TILE_HEADS": tiling.rows, "TILE_STAGES": tiling.stages}
        return Launch(attention.finish, grid, pointers, constants, tiling.warps)

    bounds, suffix = arrays[f"{prefix}task_bounds"], " wide" if slices > 2 else ""
    graph.choose(f"attend{suffix}", partial(launch, bounds, TILE_QUERIES), *partials)
    if graph.height >= prefill_rows(layout, tuning):
        graph.choose(f"prefill{suffix}", partial(launch, bounds.skip(1), PREFILL_QUERIES), *partials)
    graph.choose("finish", finish, arrays["attended"])
    return qkv._replace(values=arrays["attended"])
