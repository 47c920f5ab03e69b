"""The fields that restrict what a sample may draw, in each server's spelling.

Only their shape and size are checked here. `orchestrator.text.grammars` compiles them.
"""

import json
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator

from orchestrator.errors import InvalidRequest

MAX_GRAMMAR_CHARACTERS = 2**18
MAX_BIASES = 1024
MAX_BIAS = 100

_KINDS = ("json", "json_object", "regex", "choice", "grammar")
_SWITCHES = ("json_object", "disable_any_whitespace", "disable_additional_properties")
_NAMES = {*_KINDS, *_SWITCHES, "whitespace_pattern"}
_BACK_END_CHOICES = ("disable_fallback", "_backend", "_backend_was_auto")
"""vLLM's clients send these along. They choose among grammar libraries, and Regatta has one."""

SPELLINGS = {
    # SGLang
    "json_schema": "json",
    "regex": "regex",
    "ebnf": "grammar",
    # FastDeploy, and older releases of vLLM
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
}
"""Fields that stand for one key of `structured_outputs`."""
GRAMMAR_FIELDS = ("structured_outputs", "response_format", *SPELLINGS)
CONSTRAINT_FIELDS = frozenset({*GRAMMAR_FIELDS, "logit_bias", "allowed_token_ids"})
_NEUTRAL: dict[str, object] = {"logit_bias": {}} | dict.fromkeys(SPELLINGS, "")


def asks_nothing(name: str, value: object) -> bool:
    if name == "response_format" and isinstance(value, dict):
        return value.get("type") == "text"
    return value is None or (isinstance(value, str | dict) and value == _NEUTRAL.get(name))


def grammar_field(fields: Mapping[str, Any]) -> str | None:
    """The name under which a request gives its structured output, if it has one."""
    given = [name for name in GRAMMAR_FIELDS if not asks_nothing(name, fields.get(name))]
    if len(given) > 1:
        raise InvalidRequest(f"{given[1]}: cannot be combined with {given[0]}; give one constraint", given[1])
    return given[0] if given else None


def respelled(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    """Turn any spelling of a structured output into `structured_outputs`. An error names the field that was given."""
    if fields.keys().isdisjoint(GRAMMAR_FIELDS):
        return fields
    others = {name: value for name, value in fields.items() if name not in GRAMMAR_FIELDS}
    if (name := grammar_field(fields)) is None:
        return others
    try:
        value = {SPELLINGS[name]: fields[name]} if name in SPELLINGS else fields[name]
        return others | {"structured_outputs": _structured(_from_format(value) if name == "response_format" else value)}
    except ValueError as error:
        raise InvalidRequest(f"{name}: {error}", name) from None


def _from_format(given: object) -> dict[str, Any]:
    if not isinstance(given, Mapping) or given.get("type") not in ("json_object", "json_schema"):
        raise ValueError('give an object whose type is "text", "json_object" or "json_schema"')
    if given["type"] == "json_object":
        return {"json_object": True}
    named = given.get("json_schema") or given  # SGLang also takes the schema beside the type.
    if not isinstance(named, Mapping) or named.get("schema") is None:
        raise ValueError("the type json_schema needs json_schema.schema")
    return {"json": named["schema"]}


def _structured(given: object) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise ValueError(f"give an object with one of {', '.join(_KINDS)}")
    found = {}
    for name, value in given.items():
        if value is None or name in _BACK_END_CHOICES or (name in _SWITCHES and value is False):
            continue
        if name not in _NAMES:
            raise ValueError(f"{str(name)[:60]!r} is not supported")
        found[name] = _option(name, value)
    if len(found.keys() & _KINDS) != 1:
        raise ValueError(f"give exactly one of {', '.join(_KINDS)}")
    return found


def _option(name: str, value: Any) -> Any:
    if name in _SWITCHES:
        if value is not True:
            raise ValueError(f"{name} must be true or false")
    elif name == "choice":
        if not isinstance(value, list) or not value or not all(isinstance(one, str) for one in value):
            raise ValueError("the choices must be a list of texts, and at least one")
        _check_text(" ".join(value))
    elif name == "json":
        return _schema_text(value)
    elif not isinstance(value, str) or not value:
        raise ValueError(f"the {name} must be text, and not empty")
    else:
        _check_text(value)
    return value


def _schema_text(schema: object) -> str:
    """A schema travels as text, which keeps the order of its properties. That order is also the output's."""
    if isinstance(schema, str):
        _check_text(schema)
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        text = json.dumps(parsed, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except RecursionError:
        raise ValueError("the schema is nested too deeply") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"the schema is not JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise ValueError("the schema must be a JSON object")
    _check_text(text)
    return text


def _check_text(text: str) -> None:
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise ValueError(f"it has {len(text)} characters, and a constraint may have {MAX_GRAMMAR_CHARACTERS}")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("it has an unpaired surrogate") from None


def _biases(given: object) -> dict[str, float]:
    """The ids are kept as text, as JSON has them."""
    if not isinstance(given, Mapping) or len(given) > MAX_BIASES:
        raise ValueError(f"give an object that maps at most {MAX_BIASES} token ids to numbers")
    found = {}
    for key, bias in given.items():
        if not (str(key).isdecimal() and len(str(key)) < 20):
            raise ValueError(f"{str(key)[:60]!r} is not a token id")
        if isinstance(bias, bool) or not isinstance(bias, int | float) or not -MAX_BIAS <= bias <= MAX_BIAS:
            raise ValueError(f"the bias of id {key} must be a number from -{MAX_BIAS} to {MAX_BIAS}")
        found[str(int(str(key)))] = float(bias)
    return found


StructuredOutputs = Annotated[dict[str, Any], BeforeValidator(_structured)]
"""vLLM's object of that name, without the keys that ask for nothing."""
LogitBias = Annotated[dict[str, float], BeforeValidator(_biases)]
