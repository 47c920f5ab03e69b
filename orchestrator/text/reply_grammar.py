"""The grammar, in llguidance's Lark, of the replies that `ReplyParser` reads as reasoning and well-formed calls."""

import json

from orchestrator.text.formats import (
    ARGUMENTS_KEY,
    CALL_END,
    CALL_SEPARATOR,
    CALL_START,
    FUNCTION_END,
    FUNCTION_START,
    THINK_END,
    THINK_START,
    CallFormat,
    Schema,
)
from orchestrator.text.replies import ReplyRules
from orchestrator.text.tokenizer import Tokenizer
from orchestrator.text.xml_grammar import parameter_rules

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


def reply_grammar(rules: ReplyRules, answer: str | None, tokenizer: Tokenizer, padding: str = "") -> str:
    """A reply may reason first. It then calls the rules' tools, or else follows the Lark grammar `answer`.

    `padding` is the white space between a call and its markers.
    """

    def marker(text: str) -> str:
        token_id = tokenizer.added_token_id(text)
        return _literal(text) if token_id is None else f"<[{token_id}]>"

    lines, endings = [], []
    if rules.calls:
        for index, (name, schema) in enumerate(rules.tools.items()):
            lines += _tool_rules(f"tool_{index}", rules.calls, name, schema)
        tool, gap = (
            " | ".join(f"tool_{index}" for index in range(len(rules.tools))),
            _literal(padding) if padding else "",
        )
        if rules.calls == "llama":
            gap = _literal(CALL_SEPARATOR["llama"])
        else:
            tool = f"{marker(CALL_START)} {gap} ({tool}) {gap} {marker(CALL_END)}"
        lines.append(f"call: {tool}")
        endings.append(f"call ({gap} call)*" if rules.parallel else "call")
    if answer is not None:
        lines.append(f"answer: %lark {{\n{answer}\n}}")
        endings.append("answer")

    # No text matches a marker that is a token. One that ordinary tokens spell needs a rule that stops at the first.
    rule = "thought[lazy]" if tokenizer.added_token_id(THINK_END) is None else "thought"
    lines.append(f"{rule}: /(?s:.*)/ {marker(THINK_END)}")
    reasoning = 'thought "\\n"? "\\n"?'
    start = {"none": "", "optional": f"({marker(THINK_START)} {reasoning})?"}.get(rules.reasoning, reasoning)
    return "\n".join([f"start: {start} ({' | '.join(endings)})", *dict.fromkeys(lines)])


def _tool_rules(rule: str, form: CallFormat, name: str, schema: Schema) -> list[str]:
    if form == "xml":
        opening = _literal(f"{FUNCTION_START}{name}>\n")
        return [f"{rule}: {opening} {rule}_of {_literal(FUNCTION_END)}", *parameter_rules(f"{rule}_of", schema)]
    opening = _literal(f'{{"name": {_literal(name)}, "{ARGUMENTS_KEY[form]}": ')
    return [f'{rule}: {opening} %json {json.dumps(schema)} "}}"']


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
