"""The processor that Numba compiles for, and the tile sizes that fill its vector registers."""

import platform

from numba import config
from numba.core.codegen import get_host_cpu_features

_FEATURES = set((get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(","))
X86 = platform.machine().lower() in ("x86_64", "amd64")
_ARM = platform.machine().lower() in ("aarch64", "arm64")
REGISTERS = 32 if "+avx512f" in _FEATURES or not X86 else 16
"""The number of vector registers."""

LANES = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4
"""The number of float32 values in a vector."""
LINE = 16
"""The number of float32 values in a cache line."""
VECTOR_REGISTER = "v" if X86 else "w" if _ARM else None
"""The constraint by which inline assembly asks for a vector register."""
WIDENS_FLOAT16 = _ARM or "+f16c" in _FEATURES
FUSES = _ARM or "+fma" in _FEATURES
"""Whether a multiply-add rounds only once."""
MULTIPLIES_PAIRS = {"+avx512f", "+avx512bf16"} <= _FEATURES
"""Whether the processor has `vdpbf16ps`, which multiplies pairs of bfloat16 and adds both products to a float32."""

PANEL = 2 * LANES
"""This many outputs of a matrix are packed together, as a panel."""
STREAMS, BUNDLE = 4, 4
"""A panel's inputs are interleaved over `STREAMS` runs of memory, and each run continues through `BUNDLE` panels.
A step of few rows is limited by memory, which a core reads much faster from several runs at once than from one."""
PREFETCH_STEP = 1 if MULTIPLIES_PAIRS else 2
"""A tile of rows prefetches one in this many streams. Taking them all was measured to pay on Zen 4."""
PANEL_ROWS = 13 if REGISTERS == 32 else 6
"""This many rows are multiplied by a panel at once. Each takes two registers, and the operands take the rest."""
RANK_ROWS = 8
"""This many rows are multiplied by one vector of an adapter's matrix at once. Each takes one register."""

STRIPS = 4
"""Attention reads this many vectors of keys or values, called strips, at once."""
STRIP_ROWS = 6 if REGISTERS == 32 else 3
"""Attention multiplies this many queries by the strips at once."""
STRIPS_WIDTH = STRIPS * LANES
SLOWEST_PACE = LINE if REGISTERS == 32 else LINE // 4
"""Attention prefetches at least this many words of a run for each term. A slower pace was measured to pay on Zen 3."""
