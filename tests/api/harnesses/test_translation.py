"""The Responses and Messages APIs give the prompts and samples of the chats that they stand for."""

import json
import random

import pytest

from orchestrator.api.translators import messages_request, responses_request
from tests.api.calls import post
from tests.api.harnesses.calls import (
    ASK,
    CHAT,
    FORMAT,
    HISTORY,
    LIMIT,
    MESSAGES,
    PATCH,
    REFUSED,
    RESPONSES,
    SCHEMA,
    TOOLS,
    ask,
    both_apis,
    prompt_of,
    sent_back,
    streamed,
    user,
)
from tests.api.harnesses.fleet import CONTEXT, call, thought
from tests.api.test_fuzzing import value
from tests.stack import until


def test_the_three_apis_give_one_prompt_and_one_sample(qwen):
    function = {"name": "add", "arguments": '{"a": 1}'}
    calls = [{"id": one, "type": "function", "function": function} for one in "xy"]
    reply = {"role": "assistant", "content": "Sure.", "reasoning": "Hm.", "tool_calls": calls}
    results = [{"role": "tool", "tool_call_id": one, "content": one} for one in "xy"]
    chat = [{"role": "system", "content": "Be brief."}, ASK, reply, *results]
    items = [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": ASK["content"]}]},
        {"type": "reasoning", "summary": [], "encrypted_content": "regatta:Hm."},
        {"role": "assistant", "content": "Sure."},
        *({"type": "function_call", "call_id": one, **function} for one in "xy"),
        *({"type": "function_call_output", "call_id": one, "output": one} for one in "xy"),
    ]
    blocks = [{"type": "thinking", "thinking": "Hm."}, *({"type": "text", "text": text} for text in ("Su", "re."))]
    blocks += [{"type": "tool_use", "id": one, "name": "add", "input": {"a": 1}} for one in "xy"]
    results = [{"type": "tool_result", "tool_use_id": one, "content": [{"type": "text", "text": one}]} for one in "xy"]
    messages = [ASK, {"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1;", "Be brief.")]
    asked = {
        CHAT: (chat, {}),
        RESPONSES: (items, {"instructions": "Be brief."}),
        MESSAGES: (messages, {"system": system}),
    }
    found = []
    for api, (history, own) in asked.items():
        fields = own | {"tools": TOOLS[api], LIMIT[api]: 9, "temperature": 0.7, "top_p": 0.9, "top_k": 20}
        choice = ask(qwen, api, history, **fields)["choice"]
        found.append((choice["prompt_token_ids"], choice["token_ids"], choice["weight_versions"]))
    assert found[0] == found[1] == found[2]
    counted = post(qwen.http, MESSAGES + "/count_tokens", messages=messages, system=system, tools=TOOLS[MESSAGES])
    assert counted == {"input_tokens": len(found[0][0])}


@both_apis
@pytest.mark.parametrize(
    "says",
    [
        "",
        " Two\n\nlines. ",
        call("add", a=10**30, b=0.1, c="é\n"),
        f"{thought('Hm.')}Sure.\n{call('add')}\n{call('add')}",
    ],
)
def test_a_reply_that_is_sent_back_continues_the_trajectory(qwen, api, says):
    qwen.script(says, "Three.")
    episode, base = qwen.episode()
    first = ask(qwen, api, base=base, tools=TOOLS[api])
    ask(qwen, api, [ASK, *sent_back(api, first)], base=base, tools=TOOLS[api])
    assert qwen.said_in(episode) == [says, "Three."]


