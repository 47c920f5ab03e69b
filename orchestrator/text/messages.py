"""Brings chat messages from the forms that clients send into the one form that templates expect, as vLLM does."""

import json
from collections.abc import Mapping
from typing import Any, NoReturn

from orchestrator.errors import InvalidRequest
from orchestrator.protocol.validation import check_json_size
from orchestrator.text.formats import THINK_END, THINK_START, json_text, split_reasoning

Message = dict[str, Any]

REASONING_NAMES = ("reasoning", "reasoning_content", "thinking")
SYSTEM_ROLES = ("system", "developer")
TOOL_ROLES = ("tool", "ipython", "function")
_TEXT_TYPES = ("text", "input_text", "output_text")
_MEDIA = ("image", "image_url", "audio", "audio_url", "input_audio", "video", "video_url", "file")
_TEXT_KEYS = ("text", "value", "parts", "message", "contents", "content")


def read_messages(given: object) -> list[Message]:
    """Check a chat, and return a copy of it for a template."""
    if not isinstance(given, list | tuple):
        _refuse("messages", "must be a list")
    if not given:
        _refuse("messages", "at least one is needed")
    return [_message(message, f"messages[{index}]") for index, message in enumerate(given)]


def read_tool(given: Message, place: str) -> Message:
    """Tables keep a nested object as JSON text, which a template would show as one escaped string."""
    tool = dict(given)
    for name in tool.keys() & ("function", "parameters"):
        value = _decoded(tool[name], place) if isinstance(tool[name], str) else tool[name]
        if not isinstance(value, Mapping | None):
            raise InvalidRequest(f"{place}.{name}: must be an object", "tools")
        tool[name] = (
            read_tool(dict(value), f"{place}.function")
            if name == "function" and value and place.endswith("]")
            else value
        )
    return tool


def function_of(entry: Mapping[str, Any]) -> Any:
    """Return the function of a call or a tool, which may also be given without the object around it."""
    return entry.get("function", entry)


def without_developer(messages: list[Message]) -> list[Message]:
    """Turn `developer` into `system`. Many templates allow only one, so those before the first reply are joined."""
    roles = [message["role"] for message in messages]
    if "developer" not in roles:
        return messages
    messages = [message | {"role": "system"} if message["role"] == "developer" else message for message in messages]
    end = roles.index("assistant") if "assistant" in roles else len(roles)
    if "developer" not in roles[:end]:
        return messages
    instructions = [message["content"] for message in messages[:end] if message["role"] == "system"]
    others = [message for message in messages[:end] if message["role"] != "system"]
    return [{"role": "system", "content": "\n\n".join(filter(None, instructions))}, *others, *messages[end:]]


def with_reasoning_in_content(message: Message) -> Message:
    """Write the reasoning where the model wrote it, for a template that has no field for it."""
    if not message.get("reasoning"):
        return message
    content = f"{THINK_START}\n{message['reasoning']}\n{THINK_END}\n{message['content']}"
    return {name: value for name, value in message.items() if name not in REASONING_NAMES} | {"content": content}


def with_reasoning_apart(message: Message, begins_in_reasoning: bool) -> Message:
    """Given no reasoning, templates take all before the last `</think>` for it, and would drop a part of the answer."""
    content = message["content"]
    if message["role"] != "assistant" or "reasoning" in message or THINK_END not in content:
        return message
    parts = split_reasoning(content) or (split_reasoning(THINK_START + content) if begins_in_reasoning else None)
    reasoning, answer = parts or ("", content)
    return (
        message | dict.fromkeys(REASONING_NAMES, reasoning.strip("\n")) | {"content": answer}
        if THINK_END in answer
        else message
    )


def _message(given: object, place: str) -> Message:
    if not isinstance(given, Mapping) or not given.get("role") or not isinstance(given["role"], str):
        _refuse(place, "a message needs a role")
    # Templates ask whether a key is present, while clients and tables write null for one that is absent.
    message = {name: value for name, value in given.items() if value is not None}
    if "content" not in given and (misplaced := [name for name in message if str(name).strip().lower() in _TEXT_KEYS]):
        _refuse(place, f"the text belongs in content, not in {misplaced[0]!r}")
    message["content"] = _content(message, place)
    if isinstance(message.get("refusal"), str) and isinstance(message["content"], str):
        message["content"] = "\n".join(filter(None, [message["content"], message.pop("refusal")]))
    if message.get("audio"):
        _refuse(place, "audio is not supported")
    # Each family of templates reads an earlier turn's reasoning under a name of its own.
    if reasoning := [message[name] for name in REASONING_NAMES if name in message]:
        message |= dict.fromkeys(REASONING_NAMES, next(filter(None, reasoning), reasoning[0]))
    calls = message.pop("tool_calls", [])
    if not isinstance(calls, list | tuple):
        _refuse(place, "tool_calls must be a list")
    if not calls and message.get("function_call"):  # This is OpenAI's older form of one call.
        calls = [{"type": "function", "function": message.pop("function_call")}]
    if calls:
        message["tool_calls"] = [_tool_call(call, place) for call in calls]
    return message


def _content(message: Message, place: str) -> object:
    """Return text, or a tool's structured result, which some templates write as JSON themselves."""
    content, is_result = message.get("content", ""), message["role"] in TOOL_ROLES
    if isinstance(content, str):
        return content
    if isinstance(content, list | tuple):
        texts = [_part_text(part, is_result) for part in content]
        if all(isinstance(text, str) for text in texts) and (texts or not is_result):
            return "\n".join(map(str, texts))
        if is_result and not any(map(_is_media, content)):
            return content
    elif is_result:
        return content if isinstance(content, Mapping) else json_text(content)
    return _refuse(place, "content must be text, or a list of text parts")


def _part_text(part: object, is_result: bool) -> object:
    """A tool's own records may have a `text` too, and then their other fields matter."""
    if not isinstance(part, Mapping):
        return part
    if is_result and part.get("type") not in _TEXT_TYPES and part.keys() != {"text"}:
        return None
    return None if _is_media(part) else part.get("text", part.get("refusal"))


def _is_media(part: object) -> bool:
    return (
        isinstance(part, Mapping)
        and part.get("type") in _MEDIA
        and any(part.get(key) for key in (part["type"], "source", "data"))
    )


def _tool_call(call: object, place: str) -> Message:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(call, Mapping) or not isinstance(function, Mapping):
        _refuse(place, "a tool call must be an object with a function")
    arguments = function.get("arguments")
    # OpenAI sends JSON text, and templates expect the object. A model's malformed arguments stay text, since they stay
    # in the history, and refusing them would refuse every later turn too.
    if isinstance(arguments, str):
        arguments = _decoded(arguments.strip() or "{}", place)
    if not isinstance(arguments, Mapping | str):
        arguments = {} if arguments is None else json_text(arguments)
    function = {**function, "arguments": arguments}
    return {**call, "function": function} if "function" in call else function


def _decoded(text: str, place: str) -> object:
    """Return the value of JSON text, and any other text as it is."""
    check_json_size(text.encode(errors="surrogatepass"), place)
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _refuse(place: str, reason: str) -> NoReturn:
    raise InvalidRequest(f"{place}: {reason}", "messages")
