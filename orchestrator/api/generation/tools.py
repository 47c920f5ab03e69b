"""What a chat's `tools` and `tool_choice` ask for, and the grammar that enforces it."""

import re
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from orchestrator.api.http.bodies import Fields, Json
from orchestrator.errors import InvalidRequest
from orchestrator.protocol.constraints import grammar_field
from orchestrator.protocol.rollouts import Rollout
from orchestrator.text.formats import Schema
from orchestrator.text.grammar_source import to_lark
from orchestrator.text.model_text import ModelText, read_options
from orchestrator.text.replies import ReplyRules
from orchestrator.text.reply_grammar import arguments_schema, reply_grammar

_CHOICES = '"none", "auto", "required", or {"type": "function", "function": {"name": ...}}'
_THINK_TAG = re.compile(r"<[\\/]*think\\*>")
"""A regex may have escaped the tag's punctuation."""


class _Function(Fields):
    name: Annotated[str, Field(min_length=1)]
    parameters: Json | None = None
    strict: bool | None = None


class _Tool(Fields):
    type: Literal["function"] = "function"
    function: _Function


class ToolFields(Fields):
    tools: list[_Tool] = Field(default_factory=list)
    """The functions that the model may call."""
    parallel_tool_calls: bool = True
    """Whether a reply may have several calls."""


class ToolChoice(NamedTuple):
    schemas: dict[str, Schema]
    """The tools that may be called, each with the schema of its arguments."""
    required: bool = False
    parallel: bool = True


def tool_choice(body: Json, text: ModelText, has_ids: bool) -> ToolChoice:
    """`has_ids` says that the request brings its prompt as token ids. Such a caller reads the model's text itself."""
    choice, tools = "auto" if body.get("tool_choice") is None else body["tool_choice"], read_options(body).tools
    if choice == "none" or (choice == "auto" and (has_ids or not tools)):
        return ToolChoice({})
    if not tools:
        raise _refusal('without tools it must be "none" or "auto"')
    if not text.call_format:
        raise _refusal(
            "the model's chat template has no tool calls in a known format; start the fleet with a --chat-template "
            'that has, or send "none" and read the calls from the text'
        )
    asked = ToolFields.parse(body | {"tools": tools})
    functions = [tool.function for tool in asked.tools]
    schemas = {one.name: arguments_schema(one.parameters, bool(one.strict)) for one in functions}
    if len(schemas) < len(functions):
        raise InvalidRequest("tools: two of them have the same name", "tools")

    def chosen(named: Any) -> tuple[str, Schema]:
        match named:
            case {"function": {"name": str(name)}}:
                if name not in schemas:
                    raise _refusal(f"{name[:200]!r} is not among the tools")
                return name, schemas[name]
        raise _refusal(f"must be {_CHOICES}")

    match choice:
        case "auto" | "required":
            return ToolChoice(schemas, choice == "required", asked.parallel_tool_calls)
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as allowed}}:
            return ToolChoice(dict(map(chosen, allowed)), mode == "required", asked.parallel_tool_calls)
    return ToolChoice(dict([chosen(choice)]), required=True, parallel=False)


def plan_reply(
    body: Json, rollout: Rollout, tools: ToolChoice, text: ModelText, parse_reasoning: bool
) -> tuple[ReplyRules, str | None]:
    """Return how to parse the samples, and the grammar that replaces the request's own constraint, if one does.

    A constraint binds only what follows the reasoning, as in vLLM, unless it spells out the reasoning's tags itself.
    A JSON answer may give way to a call. Any other constraint describes the calls too.
    """
    given, constraint = grammar_field(body), rollout.structured_outputs or {}
    if given not in (None, "response_format") and tools.required:
        raise InvalidRequest(f"{given}: cannot be combined with a tool_choice that requires a call", given)
    reasoning = text.reasoning_after(rollout.prompt_token_ids) if parse_reasoning else "none"
    rules = ReplyRules(reasoning, text.call_format if tools.schemas else None, tools.schemas, tools.parallel)
    is_text = bool(constraint) and constraint.keys().isdisjoint(("json", "json_object"))
    if is_text and _THINK_TAG.search(str(constraint)):
        return rules, None
    bound = replace(rules, calls=None, tools={}) if is_text else rules
    if not text.tokenizer or not (constraint or tools.required) or not (bound.calls or reasoning != "none"):
        return rules, None
    answer = None if tools.required else to_lark(constraint)
    return replace(rules, is_enforced=True), reply_grammar(bound, answer, text.tokenizer, text.call_padding)


def _refusal(reason: str) -> InvalidRequest:
    return InvalidRequest(f"tool_choice: {reason}", "tool_choice")
