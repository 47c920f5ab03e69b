"""Vectors, pointers and atomics for Numba, which has none of its own."""

import operator
import struct
from collections.abc import Callable
from typing import Any, TypeVar, cast

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.typing.templates import ConcreteTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from workers.backends.cpu.target import LANES, VECTOR_REGISTER, X86

Floats = Any
"""In a kernel, a pointer to 32-bit words, each a float32 or a pair of bfloat16. It can be indexed."""
Ints = Any
"""In a kernel, a pointer to int64."""
Vector = Any
"""In a kernel, `LANES` float32 values. Arithmetic works lane by lane."""
Builder = Any
Value = Any

SPINS = 8_000 if X86 else 100_000
"""A thread spins for about as long as a task takes. If it is still waiting, it sleeps so that others get its core."""

Function = TypeVar("Function", bound=Callable[..., Any])

F32, I8, I32, I64 = ir.FloatType(), ir.IntType(8), ir.IntType(32), ir.IntType(64)
VECTOR, WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)

_VectorType = type("VectorType", (types.Type,), {})
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, VECTOR))
vector_t = _VectorType("regatta.vector")
floats_t, ints_t = types.CPointer(types.float32), types.CPointer(types.int64)
int_t, float_t, void_t = types.int64, types.float32, types.void


def kernel(function: Function) -> Function:
    """Compile a function for other kernels to call. Fast-math is off, so the compiler may not reorder a sum."""
    return cast(Function, njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)(function))


def primitive(
    returns: Any, *takes: Any, name: Callable[..., Any] | None = None
) -> Callable[[Callable[..., Value]], Callable[..., Any]]:
    """Makes a function that emits LLVM instructions callable from kernels, without its first argument."""

    def register(emit: Callable[..., Value]) -> Callable[..., Any]:
        def lower(context: Any, builder: Builder, _signature: Any, arguments: list[Value]) -> Value:
            result = emit(builder, *arguments)
            return context.get_dummy_value() if returns is void_t else result

        key = name or emit
        template = type("Template", (ConcreteTemplate,), {"key": key, "cases": [returns(*takes)]})
        infer_global(key, types.Function(template))
        lower_builtin(key, *takes)(lower)
        return emit

    return register


def call(builder: Builder, name: str, returns: Any, *arguments: Value) -> Value:
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def opaque(builder: Builder, value: Value) -> Value:
    """Hide where an integer or pointer came from, so that the compiler cannot optimise around it. It costs nothing."""
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=r,0", [value], side_effect=False)


def pin_order(builder: Builder, vector: Value) -> Value:
    """Make the compiler finish this vector before any later load, since loads that start early use up the registers."""
    if VECTOR_REGISTER is None:
        return vector
    constraints = f"={VECTOR_REGISTER},0,~{{memory}}"
    return builder.asm(ir.FunctionType(VECTOR, [VECTOR]), "", constraints, [vector], side_effect=True)


def _vector_at(builder: Builder, pointer: Value, index: Value) -> Value:
    return builder.bitcast(builder.gep(pointer, [index]), VECTOR.as_pointer())


@primitive(floats_t, int_t)
def floats(builder: Builder, address: Value) -> Value:
    return builder.inttoptr(address, F32.as_pointer())


@primitive(ints_t, int_t)
def ints(builder: Builder, address: Value) -> Value:
    return builder.inttoptr(address, I64.as_pointer())


@primitive(types.CPointer(types.float64), int_t)
def doubles(builder: Builder, address: Value) -> Value:
    return builder.inttoptr(address, ir.DoubleType().as_pointer())


@primitive(types.CPointer(types.uint32), int_t)
def bit_words(builder: Builder, address: Value) -> Value:
    return builder.inttoptr(address, I32.as_pointer())


@primitive(types.CPointer(types.int16), int_t)
def shorts(builder: Builder, address: Value) -> Value:
    return builder.inttoptr(address, ir.IntType(16).as_pointer())


def as_argument(number: float) -> int:
    """A job's arguments are integers, so a real number is passed as its bits. In a kernel, `real` undoes this."""
    return int.from_bytes(struct.pack("<d", number), "little", signed=True)


@primitive(types.float64, int_t)
def real(builder: Builder, bits: Value) -> Value:
    return builder.bitcast(bits, ir.DoubleType())


@primitive(int_t, floats_t)
def address_of(builder: Builder, pointer: Value) -> Value:
    return builder.ptrtoint(pointer, I64)


@primitive(floats_t, floats_t, int_t)
def skip(builder: Builder, pointer: Value, count: Value) -> Value:
    return builder.gep(pointer, [count])


@primitive(vector_t, floats_t, int_t)
def load(builder: Builder, pointer: Value, index: Value) -> Value:
    return builder.load(_vector_at(builder, pointer, index), align=4)


@primitive(void_t, floats_t, int_t, vector_t)
def store(builder: Builder, pointer: Value, index: Value, vector: Value) -> None:
    builder.store(vector, _vector_at(builder, pointer, index), align=4)


def _prefetch(builder: Builder, pointer: Value, *, writes: int, locality: int) -> None:
    line = builder.bitcast(pointer, I8.as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(writes), I32(locality), I32(1))


@primitive(void_t, floats_t)
def prefetch(builder: Builder, pointer: Value) -> None:
    """Fetch a line into the second-level cache. Any address will do, because a prefetch never faults."""
    _prefetch(builder, pointer, writes=0, locality=2)


