"""Reads a model's tokenizer files as `AutoTokenizer` of transformers 5 does.

tokenizer.json is not the whole truth. The files beside it declare further tokens, and some tokenizer classes keep only
its vocabulary and bring their own rules for splitting text.
"""

from functools import cached_property
from pathlib import Path
from typing import Any

from orchestrator.checkpoints.files import exists, read_json

Json = dict[str, Any]

SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}"
"""SentencePiece writes a space as this character."""

_STANDARD_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_CLASS_TOKENS = {
    "Llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Qwen2": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    "GPT2": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
}
_CLASS_TOKENS["GPTNeoX"] = _CLASS_TOKENS["GPT2"] | {"pad_token": "<|padding|>"}
_CLASS_TOKENS["CodeLlama"] = _CLASS_TOKENS["Llama"] | {
    **{f"{role}_token": f"{SPACE_MARK}<{role[:3].upper()}>" for role in ("prefix", "middle", "suffix", "eot")},
    "fill_token": "<FILL_ME>",
}
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class TokenizerFiles:
    def __init__(self, folder: Path | str) -> None:
        self._folder = Path(folder)
        self.config = config = self._read("tokenizer_config.json")
        # The older files count only if the config does not list its added tokens.
        self._has_token_list = "added_tokens_decoder" in config
        self._fields = config if self._has_token_list else config | self._read("special_tokens_map.json")

    def named_tokens(self) -> dict[str, str]:
        """Map names such as `eos_token` to their text."""
        return {name: token["content"] for name, token in self._named.items()}

    @property
    def can_encode(self) -> bool:
        """tokenizers 1.0 cannot combine `add_prefix_space` with Qwen2's splitting, and ids without it would differ."""
        return not (self._class == "Qwen2" and self.config.get("add_prefix_space"))

    def description(self) -> Json:
        """Return the content of tokenizer.json, with the rules of the tokenizer's class if it has any."""
        if self._class is None:
            return self._saved
        model = {name: self._saved["model"][name] for name in ("type", "vocab", "merges")}
        if self._class.endswith("Llama"):
            rules = _sentencepiece_rules(self.config, code=self._class == "CodeLlama")
            model |= {"byte_fallback": True, "fuse_unk": True}
        else:
            rules = _byte_level_rules(self.config, self._class)
        if self._class == "GPTNeoX":
            rules["post_processor"] = None
        if self._class == "CodeLlama":
            start = self.named_tokens()["bos_token"]
            rules["post_processor"] = _beginning_with(start, model["vocab"][start])
        return self._saved | rules | {"model": model, "added_tokens": []}

    def tokens_to_add(self) -> list[Json]:
        """List the tokens that `description` lacks or has with other flags, in the order in which they get ids."""
        present = [_token(entry) for entry in self.description().get("added_tokens") or []]
        tokens = [token for token in self._declared() if token not in present]
        known = {token["content"] for token in present + tokens}
        special = [*self._named.values(), *self._unnamed()]
        tokens += [token for token in special if token["content"] not in known]
        named = set(self.named_tokens().values())
        tokens = [token | {"special": True} if token["content"] in named else token for token in tokens]
        if self._class == "Qwen2":  # This class ends by adding every special token again, with the default flags.
            tokens += [_token(token["content"]) for token in special]
        return tokens

    @cached_property
    def _saved(self) -> Json:
        return self._read("tokenizer.json")

    @cached_property
    def _class(self) -> str | None:
        """The class that brings rules of its own, or None if tokenizer.json is used as it is."""
        model = self._read("config.json")
        kind = model.get("model_type")
        declared = self.config.get("tokenizer_class") or model.get("tokenizer_class")
        # transformers distrusts the class that these two families declare.
        if kind == "qwen2" or (kind == "qwen3" and not declared):
            return "Qwen2"
        if kind == "ernie4_5":
            return None
        name = str(declared).removesuffix("Fast").removesuffix("Tokenizer")
        if name == "Llama" and "ByteLevel" in steps_of(self._saved.get("pre_tokenizer"), self._saved.get("decoder")):
            return None
        return name if name in _CLASS_TOKENS else None

    @cached_property
    def _named(self) -> dict[str, Json]:
        extra = self._fields.get("extra_special_tokens")
        given = _CLASS_TOKENS.get(self._class or "", {}) | self._fields | (extra if isinstance(extra, dict) else {})
        names = [*_STANDARD_ROLES, *(name for name in given if name.endswith("_token"))]
        return {name: _token(given[name]) | {"special": True} for name in names if _is_token(given.get(name))}

    def _unnamed(self) -> list[Json]:
        listed = self._fields.get("extra_special_tokens") or self._fields.get("additional_special_tokens")
        return [_token(entry) for entry in listed if _is_token(entry)] if isinstance(listed, list) else []

    def _declared(self) -> list[Json]:
        if self._has_token_list:
            by_id = {int(key): _token(entry) for key, entry in self.config["added_tokens_decoder"].items()}
        else:
            special = {token["content"] for token in (*self._named.values(), *self._unnamed())}
            older = self._read("added_tokens.json")
            by_id = {key: _token({"content": text, "special": text in special}) for text, key in older.items()}
            by_id |= {entry["id"]: _token(entry) for entry in self._saved.get("added_tokens") or []}
        return [by_id[key] for key in sorted(by_id)]

    def _read(self, name: str) -> Json:
        return read_json(self._folder / name) if exists(self._folder / name) else {}


