"""Tensor parallelism on a CPU: two ranks of one thread each, against one worker of two threads."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

import psutil

from benchmarks.servers import Server, regatta
from benchmarks.workloads import WORKLOADS, Figures, Request, alternate, compare, prompt, settle, tokens_per_second


def _rate(server: Server) -> float:
    settle()
    return tokens_per_second(server.http, WORKLOADS["groups"]())


def _weight_bytes(server: Server) -> list[int]:
    """What the engine's process, and then each rank, gives back of its resident memory when the weights sleep."""
    (worker,) = server.http.get("/v1/status").json()["workers"]
    processes = [engine := psutil.Process(worker["pid"]), *engine.children()]
    resident = []
    for tag in ("kv_cache", "weight"):
        server.http.post("/v1/sleep", json={"tags": [tag]}).raise_for_status()
        resident.append([process.memory_info().rss for process in processes])
    return [awake - asleep for awake, asleep in zip(*resident, strict=True)]


def ranks(folder: Path, model: str, flags: str, rounds: int) -> Figures:
    sizes = {"two ranks": 2, "one rank": 1}
    servers = {
        name: regatta(folder, f"ranks-{size}", model, f"{flags} --threads 2 --tensor-parallel-size {size}")
        for name, size in sizes.items()
    }
    with ExitStack() as running:
        for server in servers.values():
            running.callback(server.stop)
            server.start()
            tokens_per_second(server.http, [Request(prompt(128), 8, 4) for _ in range(8)])
        rates = alternate(rounds, **{name: partial(_rate, server) for name, server in servers.items()})
        (engine, *each), (whole,) = map(_weight_bytes, servers.values())
    return {
        "groups, tokens a second": compare(rates, *sizes),
        "weights on one rank, MiB": round(whole / 2**20, 1),
        "share on each of two ranks": [round(size / whole, 3) for size in each],
        "share left in their engine": round(engine / whole, 3),
    }
