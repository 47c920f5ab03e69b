"""The Lark rules for a function's parameters in XML, such that `read_arguments` gives what fits the schema."""

import json
import re
from collections.abc import Iterator

from llguidance import regex_to_lark

from orchestrator.errors import InvalidRequest
from orchestrator.text.formats import Schema, json_text
from orchestrator.text.json_schema import plain_patterns
from orchestrator.text.xml_calls import alternatives, listed_values, properties

_END = json_text("\n</parameter>\n")
_ANY = "(?s:.*)"
_LOOKAROUND = re.compile(r"(?<!\\)\(\?<?[=!]")
_NOTES = {"type", "title", "description", "default", "examples", "deprecated", "$defs", "definitions", "x-guidance"}
_BEYOND_TAGS = {"format", "not", "if", "allOf", "anyOf", "oneOf", "$ref", "minProperties", "maxProperties"}
_BEYOND_TAGS |= {"propertyNames", "patternProperties", "dependentRequired", "dependentSchemas", "dependencies", "enum"}
"""The keywords that cannot be enforced on a bare string, or on the list of parameters."""
_OPENINGS = {"integer": r"[-0-9]", "number": r"[-0-9]", "object": r"\{", "array": r"\["}


def parameter_rules(rule: str, schema: Schema) -> list[str]:
    """Define `rule` as all of a function's parameters, in the schema's order. Functions may have lines in common."""
    forms = list(alternatives(schema, schema))
    if not forms or (len(forms) > 1 and _is_strict(schema) and "oneOf" in schema):
        raise InvalidRequest("tools: these parameters cannot be enforced in this model's calls", "tools")
    lines = [f"BARE: {_without_tags()}", f"{rule}: " + " | ".join(f"{rule}_{index}" for index in range(len(forms)))]
    for index, form in enumerate(forms):
        lines += _object_rules(f"{rule}_{index}", form, schema)
    return lines


def _object_rules(rule: str, form: Schema, root: Schema) -> Iterator[str]:
    _check(form, root)
    required = list(map(str, form["required"])) if isinstance(form.get("required"), list) else []
    others, steps = form.get("additionalProperties", True), []
    listed = properties(form) | {name: others for name in required if name not in properties(form)}
    for index, (name, value) in enumerate(listed.items()):
        if ">" in name or name != name.strip():
            raise InvalidRequest(f"tools: this model's calls cannot name the parameter {name[:200]!r}", "tools")
        yield from _value_rules(f"{rule}_{index}", value, root)
        steps.append(f"({json_text(f'<parameter={name}>' + chr(10))} {rule}_{index})" + "?" * (name not in required))
    if others is not False:
        yield from _value_rules(f"{rule}_other", others, root)
        names = " & ".join([r"/[^<>\s]+/", *(f"~{json_text(name)}" for name in listed)])
        yield f'{rule.upper()}_NAME: "<parameter=" ({names}) ">\\n"'
        steps.append(f"({rule.upper()}_NAME {rule}_other)*")
    yield f"{rule}: " + (" ".join(steps) or '""')


def _value_rules(rule: str, schema: object, root: Schema) -> Iterator[str]:
    forms = list(alternatives(schema, root))
    if isinstance(schema, dict) and all(form["type"] != "string" for form in forms):
        yield f"{rule}: {_json(schema if len(forms) != 1 else forms[0], root)} {_END}"
        return
    # A bare value and its closing tag are one terminal, since the lexer never goes back to try a shorter match.
    bare, typed = [], []
    for form in forms:
        if (values := listed_values(form)) is not None and form["type"] == "string":
            bare += [f"({json_text(value)} & {_text(form, forms, root)})" for value in values]
        elif form["type"] == "string":
            bare.append(f"({_text(form, forms, root)})")
        elif form["type"] in ("null", "boolean"):
            bare += map(json_text, map(json_text, values or ([None] if form["type"] == "null" else [True, False])))
        else:
            typed.append(f"{_json(form, root)} {_END}")
    if not bare:
        raise InvalidRequest("tools: a parameter allows no value", "tools")
    yield f"{rule.upper()}: ({' | '.join(bare)}) {_END}"
    yield f"{rule}: {' | '.join([rule.upper(), *typed])}"


def _text(form: Schema, siblings: list[Schema], root: Schema) -> str:
    """Return the terminal of a bare string. It must not read as a value of another type that the schema forbids."""
    _check({name: value for name, value in form.items() if name != "enum"}, root)
    parts = ["BARE", f"/(?s:.{{{_length(form, 'minLength') or 0},{_length(form, 'maxLength')}}})/"]
    patterns = plain_patterns(form["pattern"]) if isinstance(form.get("pattern"), str) else []
    for pattern in (one for one in patterns if _is_strict(root) or not _LOOKAROUND.search(one)):
        is_closed = pattern.replace("\\\\", "").replace("\\$", "_").endswith("$")
        inner = pattern.removesuffix("$" * is_closed).removeprefix("^")
        whole = f"{'' if pattern.startswith('^') else _ANY}(?:{inner}){'' if is_closed else _ANY}"
        parts.append(f"/{regex_to_lark(whole, 'dw')}/")
    if listed_values(form) is None:
        limited = {other["type"] for other in siblings if other.keys() - _NOTES}
        parts += [rf"~/\s*{opening}{_ANY}/" for name, opening in _OPENINGS.items() if name in limited]
    return " & ".join(parts)


def _without_tags() -> str:
    """Return the terminal of any text that has no tag of a parameter or a function.

    It spells out what may follow `<`, because llguidance runs out of fuel on a negation beside a long `maxLength`.
    """
    branches = [r"[^<pf\s\/][^<]*"]
    for word in ("parameter", "function"):
        rest = r"\s*([^<\s=>][^<]*)?"
        for letter in reversed(word[1:]):
            rest = f"([^<{letter}][^<]*|{letter}{rest})?"
        branches.append(word[0] + rest)
    return rf"/[^<]*(<[\s\/]*({'|'.join(branches)})?)*/"


def _length(form: Schema, name: str) -> int | str:
    return int(form[name]) if isinstance(form.get(name), int | float) and 0 <= form[name] < 2**31 else ""


def _json(schema: Schema, root: Schema) -> str:
    """A parameter's references point into the function's schema, which therefore comes along."""
    own = schema | {"x-guidance": root["x-guidance"]}
    if '"$ref": "#' not in json.dumps(schema):
        return f"%json {json.dumps(own)}"
    whole = own | {"$defs": {"function": {name: value for name, value in root.items() if name != "x-guidance"}}}
    return "%json " + json.dumps(whole).replace('"$ref": "#', '"$ref": "#/$defs/function')


def _check(form: Schema, root: Schema) -> None:
    if _is_strict(root) and (beyond := form.keys() & _BEYOND_TAGS):
        raise InvalidRequest(
            f"tools: {min(beyond)} cannot be enforced here in this model's calls; drop strict", "tools"
        )


def _is_strict(root: Schema) -> bool:
    return not root["x-guidance"]["lenient"]
