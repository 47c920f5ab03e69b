"""Reads prompts from tables: CSV, spreadsheets, Parquet and Arrow."""

import ast
import csv
import importlib
import io
import json
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from more_itertools import duplicates_everseen

from orchestrator.client.chats import SHAREGPT
from orchestrator.client.prompts import PROMPT_FIELDS, ROW_FIELDS
from orchestrator.errors import InvalidRequest
from orchestrator.protocol.constraints import CONSTRAINT_FIELDS, SPELLINGS
from orchestrator.protocol.foreign_fields import OTHER_SPELLINGS

Row = dict[str, Any]
Rows = dict[str, Row]
"""Maps the place of each row in its file, such as "line 3", to its fields."""
Record = tuple[str, list[Any]]
"""A place, and the cells that are there."""

_DELIMITERS = ",\t;|"
_MAX_TITLE_ROWS = 20
_FIELDS = ROW_FIELDS.union(OTHER_SPELLINGS) - (SPELLINGS.keys() - {"guided_choice"})
"""The cells of these columns are parsed. A schema, a regular expression or a grammar stays the text that it is."""
_TEXT_FIELDS = ("cache_salt", "logprobs_mode", "fallback_logprobs_mode", "session_id")
_COUNTS = ("n", "max_tokens", "min_tokens", "top_k", "seed")
_COLUMN_NAME = re.compile(r"[^\W\d][\w -]*")
_CHAT = re.compile(
    r"""\s*\[\s*\{\s*(["'](role|content|from|value)["']\s*:|["'].*?["']role["']\s*:\s*["'](system|user)["'])""", re.S
)
_LIST_OF_TEXTS = re.compile(r"""\s*\[\s*(["'].*["']\s*,?\s*)?\]\s*""", re.S)
_GAPS = ("", "na", "n/a", "nan", "null")
_THOUSANDS = re.compile(r"\d{1,3}[.,]\d{3}")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")


def refusal(place: str, reason: str) -> InvalidRequest:
    return InvalidRequest(f"{place}: {reason}", place)


def read_csv(text: str, column: str | None, usual_delimiter: str) -> Rows:
    """The delimiter is the one that makes the prompt's column appear first, and the usual one if several do."""
    headers = {}
    for delimiter in usual_delimiter + _DELIMITERS:
        top = list(islice(_filled(_records(text, delimiter=delimiter)), _MAX_TITLE_ROWS))
        if (start := _header_at(top, column)) is not None:
            headers[delimiter] = start, top[start][1]
    delimiter = min(headers, key=lambda delimiter: headers[delimiter][0], default=usual_delimiter)
    # A space that begins a prompt matters, unless the header shows that every delimiter is followed by one.
    spaced = bool(headers) and {name[:1] for name in headers[delimiter][1][1:]} == {" "}
    return _rows(_records(text, delimiter=delimiter, strict=bool(headers), skipinitialspace=spaced), column)


def read_workbook(content: bytes, column: str | None) -> Rows:
    """Read the one sheet that has the prompt's column."""
    calamine = _library("python_calamine")
    try:
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(content))
        grids = {name: book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in book.sheet_names}
    except (calamine.CalamineError, OSError, ValueError, OverflowError) as error:
        raise InvalidRequest(f"is not a readable workbook: {error}") from None
    sheets = {
        name: [(f"row {number}", list(map(_from_sheet, cells))) for number, cells in enumerate(grid, 1)]
        for name, grid in grids.items()
    }
    chosen = [name for name, records in sheets.items() if _header_at(records, column) is not None]
    if len(chosen) > 1:
        raise InvalidRequest(f"has prompts on several sheets ({', '.join(chosen)}); save one of them on its own")
    return _rows(sheets[chosen[0]] if chosen else next(iter(sheets.values()), []), column)


def read_columnar(content: bytes, column: str | None, *, parquet: bool) -> Rows:
    arrow = _library("pyarrow")
    try:
        source = arrow.BufferReader(content)
        if parquet:
            table = _library("pyarrow.parquet").ParquetFile(source).read(use_threads=False)
        else:  # Feather uses Arrow's file format, and the `datasets` package its stream format.
            table = (arrow.ipc.open_file if content.startswith(b"ARROW1") else arrow.ipc.open_stream)(source).read_all()
        table.validate(full=True)
        names = _names(table.column_names, "the header", column)
        read = (ROW_FIELDS | {column, SHAREGPT}) - {"prompt_token_ids"}
        columns = [
            [_from_arrow(cell, cells.type, name in read) for cell in cells.to_pylist(maps_as_pydicts="strict")]
            for name, cells in zip(names, table.columns, strict=True)
        ]
    except (arrow.ArrowException, OSError, ValueError, OverflowError, KeyError, RecursionError) as error:
        raise InvalidRequest(f"is not a readable {'Parquet' if parquet else 'Arrow'} file: {error}") from None
    rows = enumerate(zip(*columns, strict=True), 1)
    return {f"row {number}": _row(names, cells, f"row {number}", column) for number, cells in rows}


def _from_arrow(cell: Any, kind: Any, drops_nulls: bool) -> object:
    """Decode Arrow's JSON type at any depth.

    Arrow gives each struct in a column the keys of all the others, as nulls, which a template would write out.
    """
    if cell is not None and getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(cell)
    if isinstance(cell, dict):  # This is a map, which has one type for its items, or else a struct.
        return {
            name: _from_arrow(item, kind.item_type if hasattr(kind, "item_type") else kind[name].type, drops_nulls)
            for name, item in cell.items()
            if item is not None or not drops_nulls
        }
    if isinstance(cell, list) and ((inner := kind.value_type).num_fields or hasattr(inner, "extension_name")):
        return [_from_arrow(item, inner, drops_nulls) for item in cell]
    return cell


