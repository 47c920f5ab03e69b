"""Tile sizes. A kernel that has several candidates gets the one that `timing.py` finds fastest."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

TILE_QUERIES, PREFILL_QUERIES = 64, 128
"""The most queries in a task of attention, and in one of a long prefill."""
ADAPTED_ROWS, TILE_RANKS = 64, 16
"""The tile of an adapter's two matmuls."""


class Tiling(NamedTuple):
    """One way to launch a kernel. A size that the kernel does not have is 0."""

    rows: int = 0
    columns: int = 0
    depth: int = 0
    """The inputs that one turn of the kernel's loop sums over."""
    warps: int = 4
    stages: int = 1
    programs: int = 0
    """How many take the tasks in turn: for each processor in attention and a stack, and otherwise for each tile."""


class Problem(NamedTuple):
    """The launches that share one choice of tiling."""

    kernel: str
    shape: str
    height: int


Candidates = Mapping[str, tuple[Tiling, ...]]
"""The tilings of each kernel. The first is the reference: it defines the bits, and must fit on every device."""

# The block table's load takes half of attention's stages, so it needs five to fetch keys and values ahead.
_ATTENTION = (Tiling(TILE_QUERIES, stages=5, programs=2), Tiling(TILE_QUERIES, stages=5, programs=8))
_WIDE_ATTENTION = tuple(Tiling(rows, stages=5, programs=count) for rows, count in ((32, 2), (32, 8), (16, 8)))
# No left operand has fewer than 64 rows, because that would take another instruction on compute capability 9.0.
_CANDIDATES: Candidates = {
    "matmul": (
        Tiling(64, 64, 64, 4, 4),
        Tiling(64, 32, 64, 4, 6),
        Tiling(64, 64, 128, 4, 4),
        Tiling(64, 128, 64, 4, 4),
        Tiling(128, 64, 64, 4, 4),
        Tiling(128, 128, 64, 8, 3),
        Tiling(128, 128, 32, 8, 5),
    ),
    "attend": (*_ATTENTION, Tiling(TILE_QUERIES, stages=7, programs=2)),
    # Both launches of attention have one reference, which is why a token has the same bits in either.
    "prefill": (*_ATTENTION, *(Tiling(PREFILL_QUERIES, warps=8, stages=5, programs=count) for count in (1, 8))),
    # The queries of a wide head, which has more than 256 values, fill much of the shared memory.
    "attend wide": _WIDE_ATTENTION,
    "prefill wide": _WIDE_ATTENTION,
    "router": (Tiling(64, 16, 64, 4, 4), Tiling(64, 32, 64, 4, 4)),
    # In decoding an expert has a few rows, and in a long prefill some hundreds.
    "stack": (
        Tiling(16, 64, 64, 4, 4, programs=4),
        Tiling(16, 64, 128, 4, 4, programs=2),
        Tiling(32, 128, 64, 4, 4, programs=2),
        Tiling(64, 128, 64, 4, 4, programs=2),
        Tiling(128, 128, 64, 8, 3, programs=2),
    ),
    # With a single stage, Triton spreads the state over the threads in a way that needs far more shuffles.
    "recur": tuple(Tiling(warps=1, stages=stages, programs=count) for stages in (3, 6) for count in (8, 64)),
    "shrink stack": tuple(Tiling(depth=depth, stages=4, programs=512) for depth in (64, 128)),
    "expand stack": tuple(Tiling(columns=16 * warps, warps=warps, programs=128) for warps in (8, 4)),
    "expand router": tuple(Tiling(columns=32, programs=count) for count in (16, 64)),
    "finish": (Tiling(8, stages=4), Tiling(8), Tiling(32)),
    "shrink": tuple(Tiling(depth=depth, stages=4, programs=count) for depth in (64, 128) for count in (16, 64)),
    "expand": tuple(Tiling(columns=16 * warps, warps=warps, programs=count) for warps in (8, 4) for count in (4, 16)),
}
_ROOMY_CANDIDATES: Candidates = {**_CANDIDATES, "attend wide": _ATTENTION, "prefill wide": _ATTENTION}
"""For the GPUs whose programs may take 163 KiB of shared memory or more."""
_HOPPER_CANDIDATES: Candidates = {
    **_ROOMY_CANDIDATES,
    "matmul": (
        Tiling(64, 64, 64, 4, 6),
        Tiling(64, 32, 128, 4, 6),
        Tiling(64, 64, 128, 4, 6),
        Tiling(64, 128, 64, 4, 4),
        Tiling(64, 128, 128, 4, 4),
        Tiling(128, 64, 64, 4, 4),
        Tiling(128, 128, 64, 8, 3),
        Tiling(128, 128, 64, 8, 6),
        Tiling(128, 256, 64, 8, 4),
    ),
}


@dataclass(frozen=True)
class Tuning:
    processors: int
    candidates: Candidates
    tile_keys: int
    split: int = 512
    """Attention divides a context into splits of this many positions."""
    tile_rows: int = 1
    """The rows that one program normalises or gathers."""
    tile_heads: int = 8
    """The heads that one program rotates."""
    state_heads: int = 1
    state_values: int = 8
    """One program of a delta net takes this many values of `state_heads` heads. A single sequence then has hundreds."""
    chunk: int = 4096
    """The logits that the sampler reads at a time."""
    chosen: Mapping[Problem, Tiling] = field(default_factory=dict)
    """A problem that is not here gets its kernel's reference."""

    @classmethod
    def for_gpu(cls, capability: int, processors: int) -> "Tuning":
        if capability // 10 == 9:
            return cls(processors, _HOPPER_CANDIDATES, tile_keys=64)
        return cls(processors, _ROOMY_CANDIDATES if capability == 80 else _CANDIDATES, tile_keys=32)

    def untimed(self) -> "Tuning":
        """Only the references, which leaves nothing to time."""
        return replace(self, candidates={kernel: tilings[:1] for kernel, tilings in self.candidates.items()}, chosen={})


INTERPRETER_TUNING = Tuning(
    1,
    {
        "matmul": (Tiling(128, 128, 64),),
        "router": (Tiling(128, 128, 64),),
        "stack": (Tiling(128, 128, 64, programs=1),),
        **dict.fromkeys(("attend", "attend wide"), (Tiling(TILE_QUERIES),)),
        **dict.fromkeys(("prefill", "prefill wide"), (Tiling(PREFILL_QUERIES),)),
        "recur": (Tiling(programs=1),),
        "finish": (Tiling(512),),
        **dict.fromkeys(("shrink", "shrink stack"), (Tiling(depth=256, programs=1),)),
        **dict.fromkeys(("expand", "expand stack", "expand router"), (Tiling(columns=256, programs=1),)),
    },
    tile_keys=64,
    split=128,
    tile_rows=64,
    tile_heads=512,
    state_heads=32,
    state_values=128,
)
"""The interpreter's time goes by the number of programs. Its splits are short so that tiny models have several."""
