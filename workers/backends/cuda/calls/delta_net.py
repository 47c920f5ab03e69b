"""A gated delta net: the convolution for all rows at once, the recurrence row by row, and then the norm."""

from orchestrator.checkpoints.delta_net import DeltaNet
from workers.backends.cuda.calls.recorder import Recorder, Rows, epsilon
from workers.backends.cuda.kernels import delta_net
from workers.backends.cuda.launch import Launch, padded
from workers.backends.cuda.tuning import Tiling
from workers.model.weights import Layer


def recur(graph: Recorder, projected: Rows, index: int, layer: Layer) -> Rows:
    net, arrays, tuning = graph.model.layers[index].attention, graph.arrays, graph.tuning
    assert isinstance(net, DeltaNet)
    (states, stride), heads, tile = graph.cache(index), net.num_value_heads, tuning.tile_heads
    sequences, mixed, results = (arrays["bounds"], arrays["state_sources"]), arrays["mixed"], arrays["recurred"]
    sizes = {"KEY_HEADS": net.num_key_heads, "HEADS": heads, "KEY_DIM": net.key_dim, "VALUE_DIM": net.value_dim}
    sizes |= {"TAPS": net.taps, "STATE_STRIDE": stride}

    vectors = (graph.vector(layer[role]) for role in ("convolution", "a_log", "dt_bias"))
    graph.add(
        delta_net.convolve,
        (graph.tiles(tile, 2 * net.num_key_heads + heads),),
        (projected.height, arrays["row_sequences"], *sequences, *vectors, projected.values, states, mixed),
        4,
        **sizes,
        PADDED=padded(max(net.key_dim, net.value_dim)),
        QUERY_SCALE=net.key_dim**-0.5,
        TILE_HEADS=tile,
    )

    # The part of a state that a program takes sets the order of the sums, so it never follows a timing.
    together, values = min(tuning.state_heads, padded(heads)), min(tuning.state_values, padded(net.value_dim))
    slices, parts = -(-net.value_dim // values), -(-heads // together)
    sizes |= {"PADDED_KEYS": padded(net.key_dim), "PADDED_TAPS": padded(net.taps - 1), "SLICE": values}
    sizes |= {"SHARE": padded(-(-net.channels // (slices * parts))), "TILE_HEADS": together}
    segments = (arrays["first_segments"], arrays["segments"])
    pointers = (arrays["sequence_count"], *sequences, *segments, projected.values, mixed, states, results)

    def launch(tiling: Tiling) -> Launch:
        grid, constants = (slices, parts, tiling.programs), sizes | {"TILE_STAGES": tiling.stages}
        return Launch(delta_net.recur, grid, pointers, constants, tiling.warps)

    graph.choose("recur", launch, results)

    norm, gates = layer["state_norm"], projected.values.skip(net.channels)
    graph.add(
        delta_net.norm_and_gate,
        (graph.tiles(tile, heads),),
        (projected.height, results, graph.vector(norm), gates, arrays["attended"]),
        4,
        HEADS=heads,
        VALUE_DIM=net.value_dim,
        PADDED=padded(net.value_dim),
        GATE_STRIDE=layer["projection"].spec.outputs,
        EPSILON=epsilon(norm),
        TILE_HEADS=tile,
    )
    return projected._replace(values=arrays["attended"])
