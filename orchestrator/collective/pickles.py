"""Reads prime-rl's pickled list of a layer's tensors as plain data. Nothing in it is imported or called."""

import pickletools
from typing import Annotated, Any

from pydantic import ConfigDict, Field, TypeAdapter

from orchestrator.collective.calls import Announced
from orchestrator.errors import InvalidCheckpoint

MAX_BYTES = 2**22
_VALUES = {"SHORT_BINUNICODE", "BINUNICODE", "BININT", "BININT1", "BININT2", "LONG1"}
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_NAMES = {"Size", "float32", "float16", "bfloat16"}
_Shape = Annotated[tuple[Annotated[int, Field(ge=0)], ...], Field(max_length=8)]
# An error must not quote its input, because lists that refer to each other can print as terabytes.
_TENSORS = TypeAdapter(
    Annotated[list[tuple[str, _Shape, int]], Field(min_length=1, fail_fast=True)],
    config=ConfigDict(hide_input_in_errors=True),
)


def read_layer(data: bytes) -> list[list[Announced]]:
    """Return the tensors of each broadcast, from `{dtype: [(name, torch.Size, number of values)]}`."""
    try:
        by_type = _plain(data)
        if not by_type.keys() <= _NAMES:
            raise ValueError("its keys are not types")
        lists = {dtype: _TENSORS.validate_python(tensors) for dtype, tensors in by_type.items()}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise InvalidCheckpoint(f"a layer's metadata is not a plain list of float tensors: {cause}") from None
    return [[(name, dtype, shape) for name, shape, _ in tensors] for dtype, tensors in lists.items()]


def _plain(data: bytes) -> Any:
    """A type becomes its name, and a `torch.Size` a tuple."""
    stack: list[Any] = []
    memo: list[Any] = []
    marks: list[int] = []

    def take(count: int | None) -> list[Any]:
        first = marks.pop() if count is None else len(stack) - count
        taken, stack[first:] = stack[first:], []
        return taken

    for opcode, value, _ in pickletools.genops(data):
        match name := opcode.name:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                marks.append(len(stack))
            case "MEMOIZE":
                memo.append(stack[-1])
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[int(value or 0)])
            case "EMPTY_LIST" | "EMPTY_DICT":
                stack.append([] if name == "EMPTY_LIST" else {})
            case "APPEND" | "APPENDS":
                items = take(1 if name == "APPEND" else None)
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = take(2 if name == "SETITEM" else None)
                stack[-1].update(zip(map(str.__str__, items[::2]), items[1::2], strict=True))
            case "STACK_GLOBAL":
                module, attribute = map(str.__str__, take(2))
                if module != "torch" or attribute not in _NAMES:
                    raise ValueError(f"it names {module}.{attribute}")
                stack.append(attribute)
            case "REDUCE" if stack[-2] == "Size":
                stack.append(take(2)[1][0])
            case _ if name == "TUPLE" or name in _TUPLES:
                stack.append(tuple(take(_TUPLES.get(name))))
            case _ if name in _VALUES:
                stack.append(value)
            case _:
                raise ValueError(f"it has the instruction {name}")
    return stack[-1]