def test_a_stream_of_responses_adds_up_to_the_whole_reply(qwen):
    qwen.script(f"{thought('Add them all up.')}Sure, at once.\n{call('add', a=1)} And then.")
    fields = {"tools": TOOLS[RESPONSES], "include": ["message.output_text.logprobs"], "top_logprobs": 1}
    whole = ask(qwen, RESPONSES, **fields)
    qwen.steer("slow")
    events = streamed(qwen, RESPONSES, **fields)

    def joined(kind, field, empty):
        return sum((list(event[field]) for event in events if event["type"] == f"response.{kind}.delta"), empty)

    def without_ids(items):
        return [{name: value for name, value in item.items() if name not in ("id", "call_id")} for item in items]

    last = events[-1]["response"]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (events[0]["type"], events[-1]["type"], last["usage"]) == (
        "response.created",
        "response.completed",
        whole["usage"],
    )
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == last["output"]
    assert without_ids(last["output"]) == without_ids(whole["output"])
    reasoning, message, made = whole["output"]
    (text,) = message["content"]
    assert "".join(joined("reasoning_text", "delta", [])) == reasoning["content"][0]["text"] == "Add them all up."
    assert "".join(joined("output_text", "delta", [])) == text["text"]
    assert joined("output_text", "logprobs", []) == text["logprobs"] and len(text["logprobs"]) == len(
        whole["choice"]["token_ids"]
    )
    assert "".join(joined("function_call_arguments", "delta", [])) == made["arguments"] == '{"a": 1}'


def test_how_a_reply_ends(qwen):
    def stop(**fields):
        reply, (*_, last, _) = ask(qwen, MESSAGES, **fields), streamed(qwen, MESSAGES, **fields)
        assert last["delta"] == {name: reply[name] for name in ("stop_reason", "stop_sequence")}
        assert last["usage"] == reply["usage"]
        return *last["delta"].values(), reply["content"][-1]["text"]

    qwen.script("123456")
    assert stop() == ("end_turn", None, "123456")
    assert stop(stop_sequences=["45"]) == ("stop_sequence", "45", "123")
    assert stop(max_tokens=2) == ("max_tokens", None, "12")
    room = CONTEXT - post(qwen.http, MESSAGES + "/count_tokens", messages=[ASK])["input_tokens"]
    long = [{"role": "user", "content": ASK["content"] + "7" * (room - 3)}]
    assert stop(messages=long, max_tokens=128_000) == ("model_context_window_exceeded", None, "123")
    cut = streamed(qwen, RESPONSES, max_output_tokens=2)[-1]
    assert (cut["type"], cut["response"]["incomplete_details"]) == (
        "response.incomplete",
        {"reason": "max_output_tokens"},
    )


def test_a_message_that_the_assistant_began_is_continued(qwen):
    qwen.script("3.")
    episode, base = qwen.episode()
    first = ask(qwen, MESSAGES, [ASK, {"role": "assistant", "content": "It is "}], base=base)
    assert qwen.client.decode(first["choice"]["prompt_token_ids"]).endswith("It is ")
    assert first["content"] == [{"type": "text", "text": "3."}] and qwen.said_in(episode) == ["3."]


@pytest.mark.parametrize(
    ("api", "off", "on"),
    [
        (CHAT, {"reasoning_effort": "none"}, {"reasoning_effort": "low"}),
        (RESPONSES, {"reasoning": {"effort": "none"}}, {"reasoning": {"effort": "high", "summary": "auto"}}),
        (
            MESSAGES,
            {"thinking": {"type": "disabled"}, "output_config": {"effort": "low"}},
            {"thinking": {"type": "enabled", "budget_tokens": 1024}},
        ),
    ],
)
def test_each_api_switches_reasoning(qwen, api, off, on):
    assert prompt_of(qwen, api, **off) == prompt_of(qwen, api, **on) + "<think>\n\n</think>\n\n"


def test_a_chat_that_asks_for_reasoning_gets_it_apart_and_unconstrained(qwen):
    begun = [ASK, {"role": "assistant", "content": "<think>\nI will"}]
    fields = {"reasoning_effort": "high", "continue_final_message": True, "max_tokens": 9, "response_format": FORMAT}
    message = ask(qwen, CHAT, begun, **fields)["choice"]["message"]
    assert message["content"] == "" and not message["reasoning"].lstrip().startswith("{")


