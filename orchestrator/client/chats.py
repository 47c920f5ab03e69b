"""Makes a prompt of a chat as data sets hold it: in ShareGPT's form, or with its reference answer at the end."""

import json
import logging
from collections.abc import Mapping
from functools import cache
from typing import Any

from more_itertools import always_iterable, rstrip

from orchestrator.errors import InvalidRequest

SHAREGPT = "conversations"
_ROLES = {"human": "user", "observation": "tool", "function_response": "tool"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "model"), "assistant")

warn_once = cache(logging.getLogger(__name__).warning)


def as_prompt(chat: list[Any], row: Mapping[str, Any], system: object) -> dict[str, Any]:
    """Return the `messages` and `tools` for a row's chat. ShareGPT's `system` column comes before its messages."""
    messages = [_from_sharegpt(message) for message in chat]
    if isinstance(system, str) and system.strip() and messages[:1] != [first := {"role": "system", "content": system}]:
        messages.insert(0, first)
    if not row.get("continue_final_message") and "add_generation_prompt" not in row:
        messages = _without_answer(messages)
    return {"messages": messages, "tools": _decoded(row.get("tools") or None, "tools")}


def _without_answer(messages: list[Any]) -> list[Any]:
    asked = list(rstrip(messages, lambda message: isinstance(message, dict) and message.get("role") == "assistant"))
    if len(asked) < len(messages):
        advice = "give the row continue_final_message to go on with it, or add_generation_prompt to keep it"
        if not asked:
            raise InvalidRequest(f"messages: the chat has only the assistant's answer; {advice}", "messages")
        warn_once(f"where a chat ends with the assistant's answer, that is left out of the prompt; {advice}")
    return asked


def _from_sharegpt(message: Any) -> Any:
    match message:
        case {"role": str()}:
            return message
        case {"from": "function_call", "value": calls}:
            functions = always_iterable(_decoded(calls, "function_call"), dict)
            return {"role": "assistant", "tool_calls": [{"type": "function", "function": one} for one in functions]}
        case {"from": str(sender), "value": content, **others}:
            return others | {"role": _ROLES.get(sender.lower(), sender.lower()), "content": content}
    return message


def _decoded(value: object, name: str) -> Any:
    """Data sets keep tools and calls as JSON text, since their shapes differ from row to row."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{name}: not valid JSON ({error})", name) from None
