"""Rewrites a JSON schema as one that llguidance compiles, and whose outputs all follow the original.

A rewrite may leave out valid outputs, such as an object without its tag. It adds none, unless the schema is `lenient`.
"""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import combinations, count, filterfalse
from typing import Any
from urllib.parse import unquote

from llguidance import LLMatcher

from orchestrator.text.number_bounds import EXACT_INTEGERS, list_multiples, narrow_bounds

Schema = dict[str, Any]

_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_SUBSCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_ANNOTATIONS = {"title", "description", "default", "examples", "discriminator", "deprecated"}
_LARGEST_DIVISOR = 100_000
"""llguidance searches all remainders without a limit, so a single mask could take minutes."""
_SHORT_ESCAPES = 'nrbtf"\\'
_DICTATING = ("const", "enum", "required", "propertyNames")
_LONG_ESCAPE = re.compile(r"\\u00[01]|\x7f")
_CLASS = re.compile(r"\\.|(?P<whole>\[\^?\]?(?:\\.|\[:\w+:\]|[^\]\\])*\])", re.DOTALL)
_CONTROL = re.compile(r"[\0-\x07\x0b\x0e-\x1f\x7f]|\\(?:[av]|(?:x|u00|U0{6})(?:[01].|7[fF])|[xuU]\{)")
"""It finds where a pattern may name a character that JSON can write only with a long escape."""

_FREE_FORMATS = ("path", "file-path", "directory-path", "binary", "password")
_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_REAL_DAY = rf"^(([1-9]\d\d\d|0[1-9]\d\d|00[1-9]\d|000[1-9])-(02-([01]|2[0-8])|0[13-9]|1)|{_LEAP_YEAR}-02-29)"
_FORMATS = {
    "date": ("date", _REAL_DAY),
    "date-time": ("date-time", _REAL_DAY + r"[^:]*:\d\d:[0-5]"),
    "time": ("time", r"^\d\d:\d\d:[0-5]"),
    **{f"uuid{version}": ("uuid", f"^.{{14}}{version}.{{4}}[89abAB]") for version in range(1, 9)},
}
"""Each is one of llguidance's formats, with a pattern for what that overlooks, such as 29 February in most years."""
_DECIMAL_START = r"^(?!^[-+.]*$)"
_DECIMAL_LENGTH = re.compile(r"\(\?=(\[\\d\.\]\{1,\d+\}0\*\$)\)")
"""These are the lookaheads in the pattern that Pydantic 2.12 writes for a `Decimal`."""


def enforceable(root: Schema) -> Schema:
    """Change `root` in place. Raises `ValueError` for what llguidance would accept and then break."""
    options = root.setdefault("x-guidance", {})
    if not isinstance(options, dict):
        raise ValueError("x-guidance must be an object")
    # With long escapes, the further key "\u0061" could replace the value of the property "a".
    if any(map(_needs_long_escape, _subschemas(root))):
        close_objects(root)
    elif not options.get("json_allow_general_unicode_escapes"):
        options.setdefault("json_allowed_escapes", _SHORT_ESCAPES)
    for schema in _subschemas(root):
        _list_keys(schema, root)
        _require_tags(schema, root)
    for schema in _subschemas(root):
        _drop_idle_keywords(schema)
        _refuse_rounded([schema.get("const"), schema.get("enum")])
        narrow_bounds(schema)
        list_multiples(schema)
        _restate_text(schema)
        _restate_classes(schema)
        if options.get("lenient"):
            _drop_unsupported(schema)
        else:
            _refuse_unsupported(schema)
    return root


def close_objects(root: Schema) -> None:
    """Forbid further properties wherever a schema lists some and is silent about others."""
    for schema in _subschemas(root):
        if "properties" in schema or "patternProperties" in schema:
            schema.setdefault("additionalProperties", False)


def plain_patterns(pattern: str) -> list[str]:
    """Restate a `Decimal`'s pattern as several without lookahead, which must all match. Any other stays as it is."""
    if not pattern.startswith(_DECIMAL_START):
        return [pattern]
    # Pydantic leaves one branch open at its end, so any number of digits would match, and then fail to validate.
    digits = _DECIMAL_LENGTH.sub("", pattern.removeprefix(_DECIMAL_START)).replace("$", "")
    lengths = [f"^[+-]?0*{length}" for length in _DECIMAL_LENGTH.findall(pattern)]
    return [f"^{digits}$", r"^[+-]?(\d+\.?\d*|\.\d+)$", *lengths]


