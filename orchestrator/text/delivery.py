"""Makes sure that every part of a chat reaches the prompt, whatever the template.

The chat is first rendered with a unique mark around each part. Where a mark is missing, the part is moved to a place
that the template does show, and the chat is tried again. What no repair delivers is refused.
"""

import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product, takewhile
from typing import Any, NamedTuple

from orchestrator.errors import InvalidRequest
from orchestrator.text.formats import CALL_SEPARATOR, THINK_END, CallFormat, json_text, write_call
from orchestrator.text.messages import (
    REASONING_NAMES,
    SYSTEM_ROLES,
    TOOL_ROLES,
    Message,
    function_of,
    with_reasoning_in_content,
)

_MARK = str(10**11 + secrets.randbelow(10**11))
"""Digits come through any escaping and any change of case."""
_MARKS = re.compile(_MARK + r"\d{8}")
_AS_PYTHON = re.compile(rf"\{{'({_MARK}\d{{8}})'")
"""A template that expects JSON text prints an object in Python's notation."""


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: Any
    documents: Any
    call_format: CallFormat | None
    is_continued: bool
    lists_tools: bool = False
    """Whether a message lists the tools, so that the template need not."""


class _Part(NamedTuple):
    kind: str
    """`content`, `result` (structured content), `tool_calls`, `arguments`, `reasoning`, `tools` or `documents`."""
    place: int


_Repair = Callable[[Chat], Chat]
_Render = Callable[[Chat], str]


def deliverable(given: Chat, render: _Render) -> Chat:
    """Return the chat in a form of which `render` leaves nothing out. That is usually the chat itself."""
    (chat, lost), tried = _accepted(given, render), set[_Repair]()
    while lost:
        repair = next((one for one in _repairs(lost[0], chat) if one not in tried), None)
        if repair is None:
            raise _refusal(lost[0], chat, given)
        tried.add(repair)
        if (repaired := repair(chat)) != chat:
            with suppress(InvalidRequest):  # The template may refuse one repair and take the next.
                chat, lost = _accepted(repaired, render)
    return chat


def _accepted(chat: Chat, render: _Render) -> tuple[Chat, list[_Part]]:
    """Return a form of the chat that the template takes, and the parts that it leaves out.

    Templates raise an error for much that agents send, such as several calls or a later system message.
    """
    try:
        return chat, _lost(chat, render)
    except InvalidRequest as error:
        choices = product(
            (_later_system_as_user, _system_as_user, None),
            (_arguments_as_text, _calls_in_content, None),
            (_results_as_text, _results_as_user, None),
        )
        for repairs in sorted(([one for one in choice if one] for choice in choices), key=len):
            if repaired := _after_all(chat, repairs):
                with suppress(InvalidRequest):
                    return repaired, _lost(repaired, render)
        # A template's error may quote the chat. Whoever learnt a mark from it could send a text that has one.
        raise InvalidRequest(_MARKS.sub("", error.message), error.field) from None


def _after_all(chat: Chat, repairs: list[_Repair]) -> Chat | None:
    """Return None unless each repair changes something."""
    for repair in repairs:
        chat, before = repair(chat), chat
        if chat == before:
            return None
    return chat if repairs else None


def _repairs(part: _Part, chat: Chat) -> Iterable[_Repair]:
    if part.kind != "content":
        by_kind: dict[str, list[_Repair]] = {
            "tools": [_tools_in_system],
            "documents": [],
            "result": [_results_as_text],
            "tool_calls": [_calls_in_content],
            "arguments": [_arguments_as_text, _calls_in_content],
            "reasoning": [_last_reasoning_in_content],
        }
        return by_kind[part.kind]
    message = chat.messages[part.place]
    if message["role"] in SYSTEM_ROLES:
        return [_later_system_as_user, _system_as_user]
    if message["role"] in TOOL_ROLES:
        return [_results_as_user]
    if "tool_calls" in message:
        return [_calls_in_content] if chat.call_format else [_content_before_calls, _calls_in_content]
    return []


def _refusal(part: _Part, chat: Chat, given: Chat) -> InvalidRequest:
    leaves_out = "the model's chat template leaves out"
    if part.kind in ("tools", "documents"):
        return InvalidRequest(f"{part.kind}[{part.place}]: {leaves_out} this one", part.kind)
    message = chat.messages[part.place]
    place = f"messages[{given.messages.index(message)}]" if message in given.messages else "messages"
    name = "content" if part.kind == "result" else part.kind
    return InvalidRequest(
        f"{place}: {leaves_out} the {name} of a message with the role {message['role']!r}", "messages"
    )


def _lost(chat: Chat, render: _Render) -> list[_Part]:
    marks: dict[str, tuple[str, int]] = {}

    def mark(kind: str, index: int) -> str:
        marks[text := f"{_MARK}{len(marks):08}"] = kind, index
        return text

    messages = [_marked(message, index, mark) for index, message in enumerate(chat.messages)]
    # Templates drop the reasoning of finished turns by design.
    if chat.is_continued and messages[-1].get("reasoning"):
        messages[-1] |= dict.fromkeys(REASONING_NAMES, mark("reasoning", len(messages) - 1))
    tools = chat.tools
    if tools and not chat.lists_tools:
        tools = [_marked_tool(tool, index, mark) for index, tool in enumerate(tools)]
    documents = chat.documents and [_marked_document(one, index, mark) for index, one in enumerate(chat.documents)]
    text = render(replace(chat, messages=messages, tools=tools, documents=documents))
    shown = set(_MARKS.findall(text)).difference(_AS_PYTHON.findall(text))
    return [_Part(*part) for one, part in marks.items() if one not in shown]


