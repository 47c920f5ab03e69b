"""Runs each part in a child process, so that a fault or a hang costs one step.

A part is a generator of `Steps`. What it does between steps is its setup, which every new child repeats.
"""

import faulthandler
import json
import math
import multiprocessing
import os
import pkgutil
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.gpu.results import Result, Results, Values

Steps = Iterator[tuple[str, Callable[[], Values]]]
SETUP = "setup"
TURN = 300
"""After this many seconds, the rest of a part waits until the later parts have had their turn."""
_GRACE = 20


def run_parts(
    parts: Mapping[str, str], arguments: tuple[Any, ...], results: Results, timeout: int, turn: float = TURN
) -> None:
    """`parts` has the import path of each part's generator, which is called with `arguments`."""
    for limit in (turn, math.inf):
        for part, path in parts.items():
            while part not in results.finished and _spent(results, part) < limit:
                _run_child(part, path, arguments, results, timeout, limit)


def _spent(results: Results, part: str) -> float:
    return sum(result.seconds for result in results if result.part == part)


def _run_child(part: str, path: str, arguments: tuple[Any, ...], results: Results, timeout: int, limit: float) -> None:
    """Return at the part's end, at its `limit` or at a failure. After a CUDA fault, a process can do nothing more."""
    context, done = multiprocessing.get_context("spawn"), {result.step for result in results if result.part == part}
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_child, args=(path, arguments, done, timeout, results.path("log"), writer))
    child.start()
    writer.close()
    step, since = SETUP, time.monotonic()

    def receive() -> tuple[str, Any]:
        with suppress(EOFError):
            if reader.poll(timeout + _GRACE):
                return reader.recv()
        child.join(_GRACE)
        if child.exitcode in (None, -signal.SIGALRM):
            return "failed", f"it did not end within {timeout} s"
        return "failed", f"its process ended with status {child.exitcode}"

    try:
        while (message := receive())[0] != "finished":
            event, content = message
            if event == "began":
                step = content
                continue
            values, error = ({}, content) if event == "failed" else (content, None)
            results.add(result := Result(part, step, round(time.monotonic() - since, 3), values, error))
            print(result, flush=True)
            if step == SETUP:
                break
            if error or _spent(results, part) >= limit:
                return
            step, since = SETUP, time.monotonic()
        results.finish(part)
    finally:
        child.kill()
        # A process that the step started, such as the check at start, would go on using the GPU during later timings.
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.join(_GRACE)


def _child(path: str, arguments: tuple[Any, ...], done: set[str], timeout: int, log: Path, parent: Connection) -> None:
    os.setpgrp()
    with log.open("a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    sys.stdout.reconfigure(line_buffering=True)
    # The alarm logs every thread's stack and ends the process, even inside a driver call or after the parent has gone.
    faulthandler.enable()
    faulthandler.register(signal.SIGALRM, chain=True)
    signal.alarm(timeout)
    try:
        for name, step in pkgutil.resolve_name(path)(*arguments):
            if name not in done:
                print(f"== {name}")
                parent.send(("began", name))
                signal.alarm(timeout)
                # This turns NumPy's numbers into Python's, and blames a value that cannot be saved on its own step.
                parent.send(("ended", json.loads(json.dumps(step(), default=lambda number: number.item()))))
                signal.alarm(timeout)
        parent.send(("finished", None))
    except Exception as error:
        traceback.print_exc()
        parent.send(("failed", " ".join(f"{type(error).__name__}: {error}".split())[:300]))
