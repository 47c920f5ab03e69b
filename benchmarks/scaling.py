"""How the scheduler's time and the engine's memory grow with the queue and the context."""

import time
import tracemalloc
from pathlib import Path

import psutil

from benchmarks.workloads import Figures, alternate, compare, prompt
from orchestrator.protocol.rollouts import Rollout
from orchestrator.settings import EngineSettings
from tests.tiny import read_tensors
from workers.scheduling.scheduler import Scheduler
from workers.scheduling.sequence import Sequence


def _filled(queued: int, context: int) -> Scheduler:
    scheduler = Scheduler(num_blocks=8 * context + 2048, block_size=16, max_num_seqs=64, token_budget=64 * context)
    for _ in range(64 + queued):
        scheduler.add(Sequence(prompt(context), context))
    return scheduler


def _step_microseconds(queued: int, context: int) -> float:
    scheduler, start = _filled(queued, context), 0.0
    for step in range(257):
        plan = scheduler.plan()
        scheduler.commit(plan, [1] * len(plan.draws))
        start = start if step else time.perf_counter()  # The first step is the prompts'.
    return (time.perf_counter() - start) / 256 * 1e6


def _queue_mebibytes(queued: int) -> float:
    tracemalloc.start()
    scheduler = _filled(queued, 128)
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    del scheduler
    return size / 2**20


def _context_mebibytes(model: Path, context: int) -> float:
    from workers.engine import Engine

    engine = Engine(EngineSettings(), model)
    engine.assign("", engine.load(read_tensors(model, engine.architecture)), None, "0", 0, keep_kv=False)
    before = psutil.Process().memory_info().rss
    engine.add("0", Rollout.parse({"prompt_token_ids": prompt(context), "max_tokens": 1, "seed": 0}))
    while engine.has_work:
        engine.step_columns()
    return (psutil.Process().memory_info().rss - before) / 2**20


def growth(model: Path, rounds: int) -> Figures:
    times = alternate(
        rounds,
        base=lambda: _step_microseconds(1000, 128),
        queue=lambda: _step_microseconds(10_000, 128),
        context=lambda: _step_microseconds(1000, 1280),
    )
    sizes = {"1000 queued": [_queue_mebibytes(1000)], "10000 queued": [_queue_mebibytes(10_000)]}
    sizes |= {f"{context} tokens": [_context_mebibytes(model, context)] for context in (512, 5120)}
    return {
        "step with ten times the queue, us": compare(times, "queue", "base"),
        "step with ten times the context, us": compare(times, "context", "base"),
        "memory with ten times the queue, MiB": compare(sizes, "10000 queued", "1000 queued"),
        "memory with ten times the context, MiB": compare(sizes, "5120 tokens", "512 tokens"),
    }
