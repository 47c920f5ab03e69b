"""Kernels for LoRA adapters. A module's output gains `B @ (A @ x)`, with the matrices of the row's own adapter.

`shrink` is a job of its own, which makes `A @ x`. `expand` adds the rest to a tile of the base's sums while that is
still in the first-level cache. Each takes neighbouring rows that have one adapter together, and skips rows without one.

`adapters` has an int64 for each row: 0, or the address of its adapter's records, one for each matrix of each LoRA
target. `first_record` is the number of a target's first. A row that was sorted for a stack has that address moved on by
as many records as its matrix has before it.
"""

from numba.core import cgutils

from workers.backends.cpu import simd
from workers.backends.cpu.pairs import put
from workers.backends.cpu.simd import (
    Builder,
    Floats,
    Value,
    floats,
    floats_t,
    int_t,
    ints,
    kernel,
    load,
    skip,
    splat,
    store,
    void_t,
)
from workers.backends.cpu.sums import Cursor, Sums, specialise
from workers.backends.cpu.target import LANES, PANEL, RANK_ROWS
from workers.model.adapters import MOST_MODULES

A_ADDRESS, A_WORDS, RANKS, NUM_MODULES, MODULES = range(5)
"""These are the first fields of a LoRA target's record. Its modules' A matrices are stacked as [RANKS, A_WORDS]."""
B_ADDRESS, B_WORDS, FIRST_WORD, FIRST_VECTOR, END_VECTOR, MODULE_SIZE = range(6)
"""Each module's fields follow from `MODULES` on. They say which words of `A @ x` it reads, and where it adds."""
RECORD_SIZE = MODULES + MOST_MODULES * MODULE_SIZE

_AHEAD = 1024
"""`shrink` prefetches this many words ahead of what it reads."""


@simd.primitive(void_t, floats_t, int_t, floats_t, int_t, int_t, int_t, floats_t, int_t, int_t)
def _multiply_strip(
    builder: Builder,
    tile: Value,
    count: Value,
    rows: Value,
    stride: Value,
    terms: Value,
    per_word: Value,
    strip: Value,
    step: Value,
    ahead: Value,
) -> None:
    """Add rows[count, terms] @ strip to one vector in each row of a tile, whose rows are `PANEL` words apart.

    Term k of the strip is at `k * step`, and the word that is `ahead` of it is prefetched.
    """

    def emit(packed: int, height: int) -> None:
        sums, weights = Sums(builder, height, 1, rows, stride), Cursor(builder, strip)
        sums.load(tile, PANEL - LANES)
        with cgutils.for_range(builder, terms):
            simd.prefetch(builder, weights.at(ahead))
            sums.add_words(0, [weights.at()], packed)
            sums.advance(1)
            weights.advance(step)
        sums.store(tile, PANEL - LANES)

    specialise(builder, emit, (per_word, (1, 2)), (count, range(1, RANK_ROWS + 1)))


@kernel
def _next_rows(adapters: int, first_record: int, row: int, end: int) -> tuple[int, int]:
    """How many rows from `row` on can be taken together, and the address of their record or 0."""
    records, count = ints(adapters)[row], 1
    while count < RANK_ROWS and row + count < end and ints(adapters)[row + count] == records:
        count += 1
    return count, records + 8 * RECORD_SIZE * first_record if records else 0


def shrink_tasks(rows: int, ranks: int) -> tuple[int, int]:
    """The number of tasks, and of vectors in a row of results. `ranks` is the most that any of the adapters has."""
    vectors = -(-ranks // LANES)
    return -(-rows // RANK_ROWS) * vectors, vectors


@kernel
def shrink(
    task: int,
    scratch: Floats,
    target: int,
    target_stride: int,
    source: int,
    stride: int,
    rows: int,
    vectors: int,
    adapters: int,
    first_record: int,
    per_word: int,
) -> None:
    """Make one vector of `A @ x` for a few rows. Only `expand` reads it, so it is in the compute dtype."""
    row, first = task // vectors * RANK_ROWS, task % vectors * LANES
    end = min(row + RANK_ROWS, rows)
    while row < end:
        count, address = _next_rows(adapters, first_record, row, end)
        record = ints(address)
        if address and first < record[RANKS]:
            # The last strip may be narrower than a vector. Its spare lanes then make sums that nothing reads.
            words, step = record[A_WORDS], min(record[RANKS] - first, LANES)
            inputs, strip = skip(floats(source), row * stride), skip(floats(record[A_ADDRESS]), first * words)
            for offset in range(count):
                store(scratch, offset * PANEL, splat(0.0))
            _multiply_strip(scratch, count, inputs, stride, words, per_word, strip, step, _AHEAD)
            for offset in range(count):
                outputs = skip(floats(target), (row + offset) * target_stride)
                put(outputs, first, load(scratch, offset * PANEL), per_word)
        row += count


@kernel
def expand(tile: Floats, top: int, height: int, low: int, high: int, per_word: int, lora: tuple[int, ...]) -> None:
    """Add `B @ (A @ x)` to a tile whose first row is `top`, and whose two vectors of outputs are `low` and `high`."""
    shrunk, stride, adapters, first_record = lora
    row = top
    while row < top + height:
        count, address = _next_rows(adapters, first_record, row, top + height)
        for index in range(ints(address)[NUM_MODULES] if address else 0):
            module = ints(address + 8 * (MODULES + index * MODULE_SIZE))
            words, inputs = module[B_WORDS], skip(floats(shrunk), row * stride + module[FIRST_WORD])
            for half in range(2):
                vector = high if half else low
                if module[FIRST_VECTOR] <= vector < module[END_VECTOR]:
                    sums = skip(tile, (row - top) * PANEL + half * LANES)
                    strip = skip(floats(module[B_ADDRESS]), (vector - module[FIRST_VECTOR]) * words * LANES)
                    _multiply_strip(sums, count, inputs, stride, words, per_word, strip, LANES, words * PANEL)
        row += count
