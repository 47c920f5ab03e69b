"""Tile sizes. Only the tile of a matmul follows the batch, and it never changes the order of a sum."""

from dataclasses import dataclass
from typing import NamedTuple

TILE_INPUTS = 64
"""Every matmul takes this many inputs at a time."""
TILE_QUERIES = 64
"""Attention has this one tile for decoding and for prefill, so both run the same instructions."""
ADAPTED_ROWS, TILE_RANKS = 64, 16
"""The tile of an adapter's two matmuls."""


class Tiling(NamedTuple):
    rows: int
    """It is never below 64, because a lower tile would use another instruction on compute capability 9.0."""
    outputs: int
    warps: int
    stages: int


_TILINGS = (Tiling(128, 128, 8, 3), Tiling(64, 128, 4, 4), Tiling(64, 64, 4, 6), Tiling(64, 32, 4, 6))
_HOPPER_TILING = Tiling(128, 256, 8, 3)
SINGLE_TILING = _TILINGS[2]
"""The tiling of every matmul on a device whose tilings do not round alike."""


@dataclass(frozen=True)
class Tuning:
    processors: int
    tilings: tuple[Tiling, ...]
    """The tilings of a matmul, the largest first."""
    tile_keys: int
    split: int = 512
    """Attention divides a context into splits of this many positions."""
    tile_rows: int = 1
    """The rows that one program normalises or gathers."""
    tile_heads: int = 8
    """The heads that one program rotates or finishes."""
    chunk: int = 4096
    """The logits that the sampler reads at a time."""
    tile_expanded: int = 64
    """The outputs to which one program adds an adapter's update."""

    @classmethod
    def for_gpu(cls, capability: int, processors: int) -> "Tuning":
        if capability // 10 == 9:
            return cls(processors, (_HOPPER_TILING, *_TILINGS), tile_keys=64)
        return cls(processors, _TILINGS, tile_keys=32)

    def tiling(self, rows: int, outputs: int) -> Tiling:
        """The largest tile that the rows fill and that still gives nearly every processor a program."""
        for tiling in self.tilings:
            programs = -(-rows // tiling.rows) * -(-outputs // tiling.outputs)
            if tiling.rows <= rows and programs >= 0.9 * self.processors:
                return tiling
        return self.tilings[-1]


INTERPRETER_TUNING = Tuning(1, _TILINGS, tile_keys=64, split=128, tile_rows=64, tile_heads=512, tile_expanded=256)
"""The interpreter's time goes by the number of programs. Its splits are short so that tiny models have several."""
