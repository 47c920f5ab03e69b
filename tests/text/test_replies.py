"""A sample's text divided into reasoning, content and tool calls."""

import json
import random
from dataclasses import replace
from itertools import pairwise

import pytest

from orchestrator.text.replies import ReplyParser, ReplyRules

TOOLS = {"add": {"properties": {"a": {"type": "number"}}}, "write": {}}
HERMES = ReplyRules("optional", "hermes", TOOLS)
LLAMA = ReplyRules("none", "llama", TOOLS)
XML = ReplyRules("optional", "xml", TOOLS)
FUNCTION, TYPED = "<function=add>\n<parameter=a>\n1.50\n</parameter>\n</function>", '{"a": 1.5}'
ADD, ARGUMENTS = '{"name": "add", "arguments": {"a": 1.50}}', '{"a": 1.50}'
BARE = '{"name": "add", "parameters": {"a": 1.50}}'
MARKERS_IN_A_STRING = r'{"text": "\"</tool_call> <tool_call>\\"}'


def tagged(call=ADD):
    return f"<tool_call>\n{call}\n</tool_call>"


def parts(message):
    assert message.get("reasoning") == message.get("reasoning_content")
    calls = [call["function"]["arguments"] for call in message.get("tool_calls", [])]
    return message.get("reasoning"), message["content"], calls