def _subschemas(root: Schema) -> list[Schema]:
    parts: list[object] = [root]
    found: dict[int, Schema] = {}
    for part in parts:
        if isinstance(part, list):
            parts += part
        elif isinstance(part, dict) and id(part) not in found:
            found[id(part)] = part
            parts += [_target(part, root), *(part[name] for name in _SUBSCHEMAS if name in part)]
            parts += [list(part[name].values()) for name in _SCHEMAS_BY_NAME if isinstance(part.get(name), dict)]
    return list(found.values())


def _needs_long_escape(schema: Schema) -> bool:
    properties = schema.get("properties")
    dictated = [list(properties) if isinstance(properties, dict) else [], *map(schema.get, _DICTATING)]
    if _LONG_ESCAPE.search(json.dumps(dictated, ensure_ascii=False).replace("\\\\", "")):
        return True
    # llguidance leaves out a pattern's literal that it cannot write. A range or a negation merely loses a member.
    keys = schema.get("patternProperties")
    patterns = [str(schema.get("pattern")), *(keys if isinstance(keys, dict) else ())]
    parts = (_CLASS.sub(lambda one: "" if re.match(r"\[(\^|.+-.+\])", one[0]) else one[0], text) for text in patterns)
    return any(_CONTROL.search(part.replace("\\\\", "")) for part in parts)


def _target(schema: Schema, root: Schema) -> object:
    """Follow a `$ref` that is a JSON pointer. Any other kind gives `None`."""
    if not (isinstance(pointer := schema.get("$ref"), str) and pointer.startswith("#/")):
        return None
    found: Any = root
    try:
        for step in unquote(pointer).split("/")[1:]:
            found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return found


def _branches(schema: object, root: Schema, outer: tuple[int, ...] = ()) -> Iterator[Schema]:
    """Look through bare references and unions. Whatever is not understood comes out as a schema that allows all."""
    if not isinstance(schema, dict) or id(schema) in outer:
        yield {}
        return
    match list(schema.keys() - _ANNOTATIONS):
        case ["$ref"]:
            yield from _branches(_target(schema, root), root, (*outer, id(schema)))
        case ["oneOf"] if isinstance(schema["oneOf"], list):
            for branch in schema["oneOf"]:
                yield from _branches(branch, root, (*outer, id(schema)))
        case _:
            yield schema


def _values(schema: object, root: Schema) -> list[object] | None:
    """Return the values that a schema lists, if it allows no others."""
    match list(_branches(schema, root)):
        case [{"const": value}]:
            return [value]
        case [{"enum": list(values)}]:
            return values
    return None


def _require_tags(schema: Schema, root: Schema) -> None:
    """Make an `anyOf` of a `oneOf` of tagged objects. A tag may have a default, but only writing it picks a branch."""
    if "oneOf" not in schema or "anyOf" in schema or not isinstance(root.get("$defs", {}), dict):
        return
    branches = list(_branches({"oneOf": schema["oneOf"]}, root))
    listed = []
    for branch in branches:
        properties, required = branch.get("properties"), branch.get("required", [])
        if not (branch.get("type") == "object" and isinstance(properties, dict) and isinstance(required, list)):
            return
        found = {name: _values(properties[name], root) for name in sorted(properties, key=required.__contains__)[::-1]}
        listed.append({name: values for name, values in found.items() if values})
    match schema:
        case {"discriminator": {"propertyName": str(name)}}:
            tags = [{name: None} if name in one else {} for one in listed]
        case _:
            tags = [{} for _ in listed]
    for (one, own_tags), (other, other_tags) in combinations(zip(listed, tags, strict=True), 2):
        differing = (name for name in (*own_tags, *one) if name in other and not any(map(other[name].count, one[name])))
        if (tag := next(differing, None)) is None:
            return
        own_tags[tag] = other_tags[tag] = None
    # Each branch is copied to a definition, since other places may use the original, and it may contain this union.
    definitions, references = root.setdefault("$defs", {}), []
    for branch, names in zip(branches, tags, strict=True):
        required = branch.get("required", [])
        name = next(filterfalse(definitions.__contains__, map("tagged-{}".format, count(len(definitions)))))
        definitions[name] = branch | {"required": required + [tag for tag in names if tag not in required]}
        references.append({"$ref": f"#/$defs/{name}"})
    del schema["oneOf"]
    schema["anyOf"] = references


