"""Runs a step's kernels on a team of threads, in one native call each.

A program is a list of jobs, and a job is a kernel, its arguments and a number of tasks. Each thread starts on its own
share of a job's tasks and then takes from the ends of the others' shares, so a thread that has lost its core holds up
the team by one task at most. Threads that have no program are blocked and use no processor time.
"""

import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, cast

import numpy as np
from numba import njit, types

from orchestrator.checkpoints.delta_net import L2_EPSILON
from workers.backends.cpu.attention import attend
from workers.backends.cpu.delta_net import recur
from workers.backends.cpu.dense import embed, first_read, first_stack_read, matmul, stack_matmul
from workers.backends.cpu.experts import combine, move, route, sort
from workers.backends.cpu.gathers import add_up, collect, meet, offer
from workers.backends.cpu.kv import rotate_and_store
from workers.backends.cpu.lora import shrink
from workers.backends.cpu.pairs import flush_subnormals, restore_mode
from workers.backends.cpu.rows import carry, copy, norm, pick
from workers.backends.cpu.sampler import sample
from workers.backends.cpu.simd import (
    SPINS,
    Floats,
    Ints,
    fetch_add,
    floats,
    ints,
    kernel,
    load_acquire,
    spin_pause,
    wait_for,
)
from workers.backends.exchange import COUNTER_STRIDE
from workers.model.adapters import MOST_MODULES
from workers.model.draws import FIELD, PROCESSED, RAW

MATMUL, STACK_MATMUL, SHRINK, EMBED, PICK, NORM, ROTATE_AND_STORE, ATTEND, RECUR = range(9)
ROUTE, SORT, MOVE, COMBINE, SAMPLE, COPY, CARRY, OFFER, MEET, COLLECT, ADD_UP = range(9, 20)

_ARGUMENTS = 22
_JOB_SIZE = 2 + _ARGUMENTS
_PADDING = (0,) * _ARGUMENTS
_LINE = 8
"""A cache line holds this many int64 values. Each counter has a line to itself."""
_FROM_END = 1 << 32
"""A share's counter goes up by 1 for a task that is taken from its start, and by this for one from its end."""


class Program:
    def __init__(self, *opening: np.ndarray) -> None:
        """`opening` has the `jobs` of other programs, to be run first."""
        self.words: list[int] = []
        self._opening = opening

    def add(self, kind: int, tasks: int, *arguments: int) -> None:
        self.words += (kind, tasks, *arguments, *_PADDING[len(arguments) :])

    def jobs(self) -> np.ndarray:
        return np.concatenate([*self._opening, np.array(self.words, np.int64).reshape(-1, _JOB_SIZE)])


class ThreadTeam:
    """The threads that run programs, one after another. The first of them is the caller, while it waits for one."""

    def __init__(self, size: int, *, flushes_subnormals: bool = False) -> None:
        self.size = size
        self._flushes = flushes_subnormals
        self._work = compiled()
        self._helpers = ThreadPoolExecutor(max(size - 1, 1), thread_name_prefix="kernels")
        self._newest: list[np.ndarray] = []
        """The counters of the program that was started last. The next program adds its own to this list."""
        self._is_idle = True

    def start(self, program: Program, scratch: int, scratch_bytes: int, memory: object = None) -> Callable[[], None]:
        """Returns the function that helps with the program until it has ended. These must be called in order.

        `scratch` is the address of `scratch_bytes` for each thread. `memory` is kept alive while the program runs.
        """
        jobs, in_use = program.jobs(), [memory]
        counters = np.zeros((len(jobs), (self.size + 1) * _LINE), np.int64)
        self._newest.append(counters)
        latest = self._newest = [counters]

        def work(thread: int, following: np.ndarray) -> None:
            self._work(jobs, counters, following, self.size, self._flushes, thread, scratch + thread * scratch_bytes)
            in_use.clear()

        # No one waits for a helper. One that starts late finds every task taken and touches only these arrays.
        # No helper comes to a program early, since each is held by the one before until that has ended.
        for thread in range(1, self.size):
            self._helpers.submit(work, thread, counters)
        if self._is_idle and self.size > 1:  # A call with no jobs leaves the GIL free until a helper has begun.
            self._work(jobs[:0], counters, counters, self.size, False, 0, scratch)
        self._is_idle = False

        def finish() -> None:
            work(0, latest[-1] if self.size > 1 else counters)
            self._is_idle = latest is self._newest

        return finish


@kernel
def _arguments(address: int) -> tuple[int, ...]:
    w = ints(address + 16)
    first = (w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], w[10])
    return (*first, w[11], w[12], w[13], w[14], w[15], w[16], w[17], w[18], w[19], w[20], w[21])


