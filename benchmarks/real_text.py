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
from typing import Any

from benchmarks.real_prompts import PROMPTS
from benchmarks.servers import Server
from benchmarks.workloads import WORKLOADS, Figures, alternate, compare, settle, tokens_per_second

_MAX_TOKENS, _GROUP = 384, 8
_UNTRUNCATED = {"top_k": 0, "top_p": 1.0, "min_p": 0.0}
"""Peers have defaults of their own for these."""

Body = dict[str, Any]


def _bodies(ours: Server, texts: Sequence[str], temperature: float = 1.0) -> list[Body]:
    chats = ({"messages": [{"role": "user", "content": text}]} for text in texts)
    prompts = [ours.http.post("/tokenize", json=chat).raise_for_status().json()["tokens"] for chat in chats]
    fields = {"max_tokens": _MAX_TOKENS, "temperature": temperature, "logprobs": 0, **_UNTRUNCATED}
    return [fields | {"prompt": prompt} for prompt in prompts]


def _send(server: Server, body: Body) -> int:
    """Return the number of tokens drawn. llama.cpp answers a group with a list of replies."""
    reply = server.http.post("/v1/completions", json=body).raise_for_status().json()
    return sum(one["usage"]["completion_tokens"] for one in (reply if isinstance(reply, list) else [reply]))


def _rate(server: Server, bodies: list[Body], at_once: int, salt: str | None = None) -> float:
    settle()
    with ThreadPoolExecutor(at_once) as pool:
        start, salted = time.perf_counter(), (body | {"cache_salt": salt or uuid.uuid4().hex} for body in bodies)
        return sum(pool.map(partial(_send, server), salted)) / (time.perf_counter() - start)


def _against_peers(rate: Callable[[Server], float], ours: Server, peers: Sequence[Server], rounds: int) -> Figures:
    servers = {"regatta": ours} | {f"peer {number}": peer for number, peer in enumerate(peers, 1)}
    for server in servers.values():
        _send(server, {"prompt": [100] * 16, "max_tokens": 4})
    found = alternate(rounds, **{name: partial(rate, server) for name, server in servers.items()})
    medians = {name: round(statistics.median(rates), 2) for name, rates in found.items() if name != "regatta"}
    found["peer"] = found[max(medians, key=medians.__getitem__)]
    return compare(found, "regatta", "peer") | medians


def real_stream(ours: Server, peers: Sequence[Server], rounds: int) -> Figures:
    """One sample of each prompt, one after another."""
    return _against_peers(partial(_rate, bodies=_bodies(ours, PROMPTS[:6]), at_once=1), ours, peers, rounds)


def step(ours: Server, peers: Sequence[Server], rounds: int) -> Figures:
    """Eight groups at once, timed to the last token."""
    bodies = [body | {"n": _GROUP} for body in _bodies(ours, PROMPTS[4:])]
    return _against_peers(partial(_rate, bodies=bodies, at_once=len(bodies)), ours, peers, rounds)


def straggler(ours: Server, off: Server) -> Figures:
    """The longest of a prompt's eight samples runs alone, after the others. Both servers draw the same tokens."""
    figures = {}
    for temperature in (1.0, 0.7):
        found: dict[str, list[float]] = {"auto": [], "off": []}
        for body in _bodies(ours, PROMPTS, temperature):
            salt, group = uuid.uuid4().hex, [body | {"seed": random.getrandbits(32)} for _ in range(_GROUP)]
            with ThreadPoolExecutor(_GROUP) as pool:
                lengths = list(pool.map(partial(_send, off), [one | {"cache_salt": salt} for one in group]))
            longest = group.pop(lengths.index(max(lengths)))
            _rate(ours, group, _GROUP, salt)
            for name, server in (("auto", ours), ("off", off)):
                found[name].append(_rate(server, [longest], 1, salt))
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
