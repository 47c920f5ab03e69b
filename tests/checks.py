"""What the fleet tests ask of rollouts."""

import json
import math
from functools import cache, reduce
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from orchestrator.protocol.operations import GENERATE
from tests.logs import log_of
from tests.plain_hybrid import PlainHybrid
from tests.plain_llama import PlainLlama
from tests.stack import until

PROMPT = [5, 17, 101, 42, 9]
_ROUNDING = 2e-4
"""A gap that is smaller than this needs no other reading of the model to explain it."""


@cache
def oracle(folder):
    model_type = json.loads(Path(folder, "config.json").read_text())["model_type"]
    return (PlainHybrid if model_type == "qwen3_5_moe" else PlainLlama)(folder)


def start(client, max_tokens=400, prompt=PROMPT, alias=None, stream=False, **sampling):
    """A rollout that lasts some seconds on a slowed engine."""
    arguments = {"prompt_token_ids": prompt, "max_tokens": max_tokens, "ignore_eos": True, **sampling}
    return client.submit(GENERATE, arguments, alias=alias, stream=stream)


def await_progress(client, *handles):
    """Wait until each has saved two more entries, so that at least one was drawn after this call."""
    before = [len(log_of(client, handle.task_id)) for handle in handles]
    until(lambda: all(len(log_of(client, h.task_id)) > n + 1 for h, n in zip(handles, before, strict=True)))


def open_rollouts(client):
    return client.tickets.open_rollouts(before=2**53)[0]


def without_id(result):
    """What two rollouts with the same settings and seed have in common."""
    return {name: value for name, value in result.items() if name != "id"}


def labels(sample):
    return [span["version"] for span in sample["weight_versions"]]


def version_key(span):
    return (span["version"], span["run"]) if "run" in span else span["version"]


@cache
def oracle_of(entry):
    return reduce(PlainLlama.with_adapter, entry[1:], oracle(entry[0])) if isinstance(entry, tuple) else oracle(entry)


def _within(rows, allowed):
    """Each row's distribution over its own allowed ids, which `allowed` lists as a cycle."""
    masked = np.full_like(rows, -np.inf)
    for place, ids in enumerate(islice(cycle(allowed), len(rows))):
        masked[place, ids] = rows[place, ids] - np.logaddexp.reduce(rows[place, ids])
    return masked


def _gap_of_span(prompt, sample, span, reading, allowed, experts_start):
    (table, experts), places = reading, np.arange(span["start"], span["end"])
    if experts_start is not None:  # A row is from the version that drew the next token, and a prompt's from the first.
        first, end = len(prompt) + span["start"] - 1 if span["start"] else experts_start, len(prompt) + span["end"] - 1
        given = sample["routed_experts"][max(first - experts_start, 0) : end - experts_start]
        if np.sort(experts[max(first, experts_start) : end]).tolist() != [list(map(sorted, row)) for row in given]:
            return math.inf
    table = table[len(prompt) - 1 :]
    wanted = (_within(table, allowed) if allowed else table)[places, np.array(sample["token_ids"])[places]]
    return np.abs(wanted - np.array(sample["logprobs"])[places]).max()


def largest_gap(result, folders, allowed=None, experts_start=None):
    """Between a result's log-probabilities and those of the labelled versions.

    `folders` is by label, or by label and run after a take-over. An adapter's entry is its base's folder and its own.
    With `experts_start`, the gap is infinite unless the samples' routed experts are those versions' too.
    """
    prompt, gap = result["prompt_token_ids"], 0.0
    for sample in result["samples"]:
        ids, covered = sample["token_ids"], 0
        for span in sample["weight_versions"]:
            assert span["start"] == covered < span["end"]
            covered = span["end"]
            if not span.get("stale_kv"):
                gaps = []
                for reading in oracle_of(folders[version_key(span)]).readings(prompt + ids[:covered]):
                    gaps.append(_gap_of_span(prompt, sample, span, reading, allowed, experts_start))
                    if gaps[-1] < _ROUNDING:
                        break
                gap = max(gap, min(gaps))
        assert covered == len(ids) == len(sample["logprobs"])
        assert (
            experts_start is None or not ids or len(sample["routed_experts"]) == len(prompt + ids) - 1 - experts_start
        )
    return gap
