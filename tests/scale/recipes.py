"""A fleet on the engine that draws at a GPU's pace, and the steps that tests and benchmarks take with it.

The tests here are small enough for CI. With FULL_SIZE=1 they run at the size of a real run, with the default lease.
"""

import os
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from urllib.parse import urlsplit

import numpy as np

from benchmarks import gpu_pace
from tests.checks import start
from tests.stack import Stack, until
from tests.tiny import write_tiny_model

FULL_SIZE = bool(os.environ.get("FULL_SIZE"))
VOCAB_SIZE = 150_000
COLUMNS = "benchmarks.gpu_pace:ColumnEngine"
IDS, LOGPROBS = gpu_pace.table(VOCAB_SIZE)


def size(small, full):
    return full if FULL_SIZE else small


def write_long_model(folder, vocab_size=VOCAB_SIZE):
    """It has a real model's vocabulary and context, and next to no weights."""
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "tie_word_embeddings": True}
    return write_tiny_model(folder, vocab_size=vocab_size, max_position_embeddings=2**17, **shape)


@contextmanager
def paced_fleet(folder, model, pace=400_000, *, workers=1, **coordinator):
    with Stack(folder, model) as stack:
        environment = {"TOKENS_PER_SECOND": str(pace)}
        yield stack.start(workers, coordinator, engine=COLUMNS, max_num_seqs=256, env=environment)


def long_prompt(length, seed=0):
    return np.random.default_rng(seed).integers(3, VOCAB_SIZE, length).tolist()


def queue_prompts(client, count, length):
    prompt = long_prompt(length)
    return [start(client, 16, prompt, n=16) for _ in range(count)]


@contextmanager
def waiting_requests(stack, requests):
    """Send each `(url, body)` at once to a paused fleet, and yield their connections when all the rollouts wait."""
    stack.client.pause("keep")
    with ExitStack() as opened:
        opened.callback(await_settled, stack)
        opened.callback(stack.reset)
        connections = [opened.enter_context(closing(HTTPConnection(urlsplit(url).netloc))) for url, _ in requests]
        for connection, (url, body) in zip(connections, requests, strict=True):
            connection.request("POST", urlsplit(url).path, body)
        until(lambda: len(stack.redis.keys("regatta:ticket:*")) >= len(requests), interval=0.1)
        yield connections


def draw(stack, tokens, **sampling):
    """Start 16 rollouts of 16 samples that are far from their end once the fleet has drawn this many tokens."""
    before = stack.client.status()["generated_tokens"]
    handles = [start(stack.client, 100_000, n=16, **sampling) for _ in range(16)]
    until(lambda: stack.client.status()["generated_tokens"] - before >= tokens, timeout=600)
    if tokens:  # The first rollouts may have drawn them all before the last were claimed.
        until(lambda: all(stack.redis.exists(f"regatta:log:{handle.id}") for handle in handles), timeout=600)
    return handles


def await_settled(stack):
    unsettled = ("regatta:queued:control.ended", "regatta:held:coordinator", "regatta:backlog")
    until(lambda: not stack.redis.exists(*unsettled), timeout=600)


def used_memory(stack):
    info = stack.redis.info("memory")
    return info["used_memory"] - info["mem_not_counted_for_evict"] - info["mem_clients_normal"]


def assert_exact(result, num_top=0):
    """Every id, and every bit of every log-probability, is what the engine drew."""
    for index, sample in enumerate(result["samples"]):
        rows = gpu_pace.places(index, np.arange(len(sample["token_ids"])))
        assert sample["token_ids"] == IDS[rows, 0].tolist()
        assert sample["logprobs"] == LOGPROBS[rows, 0].tolist()
        assert len(sample["top_logprobs"]) == (len(rows) if num_top else 0)
        for row, top in list(zip(rows, sample["top_logprobs"], strict=False))[:: 1 + len(rows) // 200]:
            assert top == [[*pair] for pair in zip(IDS[row].tolist(), LOGPROBS[row].tolist(), strict=True)][:num_top]
            assert type(top[0][0]) is int


def assert_no_lease_was_lost(stack):
    assert stack.coordinator.log().count("leading on version") == 1
    assert not [word for word in ("silent", "fenced", "Traceback") for one in stack.processes if word in one.log()]