def _marked(message: Message, index: int, mark: Callable[[str, int], str]) -> Message:
    """A text stays between its marks, since what a template does with a message may depend on it."""
    marked, content = dict(message), message["content"]
    if not isinstance(content, str):
        result = {mark("result", index): mark("result", index)}
        marked["content"] = result if isinstance(content, Mapping) else [result]
    else:
        thought, end, answer = content.rpartition(THINK_END) if message["role"] == "assistant" else ("", "", content)
        if answer and not answer.isspace():
            marked["content"] = f"{thought}{end}{mark('content', index)}{answer}{mark('content', index)}"
    if "tool_calls" in message:
        marked["tool_calls"] = calls = []
        for call in message["tool_calls"]:
            changes: Message = {"name": mark("tool_calls", index)}
            if arguments := function_of(call)["arguments"]:
                value = mark("arguments", index)
                changes["arguments"] = value if isinstance(arguments, str) else {mark("arguments", index): value}
            calls.append(_with_function(call, changes))
    return marked


def _marked_tool(tool: Any, index: int, mark: Callable[[str, int], str]) -> Any:
    is_named = isinstance(tool, Mapping) and isinstance(function_of(tool), Mapping) and "name" in function_of(tool)
    return _with_function(tool, {"name": mark("tools", index)}) if is_named else tool


def _marked_document(document: Any, index: int, mark: Callable[[str, int], str]) -> Any:
    one = mark("documents", index)
    if not isinstance(document, Mapping):
        return one
    return {name: one if isinstance(value, str) else value for name, value in document.items()} or {"text": one}


def _with_function(entry: Mapping[str, Any], changes: Message) -> Message:
    return {**entry, "function": {**entry["function"], **changes}} if "function" in entry else {**entry, **changes}


def _for_each(change: Callable[[Message, Chat], Iterable[Message]]) -> _Repair:
    return lambda chat: replace(chat, messages=[new for old in chat.messages for new in change(old, chat)])


@_for_each
def _results_as_text(message: Message, chat: Chat) -> Iterator[Message]:
    yield message if isinstance(message["content"], str) else message | {"content": json_text(message["content"])}


@_for_each
def _arguments_as_text(message: Message, chat: Chat) -> Iterator[Message]:
    def as_text(call: Message) -> Message:
        given = function_of(call)["arguments"]
        return call if isinstance(given, str) else _with_function(call, {"arguments": json_text(given)})

    yield message | {"tool_calls": list(map(as_text, message["tool_calls"]))} if "tool_calls" in message else message


@_for_each
def _content_before_calls(message: Message, chat: Chat) -> Iterator[Message]:
    if "tool_calls" in message and message["content"]:
        yield {"role": message["role"], "content": message["content"]}
        message = message | {"content": ""}
    yield message


@_for_each
def _calls_in_content(message: Message, chat: Chat) -> Iterator[Message]:
    if "tool_calls" in message:
        form, message = chat.call_format or "hermes", dict(message)
        functions = map(function_of, message.pop("tool_calls"))
        calls = CALL_SEPARATOR[form].join(write_call(form, one.get("name"), one["arguments"]) for one in functions)
        content = message["content"]
        message["content"] = f"{content}\n{calls}" if content and not content.endswith("\n") else content + calls
    yield message


def _last_reasoning_in_content(chat: Chat) -> Chat:
    return replace(chat, messages=[*chat.messages[:-1], with_reasoning_in_content(chat.messages[-1])])


def _tools_in_system(chat: Chat) -> Chat:
    """The template still gets the tools, because it may explain how to call one without listing any."""
    listed = "\n".join(["You may call these tools:", *map(json_text, chat.tools)])
    first, *others = chat.messages
    if first["role"] not in SYSTEM_ROLES:
        first, others = {"role": "system", "content": ""}, chat.messages
    messages = [first | {"content": f"{first['content']}\n\n{listed}".lstrip()}, *others]
    return replace(chat, messages=messages, lists_tools=True)


def _results_as_user(chat: Chat) -> Chat:
    def tagged(message: Message) -> Message:
        is_result = message["role"] in TOOL_ROLES
        return (
            message | {"content": f"<tool_response>\n{message['content']}\n</tool_response>"} if is_result else message
        )

    return _as_user(replace(chat, messages=list(map(tagged, _results_as_text(chat).messages))), TOOL_ROLES, "\n")


def _later_system_as_user(chat: Chat) -> Chat:
    """A later message keeps its place, so that the prompt before it stays as the model saw it."""
    first = list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, chat.messages))
    later = _system_as_user(replace(chat, messages=chat.messages[len(first) :])).messages
    joined = [first[0] | {"content": "\n\n".join(message["content"] for message in first)}] if first else []
    return replace(chat, messages=joined + later)


def _system_as_user(chat: Chat) -> Chat:
    return _as_user(chat, SYSTEM_ROLES, "\n\n")


def _as_user(chat: Chat, roles: tuple[str, ...], gap: str) -> Chat:
    """These messages join the user's messages beside them, since some templates insist that the roles alternate."""
    groups: list[list[Message]] = []
    for message in chat.messages:
        pair = {message["role"], groups[-1][-1]["role"]} if groups else {"user"}
        if pair != {"user"} and pair <= {"user", *roles}:
            groups[-1].append(message)
        else:
            groups.append([message])
    messages = [
        {"role": "user", "content": gap.join(one["content"] for one in group)}
        if len(group) > 1 or group[0]["role"] in roles
        else group[0]
        for group in groups
    ]
    return replace(chat, messages=messages)