@pytest.mark.parametrize(
    ("api", "choice"),
    [
        (RESPONSES, {"type": "function", "name": "add"}),
        (RESPONSES, {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "add"}]}),
        (MESSAGES, {"type": "tool", "name": "add"}),
        (MESSAGES, {"type": "any", "disable_parallel_tool_use": True}),
    ],
)
def test_a_random_model_makes_the_call_that_it_must(qwen, api, choice):
    fields = {"parallel_tool_calls": False} if api == RESPONSES else {}
    reply = ask(qwen, api, tools=TOOLS[api], tool_choice=choice, enable_thinking=False, **fields)
    (made,) = reply["output" if api == RESPONSES else "content"]
    assert made["name"] == "add" and (made.get("input") or json.loads(made["arguments"])) in ({"a": 1}, {"a": 2})


def test_the_tools_that_codex_sends(qwen):
    tools = [
        {"type": "namespace", "name": "functions", "description": "", "tools": [PATCH]},
        {"type": "tool_search", "execution": "client", "parameters": SCHEMA},
        {"type": "web_search", "external_web_access": False},
    ]
    found = [{"type": "namespace", "name": "math", "description": "Sums.", "tools": TOOLS[RESPONSES]}]
    says = [
        call("tool_search", a=1),
        "\n".join([call("math.add", a=1), call("patch", input="x\n"), call("patch", b=1)]),
    ]
    qwen.script(*says, "Done.")
    episode, base = qwen.episode()
    history = [{"type": "additional_tools", "role": "developer", "tools": tools}, ASK]
    fields = {"base": base, "store": False, "text": {"verbosity": "low"}, "client_metadata": {"a": "b"}}
    (search,) = ask(qwen, RESPONSES, history, **fields)["output"]
    history += [search, {"type": "tool_search_output", "call_id": search["call_id"], "tools": found}]
    reply = ask(qwen, RESPONSES, history, **fields)
    ask(qwen, RESPONSES, history + sent_back(RESPONSES, reply), **fields)
    assert (search["type"], search["arguments"]) == ("tool_search_call", {"a": 1})
    assert [(item["type"], item["namespace"], item["name"], item.get("input")) for item in reply["output"]] == [
        ("function_call", "math", "add", None),
        ("custom_tool_call", "functions", "patch", "x\n"),
        ("custom_tool_call", "functions", "patch", '{"b": 1}'),
    ]
    assert qwen.said_in(episode) == [*says, "Done."]
    assert all(text in qwen.client.decode(qwen.trajectory["token_ids"]) for text in ("x+", "Sums.", "Adds."))


