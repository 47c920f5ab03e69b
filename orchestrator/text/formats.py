"""How the supported model families write a tool call and their reasoning."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from pydantic_core import from_json

CallFormat = Literal["hermes", "llama", "xml"]
"""`hermes` has a call's JSON between tags, and `llama` has it bare. `xml` is Qwen3-Coder's, with a tag per argument."""
Schema = dict[str, Any]

CALL_START, CALL_END = "<tool_call>", "</tool_call>"
FUNCTION_START, FUNCTION_END = "<function=", "</function>"
THINK_START, THINK_END = "<think>", "</think>"
PYTHON_TAG = "<|python_tag|>"
"""Llama may write this special token before its calls."""
MARKERS = (CALL_START, CALL_END, THINK_START, THINK_END, PYTHON_TAG)
ARGUMENTS_KEY: dict[CallFormat, str] = {"hermes": "arguments", "llama": "parameters"}
CALL_SEPARATOR: dict[CallFormat, str] = {"hermes": "\n", "llama": "; ", "xml": "\n"}

_DECODER = json.JSONDecoder()
_SEPARATOR = re.compile(r"\s*[:,]?\s*")


class Call(NamedTuple):
    name: str
    arguments: str
    """A JSON object. If the model wrote JSON, this is exactly what it wrote."""


def json_text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def write_call(form: CallFormat, name: object, arguments: Mapping[str, Any] | str) -> str:
    """Write a call as the format's templates do. Malformed arguments are text, and stay as they are."""
    if form == "xml" and not isinstance(arguments, str):
        values = {key: value if isinstance(value, str) else json_text(value) for key, value in arguments.items()}
        arguments = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    text = arguments if isinstance(arguments, str) else json_text(arguments)
    if form == "xml":
        return f"{CALL_START}\n{FUNCTION_START}{name}>\n{text}{FUNCTION_END}\n{CALL_END}"
    call = f'{{"name": {json_text(name)}, "{ARGUMENTS_KEY[form]}": {text}}}'
    return call if form == "llama" else f"{CALL_START}\n{call}\n{CALL_END}"


def read_call(text: str, start: int = 0) -> tuple[Call, int] | None:
    """Return the JSON call at `start` and its end, or None if no well-formed one is there."""
    with suppress(ValueError, RecursionError):
        _, end = _DECODER.raw_decode(text, start)
        # This parser also refuses NaN and unpaired surrogates, which a client could not read or send back.
        fields = from_json(text[start:end], allow_inf_nan=False)
        if isinstance(fields, dict) and isinstance(name := fields.pop("name", None), str):
            key = next((key for key in ARGUMENTS_KEY.values() if key in fields), None)
            if not fields:
                return Call(name, "{}"), end
            if key and isinstance(fields[key], dict):
                return Call(name, _member_texts(text[start:end])[key]), end
    return None


def split_reasoning(content: str) -> tuple[str, str] | None:
    """Return the reasoning that a message's content begins with, which may be unfinished, and the answer after it."""
    if not content.lstrip().startswith(THINK_START):
        return None
    reasoning, _, answer = content.lstrip().removeprefix(THINK_START).partition(THINK_END)
    return reasoning, answer.lstrip("\n")


def _member_texts(text: str) -> dict[str, str]:
    """Map each key of the valid JSON object that `text` begins with to its value's text."""

    def next_item(position: int) -> int:
        separator = _SEPARATOR.match(text, position)
        return separator.end() if separator else position

    members, position = {}, next_item(1)
    while text[position] != "}":
        key, end = _DECODER.raw_decode(text, position)
        start = next_item(end)
        _, end = _DECODER.raw_decode(text, start)
        members[key], position = text[start:end], next_item(end)
    return members
