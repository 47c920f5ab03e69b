"""The fleet without a large model: control as workers are added, recovery, and memory over a long run."""

import signal
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from benchmarks.workloads import Figures
from tests.checks import await_progress, start
from tests.ledger.playing import holders
from tests.scale.recipes import COLUMNS
from tests.stack import Stack, until
from tests.tiny import write_tiny_model

LIGHT: dict[str, Any] = {"engine": COLUMNS, "env": {"TOKENS_PER_SECOND": "5120"}}
"""The engine has no model and steps every 50 ms, so dozens of workers fit on one machine."""


def _median_ms(action: Callable[[], object], times: int = 15) -> float:
    spans = []
    for _ in range(times):
        began = time.perf_counter()
        action()
        spans.append(time.perf_counter() - began)
    return round(statistics.median(spans) * 1000, 1)


def _redis_load(stack: Stack, seconds: float = 3.0) -> Figures:
    before = stack.redis.info("all")
    time.sleep(seconds)
    after = stack.redis.info("all")

    def rate(read: Callable[[dict[str, Any]], float]) -> float:
        return (read(after) - read(before)) / seconds

    return {
        "commands/s, those inside scripts included": round(rate(lambda info: info["total_commands_processed"])),
        "script calls/s": round(rate(lambda info: info["cmdstat_evalsha"]["calls"])),
        "share of a core": round(rate(lambda info: info["used_cpu_user"] + info["used_cpu_sys"]), 4),
    }


def scale(folder: Path) -> Figures:
    models = [write_tiny_model(folder / f"scale-{seed}", seed=seed) for seed in range(2)]
    figures: Figures = {}
    with Stack(folder / "scale", models[0]) as stack:
        client = stack.client

        def control() -> Figures:
            return {
                "pause plus resume, ms": _median_ms(lambda: (client.pause("keep"), client.resume())),
                "update, ms": _median_ms(lambda: client.update_weights(models.reverse() or models[0])),
            }

        stack.start(workers=0)
        for size in (1, 8, 32):
            while len(stack.workers) < size:
                stack.start_worker(**LIGHT)
            stack.await_workers(size)
            figures[f"{size} idle"] = _redis_load(stack) | control()
            for _ in range(8 * size):
                start(client, n=8, max_tokens=500)
            until(lambda size=size: stack.total("running") == 64 * size)
            figures[f"{size} busy"] = _redis_load(stack) | control()
            client.abort(abort_all=True)
    return figures


def backlog(folder: Path) -> Figures:
    with Stack(folder / "backlog", write_tiny_model(folder / "backlog-model")) as stack:
        client = stack.start(**LIGHT).client
        figures: Figures = {}
        for queued in (0, 10_000):
            for _ in range(queued + 64 - stack.total("running")):
                start(client, max_tokens=500)
            figures[f"pause plus resume behind {queued}, ms"] = _median_ms(
                lambda: (client.pause("keep"), client.resume())
            )
        return figures | {"pause that aborts them all, ms": _median_ms(client.pause, times=1)}


def recovery(folder: Path) -> Figures:
    """Seconds from a fault to the next saved token, on the real engine with the default lease."""
    figures: Figures = {}
    with Stack(folder / "recovery", write_tiny_model(folder / "recovery-model")) as stack:
        client = stack.start(workers=2).client
        for fault in ("kill -9 engine", "freeze engine", "kill -9 consumer", "kill -9 both"):
            stack.await_workers(2)
            stack.steer("slow")
            handle = start(client, max_tokens=500)
            await_progress(client, handle)
            (holder,) = holders(stack, handle.id).values()
            worker = next(worker for worker in client.status()["workers"] if worker["id"] == holder)
            engine, consumer, began = psutil.Process(worker["pid"]), stack.consumer_of(worker), time.perf_counter()
            if fault in ("freeze engine", "kill -9 both"):
                engine.send_signal(signal.SIGSTOP)
            if fault in ("kill -9 consumer", "kill -9 both"):
                consumer.kill()
            if fault in ("kill -9 engine", "kill -9 both"):
                engine.kill()
            await_progress(client, handle)
            figures[fault] = round(time.perf_counter() - began, 2)
            handle.cancel()
            if fault == "freeze engine":
                engine.resume()
            elif fault == "kill -9 consumer":
                stack.start_worker()
    return figures


def soak(folder: Path, updates: int = 1000, rollouts_each: int = 20) -> Figures:
    """MiB resident at each fifth of the run. Results expire after 5 s, as they would after an hour of a real run."""
    models = [write_tiny_model(folder / f"soak-{seed}", seed=seed) for seed in range(2)]
    with Stack(folder / "soak", models[0]) as stack, ThreadPoolExecutor(rollouts_each) as pool:
        client, http = stack.start(coordinator={"result_ttl": 5}).client, stack.start_api()
        named = {"coordinator": stack.coordinator, "API": http.process, "consumer": stack.workers[0]}
        processes = {name: psutil.Process(process.pid) for name, process in named.items()}
        processes |= {"engine": stack.workers[0].children()[0], "Redis": psutil.Process(stack.redis_server.pid)}
        processes["trainer"] = psutil.Process()
        figures: Figures = {name: [] for name in [*processes, "Redis data"]}

        def sample(index: int) -> object:
            fields = {"n": 2, "max_tokens": 4}
            if index % 2:
                return client.generate([5, 6, 7 + index], **fields)
            return http.post("/v1/completions", json={"prompt": [5, 6, 7 + index], **fields}).raise_for_status()

        for number in range(1, updates + 1):
            sampling = pool.map(sample, range(rollouts_each))
            client.update_weights(models[number % 2])
            list(sampling)
            if number % (updates // 5) == 0:
                for name, process in processes.items():
                    figures[name].append(round(process.memory_info().rss / 2**20, 1))
                figures["Redis data"].append(round(stack.redis.info("memory")["used_memory"] / 2**20, 1))
    return figures