def _list_keys(schema: Schema, root: Schema) -> None:
    """Restate `propertyNames` as it is written for a mapping whose keys are an enum, or text of a bounded length."""
    if "propertyNames" not in schema or schema.keys() & {"properties", "patternProperties"}:
        return
    names, value = schema["propertyNames"], schema.get("additionalProperties", {})
    if not isinstance(names, dict):
        return
    keywords, keys = names.keys() - _ANNOTATIONS - {"type"}, _values(names, root)
    if keys and len(keywords) == 1:
        schema["properties"] = {key: value for key in keys if isinstance(key, str)}
    elif keywords == {"pattern"} and isinstance(names["pattern"], str):
        schema["patternProperties"] = {names["pattern"]: value}
    elif keywords <= {"minLength", "maxLength"}:
        schema["patternProperties"] = {rf"^[\s\S]{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$": value}
    else:
        return
    del schema["propertyNames"]
    schema["additionalProperties"] = False


def _drop_idle_keywords(schema: Schema) -> None:
    """These ask for nothing, yet llguidance would refuse the schema or overlook another keyword."""
    idle = {
        "discriminator": True,
        "deprecated": True,
        "uniqueItems": schema.get("uniqueItems") is False,
        "additionalItems": not isinstance(schema.get("items"), list),
        "format": schema.get("format") in _FREE_FORMATS,
    }
    for name in schema.keys() & idle:
        if idle[name]:
            del schema[name]


def _refuse_rounded(values: list[object]) -> None:
    for value in values:
        if isinstance(value, list | dict):
            values += value.values() if isinstance(value, dict) else value
        elif isinstance(value, int | float) and _as_written(value) != value:
            raise ValueError(f"{value!r:.60} in const or enum has too many digits to be enforced; write it as a string")


def _as_written(number: float) -> object:
    if isinstance(number, int):
        return number if abs(number) <= EXACT_INTEGERS else None
    # Giving an option makes llguidance parse the text and write it again.
    grammar = LLMatcher.grammar_from_json_schema(json.dumps({"const": number}), {"lenient": False})
    read = json.loads(grammar)["grammars"][0]["json_schema"]["const"]
    return int(Decimal(repr(read))) if abs(read) > EXACT_INTEGERS else read  # It writes no exponent.


def _restate_text(schema: Schema) -> None:
    patterns = []
    if not isinstance(schema.get("allOf", []), list):
        return
    if isinstance(name := schema.get("format"), str) and name in _FORMATS:
        schema["format"], pattern = _FORMATS[name]
        patterns.append(pattern)
    if isinstance(given := schema.get("pattern"), str):
        schema["pattern"], *others = plain_patterns(given)
        patterns += others
    if patterns:
        schema["allOf"] = [*schema.get("allOf", []), *({"pattern": pattern} for pattern in patterns)]


def _restate_classes(schema: Schema) -> None:
    """llguidance adds the quote and the backslash to a class that has all control characters, so one is taken out."""

    def restated(found: re.Match[str]) -> str:
        whole = found["whole"]
        return rf"[{whole}&&[^\x00]]" if whole and (whole[1] == "^" or _CONTROL.search(whole)) else found[0]

    if isinstance(schema.get("pattern"), str):
        schema["pattern"] = _CLASS.sub(restated, schema["pattern"])
    if isinstance(keys := schema.get("patternProperties"), dict):
        schema["patternProperties"] = {_CLASS.sub(restated, pattern): value for pattern, value in keys.items()}


def _drop_unsupported(schema: Schema) -> None:
    """A lenient llguidance passes over an unknown keyword, but not over a known one with a value that it refuses."""
    for name in schema.keys() & {"pattern", "multipleOf"}:
        is_large = name == "multipleOf" and _has_large_divisor(schema)
        if is_large or LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema({name: schema[name]})):
            del schema[name]


def _has_large_divisor(schema: Schema) -> bool:
    if type(divisor := schema.get("multipleOf")) not in (int, float):
        return False
    digits = int(format(Decimal(repr(divisor)).normalize(), "f").replace(".", ""))
    # The search soon ends where a few zeros make a multiple, unless a bound is in the way.
    is_round = digits > 0 and 10**9 % digits == 0 and "maximum" not in schema and schema.get("minimum", 0) in (0, 1)
    return digits > _LARGEST_DIVISOR and not is_round


def _refuse_unsupported(schema: Schema) -> None:
    if _has_large_divisor(schema):
        raise ValueError(f"a multipleOf above {_LARGEST_DIVISOR}, without its decimal point, needs closer bounds")
    least, required = schema.get("minProperties"), schema.get("required", [])
    if isinstance(least, int) and isinstance(required, list) and least > len(set(map(str, required))) + 1:
        raise ValueError(
            "minProperties may exceed the number of required properties by one at most, as keys may repeat"
        )
