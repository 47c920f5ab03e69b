"""Qwen3-Coder's and Qwen3.5's calls. A string is written bare there, so only the tool's schema tells a value's type."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from pydantic_core import from_json

from orchestrator.text.formats import Schema, json_text

_PARAMETER_TAG = re.compile(r"(<\s*parameter\s*=|<\s*/\s*parameter\s*>)", re.ASCII)
_PYTHON_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}
"""Qwen's templates show the model its earlier values as `True` and `None`."""
_TYPES: dict[str, tuple[type, ...]] = {
    "null": (type(None),),
    "boolean": (bool,),
    "integer": (int,),
    "number": (int, float),
    "object": (dict,),
    "array": (list,),
    "string": (str,),
}
_TYPE_NAMES = {
    "integer": ("int", "uint", "long", "short", "unsigned"),
    "number": ("num", "float", "double"),
    "boolean": ("bool",),
    "object": ("obj", "dict"),
    "array": ("arr", "list", "sequence"),
    "null": ("null",),
}
"""Data sets of tools name types as programming languages do. Any other name means a string."""
_MAX_ALTERNATIVES = 1000


def read_arguments(text: str, schema: Schema) -> str:
    """Return a function's parameters as a JSON object. As in vLLM, any next tag ends a value."""
    arguments, (_, *pieces) = {}, _PARAMETER_TAG.split(text)
    listed: Schema = {}
    for form in alternatives(schema, schema):
        listed = properties(form) | listed
    for tag, piece in zip(pieces[::2], pieces[1::2], strict=True):
        name, is_named, value = piece.partition(">")
        if is_named and tag.endswith("="):
            forms = list(alternatives(listed.get(name.strip(), schema.get("additionalProperties")), schema))
            arguments[name.strip()] = _typed(value.removeprefix("\n").removesuffix("\n"), forms)
    return json_text(arguments)


def properties(schema: Schema) -> Schema:
    return schema["properties"] if isinstance(schema.get("properties"), dict) else {}


def alternatives(schema: object, root: Schema) -> Iterator[Schema]:
    """Follow references and unions down to schemas that each have one `type`."""
    waiting = [schema]
    for _ in range(_MAX_ALTERNATIVES):  # A reference may lead back to itself.
        if not waiting:
            return
        one = waiting.pop()
        form = dict(one) if isinstance(one, dict) else {}
        union = next((key for key in ("anyOf", "oneOf", "allOf") if isinstance(form.get(key), list)), None)
        listed = [form["const"]] if "const" in form else form.get("enum")
        if isinstance(form.get("$ref"), str):
            waiting.append(_referred(form.pop("$ref"), root) | form)
        elif union and (union != "allOf" or len(form[union]) == 1 or "type" not in form):
            parts = form.pop(union)
            rest = form | {"allOf": parts} if union == "allOf" and len(parts) > 1 else form
            found = [rest | part for part in parts if isinstance(part, dict)]
            waiting += [part for part in reversed(found) if "allOf" not in rest or "type" in part]
        elif isinstance(form.get("type"), list):
            waiting += [form | {"type": name} for name in form["type"]]
        elif "type" not in form and isinstance(listed, list):
            waiting += [
                form | {"type": name} for name, kinds in _TYPES.items() if any(type(v) in kinds for v in listed)
            ]
        else:
            name = str(form.get("type", "object" if "properties" in form else "array" if "items" in form else ""))
            known = (kind for kind, starts in _TYPE_NAMES.items() if name.strip().lower().startswith(starts))
            yield form | {"type": next(known, "string")}


def listed_values(form: Schema) -> list[Any] | None:
    """The values of `const` or `enum` that have the schema's type."""
    listed = [form["const"]] if "const" in form else form.get("enum")
    return [value for value in listed if type(value) in _TYPES[form["type"]]] if isinstance(listed, list) else None


def _referred(reference: str, root: Schema) -> Schema:
    found: Any = root
    with suppress(LookupError, TypeError, ValueError):
        for step in unquote(reference).split("/")[1:]:
            found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
        if isinstance(found, dict) and reference.startswith("#"):
            return found
    return {"$ref": reference}


def _typed(text: str, forms: list[Schema]) -> object:
    """A value that does not have its parameter's type is passed on, for the tool to judge."""
    names = {form["type"] for form in forms}
    if names <= {"string"} or any(text in (listed_values(form) or ()) for form in forms):
        return text
    word = text.strip().lower()
    if "string" in names and word == "none":
        return text
    with suppress(ValueError):
        value = from_json(_PYTHON_WORDS.get(word, text), allow_inf_nan=False)
        json.dumps(value, allow_nan=False)  # A number such as 1e999 is read as infinity.
        if any(type(value) in _TYPES[name] for name in names - {"string"}):
            return value
        if "boolean" in names and word in ("0", "1") and "string" not in names:
            return bool(value)
        return text if "string" in names else value
    with suppress(ValueError):
        return int(text) if "string" not in names else text
    return text
