"""Rollouts and trajectories as padded arrays for a loss."""

from collections.abc import Iterable, Mapping, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from orchestrator.client.episode_shapes import EpisodeResult, Trajectory
from orchestrator.client.shapes import RolloutResult
from orchestrator.protocol.columns import BASIC, COLUMNS
from orchestrator.protocol.deferred import unlisted
from orchestrator.protocol.experts import PackedExperts
from orchestrator.protocol.masks import PackedMasks

_LISTS = Sized, PackedMasks, PackedExperts


@dataclass(frozen=True)
class Batch:
    """Arrays with a row for each sample: its prompt, its output, then padding.

    Each column describes the token in that column, so compare `logprobs[:, 1:]` with your logits at `[:, :-1]`. A
    trajectory is a row too. Its output is the tokens that have their loss in it, and it ends as its last turn did.
    """

    token_ids: NDArray[np.int64]
    """The ids, padded with `pad_token_id`."""
    attention_mask: NDArray[np.bool_]
    """True on the prompt and the output."""
    loss_mask: NDArray[np.bool_]
    """True on the output."""
    logprobs: NDArray[np.float32]
    """Each output token's log-probability, and 0 elsewhere."""
    versions: NDArray[np.str_]
    """The label of the weights that drew each token. Empty outside the output."""
    stale_kv: NDArray[np.bool_]
    """True on the output tokens that were drawn on KV from earlier weights."""
    rollout: NDArray[np.int64]
    """For each row, the index of its rollout, trajectory or episode in the input of `pad`."""
    finish_reasons: NDArray[np.str_]
    """For each row, why its sample ended."""
    runs: NDArray[np.int32]
    """The run that made each token's version. A trainer that has taken over may use a label again in its own run."""
    sampling_mask: NDArray[np.int32]
    """The ids of all the sampling masks, end to end: token after token, and row after row."""
    sampling_mask_counts: NDArray[np.int32]
    """How many of those ids belong to each token. 0 outside the output, and in a sample or turn without masks."""
    temperatures: NDArray[np.float32]
    """What to divide the logits by, to get each token's log-probability in a trajectory.

    It is 1 in a turn with `raw_logprobs` and outside the output, and 0 where a result does not say, as in a sample.
    """
    routed_experts: NDArray[np.int16]
    """As [rows, tokens, layers, k], the experts that each layer chose for the token in that column.

    It is -1 where there are none: before `routed_experts_start`, from a row's last token on, and in a dense layer. If
    no row has any, `layers` and `k` are 0.
    """


class _Row(NamedTuple):
    source: int
    """The index in the input of `pad`."""
    prompt: list[int]
    """The ids before those of `scored`. A trajectory has them among its own."""
    scored: Mapping[str, Any]
    """A sample or a trajectory."""
    finish_reason: str
    has_loss: list[int] | bool = True


def _rows(index: int, given: Any) -> list[_Row]:
    """Lists that nobody has read yet go into the batch without ever being made."""
    if "samples" in given:
        return [_Row(index, given["prompt_token_ids"], unlisted(one), one["finish_reason"]) for one in given["samples"]]
    trajectories = (_without_unanswered(unlisted(one, "messages")) for one in given.get("trajectories", [given]))
    return [_Row(index, [], one, one["turns"][-1]["finish_reason"], one["loss_mask"]) for one in trajectories]


def _without_unanswered(trajectory: Any) -> Any:
    """An unanswered turn keeps its row, so that the rows still match the trajectories, but it has no output."""
    if trajectory.get("branched") != "unanswered":
        return trajectory
    blank = {"loss_mask": False, "logprobs": 0.0, "weight_versions": []}
    return {name: trajectory[name] for name in ("token_ids", "turns")} | blank


def _temperature(sampling: Mapping[str, Any] | None) -> float:
    if not sampling:
        return 0
    return 1 if sampling["logprobs_mode"] == "raw_logprobs" else sampling["temperature"] or 1


def pad(results: Iterable[RolloutResult | Trajectory | EpisodeResult], pad_token_id: int = 0) -> Batch:
    """Turn rollouts' results, trajectories and whole episodes, in any mix, into padded NumPy arrays."""
    rows = [row for index, result in enumerate(results) for row in _rows(index, result)]
    shape = len(rows), max((len(row.prompt) + len(row.scored["token_ids"]) for row in rows), default=0)
    longest_label = max((len(span["version"]) for row in rows for span in row.scored["weight_versions"]), default=1)
    outputs = [slice(len(row.prompt), len(row.prompt) + len(row.scored["token_ids"])) for row in rows]
    columns: dict[str, Any] = {}
    for name, column in COLUMNS.items():
        having = (at for at, row in enumerate(rows) if name in BASIC or isinstance(row.scored.get(name), _LISTS))
        columns |= column.padded([(at, outputs[at], rows[at].scored[name]) for at in having], shape)
    batch = Batch(
        token_ids=np.full(shape, pad_token_id, np.int64),
        attention_mask=np.zeros(shape, np.bool_),
        loss_mask=np.zeros(shape, np.bool_),
        versions=np.zeros(shape, f"U{longest_label}"),
        stale_kv=np.zeros(shape, np.bool_),
        rollout=np.array([row.source for row in rows], np.int64),
        finish_reasons=np.array([row.finish_reason for row in rows], np.str_),
        runs=np.zeros(shape, np.int32),
        temperatures=np.ones(shape, np.float32),
        **columns,
    )
    for row, (_, prompt, sample, _, has_loss) in enumerate(rows):
        start, end = outputs[row].start, outputs[row].stop
        batch.token_ids[row, :start], batch.token_ids[row, start:end] = prompt, sample["token_ids"]
        batch.attention_mask[row, :end] = True
        batch.loss_mask[row, start:end] = has_loss
        for span in sample["weight_versions"]:
            drawn = slice(start + span["start"], start + span["end"])
            batch.versions[row, drawn] = span["version"]
            batch.runs[row, drawn] = span.get("run", 0)
            batch.stale_kv[row, drawn] = span.get("stale_kv", False)
        for turn in sample.get("turns", [{"start": start, "end": end}]) if has_loss is not False else ():
            batch.temperatures[row, turn["start"] : turn["end"]] = _temperature(turn.get("sampling"))
    return batch
