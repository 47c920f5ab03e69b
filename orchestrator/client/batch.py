"""Rollouts and trajectories as padded arrays for a loss."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from orchestrator.client.shapes import EpisodeResult, RolloutResult, SampleResult, Trajectory


@dataclass(frozen=True)
class Batch:
    """A row per sample: its prompt, its output, then padding. Every column describes the token in that column.

    A trajectory is a row too. Its output is the tokens that have their loss in it, and it ends as its last turn did.
    """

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
    """For each row, the index of its rollout, trajectory or episode in the input of `pad`."""
    finish_reasons: NDArray[np.str_]
    """For each row, why its sample ended."""
    runs: NDArray[np.int32]
    """The run that made each token's version. A trainer that has taken over may use a label again in its own run."""
    sampling_mask: NDArray[np.int32]
    """The ids of all the sampling masks, end to end: token after token, and row after row."""
    sampling_mask_counts: NDArray[np.int32]
    """How many of those ids belong to each token. 0 outside the output, and in a sample without masks."""


class _Row(NamedTuple):
    source: int
    """The index in the input of `pad`."""
    prompt: list[int]
    """The ids before those of `scored`. A trajectory has them among its own."""
    scored: SampleResult | Trajectory
    finish_reason: str
    has_loss: list[int] | bool = True


def _rows(index: int, given: Any) -> list[_Row]:
    if "samples" in given:
        return [_Row(index, given["prompt_token_ids"], sample, sample["finish_reason"]) for sample in given["samples"]]
    trajectories = map(_without_unanswered, given.get("trajectories", [given]))
    return [_Row(index, [], one, one["turns"][-1]["finish_reason"], one["loss_mask"]) for one in trajectories]


def _without_unanswered(trajectory: Any) -> Any:
    """An unanswered turn keeps its row, so that the rows still match the trajectories, but it has no output."""
    if trajectory.get("branched") != "unanswered":
        return trajectory
    return trajectory | {"loss_mask": False, "logprobs": 0.0, "weight_versions": []}


def pad(results: Iterable[RolloutResult | Trajectory | EpisodeResult], pad_token_id: int = 0) -> Batch:
    rows = [row for index, result in enumerate(results) for row in _rows(index, result)]
    shape = len(rows), max((len(row.prompt) + len(row.scored["token_ids"]) for row in rows), default=0)
    longest_label = max((len(span["version"]) for row in rows for span in row.scored["weight_versions"]), default=1)
    masks = [cast(list[list[int]], row.scored.get("sampling_mask", [])) for row in rows]
    batch = Batch(
        token_ids=np.full(shape, pad_token_id, np.int64),
        attention_mask=np.zeros(shape, np.bool_),
        loss_mask=np.zeros(shape, np.bool_),
        logprobs=np.zeros(shape, np.float32),
        versions=np.zeros(shape, f"U{longest_label}"),
        stale_kv=np.zeros(shape, np.bool_),
        rollout=np.array([row.source for row in rows], np.int64),
        finish_reasons=np.array([row.finish_reason for row in rows], np.str_),
        runs=np.zeros(shape, np.int32),
        sampling_mask=np.fromiter(chain.from_iterable(chain.from_iterable(masks)), np.int32),
        sampling_mask_counts=np.zeros(shape, np.int32),
    )
    for row, (_, prompt, sample, _, has_loss) in enumerate(rows):
        start, end = len(prompt), len(prompt) + len(sample["token_ids"])
        batch.token_ids[row, :end] = prompt + sample["token_ids"]
        batch.attention_mask[row, :end] = True
        batch.loss_mask[row, start:end] = has_loss
        batch.logprobs[row, start:end] = sample["logprobs"]
        batch.sampling_mask_counts[row, start : start + len(masks[row])] = list(map(len, masks[row]))
        for span in sample["weight_versions"]:
            columns = slice(start + span["start"], start + span["end"])
            batch.versions[row, columns] = span["version"]
            batch.runs[row, columns] = span.get("run", 0)
            batch.stale_kv[row, columns] = span.get("stale_kv", False)
    return batch