@pytest.mark.parametrize(
    ("rules", "text", "expected"),
    [
        (HERMES, "", (None, "", [])),
        (HERMES, " a <b> \n", (None, " a <b> \n", [])),
        (HERMES, tagged(), (None, None, [ARGUMENTS])),
        (HERMES, f"Sure.\n{tagged()}\n{tagged()}\n", (None, "Sure.", [ARGUMENTS] * 2)),
        (HERMES, f"a\n{tagged()}\nb", (None, "a\nb", [ARGUMENTS])),
        (HERMES, '<tool_call>{ "arguments" : { } , "name":"add" }</tool_call>', (None, None, ["{ }"])),
        (HERMES, tagged('{"name": "add"}'), (None, None, ["{}"])),
        (
            HERMES,
            tagged(f'{{"name": "write", "arguments": {MARKERS_IN_A_STRING}}}'),
            (None, None, [MARKERS_IN_A_STRING]),
        ),
        (HERMES, tagged('{"name": "add') + "\n" + tagged(), (None, tagged('{"name": "add'), [ARGUMENTS])),
        (HERMES, f"<tool_call>{tagged()}", (None, "<tool_call>", [ARGUMENTS])),
        (HERMES, f'{tagged()}\n<tool_call>\n{{"na', (None, '\n<tool_call>\n{"na', [ARGUMENTS])),
        (HERMES, "<think>\nHm.\n\nYes.\n</think>\n\nThree.", ("Hm.\n\nYes.", "Three.", [])),
        (HERMES, f"\n<think>{tagged()}</think>\n\n{tagged()}", (None, None, [ARGUMENTS] * 2)),
        (HERMES, f"<think>\nHm.\n{tagged()}", ("Hm.", None, [ARGUMENTS])),
        (HERMES, f"<think>\nHm.\n{tagged()}\n</think>\n\nDone.", ("Hm.", "\nDone.", [ARGUMENTS])),
        (HERMES, '<think>Use "<tool_call>{" now</think>a', ('Use "<tool_call>{" now', "a", [])),
        (replace(HERMES, is_enforced=True), f"<think>{tagged()}</think>a", (tagged(), "a", [])),
        (HERMES, f"<tool_call>{ADD}<tool_call>{ADD}\n", (None, None, [ARGUMENTS] * 2)),
        (ReplyRules("begun"), "\nadd.\n</think>\n\n3", ("\nadd.", "3", [])),
        (XML, f"Sure.\n\n{tagged(FUNCTION)}\n{tagged(FUNCTION)}", (None, "Sure.", [TYPED] * 2)),
        (XML, f"<think>Hm.\n{tagged(FUNCTION * 2)}", ("Hm.", None, [TYPED] * 2)),
        (XML, f"Sure.\n{FUNCTION}\n</tool_call>", (None, "Sure.", [TYPED])),
        (XML, tagged(FUNCTION.replace("</parameter>\n", "")), (None, None, [TYPED])),
        (XML, tagged(FUNCTION.replace("\n</function>", "")) * 2, (None, None, [TYPED] * 2)),
        (XML, tagged("<function=write>\n</function>"), (None, None, ["{}"])),
        (XML, tagged(FUNCTION.replace("add", "sub")), (None, tagged(FUNCTION.replace("add", "sub")), [])),
        (XML, "<tool_call>\n" + FUNCTION[:32], (None, "<tool_call>\n" + FUNCTION[:32], [])),
        (XML, tagged(FUNCTION.replace("1.50", " </tool_call>\n")), (None, None, ['{"a": " </tool_call>\\n"}'])),
        (HERMES, "<think>\nHm.\n</thi", ("Hm.\n</thi", "", [])),
        (HERMES, "<think>\n\n</think>\n\n a", (None, " a", [])),
        (HERMES, "a <think>b</think>", (None, "a <think>b</think>", [])),
        (HERMES, " <thi", (None, " <thi", [])),
        (ReplyRules("open"), f"Hm.\n</think>\n\n{tagged()}\n", ("Hm.", f"{tagged()}\n", [])),
        (ReplyRules("none", "hermes", TOOLS, parallel=False), tagged() * 2, (None, tagged(), [ARGUMENTS])),
        (ReplyRules(), f" <think>a</think>{tagged()} ", (None, f" <think>a</think>{tagged()} ", [])),
        (LLAMA, f"\n{BARE}\n", (None, None, [ARGUMENTS])),
        (LLAMA, f"<|python_tag|>{BARE}", (None, None, [ARGUMENTS])),
        (LLAMA, '{"type": "function", ' + BARE[1:], (None, None, [ARGUMENTS])),
        (LLAMA, f"{BARE}; {BARE}", (None, None, [ARGUMENTS] * 2)),
        (LLAMA, f"{BARE}\n{BARE};", (None, None, [ARGUMENTS] * 2)),
        (LLAMA, f"Sure.\n<|python_tag|>{BARE};{BARE}; so", (None, "Sure.; so", [ARGUMENTS] * 2)),
        (replace(LLAMA, parallel=False), f"{BARE}; {BARE}", (None, f"; {BARE}", [ARGUMENTS])),
        (LLAMA, f"Use {BARE}", (None, f"Use {BARE}", [])),
    ],
)
def test_a_reply_is_divided(rules, text, expected):
    assert parts(rules.message(text, "key")) == expected


@pytest.mark.parametrize(
    "call",
    [
        "",
        ADD[:-1],
        f"[{ADD}]",
        "{'name': 'add', 'arguments': {}}",
        '{"name": "unknown", "arguments": {}}',
        '{"name": ["add"], "arguments": {}}',
        '{"arguments": {}}',
        '{"name": "add", "args": {"a": 1}}',
        '{"name": "add", "arguments": "{}"}',
        '{"name": "add", "arguments": {"a": NaN}}',
        r'{"name": "add", "arguments": {"a": "\ud800"}}',
        pytest.param('{"name": "add", "arguments": {"a": ' + "[" * 9999 + "]" * 9999 + "}}", id="deep"),
    ],
)
def test_a_malformed_call_is_content_to_the_letter(call):
    for rules, text in [(HERMES, f" a\n{tagged(call)}\n"), (LLAMA, f" {call}\n")]:
        assert rules.message(text, "key") == {"role": "assistant", "content": text}


def test_a_call_that_is_cut_off_anywhere_is_content():
    for rules, text in [(HERMES, f"<tool_call>\n{ADD}"), (LLAMA, BARE), (XML, f"<tool_call>\n{FUNCTION}")]:
        assert all(parts(rules.message(text[:end], "key")) == (None, text[:end], []) for end in range(len(text)))


