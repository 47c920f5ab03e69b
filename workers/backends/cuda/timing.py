"""Chooses each kernel's tiling on the device: the fastest of the candidates that give the reference's bits.

NVIDIA does not promise that two tilings round alike, so that is tested on the launch itself. Since every choice has the
reference's bits, workers of one kind agree whatever each chose.

A kernel joins with an entry in `Tuning.candidates`, and by being launched through `Recorder.choose`.
"""

import hashlib
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.errors import TritonError
from triton.runtime.cache import get_cache_manager, triton_key

from orchestrator.errors import StartupError
from workers.backends.allocators import Buffer
from workers.backends.cuda.bench import Bench
from workers.backends.cuda.calls.recorder import Choice, Recorder
from workers.backends.cuda.device import Device
from workers.backends.cuda.launch import Launch
from workers.backends.cuda.step import Part, every_step
from workers.backends.cuda.tuning import Problem, Tiling, Tuning
from workers.backends.cuda.workspace import Layout

_ROUNDS = 5
_TIMED_ROWS = 2048
"""A timing runs a launch in enough layers to have this many rows. Their weights then do not fit in the L2 cache."""
_SOURCES = Path(__file__).parent
_FILE = "tilings"
_FAULTED = b""
"""The cache holds this in place of choices if a trial made the device fault."""
_UNUSABLE = (TritonError, RuntimeError)
"""Triton raises these for a kernel that it cannot compile, load or launch."""

logger = logging.getLogger(__name__)


class Result(NamedTuple):
    tiling: Tiling
    seconds: float | None
    """The time of one launch, or `None` if the kernel cannot be built for the device or does not fit on it."""
    same_bits: bool


class Trial(NamedTuple):
    problem: Problem
    results: list[Result]

    @property
    def best(self) -> int:
        """The index of the fastest result that has the reference's bits."""
        kept = ((result.seconds, index) for index, result in enumerate(self.results) if result.same_bits)
        return min(kept, default=(0, 0))[1]


def seconds(device: Device, graphs: Sequence[Sequence[Launch]]) -> list[float]:
    """Each graph's least time. The graphs take turns, so that a change in the device's clock meets them all."""
    replays, least = [device.capture(launches) for launches in graphs], [math.inf] * len(graphs)
    device.mark()()
    for _ in range(_ROUNDS):
        for index, replay in enumerate(replays):
            start = time.perf_counter()
            replay()
            device.mark()()
            least[index] = min(least[index], time.perf_counter() - start)
    return least


