"""Text to token ids and back."""

import copy
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import filterfalse
from pathlib import Path
from typing import Self

import tokenizers
from more_itertools import chunked

from orchestrator.checkpoints.hub import read_base
from orchestrator.errors import ContextFull, InvalidRequest

MAX_COUNTED = 2**20
"""A caller that only wants a text's ids gets this many, even if the context is shorter."""
_PIECE, _OVERLAP = 2**16, 2**10
"""A long text is counted in pieces of this many characters, each read behind the end of the one before."""
_CUT_TOKENS = 16
"""This is more than a cut between two such pieces adds to their count."""
_WINDOWS = 64
_DECODED_AT_ONCE = 2**15
_BLANKS = re.compile(r"\s{2,}")
_SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}"
"""SentencePiece writes a space as this character."""
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_LONGEST_CHARACTER = 4
"""The most bytes, and so the most tokens, that one character takes."""

# Byte-level vocabularies spell a visible Latin-1 byte as itself, and the others as U+0100 onwards.
_VISIBLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - _VISIBLE))
}


class Tokenizer:
    """A thread-safe tokenizer. Models pad their vocabulary, so an id may have no token, and its text is then empty."""

    def __init__(self, files: Mapping[str, str]) -> None:
        """`files` are a model's base files, as `normalise` returns them."""
        config = json.loads(files.get("tokenizer_config.json", "{}"))
        self.named_tokens: dict[str, str] = {
            name: token for name, token in config.items() if name.endswith("_token") and isinstance(token, str)
        }
        """The text of the special tokens that have a name, such as `eos_token`."""
        self._backend = backend = tokenizers.Tokenizer.from_str(files["tokenizer.json"])
        # A trainer's truncation and padding get saved in tokenizer.json, and would silently change prompts.
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = bool(config.get("split_special_tokens"))
        eos_token = self.named_tokens.get("eos_token")
        self.eos_token_id: int | None = backend.token_to_id(eos_token) if eos_token else None
        self._added = backend.get_added_tokens_decoder()
        self._special = {token_id for token_id, token in self._added.items() if token.special}
        self._byte_level = "ByteLevel(" in repr(backend.decoder)
        self._byte_fallback = "ByteFallback(" in repr(backend.decoder)
        self._swallows_blanks = any(token.lstrip or token.rstrip for token in self._added.values())
        self._swallows_blanks |= "Strip(" in repr(backend.normalizer)
        self._token = cache(self._look_up)
        self._known: set[int] = set()
        """The ids that have been found to have a token."""

    @classmethod
    def from_files(cls, files: Mapping[str, str]) -> Self | None:
        return cls(files) if "tokenizer.json" in files else None

    @classmethod
    def from_folder(cls, base: Path) -> Self | None:
        return cls.from_files(read_base(base))

    def encode(self, text: str, add_special_tokens: bool = True, limit: int | None = None) -> list[int]:
        """A long text that is far beyond `limit` tokens is refused, at the cost of encoding only that many."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequest(f"the text has an unpaired surrogate at character {error.start}") from None
        if limit and len(text) > _PIECE and self._estimate(text) > 1.25 * limit:
            self._refuse_beyond(limit, text)
        token_ids: list[int] = self._encoding(text, add_special_tokens).ids
        return token_ids

    def _encoding(self, text: str, add_special_tokens: bool = False) -> tokenizers.Encoding:
        try:
            # Unlike `encode`, this call computes no offsets and lets other threads run.
            return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0]
        except BaseException as error:
            # Millions of blanks in a row make the library's regular expression panic. That class cannot be imported.
            if type(error).__name__ != "PanicException":
                raise
            raise InvalidRequest(f"prompt: the model's tokenizer cannot split this text: {error}", "prompt") from None

    def _estimate(self, text: str) -> float:
        """Guess the number of tokens from a sample. The guess only spares a text that fits from being read twice."""
        sample = "".join(text[start : start + 128] for start in range(0, len(text), len(text) // _WINDOWS))
        return len(self._encoding(sample)) * len(text) / len(sample)

    def _refuse_beyond(self, limit: int, text: str) -> None:
        """Count too few tokens and never too many, so that a text which fits is never refused."""
        least = 0
        for start in range(0, len(text), _PIECE):
            before, piece = text[max(start - _OVERLAP, 0) : start], text[start : start + _PIECE]
            if self._swallows_blanks:  # A token in another piece may take in all of these blanks.
                before, piece = _BLANKS.sub(" ", before), _BLANKS.sub(" ", piece)
            least += len(self._encoding(before + piece)) - len(self._encoding(before)) - _CUT_TOKENS
            if least > limit:
                raise ContextFull.of("prompt", least, limit, f"at least {least}")

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = True, prompt: Sequence[int] = ()) -> str:
        """Return the text that the ids add to the text of `prompt`.

        It differs from their text alone: SentencePiece drops the space at the start of a document, and the first ids
        may complete a character that the prompt began.
        """
        stream = self.stream(skip_special_tokens, prompt)
        # The library holds the GIL while it decodes, so a long list goes in parts.
        *parts, last = list(chunked(ids, _DECODED_AT_ONCE)) or [[]]
        return "".join([*map(stream.extend, parts), stream.finish(last)])

    def showing(self, tokens: Iterable[str]) -> Self:
        """Return a tokenizer that decodes these tokens even where it skips the other special ones."""
        shown = copy.copy(self)
        shown._special = self._special - set(map(self.added_token_id, tokens))
        return shown

    def added_token_id(self, token: str) -> int | None:
        """Return the id of a marker such as `<think>`, or None if ordinary tokens spell it."""
        token_id: int | None = self._backend.token_to_id(token)
        return token_id if token_id in self._added else None

    def stream(self, skip_special_tokens: bool = True, prompt: Sequence[int] = ()) -> "TextStream":
        return TextStream(self, skip_special_tokens, self._end_of(prompt, skip_special_tokens))

    def text_after(self, context: list[int], ids: list[int]) -> str:
        """Return what `ids` add to the text of `context`. Every token in both must have text."""
        whole: str = self._backend.decode(context + ids, skip_special_tokens=False)
        before: str = self._backend.decode(context, skip_special_tokens=False)
        return whole[len(before if whole.startswith(before) else before.rstrip(_INCOMPLETE)) :]

    def token_name(self, token_id: int) -> str:
        """Return the token as the vocabulary spells it, such as `Ġthe`."""
        return self._token(token_id)

    def token_text(self, token_id: int) -> str:
        """The token as it reads in the middle of a text. A part of a character reads as U+FFFD."""
        return self.token_bytes(token_id).decode(errors="replace")

    def token_bytes(self, token_id: int) -> bytes:
        """Return a token's exact bytes, even if they are part of a character, so that a client can join tokens."""
        token = self._token(token_id)
        if self.is_fallback_byte(token_id):
            return bytes.fromhex(token[3:5])
        if token_id in self._added:
            return token.encode()
        if self._byte_level and all(letter in _BYTE_OF for letter in token):
            return bytes(_BYTE_OF[letter] for letter in token)
        return token.replace(_SPACE_MARK, " ").encode()

    def has_text(self, token_id: int, skip_special_tokens: bool) -> bool:
        return bool(self._token(token_id)) and not (skip_special_tokens and token_id in self._special)

    def with_text(self, token_ids: Iterable[int], skip_special_tokens: bool) -> list[int]:
        """Keep the ids that pass `has_text`. Operations on sets spare a call for each."""
        distinct = set(ids := list(token_ids))
        self._known.update([token_id for token_id in distinct - self._known if self._token(token_id)])
        hidden = (distinct - self._known) | (distinct & self._special if skip_special_tokens else set())
        return list(filterfalse(hidden.__contains__, ids)) if hidden else ids

    def markers(self) -> set[int]:
        """The special tokens, and added ones such as `<think>`. They mark the parts of a text."""
        return self._special | {token_id for token_id in self._added if re.fullmatch("<.+>", self._token(token_id))}

    def is_fallback_byte(self, token_id: int) -> bool:
        """Whether this is one of SentencePiece's `<0xNN>` tokens."""
        return self._byte_fallback and _BYTE_TOKEN.fullmatch(self._token(token_id)) is not None

    def _end_of(self, prompt: Sequence[int], skip_special_tokens: bool) -> list[int]:
        """Return the last tokens of a prompt, as far back as they can affect the text that follows."""
        found = []
        for token_id in reversed(prompt):
            if self.has_text(token_id, skip_special_tokens):
                found.append(token_id)
                if len(found) >= _LONGEST_CHARACTER and not self.is_fallback_byte(token_id):
                    break
        return found[::-1]

    def _look_up(self, token_id: int) -> str:
        return (self._backend.id_to_token(token_id) or "") if 0 <= token_id < 2**32 else ""


