"""What one turn of an agent costs the API, as its history grows."""

import json
import shutil
import statistics
import tempfile
from contextlib import closing
from pathlib import Path

import httpx
import numpy as np
import psutil

from benchmarks.workloads import Figures
from orchestrator.checkpoints.architecture import Architecture
from orchestrator.text.tokenizer import Tokenizer
from tests.scale.recipes import paced_fleet, waiting_requests, write_long_model
from tests.stack import Stack

CONTEXTS = (10_000, 100_000)
OUTPUT_TOKENS, REPLY_TOKENS = 450, 50
"""Each turn adds a tool's output and the model's reply, so 200 turns make 100,000 tokens."""
EPISODES, TURNS_EACH, WAITING_EACH = 8, 4, 50


class Agent:
    """An episode whose history begins with about `context` tokens."""

    def __init__(self, http: httpx.Client, tokenizer: Tokenizer, context: int, seed: int) -> None:
        self._http, self._tokenizer, self._random = http, tokenizer, np.random.default_rng(seed)
        self.url = http.post("/v1/episodes").raise_for_status().json()["base_url"] + "/chat/completions"
        self._messages = [
            self._message(role, tokens)
            for _ in range(context // (OUTPUT_TOKENS + REPLY_TOKENS) - TURNS_EACH)
            for role, tokens in (("user", OUTPUT_TOKENS), ("assistant", REPLY_TOKENS))
        ]

    def _message(self, role: str, tokens: int) -> dict[str, str]:
        """The template adds about five tokens."""
        words = " ".join(self._random.choice(__doc__.split(), tokens))
        return {"role": role, "content": self._tokenizer.decode(self._tokenizer.encode(words, False)[: tokens - 5])}

    def next_body(self) -> bytes:
        self._messages.append(self._message("user", OUTPUT_TOKENS))
        return json.dumps({"messages": self._messages, "max_tokens": REPLY_TOKENS}).encode()

    def turn(self) -> None:
        reply = self._http.post(self.url, content=self.next_body()).raise_for_status().json()
        self._messages.append(reply["choices"][0]["message"])


def write_chat_model(folder: Path, real_model: Path) -> Path:
    """It has the vocabulary, the tokenizer and the chat template of `real_model`."""
    model = write_long_model(folder, Architecture.from_folder(real_model).vocab_size)
    (model / "chat_template.jinja").unlink(missing_ok=True)
    for file in (*real_model.glob("tokenizer*.json"), *real_model.glob("chat_template.jinja")):
        shutil.copyfile(file, model / file.name)
    return model


def _cost(stack: Stack, http: httpx.Client, context: int) -> dict[str, float]:
    api, tokenizer = psutil.Process(http.process.pid), stack.client.text().tokenizer  # type: ignore[attr-defined]

    def milliseconds(agents: list[Agent]) -> float:
        before = sum(api.cpu_times()[:2])
        for agent in agents:
            agent.turn()
        return round(float(sum(api.cpu_times()[:2]) - before) / len(agents) * 1000, 1)

    Agent(http, tokenizer, context, EPISODES).turn()  # The first request loads the tokenizer.
    agents = [Agent(http, tokenizer, context, seed) for seed in range(EPISODES)]
    figures = {"first turn, CPU ms": milliseconds(agents), "later turn, CPU ms": milliseconds(agents * TURNS_EACH)}
    requests, before = [(agent.url, agent.next_body()) for agent in agents] * WAITING_EACH, api.memory_info().rss
    with waiting_requests(stack, requests):
        return figures | {"waiting turn, KiB": round((api.memory_info().rss - before) / len(requests) / 1024)}


def turn_cost(folder: Path, real_model: Path, rounds: int) -> Figures:
    """The API's CPU time for a turn, and the growth of its resident memory for each of 400 turns that wait.

    A first turn encodes its whole history, and a later one only what is new. Each round has a new API process.
    """
    model, figures = write_chat_model(Path(tempfile.mkdtemp(dir=folder)), real_model), {}
    with paced_fleet(Path(tempfile.mkdtemp(dir=folder)), model) as stack:
        for context in CONTEXTS:
            costs = []
            for _ in range(rounds):
                with closing(stack.start_api()) as http:
                    costs.append(_cost(stack, http, context))
                http.process.stop()
            figures[f"{context} tokens"] = {name: statistics.median(one[name] for one in costs) for name in costs[0]}
    return figures