def sweep(
    device: Device, layout: Layout, tuning: Tuning, allocate: Callable[[int], Buffer] | None = None
) -> Iterator[tuple[Problem, Callable[[], Trial]]]:
    """Each problem that has several candidates, and a call that tries them.

    This takes as much of the device's memory as the weights and the workspace.
    """
    bench = Bench(device, layout, tuning, allocate or device.allocate)
    problems: dict[Problem, list[Choice]] = {}
    parts: dict[Problem, Part] = {}
    steps = every_step(layout, tuning, bench.addresses)
    for part, step in steps.items():
        for choice in step.choices:
            if len(choice.tilings) > 1 and parts.setdefault(choice.problem, part) == part:
                problems.setdefault(choice.problem, []).append(choice)
    # One call compiles all candidates in parallel. Those that are unusable are found one by one afterwards.
    with suppress(*_UNUSABLE):
        device.load([first.launch(tiling) for first, *_ in problems.values() for tiling in first.tilings])
    for problem, choices in problems.items():
        part, timed = parts[problem], choices[: max(_TIMED_ROWS // problem.height, 2)]
        yield problem, partial(_try, device, bench, part, steps[part], timed)


def _try(device: Device, bench: Bench, part: Part, step: Recorder, choices: list[Choice]) -> Trial:
    bench.prepare(part, step)
    first, digests = choices[0], {}
    bench.refill(first.writes)
    untouched = bench.digest(first.writes)
    for tiling in first.tilings:
        try:
            graph = device.capture([first.launch(tiling)])
        except _UNUSABLE as error:
            logger.info("leaving out %s with %s: %.300s", first.problem.kernel, tiling, str(error))
            continue
        try:
            graph()
            digests[tiling] = bench.digest(first.writes)
        except RuntimeError as error:
            raise RuntimeError(f"{first.problem.kernel} with {tiling}: {error}") from error
        bench.refill(first.writes)
    graphs = [[choice.launch(tiling) for choice in choices] for tiling in digests]
    times = {tiling: total / len(choices) for tiling, total in zip(digests, seconds(device, graphs), strict=True)}
    bench.refill(first.writes)
    # A reference that wrote nothing proves nothing about the others.
    reference = digests.get(first.tilings[0], untouched)
    results = [Result(one, times.get(one), digests.get(one) == reference != untouched) for one in first.tilings]
    return Trial(first.problem, results)


def tune(device: Device, layout: Layout, allocate: Callable[[int], Buffer]) -> Tuning:
    """The device's tuning with its choices made."""
    tuning = device.tuning
    steps = every_step(layout, tuning).values()
    problems = {one.problem: one.tilings for step in steps for one in step.choices if len(one.tilings) > 1}
    key = _cache_key(device, layout, list(problems))
    if (best := _read(key)) is None:
        logger.info("timing the kernels on this GPU; later starts will reuse the result")
        try:
            trials = [run() for _, run in sweep(device, layout, tuning, allocate)]
        except MemoryError:
            logger.warning("too little memory on the GPU to time the kernels; using slower default tilings")
            return tuning
        except RuntimeError as error:  # After a fault, this process can do nothing more on the device.
            _write(key, _FAULTED)
            raise StartupError(f"timing the kernels failed, so the next start will skip it: {error}") from error
        timed = [(trial.problem.kernel, one) for trial in trials for one in trial.results if one.seconds is not None]
        if unlike := ", ".join(sorted({kernel for kernel, result in timed if not result.same_bits})):
            logger.warning("leaving out tilings that did not give the reference's bits, of %s", unlike)
        best = bytes(trial.best for trial in trials)
        _write(key, best)
    if best == _FAULTED:
        logger.warning("using slower default tilings, since timing once failed; empty TRITON_CACHE_DIR to try again")
        return tuning
    return replace(tuning, chosen={one: problems[one][index] for one, index in zip(problems, best, strict=True)})


def _cache_key(device: Device, layout: Layout, problems: list[Problem]) -> str:
    """A hash of all that could change which candidate is fastest, how one rounds, or what a stored index means."""
    limits = (layout.block_size, layout.max_rows, layout.max_sequences, layout.max_length)
    sources = [path.read_bytes() for path in sorted(_SOURCES.rglob("*.py"))]
    compiler = (triton_key(), sorted(get_cache_invalidating_env_vars().items()))
    facts = (device.kind, device.tuning, compiler, sources, layout.architecture, layout.dtype, limits, problems)
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _sealed(key: str, best: bytes) -> bytes:
    """A file has a checksum and then each problem's index. Damage could otherwise name a candidate with other bits."""
    return hashlib.sha256(key.encode() + best).digest() + best


def _read(key: str) -> bytes | None:
    with suppress(OSError):
        if path := get_cache_manager(key).get_file(_FILE):
            stored = Path(path).read_bytes()
            if stored == _sealed(key, best := stored[hashlib.sha256().digest_size :]):
                return best
    return None


def _write(key: str, best: bytes) -> None:
    """Triton replaces the file in one step, so of several writers one wins whole."""
    try:
        get_cache_manager(key).put(_sealed(key, best), _FILE)
    except OSError as error:
        logger.warning("the kernels' timing cannot be cached, so the next start will repeat it: %s", error)