def _library(name: str) -> Any:
    """These packages are large and slow to import, so only a file that needs one loads it."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise InvalidRequest(f"needs the package {name}: install regatta-rl[tables]") from None


def _from_sheet(cell: object) -> object:
    """A spreadsheet stores every number as a float."""
    return int(cell) if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e15 else cell


def _records(text: str, **dialect: Any) -> Iterator[Record]:
    csv.field_size_limit(sys.maxsize)  # The default is less than a long prompt.
    reader = csv.reader(io.StringIO(text, newline=""), **dialect)
    number = 1
    try:
        for cells in reader:
            yield f"line {number}", cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise refusal(f"line {number}", f"not valid CSV ({error}); a quote inside a cell is written twice") from None


def _filled(records: Iterable[Record]) -> Iterator[Record]:
    return (record for record in records if any(str(cell).strip() for cell in record[1]))


def _key(name: object) -> str:
    return "_".join(str(name).lower().replace("-", " ").split())


def _header_at(records: Iterable[Record], column: str | None) -> int | None:
    """Find the header among the records that are not blank. A title may stand above it."""
    wanted, widest_names = {_key(column)} if column else {*PROMPT_FIELDS, SHAREGPT}, 0
    for index, (_, cells) in enumerate(islice(_filled(records), _MAX_TITLE_ROWS)):
        words = [word for cell in cells if (word := str(cell).strip())]
        if wanted.intersection(map(_key, words)):
            # Below a row of as many names, this is a row of data in which a cell happens to say "prompt".
            return None if widest_names >= max(len(words), 2) else index
        if all(map(_COLUMN_NAME.fullmatch, words)):
            widest_names = max(widest_names, len(words))
    return None


def _rows(records: Iterable[Record], column: str | None) -> Rows:
    records = list(_filled(records))
    if not records:
        return {}
    start = _header_at(records, column)
    place, header = records[start or 0]
    if start is None:
        wanted = repr(column) if column else " or ".join(PROMPT_FIELDS)
        advice = "--column names the one that holds the prompt, and --format text reads a file without a header"
        raise refusal(place, f"no column is named {wanted}, among {str(header)[:300]}; {advice}")
    names = _names(header, place, column)
    rows, is_fenced = {}, any(str(cells[0]).startswith("```") for _, cells in records[:start])
    for place, cells in records[start + 1 :]:
        if is_fenced and str(cells[0]).strip() == "```":
            raise refusal(place, "this ends a block of Markdown; keep only what is between the fences")
        if len(cells) < len(names) or any(str(cell).strip() for cell in cells[len(names) :]):
            advice = "put quotes around a cell that holds the delimiter or a line break"
            raise refusal(place, f"has {len(cells)} cells, and the header has {len(names)}; {advice}")
        if cells != header:  # Concatenated files each bring their own header.
            rows[place] = _row(names, cells, place, column)
    return rows


def _names(header: list[Any], place: str, column: str | None) -> list[str]:
    """Spell the columns that have a meaning here as the fields are spelt, so that `Max Tokens` is `max_tokens`."""
    # A data set may have a column such as `Response Format` of its own, so a constraint needs its exact name.
    known = (_FIELDS - CONSTRAINT_FIELDS) | {SHAREGPT}
    spellings = {name: name for name in known} | ({_key(column): column} if column else {})
    given = [str(cell).strip() for cell in header]
    names = [name if spellings.get(_key(name)) in given else spellings.get(_key(name), name) for name in given]
    if twice := next(duplicates_everseen(filter(None, names)), None):
        raise refusal(place, f"two columns are named {twice!r}")
    return names


def _row(names: list[str], cells: Iterable[Any], place: str, column: str | None) -> Row:
    row: Row = {}
    parsed = _FIELDS - set(PROMPT_FIELDS) | {column} if column else _FIELDS
    for number, (name, cell) in enumerate(zip(names, cells, strict=False), 1):
        if name in ((column,) if column else ("prompt", SHAREGPT)) and name not in ("messages", "prompt_token_ids"):
            row[name] = _prompt(cell, place, name)
        elif name in parsed and isinstance(cell, str):
            row[name] = _field(name, cell, place)
        elif name or cell != "":  # pandas writes its index in a column without a name.
            row[name or f"column {number}"] = cell
    return row


def _prompt(cell: object, place: str, name: str) -> object:
    if isinstance(cell, str):
        return _literal(cell.strip(), place, name) if _CHAT.match(cell) else cell if cell.strip() else None
    return str(cell) if type(cell) is int else cell


def _field(name: str, cell: str, place: str) -> object:
    """Read a sampling field, a chat or a list of ids from a cell that holds text."""
    if name in _TEXT_FIELDS or (name == "stop" and not _LIST_OF_TEXTS.fullmatch(cell)):
        return None if cell.lower() in _GAPS else cell
    if (word := cell.strip()).lower() in (*_GAPS, "none"):
        return None
    if name in _COUNTS and _THOUSANDS.fullmatch(word):
        raise refusal(place, f"{name}: {word} could mean two numbers; write only its digits")
    if _DECIMAL_COMMA.fullmatch(word):
        word = word.replace(",", ".")
    return _literal(word.lower() if word.isalpha() else word, place, name)


def _literal(cell: str, place: str, name: str) -> object:
    """Parse JSON, or a value exactly as Python prints it, which is what pandas writes into a CSV file."""
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        # Without the comparison, 1,2,3 would be a tuple and NumPy's ['a' 'b'] would be one text.
        if repr(value := ast.literal_eval(cell)).replace(" ", "") == cell.replace(" ", ""):
            return value
    raise refusal(place, f"{name}: cannot read {cell[:60]!r}; write it as in JSON, such as 0.7, true or [1, 2]")
