"""Text agrees with `AutoTokenizer` in both directions, and a chat means the same at every door."""

import copy
import json

import pytest

from orchestrator.cli.prompt_file import read_rows
from orchestrator.client import prompts
from orchestrator.errors import InvalidRequest
from orchestrator.text.model_text import ModelText
from tests.text.reference.cases import CHATS, HERE, TEMPLATES, TEXTS, TOKENIZERS, normalised, write_tokenizer

VALUES = json.loads((HERE / "values.json").read_text())


def load(folder, case, template=None):
    return ModelText(normalised(write_tokenizer(folder, case, template)))


@pytest.mark.parametrize("case", TOKENIZERS)
def test_ids_and_texts_are_those_of_transformers(tmp_path, case):
    model = load(tmp_path, case)
    ids = VALUES[case]["ids"]
    assert VALUES[case] == {
        "eos_token_id": model.tokenizer.eos_token_id,
        "ids": [model.encode(text) for text in TEXTS],
        "bare_ids": [model.encode(text, add_special_tokens=False) for text in TEXTS],
        "texts": [model.decode(one, skip_special_tokens=False) for one in ids],
        "texts_without_special_tokens": [model.decode(one) for one in ids],
    }


@pytest.mark.parametrize("case", ["byte-level", "SentencePiece"])
def test_a_prompts_text_and_its_outputs_text_make_the_whole_text(tmp_path, case):
    model, values = load(tmp_path, case), VALUES[case]
    for ids, whole in zip(values["ids"], values["texts_without_special_tokens"], strict=True):
        for cut in range(len(ids)):
            start = model.decode(ids[:cut]).rstrip("\N{REPLACEMENT CHARACTER}")
            assert start + model.decode(ids[cut:], prompt=ids[:cut]) == whole


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("chat", CHATS)
def test_every_door_renders_a_chat_as_vllm_does(tmp_path, template, chat):
    model = load(tmp_path, "byte-level", template)
    messages, _, fields = copy.deepcopy(CHATS[chat])
    body = {"messages": messages, **fields}
    ids = model.read_chat(body)
    assert model.decode(ids, skip_special_tokens=False) == VALUES[f"{template}: {chat}"]
    assert prompts.encode(messages, lambda: model, **fields) == ids
    (row,) = read_rows(json.dumps(body | {"answer": 3}).encode(), "chats.jsonl").values()
    assert prompts.read_row(row, lambda: model) == {"prompt_token_ids": ids}
    assert messages == CHATS[chat][0]


def test_a_role_is_refused_only_if_the_template_would_drop_its_message(tmp_path):
    chat = [{"role": "User", "content": "Hello"}]
    assert "Hello" in load(tmp_path, "byte-level", "llama3_1").template.render(chat)
    with pytest.raises(InvalidRequest, match=r"leaves out .* the role 'User'"):
        load(tmp_path, "byte-level", "qwen2_5").encode_chat(chat)


@pytest.mark.parametrize("case", ["byte-level", "SentencePiece as saved"])
def test_a_models_own_code_never_runs(tmp_path, case):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None], "AutoConfig": "own.Own"}}
    for path in (write_tokenizer(tmp_path, case) / "config.json", tmp_path / "tokenizer_config.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | own))
    model = ModelText(normalised(tmp_path))
    assert [model.encode(text) for text in TEXTS] == VALUES[case]["ids"]
    assert not (tmp_path / "ran").exists()
