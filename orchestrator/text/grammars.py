"""Compiles structured outputs for one model, and follows a sample through them."""

import hashlib
import json
import logging
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from copy import copy
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
from cachetools import LRUCache, cached
from llguidance import LLExecutor, LLMatcher, LLTokenizer

from orchestrator.errors import InvalidRequest, Unavailable
from orchestrator.text.grammar_source import DEAD_END, MARKER, first_fault, new_matcher, shortened, vocabulary
from orchestrator.text.tokenizer import Tokenizer
from orchestrator.text.trials import Verdict, await_trial, describe_tokens, start_trial

CACHED_GRAMMARS = 32
_CACHED_VERDICTS = 4096
_ACCEPT_SECONDS, _ENGINE_SECONDS = 2, 6
"""The processor time of a grammar's trial. An engine allows more, so that a slower machine runs what was accepted."""
_MOST_THREADS = 16
_MASK_STACK = 2**24
"""A mask recurses as deeply as its regex nests, and Rust's threads would have a quarter of the main thread's stack."""
_SAMPLES_PER_LEXER = 16
_LEXERS_SECONDS = 0.25
"""A grammar gets only as many lexers as can be compiled in this much processor time."""
_SPARE_LEXERS = 32
"""A lexer can grow to tens of megabytes. Beyond each grammar's first, only this many are kept without a sample."""
_SKIMMED_TOKENS, _SKIM_SECONDS = 8, 0.002
_this_thread = threading.local()

logger = logging.getLogger(__name__)


class Grammars:
    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Collection[int] = (), threads: int = 1
    ) -> None:
        """No text matches one of `end_tokens`, or an id that the tokenizer lacks. `threads` may compute masks."""
        self._tokenizer, self._markers = tokenizer, tokenizer.markers().union(end_tokens)
        self.vocab_size, self._threads = vocab_size, min(threads, _MOST_THREADS)
        markers = [self._spelling(token_id) for token_id in sorted(self._markers) if token_id < vocab_size]
        self._special_tokens = describe_tokens(markers, vocab_size)
        # Threads that need the same one of these wait for the first.
        self._vocabulary = cached({}, condition=threading.Condition())(self._index_vocabulary)
        self._compiled = cached(LRUCache(CACHED_GRAMMARS), condition=threading.Condition())(self._compile)
        self._in_use: weakref.WeakValueDictionary[str, Grammar] = weakref.WeakValueDictionary()
        """The cache may have let go of these, but a rollout that waits for its engine has not."""
        self._verdicts: LRUCache[bytes, Future[Verdict]] = LRUCache(_CACHED_VERDICTS)
        self._lock = threading.Lock()
        self.spare_lexers: deque[Lexer] = deque(maxlen=_SPARE_LEXERS)

    def check(self, structured_outputs: Mapping[str, Any]) -> None:
        """Raise `InvalidRequest` unless this compiles. Any thread may call it."""
        text = json.dumps(structured_outputs)
        key = hashlib.sha256(text.encode()).digest()
        with self._lock:
            trial = self._verdicts.get(key)
            if trial is None or (trial.done() and trial.exception()):
                trial = self._verdicts[key] = start_trial(text, self._special_tokens, _ACCEPT_SECONDS, wants_lark=False)
        if fault := await_trial(trial).fault:
            raise _refusal(fault)

    def compile(self, structured_outputs: Mapping[str, Any]) -> "Grammar":
        """Raises `InvalidRequest`. Any thread may call it, but only one may use the grammars that it returns."""
        try:
            found = self._compiled(json.dumps(structured_outputs))
        except Unavailable as error:
            found = error.message
        if isinstance(found, str):
            raise _refusal(found)
        return found

    def fill_masks(self, cursors: list["Cursor"], masks: np.ndarray) -> tuple[list[bool], list[int]]:
        """Write the ids that may follow each cursor's output to its row of `masks`, as packed bits and in parallel.

        `masks` is contiguous, and has `vocab_size // 32 + 1` words in a row. Return whether each output is complete,
        and the rows that hold only once `Cursor.recheck` has been called for them.
        """
        if executor := getattr(_this_thread, "executor", None):
            for cursor in cursors:
                cursor.catch_up_without_gil(executor)
        elif steps := [step for cursor in cursors if (step := cursor.catch_up())]:
            self._executor.consume_token_par(steps)
        matchers = [cursor.matcher for cursor in cursors]
        rows = list(zip(matchers, range(len(matchers)), strict=True))
        # Threads inherit their maker's priority, so the steps' executor is never made in the background.
        (executor or self._executor).unsafe_compute_mask_ptr(rows, masks.ctypes.data, masks[0].nbytes, len(masks))
        masks[:, -1] &= (1 << self.vocab_size % 32) - 1  # This takes out llguidance's own end token.
        complete = list(map(LLMatcher.is_accepting, matchers))
        if not any(map(LLMatcher.is_error, matchers)):
            return complete, []
        # A lexer may have been spoilt while another thread was in the middle of a mask, which then shows no error.
        spoilt = set(filter(_is_spoilt, {cursor.origin for cursor in cursors if cursor.matcher.is_error()}))
        return complete, [row for row, one in enumerate(cursors) if one.matcher.is_error() or one.origin in spoilt]

    def failed_matcher(self) -> LLMatcher:
        return new_matcher(self._vocabulary(), "?")

    def masks_in_turn(self, samples: int) -> float:
        """About how many of these samples' masks one thread computes."""
        return max(samples / self._threads, min(samples, _SAMPLES_PER_LEXER))

    @cached_property
    def _executor(self) -> LLExecutor:
        return _new_executor(self._threads)

    def _spelling(self, token_id: int) -> bytes:
        spelt = self._tokenizer.token_bytes(token_id)
        if token_id in self._markers:
            return MARKER + (spelt or b"<[%d]>" % token_id)
        return b"" if spelt.startswith(MARKER) else spelt  # UTF-8 never has this byte.

    def _index_vocabulary(self) -> LLTokenizer:
        return vocabulary(list(map(self._spelling, range(self.vocab_size))))

    def _compile(self, key: str) -> "Grammar | str":
        """An invalid grammar's error is returned instead of raised, so that the cache keeps it too."""
        if grammar := self._in_use.get(key):
            return grammar
        trial, tokens = start_trial(key, self._special_tokens, _ENGINE_SECONDS, wants_lark=True), self._vocabulary()
        lark, fault = trial.result()
        began, fresh = time.thread_time(), partial(new_matcher, tokens, lark)
        if fault := fault or first_fault(matcher := fresh()):
            return fault
        affordable = _LEXERS_SECONDS / max(time.thread_time() - began, 1e-6)
        grammar = self._in_use[key] = Grammar(self, Lexer(fresh, matcher), min(self._threads, int(affordable)))
        return grammar


