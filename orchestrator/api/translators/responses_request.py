"""Reads a request of OpenAI's Responses API as a chat's body."""

from typing import Any

from pydantic import Field, SkipValidation

from orchestrator.api.http.bodies import Fields, Json
from orchestrator.api.translators.request import (
    FORMAT_FIELDS,
    History,
    OtherFields,
    TranslatedBody,
    check_inside,
    check_not_from_chat,
    items,
    refusal,
    text_or_parts,
    unreadable,
)
from orchestrator.api.translators.responses_reply import OWN_REASONING, ResponsesReply
from orchestrator.api.translators.responses_tools import (
    SEARCH,
    ResponsesTools,
    custom_arguments,
    function_name,
)

NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text",
    "reasoning_effort": "reasoning",
}
"""The request's name for each of the chat's fields that an error may be about."""

_ITEMS = {
    "message": "content, and the role user, assistant, system or developer",
    "reasoning": "its text",
    "function_call": "call_id, name, and arguments as text",
    "function_call_output": "call_id and output",
    "custom_tool_call": "call_id, name and input",
    "custom_tool_call_output": "call_id and output",
    "tool_search_call": "call_id and arguments",
    "tool_search_output": "call_id and tools",
    "additional_tools": "tools",
}
_PARTS = {"input_text": "text", "output_text": "text", "refusal": "refusal"}


class _Reasoning(Fields):
    effort: SkipValidation[str | None] = None


class _Text(Fields):
    format: Json | None = None


class ResponsesBody(TranslatedBody):
    input: SkipValidation[str | list[Json] | None] = None
    """The user's text, or all the items of the conversation. Nothing is stored between requests."""
    instructions: str | None = None
    """The system prompt."""
    max_output_tokens: int | None = None
    """The most tokens in the reply. It is lowered to what fits in the context."""
    tools: SkipValidation[list[Json] | None] = None
    """The tools that the client runs: `function`, `custom`, `namespace` and its own `tool_search`."""
    tool_choice: SkipValidation[str | Json] = "auto"
    """`none`, `auto`, `required`, one tool, or `allowed_tools`."""
    parallel_tool_calls: bool = True
    """Whether a reply may have several calls."""
    reasoning: _Reasoning | None = None
    """Its `effort` is a chat's `reasoning_effort`."""
    text: _Text | None = None
    """Its `format` asks for JSON."""
    include: list[str] = Field(default_factory=list)
    """This may ask for `message.output_text.logprobs`. Reasoning always has its `encrypted_content`."""
    top_logprobs: int | None = None
    """The number of top log-probabilities for each token."""
    metadata: Json | None = None
    """Labels that the reply repeats."""


OTHERS = OtherFields(
    ResponsesBody,
    ignored={
        *("access_programs", "background_options", "client_metadata", "image", "max_tool_calls", "prompt_cache_key"),
        *("prompt_cache_options", "prompt_cache_retention", "safety_identifier", "service_tier", "storage_routing"),
        *("store", "stream_options", "user"),
    },
    unsupported={
        **dict.fromkeys(("conversation", "messages", "moderation", "previous_response_id", "prompt"), ()),
        **dict.fromkeys(("output_config", "output_format", "system"), ()),
        "background": (False,),
        "context_management": ([],),
        "truncation": ("disabled",),
    },
)


def translate(body: Json) -> tuple[Json, ResponsesReply]:
    asked = ResponsesBody.parse(body)
    check_inside(body, "text", _Text, FORMAT_FIELDS)
    check_inside(body, "reasoning", _Reasoning, ("enabled", "max_tokens", "budget_tokens"))
    chat = _Conversation(asked)
    has_logprobs = "message.output_text.logprobs" in asked.include or bool(asked.top_logprobs)
    fields = {
        "messages": chat.history.messages,
        "max_tokens": asked.max_output_tokens,
        "tool_choice": chat.tools.choice(asked.tool_choice),
        "parallel_tool_calls": asked.parallel_tool_calls,
        "response_format": asked.text and asked.text.format,
        "reasoning_effort": asked.reasoning and asked.reasoning.effort,
        "logprobs": has_logprobs or None,
        "top_logprobs": asked.top_logprobs,
    }
    echoed = {name: body.get(name) for name in ("temperature", "top_p", "reasoning", "text")}
    echoed |= {name: getattr(asked, name) for name in ("instructions", "max_output_tokens", "metadata", "top_logprobs")}
    echoed |= {"tools": asked.tools or [], "tool_choice": asked.tool_choice}
    echoed |= {"parallel_tool_calls": asked.parallel_tool_calls}
    reply = ResponsesReply(echoed, chat.tools.origins)
    return OTHERS.chat_body(body, "resp", fields | chat.tools.fields(body)), reply


