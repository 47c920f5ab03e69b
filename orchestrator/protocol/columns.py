"""A sample's tokens as NumPy columns, which is how they travel until an edge needs JSON."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import orjson

from orchestrator.protocol import json_pieces
from orchestrator.protocol.masks import PackedMasks
from orchestrator.protocol.samples import FinishReason, Span, StopReason, TopLogprobs


@dataclass(slots=True)
class Scored:
    """Consecutive tokens, with their log-probabilities, their alternatives and their sampling masks."""

    token_ids: np.ndarray
    logprobs: np.ndarray
    """float64. It is NaN for a token that has none, such as the first of a prompt."""
    top_ids: np.ndarray
    """[tokens, alternatives], the most likely first."""
    top_logprobs: np.ndarray
    """Minus infinity marks an empty place. Those come last in a row."""
    masks: PackedMasks | None = None

    @classmethod
    def unscored(cls, token_ids: Sequence[int]) -> "Scored":
        count = len(token_ids)
        ids = np.array(token_ids, np.int32)
        return cls(ids, np.full(count, np.nan), np.empty((count, 0), np.int32), np.empty((count, 0)))

    @classmethod
    def join(cls, parts: Sequence["Scored"]) -> "Scored":
        if len(parts) <= 1:
            return parts[0] if parts else NO_TOKENS
        width = max(part.width for part in parts)
        parts = [part.with_width(width) for part in parts]
        ids, logprobs, top_ids, top_logprobs = (
            np.concatenate([getattr(part, name) for part in parts]) for name in cls.__match_args__[:4]
        )
        masks = [part.masks for part in parts if part.masks]
        return cls(ids, logprobs, top_ids, top_logprobs, PackedMasks.join(masks) if masks else None)

    def __len__(self) -> int:
        return len(self.token_ids)

    def __getitem__(self, rows: slice) -> "Scored":
        masks = self.masks and self.masks[rows]
        return Scored(self.token_ids[rows], self.logprobs[rows], self.top_ids[rows], self.top_logprobs[rows], masks)

    @property
    def width(self) -> int:
        """The number of places for alternatives."""
        return int(self.top_ids.shape[1])

    @property
    def num_mask_ids(self) -> int:
        return int(self.masks.counts.sum()) if self.masks else 0

    def with_width(self, width: int) -> "Scored":
        if width == self.width:
            return self
        ids, logprobs = np.zeros((len(self), width), np.int32), np.full((len(self), width), -np.inf)
        ids[:, : self.width], logprobs[:, : self.width] = self.top_ids[:, :width], self.top_logprobs[:, :width]
        return Scored(self.token_ids, self.logprobs, ids, logprobs, self.masks)

    def alternatives(self) -> Iterator[tuple[list[int], list[float]]]:
        """Yield the ids and the log-probabilities of each token's alternatives, without the empty places."""
        for ids, logprobs in zip(self.top_ids.tolist(), self.top_logprobs.tolist(), strict=True):
            if logprobs and logprobs[-1] == -math.inf:
                filled = logprobs.index(-math.inf)
                yield ids[:filled], logprobs[:filled]
            else:
                yield ids, logprobs

    def top_lists(self) -> list[TopLogprobs]:
        return [list(zip(*row, strict=True)) for row in self.alternatives()] if self.width else []

    def ids_json(self) -> object:
        return json_pieces.array(len(self), self.token_ids.__getitem__)

    def logprobs_json(self) -> object:
        """NaN becomes `null`."""
        return json_pieces.array(len(self), self.logprobs.__getitem__)

    def top_json(self) -> object:
        """A list of `[id, log-probability]` pairs for each token, or no lists if no alternatives were asked for."""
        return json_pieces.array(len(self), self._pairs, 2 * self.width) if self.width else []

    def masks_json(self) -> object:
        """For each token, the ascending ids that could have been drawn. There are no lists if none were asked for."""
        return self.masks.to_json() if self.masks else []

    def _pairs(self, rows: slice) -> orjson.Fragment:
        # orjson writes an array of floats without making a Python object for each. Only an id is followed by a comma
        # inside a pair, so removing ".0" before commas turns the ids back into integers.
        pairs = np.stack([self.top_ids[rows], self.top_logprobs[rows]], axis=-1)
        empty = pairs[..., 1] == -np.inf
        pairs[empty] = np.nan
        text = orjson.dumps(pairs, option=orjson.OPT_SERIALIZE_NUMPY).replace(b".0,", b",")
        if empty.any():
            text = text.replace(b",[null,null]", b"").replace(b"[null,null]", b"")
        return orjson.Fragment(text)


NO_TOKENS = Scored.unscored([])


class Run(NamedTuple):
    """Consecutive tokens of one sample, and its ending if they are its last. Spans count from its first token."""

    tokens: Scored = NO_TOKENS
    weight_versions: Sequence[Span] = ()
    finish_reason: FinishReason | None = None
    stop_reason: StopReason = None

    def to_json(self, *, with_masks: bool = False) -> dict[str, object]:
        """The sample's part of a result, for `json_pieces.encode`."""
        sample = {
            "token_ids": self.tokens.ids_json(),
            "logprobs": self.tokens.logprobs_json(),
            "top_logprobs": self.tokens.top_json(),
            "weight_versions": self.weight_versions,
            "finish_reason": self.finish_reason,
            "stop_reason": self.stop_reason,
        }
        return sample | {"sampling_mask": self.tokens.masks_json()} if with_masks else sample


class ScoredPrompt(NamedTuple):
    """The model's own log-probabilities of a prompt. There is a row for each token, and the first row is empty."""

    tokens: Scored
    version: str
    run: int = 0

    def to_json(self) -> dict[str, object]:
        tokens = self.tokens
        scores = {"logprobs": tokens.logprobs_json(), "top_logprobs": tokens.top_json(), "version": self.version}
        return scores | {"run": self.run} if self.run else scores


def add_span(spans: list[Span], span: Span) -> None:
    """Append a span, or lengthen the last one if it has the same source. No existing span is changed in place."""
    if spans and all(spans[-1].get(name) == span.get(name) for name in ("version", "run", "stale_kv")):
        spans[-1] = spans[-1] | {"end": span["end"]}
    else:
        spans.append(span)
