"""Writes changed values into a copy of the weights."""

import triton
import triton.language as tl


@triton.jit
def scatter(count: tl.tensor, places: tl.tensor, values: tl.tensor, target: tl.tensor, TILE: tl.constexpr) -> None:
    """No two places may be the same. The values are integers, so that their bits pass unchanged."""
    indices = tl.program_id(0) * TILE + tl.arange(0, TILE)
    real = indices < tl.load(count)
    tl.store(target + tl.load(places + indices, real, 0), tl.load(values + indices, real, 0), real)
