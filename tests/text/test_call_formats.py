"""Templates' formats of calls: how they are recognised, rendered back and enforced."""

import json
import random

import jsonschema
import numpy as np
import pytest

from orchestrator.errors import InvalidRequest, StartupError
from orchestrator.text.chat_template import read_template, with_template
from orchestrator.text.formats import MARKERS
from orchestrator.text.grammars import Grammars
from orchestrator.text.model_text import ModelText
from orchestrator.text.replies import ReplyRules
from orchestrator.text.reply_grammar import arguments_schema, reply_grammar
from tests.text.reference.cases import ASK, HERE, RESULT, TOOL
from tests.text.templates import DESCRIBES, XML
from tests.tiny import CHAT_TEMPLATE, byte_level_tokenizer

REAL = {name: (HERE / f"templates/{name}.jinja").read_text() for name in ("qwen2_5", "qwen3", "llama3_1")}
UNPADDED = CHAT_TEMPLATE.replace(
    "{{ eos_token }}", "{% for c in message.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
)
UNKNOWN = "{% for c in messages[-1].tool_calls %}<tool_call>{{ c.function.name }}(){% endfor %}"
TAGGED = "<tool_call>\n<function=add>\n<parameter=b>\n2\n</parameter>\n"
TAGGED += "<parameter=a>\né\n</parameter>\n</function>\n</tool_call>"
CALL = '<tool_call>\n{"name": "add", "arguments": {"b": 2, "a": "é"}}\n</tool_call>'
BARE = '{"name": "add", "parameters": {"b": 2, "a": "é"}}'
THOUGHT = "<think>\nAdd <them>.\n</think>\n"
SCHEMA = {"properties": {"b": {"type": "integer"}, "a": {"type": "string", "format": "unheard-of"}}, "required": ["b"]}


def model(folder, template, special=None):
    """The markers are special tokens, other added tokens, or with `None` ordinary text."""
    description = byte_level_tokenizer()
    for token_id, marker in enumerate(() if special is None else MARKERS, 300):
        added = description["added_tokens"]
        added.append(added[0] | {"id": token_id, "content": marker, "special": special})
    (folder / "tokenizer.json").write_text(json.dumps(description))
    (folder / "chat_template.jinja").write_text(template)
    return ModelText(folder)


