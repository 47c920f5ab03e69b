"""Real prompts with their natural lengths, where drafts can help: against peers, and against `--speculation off`.

Every run has a `cache_salt` of its own, so no round drafts from an earlier one.
"""

import random
import statistics
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice
from typing import Any

from benchmarks.real_prompts import PROMPTS
from benchmarks.servers import Server
from benchmarks.workloads import WORKLOADS, Figures, alternate, compare, settle, tokens_per_second

_MAX_TOKENS, _GROUP = 384, 8
_UNTRUNCATED = {"top_k": 0, "top_p": 1.0, "min_p": 0.0}
"""Peers have defaults of their own for these."""

Body = dict[str, Any]


def _encode(ours: Server, body: Body) -> list[int]:
    tokens: list[int] = ours.http.post("/tokenize", json=body).raise_for_status().json()["tokens"]
    return tokens


def _bodies(ours: Server, temperature: float = 1.0) -> list[Body]:
    fields = {"max_tokens": _MAX_TOKENS, "temperature": temperature, "logprobs": 0, **_UNTRUNCATED}
    return [fields | {"prompt": _encode(ours, {"messages": [{"role": "user", "content": text}]})} for text in PROMPTS]


def _send(server: Server, body: Body) -> list[Body]:
    choices: list[Body] = server.http.post("/v1/completions", json=body).raise_for_status().json()["choices"]
    return choices


def _length(ours: Server, choice: Body) -> int:
    """llama.cpp gives no log-probabilities and miscounts a group, so its text is encoded again."""
    if choice["logprobs"]:
        return len(choice["logprobs"]["token_logprobs"])
    return len(_encode(ours, {"prompt": choice["text"]})) + int(choice["finish_reason"] == "stop")


def _rate(ours: Server, server: Server, bodies: list[Body], at_once: int, salt: str | None = None) -> float:
    settle()
    with ThreadPoolExecutor(at_once) as pool:
        start, salted = time.perf_counter(), (body | {"cache_salt": salt or uuid.uuid4().hex} for body in bodies)
        groups = list(pool.map(partial(_send, server), salted))
        seconds = time.perf_counter() - start
    return sum(_length(ours, choice) for group in groups for choice in group) / seconds


def _against_peers(ours: Server, peers: Sequence[Server], rounds: list[list[Body]], at_once: int) -> Figures:
    servers = {"regatta": ours} | {f"peer {number}": peer for number, peer in enumerate(peers, 1)}
    for server in servers.values():
        _send(server, {"prompt": [100] * 16, "max_tokens": 4})

    def rates(server: Server) -> Callable[[], float]:
        return (_rate(ours, server, bodies, at_once) for bodies in rounds).__next__

    found = alternate(len(rounds), **{name: rates(server) for name, server in servers.items()})
    medians = {name: round(statistics.median(rates), 2) for name, rates in found.items() if name != "regatta"}
    found["peer"] = found[max(medians, key=medians.__getitem__)]
    return compare(found, "regatta", "peer") | medians


def _in_turn(bodies: list[Body], rounds: int, each: int) -> list[list[Body]]:
    endless = cycle(bodies)
    return [list(islice(endless, each)) for _ in range(rounds)]


def real_stream(ours: Server, peers: Sequence[Server], rounds: int) -> Figures:
    """A round has one sample of a prompt of each kind, one after another."""
    return _against_peers(ours, peers, _in_turn(_bodies(ours), rounds, 3), at_once=1)


def step(ours: Server, peers: Sequence[Server], rounds: int) -> Figures:
    """Eight groups at once, timed to the last token."""
    groups = [body | {"n": _GROUP} for body in _bodies(ours)]
    return _against_peers(ours, peers, _in_turn(groups, rounds, 8), at_once=8)


def straggler(ours: Server, off: Server) -> Figures:
    """The longest of a prompt's eight samples runs alone, after the others. Both servers draw the same tokens."""
    figures = {}
    for temperature in (1.0, 0.7):
        found: dict[str, list[float]] = {"auto": [], "off": []}
        for body in _bodies(ours, temperature):
            salt, group = uuid.uuid4().hex, [body | {"seed": random.getrandbits(32)} for _ in range(_GROUP)]
            with ThreadPoolExecutor(_GROUP) as pool:
                drawn = pool.map(partial(_send, off), [one | {"cache_salt": salt} for one in group])
                lengths = [_length(ours, choice) for (choice,) in drawn]
            longest = group.pop(lengths.index(max(lengths)))
            _rate(ours, ours, group, _GROUP, salt)
            for name, server in (("auto", ours), ("off", off)):
                found[name].append(_rate(ours, server, [longest], 1, salt))
        figures[f"temperature {temperature}"] = compare(found, "auto", "off")
    return figures


def speculation_cost(ours: Server, off: Server, rounds: int) -> Figures:
    """A full batch and one stream of random prompts, where drafts have little to gain."""

    def rate(server: Server, workload: str) -> float:
        settle()
        return tokens_per_second(server.http, WORKLOADS[workload]())

    figures = {}
    for workload in ("groups", "one stream"):
        rates = {"auto": partial(rate, ours, workload), "off": partial(rate, off, workload)}
        alternate(1, **rates)
        figures[workload] = compare(alternate(rounds, **rates), "auto", "off")
    return figures
