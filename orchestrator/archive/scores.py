"""Writes a row's scores, with their places in the index and their share of the policy's health."""

import math
import sqlite3

import numpy as np

from orchestrator.archive import health, index
from orchestrator.archive.index import Place
from orchestrator.archive.reader import scores_of
from orchestrator.archive.records import Heading, Scores, mean
from orchestrator.errors import InvalidRequest
from orchestrator.protocol.columns import LOGPROB

MAX_SCORES = 64
"""The most names of scores that one rollout can have."""


def counted_names(db: sqlite3.Connection, number: int) -> set[str]:
    return {name for (name,) in db.execute("SELECT name FROM scores WHERE number = ? AND counts", (number,))}


def put_scores(db: sqlite3.Connection, number: int, heading: Heading, scores: Scores, *, counts: bool) -> int:
    before, counted, terms = scores_of(db, number), counted_names(db, number), index.terms_of(heading)
    for name, numbers in scores.items():
        for (rank,) in db.execute("SELECT mean FROM scores WHERE number = ? AND name = ?", (number, name)).fetchall():
            index.withdraw(db, terms, name, Place(rank, number))
        rank, packed = mean([one for one in numbers if not math.isnan(one)]), np.array(numbers, LOGPROB).tobytes()
        db.execute("REPLACE INTO scores VALUES (?, ?, ?, ?, ?)", (number, name, rank, packed, counts))
        index.post(db, terms, name, Place(rank, number))
        if counts or name in counted:
            health.score(db, heading, name, before[name] if name in counted else (), numbers if counts else ())
    return len(terms) * len(scores)


def check_scores(heading: Heading, before: Scores, scores: Scores) -> None:
    if not heading.samples:
        raise InvalidRequest(f"the rollout {heading.id} failed, so it has no samples to score")
    if len({*before, *scores}) > MAX_SCORES:
        raise InvalidRequest(f"a rollout can have {MAX_SCORES} scores at most")
    for name, numbers in scores.items():
        if len(numbers) != len(heading.samples):
            raise InvalidRequest(f"{name}: {len(numbers)} numbers for {len(heading.samples)} samples", name)
        if not all(map(math.isfinite, numbers)):
            raise InvalidRequest(f"{name}: every number must be finite", name)