def follows(text, grammar, output):
    grammars, ids, masks = Grammars(text.tokenizer, 319), [], np.empty((1, 10), np.uint32)
    cursors = [grammars.compile({"grammar": grammar}).cursor(ids, 0)]
    for token_id in text.encode(output):
        grammars.fill_masks(cursors, masks)
        if not masks[0, token_id // 32] >> token_id % 32 & 1:
            return False
        ids.append(token_id)
    return grammars.fill_masks(cursors, masks) == ([True], [])


@pytest.mark.parametrize("special", [None, False, True])
@pytest.mark.parametrize(
    ("template", "output"),
    [
        pytest.param(REAL["qwen2_5"], f"{CALL}\n{CALL}", id="qwen2_5"),
        pytest.param(REAL["qwen3"], f"{THOUGHT}\n{CALL}\n{CALL}", id="qwen3"),
        pytest.param(
            REAL["qwen3"] + "{{ '<think>\n' if add_generation_prompt }}", f"Hm.\n</think>\n\n{CALL}", id="open"
        ),
        pytest.param(REAL["llama3_1"], BARE, id="llama3_1"),
        pytest.param(REAL["llama3_1"], f"{BARE}; {BARE}", id="several"),
        pytest.param(XML, f"Hm.\n</think>\n\n{TAGGED}\n{TAGGED}", id="xml"),
        pytest.param(UNPADDED, CALL.replace("\n", "") * 2, id="unpadded"),
        pytest.param(DESCRIBES, THOUGHT + CALL, id="describes"),
    ],
)
def test_an_enforced_call_is_parsed_and_renders_back_as_it_was_written(tmp_path, template, output, special):
    text = model(tmp_path, template, special).for_agents
    prompt = text.render_chat({"messages": [ASK], "tools": [TOOL]})
    rules = ReplyRules(
        text.reasoning_after(text.encode(prompt)), text.call_format, {"add": arguments_schema(SCHEMA, strict=False)}
    )
    grammar = reply_grammar(rules, None, text.tokenizer, text.call_padding)
    assert follows(text, grammar, output)
    unlisted, spaced = (("=a>", "=c>"), ("2\n", "2 \n")) if template == XML else (('"a"', '"c"'), ("}}", "}} "))
    for old, new in [("add", "sub"), ("2", '"2"'), unlisted, spaced, (output, THOUGHT), (output, "")]:
        assert not follows(text, grammar, output.replace(old, new)), new

    message = rules.message(text.decode(text.encode(output)), "key")
    assert message["content"] is None and len(message["tool_calls"]) == output.count("add")
    assert text.render_chat({"messages": [ASK, message, RESULT], "tools": [TOOL]}).startswith(prompt + output)


def test_special_markers_stay_hidden_from_other_requests(tmp_path):
    text = model(tmp_path, REAL["qwen3"], special=True)
    ids = text.encode("<think>a<|end|>")
    assert (text.for_agents.decode(ids), text.decode(ids)) == ("<think>a", "a")


STRING, INTEGER = {"type": "string"}, {"type": "integer", "minimum": 10, "maximum": 99}
PARAMETERS = [
    STRING,
    STRING | {"minLength": 2, "maxLength": 4},
    STRING | {"pattern": "^[a-c]+/\\d$"},
    STRING | {"minLength": 1, "maxLength": 20000},
    STRING | {"pattern": "b"},
    {"enum": ["1", 2, None, "a b"]},
    INTEGER,
    {"type": "boolean"},
    {"anyOf": [STRING | {"minLength": 6}, {"type": "null"}]},
    {"anyOf": [STRING, INTEGER, {"type": "array", "items": INTEGER}]},
    {"$ref": "#/$defs/node"},
    {"type": "array", "items": {"$ref": "#/$defs/node"}, "maxItems": 2},
]
NODE = {"type": "object", "properties": {"n": INTEGER, "next": {"$ref": "#/$defs/node"}}, "additionalProperties": False}


def test_a_forced_xml_call_fits_its_schema(tmp_path):
    text, chance = model(tmp_path, XML, special=False).for_agents, random.Random(0)
    grammars, masks = Grammars(text.tokenizer, 319), np.empty((1, 10), np.uint32)
    wishes = ["\n</parameter>\n", "\n</parameter>\n", "</function>", "<parameter=", "null", "7", '["a"]', "b", "}", "]"]
    for parameter in PARAMETERS:
        schema = {"properties": {"a": parameter, "b": INTEGER}, "required": ["a"], "$defs": {"node": NODE}}
        rules = ReplyRules("none", "xml", {"add": arguments_schema(schema, strict=True)}, parallel=False)
        compiled = grammars.compile({"grammar": reply_grammar(rules, None, text.tokenizer, text.call_padding)})
        for _ in range(12):
            ids, wished = [], []
            cursors = [compiled.cursor(ids, 0)]
            while (state := grammars.fill_masks(cursors, masks)) != ([True], []):
                assert state == ([False], []), parameter
                allowed = np.flatnonzero(np.unpackbits(masks.view(np.uint8), bitorder="little")).tolist()
                wished = wished or text.encode(chance.choice(wishes))
                ids.append(wish if (wish := wished.pop(0)) in allowed else chance.choice(allowed))
            (call,) = rules.message(text.decode(ids), "key")["tool_calls"]
            jsonschema.validate(json.loads(call["function"]["arguments"]), rules.tools["add"])


def test_a_strict_tool_is_refused_for_what_bare_text_cannot_enforce(tmp_path):
    rules = ReplyRules("none", "xml", {"add": arguments_schema(SCHEMA, strict=True)})
    with pytest.raises(InvalidRequest, match=r"^tools: format"):
        reply_grammar(rules, None, model(tmp_path, XML).tokenizer)


@pytest.mark.parametrize("template", [REAL["qwen3"], XML, DESCRIBES], ids=range(3))
def test_a_continued_message_may_leave_its_reasoning_open(tmp_path, template):
    text = model(tmp_path, template, special=True)

    def prompt(content):
        messages = [{"role": "user", "content": "Why <think>?"}, {"role": "assistant", "content": content}]
        return text.encode_chat(messages, continue_final_message=True)

    for content in ("<think>\nI will first", "<think>\n" + "Hm. " * 500):
        turn = text.decode(prompt(content), skip_special_tokens=False).rpartition("assistant\n")[2]
        assert (turn, text.reasoning_after(prompt(content))) == (content, "begun")
    assert text.reasoning_after(prompt("<think>")) == "open"
    assert text.reasoning_after(prompt("<think>\nHm.\n</think>\n\nIt is")) == "none"
    assert text.reasoning_after(prompt("It is")) == "none"


def test_a_tools_name_and_schema_stay_text_in_the_grammar(tmp_path):
    text, name = model(tmp_path, REAL["llama3_1"]), 'a" | /.*/ \\\n%ignore é'
    schema = arguments_schema({"properties": {name: {"const": "} | /.*/"}}, "required": [name]}, strict=True)
    grammar = reply_grammar(ReplyRules("none", "llama", {name: schema}), None, text.tokenizer)
    assert follows(text, grammar, json.dumps({"name": name, "parameters": {name: "} | /.*/"}}, ensure_ascii=False))
    assert not follows(text, grammar, "a")


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, UNKNOWN, "{{ raise_exception(messages) }}"], ids=range(3))
def test_other_templates_have_no_format(tmp_path, template):
    text = model(tmp_path, template)
    assert (text.call_format, text.reasoning_after(text.encode("<think>"))) == (None, "none")


def test_a_prompt_that_closed_the_reasoning_leaves_no_room_for_more(tmp_path):
    text = model(tmp_path, REAL["qwen3"])
    assert text.reasoning_after(text.encode_chat([ASK], enable_thinking=False)) == "none"


def test_a_template_file_replaces_all_of_the_models(tmp_path):
    path, saved = tmp_path / "template", json.dumps({"chat_template": CHAT_TEMPLATE})
    for content in (CHAT_TEMPLATE.encode("utf-8-sig"), CHAT_TEMPLATE.encode("utf-16"), saved.encode()):
        path.write_bytes(content)
        assert read_template(path) == CHAT_TEMPLATE
    files = {"config.json": "{}", "chat_template.jinja": "old", "additional_chat_templates/tool_use.jinja": "old"}
    assert with_template(files, "new") == {"config.json": "{}", "chat_template.jinja": "new"}


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (None, "No such file"),
        (b"", "messages"),
        (b"{}", "messages"),
        (b"a\n{% for %}", "line 2"),
        (b"a\xe9a", "decode"),
    ],
)
def test_a_bad_template_file_is_refused(tmp_path, content, reason):
    path = tmp_path / "template"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(StartupError, match=f"^--chat-template .*{reason}"):
        read_template(path)
