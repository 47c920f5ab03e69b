"""A kernel's launch as plain data, which a device may compile, capture or interpret."""

from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from workers.backends.setup import ITEM_BYTES

_TYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "float64": "fp64"}
_TYPES |= {"int16": "i16", "int32": "i32", "int64": "i64"}
ALIGNMENT = 16
"""The compiler may assume that a pointer to floats is a multiple of this, and then moves 16 bytes at a time."""


def aligned(size: int) -> int:
    """Arrays that share a buffer each start a new line of the device's cache."""
    return size + -size % 256


def padded(size: int, least: int = 1) -> int:
    """Each side of a tile must be a power of two."""
    return max(int(triton.next_power_of_2(size)), least)


class Pointer(NamedTuple):
    address: int
    dtype: str

    def skip(self, items: int) -> "Pointer":
        return Pointer(self.address + items * ITEM_BYTES[self.dtype], self.dtype)


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, int, int]
    pointers: tuple[Pointer, ...]
    constants: dict[str, Any]
    warps: int = 4
    stages: int = 1
    registers: int | None = None
    """The most that a thread may use. Without it, the assembler may spill so that more programs fit at once."""

    @classmethod
    def gather(cls, source: Pointer, target: Pointer, size: int) -> "Launch":
        """In place of a kernel, it calls the device's `Exchange` with its `arguments`."""
        return cls(None, (1, 1, 1), (source, target), {"size": size})

    @property
    def is_gather(self) -> bool:
        return self.kernel is None

    @property
    def arguments(self) -> tuple[Any, ...]:
        """The pointers' addresses, and then the constants in the order in which the kernel takes them."""
        names = self.constants if self.is_gather else self.kernel.arg_names[len(self.pointers) :]
        return (*(pointer.address for pointer in self.pointers), *(self.constants[name] for name in names))

    @property
    def variant(self) -> tuple[Any, ...]:
        """Launches of one variant run the same compiled code."""
        types = tuple((pointer.dtype, _is_aligned(pointer)) for pointer in self.pointers)
        constants = tuple(sorted(self.constants.items()))
        return self.kernel.__name__, types, constants, self.warps, self.stages, self.registers

    def compile(self, capability: int) -> Any:
        """This needs no GPU. Triton keeps the result on disk."""
        names = self.kernel.arg_names
        signature = {name: "*" + _TYPES[pointer.dtype] for name, pointer in zip(names, self.pointers, strict=False)}
        signature |= dict.fromkeys(names[len(self.pointers) :], "constexpr")
        hints = {(at,): [["tt.divisibility", ALIGNMENT]] for at, one in enumerate(self.pointers) if _is_aligned(one)}
        options = {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}
        options["enable_fp_fusion"] = False
        source = ASTSource(self.kernel, signature, self.constants, hints)
        return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)


def _is_aligned(pointer: Pointer) -> bool:
    return "float" in pointer.dtype and pointer.address % ALIGNMENT == 0
