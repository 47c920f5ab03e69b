"""The grammar, in llguidance's Lark, of the replies that `ReplyParser` reads as reasoning and well-formed calls."""

import json
from collections.abc import Mapping
from typing import Any

from orchestrator.text.formats import ARGUMENTS_KEY, CALL_END, CALL_START, THINK_END, THINK_START
from orchestrator.text.replies import ReplyRules
from orchestrator.text.tokenizer import Tokenizer

Schema = dict[str, Any]

_AS_TEMPLATES_WRITE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_COMBINES = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties"}


def arguments_schema(parameters: Schema | None, strict: bool) -> Schema:
    """A function takes only the parameters that it lists. Unless it is strict, unsupported keywords are ignored."""
    schema: Schema = dict(parameters or {"properties": {}})
    listed, required = schema.get("properties"), schema.get("required", [])
    is_plain = isinstance(listed, dict) and isinstance(required, list) and _COMBINES.isdisjoint(schema)
    if is_plain and all(str(name) in schema["properties"] for name in required):
        schema.setdefault("additionalProperties", False)
    return schema | {"type": "object", "x-guidance": _AS_TEMPLATES_WRITE | {"lenient": not strict}}


def reply_grammar(
    rules: ReplyRules, schemas: Mapping[str, Schema], answer: str | None, tokenizer: Tokenizer, padding: str = ""
) -> str:
    """A reply may reason first. It then calls the tools in `schemas`, or else follows the Lark grammar `answer`.

    `padding` is the white space between a call and its markers.
    """

    def marker(text: str) -> str:
        token_id = tokenizer.added_token_id(text)
        return _literal(text) if token_id is None else f"<[{token_id}]>"

    lines, endings = [], []
    if rules.calls:
        key = ARGUMENTS_KEY[rules.calls]
        for index, (name, schema) in enumerate(schemas.items()):
            opening = f'{{"name": {_literal(name)}, "{key}": '
            lines.append(f'tool_{index}: {_literal(opening)} %json {json.dumps(schema)} "}}"')
        tool = " | ".join(f"tool_{index}" for index in range(len(schemas)))
        if rules.calls == "hermes":
            gap = _literal(padding) if padding else ""
            lines.append(f"call: {marker(CALL_START)} {gap} ({tool}) {gap} {marker(CALL_END)}")
            tool = f"call ({gap} call)*" if rules.parallel else "call"
        endings.append(tool)
    if answer is not None:
        lines.append(f"answer: %lark {{\n{answer}\n}}")
        endings.append("answer")

    # No text matches a marker that is a token. One that ordinary tokens spell needs a rule that stops at the first.
    rule = "thought[lazy]" if tokenizer.added_token_id(THINK_END) is None else "thought"
    lines.append(f"{rule}: /(?s:.*)/ {marker(THINK_END)}")
    reasoning = 'thought "\\n"? "\\n"?'
    start = {"none": "", "open": reasoning, "optional": f"({marker(THINK_START)} {reasoning})?"}[rules.reasoning]
    return "\n".join([f"start: {start} ({' | '.join(endings)})", *lines])


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
