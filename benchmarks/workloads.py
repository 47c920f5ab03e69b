"""The workloads, and how to send them to any OpenAI-compatible server."""

import random
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import httpx
import psutil

Figures = dict[str, Any]


class Request(NamedTuple):
    prompt: list[int]
    n: int
    max_tokens: int
    delay: float = 0.0
    top_p: float = 1.0
    policy: str | None = None
    schema: dict[str, Any] | None = None
    routed_experts: bool = False

    def fields(self) -> dict[str, Any]:
        fields = {"n": self.n, "max_tokens": self.max_tokens, "top_p": self.top_p, "temperature": 1.0}
        fields |= {"return_routed_experts": True} if self.routed_experts else {}
        return fields | {"ignore_eos": True} | ({"structured_outputs": {"json": self.schema}} if self.schema else {})


def prompt(length: int) -> list[int]:
    """Fresh each time, so that no round gains from an earlier one's prefix cache."""
    return random.choices(range(100, 30_000), k=length)


def _mixed() -> list[Request]:
    shapes = random.Random(0)
    return [
        Request(prompt(shapes.randint(32, 512)), shapes.choice([1, 4, 8]), shapes.randint(16, 128), delay=0.25 * index)
        for index in range(12)
    ]


WORKLOADS: dict[str, Callable[[], list[Request]]] = {
    "groups": lambda: [Request(prompt(128), 8, 64) for _ in range(8)],
    "one stream": lambda: [Request(prompt(128), 1, 64)],
    "long groups": lambda: [Request(prompt(1024), 8, 256) for _ in range(4)],
    "mixed": _mixed,
}


def tokens_per_second(http: httpx.Client, requests: list[Request]) -> float:
    model = http.get("/v1/models").json()["data"][0]["id"]

    def send(request: Request) -> int:
        time.sleep(request.delay)
        body = {"model": request.policy or model, "prompt": request.prompt, "logprobs": 0, **request.fields()}
        choices = http.post("/v1/completions", json=body).raise_for_status().json()["choices"]
        if request.routed_experts and not all(choice.get("routed_experts") for choice in choices):
            raise SystemExit(f"{http.base_url} returned no routed experts")
        return sum(len(choice["logprobs"]["token_logprobs"]) for choice in choices)

    with ThreadPoolExecutor(len(requests)) as pool:
        start = time.perf_counter()
        tokens = sum(pool.map(send, requests))
        elapsed = time.perf_counter() - start
    if tokens != sum(request.n * request.max_tokens for request in requests):
        raise SystemExit(f"{http.base_url} returned {tokens} tokens; it must honour n, max_tokens and ignore_eos")
    return tokens / elapsed


def settle() -> None:
    """Waits up to 10 s for an idle machine, since a server's threads may spin for a while after its last request."""
    for _ in range(40):
        if psutil.cpu_percent(0.25) * (psutil.cpu_count() or 1) < 20:
            return
    print("warning: the machine is not idle, so the next figure may be too low", file=sys.stderr)


def alternate(rounds: int, **contenders: Callable[[], float]) -> dict[str, list[float]]:
    """A machine's speed drifts, so contenders take turns, and the order is reversed each round."""
    found: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in reversed(contenders) if number % 2 else contenders:
            found[name].append(contenders[name]())
    return found


def compare(found: dict[str, list[float]], first: str, second: str) -> Figures:
    ratios = [a / b for a, b in zip(found[first], found[second], strict=True)]
    figures = {name: round(statistics.median(found[name]), 2) for name in (first, second)}
    return figures | {"ratio": round(statistics.median(ratios), 4), "rounds": [round(ratio, 4) for ratio in ratios]}
