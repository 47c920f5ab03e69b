"""Ways to ask each of the three APIs for the same thing, and requests that they refuse."""

import json
from functools import cache

import pytest
from pydantic import TypeAdapter

from tests.api.calls import post

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
HISTORY = {CHAT: "messages", RESPONSES: "input", MESSAGES: "messages"}
LIMIT = {CHAT: "max_tokens", RESPONSES: "max_output_tokens", MESSAGES: "max_tokens"}
ASK = {"role": "user", "content": "1 + 2?"}
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}
ADD = {"name": "add", "description": "Adds.", "parameters": SCHEMA}
TOOLS = {
    CHAT: [{"type": "function", "function": ADD}],
    RESPONSES: [{"type": "function", **ADD}],
    MESSAGES: [{"name": "add", "description": "Adds.", "input_schema": SCHEMA}],
}
both_apis = pytest.mark.parametrize("api", [RESPONSES, MESSAGES])


@cache
def makers_types(api):
    """The types of a whole reply and of an event. The imports take seconds, so they wait until a test runs."""
    from anthropic.types import Message, RawMessageStreamEvent
    from openai.types.responses import Response, ResponseStreamEvent

    types = (Response, ResponseStreamEvent) if api == RESPONSES else (Message, RawMessageStreamEvent)
    return tuple(map(TypeAdapter, types))


def events_in(text):
    frames = [frame.split("\n") for frame in text.removesuffix("\n\n").split("\n\n")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in frames]
    assert [name for name, _ in frames] == [f"event: {event['type']}" for event in events]
    return events


def ask(qwen, api, history=(ASK,), base="/v1", **fields):
    body = {HISTORY[api]: list(history), "return_token_ids": True, "seed": 1} | fields
    reply = post(qwen.http, base + api.removeprefix("/v1"), **body)
    if api == CHAT:
        return {"choice": reply["choices"][0]}
    makers_types(api)[0].validate_python(reply)
    return reply


def streamed(qwen, api, **fields):
    response = qwen.http.post(api, json={HISTORY[api]: [ASK], "seed": 1, "stream": True} | fields)
    events = events_in(response.text)
    for event in events:
        makers_types(api)[1].validate_python(event)
    return events


def prompt_of(qwen, api, history=(ASK,), **fields):
    reply = ask(qwen, api, history, **{LIMIT[api]: 1} | fields)
    return qwen.client.decode(reply["choice"]["prompt_token_ids"])


def sent_back(api, reply):
    """The reply, and a result for each of its calls."""
    if api == MESSAGES:
        calls = [block for block in reply["content"] if block["type"] == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": block["id"], "content": "3"} for block in calls]
        return [{"role": "assistant", "content": reply["content"]}, {"role": "user", "content": results or "Go on."}]
    calls = [item for item in reply["output"] if "call_id" in item]
    results = [{"type": item["type"] + "_output", "call_id": item["call_id"], "output": "3"} for item in calls]
    return reply["output"] + (results or [{"role": "user", "content": "Go on."}])


def user(*blocks):
    return [{"role": "user", "content": list(blocks)}]


PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "x+"}}
FORMAT = {"type": "json_schema", "schema": SCHEMA}
FROM_CHAT = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": "{}"}}]}
REFUSED = [
    (RESPONSES, {"system": "Be brief."}, "system: not supported"),
    (RESPONSES, {"text": FORMAT}, "text.type: not supported"),
    (RESPONSES, {"reasoning": {"enabled": False}}, "reasoning.enabled: not supported"),
    (RESPONSES, {"reasoning": {"efort": "none"}}, "reasoning.efort: no such field; did you mean effort?"),
    (RESPONSES, {"input": [ASK, FROM_CHAT]}, "input[1].tool_calls: "),
    (RESPONSES, {"tools": [{"type": "function", **TOOLS[MESSAGES][0]}]}, "tools[0].input_schema: "),
    (RESPONSES, {"tools": [PATCH], "tool_choice": "required"}, "tool_choice: the grammar of 'patch'"),
    (RESPONSES, {"tools": [PATCH], "tool_choice": {"type": "custom", "name": "patch"}}, "tool_choice: the grammar"),
    (MESSAGES, {"instructions": "Be brief."}, "instructions: not supported"),
    (MESSAGES, {"output_config": {"formt": FORMAT}}, "output_config.formt: no such field; did you mean format?"),
    (MESSAGES, {"messages": [ASK, FROM_CHAT]}, "messages[1].tool_calls: "),
    (
        MESSAGES,
        {"messages": [ASK, {"role": "assistant", "content": '{"a":'}], "output_config": {"format": FORMAT}},
        "output_config.format: it binds the whole answer",
    ),
    (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id: not supported"),
    (RESPONSES, {"background": True}, "background: not supported"),
    (RESPONSES, {"truncation": "auto"}, "truncation: not supported"),
    (RESPONSES, {"n": 2}, "n: not supported"),
    (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0]: the type 'web_search' is not supported"),
    (RESPONSES, {"tool_choice": {"type": "file_search"}}, "tool_choice: the type 'file_search' is not supported"),
    (RESPONSES, {"input": user({"type": "input_image"})}, "input[0].content[0]: the type 'input_image' is not"),
    (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "input[0]: the type 'item_reference' is not"),
    (RESPONSES, {"input": [{"type": "reasoning", "encrypted_content": "gA"}]}, "input[0]: encrypted_content"),
    (RESPONSES, {"input": [{"type": "function_call"}]}, "input[0]: the type 'function_call' needs call_id"),
    (RESPONSES, {"input": []}, "input: at least one"),
    (RESPONSES, {"max_output_tokens": 0}, "max_output_tokens: "),
    (RESPONSES, {"instruction": "Be brief."}, "instruction: no such field; did you mean instructions?"),
    (RESPONSES, {"reasoning": {"effort": "some"}}, "reasoning: "),
    (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "text: "),
    (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "a"}]}, "tools[0]: the type 'web_search_20250305'"),
    (MESSAGES, {"messages": user({"type": "image"})}, "messages[0].content[0]: the type 'image' is not supported"),
    (
        MESSAGES,
        {"messages": user({"type": "tool_result", "tool_use_id": "a", "content": [{"type": "image"}]})},
        "messages[0].content[0].content[0]: the type 'image'",
    ),
    (MESSAGES, {"messages": [{"role": "tool", "content": "3"}]}, "messages[0]: a message needs"),
    (MESSAGES, {"mcp_servers": [{"url": "a"}]}, "mcp_servers: not supported"),
    (MESSAGES, {"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management.edits[0]: "),
    (MESSAGES, {"stop_sequences": [1]}, "stop_sequences: "),
    (MESSAGES, {"temprature": 1}, "temprature: no such field"),
]
