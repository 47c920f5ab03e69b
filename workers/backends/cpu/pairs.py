"""Computing in bfloat16: two values in each 32-bit word, and products that are summed in float32.

`vdpbf16ps` defines it. For each word, that instruction adds the product of the upper halves to a sum and then the
product of the lower halves, rounds to nearest even each time, and treats subnormal numbers as zero. Two multiply-adds
in that order give the same bits, as long as `flush_subnormals` is in force.
"""

from llvmlite import ir
from numba.core import cgutils

from workers.backends.cpu import simd
from workers.backends.cpu.simd import (
    F32,
    I8,
    I32,
    VECTOR,
    WORDS,
    Builder,
    Floats,
    Value,
    Vector,
    float_t,
    floats_t,
    int_t,
    kernel,
    store,
    vector_t,
    void_t,
)
from workers.backends.cpu.target import FUSES, LANES, MULTIPLIES_PAIRS, X86

_I16 = ir.IntType(16)
_FLUSH_BITS = 0x8040
"""The bits of x86's MXCSR register that turn subnormal inputs and results into zero."""


class _Bfloat16(ir.Type):  # type: ignore[misc]
    """LLVM has this type, but llvmlite has no class for it."""

    def _to_string(self) -> str:
        return "bfloat"


_HALVES = ir.VectorType(_Bfloat16(), 2 * LANES)
_DOUBLES = ir.VectorType(ir.DoubleType(), LANES)


def multiply_add(builder: Builder, a: Value, b: Value, total: Value) -> Value:
    """Emit `vdpbf16ps`."""
    operands = (builder.bitcast(words, _HALVES) for words in (a, b))
    return simd.call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", VECTOR, total, *operands)


def multiply_add_half(builder: Builder, a: Value, b: Value, total: Value) -> Value:
    """Emit one of its two multiply-adds, for halves that are given as float32."""
    if FUSES:
        return simd.multiply_add(builder, a, b, total)
    # As a float32, the product could become zero or infinite before it is added. As a float64 it is exact.
    a, b, total = (builder.fpext(vector, _DOUBLES) for vector in (a, b, total))
    return builder.fptrunc(builder.fadd(builder.fmul(a, b), total), VECTOR)


def upper_mask(builder: Builder) -> Value:
    """The mask is hidden from the compiler, which would otherwise use a blend that slows a Zen 2 core by a quarter."""
    word = simd.opaque(builder, I32(-1 << 16))
    return builder.bitcast(simd.splat(builder, builder.bitcast(word, F32)), WORDS)


def upper(builder: Builder, words: Value, mask: Value) -> Value:
    """The upper halves as float32. A bfloat16 is the top of a float32, so this only clears the rest."""
    return builder.bitcast(builder.and_(builder.bitcast(words, WORDS), mask), VECTOR)


def lower(builder: Builder, words: Value) -> Value:
    return builder.bitcast(builder.shl(builder.bitcast(words, WORDS), WORDS([16] * LANES)), VECTOR)


@simd.primitive(float_t, float_t, int_t)
def half_of(builder: Builder, word: Value, index: Value) -> Value:
    """Half 0 or 1 of a word, as a float32."""
    moved = builder.lshr(builder.bitcast(word, I32), builder.mul(builder.trunc(index, I32), I32(16)))
    return builder.bitcast(builder.shl(moved, I32(16)), F32)


def _rounded(builder: Builder, bits: Value, halves: ir.Type) -> Value:
    """Round float32 bits to the nearest bfloat16, or the even one of two."""
    kind = bits.type  # Called with one number, a vector type gives that number in every lane.
    odd = builder.and_(builder.lshr(bits, kind(16)), kind(1))
    return builder.trunc(builder.lshr(builder.add(builder.add(bits, kind(0x7FFF)), odd), kind(16)), halves)


def _store_at_half(builder: Builder, pointer: Value, index: Value, halves: Value) -> None:
    place = builder.gep(builder.bitcast(pointer, _I16.as_pointer()), [index])
    builder.store(halves, builder.bitcast(place, halves.type.as_pointer()), align=2)


@simd.primitive(void_t, floats_t, int_t, vector_t)
def store_halves(builder: Builder, pointer: Value, index: Value, vector: Value) -> None:
    if MULTIPLIES_PAIRS:
        halves = simd.call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(_Bfloat16(), LANES), vector)
    else:
        halves = _rounded(builder, builder.bitcast(vector, WORDS), ir.VectorType(_I16, LANES))
    _store_at_half(builder, pointer, index, halves)


@simd.primitive(void_t, floats_t, int_t, float_t)
def store_half(builder: Builder, pointer: Value, index: Value, value: Value) -> None:
    _store_at_half(builder, pointer, index, _rounded(builder, builder.bitcast(value, I32), _I16))


@kernel
def put(target: Floats, index: int, vector: Vector, per_word: int) -> None:
    """Store values from number `index` on, in an array whose words hold `per_word` of them."""
    if per_word == 1:
        store(target, index, vector)
    else:
        store_halves(target, index, vector)


@kernel
def put_one(target: Floats, index: int, value: float, per_word: int) -> None:
    if per_word == 1:
        target[index] = value
    else:
        store_half(target, index, value)


def _transfer_mode(builder: Builder, instruction: str, mode: Value) -> Value:
    slot = cgutils.alloca_once_value(builder, mode)
    if X86:
        simd.call(builder, f"llvm.x86.sse.{instruction}", ir.VoidType(), builder.bitcast(slot, I8.as_pointer()))
    return builder.load(slot)


@simd.primitive(int_t)
def flush_subnormals(builder: Builder) -> Value:
    """Make this thread treat subnormal numbers as zero, on x86. Returns what `restore_mode` needs to undo that."""
    before = _transfer_mode(builder, "stmxcsr", I32(0))
    _transfer_mode(builder, "ldmxcsr", builder.or_(before, I32(_FLUSH_BITS)))
    return builder.zext(before, simd.I64)


@simd.primitive(void_t, int_t)
def restore_mode(builder: Builder, mode: Value) -> None:
    _transfer_mode(builder, "ldmxcsr", builder.trunc(mode, I32))