def test_the_deferred_tools_and_system_messages_that_claude_code_sends(qwen):
    says = [thought("Look.") + call("search"), thought("Add.") + call("add", a=1), "Done."]
    qwen.script(*says)
    episode, base = qwen.episode()
    search, deferred = {"name": "search", "input_schema": {}}, TOOLS[MESSAGES][0] | {"defer_loading": True}
    fields = {"base": base, "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}
    history = [ASK, {"role": "system", "content": "It is Monday.", "output_config": {"effort": "low"}}]
    history += sent_back(MESSAGES, ask(qwen, MESSAGES, history, tools=[search], **fields))
    history[-1]["content"][0]["content"] = [{"type": "tool_reference", "tool_name": "add"}]
    history[-1]["content"].append({"type": "text", "text": "Tool loaded."})
    history += sent_back(MESSAGES, ask(qwen, MESSAGES, history, tools=[search, deferred], **fields))
    history[-1]["content"][0]["is_error"] = True
    history += [
        {"role": "system", "content": [{"type": "tool_removal", "tool": {"type": "tool_reference", "name": "add"}}]}
    ]
    ask(qwen, MESSAGES, history, tools=[search, deferred], **fields)
    assert qwen.said_in(episode) == says
    text = qwen.client.decode(qwen.trajectory["token_ids"])
    assert [text.count(part) for part in ("It is Monday.", "Adds.", "Error: 3", "add is no longer")] == [1] * 4


@pytest.mark.parametrize("result", [{"hour": 1742}, [{"hour": 1742}], [1, "a"], 0, False])
def test_a_result_that_is_not_text_reaches_the_prompt_as_json(qwen, result):
    item = {"type": "function_call_output", "call_id": "a", "output": result}
    block = {"type": "tool_result", "tool_use_id": "a", "content": result}
    for api, history in ((RESPONSES, [item]), (MESSAGES, user(block))):
        assert f"<tool_response>\n{json.dumps(result)}\n" in prompt_of(qwen, api, [ASK, *history])


def test_nothing_of_a_messages_request_is_lost_or_added(qwen):
    assert "system\nBe brief.<" in prompt_of(qwen, MESSAGES, system="x-anthropic-billing-header: cch=1;\nBe brief.")
    failed = {"type": "tool_result", "tool_use_id": "a", "content": "3", "status": "failed"}
    assert "Error: 3" in prompt_of(qwen, MESSAGES, [ASK, *user(failed)])
    assert prompt_of(qwen, MESSAGES, [ASK, {"role": "assistant", "content": ""}]) == prompt_of(qwen, MESSAGES)


@both_apis
def test_an_aborted_reply_does_not_pass_for_a_whole_one(qwen, api):
    qwen.script("1234567890" * 40)
    qwen.steer("slow")
    with qwen.http.stream("POST", api, json={HISTORY[api]: [ASK], "stream": True}) as reply:
        lines = reply.iter_lines()
        next(line for line in lines if "text_delta" in line or "text.delta" in line)
        qwen.client.abort(abort_all=True)
        events = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]
    end = events[-1]["response"] if api == RESPONSES else events[-2] | events[-2]["delta"]
    assert end.get("status", end.get("stop_reason")) == ("incomplete" if api == RESPONSES else "max_tokens")
    assert end["choice"]["finish_reason"] == "abort"


def test_an_answer_that_cannot_fit_its_schema_says_so(qwen):
    fields = {"output_config": {"format": FORMAT}, "thinking": {"type": "disabled"}}
    allowed = qwen.client.text().encode("7", add_special_tokens=False)
    assert ask(qwen, MESSAGES, allowed_token_ids=allowed, **fields)["stop_reason"] == "schema_enforcement_failed"


def test_what_cannot_be_done_is_refused_by_name(qwen):
    for api, fields, start in REFUSED:
        refusal = post(qwen.http, api, 400, **{HISTORY[api]: [ASK], "stream": True} | fields)
        assert refusal["error"]["message"].startswith(start)
        assert (refusal.get("type"), refusal["error"]["type"]) == (
            "error" if api == MESSAGES else None,
            "invalid_request_error",
        )


def test_every_field_of_the_makers_requests_is_read_ignored_or_refused():
    from anthropic.types.message_create_params import MessageCreateParamsStreaming
    from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

    assert ResponseCreateParamsStreaming.__annotations__.keys() <= responses_request.OTHERS.known
    headers = {"user_profile_id", "workspace_id"}
    assert MessageCreateParamsStreaming.__annotations__.keys() - headers <= messages_request.OTHERS.known


