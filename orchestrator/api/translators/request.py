"""What the two APIs' requests share on their way to a chat's body."""

import json
import uuid
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from pydantic import SkipValidation
from pydantic_core import to_json

from orchestrator.api.generation.bodies import ChatBody
from orchestrator.api.http.bodies import Fields, Json
from orchestrator.errors import InvalidRequest
from orchestrator.protocol.foreign_fields import Harmless, refuse_unsupported
from orchestrator.protocol.spelling import Place

FORMAT_FIELDS = ("type", "schema", "json_schema")
"""These are easily put beside `format` instead of inside it."""
_CHATS_OWN = ("tool_calls", "function_call", "reasoning", "reasoning_content")


class TranslatedBody(Fields):
    model: str = ""
    """A policy's name. The served name or none is the default policy, and an episode takes any name."""
    stream: bool = False
    """Sends the reply as server-sent events."""
    temperature: SkipValidation[float | None] = None
    """Divides the logits. 0 is greedy."""
    top_p: SkipValidation[float | None] = None
    """Keeps the likeliest tokens that have this much probability together."""


class OtherFields:
    """The fields of a request that its API's body does not list. Those of a chat, such as `seed`, are passed on."""

    def __init__(self, body: type[TranslatedBody], ignored: Collection[str], unsupported: Harmless) -> None:
        self.unsupported = {"n": (1,), "prompt_token_ids": ([],), "input_ids": ([],), **unsupported}
        self.known = {*body.names(), *ignored, *self.unsupported}
        self._place = Place(body.names(), foreign={*self.known, *ChatBody.names()})

    def chat_body(self, body: Json, id_prefix: str, translated: Json) -> Json:
        """Return the chat's body, in which the `translated` fields win."""
        refuse_unsupported(body, self.unsupported)
        self._place.check(body)
        passed = {name: value for name, value in body.items() if name not in self.known}
        passed |= {name: body.get(name) for name in TranslatedBody.model_fields}
        passed["request_id"] = body.get("request_id") or body.get("rid") or f"{id_prefix}_{uuid.uuid4().hex}"
        return passed | {name: value for name, value in translated.items() if value is not None}


def check_inside(body: Json, field: str, shape: type[Fields], unsupported: Collection[str]) -> None:
    """Refuse what is misspelt or `unsupported` in one of a body's objects. Harnesses add fields, so others pass."""
    if isinstance(inner := body.get(field), dict):
        try:
            refuse_unsupported(inner, dict.fromkeys(unsupported, ()))
            Place(shape.names()).check(inner)
        except InvalidRequest as error:
            raise InvalidRequest(f"{field}.{error.message}", field) from None


def check_not_from_chat(message: object, place: str) -> None:
    """A chat's message also passes for one of these APIs', which have their calls and reasoning elsewhere."""
    for name in _CHATS_OWN:
        if isinstance(message, dict) and message.get(name):
            raise refusal(f"{place}.{name}", "only a chat completion's message has this field")


class History:
    """Collects a chat. Both APIs send an assistant's message back in pieces, which this joins again."""

    def __init__(self) -> None:
        self.messages: list[Json] = []
        self._pieces: dict[str, list[Any]] | None = None

    def add(self, role: str, text: str) -> None:
        self.end_reply()
        self.messages.append({"role": role, "content": text})

    def add_result(self, call_id: str, text: str) -> None:
        self.add("tool", text)
        self.messages[-1]["tool_call_id"] = call_id

    def add_piece(self, field: str, piece: object) -> None:
        """Add to the `reasoning`, `content` or `tool_calls` of the assistant's message."""
        if self._pieces is None:
            self._pieces = {}
        self._pieces.setdefault(field, []).append(piece)

    def add_call(self, call_id: str, name: str, arguments: object) -> None:
        function = {"name": name, "arguments": arguments if isinstance(arguments, str) else to_json(arguments).decode()}
        self.add_piece("tool_calls", {"id": call_id, "type": "function", "function": function})

    def reply_has(self, *fields: str) -> bool:
        return self._pieces is not None and not self._pieces.keys().isdisjoint(fields)

    def end_reply(self) -> None:
        if self._pieces is None:
            return
        pieces, self._pieces = self._pieces, None
        message: Json = {"role": "assistant", "content": "".join(pieces.get("content", ()))}
        if reasoning := "".join(pieces.get("reasoning", ())):
            message["reasoning"] = reasoning
        if "tool_calls" in pieces:
            message["tool_calls"] = pieces["tool_calls"]
        self.messages.append(message)


class Tools:
    """Collects a chat's tools.

    A deferred tool is described at the place in the history where it is loaded. Listing it with the others would change
    the start of the prompt, and so begin a new trajectory.
    """

    def __init__(self) -> None:
        self._callable: dict[str, Json] = {}
        self._listed: dict[str, Json] = {}

    def add(self, name: str, given: Mapping[str, Any], parameters: object, *, is_listed: bool = True) -> None:
        """`given` may have the tool's `description` and `strict`."""
        if is_listed and name in self._listed:
            raise InvalidRequest("tools: two of them have the same name", "tools")
        fields = {"description": given.get("description"), "parameters": parameters, "strict": given.get("strict")}
        function = {"name": name} | {key: value for key, value in fields.items() if value is not None}
        self._callable[name] = {"type": "function", "function": function}
        if is_listed:
            self._listed[name] = self._callable[name]

    def describe(self, name: str, place: str) -> str:
        if name not in self._callable:
            raise refusal(place, f"{name[:200]!r} is not among the tools")
        return json.dumps(self._callable[name], ensure_ascii=False)

    def fields(self, body: Json) -> Json:
        """Return the chat's fields that offer these tools."""
        fields: Json = {"tools": list(self._callable.values()) or None}
        variables = body.get("chat_template_kwargs") or {}
        if 0 < len(self._listed) < len(self._callable) and isinstance(variables, dict):
            fields["chat_template_kwargs"] = {"tools": list(self._listed.values())} | variables
        return fields


def text_or_parts(result: object) -> object:
    """A tool's result that is neither, such as an object or a list of records, becomes JSON text."""
    is_parts = isinstance(result, list) and any(isinstance(one, dict) and "type" in one for one in result)
    if is_parts or isinstance(result, str) or result in (None, []):
        return result or ""
    return json.dumps(result, ensure_ascii=False)


def named_tool(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def items(given: object, place: str) -> Iterator[tuple[Any, str]]:
    """Yield each item of a list, and its place."""
    if not isinstance(given, list):
        raise refusal(place, "must be a list")
    for index, item in enumerate(given):
        yield item, f"{place}[{index}]"


def refusal(place: str, reason: str) -> InvalidRequest:
    return InvalidRequest(f"{place}: {reason}", place.partition("[")[0].partition(".")[0])


def unreadable(item: object, place: str, needs: Mapping[str, str]) -> InvalidRequest:
    """Say why an item could not be read. `needs` says what each supported type must have."""
    kind = item.get("type") if isinstance(item, dict) else None
    if not isinstance(kind, str):
        return refusal(place, f"must be an object whose type is one of {', '.join(needs)}")
    if kind in needs:
        return refusal(place, f"the type {kind!r} needs {needs[kind]}")
    return refusal(place, f"the type {kind[:200]!r} is not supported; this takes {', '.join(needs)}")
