"""Makes a large JSON document in pieces, so that no single call holds the GIL, or memory, for all of it."""

import gc
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

import numpy as np
import orjson
from more_itertools import mark_ends

from orchestrator.protocol.token_ids import TokenIds

PIECE_ITEMS = 8192
"""About how many numbers go into one piece."""

_OPTIONS = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_PASSTHROUGH_DATACLASS
_PLACEHOLDER = uuid.uuid4().hex
_QUOTED_PLACEHOLDER = f'"{_PLACEHOLDER}"'.encode()
_LINE_BREAKS = {letter.encode(): b"\\u%04x" % ord(letter) for letter in "\x85\u2028\u2029"}

Render = Callable[[slice], object]
"""Returns part of an array as something that orjson writes as one: a list, a NumPy array or a `Fragment`."""


@dataclass(frozen=True, slots=True)
class _LongArray:
    length: int
    starts: Sequence[int]
    """The first item of each piece."""
    render: Render


@dataclass(frozen=True, slots=True)
class _LongText:
    pieces: Callable[[], Iterator[bytes]]


def string(pieces: Callable[[], Iterator[bytes]]) -> object:
    """A JSON string for `encode`, which calls `pieces`. They must need no escaping."""
    return _LongText(pieces)


def array(length: int, render: Render, weight: int = 1) -> object:
    """A JSON array for `encode`, each of whose items holds `weight` numbers. A long one is rendered only then."""
    if length * weight <= PIECE_ITEMS:
        return render(slice(0, length))
    return _LongArray(length, range(0, length, max(PIECE_ITEMS // weight, 1)), render)


def ragged_array(weights: np.ndarray, render: Render) -> object:
    """The same as `array`, for items that each hold their own count of numbers."""
    if weights.sum() <= PIECE_ITEMS:
        return render(slice(0, len(weights)))
    pieces = weights.cumsum() // PIECE_ITEMS
    return _LongArray(len(weights), np.flatnonzero(np.diff(pieces, prepend=-1)).tolist(), render)


def encode(document: object) -> Iterator[bytes]:
    postponed: list[_LongArray | _LongText] = []

    def postpone(value: object) -> object:
        if isinstance(value, TokenIds):
            value = array(len(value), np.asarray(value).__getitem__)
            if not isinstance(value, _LongArray):
                return value
        if not isinstance(value, _LongArray | _LongText):
            raise TypeError
        postponed.append(value)
        return _PLACEHOLDER

    outline = orjson.dumps(document, postpone, _OPTIONS)
    if not postponed:
        yield outline
        return
    *before, last = outline.split(_QUOTED_PLACEHOLDER)
    for head, long in zip(before, postponed, strict=True):
        if isinstance(long, _LongText):
            yield from chain([head + b'"'], filter(None, long.pieces()), [b'"'])
            continue
        yield head + b"["
        for start, end in pairwise([*long.starts, long.length]):
            if start:
                yield b","
            for is_first, is_last, piece in mark_ends(encode(long.render(slice(start, end)))):
                yield piece[is_first : len(piece) - is_last]  # This drops the part's own brackets.
        yield b"]"
    yield last


def decode(text: bytes) -> Any:
    """Parse JSON without garbage collections, which would scan its many new lists again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return orjson.loads(text)
    finally:
        if was_enabled:
            gc.enable()


def escape_line_breaks(text: bytes) -> bytes:
    """Escape the characters that JSON allows, but at which `splitlines`, and so httpx, breaks a line."""
    for raw, escaped in () if text.isascii() else _LINE_BREAKS.items():
        text = text.replace(raw, escaped)
    return text