@pytest.mark.parametrize("size", [CONTEXT, 200_000])
def test_a_full_context_is_named_in_the_words_that_harnesses_look_for(qwen, size):
    text, (_, base) = "7" * size, qwen.episode()
    chat = [{"role": "user", "content": text}]
    asked = [(start + api.removeprefix("/v1"), HISTORY[api], chat) for api in HISTORY for start in ("/v1", base)]
    asked += [
        ("/v1/completions", "prompt", text),
        ("/generate", "text", text),
        ("/inference/v1/generate", "token_ids", [5] * size),
    ]
    for path, field, prompt in asked:
        error = post(qwen.http, path, 400, **{field: prompt})["error"]
        assert error["message"].startswith(f"{field}: prompt is too long: "), path
        assert (
            f"tokens > {CONTEXT} maximum. This model's maximum context length is {CONTEXT} tokens" in error["message"]
        )
        assert error.get("code") == (None if path.endswith("/messages") else "context_length_exceeded")
    for start in ("/v1", base):
        assert post(qwen.http, start + "/messages/count_tokens", messages=chat)["input_tokens"] > size


def test_a_stream_that_fails_says_so_in_its_own_shape(qwen):
    import anthropic
    import openai

    http = qwen.start_api()
    qwen.client.pause()
    root, asked = str(http.base_url), {"model": "default", "stream": True}
    with (
        openai.OpenAI(base_url=root + "/v1", api_key="a") as one,
        anthropic.Anthropic(base_url=root, api_key="a") as two,
    ):
        responses = one.responses.create(**asked, input="a")
        messages = two.messages.create(**asked, messages=[ASK], max_tokens=9)
        http.process.stop()
        assert next(responses).response.status == "failed"
        for stream, error in ((responses, openai.APIError), (messages, anthropic.APIStatusError)):
            with pytest.raises(error, match="shutting down"):
                next(stream)


@both_apis
def test_a_turn_whose_agent_left_has_no_loss(qwen, api):
    qwen.script("1234567890" * 40)
    qwen.steer("slow")
    episode, base = qwen.episode()
    with qwen.http.stream("POST", base + api.removeprefix("/v1"), json={HISTORY[api]: [ASK], "stream": True}) as reply:
        next(line for line in reply.iter_lines() if "text_delta" in line or "text.delta" in line)
    until(lambda: qwen.total("running") == 0)
    (trajectory,) = qwen.client.end_episode(episode)["trajectories"]
    assert trajectory["branched"] == "unanswered" and not any(trajectory["loss_mask"])


def test_anthropics_client_sends_the_fleets_key_in_its_own_header(keyed):
    import anthropic

    asked = {"model": "tiny", "messages": [ASK], "max_tokens": 1}
    with anthropic.Anthropic(base_url=keyed.url, api_key=keyed.key) as client:
        assert client.messages.create(**asked).usage.output_tokens == 1
        with pytest.raises(anthropic.AuthenticationError) as refusal:
            client.with_options(api_key="wrong").messages.create(**asked)
        with pytest.raises(anthropic.NotFoundError) as missing:
            client.messages.batches.list()
    assert [caught.value.body["error"]["type"] for caught in (refusal, missing)] == [
        "authentication_error",
        "not_found_error",
    ]


def places_in(document):
    for key, inner in document.items() if isinstance(document, dict) else enumerate(document):
        yield document, key
        yield from places_in(inner) if isinstance(inner, dict | list) else ()


@both_apis
def test_a_random_value_anywhere_in_a_request_is_served_or_refused(qwen, api):
    qwen.script(f"{thought('Hm.')}Sure.\n{call('add', a=1)}")
    good = {HISTORY[api]: [ASK, *sent_back(api, ask(qwen, api, tools=TOOLS[api]))], "tools": TOOLS[api]}
    shape = responses_request.ResponsesBody if api == RESPONSES else messages_request.MessagesBody
    qwen.reset()
    chance, statuses = random.Random(0), set()
    for _ in range(200):
        body = json.loads(json.dumps(dict.fromkeys(shape.model_fields) | good))
        holder, key = chance.choice(list(places_in(body)))
        holder[key] = value(chance)
        reply = qwen.http.post(api, content=json.dumps(body | {LIMIT[api]: 1}))
        assert reply.status_code in (200, 400, 404), (body, reply.text)
        statuses.add(reply.status_code)
    assert {200, 400} <= statuses
