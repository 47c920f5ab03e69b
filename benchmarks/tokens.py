"""What tokens and queues cost the control plane, on an engine that draws at a GPU's pace."""

import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil

from benchmarks.workloads import Figures
from orchestrator.checkpoints.architecture import Architecture
from tests.checks import start
from tests.scale.recipes import (
    COLUMNS,
    await_settled,
    draw,
    long_prompt,
    paced_fleet,
    queue_prompts,
    used_memory,
    write_long_model,
)
from tests.stack import Stack, until

N, ROLLOUTS = 16, 16
OUTPUT_TOKENS = {0: 1024, 20: 256}
"""The length of a sample, by its number of top log-probabilities."""


def _scratch(folder: Path) -> Path:
    return Path(tempfile.mkdtemp(dir=folder))


def _processes(stack: Stack) -> list[psutil.Process]:
    return [one for parent in stack.processes for one in (psutil.Process(parent.pid), *parent.children())]


class _Fleet:
    """A fleet whose CPU time is counted without that of the engine's own steps."""

    def __init__(self, stack: Stack) -> None:
        self._stack, self._engine_cpu = stack, stack.folder / "engine-cpu"
        stack.start(engine=COLUMNS, max_num_seqs=N * ROLLOUTS, env={"ENGINE_CPU_LOG": str(self._engine_cpu)})
        self._http = stack.start_api()
        self._http.post("/v1/completions", json={"prompt": [5], "max_tokens": 1}).raise_for_status()

    def microseconds_per_token(self, way: str, num_top: int) -> float:
        max_tokens, before = OUTPUT_TOKENS[num_top], self._cpu_seconds()
        if way == "client":
            client, prompts = self._stack.client, [[5] * 100] * ROLLOUTS
            before += time.process_time()
            results = client.generate_many(prompts, n=N, max_tokens=max_tokens, logprobs=num_top)
            tokens = sum(len(sample["token_ids"]) for _, result in results for sample in result["samples"])
            before -= time.process_time()
            assert tokens == N * ROLLOUTS * max_tokens
        else:
            body = {"prompt": [[5] * 100] * ROLLOUTS, "n": N, "max_tokens": max_tokens, "logprobs": num_top}
            body |= {"return_token_ids": True, "stream": way == "stream"}
            with self._http.stream("POST", "/v1/completions", json=body, timeout=600) as reply:
                assert sum(map(len, reply.raise_for_status().iter_raw())) > N * ROLLOUTS * max_tokens * 20
        until(lambda: not self._stack.redis.keys("regatta:ticket:*"))
        return (self._cpu_seconds() - before) / (N * ROLLOUTS * max_tokens) * 1e6

    def _cpu_seconds(self) -> float:
        spent = sum(sum(process.cpu_times()[:2]) for process in _processes(self._stack))
        return float(spent - float(self._engine_cpu.read_text()))


def token_cpu(folder: Path, real_model: Path, rounds: int) -> Figures:
    """CPU microseconds for each token in Redis, the worker, the coordinator, the API and the client.

    The fleet has the vocabulary and the tokenizer of `real_model`, so that replies carry real text.
    """
    model, figures = write_long_model(_scratch(folder), Architecture.from_folder(real_model).vocab_size), {}
    shutil.copyfile(real_model / "tokenizer.json", model / "tokenizer.json")
    with Stack(_scratch(folder), model) as stack:
        fleet = _Fleet(stack)
        for num_top in OUTPUT_TOKENS:
            for way in ("client", "whole reply", "stream"):
                costs = [fleet.microseconds_per_token(way, num_top) for _ in range(rounds)]
                figures[f"{way}, {num_top} top log-probabilities"] = round(statistics.median(costs), 2)
    return figures


