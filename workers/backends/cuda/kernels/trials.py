"""Fills a trial's inputs and sums up its outputs, which are too large to pass through the host."""

import triton
import triton.language as tl


@triton.jit
def _scrambled(values: tl.tensor) -> tl.tensor:
    values *= 0x5851F42D4C957F2D
    return (values ^ (values >> 31 & 0x1FFFFFFFF)) * 0x2545F4914F6CDD1D


@triton.jit
def fill(count: tl.tensor, target: tl.tensor, TILE: tl.constexpr) -> None:
    """Write noise between -1 and 1 that depends only on the place."""
    end = tl.load(count)
    for tile in range(tl.program_id(0), tl.cdiv(end, TILE).to(tl.int32), tl.num_programs(0)):
        places = tl.full((), TILE, tl.int64) * tile + tl.arange(0, TILE)
        noise = (_scrambled(places + 1) >> 40).to(tl.float32) / (1 << 23)
        tl.store(target + places, noise.to(target.dtype.element_ty), places < end)


@triton.jit
def digest(count: tl.tensor, words: tl.tensor, digests: tl.tensor, TILE: tl.constexpr) -> None:
    """Each program gives a 64-bit hash of its share of the int32 `words`, which follows every bit and its place."""
    end, sums = tl.load(count), tl.zeros((TILE,), tl.int64)
    for tile in range(tl.program_id(0), tl.cdiv(end, TILE).to(tl.int32), tl.num_programs(0)):
        places = tl.full((), TILE, tl.int64) * tile + tl.arange(0, TILE)
        sums += _scrambled((places << 32) + tl.load(words + places, places < end, 0))
    tl.store(digests + tl.program_id(0), tl.sum(sums, 0))
