"""Writes rows as JSON Lines that `datasets` can load.

That library takes each column's type from a file's first 10 MiB, and fails on a later row that does not fit it. But if
a column's objects differ in their keys there, it takes the column for JSON of any shape. So the rows wait in a
temporary file until all have been seen, and the first row is made to differ in each column that needs it.
"""

import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import orjson

HEAD_BYTES = 9 * 2**20
"""Rows that begin before this are still within the first 10 MiB once the first row has grown."""

Field = tuple[str, ...]
"""The keys that lead to a value, and then the name of its type."""

_DATE = re.compile(r"\d{4}-\d\d-\d\d")
"""Text that begins like this may be read as a timestamp."""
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
            spool.write(_line(row))
            count += 1
        spool.seek(0)
        if late := later - head:
            text = spool.readline()
            # A row that fills the start has no other to differ from, and an empty object also stands for any shape.
            first, blank = orjson.loads(text), None if len(text) < HEAD_BYTES else dict[str, Any]()
            for column in {field[0] for field in late}:
                keys = {field[1] for field in late if field[0] == column}
                first[column] = _of_any_shape(first[column], keys, blank)
            output.write(_line(first))
        shutil.copyfileobj(spool, output)
    return count


def _line(row: dict[str, Any]) -> bytes:
    text = orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE)
    for raw, escaped in () if text.isascii() else _LINE_BREAKS.items():
        text = text.replace(raw, escaped)
    return text


def _fields(value: object, path: Field) -> Iterator[Field]:
    if isinstance(value, dict):
        for name, part in value.items():
            yield from _fields(part, (*path, name))
    elif isinstance(value, list):
        for part in value if value and isinstance(value[0], dict) else value[:1]:
            yield from _fields(part, path)
    elif value is not None:
        yield *path, "date" if isinstance(value, str) and _DATE.match(value) else type(value).__name__


def _of_any_shape(value: Any, late_keys: set[str], blank: object) -> Any:
    """An object gets the keys that only late rows have, or else the empty key. No value that it has is changed."""
    match value:
        case None:
            return ""
        case dict() if value:
            return value | dict.fromkeys(sorted(late_keys - value.keys()) or [""], blank)
        case [dict() as first, *others]:
            return [first | {"": None}, *others]
        case []:
            return {}
    return value