def queue_memory(folder: Path) -> Figures:
    """Bytes of Redis's memory for each id of 1,000 queued prompts, from a vocabulary of 150,000."""
    figures: Figures = {}
    with paced_fleet(_scratch(folder), write_long_model(_scratch(folder)), workers=0) as stack:
        for length in (1000, 4000, 32_000):
            before = used_memory(stack)
            queue_prompts(stack.client, 1000, length)
            figures[f"prompts of {length} ids"] = round((used_memory(stack) - before) / (1000 * length), 2)
    return figures


def slowest_call(folder: Path) -> Figures:
    """Milliseconds of the slowest Redis call while the fleet does each thing at the size of a real run."""
    model, figures = write_long_model(_scratch(folder)), {}

    @contextmanager
    def watched(name: str, **limits: float) -> Iterator[Stack]:
        with paced_fleet(_scratch(folder), model, 100_000, **limits) as stack:
            stack.redis.config_set("slowlog-log-slower-than", 1000, "slowlog-max-len", 100_000)
            yield stack
            await_settled(stack)
            calls = stack.redis.execute_command("SLOWLOG", "GET", -1, NEVER_DECODE=True)  # Arguments may be binary.
            figures[name] = max((call[2] for call in calls), default=0) / 1000
        shutil.rmtree(stack.folder)

    with watched("16 samples of 16,384 tokens with 20 top log-probabilities") as stack:
        start(stack.client, 16_384, n=16, logprobs=20).result()
    with watched("the largest plain record") as stack:
        start(stack.client, 256, n=16, logprobs=127).result()
    with watched("an abort pause over 3 million tokens") as stack:
        draw(stack, 3_000_000)
        stack.client.pause()
    with watched("16 long rollouts time out", rollout_timeout=15) as stack:
        for handle in draw(stack, 0, logprobs=20):
            handle.watch().result()
    with watched("5,000 prompts of 16,000 ids: an unknown id, then a pause") as stack:
        stack.client.pause("keep")
        queue_prompts(stack.client, 5000, 16_000)
        stack.client.abort(["unknown"])
        assert stack.client.pause()["aborted"] == 5000
    with watched("an abort of 5,000 prompts of 4,000 ids at maxmemory") as stack:
        stack.client.pause("keep")
        queue_prompts(stack.client, 5000, 4000)
        stack.redis.config_set("maxmemory", used_memory(stack) - 2**20)
        assert stack.client.pause()["aborted"] == 5000
    return figures


def _cost(folder: Path, model: Path, work: Callable[[Stack], object]) -> dict[str, float]:
    """The seconds that a fresh fleet takes, and the growth of its processes' peak memory."""

    def peak_mebibytes() -> float:
        statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in _processes(stack))
        return sum(int(status.partition("VmHWM:")[2].split()[0]) for status in statuses) / 1024

    with paced_fleet(_scratch(folder), model, 10**7) as stack:
        stack.client.generate([5], max_tokens=1)
        memory, began = peak_mebibytes(), time.perf_counter()
        work(stack)
        await_settled(stack)
        return {"seconds": time.perf_counter() - began, "MiB": peak_mebibytes() - memory}


def tenfold(folder: Path) -> Figures:
    """The cost of ten times the output and ten times the queue, as a multiple of the smaller one's."""

    def output(max_tokens: int, stack: Stack) -> None:
        start(stack.client, max_tokens, long_prompt(4000), n=16, logprobs=20).result()

    def queue(count: int, stack: Stack) -> None:
        stack.client.pause("keep")
        queue_prompts(stack.client, count, 4000)
        stack.client.abort(["unknown"])
        stack.client.pause()

    model, figures = write_long_model(_scratch(folder)), {}
    for name, work, small in (("output tokens", output, 3200), ("queued prompts", queue, 500)):
        one, ten = (_cost(folder, model, partial(work, amount)) for amount in (small, 10 * small))
        figures[f"{small} and {10 * small} {name}"] = {
            unit: {"small": round(one[unit], 2), "large": round(ten[unit], 2), "ratio": round(ten[unit] / one[unit], 1)}
            for unit in one
        }
    return figures
