"""Reads a request of Anthropic's Messages API as a chat's body."""

import json
import re
from typing import Any, Literal

from pydantic import SkipValidation

from orchestrator.api.http.bodies import Fields, Json
from orchestrator.api.translators.messages_reply import MessagesReply
from orchestrator.api.translators.request import (
    FORMAT_FIELDS,
    History,
    OtherFields,
    Tools,
    TranslatedBody,
    check_inside,
    check_not_from_chat,
    items,
    named_tool,
    refusal,
    text_or_parts,
    unreadable,
)
from orchestrator.text.formats import split_reasoning

NAMES = {"stop": "stop_sequences", "response_format": "output_config", "reasoning_effort": "output_config"}
"""The request's name for each of the chat's fields that an error may be about."""

_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
"""Claude Code begins its system prompt with this line. It is not meant for the model, and may change each turn."""
_LOADED = ["Tool loaded."]
"""Claude Code adds this to a search's result. As the user's message, it would make Qwen3 drop the earlier reasoning."""
_TEXT = {"text": "text"}
_BLOCKS = {
    "user": _TEXT | {"tool_result": "tool_use_id"},
    "assistant": _TEXT | {"thinking": "thinking", "tool_use": "id, name and an object as input"},
    "system": _TEXT | dict.fromkeys(("tool_addition", "tool_removal"), "a tool's name or definition"),
}


class _Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]


class _OutputConfig(Fields):
    effort: SkipValidation[str | None] = None
    format: Json | None = None


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class MessagesBody(TranslatedBody):
    messages: SkipValidation[list[Json] | None] = None
    """The conversation. If it ends with the assistant's text, the model continues that."""
    system: SkipValidation[str | list[Json] | None] = None
    """The system prompt, as text or text blocks."""
    max_tokens: SkipValidation[int | None] = None
    """The most tokens in the reply. It is lowered to what fits in the context."""
    stop_sequences: SkipValidation[list[str] | None] = None
    """Texts that end the reply."""
    tools: SkipValidation[list[Json] | None] = None
    """The tools that the model may call, each with an `input_schema`."""
    tool_choice: _ToolChoice | None = None
    """Whether the model may, must or must not call a tool."""
    thinking: _Thinking | None = None
    """Switches reasoning on or off. Only `max_tokens` limits its length, and `budget_tokens` does not."""
    output_config: _OutputConfig | None = None
    """Its `format` is a JSON schema for the answer, and its `effort` is a chat's `reasoning_effort`."""
    output_format: Json | None = None
    """The earlier name of `output_config.format`."""
    context_management: Json | None = None
    """Only an edit that keeps all the thinking is accepted."""


OTHERS = OtherFields(
    MessagesBody,
    ignored={"cache_control", "diagnostics", "inference_geo", "metadata", "service_tier", "speed", "stream_options"},
    unsupported={
        **dict.fromkeys(("compaction", "container", "thread"), ()),
        **dict.fromkeys(("input", "instructions", "max_output_tokens", "previous_response_id", "text"), ()),
        "mcp_servers": ([],),
        "resumption": ({"type": "disabled"},),
    },
)


def translate(body: Json) -> tuple[Json, MessagesReply]:
    asked = MessagesBody.parse(body)
    check_inside(body, "output_config", _OutputConfig, FORMAT_FIELDS)
    check_inside(body, "tool_choice", _ToolChoice, ())
    _check_edits(asked.context_management or {})
    config = asked.output_config or _OutputConfig()
    chat = _Conversation(asked, config.effort)
    thinks = asked.thinking and asked.thinking.type in ("enabled", "adaptive")
    last, answer_format = chat.history.messages[-1], config.format or asked.output_format
    is_begun = last["role"] == "assistant" and "tool_calls" not in last
    if is_begun and answer_format and "{" in (split_reasoning(last["content"]) or ("", last["content"]))[1]:
        raise refusal("output_config.format", "it binds the whole answer, so the last message must not begin the JSON")
    fields = {
        "messages": chat.history.messages,
        "continue_final_message": is_begun or None,
        "max_tokens": asked.max_tokens,
        "stop": asked.stop_sequences,
        "response_format": answer_format,
        "reasoning_effort": "none" if thinks is False else chat.effort,
        "enable_thinking": thinks,
    }
    fields |= chat.tools.fields(body) | _tool_choice(asked.tool_choice)
    return OTHERS.chat_body(body, "msg", fields), MessagesReply()


def _check_edits(management: Json) -> None:
    for edit, place in items(management.get("edits") or [], "context_management.edits"):
        match edit:
            case {"type": str(kind), "keep": "all" | {"type": "all"}} if kind.startswith("clear_thinking"):
                pass
            case _:
                raise unreadable(edit, place, {"clear_thinking_20251015": 'keep to be "all"'})


def _tool_choice(choice: _ToolChoice | None) -> Json:
    if choice is None:
        return {}
    chosen = {"any": "required", "tool": named_tool(choice.name)}.get(choice.type, choice.type)
    return {"tool_choice": chosen, "parallel_tool_calls": not choice.disable_parallel_tool_use}


