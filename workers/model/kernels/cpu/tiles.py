"""The innermost loops: small matrix products whose sums stay in registers.

Each output has one accumulator and adds its terms in order, so its bits do not depend on the tile that it falls in.
"""

from collections.abc import Callable
from functools import partial

from llvmlite import ir
from numba.core import cgutils

from workers.model.kernels.cpu import simd
from workers.model.kernels.cpu.simd import I64, VECTOR, WORDS, Builder, Value, float_t, floats_t, int_t, ints_t, void_t
from workers.model.kernels.cpu.target import LANES, PANEL, PANEL_ROWS, STRIP_ROWS, STRIPS, WIDENS_FLOAT16

FLOAT32, BFLOAT16, FLOAT16 = range(3)
"""How a panel is stored."""

_FORMATS = (FLOAT32, BFLOAT16, FLOAT16) if WIDENS_FLOAT16 else (FLOAT32, BFLOAT16)
_FLOATS_PER_LINE = 16


@simd.primitive(floats_t)
def new_tile(builder: Builder) -> Value:
    """Stack space for the result of either product."""
    vectors = cgutils.alloca_once(builder, VECTOR, max(2 * PANEL_ROWS, STRIPS * STRIP_ROWS))
    return builder.bitcast(vectors, simd.F32.as_pointer())


@simd.primitive(ints_t)
def new_offsets(builder: Builder) -> Value:
    """Stack space for an integer per strip."""
    return cgutils.alloca_once(builder, I64, STRIPS)


@simd.primitive(void_t, floats_t, int_t, floats_t, int_t, int_t, floats_t, int_t, floats_t, int_t)
def multiply_panel(
    builder: Builder,
    tile: Value,
    count: Value,
    rows: Value,
    stride: Value,
    depth: Value,
    panel: Value,
    form: Value,
    ahead: Value,
    pace: Value,
) -> None:
    """tile[count, PANEL] = rows[count, depth] @ panel, while prefetching `pace` floats from `ahead` per input."""

    def for_format(stored: int) -> None:
        def operands(k: Value) -> list[Value]:
            coming = builder.gep(ahead, [builder.mul(k, pace)])
            for line in range(0, PANEL if stored == FLOAT32 else LANES, _FLOATS_PER_LINE):
                simd.prefetch(builder, builder.gep(coming, [I64(line)]))
            return _widen(builder, panel, k, stored)

        product = partial(_product, builder, tile, rows, stride, depth, operands, 2, False)
        _specialise(builder, count, range(1, PANEL_ROWS + 1), product)

    _specialise(builder, form, _FORMATS, for_format)


@simd.primitive(void_t, floats_t, int_t, floats_t, int_t, int_t, floats_t, ints_t, int_t)
def add_strips(
    builder: Builder,
    tile: Value,
    count: Value,
    rows: Value,
    stride: Value,
    depth: Value,
    base: Value,
    offsets: Value,
    step: Value,
) -> None:
    """tile[count, STRIPS * LANES] += rows[count, depth] @ strips. Row k of strip s is at `offsets[s] + k * step`."""
    strips = [builder.gep(base, [builder.load(builder.gep(offsets, [I64(strip)]))]) for strip in range(STRIPS)]

    def operands(k: Value) -> list[Value]:
        return [simd.load(builder, strip, builder.mul(k, step)) for strip in strips]

    product = partial(_product, builder, tile, rows, stride, depth, operands, STRIPS, True)
    _specialise(builder, count, range(1, STRIP_ROWS + 1), product)


@simd.primitive(float_t, floats_t, int_t, int_t, int_t)
def panel_value(builder: Builder, panel: Value, form: Value, k: Value, column: Value) -> Value:
    """The weight from input `k` to one of the panel's outputs."""
    row = cgutils.alloca_once(builder, VECTOR, 2)

    def for_format(stored: int) -> None:
        for half, vector in enumerate(_widen(builder, panel, k, stored)):
            builder.store(vector, builder.gep(row, [I64(half)]))

    _specialise(builder, form, _FORMATS, for_format)
    return builder.load(builder.gep(builder.bitcast(row, simd.F32.as_pointer()), [column]))


def _widen(builder: Builder, panel: Value, k: Value, stored: int) -> list[Value]:
    """Input `k`'s weights as two float32 vectors."""
    if stored == FLOAT32:
        row = builder.gep(panel, [builder.mul(k, I64(PANEL))])
        return [simd.load(builder, row, I64(first)) for first in (0, LANES)]
    row = builder.gep(panel, [builder.mul(k, I64(LANES))])
    if stored == FLOAT16:
        halves = builder.bitcast(row, ir.VectorType(ir.HalfType(), LANES).as_pointer())
        return [builder.fpext(builder.load(builder.gep(halves, [I64(half)]), align=2), VECTOR) for half in (0, 1)]
    # A bfloat16 is the top half of a float32. The two vectors are interleaved, so a shift and a mask part them.
    words = builder.bitcast(simd.load(builder, row, I64(0)), WORDS)
    low, high = builder.shl(words, WORDS([16] * LANES)), builder.and_(words, WORDS([-1 << 16] * LANES))
    return [builder.bitcast(low, VECTOR), builder.bitcast(high, VECTOR)]


def _product(
    builder: Builder,
    tile: Value,
    rows: Value,
    stride: Value,
    depth: Value,
    operands: Callable[[Value], list[Value]],
    width: int,
    accumulate: bool,
    count: int,
) -> None:
    sums = [cgutils.alloca_once_value(builder, VECTOR(None)) for _ in range(count * width)]
    if accumulate:
        for index, total in enumerate(sums):
            builder.store(simd.load(builder, tile, I64(index * LANES)), total)
    starts = [builder.gep(rows, [builder.mul(stride, I64(row))]) for row in range(count)]
    with cgutils.for_range(builder, depth) as loop:
        vectors = operands(loop.index)
        for row, start in enumerate(starts):
            factor = simd.splat(builder, builder.load(builder.gep(start, [loop.index])))
            for vector, total in zip(vectors, sums[row * width :], strict=False):
                builder.store(simd.multiply_add(builder, factor, vector, builder.load(total)), total)
    for index, total in enumerate(sums):
        simd.store(builder, tile, I64(index * LANES), builder.load(total))


def _specialise(builder: Builder, value: Value, cases: range | tuple[int, ...], emit: Callable[[int], None]) -> None:
    """Emit separate code for each value that a run-time integer can take."""
    after = builder.append_basic_block()
    switch = builder.switch(value, after)
    for case in cases:
        block = builder.append_basic_block()
        switch.add_case(I64(case), block)
        builder.position_at_end(block)
        emit(case)
        builder.branch(after)
    builder.position_at_end(after)
