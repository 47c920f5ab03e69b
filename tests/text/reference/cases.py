"""The tokenizers, texts and chats on which Regatta is compared with transformers."""

import json
from pathlib import Path

from orchestrator.checkpoints.hub import read_base
from orchestrator.text.normalise import normalise
from tests.tiny import byte_level_tokenizer, sentencepiece_tokenizer, tiny_config

HERE = Path(__file__).parent


def _listed(description, *more):
    """An `added_tokens_decoder` with the tokens of a tokenizer.json, and then some that only it declares."""
    tokens = {token["id"]: {k: v for k, v in token.items() if k != "id"} for token in description["added_tokens"]}
    return {"added_tokens_decoder": tokens | dict(enumerate(more, 300))}


BYTES, PIECES = byte_level_tokenizer(), sentencepiece_tokenizer()
FAST = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<|start|>", "eos_token": "<|end|>"}
LLAMA = {"tokenizer_class": "LlamaTokenizer"}
NEOX, CODE = {"tokenizer_class": "GPTNeoXTokenizerFast"}, {"tokenizer_class": "CodeLlamaTokenizer"}
TRUNCATION = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
NEW = [
    {"content": "<|im_end|>", "special": True, "normalized": False, "rstrip": True},
    {"content": "<think>", "special": False, "normalized": False},
]

# Each case has a model type, a tokenizer.json, a tokenizer_config.json and any other files.
TOKENIZERS = {
    "byte-level": ("llama", BYTES, FAST, {}),
    "tokens only in the config": ("llama", BYTES, FAST | _listed(BYTES, *NEW) | {"eos_token": "<|im_end|>"}, {}),
    "an end token that nothing declares": ("llama", BYTES, FAST | {"eos_token": "<|im_end|>"}, {}),
    "additional special tokens": ("llama", BYTES, FAST | {"additional_special_tokens": ["<think>"]}, {}),
    "the older files": (
        "llama",
        BYTES,
        FAST,
        {
            "special_tokens_map.json": {"eos_token": {"content": "<|im_end|>", "normalized": False}},
            "added_tokens.json": {"<think>": 300, "<|im_end|>": 301},
        },
    ),
    "split special tokens": ("llama", BYTES, FAST | {"split_special_tokens": True}, {}),
    "GPT-2's class": ("llama", BYTES, {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}, {}),
    "Qwen2's class": ("qwen2", BYTES, LLAMA | _listed(BYTES, *NEW) | {"eos_token": "<|im_end|>"}, {}),
    "Qwen2 with a prefix space": ("qwen2", BYTES, {"tokenizer_class": "Qwen2Tokenizer", "add_prefix_space": True}, {}),
    "a saved truncation": ("llama", BYTES | {"truncation": TRUNCATION}, FAST, {}),
    "SmolLM3": ("smollm3", BYTES, FAST, {}),
    "GPT-NeoX's class": ("llama", BYTES | {"post_processor": PIECES["post_processor"]}, NEOX, {}),
    "CodeLlama's class": ("llama", PIECES | {"post_processor": None}, CODE | {"legacy": True}, {}),
    "CodeLlama without a prefix space": ("llama", PIECES, CODE | {"add_prefix_space": False}, {}),
    "Qwen3 without a class": ("qwen3", BYTES, {}, {}),
    "Qwen3 with a plain class": ("qwen3", BYTES, FAST, {}),
    "byte-level under Llama's class": ("llama", BYTES, FAST | LLAMA, {}),
    "SentencePiece": ("llama", PIECES, LLAMA | _listed(PIECES, *NEW), {}),
    "SentencePiece, legacy": ("llama", PIECES, LLAMA | {"legacy": True, "add_bos_token": False}, {}),
    "SentencePiece without a prefix space": ("llama", PIECES, LLAMA | {"add_prefix_space": False}, {}),
    "SentencePiece as saved": ("ernie4_5", PIECES, LLAMA | _listed(PIECES, *NEW) | {"eos_token": "</s>"}, {}),
}
TEXTS = [
    "a cat sat",
    "  the  12 tests' cafe\u0301 . ⛵\n\n a",
    "<s>a b</s>c <|start|>the<|end|> d",
    "<think> a<|im_end|> \nb<|endoftext|>",
    "a\N{LOWER ONE EIGHTH BLOCK}<PRE>b <MID> c\N{LOWER ONE EIGHTH BLOCK}<EOT><|padding|>",
]

TEMPLATES = ["qwen2_5", "qwen3", "llama3_1"]
TOOL = {"type": "function", "function": {"name": "add", "description": "Adds <é>.", "parameters": {"type": "object"}}}
ASK = {"role": "user", "content": "1 + 2?"}
ANSWER = {"role": "assistant", "content": "It is "}
RESULT = {"role": "tool", "tool_call_id": "1", "content": "3"}


def _call(arguments, **fields):
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call], **fields}


def _says(role, content):
    return {"role": role, "content": content}


# Each case has the messages that a client sends, those that vLLM hands to transformers, and the other fields.
CHATS = {
    "plain": ([ASK], [ASK], {}),
    "template variables": ([ASK], [ASK], {"chat_template_kwargs": {"enable_thinking": False, "date_string": "today"}}),
    "no generation prompt": ([ASK, ANSWER], [ASK, ANSWER], {"add_generation_prompt": False}),
    "an unfinished turn": ([ASK, ANSWER], [ASK, ANSWER], {"continue_final_message": True}),
    "text parts": ([_says("user", [{"type": "text", "text": "a"}, "b"])], [_says("user", "a\nb")], {}),
    "developer": ([_says("developer", "Be brief."), ASK], [_says("system", "Be brief."), ASK], {}),
    "developer after system": (
        [_says("system", "a"), ASK, _says("developer", "b")],
        [_says("system", "a\n\nb"), ASK],
        {},
    ),
    "no tool calls": (
        [ASK, ANSWER | {"tool_calls": None}, ASK, ANSWER | {"tool_calls": [], "reasoning": None}, ASK],
        [ASK, ANSWER, ASK, ANSWER, ASK],
        {},
    ),
    "a tool call with reasoning": (
        [ASK, _call('{"b":2,"a":"é"}', content=None, reasoning="Add them."), RESULT],
        [ASK, _call({"b": 2, "a": "é"}, reasoning_content="Add them."), RESULT],
        {"tools": [TOOL]},
    ),
    "empty arguments": (
        [ASK, _call(""), RESULT, _call(None), RESULT],
        [ASK, _call({}), RESULT, _call({}), RESULT],
        {},
    ),
}


def write_tokenizer(folder, case, template=None):
    model_type, description, config, others = TOKENIZERS[case]
    files = {"config.json": tiny_config(model_type=model_type), "tokenizer.json": description}
    for name, content in (files | {"tokenizer_config.json": config} | others).items():
        Path(folder, name).write_text(json.dumps(content))
    if template:
        Path(folder, "chat_template.jinja").write_bytes((HERE / f"templates/{template}.jinja").read_bytes())
    return Path(folder)


def normalised(folder):
    """Return a new folder with what a version store would keep of this one."""
    for name, text in normalise(read_base(folder)).items():
        (folder / "base" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "base" / name).write_text(text)
    return folder / "base"