def _blocks(content: object, place: str) -> Any:
    return [({"type": "text", "text": content}, place)] if isinstance(content, str) else items(content, place)


class _Conversation:
    def __init__(self, asked: MessagesBody, effort: object) -> None:
        self.history, self.tools, self.effort = History(), Tools(), effort
        for tool, place in items(asked.tools or [], "tools"):
            self._add_tool(tool, place, is_listed=True)
        system = [self._text(block, place, _TEXT) for block, place in _blocks(asked.system or [], "system")]
        if text := "\n".join(filter(None, (_BILLING.sub("", text) for text in system))):
            self.history.add("system", text)
        if not asked.messages:
            raise refusal("messages", "at least one is needed")
        for message, place in items(asked.messages, "messages"):
            self._add_message(message, place)
        self.history.end_reply()
        # An empty last reply begins nothing, but a template would write it with its reasoning closed.
        if self.history.messages[-1:] == [{"role": "assistant", "content": ""}]:
            self.history.messages.pop()
        if not self.history.messages:
            raise refusal("messages", "at least one needs content")

    def _add_tool(self, tool: Any, place: str, is_listed: bool) -> str:
        match tool:
            case {"name": str(name), "input_schema": dict(schema)} if tool.get("type") in (None, "custom"):
                if examples := tool.get("input_examples"):
                    described = f"{tool.get('description') or ''}\nExamples: {json.dumps(examples, ensure_ascii=False)}"
                    tool = tool | {"description": described.lstrip()}
                self.tools.add(name, tool, schema, is_listed=is_listed and not tool.get("defer_loading"))
                return name
            case dict() if tool.get("type") is None:
                raise refusal(place, "a tool needs a name and an input_schema")
        raise unreadable(tool, place, {"custom": "a name and an input_schema"})

    def _add_message(self, message: Any, place: str) -> None:
        check_not_from_chat(message, place)
        match message:
            case {"role": "assistant", "content": content}:
                self.history.add_piece("content", "")
                for block, inner in _blocks(content, f"{place}.content"):
                    self._add_to_reply(block, inner)
            case {"role": "user", "content": content}:
                self._add_from_user(content, f"{place}.content")
            case {"role": "system"}:
                blocks = _blocks(message.get("content") or [], f"{place}.content")
                if text := "\n".join(self._instruction(block, inner) for block, inner in blocks):
                    self.history.add("system", text)
                if isinstance(config := message.get("output_config"), dict):
                    self.effort = config.get("effort") or self.effort
            case _:
                raise refusal(place, "a message needs content, and the role user, assistant or system")

    def _add_to_reply(self, block: Any, place: str) -> None:
        match block:
            case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(arguments)}:
                self.history.add_call(call_id, name, arguments)
            case {"type": "thinking", "thinking": str(text)}:
                self.history.add_piece("reasoning", text)
            case _:
                self.history.add_piece("content", self._text(block, place, _BLOCKS["assistant"]))

    def _add_from_user(self, content: object, place: str) -> None:
        """The results come before the message's text, since a template expects them right after the calls."""
        texts = []
        for block, inner in _blocks(content, place):
            match block:
                case {"type": "tool_result", "tool_use_id": str(call_id)}:
                    self.history.add_result(call_id, self._result(block, f"{inner}.content"))
                case _:
                    texts.append(self._text(block, inner, _BLOCKS["user"]))
        if texts == _LOADED and isinstance(content, list) and len(content) > 1:
            self.history.messages[-1]["content"] += f"\n{texts[0]}"
        elif texts or not content:
            self.history.add("user", "\n".join(texts))

    def _result(self, result: Json, place: str) -> str:
        texts = []
        for block, inner in _blocks(text_or_parts(result.get("content")), place):
            match block:
                case {"type": "tool_reference", "tool_name": str(name)}:
                    texts.append(self.tools.describe(name, inner))
                case _:
                    texts.append(self._text(block, inner, _TEXT | {"tool_reference": "tool_name"}))
        # A chat has no flag for a failed call, so the text has to tell the model.
        has_failed = result.get("is_error") or result.get("status") == "failed"
        return ("Error: " if has_failed else "") + "\n".join(texts)

    def _instruction(self, block: Any, place: str) -> str:
        match block:
            case {"type": "tool_addition", "tool": {"type": "tool_reference", "name": str(name)}}:
                return f"This tool is now available: {self.tools.describe(name, place)}"
            case {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool}}:
                name = self._add_tool(tool, place, is_listed=False)
                return f"This tool is now available: {self.tools.describe(name, place)}"
            case {"type": "tool_removal", "tool": {"type": "tool_reference", "name": str(name)}}:
                return f"The tool {name} is no longer available."
        return self._text(block, place, _BLOCKS["system"])

    @staticmethod
    def _text(block: Any, place: str, supported: dict[str, str]) -> str:
        match block:
            case {"type": "text", "text": str(text)}:
                return text
        raise unreadable(block, place, supported)