def _is_complete(text: str) -> bool:
    """Tokens that only lengthen the prompt's last, unfinished character add no text yet."""
    return bool(text) and not text.endswith(_INCOMPLETE)


class TextStream:
    """Decodes one sample as it grows. What `push`, `extend` and `finish` return adds up to `Tokenizer.decode`."""

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool, context: list[int]) -> None:
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        self._pending: list[int] = []
        # Decoders treat the start of a text specially, so the last tokens that were returned are decoded again in front
        # of the new ones.
        self._context = context

    def push(self, token_id: int) -> str:
        if not self._tokenizer.has_text(token_id, self._skip_special_tokens):
            return ""
        self._pending.append(token_id)
        # One invalid byte turns a whole run of fallback bytes into U+FFFD, so a run is only known once it has ended.
        if self._tokenizer.is_fallback_byte(token_id):
            return ""
        text = self._pending_text()
        return self._release(text) if _is_complete(text) else ""

    def extend(self, token_ids: Iterable[int]) -> str:
        """Push several tokens. They are decoded in one piece, unless they end in the middle of a character."""
        tokenizer = self._tokenizer
        shown = tokenizer.with_text(token_ids, self._skip_special_tokens)
        if len(shown) < 2:
            return "".join(map(self.push, shown))
        if not tokenizer.is_fallback_byte(shown[-1]):
            self._pending += shown
            text = self._pending_text()
            if _is_complete(text):
                return self._release(text)
            del self._pending[-len(shown) :]
        # Only the last few tokens belong to the unfinished character, so halving finds them in a few steps.
        middle = len(shown) // 2
        return self.extend(shown[:middle]) + self.extend(shown[middle:])

    def finish(self, token_ids: Iterable[int] = ()) -> str:
        """Push the last tokens, and return all the text that is left, even if it ends in an incomplete character."""
        self._pending += self._tokenizer.with_text(token_ids, self._skip_special_tokens)
        return self._release(self._pending_text()) if self._pending else ""

    def held(self) -> str:
        """Return the complete characters that are being held back, without releasing them."""
        return self._pending_text().rstrip(_INCOMPLETE) if self._pending else ""

    def _pending_text(self) -> str:
        return self._tokenizer.text_after(self._context, self._pending)

    def _release(self, text: str) -> str:
        self._context, self._pending = self._pending, []
        return text