grammars_of = lru_cache(2)(Grammars)
os.register_at_fork(after_in_child=grammars_of.cache_clear)  # A trial that is under way would never end there.


def work_in_background() -> None:
    """From now on, this thread's calls of `fill_masks` for a single cursor hold up no other thread."""
    _this_thread.executor = _new_executor(1)


def _new_executor(threads: int) -> LLExecutor:
    os.environ.setdefault("RUST_MIN_STACK", str(_MASK_STACK))
    return LLExecutor(threads)


def _refusal(reason: str) -> InvalidRequest:
    return InvalidRequest(f"structured_outputs: {reason}", "structured_outputs")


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
        self._expecting = threading.Lock()

    @property
    def lexers(self) -> list[Lexer]:
        return [lexer for reference in self._lexers if (lexer := reference())]

    def apart(self) -> "Grammar":
        """Compile a copy that another thread may use."""
        return Grammar(self.grammars, Lexer(self._first.fresh, self._first.fresh()), 1)

    def expect(self, samples: int) -> None:
        """Compile the lexers that this many more samples call for. Any thread may call this while another steps."""
        with self._expecting:
            self._expect(samples)

    def _expect(self, samples: int) -> None:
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
        self.grammar, self.lexer, self._tokens, self._start = grammar, lexer, tokens, start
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

    def count_valid(self, tokens: list[int]) -> int:
        """Return how many of these tokens could follow the output, one after another."""
        self._consume_all()
        return self.matcher.validate_tokens(tokens)

    def branch(self, tokens: list[int]) -> "Cursor":
        """Return a cursor for `tokens`, which go on from this one's."""
        self._consume_all()
        other = copy(self)
        other.matcher, other._tokens = self.matcher.deep_copy(), tokens
        return other

    def _consume_all(self) -> None:
        if step := self.catch_up():
            self.matcher.consume_token(step[1])

    def skim(self) -> bool:
        """Consume all but the last few new tokens. Return False, and stop early, if that turns out to be slow."""
        while (end := self._consumed + _SKIMMED_TOKENS) < len(self._tokens):
            began = time.thread_time()
            self.matcher.consume_tokens(self._tokens[self._consumed : end])
            self._consumed = end
            if time.thread_time() - began > _SKIM_SECONDS:
                return False
        return True

    def catch_up_without_gil(self, executor: LLExecutor) -> None:
        """llguidance lets go of the GIL only for a token of several matchers, so one that has failed takes part."""
        self.skim()
        failed = self.grammar.grammars.failed_matcher()
        for token in self._tokens[self._consumed :]:
            executor.consume_token_par([(self.matcher, token), (failed, token)])
            self._consumed += 1

    def recheck(self, mask: np.ndarray) -> bool | None:
        """Settle a row that `fill_masks` has left in doubt, and return whether the output is complete.

        `None` means that the grammar has reached one of llguidance's limits, or that the output does not follow it.
        """
        # Another sample may have spoilt the shared lexer. The failure counts only if a new lexer repeats it.
        self.lexer.repair()
        self._rewind()
        self.grammar.grammars.fill_masks([self], mask[None])
        if (error := self.matcher.get_error()) and not error.startswith(DEAD_END):
            logger.warning("a sample ends, since its grammar has failed: %s", shortened(error))
            return None
        return self.matcher.is_accepting()

    def _rewind(self) -> None:
        self.origin = self.lexer.origin
        self.matcher, self._consumed = self.origin.deep_copy(), self._start
