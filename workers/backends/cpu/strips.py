"""The innermost loops of attention. For each term they prefetch `pace` words from each of the two runs in `ahead`."""

from numba import types
from numba.core import cgutils

from workers.backends.cpu import simd
from workers.backends.cpu.simd import I64, Builder, Value, floats_t, int_t, ints_t, void_t
from workers.backends.cpu.sums import Cursor, Sums, specialise
from workers.backends.cpu.target import LANES, STRIP_ROWS, STRIPS, STRIPS_WIDTH

_HEIGHTS = range(1, STRIP_ROWS + 1)
_PREFETCHING = types.UniTuple(floats_t, 2), int_t


@simd.primitive(ints_t)
def new_integers(builder: Builder) -> Value:
    """Stack space for `STRIPS` integers."""
    return cgutils.alloca_once(builder, I64, STRIPS)


@simd.primitive(void_t, floats_t, int_t, ints_t, floats_t, int_t, int_t, int_t, floats_t, ints_t, int_t, *_PREFETCHING)
def multiply_keys(
    builder: Builder,
    scores: Value,
    stride: Value,
    positions: Value,
    queries: Value,
    count: Value,
    terms: Value,
    per_word: Value,
    pool: Value,
    offsets: Value,
    step: Value,
    ahead: Value,
    pace: Value,
) -> None:
    """Multiply queries[count, terms] by strips of keys. Term k of strip s is at `offsets[s] + k * step` in the pool.

    A query's scores with strip s go to `positions[s]` in its row of `scores`.
    """

    def listed(integers: Value) -> list[Value]:
        return [builder.load(builder.gep(integers, [I64(strip)])) for strip in range(STRIPS)]

    def emit(packed: int, height: int) -> None:
        sums, strips = Sums(builder, height, STRIPS, queries, terms), listed(offsets)
        keys, coming = Cursor(builder, pool), _cursors(builder, ahead)
        with cgutils.for_range(builder, terms):
            _add_term(builder, sums, [keys.at(strip) for strip in strips], packed, coming, pace)
            keys.advance(step)
        sums.scatter(scores, stride, listed(positions))

    specialise(builder, emit, (per_word, (1, 2)), (count, _HEIGHTS))


@simd.primitive(void_t, floats_t, floats_t, int_t, int_t, int_t, int_t, floats_t, ints_t, int_t, int_t, *_PREFETCHING)
def add_values(
    builder: Builder,
    tile: Value,
    weights: Value,
    stride: Value,
    count: Value,
    terms: Value,
    per_word: Value,
    pool: Value,
    offsets: Value,
    block_terms: Value,
    step: Value,
    ahead: Value,
    pace: Value,
) -> None:
    """tile[count, STRIPS_WIDTH] += weights[count, terms] @ values.

    The values are in blocks of `block_terms`. Term k of block b is at `offsets[b] + k * step` in the pool.
    """

    def emit(packed: int, height: int) -> None:
        sums, coming = Sums(builder, height, STRIPS, weights, stride), _cursors(builder, ahead)
        sums.load(tile)
        with cgutils.for_range_slice(builder, I64(0), terms, block_terms) as (first, block):
            left = builder.sub(terms, first)
            values = Cursor(builder, builder.gep(pool, [builder.load(builder.gep(offsets, [block]))]))
            with cgutils.for_range(
                builder, builder.select(builder.icmp_signed("<", left, block_terms), left, block_terms)
            ):
                places = [values.at(at) for at in range(0, STRIPS_WIDTH, LANES)]
                _add_term(builder, sums, places, packed, coming, pace)
                values.advance(step)
        sums.store(tile)

    specialise(builder, emit, (per_word, (1, 2)), (count, _HEIGHTS))


def _cursors(builder: Builder, pointers: Value) -> list[Cursor]:
    return [Cursor(builder, pointer) for pointer in cgutils.unpack_tuple(builder, pointers)]


def _add_term(
    builder: Builder, sums: Sums, places: list[Value], per_word: int, coming: list[Cursor], pace: Value
) -> None:
    for run in coming:
        simd.prefetch(builder, run.at())
        run.advance(pace)
    sums.add_words(0, places, per_word)
    sums.advance(1)
