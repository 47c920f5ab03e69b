"""The innermost loop of a matmul with a packed matrix."""

from llvmlite import ir
from numba.core import cgutils

from workers.backends.cpu import pairs, simd
from workers.backends.cpu.simd import I64, VECTOR, Builder, Value, float_t, floats_t, int_t, void_t
from workers.backends.cpu.sums import Cursor, Sums, specialise
from workers.backends.cpu.target import LANES, LINE, PANEL, PANEL_ROWS, PREFETCH_STEP, STREAMS, WIDENS_FLOAT16

FLOAT32, PAIRS, BFLOAT16, FLOAT16 = range(4)
"""The forms of a panel. `PAIRS` has two neighbouring inputs in each word, and is multiplied in bfloat16.

The others are multiplied in float32. The last two have two outputs in each word.
"""

_FORMS = (FLOAT32, PAIRS, BFLOAT16, FLOAT16) if WIDENS_FLOAT16 else (FLOAT32, PAIRS, BFLOAT16)


def words_per_turn(form: int) -> int:
    """What a turn reads from each stream of a panel."""
    return PANEL if form in (FLOAT32, PAIRS) else LANES


@simd.primitive(void_t, floats_t, int_t, int_t, floats_t, int_t, int_t, floats_t, int_t, int_t, floats_t, int_t, int_t)
def multiply_panel(
    builder: Builder,
    tile: Value,
    begun: Value,
    count: Value,
    rows: Value,
    stride: Value,
    turns: Value,
    panel: Value,
    apart: Value,
    form: Value,
    ahead: Value,
    ahead_apart: Value,
    pace: Value,
) -> None:
    """tile[count, PANEL] = rows @ panel, or if `begun` is not 0, += that. The panel's streams are `apart` words apart.

    A turn takes one word from every stream, so rows are read up to a multiple of `STREAMS` words and must be finite
    that far. Streams that are `ahead_apart` words apart are prefetched from `ahead` on, at `pace` words in each turn.
    """
    mask = pairs.upper_mask(builder)

    def emit(stored: int, height: int) -> None:
        sums = Sums(builder, height, 2, rows, stride)
        with builder.if_then(builder.icmp_signed("!=", begun, I64(0))):
            sums.load(tile)
        weights, coming = Cursor(builder, panel), Cursor(builder, ahead)
        with cgutils.for_range(builder, turns):
            for line in range(0, words_per_turn(stored), LINE):
                for stream in range(0, STREAMS, PREFETCH_STEP):
                    simd.prefetch(builder, coming.at(builder.mul(ahead_apart, I64(stream)), line))
            for stream in range(STREAMS):
                offset = builder.mul(apart, I64(stream))
                if stored == PAIRS:
                    sums.add_words(stream, [weights.at(offset), weights.at(offset, LANES)], 2)
                else:
                    sums.add(stream, _widen(builder, weights.at(offset), stored, mask))
            sums.advance(STREAMS)
            weights.advance(words_per_turn(stored))
            coming.advance(pace)
        sums.store(tile)

    specialise(builder, emit, (form, _FORMS), (count, range(1, PANEL_ROWS + 1)))


@simd.primitive(float_t, floats_t, int_t, int_t, int_t)
def panel_word(builder: Builder, stream: Value, form: Value, turn: Value, column: Value) -> Value:
    """One output's weight in one turn of a stream: a float32, or in the form `PAIRS` a pair."""
    row = cgutils.alloca_once(builder, VECTOR, 2)

    def for_form(stored: int) -> None:
        weights = builder.gep(stream, [builder.mul(turn, I64(words_per_turn(stored)))])
        for half, vector in enumerate(_widen(builder, weights, stored, pairs.upper_mask(builder))):
            builder.store(vector, builder.gep(row, [I64(half)]))

    specialise(builder, for_form, (form, _FORMS))
    return builder.load(builder.gep(builder.bitcast(row, simd.F32.as_pointer()), [column]))


def _widen(builder: Builder, weights: Value, stored: int, mask: Value) -> list[Value]:
    """One turn's weights from one stream, as two vectors with a word for each output."""
    if stored == FLOAT16:
        halves = builder.bitcast(weights, ir.VectorType(ir.HalfType(), LANES).as_pointer())
        return [builder.fpext(builder.load(builder.gep(halves, [I64(half)]), align=2), VECTOR) for half in (0, 1)]
    words = simd.load(builder, weights, I64(0))
    if stored == BFLOAT16:
        return [pairs.lower(builder, words), pairs.upper(builder, words, mask)]
    return [words, simd.load(builder, weights, I64(LANES))]
