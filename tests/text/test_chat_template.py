import json

import pytest

from orchestrator.errors import InvalidRequest
from orchestrator.text.model_text import ModelText
from tests.text.reference.cases import FAST, normalised, write_tokenizer
from tests.tiny import write_tiny_model

HELLO = [{"role": "user", "content": "<é>"}]
EMPTY = [{"role": "user", "content": ""}]
"""A template that shows no message is refused any other chat."""


def load(folder, source, **config):
    write_tokenizer(folder, "byte-level")
    (folder / "tokenizer_config.json").write_text(json.dumps({**FAST, "chat_template": source, **config}))
    return ModelText(normalised(folder)).template


def test_the_models_template_is_rendered(tmp_path):
    template = ModelText(normalised(write_tiny_model(tmp_path))).template
    assert template.render(HELLO, add_generation_prompt=False) == "<|start|>user\n<é><|end|>\n"
    assert template.render(HELLO) == "<|start|>user\n<é><|end|>\n<|start|>assistant\n"


def test_a_model_may_have_no_template(tmp_path):
    assert ModelText(tmp_path).template is None
    assert load(tmp_path, None) is None


def test_the_template_file_wins_over_the_config(tmp_path):
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}file")
    assert load(tmp_path, "config", bos_token={"__type": "AddedToken", "content": "<s>"}).render(EMPTY) == "<s>file"


def test_a_template_gets_every_named_token(tmp_path):
    named = {"extra_special_tokens": {"tool_token": "<tool>"}, "image_token": "<image>", "add_bos_token": True}
    template = load(tmp_path, "{{ eos_token }}{{ tool_token }}{{ image_token }}{{ add_bos_token }}", **named)
    assert template.render(EMPTY) == "<|end|><tool><image>"


def test_a_template_that_names_the_developer_role_gets_it(tmp_path):
    template = load(tmp_path, "{% if messages[0].role == 'developer' %}Rule: {% endif %}{{ messages[0].content }}")
    assert template.render([{"role": "developer", "content": "a"}]) == "Rule: a"


def test_tools_select_the_tool_use_template(tmp_path):
    template = load(tmp_path, [{"name": name, "template": name} for name in ("tool_use", "default")])
    assert (template.render(EMPTY), template.render(EMPTY, tools=[{}])) == ("default", "tool_use")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ {'b': '<é>', 'a': 1} | tojson }}", '{"b": "<é>", "a": 1}'),
        ("  {% if true %}\nx\n  {% endif %}\n", "x\n"),
        ("{% for n in [1, 2] %}{{ n }}{% break %}{% endfor %}", "1"),
        ("a{% generation %}{{ messages[0].role }}{% endgeneration %}b", "auserb"),
        ("{{ strftime_now('%Y') | length }}", "4"),
        ("{{ tools is none }} {{ enable_thinking }}", "True False"),
    ],
)
def test_the_dialect_of_transformers_is_understood(tmp_path, source, expected):
    assert load(tmp_path, source).render(EMPTY, enable_thinking=False) == expected


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages[0].content + 1 }}", "concatenate"),
        ("{% if %}", "Expected an expression"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{{ messages[0].pop('role') }}", "unsafe"),
        ("{{ messages[0].get.__self__.clear() }}", "unsafe"),
    ],
)
def test_a_failing_or_unsafe_template_is_a_bad_request(tmp_path, source, cause):
    with pytest.raises(InvalidRequest, match=cause):
        load(tmp_path, source).render(HELLO)
