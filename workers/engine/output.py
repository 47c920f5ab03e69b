"""What one step of an engine produces."""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from orchestrator.protocol.samples import Chunk, FinishReason, PromptScores, StopReason, TopLogprobs
from workers.engine.masks import Masks
from workers.model.draws import Drawn

SampleKey = tuple[str, int]
"""A rollout's id in the engine, and the index of one of its samples."""
Ending = tuple[FinishReason, StopReason]


class StepOutput(NamedTuple):
    """Named columns with a row for each new token. A sample draws at most one token in a step."""

    version: str
    commit: int
    """These two are the default lane's."""
    samples: list[SampleKey]
    drawn: Drawn
    stale_kv: list[bool]
    endings: dict[SampleKey, Ending]
    """The samples that have ended, with or without a last token."""
    prompt_scores: dict[str, Drawn]
    """By rollout, in the step in which its sample 0 draws a first token. These are `Scoring.scores`."""
    sources: Mapping[str, tuple[str, int]] = MappingProxyType({})
    """The version and the commit of each rollout in this output that is not of the default lane."""
    masks: Masks | None = None
    """It is `None` if no row's rollout asked for sampling masks."""

    def chunks(self) -> dict[str, list[Chunk]]:
        """The same as one chunk for each sample, by rollout. Chunks have no masks."""
        default, sources, endings = (self.version, self.commit), self.sources, self.endings
        chunks: dict[str, list[Chunk]] = {}
        with_token = set(self.samples) if endings else ()
        for (rollout_id, index), ending in endings.items():
            if (rollout_id, index) not in with_token:
                version, commit = sources.get(rollout_id, default)
                chunks.setdefault(rollout_id, []).append(Chunk(index, [], [], [], version, commit, False, *ending))
        # Each of these has a list of one item for each row.
        token_ids, logprobs = self.drawn.token_ids[:, None].tolist(), self.drawn.logprobs[:, None].tolist()
        tops = [[top] if top else [] for top in _top_lists(self.drawn)]
        for key, token_id, logprob, top, stale in zip(
            self.samples, token_ids, logprobs, tops, self.stale_kv, strict=True
        ):
            version, commit = sources.get(key[0], default)
            chunk = Chunk(key[1], token_id, logprob, top, version, commit, stale, *endings.get(key, ()))
            if self.prompt_scores and key[1] == 0 and (scores := self.prompt_scores.get(key[0])):
                chunk = chunk._replace(prompt_scores=_prompt_scores(scores, version))
            chunks.setdefault(key[0], []).append(chunk)
        return chunks


def _top_lists(drawn: Drawn) -> list[TopLogprobs]:
    if not drawn.top_ids.shape[1]:
        return [[]] * len(drawn.top_ids)
    rows = zip(drawn.top_ids.tolist(), drawn.top_logprobs.tolist(), strict=True)
    return [[pair for pair in zip(*row, strict=True) if pair[1] > -math.inf] for row in rows]


def _prompt_scores(scores: Drawn, version: str) -> PromptScores:
    tops = [[], *_top_lists(scores)] if scores.top_ids.shape[1] else []
    return PromptScores(logprobs=[None, *scores.logprobs.tolist()], top_logprobs=tops, version=version)
