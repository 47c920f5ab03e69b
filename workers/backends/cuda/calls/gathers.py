"""A rank's gathers: an exchange inside the graph, and a kernel that unpacks what came.

A graph's exchange has a fixed size, so it sends all the graph's rows, and from every rank as much as from the widest.
What a rank has beyond its real rows is whatever follows them in the workspace, and is never read.
"""

import math

from workers.backends.cuda.calls.recorder import Recorder, Rows
from workers.backends.cuda.kernels import gathers
from workers.backends.cuda.launch import Launch, Pointer
from workers.backends.setup import ITEM_BYTES
from workers.model.share import Bounds, Share, widest

_COLUMNS = 1024
"""The columns that one program unpacks."""


def gathered(graph: Recorder, rows: Rows, bounds: Bounds, target: str, slots: int = 1) -> Rows:
    """Put all the ranks' columns of these rows into the array `target`. Each row may have several `slots`."""
    tile, width = graph.tuning.tile_rows, widest(bounds)
    parts = _exchanged(graph, rows, graph.tiles(tile, slots) * tile * width)
    pointers = (rows.height, graph.arrays["rank_bounds"].skip(graph.layout.bounds[bounds]), parts, graph.arrays[target])
    grid = (graph.tiles(tile, slots), -(-width // _COLUMNS), len(bounds) - 1)
    sizes = {"WIDTH": bounds[-1], "WIDEST": width, "UNIT": math.gcd(8, *bounds), "SLOTS": slots}
    graph.add(gathers.join, grid, pointers, 4, **sizes, TILE_ROWS=tile, TILE_COLUMNS=_COLUMNS)
    return rows._replace(values=graph.arrays[target])


def own_columns(graph: Recorder, share: Share, embedded: Rows, target: Rows) -> Rows:
    """Each rank has embedded only the tokens of its part of the vocabulary. It needs its own columns of all."""
    tile, own = graph.tuning.tile_rows, share.own(share.hidden_bounds)
    parts = _exchanged(graph, embedded, graph.tiles(tile) * tile * share.hidden_size)
    sizes = {"RANKS": share.ranks, "WIDTH": share.hidden_size, "FIRST": own.start, "OWN": len(own)}
    grid, pointers = (graph.tiles(tile), -(-len(own) // _COLUMNS)), (target.height, parts, target.values)
    graph.add(gathers.add_up, grid, pointers, 4, **sizes, TILE_ROWS=tile, TILE_COLUMNS=_COLUMNS)
    return target


def _exchanged(graph: Recorder, rows: Rows, values: int) -> Pointer:
    parts = graph.arrays["parts"]._replace(dtype=rows.values.dtype)
    graph.launches.append(Launch.gather(rows.values, parts, values * ITEM_BYTES[parts.dtype]))
    return parts
