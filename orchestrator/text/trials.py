"""Tries every grammar in a child process first.

llguidance bounds neither its time, its memory nor its stack, and a thread cannot be stopped. A few hundred characters
can compile for minutes, or kill the process. A child that passes a limit dies, and any other serves the next trial.
"""

import atexit
import json
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from typing import NamedTuple

from llguidance import LLTokenizer

from orchestrator.errors import Unavailable
from orchestrator.text.grammar_source import enforceable_lark, first_fault, new_matcher, shortened, vocabulary

_MOST_AT_ONCE = 16
_SPARE_SECONDS = 30
_MEMORY, _STACK = 2**29, 2**21
_DEATHS_BY_LIMIT = (signal.SIGPROF, signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS)
_patience: ContextVar[float | None] = ContextVar("patience", default=None)


class Verdict(NamedTuple):
    lark: str = ""
    fault: str | None = None


class StillCompiling(Exception):
    def __init__(self, trial: Future[Verdict]) -> None:
        self.trial = trial


@contextmanager
def impatiently(seconds: float = 0.02) -> Iterator[None]:
    """A thread that others share may give up on a trial. It gets `StillCompiling`, and the trial goes on."""
    token = _patience.set(seconds)
    try:
        yield
    finally:
        _patience.reset(token)


def await_trial(trial: Future[Verdict]) -> Verdict:
    if wait([trial], _patience.get()).not_done:
        raise StillCompiling(trial)
    return trial.result()


def start_trial(structured_outputs: str, special_tokens: bytes, seconds: float, *, wants_lark: bool) -> Future[Verdict]:
    """`special_tokens` is from `describe_tokens`. `seconds` is processor time, so a busy host refuses no more."""
    trial = Future[Verdict]()
    trial.set_running_or_notify_cancel()

    def run() -> None:
        try:
            with _children.slots:
                trial.set_result(_children.ask(structured_outputs, special_tokens, seconds, wants_lark))
        except Exception as error:
            trial.set_exception(error)

    # A pool would hold up the program's exit, and refuse a trainer's thread that outlasts the main one.
    threading.Thread(target=run, name="trial", daemon=True).start()
    return trial


def describe_tokens(markers: list[bytes], vocab_size: int) -> bytes:
    """A grammar's validity depends only on these, and a whole vocabulary would take a child a second to index."""
    return pickle.dumps((markers, vocab_size))


class _Children:
    def __init__(self) -> None:
        self.reset()
        atexit.register(self._stop_idle)
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self.slots = threading.Semaphore(_MOST_AT_ONCE)
        self._idle: list[subprocess.Popen[bytes]] = []

    def ask(self, structured_outputs: str, special_tokens: bytes, seconds: float, wants_lark: bool) -> Verdict:
        child = self._take()
        assert child.stdin and child.stdout
        with suppress(BrokenPipeError, EOFError, pickle.UnpicklingError):
            pickle.dump((structured_outputs, special_tokens, seconds), child.stdin)
            child.stdin.flush()
            lark, fault = pickle.load(child.stdout)
            self._idle.append(child)
            return Verdict(lark if wants_lark else "", fault)
        _stop(child)
        if -child.returncode not in _DEATHS_BY_LIMIT:
            raise Unavailable(f"the process that tries a grammar ended with status {child.returncode}; try again")
        limits = f"{seconds} s or {_MEMORY // 2**20} MiB"
        return Verdict(fault=f"too complex: it nests too deeply, or takes over {limits} to compile")

    def _take(self) -> subprocess.Popen[bytes]:
        with suppress(IndexError):
            while (child := self._idle.pop()).poll() is not None:
                _stop(child)
            return child
        try:
            # In a session of its own, the child is spared the Ctrl-C that a trainer may survive.
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        except OSError as error:
            raise Unavailable(f"the process that tries a grammar could not start: {error}") from None
        threading.Thread(target=self._stop_when_spare, args=(child,), name="trial", daemon=True).start()
        return child

    def _stop_when_spare(self, child: subprocess.Popen[bytes]) -> None:
        """After a burst of grammars, only the child that was used last stays."""
        while child.returncode is None:
            time.sleep(_SPARE_SECONDS)
            with suppress(ValueError):
                if child in self._idle[:-1]:
                    self._idle.remove(child)
                    _stop(child, at_once=True)

    def _stop_idle(self) -> None:
        with suppress(IndexError):
            while True:
                _stop(self._idle.pop(), at_once=True)


def _stop(child: subprocess.Popen[bytes], *, at_once: bool = False) -> None:
    with suppress(BrokenPipeError), child:
        if at_once:
            child.kill()
    child.wait()


_children = _Children()


@lru_cache(2)
def _vocabulary(special_tokens: bytes) -> LLTokenizer:
    markers, size = pickle.loads(special_tokens)
    tokens = [*(bytes([byte]) for byte in range(255)), *markers]
    return vocabulary(tokens + [b""] * (size - len(tokens)))


def _try(structured_outputs: str, tokens: LLTokenizer) -> tuple[str, str | None]:
    try:
        lark = enforceable_lark(json.loads(structured_outputs))
    except (ValueError, ArithmeticError, RecursionError) as error:
        return "", shortened(str(error))
    except MemoryError:
        os.abort()
    return lark, first_fault(new_matcher(tokens, lark))


def _serve() -> None:
    """Answer until the parent closes the pipe."""
    for limit, most in ((resource.RLIMIT_DATA, _MEMORY), (resource.RLIMIT_CORE, 0)):
        resource.setrlimit(limit, (most, most))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # The parent's thread may have blocked the timer's signal.
    threading.stack_size(_STACK)  # Every thread that compiles the grammar later has a larger stack.
    with ThreadPoolExecutor(1) as thread, suppress(EOFError):
        while True:
            structured_outputs, special_tokens, seconds = pickle.load(sys.stdin.buffer)
            tokens = _vocabulary(special_tokens)
            signal.setitimer(signal.ITIMER_PROF, seconds)
            verdict = thread.submit(_try, structured_outputs, tokens).result()
            signal.setitimer(signal.ITIMER_PROF, 0)
            pickle.dump(verdict, sys.stdout.buffer)
            sys.stdout.flush()


if __name__ == "__main__":
    _serve()
