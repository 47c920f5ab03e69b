"""Keeps slow grammars from delaying a step. Timing decides only in which step a sample draws, and never what it draws.

A step's masks come from one parallel call. When those calls run late, a few steps compute their masks one by one to
find the lexers at fault. Each of these gets a thread, and its samples sit out steps until their masks are ready.
An audit's masks are all computed on such a thread, before its sequence is scheduled.
"""

import os
import threading
import time
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from workers.engine.constraints import Allowed, next_masks
from workers.engine.scoring import Rescoring
from workers.model.draws import ALL_ALLOWED
from workers.scheduling.sequence import Sequence

if TYPE_CHECKING:
    from orchestrator.text.grammars import Lexer

_FAIR_SECONDS = 0.0002
"""A mask may take this long. Most take a tenth of it."""
_TOLERANCE = 0.02
"""Time beyond that adds up, and this many seconds of it have consequences. A new lexer needs less to warm up."""
_MOST_CREDIT = 0.1
_WATCHED_STEPS = 8
_IDLE_WAIT = 0.02
_NICENESS = 10


def _yield_to_steps() -> None:
    from orchestrator.text.grammars import work_in_background

    thread = threading.get_native_id()
    os.setpriority(os.PRIO_PROCESS, thread, max(_NICENESS, os.getpriority(os.PRIO_PROCESS, thread)))
    work_in_background()


def _background_thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "slow-masks", _yield_to_steps)


