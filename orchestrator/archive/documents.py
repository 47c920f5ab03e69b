"""Archived rollouts and episodes as JSON, for `json_pieces.encode`. Text is left out if the model has no tokenizer."""

from typing import Any

import numpy as np

from orchestrator.archive.query import Page
from orchestrator.archive.reader import Archived, ArchivedEpisode, Summary
from orchestrator.archive.records import EndedRollout, Heading, Scores
from orchestrator.protocol import json_pieces, trajectories
from orchestrator.protocol.rollouts import Routing, Sampling
from orchestrator.text.tokenizer import Tokenizer

Json = dict[str, Any]

_DEFAULT_SETTINGS = Sampling().model_dump() | Routing().model_dump()
_OWN_FIELDS = {
    None: ("episode", "session_id", "request_id", "error"),
    "episodes": ("group", "index", "expired"),
    "groups": (),
}


def page(found: Page[Archived], tokenizer: Tokenizer | None = None) -> Json:
    rollouts = [whole(one, tokenizer) for one in found.rollouts]
    weights = [len(rollout.prompt_token_ids) + _sizes(rollout).sum() for rollout, _ in found.rollouts]
    return {"rollouts": json_pieces.ragged_array(np.array(weights), rollouts.__getitem__), "next": found.next}


def whole(archived: Archived, tokenizer: Tokenizer | None = None, *, pieces: bool = False) -> Json:
    """With a tokenizer it has text, and with `pieces` also the text of each token."""
    rollout, scores = archived
    prompt, samples = rollout.prompt_token_ids, [sample.to_json() for sample in rollout.samples]
    settings: Json = _DEFAULT_SETTINGS | dict(rollout.settings) | {"arithmetic": rollout.arithmetic}
    document = _common(rollout, scores, bool(rollout.evicted)) | {"settings": {} if rollout.evicted else settings}
    if rollout.evicted:
        document["prompt_length"] = rollout.evicted.prompt_length
        samples = [
            sample | {"length": left.length} for sample, left in zip(samples, rollout.evicted.samples, strict=True)
        ]
    if tokenizer:
        prompt_ids = prompt.tolist()
        document["prompt"] = tokenizer.decode(prompt_ids, skip_special_tokens=False)
        if pieces:
            document["prompt_pieces"] = _pieces(tokenizer, prompt_ids, [])
        for index, sample in enumerate(rollout.samples):
            ids = sample.tokens.token_ids.tolist()
            text = tokenizer.decode(ids, settings["skip_special_tokens"], prompt_ids)
            samples[index] = {"text": text} | samples[index]
            if pieces:
                samples[index]["pieces"] = _pieces(tokenizer, ids, prompt_ids)
    return document | {
        "prompt_token_ids": json_pieces.array(len(prompt), prompt.__getitem__),
        "samples": json_pieces.ragged_array(_sizes(rollout), samples.__getitem__),
    }


def episodes(found: Page[ArchivedEpisode], *, with_trajectories: bool = True) -> Json:
    def render(rows: slice) -> list[Json]:
        return [_episode(one, with_trajectories) for one in found.rollouts[rows]]

    return {"episodes": json_pieces.array(len(found.rollouts), render, json_pieces.PIECE_ITEMS), "next": found.next}


def _episode(archived: ArchivedEpisode, with_trajectories: bool) -> Json:
    heading, scores, episode = archived
    describe = trajectories.document if with_trajectories else trajectories.summary
    document: Json = describe(episode) if episode else {"messages": [], "tools": None, "trajectories": []}
    (outline,) = heading.samples
    facts = {"length": outline.length, "finish_reason": outline.finish_reason, "turn_count": heading.turns}
    return _common(heading, scores, episode is None) | facts | document | {"policy": heading.policy}


def summaries(found: Page[Summary], tokenizer: Tokenizer | None, name: str = "rollouts") -> Json:
    rows = [_summary(one, tokenizer) for one in found.rollouts]
    weights = np.array([20 * len(row["samples"]) for row in rows])
    return {name: json_pieces.ragged_array(weights, rows.__getitem__), "next": found.next}


def _summary(summary: Summary, tokenizer: Tokenizer | None) -> Json:
    heading, scores, prompt_end, output_start, tokens_evicted = summary
    samples: list[Json] = [
        {
            "length": sample.length,
            "finish_reason": sample.finish_reason,
            "versions": [span["version"] for span in sample.weight_versions],
            "runs": [span.get("run", 0) for span in sample.weight_versions],
        }
        for sample in heading.samples
    ]
    size = {"episodes": heading.episodes} if heading.kind else {"prompt_length": heading.prompt_length}
    row: Json = _common(heading, scores, tokens_evicted) | size | {"samples": samples}
    if tokenizer:
        row["prompt_preview"] = tokenizer.decode(prompt_end)
        if samples:
            samples[0]["preview"] = tokenizer.decode(output_start, prompt=prompt_end)
    return row


def _common(rollout: EndedRollout | Heading, scores: Scores, tokens_evicted: bool) -> Json:
    names = "id", "tags", "policy", "ended_at", *_OWN_FIELDS[getattr(rollout, "kind", None)]
    return {name: getattr(rollout, name) for name in names} | {"scores": scores, "tokens_evicted": tokens_evicted}


def _sizes(rollout: EndedRollout) -> np.ndarray:
    return np.array([2 * len(sample.tokens) + 1 for sample in rollout.samples])


def _pieces(tokenizer: Tokenizer, ids: list[int], prompt: list[int]) -> object:
    """Special tokens are spelled out. A character of several tokens is in the piece of the token that completes it."""
    stream = tokenizer.stream(skip_special_tokens=False, prompt=prompt)
    pieces = [stream.push(token_id) for token_id in ids]
    if pieces:
        pieces[-1] += stream.finish()
    return json_pieces.array(len(pieces), pieces.__getitem__)
