"""Rollouts as padded arrays for a loss."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from orchestrator.client.shapes import RolloutResult


@dataclass(frozen=True)
class Batch:
    """A row per sample: its prompt, its output, then padding. Every column describes the token in that column."""

    token_ids: NDArray[np.int64]
    attention_mask: NDArray[np.bool_]
    """True on the prompt and the output."""
    loss_mask: NDArray[np.bool_]
    """True on the output."""
    logprobs: NDArray[np.float32]
    """0 outside the output."""
    versions: NDArray[np.str_]
    """The label of the weights that drew each token. Empty outside the output."""
    stale_kv: NDArray[np.bool_]
    rollout: NDArray[np.int64]
    """For each row, the index of its rollout in the input of `pad`."""
    finish_reasons: NDArray[np.str_]
    """For each row, why its sample ended."""
    runs: NDArray[np.int32]
    """The run that made each token's version. A trainer that has taken over may use a label again in its own run."""
    sampling_mask: NDArray[np.int32]
    """The ids of all the sampling masks, end to end: token after token, and row after row."""
    sampling_mask_counts: NDArray[np.int32]
    """How many of those ids belong to each token. 0 outside the output, and in a sample without masks."""


def pad(results: Iterable[RolloutResult], pad_token_id: int = 0) -> Batch:
    rows = [
        (index, result["prompt_token_ids"], sample)
        for index, result in enumerate(results)
        for sample in result["samples"]
    ]
    shape = len(rows), max((len(prompt) + len(sample["token_ids"]) for _, prompt, sample in rows), default=0)
    longest_label = max((len(span["version"]) for *_, sample in rows for span in sample["weight_versions"]), default=1)
    masks: list[list[list[int]]] = [sample.get("sampling_mask", []) for *_, sample in rows]
    batch = Batch(
        token_ids=np.full(shape, pad_token_id, np.int64),
        attention_mask=np.zeros(shape, np.bool_),
        loss_mask=np.zeros(shape, np.bool_),
        logprobs=np.zeros(shape, np.float32),
        versions=np.zeros(shape, f"U{longest_label}"),
        stale_kv=np.zeros(shape, np.bool_),
        rollout=np.array([index for index, *_ in rows], np.int64),
        finish_reasons=np.array([sample["finish_reason"] for *_, sample in rows], np.str_),
        runs=np.zeros(shape, np.int32),
        sampling_mask=np.fromiter(chain.from_iterable(chain.from_iterable(masks)), np.int32),
        sampling_mask_counts=np.zeros(shape, np.int32),
    )
    for row, (_, prompt, sample) in enumerate(rows):
        start, end = len(prompt), len(prompt) + len(sample["token_ids"])
        batch.token_ids[row, :end] = prompt + sample["token_ids"]
        batch.attention_mask[row, :end] = True
        batch.loss_mask[row, start:end] = True
        batch.logprobs[row, start:end] = sample["logprobs"]
        batch.sampling_mask_counts[row, start : start + len(masks[row])] = list(map(len, masks[row]))
        for span in sample["weight_versions"]:
            columns = slice(start + span["start"], start + span["end"])
            batch.versions[row, columns] = span["version"]
            batch.runs[row, columns] = span.get("run", 0)
            batch.stale_kv[row, columns] = span.get("stale_kv", False)
    return batch
