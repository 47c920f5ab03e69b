"""Tool calls and reasoning through the `openai` package, with real templates given by --chat-template."""

import json

import openai
import pytest

from tests.api.calls import post
from tests.stack import Stack, until
from tests.text.reference.cases import HERE
from tests.tiny import write_tiny_model

CHAT = "/v1/chat/completions"
ASK = [{"role": "user", "content": "1 + 2?"}]
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
NUMBERS = {"type": "object", "properties": {"a": DIGIT, "b": DIGIT}, "required": ["a", "b"]}
TOOLS = [
    {"type": "function", "function": {"name": "add", "parameters": NUMBERS}},
    {"type": "function", "function": {"name": "wait"}},
]
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n</tool_call>'
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    with Stack(folder, write_tiny_model(folder / "model", max_position_embeddings=2048)) as stack:
        stack.start(coordinator={"chat_template": HERE / "templates/qwen3.jinja"})
        stack.http = stack.start_api()
        with openai.OpenAI(base_url=str(stack.http.base_url.join("/v1")), api_key="none", max_retries=0) as client:
            stack.chats = client.chat.completions
            yield stack


def ask(stack, says=None, extra=None, **fields):
    """The choices of a reply, checked against its stream. `says` makes the model write that text."""
    forced = {"structured_outputs": {"choice": [says]}, "parse_reasoning": "<think>" in says} if says else {}
    extra = {"return_token_ids": True} | forced | (extra or {})
    asked = {"model": "default", "messages": ASK, "tools": TOOLS, "seed": 1, "max_tokens": 400, "logprobs": True}
    asked |= fields | {"extra_body": extra}
    whole, state = stack.chats.create(**asked), openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in stack.chats.create(**asked, stream=True):
        state.handle_chunk(chunk)
    streamed = sorted(state.current_completion_snapshot.choices, key=lambda choice: choice.index)
    assert list(map(summary, streamed)) == list(map(summary, whole.choices))
    for choice, other in zip(whole.choices, streamed, strict=True):
        assert choice.logprobs == other.logprobs and len(choice.logprobs.content) == len(choice.token_ids)
    return whole.choices


def summary(choice):
    message = choice.message
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]
    return getattr(message, "reasoning_content", None), message.content, calls, choice.finish_reason


def test_a_loop_renders_back_to_what_the_model_wrote(qwen):
    says, text = f"<think>\nAdd them.\n</think>\n\nSure.\n{CALL}\n{CALL}", qwen.client.text()
    choice, other = ask(qwen, says, n=2)
    assert summary(choice) == ("Add them.", "Sure.", [("add", {"a": 1, "b": 2})] * 2, "tool_calls")
    assert choice.message.reasoning == "Add them." and text.decode(choice.token_ids) == says
    assert len({call.id for one in (choice, other) for call in one.message.tool_calls}) == 4
    assert choice.prompt_token_ids == qwen.client.encode(ASK, tools=TOOLS)

    results = [{"role": "tool", "tool_call_id": call.id, "content": "3"} for call in choice.message.tool_calls]
    [answer] = ask(qwen, "Three.", messages=[*ASK, choice.message, *results])
    assert summary(answer) == (None, "Three.", [], "stop")
    before, after = (text.decode(one.prompt_token_ids) for one in (choice, answer))
    assert after.startswith(f"{before}{says}<|im_end|>\n<|im_start|>user\n<tool_response>\n3\n")


def test_a_malformed_call_is_content_and_keeps_its_ids(qwen):
    broken, decode = CALL.replace("2}", "2"), qwen.client.text().decode
    [choice] = ask(qwen, broken)
    assert summary(choice) == (None, broken, [], "stop") and decode(choice.token_ids) == broken
    [cut] = ask(qwen, tool_choice="required", max_tokens=30, extra=NO_THINKING)
    assert summary(cut) == (None, decode(cut.token_ids), [], "length") and cut.message.content.startswith("<tool_call>")
    [closed] = ask(qwen, CALL + " and more", stop="</tool_call>")
    assert summary(closed) == (None, None, [("add", {"a": 1, "b": 2})], "tool_calls")


def test_only_a_chat_that_may_call_tools_is_parsed_unless_it_asks(qwen):
    def message(**fields):
        body = {"messages": ASK, "structured_outputs": {"choice": [says]}, **fields}
        return post(qwen.http, CHAT, **body)["choices"][0]["message"]

    says = f"<think>\nHm.\n</think>\n\n{CALL}"
    own_ids = {"tools": TOOLS, "prompt_token_ids": [5, 6]}
    for fields in ({}, own_ids, {"tools": TOOLS, "tool_choice": "none"}, {"tools": [], "separate_reasoning": True}):
        assert message(**fields) == {"role": "assistant", "content": says}
    separated = {"role": "assistant", "content": CALL, "reasoning": "Hm.", "reasoning_content": "Hm."}
    assert message(parse_reasoning=True) == separated
    assert message(tools=TOOLS, separate_reasoning=False)["content"] == "<think>\nHm.\n</think>"