def test_a_stop_string_may_be_the_closing_marker():
    unclosed = "<tool_call>\n" + FUNCTION.removesuffix("</function>")
    assert parts(XML.message(unclosed, "key", "</function>")) == (None, None, [TYPED])
    assert parts(XML.message(unclosed, "key", "Observation:")) == (None, unclosed, [])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({}, "true", "true"),
        ({"type": "integer"}, "12345678901234567890123", 12345678901234567890123),
        ({"type": "int"}, "+7", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "None", "None"),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "None", None),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"$ref": "#/$defs/point"}, '{"x": [1]}', {"x": [1]}),
        ({"$ref": "#/properties/a"}, "1", "1"),
    ],
)
def test_an_xml_value_gets_its_parameters_type(schema, text, value):
    tool = {"properties": {"a": schema}, "$defs": {"point": {"type": "object"}}}
    message = replace(XML, tools={"add": tool}).message(tagged(FUNCTION.replace("1.50", text)), "key")
    assert parts(message)[2] == [json.dumps({"a": value})]


def test_ids_differ_between_calls_and_samples_but_not_between_readings():
    first, again, other = (HERMES.message(tagged() * 2, key)["tool_calls"] for key in "aab")
    assert first == again and len({call["id"] for call in first + other}) == 4
    assert first[0] == {"id": first[0]["id"], "type": "function", "function": {"name": "add", "arguments": ARGUMENTS}}


def streamed(rules, pieces, stop):
    parser, message = ReplyParser(rules, "key"), {"role": "assistant", "content": None}
    for delta in [*map(parser.feed, pieces[:-1]), parser.finish(pieces[-1], stop)]:
        for name, added in delta.items():
            message[name] = added if message.get(name) is None else message[name] + added
    calls = message.get("tool_calls", [])
    assert [call.pop("index") for call in calls] == list(range(len(calls)))
    return message


def test_any_stream_adds_up_to_the_whole_reply():
    generator, with_calls = random.Random(0), 0
    words = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", ADD, BARE, tagged(), tagged()]
    words += [tagged(f'{{"name": "write", "arguments": {MARKERS_IN_A_STRING}}}'), *'\n\n "\\<{}é', "</tool", "<th"]
    words += [FUNCTION, tagged(FUNCTION), "<function=add>", "</function>", "<parameter=a>", ";"]
    for _ in range(6000):
        reasoning = generator.choice(["none", "optional", "open", "begun"])
        rules = ReplyRules(
            reasoning, generator.choice([None, "hermes", "llama", "xml"]), TOOLS, generator.random() < 0.8
        )
        text = "".join(generator.choices(words, k=generator.randrange(9)))
        stop = generator.choice(["", "</tool_call>"])
        whole = rules.message(text, "key", stop)
        cuts = sorted(generator.choices(range(len(text) + 1), k=generator.choice([1, 3, 2 * len(text)])))
        assert streamed(rules, [text[a:b] for a, b in pairwise([0, *cuts, len(text)])], stop) == whole, (rules, text)
        with_calls += "tool_calls" in whole
        assert all(isinstance(json.loads(arguments), dict) for arguments in parts(whole)[2])
        if "tool_calls" not in whole and reasoning == "none":
            assert whole["content"] == text
    assert with_calls > 300


def test_text_and_finished_calls_are_not_held_until_the_end():
    parser = ReplyParser(HERMES, "key")
    assert parser.feed("<think>\nHm.\n</") == {"reasoning": "Hm.", "reasoning_content": "Hm."}
    assert parser.feed("think>\n\nSure.\n<tool_") == {"content": "Sure."}
    assert parser.feed(f"call>{ADD}") == {}
    assert parser.feed("</tool_call>")["tool_calls"][0]["function"] == {"name": "add", "arguments": ARGUMENTS}
