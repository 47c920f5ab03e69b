"""Ended rollouts for tests that need no fleet."""

import numpy as np

from orchestrator.archive.query import Query
from orchestrator.archive.records import EndedRollout
from orchestrator.archive.scoring import Scoring
from orchestrator.protocol.tokens import Segment, Tokens


def sample(token_ids, version="0", finish_reason="length", stop_reason=None, **span):
    tokens = Tokens.unscored(token_ids)
    tokens.logprobs[:] = -1 / (3 + np.arange(len(tokens)))
    spans = [{"version": version, "start": 0, "end": len(tokens), **span}] if len(tokens) else []
    return Segment(tokens, spans, finish_reason, stop_reason)


def ended(name, *, length=4, n=2, version="0", **fields):
    usual = {
        "ended_at": 1_800_000_000.25,
        "policy": "tiny",
        "settings": {"n": n, "seed": 7},
        "prompt_token_ids": np.array([5, 6, 7]),
        "samples": [sample(np.arange(length) % 200 + index, version) for index in range(n)],
    }
    return EndedRollout(id=str(name), **usual | fields)


def score(writer, rollout_id, scores, unanswered=()):
    if refusal := writer.add_scores([Scoring(rollout_id, scores, unanswered)])[0]:
        raise refusal


def listed(reader, **query):
    return [rollout.id for rollout, _ in scan(reader, **query)]


def with_tokens(reader):
    return [rollout.id for rollout, _ in scan(reader) if not rollout.evicted]


def scan(reader, **filters):
    """Yield the rollouts of every page."""
    while True:
        rollouts, filters["after"] = reader.page(Query.parse(filters))
        yield from rollouts
        if filters["after"] is None:
            return
