"""How much of the prefix that an episode's earlier turns computed is found again, with four workers."""

import random
import statistics
import string
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from benchmarks.workloads import Figures
from tests.stack import Stack, until
from tests.tiny import write_tiny_model

WORKERS, SLOTS, TURNS, EPISODES = 4, 8, 8, 96
LOADS = {"half the slots": WORKERS * SLOTS // 2, "twice the slots": WORKERS * SLOTS * 2}
"""How many agents play at once."""


class Turn(NamedTuple):
    prompt: list[int]
    drawn: list[int]
    seed: int
    tool_seconds: float


def _ask(http: httpx.Client, url: str, **body: Any) -> Any:
    reply = http.post(url, json=body | {"ignore_eos": True, "return_token_ids": True})
    return reply.raise_for_status().json()["choices"][0]


def _play(http: httpx.Client, name: str) -> list[Turn]:
    """Every message is random, so no two episodes share a block."""
    chance, messages, turns = random.Random(name), [], []
    url = http.post("/v1/episodes", json={}).raise_for_status().json()["base_url"] + "/chat/completions"
    for _ in range(TURNS):
        text = "".join(chance.choices(string.ascii_uppercase, k=chance.randint(32, 96)))
        messages.append({"role": "user", "content": text})
        seed, tool_seconds = chance.getrandbits(32), chance.uniform(0, 0.2)
        choice = _ask(http, url, messages=messages, max_tokens=chance.randint(16, 80), seed=seed)
        messages.append(choice["message"])
        turns.append(Turn(choice["prompt_token_ids"], choice["token_ids"], seed, tool_seconds))
        time.sleep(tool_seconds)
    return turns


def _replay(http: httpx.Client, turns: list[Turn]) -> list[Turn]:
    """The same ids with no session. The salt hides the blocks that the episode left."""
    for turn in turns:
        fields = {"prompt": turn.prompt, "max_tokens": len(turn.drawn), "seed": turn.seed, "cache_salt": "replay"}
        if _ask(http, "/v1/completions", **fields)["token_ids"] != turn.drawn:
            raise SystemExit("a turn that was sent again drew other tokens")
        time.sleep(turn.tool_seconds)
    return turns


def _count(stack: Stack, agents: int, play: Callable[[Any], list[Turn]], items: list[Any]) -> tuple[Figures, list[Any]]:
    before = stack.client.fleet.snapshot().counters
    with ThreadPoolExecutor(agents) as pool:
        playing, queued = [pool.submit(play, item) for item in items], []
        while wait(playing, 0.5).not_done:
            queued.append(stack.client.fleet.snapshot().queued)
    episodes = [one.result() for one in playing]
    prompts = sum(len(turn.prompt) for turns in episodes for turn in turns)
    until(lambda: stack.client.fleet.snapshot().counters["prompt_tokens"] - before["prompt_tokens"] >= prompts)
    hits = stack.client.fleet.snapshot().counters["prefix_hit_tokens"] - before["prefix_hit_tokens"]
    reusable = sum(len(turn.prompt) + len(turn.drawn) for turns in episodes for turn in turns[:-1])
    figures = {"reusable tokens": reusable, "hits": hits, "share": round(hits / reusable, 4)}
    return figures | {"median queued": statistics.median(queued)}, episodes


def prefix_hits(folder: Path, model_type: str = "llama") -> Figures:
    model, figures = write_tiny_model(folder / model_type, model_type=model_type, max_position_embeddings=2048), {}
    with Stack(folder / f"affinity-{model_type}", model) as stack:
        # The KV holds every running episode on every worker, so a miss is the routing's and never an eviction's.
        stack.start(workers=WORKERS, max_num_seqs=SLOTS, num_kv_blocks=8192)
        stack.steer("slow")  # At a tiny model's own pace, the agents could not keep the slots full.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        with httpx.Client(base_url=stack.start_api().base_url, timeout=600, limits=limits, trust_env=False) as http:
            for load, agents in LOADS.items():
                names = [f"{load} {number}" for number in range(EPISODES)]
                figures[f"{load}, episodes"], played = _count(stack, agents, lambda name: _play(http, name), names)
                figures[f"{load}, no session"], _ = _count(stack, agents, lambda turns: _replay(http, turns), played)
    return figures
