"""Reads a step's columns as a chunk for each token. It runs on a GPU host too, which has no pydantic."""

import math
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

from orchestrator.protocol.samples import add_span


class Chunk(NamedTuple):
    """Consecutive new tokens of one sample, all from one version. A chunk that only ends a sample has none."""

    sample: int
    token_ids: list
    logprobs: list
    top_logprobs: list
    version: str
    commit: int
    stale_kv: bool = False
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    prompt_scores: dict | None = None


@dataclass
class Sample:
    """What chunks add up to. An engine also takes it as a saved sample."""

    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    top_logprobs: list = field(default_factory=list)
    weight_versions: list = field(default_factory=list)
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    first_commit: int | None = field(default=None, compare=False, repr=False)
    prompt_scores: dict | None = field(default=None, compare=False, repr=False)

    def extend(self, chunk):
        self.finish_reason, self.stop_reason = chunk.finish_reason, chunk.stop_reason
        if not chunk.token_ids:
            return
        start = len(self.token_ids)
        self.token_ids += chunk.token_ids
        self.logprobs += chunk.logprobs
        self.top_logprobs += chunk.top_logprobs
        if self.first_commit is None:
            self.first_commit, self.prompt_scores = chunk.commit, chunk.prompt_scores
        span = {"version": chunk.version, "start": start, "end": len(self.token_ids)}
        add_span(self.weight_versions, span | {"stale_kv": True} if chunk.stale_kv else span)

    def to_json(self):
        return {name: value for name, value in asdict(self).items() if name not in ("first_commit", "prompt_scores")}


def assemble(n, chunks):
    samples = [Sample() for _ in range(n)]
    for chunk in chunks:
        samples[chunk.sample].extend(chunk)
    return samples


def chunks_of(output, lanes=None):
    """`lanes` has the lane of each rollout that is not in the default one."""
    chunks, drawn = {}, output.drawn

    def add(rollout_id, index, *columns, **fields):
        version = output.versions[(lanes or {}).get(rollout_id, "")]
        chunks.setdefault(rollout_id, []).append(Chunk(index, *columns, *version, **fields))

    last_rows = {key: row for row, key in enumerate(output.samples)}
    for key, (finish_reason, stop_reason) in output.endings.items():
        if key not in last_rows:
            add(*key, [], [], [], finish_reason=finish_reason, stop_reason=stop_reason)
    for row, (key, top) in enumerate(zip(output.samples, _top_lists(drawn), strict=True)):
        fields = {"stale_kv": output.stale_kv[row]}
        if row == last_rows[key] and key in output.endings:
            fields["finish_reason"], fields["stop_reason"] = output.endings[key]
        if key[1] == 0 and (scores := output.prompt_scores.get(key[0])):
            fields["prompt_scores"] = {
                "logprobs": [None, *scores.logprobs.tolist()],
                "top_logprobs": [[], *_top_lists(scores)] if scores.top_ids.shape[1] else [],
                "version": output.versions[(lanes or {}).get(key[0], "")][0],
            }
        add(*key, [drawn.token_ids.item(row)], [drawn.logprobs.item(row)], [top] if top else [], **fields)
    return chunks


def _top_lists(drawn):
    rows = zip(drawn.top_ids.tolist(), drawn.top_logprobs.tolist(), strict=True)
    return [[pair for pair in zip(*row, strict=True) if pair[1] > -math.inf] for row in rows]
