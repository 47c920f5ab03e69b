"""Every part of a chat reaches the prompt, or the chat is refused."""

import json
import random
import re
from itertools import count

import pytest

from orchestrator.errors import InvalidRequest
from orchestrator.text.chat_template import MAX_TOOLS, ChatTemplate
from orchestrator.text.model_text import ModelText, read_options
from tests.text.reference.cases import ASK, HERE, TEMPLATES, TOOL
from tests.text.templates import ALTERNATES, DESCRIBES, FIRST_CALL, THREE_ROLES, XML
from tests.tiny import CHAT_TEMPLATE, write_tiny_model

SOURCES = {name: (HERE / f"templates/{name}.jinja").read_text() for name in TEMPLATES}
SOURCES |= {"describes": DESCRIBES, "xml": XML, "three roles": THREE_ROLES, "first call": FIRST_CALL}
SOURCES |= {"alternates": ALTERNATES, "plain": CHAT_TEMPLATE}


def render(source, messages, **fields):
    return ChatTemplate({"default": source}, {}).render(messages, **fields)


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(name="add", arguments='{"a": 1}'):
    return {"id": "1", "type": "function", "function": {"name": name, "arguments": arguments}}


def random_chat(chance):
    words = (f"w{number}w" for number in count())
    messages = [says("system", next(words)) for _ in range(chance.randrange(3))] + [says("user", next(words))]
    for _ in range(chance.randrange(4)):
        arguments = [json.dumps({next(words): next(words)}), '{"' + next(words), f'["{next(words)}"]']
        calls = [call(next(words), one) for one in chance.sample(arguments, chance.randrange(3))]
        text = {chance.choice(["content", "refusal"]): next(words)} if not calls or chance.random() < 0.5 else {}
        messages.append({"role": "assistant", "tool_calls": calls} | text)
        for _ in calls:
            results = [next(words), {"hour": next(words)}, [{"text": next(words), "source": next(words)}]]
            messages.append(says("tool", chance.choice(results)))
        if not calls or chance.random() < 0.3:
            messages.append(says(chance.choice(["user", "system", "developer"]), next(words)))
    return messages, [{"function": {"name": next(words)}} for _ in range(chance.randrange(3))] or None


@pytest.mark.parametrize("name", SOURCES)
def test_every_part_of_a_chat_is_in_the_prompt(name):
    template = ChatTemplate({"default": SOURCES[name]}, {})
    for seed in range(100):
        messages, tools = random_chat(random.Random(seed))
        text = template.render(messages, tools=tools)
        assert set(re.findall(r"w\d+w", text)) == set(re.findall(r"w\d+w", json.dumps([messages, tools]))), seed
        assert "{'hour" not in text and "{'w" not in text, seed


@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.parametrize("result", [{"hour": 1742, "é": None}, [1, True], [], 1742, False], ids=json.dumps)
def test_a_structured_result_is_json_text(name, result):
    text = render(SOURCES[name], [ASK, says("assistant", "", tool_calls=[call()]), says("tool", result)])
    assert json.dumps(result, ensure_ascii=False) in text


@pytest.mark.parametrize("name", ["describes", "qwen3", "llama3_1", "three roles"])
@pytest.mark.parametrize("role", ["system", "developer"])
def test_a_later_instruction_leaves_the_prompt_before_it_alone(name, role):
    history = [says(role, "Be brief."), ASK]
    later = render(SOURCES[name], [*history, says("assistant", "3"), says(role, "Be kind.")])
    assert later.startswith(render(SOURCES[name], history)) and "Be kind." in later


def test_reasoning_is_dropped_only_where_the_template_means_to():
    reply = says("assistant", "It is", reasoning="Add them.")
    assert "<think>\nAdd them.\n</think>\nIt is" in render(DESCRIBES, [ASK, reply, ASK])
    for earlier in (reply, says("assistant", "<think>Add them.</think>It is")):
        assert "Add them." not in render(SOURCES["qwen3"], [ASK, earlier, ASK])
    for answer in ("Write </think> last.", "<think>Hm.</think>Write </think> last."):
        assert "Write </think> last." in render(SOURCES["qwen3"], [ASK, says("assistant", answer), ASK])


@pytest.mark.parametrize("name", SOURCES)
def test_a_continued_message_keeps_its_reasoning_and_calls(name):
    last = says("assistant", "Sure.", reasoning="Add them.", tool_calls=[call("plus")])
    text = render(SOURCES[name], [ASK, last], continue_final_message=True)
    assert text.index("Add them.") < text.index("Sure.") < text.index("plus")


@pytest.mark.parametrize(
    ("source", "messages", "fields", "reason"),
    [
        (THREE_ROLES, [ASK, says("User", "a")], {}, r"^messages\[1\].*content.*'User'"),
        ("{{ messages[-1].content }}", [says("user", "a"), ASK], {}, r"^messages\[0\]"),
        ("{{ messages[0].content[:50] }}", [says("user", "a" * 99)], {}, r"^messages\[0\]"),
        (CHAT_TEMPLATE, [ASK], {"documents": [{"text": "a"}]}, r"^documents\[0\]"),
        (CHAT_TEMPLATE, [says("tool", [{"type": "image_url", "image_url": {"url": "a"}}])], {}, "must be text"),
        (CHAT_TEMPLATE, [says("assistant", None, audio={"id": "a"})], {}, "audio"),
    ],
)
def test_what_cannot_be_delivered_is_refused_by_name(source, messages, fields, reason):
    with pytest.raises(InvalidRequest, match=reason):
        render(source, messages, **fields)


def test_a_templates_error_quotes_the_chat_as_it_was_sent():
    with pytest.raises(InvalidRequest, match=r"failed: not a$"):
        render("{{ raise_exception('not ' + messages[0].content) }}", [says("user", "a")])


def test_a_prompt_lists_a_limited_number_of_tools():
    tools = [{"function": {"name": f"t{number}"}} for number in range(MAX_TOOLS + 1)]
    assert f"'t{MAX_TOOLS}'" in render(DESCRIBES, [ASK], tools=tools[1:])
    with pytest.raises(InvalidRequest, match=r"^tools: a prompt may list at most 2048"):
        render(DESCRIBES, [ASK], tools=tools)


def test_a_template_gets_the_nearest_effort_that_it_knows(tmp_path):
    source = (
        "{{ raise_exception('?') if reasoning_effort not in ['low', 'medium', 'xhigh'] }}"
        "{{ messages[0].content }} {{ reasoning_effort }} {{ enable_thinking }}"
    )
    model = ModelText(write_tiny_model(tmp_path))
    model.template = ChatTemplate({"default": source}, {})
    shown = {"none": "low False", "minimal": "low True", "medium": "medium True", "high": "xhigh True"}
    for effort, end in shown.items():
        assert model.render_chat({"messages": [ASK], "reasoning_effort": effort}).endswith(end)


def test_a_tools_objects_may_be_json_text():
    function = TOOL["function"] | {"parameters": json.dumps(TOOL["function"]["parameters"])}
    assert read_options({"tools": [TOOL | {"function": json.dumps(function)}]}).tools == [TOOL]
    with pytest.raises(InvalidRequest, match=r"^tools\[0\]\.function\.parameters: must be an object"):
        read_options({"tools": [{"function": {"name": "add", "parameters": "a, b"}}]})
