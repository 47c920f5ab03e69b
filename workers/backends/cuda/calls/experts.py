"""A mixture of experts. Its rows are routed and grouped on the device, so one graph serves every routing."""

from workers.backends.cuda.calls.matmuls import linear, list_pairs
from workers.backends.cuda.calls.recorder import Recorder, Rows
from workers.backends.cuda.kernels import experts
from workers.backends.cuda.launch import padded
from workers.model.weights import Layer

_COMBINED_OUTPUTS = 512
"""The outputs that one program of `combine` takes."""


def add_experts(
    graph: Recorder, residual: Rows, rows: Rows, logits: Rows, shared: Rows | None, index: int, layer: Layer
) -> Rows:
    model, router, tile = graph.model, graph.model.router, graph.tuning.tile_rows
    assert router
    count, top_k, width = router.num_experts, router.top_k, layer["router"].spec.outputs
    choices, stride = graph.arrays["routed_experts"].skip(index * top_k), len(model.layers) * top_k
    weights = graph.arrays["pair_weights"]
    graph.add(
        experts.route,
        (graph.tiles(tile),),
        (rows.height, logits.values, graph.vector(layer.get("choice_bias")), choices, weights),
        1 if count <= 512 else 4,  # One warp needs no shared memory for its many reductions.
        WIDTH=width,
        COUNT=count,
        PADDED_COUNT=padded(count),
        SLOTS=top_k,
        PADDED_SLOTS=padded(top_k),
        CHOICE_STRIDE=stride,
        SIGMOID=router.sigmoid,
        HAS_CHOICE_BIAS=router.choice_bias,
        GROUPS=router.num_groups,
        TOP_GROUPS=router.top_groups,
        LEAST_TOTAL=router.least_total,
        SCALE=float(router.scale),
        TILE_ROWS=tile,
    )
    list_pairs(graph, rows, layer["experts_gate_up"].spec, choices, stride)
    results = linear(graph, linear(graph, rows, layer["experts_gate_up"]), layer["experts_down"])
    graph.add(
        experts.combine,
        (graph.tiles(tile), -(-graph.layout.hidden_width // _COMBINED_OUTPUTS)),
        (rows.height, weights, results.values, (shared or results).values, logits.values, residual.values),
        4,
        WIDTH=graph.layout.hidden_width,
        SLOTS=top_k,
        HAS_SHARED=shared is not None,
        SHARED_LOGIT=count if width > count else 0,
        TILE_ROWS=tile,
        TILE_OUTPUTS=_COMBINED_OUTPUTS,
    )
    return residual
