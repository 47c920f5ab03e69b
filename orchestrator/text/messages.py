"""Brings chat messages from the forms that clients send into the one form that templates expect, as vLLM does."""

import json
from collections.abc import Mapping
from typing import Any, NoReturn

from orchestrator.errors import InvalidRequest
from orchestrator.text.formats import CALL_END, CALL_START, THINK_END, THINK_START

Message = dict[str, Any]

_REASONING_NAMES = ("reasoning", "reasoning_content", "thinking")
_TOOL_ROLES = ("tool", "ipython")
_TEXT_KEYS = ("text", "value", "parts", "message", "contents", "content")


def read_messages(given: object) -> list[Message]:
    """Check a chat, and return a copy of it for a template."""
    if not isinstance(given, list | tuple):
        _refuse("messages", "must be a list")
    if not given:
        _refuse("messages", "at least one is needed")
    return [_message(message, f"messages[{index}]") for index, message in enumerate(given)]


def without_developer(messages: list[Message]) -> list[Message]:
    """Turn `developer` into `system`. Many templates allow only one system message, so all are joined at the start."""
    if not any(message["role"] == "developer" for message in messages):
        return messages
    instructions = [message["content"] for message in messages if message["role"] in ("system", "developer")]
    others = [message for message in messages if message["role"] not in ("system", "developer")]
    return [{"role": "system", "content": "\n\n".join(filter(None, instructions))}, *others]


def with_calls_in_content(message: Message) -> Message:
    """Write a turn that called tools as the model wrote it, for a template that reads only `content`."""
    if "tool_calls" not in message:
        return message
    parts = [f"{THINK_START}\n{message['reasoning']}\n{THINK_END}"] if message.get("reasoning") else []
    parts += [str(message["content"])] if message["content"] else []
    for call in message["tool_calls"]:
        function = call.get("function", call)
        fields = {"name": function.get("name"), "arguments": function["arguments"]}
        parts.append(f"{CALL_START}\n{json.dumps(fields, ensure_ascii=False, default=str)}\n{CALL_END}")
    return message | {"content": "\n".join(parts)}


def _message(given: object, place: str) -> Message:
    if not isinstance(given, Mapping) or not given.get("role") or not isinstance(given["role"], str):
        _refuse(place, "a message needs a role")
    # Templates ask whether a key is present, while clients and tables write null for one that is absent.
    message = {name: value for name, value in given.items() if value is not None}
    if "content" not in given and (misplaced := [name for name in message if str(name).strip().lower() in _TEXT_KEYS]):
        _refuse(place, f"the text belongs in content, not in {misplaced[0]!r}")
    message["content"] = _content(message, place)
    # Each family of templates reads an earlier turn's reasoning under a name of its own.
    if reasoning := [message[name] for name in _REASONING_NAMES if name in message]:
        message |= dict.fromkeys(_REASONING_NAMES, reasoning[0])
    calls = message.pop("tool_calls", [])
    if not isinstance(calls, list | tuple):
        _refuse(place, "tool_calls must be a list")
    if calls:
        message["tool_calls"] = [_tool_call(call, place) for call in calls]
    return message


def _content(message: Message, place: str) -> object:
    content = message.get("content", "")
    if isinstance(content, str):
        return content
    if isinstance(content, list | tuple):
        texts = [part.get("text", part.get("refusal")) if isinstance(part, Mapping) else part for part in content]
        if all(isinstance(text, str) for text in texts):
            return "\n".join(map(str, texts))
    elif message["role"] in _TOOL_ROLES:  # Some templates write a tool's structured result as JSON themselves.
        return content
    return _refuse(place, "content must be text, or a list of text parts")


def _tool_call(call: object, place: str) -> Message:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(call, Mapping) or not isinstance(function, Mapping):
        _refuse(place, "a tool call must be an object with a function")
    arguments = function.get("arguments")
    if isinstance(arguments, str):  # OpenAI sends JSON text, and templates expect the object.
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            # A model's malformed call stays in the history, so refusing it would refuse every later turn too.
            arguments = None
    function = {**function, "arguments": arguments if isinstance(arguments, Mapping) else {}}
    return {**call, "function": function} if "function" in call else function


def _refuse(place: str, reason: str) -> NoReturn:
    raise InvalidRequest(f"{place}: {reason}", "messages")
