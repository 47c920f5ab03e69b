"""Writes rows as JSON Lines that `datasets` can load.

That library takes the columns and their types from a file's first 10 MiB, and fails on a later row that has more. So
the rows wait in a temporary file until all have been seen, and the first row gets a blank for whatever the start lacks.
"""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import orjson

HEAD_BYTES = 10 * 2**20

Field = tuple[tuple[str | None, ...], type]
"""The path to a value, in which `None` stands for a list's items, and the value's type."""

_LINE_BREAKS = {letter.encode(): b"\\u%04x" % ord(letter) for letter in "\x85\u2028\u2029"}
"""Python's `splitlines` also breaks lines at these characters."""


def write(rows: Iterable[dict[str, Any]], output: BinaryIO) -> int:
    """Returns the number of rows."""
    head: set[Field] = set()
    later: set[Field] = set()
    count = 0
    with tempfile.TemporaryFile() as spool:
        for row in rows:
            (head if spool.tell() < HEAD_BYTES else later).update(_fields(row, ()))
            spool.write(line(row))
            count += 1
        spool.seek(0)
        if later - head:
            first = orjson.loads(spool.readline())
            # Blanks lengthen the first row and may push others out of the start, so that row has to show every field.
            for path, kind in sorted((head | later) - set(_fields(first, ())), key=str):
                first = _with_blank(first, path, kind)
            output.write(line(first))
        shutil.copyfileobj(spool, output)
    return count


def line(row: dict[str, Any]) -> bytes:
    text = orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE)
    for raw, escaped in () if text.isascii() else _LINE_BREAKS.items():
        text = text.replace(raw, escaped)
    return text


def _fields(value: object, path: tuple[str | None, ...]) -> Iterator[Field]:
    if isinstance(value, dict):
        for name, part in value.items():
            yield from _fields(part, (*path, name))
    elif isinstance(value, list):
        for part in value if value and isinstance(value[0], dict) else value[:1]:
            yield from _fields(part, (*path, None))
    elif value is not None:
        yield path, type(value)


def _with_blank(value: Any, path: tuple[str | None, ...], kind: type, name: str | None = None) -> Any:
    """An empty object stands for any list or object: `datasets` takes it for JSON of no fixed shape."""
    if not path:
        if name == "stop_reason":  # It is a token's id or a text, and a column of text can take both.
            return "" if value is None else str(value)
        return kind() if value is None else value
    if not value:
        return {}
    if path[0] is None:
        return [_with_blank(part, path[1:], kind) for part in value]
    return value | {path[0]: _with_blank(value.get(path[0]), path[1:], kind, path[0])}