def test_a_random_model_makes_the_calls_that_it_must(qwen):
    def names(**fields):
        found = []
        for choice in ask(qwen, n=8, extra=NO_THINKING, temperature=5, **fields):
            reasoning, content, calls, finish_reason = summary(choice)
            assert (reasoning, content) == (None, None) or finish_reason == "length"
            assert all(list(arguments) == (["a", "b"] if name == "add" else []) for name, arguments in calls)
            found.append(tuple(name for name, _ in calls))
        return set(found)

    assert max(map(len, names(tool_choice="required"))) > 1
    assert names(tool_choice="required", parallel_tool_calls=False) == {("add",), ("wait",)}
    [forced] = ask(
        qwen,
        tools=TOOLS[1:],
        tool_choice="required",
        parallel_tool_calls=False,
        extra={"prompt_token_ids": [5, 6], "parse_reasoning": False},
    )
    assert summary(forced) == (None, None, [("wait", {})], "tool_calls")
    assert names(tool_choice={"type": "function", "function": {"name": "add"}}) == {("add",)}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    assert {name for calls in names(tool_choice=allowed) for name in calls} == {"wait"}


SUM = {"const": {"sum": 3}}


@pytest.mark.parametrize(
    "constraint",
    [
        {"structured_outputs": {"json": SUM}},
        {"regex": "\\{.sum.:3\\}"},
        {"guided_choice": ['{"sum":3}']},
        {"ebnf": 'root ::= "{" ["] "sum" ["] ":3}"'},
    ],
)
def test_every_spelling_of_a_constraint_binds_only_the_answer(qwen, constraint):
    def messages(*begun, **fields):
        body = {"messages": [*ASK, *begun], "continue_final_message": bool(begun), "parse_reasoning": True, "seed": 1}
        return [one["message"] for one in post(qwen.http, CHAT, **body, **constraint, **fields)["choices"]]

    free = messages(n=16, temperature=5, max_tokens=40)
    assert {"reasoning" if "reasoning" in one else "sum" in one["content"] for one in free} == {"reasoning", True}
    (begun,) = messages({"role": "assistant", "content": "<think>\nI will first"}, max_tokens=20, min_tokens=20)
    assert begun["reasoning"] and begun["content"] == ""


def test_a_response_format_leaves_room_for_reasoning_and_calls(qwen):
    form = {"type": "json_schema", "json_schema": {"name": "sum", "schema": SUM}}
    kinds = set()
    for choice in ask(qwen, n=24, response_format=form, temperature=5, max_tokens=100, parallel_tool_calls=False):
        reasoning, content, calls, _ = summary(choice)
        kinds.add("reasoning" if reasoning else "call" if calls else str(json.loads(content)))
    assert kinds == {"reasoning", "call", "{'sum': 3}"}


def test_bad_tools_are_refused_by_name(qwen):
    def tool(**function):
        return {"tools": [{"type": "function", "function": {"name": "f", **function}}], "tool_choice": "required"}

    for name, fields in [
        ("tools", {"tools": [{"type": "function"}]}),
        ("tools", {"tools": [{"type": "custom", "custom": {"name": "f"}}]}),
        ("tools", {"tools": TOOLS * 2}),
        ("tools", tool(parameters={"properties": {"a": {"$ref": "#/nowhere"}}})),
        ("tools", tool(parameters={"properties": {"a": {"type": "array", "uniqueItems": True}}}, strict=True)),
        ("tool_choice", {"tool_choice": "any"}),
        ("tool_choice", {"tool_choice": {"type": "function", "function": {"name": "other"}}}),
        ("tool_choice", {"tools": [], "tool_choice": "required"}),
        ("parallel_tool_calls", {"parallel_tool_calls": "some"}),
        ("regex", {"tool_choice": "required", "regex": "a"}),
    ]:
        assert post(qwen.http, CHAT, 400, **{"messages": ASK, "tools": TOOLS} | fields)["error"]["param"] == name


def test_a_running_api_and_client_follow_a_coordinator_with_another_template(qwen):
    def restart(template):
        qwen.coordinator.stop()
        qwen.start_coordinator(chat_template=HERE / f"templates/{template}.jinja")

    def speaks(word):
        ids = post(qwen.http, "/tokenize", messages=ASK)["tokens"]
        return word in qwen.client.decode(ids) and ids == qwen.client.encode(ASK)

    assert speaks("<|im_start|>")
    restart("llama3_1")
    until(lambda: speaks("<|eot_id|>"))
    for choice in ask(qwen, n=2, tool_choice="required", parallel_tool_calls=False):
        _, content, [(name, arguments)], finish_reason = summary(choice)
        assert (content, finish_reason) == (None, "tool_calls")
        assert qwen.client.decode(choice.token_ids) == json.dumps({"name": name, "parameters": arguments})
    restart("qwen3")
    until(lambda: speaks("<|im_start|>"))
