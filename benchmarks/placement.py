"""The steps that four workers take for a load, against one ideal pool of their slots and KV."""

import json
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.counting_engine import STEP_SECONDS, fitting, length_of, tick
from benchmarks.workloads import Figures
from tests.checks import PROMPT, start
from tests.stack import Stack, until
from tests.tiny import write_tiny_model

WORKERS, SLOTS, BLOCK_SIZE = 4, 64, 16
ROOMY, SMALL = 2**16, 208
"""The blocks of a worker's KV pool. The small one holds one group of long samples."""
JOIN_AFTER = 20
"""Late workers may load their weights after this many steps."""
QUEUED, URGENT = 10_000, 100


class Group(NamedTuple):
    n: int
    max_tokens: int
    seed: int = 0
    """Any other seed than 0 gives lognormal lengths."""


class Step(NamedTuple):
    tick: int
    ended: int
    priority: int
    """That of its most urgent sequence."""


LOADS = {
    ROOMY: {
        "three workers join one rollout of 256": [Group(256, 200)],
        "equal groups that fit": [Group(8, 200)] * 32,
        "lognormal lengths": [Group(8, 400, seed) for seed in range(1, 97)],
        "one rollout of 256": [Group(256, 200)],
        "ten rollouts of 24": [Group(24, 200)] * 10,
    },
    SMALL: {
        "three workers join groups that wait for KV": [Group(8, 400)] * 4,
        "four long groups among 28 short ones": [Group(8, 400 if at in (0, 1, 4, 5) else 20) for at in range(32)],
    },
}
"""By the size of the KV pool. In each fleet's first load, one worker begins alone."""


def ideal_steps(groups: list[Group], blocks: int, alone_for: int) -> int:
    """One engine with all the fleet's slots and KV, and for `alone_for` steps with one worker's, takes this many."""
    ends = [len(PROMPT) + length_of(one.max_tokens, one.seed, index) for one in groups for index in range(one.n)]
    sequences, steps = [[len(PROMPT), end] for end in ends], 0
    while sequences:
        workers = 1 if steps < alone_for else WORKERS
        count = fitting((length for length, _ in sequences), workers * SLOTS, workers * blocks * BLOCK_SIZE)
        for sequence in sequences[:count]:
            sequence[0] += 1
        sequences, steps = [sequence for sequence in sequences if sequence[0] < sequence[1]], steps + 1
    return steps


@contextmanager
def _fleet(folder: Path, blocks: int) -> Iterator[Stack]:
    """Three of its workers wait before they load their weights."""
    flags: dict[str, Any] = {"engine": "benchmarks.counting_engine:CountingEngine", "block_size": BLOCK_SIZE}
    flags |= {"max_num_seqs": SLOTS, "num_kv_blocks": blocks}
    with Stack(folder / f"placement-{blocks}", write_tiny_model(folder / f"placement-model-{blocks}")) as stack:
        stack.start(**flags)
        stack.steer("hold_load", workers=[stack.start_worker(**flags) for _ in range(WORKERS - 1)])
        until(lambda: sum(bool(worker["dtype"]) for worker in stack.client.status()["workers"]) == WORKERS)
        yield stack


def _steps_since(stack: Stack, first: int) -> list[Step]:
    lines = (line for path in stack.folder.glob("steps-*") for line in path.read_text().splitlines(keepends=True))
    steps = (Step(*json.loads(line)) for line in lines if line.endswith("\n"))
    return sorted(step for step in steps if step.tick > first)


def _run(stack: Stack, groups: list[Group], blocks: int, *, begins_alone: bool) -> Figures:
    """The load is queued during a pause, so that the time to send it does not count."""
    stack.client.pause("keep")
    handles = [
        start(stack.client, one.max_tokens, [*PROMPT[1:], 3 + at], n=one.n, seed=one.seed, cache_salt=str(tick()))
        for at, one in enumerate(groups)
    ]
    began = joined = tick()
    stack.client.resume()
    if begins_alone:
        time.sleep(JOIN_AFTER * STEP_SECONDS)
        joined = tick()
        stack.reset_faults()
    for handle in handles:
        handle.result(600)
    first, *_, last = (step.tick for step in _steps_since(stack, began))
    taken, ideal = last - first + 1, ideal_steps(groups, blocks, joined - first + 1)
    return {"steps": taken, "ideal": ideal, "ratio": round(taken / ideal, 3)}


def _urgent_waits(stack: Stack) -> Figures:
    """Count from the first step that frees a slot after a rollout was accepted. The very next step counts as 1."""
    client, waits = stack.client, []
    client.pause("keep")
    for seed in range(1, QUEUED + 1):
        start(client, 400, n=8, seed=seed)
    client.resume()
    until(lambda: stack.total("running") > (WORKERS - 1) * SLOTS)
    for _ in range(URGENT):
        sent = tick()
        handle = start(client, 1, priority=-1)
        accepted = tick()
        handle.result(600)
        steps = _steps_since(stack, sent)
        started = next(step.tick for step in steps if step.priority < 0)
        waits.append(started - next((step.tick for step in steps if step.tick > accepted and step.ended), started))
    by_wait = dict(sorted(Counter(max(wait, 0) for wait in waits).items()))
    return {"rollouts by the steps that they waited": by_wait, "queued": client.status()["queued"]}


def placement(folder: Path) -> Figures:
    figures: Figures = {}
    for blocks, loads in LOADS.items():
        with _fleet(folder, blocks) as stack:
            for place, (name, groups) in enumerate(loads.items()):
                figures[name] = _run(stack, groups, blocks, begins_alone=place == 0)
            if blocks == ROOMY:
                figures[f"one token of higher priority behind {QUEUED}"] = _urgent_waits(stack)
    return figures
