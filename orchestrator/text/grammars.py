"""Compiles structured outputs for one model, and follows a sample through them."""

import json
import logging
import os
import pickle
import subprocess
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Collection, Mapping
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
from llguidance import LLExecutor, LLMatcher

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
_MOST_THREADS = 16
_MASK_STACK = 2**24
"""A mask recurses as deeply as its regex nests, and Rust's threads would have a quarter of the main thread's stack."""
_SAMPLES_PER_LEXER = 16
_LEXERS_SECONDS = 0.25
"""A grammar gets only as many lexers as can be compiled in this much processor time."""
_SPARE_LEXERS = 32
"""A lexer can grow to tens of megabytes. Beyond each grammar's first, only this many are kept without a sample."""
_building = threading.Lock()

logger = logging.getLogger(__name__)


class Grammars:
    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Collection[int] = (), threads: int = 1
    ) -> None:
        """No text matches one of `end_tokens`, or an id that the tokenizer lacks. `threads` may compute masks."""
        markers = tokenizer.markers().union(end_tokens)

        def spelling(token_id: int) -> bytes:
            spelt = tokenizer.token_bytes(token_id)
            if token_id in markers:
                return MARKER + (spelt or b"<[%d]>" % token_id)
            return b"" if spelt.startswith(MARKER) else spelt  # UTF-8 never has this byte.

        tokens = list(map(spelling, range(vocab_size)))
        self.vocab_size, self._threads = vocab_size, min(threads, _MOST_THREADS)
        self._markers = [token for token in tokens if token.startswith(MARKER)]
        self._vocabulary = vocabulary(tokens)
        self._compiled = lru_cache(CACHED_GRAMMARS)(self._compile)
        self._verdicts = lru_cache(_CACHED_VERDICTS)(self._fault)
        self.spare_lexers: deque[Lexer] = deque(maxlen=_SPARE_LEXERS)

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

    def fill_masks(self, cursors: list["Cursor"], masks: np.ndarray) -> tuple[list[bool], list[int]]:
        """Write the ids that may follow each cursor's output to its row of `masks`, as packed bits and in parallel.

        `masks` is contiguous, and has `vocab_size // 32 + 1` words in a row. Return whether each output is complete,
        and the rows that hold only once `Cursor.recheck` has been called for them.
        """
        if steps := [step for cursor in cursors if (step := cursor.catch_up())]:
            self._executor.consume_token_par(steps)
        matchers = [cursor.matcher for cursor in cursors]
        rows = list(zip(matchers, range(len(matchers)), strict=True))
        self._executor.unsafe_compute_mask_ptr(rows, masks.ctypes.data, masks[0].nbytes, len(masks))
        masks[:, -1] &= (1 << self.vocab_size % 32) - 1  # This takes out llguidance's own end token.
        complete = list(map(LLMatcher.is_accepting, matchers))
        if not any(map(LLMatcher.is_error, matchers)):
            return complete, []
        # A lexer may have been spoilt while another thread was in the middle of a mask, which then shows no error.
        spoilt = set(filter(_is_spoilt, {cursor.origin for cursor in cursors if cursor.matcher.is_error()}))
        return complete, [row for row, one in enumerate(cursors) if one.matcher.is_error() or one.origin in spoilt]

    @cached_property
    def _executor(self) -> LLExecutor:
        os.environ.setdefault("RUST_MIN_STACK", str(_MASK_STACK))
        return LLExecutor(self._threads)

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
        began = time.thread_time()
        try:
            matcher = self.fresh_matcher(structured_outputs)
        except (ValueError, RecursionError) as error:
            return _shortened(str(error))
        matcher.compute_bitmask()
        if error_text := matcher.get_error():
            return "no output can match it" if error_text.startswith(_DEAD_END) else _shortened(error_text)
        affordable = _LEXERS_SECONDS / max(time.thread_time() - began, 1e-6)
        fresh = partial(self.fresh_matcher, structured_outputs)
        return Grammar(self, Lexer(fresh, matcher), min(self._threads, int(affordable)))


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