@kernel
def _perform(address: int, task: int, scratch: Floats, then: tuple[int, int]) -> None:
    """For a matmul, `then` is the job and the task whose weights it prefetches last."""
    kind, arguments = ints(address)[0], _arguments(address)
    if kind <= STACK_MATMUL:
        is_plain, following = ints(then[0])[0] == MATMUL, _arguments(then[0])
        coming = first_read(then[1], following) if is_plain else first_stack_read(then[1], following)
        if kind == MATMUL:
            matmul(task, scratch, coming, *arguments[:18])
        else:
            stack_matmul(task, scratch, coming, *arguments[:18])
    elif kind == SHRINK:
        shrink(task, scratch, *arguments[:9])
    elif kind == ATTEND:
        attend(task, scratch, *arguments[:19])
    elif kind == ROTATE_AND_STORE:
        rotate_and_store(task, *arguments)
    elif kind == NORM:
        norm(task, *arguments[:10])
    elif kind == RECUR:
        recur(task, scratch, *arguments[:19])
    elif kind == ROUTE:
        route(task, scratch, *arguments[:15])
    elif kind == SORT:
        sort(scratch, *arguments[:9])
    elif kind == MOVE:
        move(task, *arguments[:12])
    elif kind == COMBINE:
        combine(task, *arguments[:12])
    elif kind == EMBED:
        embed(task, *arguments[:10])
    elif kind == PICK:
        pick(task, *arguments[:4])
    elif kind == SAMPLE:
        sample(task, scratch, *arguments[:10])
    elif kind == COPY:
        copy(task, *arguments[:4])
    elif kind == CARRY:
        carry(*arguments[:4])
    elif kind == OFFER:
        offer(task, arguments[2:7], arguments[0], arguments[1], *arguments[7:10])
    elif kind == MEET:
        meet(*arguments[:3])
    elif kind == COLLECT:
        collect(task, arguments[2:7], arguments[0], arguments[1], *arguments[7:10])
    elif kind == ADD_UP:
        add_up(task, arguments[2:7], arguments[0], arguments[1], *arguments[7:12])


@kernel
def _job(jobs: Any, index: int) -> int:
    return int(np.int64(jobs.ctypes.data) + 8 * _JOB_SIZE * index)


@kernel
def _next_matmul(jobs: Any, index: int) -> int:
    """The index of the first matmul after a job, or the job's own if there is none."""
    for later in range(index + 1, len(jobs)):
        if jobs[later, 0] <= STACK_MATMUL:
            return later
    return index


@kernel
def _take_tasks(jobs: Any, index: int, counters: Ints, threads: int, thread: int, scratch: Floats) -> None:
    """Perform a job's tasks until none is left to take. `counters` has one for each share, then the finished tasks."""
    job, tasks, finished = _job(jobs, index), jobs[index, 1], threads * _LINE
    matmul = _next_matmul(jobs, index)
    beyond = _job(jobs, matmul), jobs[matmul, 1] * thread // threads
    for turn in range(threads):
        if load_acquire(counters, finished) == tasks:
            break
        share = (thread + turn) % threads
        first, end, done = tasks * share // threads, tasks * (share + 1) // threads, 0
        for _ in range(first, end):
            from_end, from_start = divmod(fetch_add(counters, share * _LINE, _FROM_END if turn else 1), _FROM_END)
            left = end - first - from_start - from_end
            if left <= 0:
                break
            task, step = (end - 1 - from_end, -1) if turn else (first + from_start, 1)
            # The share's owner will probably take its last task before another thread can.
            _perform(job, task, scratch, (job, task + step) if left > (2 if turn else 1) else beyond)
            done += 1
        if done:
            fetch_add(counters, finished, done)


@cache
def compiled() -> Callable[..., None]:
    # Numba's cache notices changes only in this file, or in the function's closure. So the closure holds a hash of
    # every file that the kernels are made of.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    outside = str(
        [FIELD, PROCESSED, RAW, L2_EPSILON, MOST_MODULES, COUNTER_STRIDE]
    ).encode()  # These are compiled in, and come from another package.
    fingerprint = int.from_bytes(hashlib.sha256(sources + outside).digest()[:7])

    def work(
        jobs: Any, all_counters: Any, following: Any, threads: int, flushes: bool, thread: int, scratch: int
    ) -> int:
        mode = flush_subnormals() if flushes else 0
        for index in range(len(jobs)):
            counters = ints(np.int64(all_counters.ctypes.data) + all_counters.strides[0] * index)
            _take_tasks(jobs, index, counters, threads, thread, floats(scratch))
            wait_for(counters, threads * _LINE, jobs[index, 1])
        # A helper needs the GIL to get to the following program, so the caller leaves it free until that has begun.
        for _ in range(SPINS):
            if load_acquire(ints(np.int64(following.ctypes.data)), threads * _LINE):
                break
            spin_pause()
        if flushes:
            restore_mode(mode)
        return fingerprint

    table = types.int64[:, ::1]
    signature = types.int64(table, table, table, types.int64, types.boolean, types.int64, types.int64)
    function = njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(work)
    # Numba falls back from the package's folder to the user's cache folder, and raises if it can write to neither.
    with suppress(RuntimeError):
        function.enable_caching()
    function.compile(signature)
    function.disable_compile()
    return cast(Callable[..., None], function)
