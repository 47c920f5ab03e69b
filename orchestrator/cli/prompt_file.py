"""Reads the prompts of `regatta generate`. A file's suffix or `--format` says what it holds."""

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable
from pathlib import PurePath
from typing import Literal

import zstandard

from orchestrator.cli.prompt_tables import Row, Rows, read_columnar, read_csv, read_workbook, refusal
from orchestrator.client.prompts import is_gap, prompt_field
from orchestrator.errors import InvalidRequest

Format = Literal["text", "jsonl", "csv", "parquet", "arrow", "excel"]

FORMATS: dict[str, Format] = {
    ".txt": "text",
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), "excel"),
}
DECOMPRESS: dict[str, Callable[[bytes], bytes]] = {
    ".gz": gzip.decompress,
    ".bz2": bz2.decompress,
    ".xz": lzma.decompress,
    ".zst": lambda content: _unzstd(content),
}
_VISIBLE = re.compile(r"\S")
_FENCED = re.compile(r"(\s*)```\w* *([\r\n].*[\r\n]) *```\s*", re.S)
"""A file that was copied from Markdown with its code fences."""


def read_rows(content: bytes, name: str, form: Format | None = None, column: str | None = None) -> Rows:
    """Map each row's place, such as "line 3", to its fields. One is `column`, or else one of `PROMPT_FIELDS`."""
    try:
        rows = _read(content, PurePath(name.lower()), form, column)
        for place, row in rows.items():
            _check(row, place, column)
    except InvalidRequest as error:
        raise InvalidRequest(f"{name}{',' if error.field else ''} {error}") from None
    if not rows:
        raise InvalidRequest(f"{name} has no prompts")
    return rows


def _read(content: bytes, path: PurePath, form: Format | None, column: str | None) -> Rows:
    if path.suffix in DECOMPRESS:
        try:
            content, path = DECOMPRESS[path.suffix](content), PurePath(path.stem)
        except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
            raise InvalidRequest(f"cannot be decompressed: {error}") from None
    match form := form or FORMATS.get(path.suffix):
        case "text":
            lines = enumerate(_decode(content).split("\n"), 1)
            return {f"line {number}": {"prompt": line} for number, line in lines if line.strip()}
        case "jsonl":
            return _read_json(_decode(content))
        case "csv":
            return read_csv(_decode(content, newline=""), column, "\t" if path.suffix == ".tsv" else ",")
        case "parquet" | "arrow":
            return read_columnar(content, column, parquet=form == "parquet")
        case "excel":
            return read_workbook(content, column)
    raise InvalidRequest(f"has none of the suffixes {' '.join(FORMATS)}; say what it holds with --format")


def _unzstd(content: bytes) -> bytes:
    """Decompress frame by frame, because the library's readers take a file that was cut short for a whole one."""
    parts = []
    while content:
        frame = zstandard.ZstdDecompressor().decompressobj()
        parts.append(frame.decompress(content))
        if not frame.eof:
            raise EOFError("the file is cut short")
        content = frame.unused_data
    return b"".join(parts)


def _decode(content: bytes, newline: str | None = None) -> str:
    try:
        text = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content), newline=newline).read()
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise refusal(f"line {number}", f"not {error.encoding.upper()} text; save the file as UTF-8") from None
    if fenced := _FENCED.fullmatch(text):
        text = fenced[1] + fenced[2]
    return text.replace("\n\N{BYTE ORDER MARK}", "\n")  # Concatenated files each bring their own mark.


def _read_json(text: str) -> Rows:
    """Read a series of objects, or of arrays of objects. Each may take several lines."""
    rows, decoder, number, start, end = {}, json.JSONDecoder(), 1, 0, 0
    while found := _VISIBLE.search(text, end):
        number, start = number + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise refusal(f"line {number}", f"not valid JSON ({error}); --format names another format") from None
        items = enumerate(value, 1) if isinstance(value, list) else [(0, value)]
        for index, item in items:
            place = f"line {number}, item {index}" if index else f"line {number}"
            if not isinstance(item, dict) or place in rows:
                raise refusal(
                    place, 'a row must be an object such as {"prompt": "Hi"}, alone on its line or in an array'
                )
            rows[place] = item
    return rows


def _check(row: Row, place: str, column: str | None) -> None:
    if column is None:
        try:
            prompt_field(row)
        except InvalidRequest as error:
            raise refusal(place, f"{error}; --column names the one that holds the prompt") from None
    elif is_gap(row.get(column)):
        found = ", ".join(repr(name) for name in row if not is_gap(row[name])) or "no value"
        raise refusal(place, f"has no {column!r}; it has {found}")
