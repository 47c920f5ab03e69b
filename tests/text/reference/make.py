"""Writes values.json with transformers: `python -m tests.text.reference.make`. It needs no PyTorch and no download."""

import json
from tempfile import TemporaryDirectory

import transformers

from tests.text.reference.cases import CHATS, HERE, TEMPLATES, TEXTS, TOKENIZERS, write_tokenizer


def load(case, template=None):
    with TemporaryDirectory() as folder:
        return transformers.AutoTokenizer.from_pretrained(
            write_tokenizer(folder, case, template), trust_remote_code=False
        )


def tokenizer_values(case):
    tokenizer = load(case)
    ids = [tokenizer.encode(text) for text in TEXTS]
    return {
        "eos_token_id": tokenizer.eos_token_id,
        "ids": ids,
        "bare_ids": [tokenizer.encode(text, add_special_tokens=False) for text in TEXTS],
        "texts": tokenizer.batch_decode(ids, skip_special_tokens=False),
        "texts_without_special_tokens": tokenizer.batch_decode(ids, skip_special_tokens=True),
    }


def rendered(template, messages, fields):
    options = {"add_generation_prompt": not fields.get("continue_final_message"), **fields}
    options |= options.pop("chat_template_kwargs", {})
    return load("byte-level", template).apply_chat_template(messages, tokenize=False, **options)


if __name__ == "__main__":
    values = {"transformers": transformers.__version__} | {case: tokenizer_values(case) for case in TOKENIZERS}
    for template in TEMPLATES:
        values |= {f"{template}: {name}": rendered(template, *chat[1:]) for name, chat in CHATS.items()}
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in values.items())
    (HERE / "values.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