def steps_of(*stages: Json | None) -> set[str]:
    """Return the types of the steps in some decoders or pre-tokenizers."""
    found = set()
    for stage in filter(None, stages):
        found |= {stage.get("type", "")} | steps_of(*stage.get("decoders", ()), *stage.get("pretokenizers", ()))
    return found


def _is_token(entry: object) -> bool:
    text = entry.get("content") if isinstance(entry, dict) else entry
    return isinstance(text, str) and text != ""


def _token(entry: Json | str) -> Json:
    """Return the arguments of `tokenizers.AddedToken`. A token that is given as bare text is special."""
    given: Json = {"content": entry, "special": True} if isinstance(entry, str) else entry
    flags = {name: bool(given.get(name)) for name in ("special", "single_word", "lstrip", "rstrip")}
    return flags | {"content": given["content"], "normalized": bool(given.get("normalized", not flags["special"]))}


def _byte_level_rules(config: Json, kind: str) -> Json:
    prefix_space, normalizer = bool(config.get("add_prefix_space")), None if kind == "GPT2" else {"type": "NFC"}
    to_bytes = {"type": "ByteLevel", "add_prefix_space": prefix_space, "trim_offsets": True, "use_regex": True}
    if kind != "Qwen2":
        return {"normalizer": normalizer, "pre_tokenizer": to_bytes, "decoder": to_bytes}
    to_bytes |= {"add_prefix_space": False, "use_regex": False}
    words = {"type": "Split", "pattern": {"Regex": _QWEN2_WORDS}, "behavior": "Isolated", "invert": False}
    splitting = {"type": "Sequence", "pretokenizers": [words, to_bytes]}
    return {"normalizer": normalizer, "pre_tokenizer": splitting, "decoder": to_bytes}


def _beginning_with(token: str, token_id: int) -> Json:
    start, (first, second) = {"id": token, "type_id": 0}, ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": start}, first],
        "pair": [first, second],
        "special_tokens": {token: {"id": token, "ids": [token_id], "tokens": [token]}},
    }


def _sentencepiece_rules(config: Json, *, code: bool) -> Json:
    decoders: list[Json] = [
        {"type": "Replace", "pattern": {"String": SPACE_MARK}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    scheme = "never"
    if config.get("add_prefix_space") is not False:
        scheme = "always" if config.get("legacy") and not code else "first"
    if code or scheme != "never":
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": None,
        "pre_tokenizer": {"type": "Metaspace", "replacement": SPACE_MARK, "prepend_scheme": scheme, "split": False},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }
