"""What the archive costs a fleet, and whether it keeps up with a GPU."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import islice, repeat
from pathlib import Path

import psutil

from benchmarks.gpu_pace import FULL_BATCH
from benchmarks.servers import Server, regatta
from benchmarks.workloads import WORKLOADS, Figures, alternate, compare, settle, tokens_per_second
from tests.scale.recipes import long_prompt, paced_fleet, write_long_model
from tests.stack import until

PACE = 20_000
SHAPES = {"8 samples of 64 tokens": (8, 64), "16 samples of 1,024 tokens": (16, 1024)}
SMALL_ARCHIVE = 2**21
"""A run fills this within seconds, so most of it also evicts, as a long run does."""


def archive_groups(folder: Path, model: str, flags: str, rounds: int) -> Figures:
    """Tokens per second on `groups` with the archive, against a fleet without one.

    Each measurement is of three batches in a row, so that it includes the archiving of the earlier ones.
    """

    def rate(server: Server) -> float:
        settle()
        return 3 / sum(1 / tokens_per_second(server.http, WORKLOADS["groups"]()) for _ in range(3))

    with ExitStack() as running:
        extra = {"on": "", "off": "--archive-bytes 0"}
        servers = {name: regatta(folder, f"archive-{name}", model, f"{flags} {extra[name]}") for name in extra}
        for server in servers.values():
            running.callback(server.stop)
            server.start()
            tokens_per_second(server.http, WORKLOADS["groups"]())
        rates = alternate(rounds, **{name: partial(rate, one) for name, one in servers.items()})
        archive = servers["on"].http.get("/v1/status").raise_for_status().json()["archive"]
        return compare(rates, "on", "off") | {
            "archived": archive["rollouts"],
            "missed": sum(archive["missed"].values()),
        }


def archive_pace(folder: Path, seconds: float = 20) -> Figures:
    """A trainer scores every rollout of an engine that draws 20,000 tokens a second, with the archive and without."""
    model, figures = write_long_model(folder / "archive-pace-model"), {}
    for name, (n, max_tokens) in SHAPES.items():
        # The engine has its pace only with a full batch, so the rollouts fill a whole number of batches.
        count = max(round(seconds * PACE / (FULL_BATCH * max_tokens)), 1) * FULL_BATCH // n
        on, off = (
            _paced(folder / f"archive-pace-{n}-{size}", model, size, n, max_tokens, count)
            for size in (SMALL_ARCHIVE, 0)
        )
        figures[name] = {"on": on, "off": off, "ratio": round(on["tokens/s"] / off["tokens/s"], 4)}
    return figures


def _paced(folder: Path, model: Path, archive_bytes: int, n: int, max_tokens: int, count: int) -> Figures:
    with paced_fleet(folder, model, PACE, archive_bytes=archive_bytes) as stack:
        client, coordinator, lag = stack.client, psutil.Process(stack.coordinator.pid), 0.0
        prompts: Iterator[list[int]] = islice(repeat(long_prompt(128)), count)
        settle()
        cpu, began = sum(coordinator.cpu_times()[:2]), time.perf_counter()
        for _, result in client.generate_many(prompts, max_in_flight=2 * FULL_BATCH // n, n=n, max_tokens=max_tokens):
            client.record_scores(result, {"reward": [1.0] * n}, wait=False)
            lag = max(lag, client.snapshot().archive["lag_seconds"])
        elapsed = time.perf_counter() - began
        until(lambda: not client.status()["archive"]["backlog"] and not stack.redis.keys("regatta:ticket:*"))
        return {
            "tokens/s": round(count * n * max_tokens / elapsed),
            "longest wait in the backlog, s": lag,
            "s to catch up at the end": round(time.perf_counter() - began - elapsed, 2),
            "missed": sum(client.status()["archive"]["missed"].values()),
            "coordinator's share of a core": round((sum(coordinator.cpu_times()[:2]) - cpu) / elapsed, 3),
        }