@primitive(void_t, floats_t)
def prefetch_to_write(builder: Builder, pointer: Value) -> None:
    """Also take the line from the other cores' caches, so that a store need not wait for that."""
    _prefetch(builder, pointer, writes=1, locality=3)


@primitive(vector_t, float_t)
def splat(builder: Builder, scalar: Value) -> Value:
    first = builder.insert_element(VECTOR(None), scalar, I32(0))
    return builder.shuffle_vector(first, first, WORDS(None))


def _define_operator(symbol: Callable[..., Any], instruction: str) -> None:
    primitive(vector_t, vector_t, vector_t, name=symbol)(lambda builder, a, b: getattr(builder, instruction)(a, b))


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@primitive(vector_t, vector_t, vector_t, vector_t)
def multiply_add(builder: Builder, a: Value, b: Value, c: Value) -> Value:
    """`a * b + c`, with one rounding on a processor that can."""
    return call(builder, f"llvm.fmuladd.v{LANES}f32", VECTOR, a, b, c)


@primitive(vector_t, vector_t, vector_t, vector_t, vector_t)
def if_less(builder: Builder, a: Value, b: Value, then: Value, otherwise: Value) -> Value:
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


@primitive(int_t, vector_t, vector_t)
def lanes_at_least(builder: Builder, a: Value, b: Value) -> Value:
    """An integer whose bit i says whether `a >= b` in lane i."""
    return builder.zext(builder.bitcast(builder.fcmp_ordered(">=", a, b), ir.IntType(LANES)), I64)


@primitive(vector_t, int_t, vector_t, vector_t)
def if_bit(builder: Builder, bits: Value, then: Value, otherwise: Value) -> Value:
    """Lane i is chosen by bit i."""
    chosen = builder.bitcast(builder.trunc(bits, ir.IntType(LANES)), ir.VectorType(ir.IntType(1), LANES))
    return builder.select(chosen, then, otherwise)


@primitive(vector_t, vector_t, vector_t)
def larger(builder: Builder, a: Value, b: Value) -> Value:
    return if_less(builder, a, b, b, a)


@primitive(vector_t, vector_t, vector_t)
def smaller(builder: Builder, a: Value, b: Value) -> Value:
    return if_less(builder, b, a, b, a)


def _reduce(builder: Builder, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    distance = LANES
    while distance := distance // 2:
        partners = WORDS([lane ^ distance for lane in range(LANES)])
        vector = combine(vector, builder.shuffle_vector(vector, vector, partners))
    return builder.extract_element(vector, I32(0))


@primitive(float_t, vector_t)
def lane_sum(builder: Builder, vector: Value) -> Value:
    return _reduce(builder, vector, builder.fadd)


@primitive(float_t, vector_t)
def lane_max(builder: Builder, vector: Value) -> Value:
    return _reduce(builder, vector, lambda a, b: larger(builder, a, b))


@primitive(float_t, vector_t)
def lane_min(builder: Builder, vector: Value) -> Value:
    return _reduce(builder, vector, lambda a, b: smaller(builder, a, b))


@primitive(vector_t, vector_t)
def exp(builder: Builder, x: Value) -> Value:
    """e^x = 2^n e^r, where r is small enough for a short series. It gives 0 below -87, and caps x at 88."""

    def constant(value: float) -> Value:
        return VECTOR([value] * LANES)

    capped = smaller(builder, x, constant(88.0))
    # Adding 1.5 * 2^23 rounds to an integer and leaves it, with the exponent's bias, in the low bits.
    rounder = constant(1.5 * 2**23 + 127)
    rounded = multiply_add(builder, capped, constant(1.4426950408889634), rounder)
    n = builder.fsub(rounded, rounder)
    # ln 2 is split in two parts, so that the product with the first is exact.
    r = multiply_add(builder, n, constant(-0.693359375), capped)
    r = multiply_add(builder, n, constant(2.1219444005469057e-4), r)
    series = constant(1 / 5040)
    for factorial in (720, 120, 24, 6, 2, 1, 1):
        series = multiply_add(builder, series, r, constant(1 / factorial))
    power = builder.bitcast(builder.shl(builder.bitcast(rounded, WORDS), WORDS([23] * LANES)), VECTOR)
    return if_less(builder, x, constant(-87.0), constant(0.0), builder.fmul(series, power))


@primitive(int_t, ints_t, int_t, int_t)
def fetch_add(builder: Builder, counters: Value, index: Value, amount: Value) -> Value:
    return builder.atomic_rmw("add", builder.gep(counters, [index]), amount, "acq_rel")


@primitive(int_t, ints_t, int_t)
def load_acquire(builder: Builder, counters: Value, index: Value) -> Value:
    """Read a counter, and see everything that was written before it was raised."""
    return builder.load_atomic(builder.gep(counters, [index]), "acquire", 8)


@primitive(void_t)
def spin_pause(builder: Builder) -> None:
    """Leave the core's resources to its other hardware thread for a moment."""
    if X86:
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@primitive(void_t)
def short_sleep(builder: Builder) -> None:
    call(builder, "usleep", I32, I32(20))


@kernel
def wait_for(counters: Ints, index: int, least: int) -> None:
    spins = 0
    while load_acquire(counters, index) < least:
        spins += 1
        if spins < SPINS:
            spin_pause()
        else:
            short_sleep()


@primitive(void_t, int_t, int_t, int_t)
def copy_bytes(builder: Builder, target: Value, source: Value, size: Value) -> None:
    cgutils.raw_memcpy(builder, *(builder.inttoptr(at, I8.as_pointer()) for at in (target, source)), size, 1)
