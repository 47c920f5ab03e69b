"""How the supported model families write a tool call and their reasoning."""

import json
import re
from contextlib import suppress
from typing import Literal, NamedTuple

from pydantic_core import from_json

CallFormat = Literal["hermes", "llama"]
"""`hermes` puts each call between tags, anywhere in the answer. `llama` begins the answer with one bare call."""

CALL_START, CALL_END = "<tool_call>", "</tool_call>"
THINK_START, THINK_END = "<think>", "</think>"
MARKERS = (CALL_START, CALL_END, THINK_START, THINK_END)
PYTHON_TAG = "<|python_tag|>"
"""Llama may write this special token before a call."""
ARGUMENTS_KEY: dict[CallFormat, str] = {"hermes": "arguments", "llama": "parameters"}

_DECODER = json.JSONDecoder()
_SEPARATOR = re.compile(r"\s*[:,]?\s*")


class Call(NamedTuple):
    name: str
    arguments: str
    """A JSON object, exactly as the model wrote it."""


def read_call(text: str) -> tuple[Call, str] | None:
    """Return the call that `text` begins with and the text after it, or None if it begins with no well-formed one."""
    text = text.lstrip()
    with suppress(ValueError, RecursionError):
        _, end = _DECODER.raw_decode(text)
        # This parser also refuses NaN and unpaired surrogates, which a client could not read or send back.
        fields = from_json(text[:end], allow_inf_nan=False)
        if isinstance(fields, dict) and isinstance(name := fields.pop("name", None), str):
            key = next((key for key in ARGUMENTS_KEY.values() if key in fields), None)
            if not fields:
                return Call(name, "{}"), text[end:]
            if key and isinstance(fields[key], dict):
                return Call(name, _member_texts(text)[key]), text[end:]
    return None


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