def _texts(content: object, place: str) -> list[str]:
    if isinstance(content, str):
        return [content]
    texts = []
    for part, inner in items(content, place):
        match part:
            case {"type": "input_text" | "output_text" | "text" | "reasoning_text" | "summary_text", "text": str(text)}:
                texts.append(text)
            case {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case _:
                raise unreadable(part, inner, _PARTS)
    return texts


def _reasoning(item: Json, place: str) -> str:
    """Clients keep different fields of a reasoning item."""
    if text := "".join(_texts(item.get("content") or [], f"{place}.content")):
        return text
    opaque = item.get("encrypted_content")
    if isinstance(opaque, str) and opaque.startswith(OWN_REASONING):
        return opaque.removeprefix(OWN_REASONING)
    text = "\n\n".join(_texts(item.get("summary") or [], f"{place}.summary"))
    if opaque and not text:
        raise refusal(place, "encrypted_content from another server cannot be read; leave the item out")
    return text


class _Conversation:
    def __init__(self, asked: ResponsesBody) -> None:
        self.history, self.tools = History(), ResponsesTools()
        self.tools.read(asked.tools or [], "tools")
        if asked.instructions:
            self.history.add("system", asked.instructions)
        if isinstance(asked.input, str):
            self.history.add("user", asked.input)
        else:
            for item, place in items([] if asked.input is None else asked.input, "input"):
                self._add(item, place)
        self.history.end_reply()

    def _add(self, item: Any, place: str) -> None:
        """A reply is its reasoning, one message and its calls, so reasoning or a second message begins the next."""
        history = self.history
        match item:
            case {"role": "assistant", "content": content}:
                check_not_from_chat(item, place)
                if history.reply_has("content"):
                    history.end_reply()
                history.add_piece("content", "".join(_texts(content or "", f"{place}.content")))
            case {"role": "user" | "system" | "developer" as role, "content": content}:
                history.add(role, "\n".join(_texts(content, f"{place}.content")))
            case {"type": "function_call", "call_id": str(call_id), "name": str(name), "arguments": str(arguments)}:
                history.add_call(call_id, function_name(name, item.get("namespace")), arguments)
            case {"type": "function_call_output" | "custom_tool_call_output", "call_id": str(call_id), "output": given}:
                history.add_result(call_id, "\n".join(_texts(text_or_parts(given), f"{place}.output")))
            case {"type": "reasoning"}:
                if history.reply_has("content", "tool_calls"):
                    history.end_reply()
                history.add_piece("reasoning", _reasoning(item, place))
            case {"type": "custom_tool_call", "call_id": str(call_id), "name": str(name), "input": str(text)}:
                history.add_call(call_id, function_name(name, item.get("namespace")), custom_arguments(call_id, text))
            case {"type": "tool_search_call", "call_id": str(call_id), "arguments": arguments}:
                history.add_call(call_id, SEARCH, arguments)
            case {"type": "tool_search_output", "call_id": str(call_id), "tools": tools}:
                history.add_result(call_id, self._load(tools, place))
            case {"type": "additional_tools", "tools": tools}:
                if self.tools.origins:
                    history.add("system", f"These tools are now available:\n{self._load(tools, place)}")
                else:
                    self.tools.read(tools, f"{place}.tools")
            case _:
                raise unreadable({"type": "message"} | item if isinstance(item, dict) else item, place, _ITEMS)

    def _load(self, tools: object, place: str) -> str:
        names = self.tools.read(tools, f"{place}.tools", is_listed=False)
        return "\n".join(self.tools.describe(name, place) for name in names)