class SlowMasks:
    def __init__(self, allowed: Mapping[Sequence, Allowed]) -> None:
        self._allowed = allowed
        self._threads: dict[Lexer, ThreadPoolExecutor] = {}
        """The slow lexers. Only its own thread may use one, since a mask locks its lexer."""
        self._jobs: dict[Allowed, tuple[int, Future[np.ndarray | None]]] = {}
        """A slow sample's latest mask, and the length of the sequence that it follows."""
        self._debts: WeakKeyDictionary[Lexer, float] = WeakKeyDictionary()
        self._lateness, self._watched_steps, self._last_ended = 0.0, 0, 0.0
        self.audits: dict[Sequence, tuple[Rescoring, Future[None]]] = {}

    def begin_audit(self, sequence: Sequence, scoring: Rescoring) -> None:
        thread = _background_thread()
        self.audits[sequence] = scoring, thread.submit(scoring.find_masks)
        thread.shutdown(wait=False)

    def take_ready_audits(self) -> Iterator[tuple[Sequence, Rescoring]]:
        for sequence, (scoring, future) in list(self.audits.items()):
            if future.done():
                future.result()
                del self.audits[sequence]
                yield sequence, scoring

    def abandon_audit(self, sequence: Sequence) -> None:
        self.audits.pop(sequence)[0].is_abandoned = True

    def enter(self, one: Allowed) -> None:
        """A sample that another worker began has to follow its tokens through the grammar first."""
        if one.cursor and one.cursor.lexer not in self._threads and not one.cursor.skim():
            self._set_apart(one.cursor.lexer)

    def held(self, drawing: Collection[Sequence]) -> set[Sequence]:
        """Start the masks that are due, and return who sits out the next step. `drawing` still await a token."""
        if not self._threads:
            return set()
        held, drawing, jobs, needed = set(), set(drawing), {}, set()
        for sequence, one in self._allowed.items():
            if one.cursor and (thread := self._threads.get(lexer := one.cursor.lexer)):
                job = self._jobs.pop(one, None)
                if sequence not in drawing and (job is None or job[0] != len(one.tokens)):
                    job = len(one.tokens), thread.submit(self._timed_mask, one)
                if job:
                    jobs[one] = job
                if sequence in drawing or not (job and job[1].done()):
                    held.add(sequence)
                # A grammar that has failed would be doubted again, so its last mask has to come from here.
                if self._debts.get(lexer) or not (job and job[1].done()) or one.dead_end or one.is_closing:
                    needed.add(lexer)
        for one, job in self._jobs.items():  # These samples have ended.
            if one.cursor and not (job[1].cancel() or job[1].done()):
                jobs[one] = job
                needed.add(one.cursor.lexer)
        for lexer in self._threads.keys() - needed:
            self._threads.pop(lexer).shutdown(wait=False)
        self._jobs = {one: job for one, job in jobs.items() if one.cursor and one.cursor.lexer in needed}
        return held

    def most_of_draft(self, one: Allowed, draft: list[int]) -> int:
        """Return how many of these tokens the sample's grammar takes. A slow one is not asked."""
        if one.cursor is None:
            return len(draft)
        return 0 if one.cursor.lexer in self._threads else one.cursor.count_valid(draft)

    def wait(self) -> None:
        """Nothing can run. The wait is short, so that new rollouts and operations are not kept waiting."""
        futures: list[Future[Any]] = [future for _, future in self._jobs.values()]
        wait([*futures, *(future for _, future in self.audits.values())], _IDLE_WAIT)

    def masks(self, samples: list[Allowed]) -> tuple[np.ndarray | None, dict[Allowed, int]]:
        """Like `next_masks`, but a sample whose mask is not ready has no row."""
        singles: dict[Allowed, np.ndarray | None] = {}
        together = samples
        if self._threads or self._watched_steps:
            together = [one for one in samples if not self._goes_alone(one, singles)]
            self._watched_steps = max(self._watched_steps - 1, 0)
        bits, rows = self._in_parallel(together) if together else (None, {})
        if singles:
            parts, first = [] if bits is None else [bits], 0 if bits is None else len(bits)
            ready = {one: mask for one, mask in singles.items() if mask is not None}
            rows |= dict.fromkeys(singles, ALL_ALLOWED) | {one: row for row, one in enumerate(ready, first)}
            bits = np.concatenate([*parts, *ready.values()]) if ready else bits
        return bits, rows

    def _goes_alone(self, one: Allowed, singles: dict[Allowed, np.ndarray | None]) -> bool:
        if one.cursor is None:
            return False
        if (lexer := one.cursor.lexer) in self._threads:
            if (job := self._jobs.get(one)) and job[0] == len(one.tokens) and job[1].done():
                singles[one] = job[1].result()
            return True
        if self._watched_steps:
            doubted: list[Allowed] = []
            mask = self._timed_mask(one, doubted)
            singles |= {} if doubted else {one: mask}
            if doubted or self._debts[lexer] > _TOLERANCE:
                self._set_apart(lexer)
        return self._watched_steps > 0

    def _in_parallel(self, samples: list[Allowed]) -> tuple[np.ndarray, dict[Allowed, int]]:
        began, doubted = time.monotonic(), list[Allowed]()
        bits, rows = next_masks(samples, doubted)
        for one in doubted:  # Settling a doubt may mean compiling the grammar again.
            assert one.cursor
            del rows[one]
            self._set_apart(one.cursor.lexer)
        ended = time.monotonic()
        cursor = samples[0].cursor
        in_turn = cursor.grammar.grammars.masks_in_turn(len(samples)) if cursor else len(samples)
        # Masks may also take half as long as the rest of a step, so that a slow model keeps its batches whole.
        fair = _FAIR_SECONDS * in_turn + min((began - self._last_ended) / 2, _MOST_CREDIT)
        self._lateness, self._last_ended = max(self._lateness + ended - began - fair, 0.0), ended
        if self._lateness > _TOLERANCE:
            self._lateness, self._watched_steps = 0.0, _WATCHED_STEPS
        return bits, rows

    def _timed_mask(self, one: Allowed, doubted: list[Allowed] | None = None) -> np.ndarray | None:
        """Return the sample's mask as one row, or `None` at a dead end. A busy host adds nothing to the debt."""
        assert one.cursor
        began, lexer = time.thread_time(), one.cursor.lexer
        bits, rows = next_masks([one], doubted)
        debt = self._debts.get(lexer, 0.0) + time.thread_time() - began - _FAIR_SECONDS
        self._debts[lexer] = min(max(debt, 0.0), 2 * _TOLERANCE)
        return None if rows[one] == ALL_ALLOWED else bits

    def _set_apart(self, lexer: "Lexer") -> None:
        if lexer not in self._threads:
            self._threads[lexer] = _background_thread()