def _is_spoilt(origin: LLMatcher) -> bool:
    """A lexer that has reached a limit fails for every matcher that shares it."""
    probe = origin.deep_copy()
    probe.compute_bitmask()
    return probe.is_error()


class Lexer:
    """The copies of `origin` share its lexer, which grows as they go and so makes later masks cheaper."""

    def __init__(self, fresh: Callable[[], LLMatcher], origin: LLMatcher) -> None:
        self.fresh, self.origin = fresh, origin

    def repair(self) -> None:
        if _is_spoilt(self.origin):
            self.origin = self.fresh()


class Grammar:
    """One compiled grammar. A lexer serves one thread at a time, so a grammar with many samples at once has several."""

    def __init__(self, grammars: Grammars, first: Lexer, most_lexers: int) -> None:
        self.grammars, self._first, self._most_lexers = grammars, first, most_lexers
        self._lexers = [weakref.ref(first)]
        self._cursors: weakref.WeakSet[Cursor] = weakref.WeakSet()
        self._expected = self._begun = 0

    @property
    def lexers(self) -> list[Lexer]:
        return [lexer for reference in self._lexers if (lexer := reference())]

    def expect(self, samples: int) -> None:
        """Compile the lexers that this many more samples call for. One thread may call this while another steps."""
        self._expected = max(self._expected, self._begun) + samples
        at_once, lexers = self._expected - self._begun + len(self._cursors), self.lexers
        while len(lexers) < min(at_once / _SAMPLES_PER_LEXER, self._most_lexers):
            lexers.append(Lexer(self._first.fresh, self._first.fresh()))
            self.grammars.spare_lexers.append(lexers[-1])
        self._lexers = list(map(weakref.ref, lexers))

    def cursor(self, tokens: list[int], start: int) -> "Cursor":
        """Follow the output `tokens[start:]`, which may only grow."""
        # A thread takes neighbouring rows of a batch, so neighbours share a lexer.
        lexers = self.lexers
        cursor = Cursor(self, lexers[self._begun // _SAMPLES_PER_LEXER % len(lexers)], tokens, start)
        self._cursors.add(cursor)
        self._begun += 1
        return cursor


class Cursor:
    """One sample's place in a grammar. It depends only on the sample's tokens, so any worker can find it again."""

    def __init__(self, grammar: Grammar, lexer: Lexer, tokens: list[int], start: int) -> None:
        self.grammar, self._lexer, self._tokens, self._start = grammar, lexer, tokens, start
        self._consumed = start
        self._rewind()

    def catch_up(self) -> tuple[LLMatcher, int] | None:
        """Consume the new tokens. If there is just one, return it for the caller to consume along with others'."""
        consumed, self._consumed = self._consumed, len(self._tokens)
        if self._consumed == consumed + 1:
            return self.matcher, self._tokens[-1]
        if self._consumed > consumed:
            self.matcher.consume_tokens(self._tokens[consumed:])
        return None

    def recheck(self, mask: np.ndarray, *, may_retry: bool) -> bool | None:
        """Settle a row that `fill_masks` has left in doubt, and return whether the output is complete.

        `None` means that the grammar has reached one of llguidance's limits, or that the output does not follow it.
        """
        if may_retry:
            # Another sample may have spoilt the shared lexer. The failure counts only if a new lexer repeats it.
            self._lexer.repair()
            self._rewind()
            self.grammar.grammars.fill_masks([self], mask[None])
        if (error := self.matcher.get_error()) and not error.startswith(_DEAD_END):
            logger.warning("a sample ends, since its grammar has failed: %s", _shortened(error))
            return None
        return self.matcher.is_accepting()

    def _rewind(self) -> None:
        self.origin = self._lexer.origin
        self.matcher, self._consumed = self.origin.deep_copy(), self._start
