"""Compiles structured outputs for one model, and follows a sample through them."""

import json
import logging
import pickle
import subprocess
import sys
import threading
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from llguidance import LLMatcher

from orchestrator.errors import InvalidRequest
from orchestrator.text import grammar_source
from orchestrator.text.grammar_source import MARKER, new_matcher, vocabulary
from orchestrator.text.tokenizer import Tokenizer

CACHED_GRAMMARS = 32
_CACHED_VERDICTS = 256
_SMALL = 4096
"""llguidance bounds neither its time nor its stack, and a long chain of rules kills the process that compiles it. So a
grammar with more characters than this is first tried in a child process."""
_ACCEPT_SECONDS, _ENGINE_SECONDS = 2, 6
"""The processor time of that trial. An engine allows more, so that a slower machine runs what was accepted."""
_DEAD_END = "NoExtensionBias"
"""llguidance's error begins with this when no token can continue the output."""
_building = threading.Lock()

logger = logging.getLogger(__name__)


class Grammars:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Collection[int] = ()) -> None:
        """No text matches one of `end_tokens`, or an id that the tokenizer lacks."""
        markers = tokenizer.markers().union(end_tokens)

        def spelling(token_id: int) -> bytes:
            spelt = tokenizer.token_bytes(token_id)
            if token_id in markers:
                return MARKER + (spelt or b"<[%d]>" % token_id)
            return b"" if spelt.startswith(MARKER) else spelt  # UTF-8 never has this byte.

        tokens = list(map(spelling, range(vocab_size)))
        self.vocab_size = vocab_size
        self._markers = [token for token in tokens if token.startswith(MARKER)]
        self._vocabulary = vocabulary(tokens)
        self._compiled = lru_cache(CACHED_GRAMMARS)(self._compile)
        self._verdicts = lru_cache(_CACHED_VERDICTS)(self._fault)

    def check(self, structured_outputs: Mapping[str, Any]) -> None:
        """Raise `InvalidRequest` unless this compiles. Any thread may call it."""
        if fault := self._verdicts(json.dumps(structured_outputs)):
            raise _refusal(fault)

    def compile(self, structured_outputs: Mapping[str, Any]) -> "Grammar":
        """Raises `InvalidRequest`. Any thread may call it, but only one may use the grammars that it returns."""
        found = self._compiled(json.dumps(structured_outputs), _ENGINE_SECONDS)
        if isinstance(found, str):
            raise _refusal(found)
        return found

    def fresh_matcher(self, structured_outputs: Mapping[str, Any]) -> LLMatcher:
        return new_matcher(self._vocabulary, structured_outputs)

    def _fault(self, key: str) -> str | None:
        found = self._compile(key, _ACCEPT_SECONDS)
        return found if isinstance(found, str) else None

    def _survives_trial(self, structured_outputs: Mapping[str, Any], seconds: int) -> bool:
        given = pickle.dumps((structured_outputs, self._markers, self.vocab_size, seconds))
        try:
            command = [sys.executable, "-P", grammar_source.__file__]
            child = subprocess.run(command, input=given, capture_output=True)
        except OSError as error:
            raise _refusal(f"the process that tries a large grammar could not start: {error}") from None
        if child.returncode > 0:  # A limit kills the child with a signal, so the grammar did not cause this.
            raise _refusal(f"the process that tries a large grammar failed: {child.stderr[-200:]!r}")
        return child.returncode == 0

    def _compile(self, key: str, seconds: int) -> "Grammar | str":
        """An invalid grammar's error is returned instead of raised, so that the caches keep it too."""
        structured_outputs = json.loads(key)
        if len(key) > _SMALL and not self._survives_trial(structured_outputs, seconds):
            return f"too complex: it nests too deeply, or takes over {seconds} s to compile"
        try:
            matcher = self.fresh_matcher(structured_outputs)
        except (ValueError, RecursionError) as error:
            return _shortened(str(error))
        matcher.compute_bitmask()
        if error_text := matcher.get_error():
            return "no output can match it" if error_text.startswith(_DEAD_END) else _shortened(error_text)
        return Grammar(self, structured_outputs, matcher)


def grammars_of(tokenizer: Tokenizer, vocab_size: int) -> Grammars:
    """Indexing a vocabulary can take a second, so threads that need the same one wait for the first."""
    with _building:
        return _grammars_of(tokenizer, vocab_size)


_grammars_of = lru_cache(2)(Grammars)


def _refusal(reason: str) -> InvalidRequest:
    return InvalidRequest(f"structured_outputs: {reason}", "structured_outputs")


def _shortened(error: str) -> str:
    """llguidance quotes the grammar's lines, which may be very long."""
    lines = error.partition("<backtrace>")[0].replace("<non-verbose/>", "").strip().splitlines()
    return "\n".join(line if len(line) <= 300 else f"{line[:150]} ... {line[-150:]}" for line in lines[:8])


class Grammar:
    """One compiled grammar. Its cursors share a lexer, which grows as they go and so makes later masks cheaper."""

    def __init__(self, grammars: Grammars, structured_outputs: Mapping[str, Any], start: LLMatcher) -> None:
        self.vocab_size = grammars.vocab_size
        self._grammars, self._structured_outputs, self._start = grammars, structured_outputs, start

    def cursor(self) -> "Cursor":
        return Cursor(self)

    def matcher(self) -> LLMatcher:
        return self._start.deep_copy()

    def repair(self) -> None:
        """A lexer that has reached a limit fails for everyone who shares it. If so, give later matchers a new one."""
        probe = self.matcher()
        probe.compute_bitmask()
        if probe.is_error():
            self._start = self._grammars.fresh_matcher(self._structured_outputs)


class Cursor:
    """One sample's place in a grammar. It depends only on the sample's tokens, so any worker can find it again."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._matcher = grammar.matcher()
        self._consumed = 0

    def allowed(self, tokens: list[int], start: int, *, may_retry: bool) -> tuple[np.ndarray, bool] | None:
        """The ids that may follow the output `tokens[start:]` as packed bits, and whether that output is complete.

        The output may only grow from call to call. `None` means that the grammar has reached one of llguidance's
        limits, or that the output does not follow it.
        """
        mask = self._mask(tokens[start + self._consumed :])
        self._consumed = len(tokens) - start
        if may_retry and self._matcher.is_error():
            # Another sample may have spoilt the shared lexer. The failure counts only if a new lexer repeats it.
            self._grammar.repair()
            self._matcher = self._grammar.matcher()
            mask = self._mask(tokens[start:])
        if (error := self._matcher.get_error()).startswith(_DEAD_END):
            mask = bytes(len(mask))
        elif error:
            logger.warning("a sample ends, since its grammar has failed: %s", _shortened(error))
            return None
        word, bit = divmod(self._grammar.vocab_size, 32)
        bits = np.frombuffer(bytearray(mask), np.uint32)
        has_end = bool(bits.item(word) >> bit)
        if has_end:
            bits[word] ^= 1 << bit
        # A range of tokens, such as `<[*]>`, also has llguidance's end token, though the output may be incomplete.
        return bits[: word + bool(bit)], has_end and self._matcher.is_accepting()

    def _mask(self, new: list[int]) -> bytes:
        if new:
            self._matcher.consume_tokens(new)
        return self._matcher.compute_bitmask()
