"""What every innermost loop is made of: a tile of sums in registers, and the pointers that the loop moves.

Each output has one accumulator and adds its terms in order, so its bits do not depend on the tile that it falls in.
"""

from collections.abc import Callable, Iterable
from functools import partial

from numba.core import cgutils

from workers.backends.cpu import pairs, simd
from workers.backends.cpu.simd import I64, VECTOR, Builder, Value
from workers.backends.cpu.target import LANES, MULTIPLIES_PAIRS, REGISTERS

_ROWS_PER_CURSOR = 3
"""One pointer serves three rows, because an x86 address can add a stride once or twice at no cost."""


class Cursor:
    """A pointer that a loop moves. The compiler cannot follow it, and so adds no address arithmetic of its own."""

    def __init__(self, builder: Builder, start: Value) -> None:
        self._builder = builder
        self._pointer = cgutils.alloca_once_value(builder, start)

    def at(self, *offsets: Value | int) -> Value:
        pointer = self._builder.load(self._pointer)
        for offset in offsets:
            pointer = self._builder.gep(pointer, [I64(offset) if isinstance(offset, int) else offset])
        return pointer

    def advance(self, distance: Value | int) -> None:
        self._builder.store(simd.opaque(self._builder, self.at(distance)), self._pointer)


class Sums:
    """`height` rows of `width` vectors, which begin as zeros.

    `rows` are the inputs, `stride` words apart. Each has a cursor that says which term comes next.
    """

    def __init__(self, builder: Builder, height: int, width: int, rows: Value, stride: Value) -> None:
        self._builder, self._height, self._width, self._stride = builder, height, width, stride
        self._mask = pairs.upper_mask(builder)
        self._totals = [cgutils.alloca_once_value(builder, VECTOR(None)) for _ in range(height * width)]
        self._cursors = [
            Cursor(builder, builder.gep(rows, [builder.mul(stride, I64(row))]))
            for row in range(0, height, _ROWS_PER_CURSOR)
        ]

    def add(self, k: int, vectors: list[Value]) -> None:
        """Add float32 vectors to each row of sums, times the input that is `k` words past that row's cursor."""
        self._add(k, vectors.__getitem__, simd.multiply_add)

    def add_words(self, k: int, places: list[Value], per_word: int) -> None:
        """The same for the vectors at `places`. Their words and the inputs' hold `per_word` values each."""
        builder = self._builder

        def loaded(column: int) -> Value:
            return simd.load(builder, places[column], I64(0))

        if per_word == 1:
            self._add(k, loaded, simd.multiply_add)
        elif MULTIPLIES_PAIRS:
            self._add(k, loaded, pairs.multiply_add)
        else:
            for half in (partial(pairs.upper, builder, mask=self._mask), partial(pairs.lower, builder)):
                self._add(k, loaded, pairs.multiply_add_half, half)

    def advance(self, terms: int) -> None:
        for cursor in self._cursors:
            cursor.advance(terms)

    def load(self, tile: Value, gap: int = 0) -> None:
        """`gap` words are passed over after each row of the tile, here and in `store`."""
        for index, total in enumerate(self._totals):
            self._builder.store(simd.load(self._builder, tile, I64(index * LANES + index // self._width * gap)), total)

    def store(self, tile: Value, gap: int = 0) -> None:
        self.scatter(tile, I64(self._width * LANES + gap), [I64(column * LANES) for column in range(self._width)])

    def scatter(self, target: Value, stride: Value, offsets: list[Value]) -> None:
        """Store the rows `stride` apart, and each row's vectors at `offsets`, from the first to the last."""
        builder = self._builder
        for index, total in enumerate(self._totals):
            row, column = divmod(index, self._width)
            simd.store(
                builder, target, builder.add(builder.mul(stride, I64(row)), offsets[column]), builder.load(total)
            )

    def _add(
        self,
        k: int,
        vector_of: Callable[[int], Value],
        multiply_add: Callable[..., Value],
        prepare: Callable[[Value], Value] = lambda operand: operand,
    ) -> None:
        """`vector_of` emits what gives a column's vector. `prepare` is applied to both operands of each product."""
        builder, rows, columns = self._builder, range(self._height), range(self._width)

        def factor_of(row: int) -> Value:
            cursor, below = divmod(row, _ROWS_PER_CURSOR)
            place = self._cursors[cursor].at(builder.mul(self._stride, I64(below)), k)
            return prepare(simd.splat(builder, builder.load(place)))

        def add(total: Value, factor: Value, vector: Value) -> None:
            builder.store(simd.pin_order(builder, multiply_add(builder, factor, vector, builder.load(total))), total)

        # One side's operands stay in registers, and the other's pass through a single one.
        if len(self._totals) + self._width < REGISTERS:
            vectors = [prepare(vector_of(column)) for column in columns]
            for row in rows:
                factor = factor_of(row)
                for column in columns:
                    add(self._totals[row * self._width + column], factor, vectors[column])
        else:
            factors = [factor_of(row) for row in rows]
            for column in columns:
                vector = prepare(vector_of(column))
                for row in rows:
                    add(self._totals[row * self._width + column], factors[row], vector)


def specialise(builder: Builder, emit: Callable[..., None], *choices: tuple[Value, Iterable[int]]) -> None:
    """Emit separate code for each combination of the values that some run-time integers can take."""
    if not choices:
        emit()
        return
    (value, cases), *others = choices
    after = builder.append_basic_block()
    switch = builder.switch(value, after)
    for case in cases:
        block = builder.append_basic_block()
        switch.add_case(I64(case), block)
        builder.position_at_end(block)
        specialise(builder, partial(emit, case), *others)
        builder.branch(after)
    builder.position_at_end(after)
