"""Finds the rollouts that pass some filters, in order of time or of a score.

A *term* is one thing that a filter can ask for, such as a tag or a version. Each term has a sorted list of the rollouts
that have it, and another such list for each score's name. A page reads only a stretch of the lists of its terms.
"""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from xxhash import xxh3_64_digest

from orchestrator.archive.records import Heading, Kind
from orchestrator.protocol.policies import DEFAULT, RESERVED_NAMES, owner_key

Term = tuple[str | int, ...]
EVERY: Term = ()
"""The term that every rollout has."""

_STRIDE = 128


class Place(NamedTuple):
    """Where a rollout stands in a list."""

    rank: float
    """The mean of its score, or 0 in a list that is in order of time."""
    number: int


def digest(*parts: object) -> int:
    return int.from_bytes(xxh3_64_digest(json.dumps(parts).encode()), signed=True)


def terms_of(heading: Heading) -> set[Term]:
    terms = {EVERY, ("policy", heading.policy), *(("tag", *tag) for tag in heading.tags.items())}
    if heading.policy_id == DEFAULT:
        terms.add(("policy", RESERVED_NAMES[0]))
    elif (owner := owner_key(heading.policy, heading.policy_id)) is not None:
        terms.add(("policy", owner or RESERVED_NAMES[0]))
    named = {"episode": heading.episode, "request_id": heading.request_id, "finish_reason": heading.error and "error"}
    named |= {"task_id": heading.task_id, "session_id": heading.session_id, "prompt": heading.prompt_digest}
    if heading.kind:
        named["group"] = heading.group or heading.id
        terms |= {("episode", episode_id) for episode_id in heading.episodes or [heading.id]}
    terms |= {(name, value) for name, value in named.items() if value}
    for sample in heading.samples:
        terms.add(("finish_reason", sample.finish_reason or ""))
        for span in sample.weight_versions:
            label, run = span["version"], span.get("run", 0)
            terms |= {("version", label), ("run", run), ("version", label, run)}
    return {of_kind(heading.kind, term) for term in terms} if heading.kind else terms


def is_within(heading: Heading, policy: str) -> bool:
    """Return whether a row is that policy's, or that of an adapter under it."""
    return of_kind(heading.kind, ("policy", policy)) in terms_of(heading)


def of_kind(kind: Kind | None, term: Term) -> Term:
    """Episodes and groups have lists of their own."""
    return (kind, *term) if kind else term


def post(db: sqlite3.Connection, terms: set[Term], score: str | None, place: Place) -> None:
    db.executemany("INSERT INTO postings VALUES (?, ?, ?)", _postings(terms, score, place))


def withdraw(db: sqlite3.Connection, terms: set[Term], score: str | None, place: Place) -> None:
    db.executemany("DELETE FROM postings WHERE list = ? AND rank = ? AND number = ?", _postings(terms, score, place))


def _postings(terms: set[Term], score: str | None, place: Place) -> list[tuple[int, float, int]]:
    """A set's order differs between processes. The rows are sorted so that the same rollouts fill the same pages."""
    return sorted((digest(score, *term), *place) for term in terms)


def walk(
    db: sqlite3.Connection,
    terms: Sequence[Term],
    score: str | None = None,
    after: Place | None = None,
    *,
    descending: bool = False,
    without: str | None = None,
) -> Iterator[Place]:
    """Yield the places of the rollouts that have all the terms and the `score`, and lack the score `without`.

    Each round reads a stride of the list that gets furthest with one, and looks its entries up in the other lists.
    The work thus follows whichever term is the rarest at that point, and needs no statistics.
    """
    lists = [digest(score, *term) for term in terms or [EVERY]]
    beyond, direction, furthest = ("<", "DESC", min) if descending else (">", "ASC", max)
    stretch = (
        f"FROM postings WHERE list = ? AND (rank, number) {beyond} (?, ?) ORDER BY rank {direction}, number {direction}"
    )
    is_listed = "EXISTS (SELECT 1 FROM postings WHERE list = ? AND rank = own.rank AND number = own.number)"
    lacks_score = "NOT EXISTS (SELECT 1 FROM scores WHERE number = own.number AND name = ?)"
    unwanted = [without] if without else []
    conditions = " AND ".join([is_listed] * (len(lists) - 1) + [lacks_score] * len(unwanted)) or "1"
    passing = f"SELECT * FROM (SELECT rank, number {stretch} LIMIT {_STRIDE}) AS own WHERE {conditions}"
    end = Place(float("-inf" if descending else "inf"), 0)
    after = after or Place(-end.rank, 0)
    while after != end:
        reach = f"SELECT rank, number {stretch} LIMIT 1 OFFSET {_STRIDE - 1}"
        reached, chosen = furthest((db.execute(reach, (one, *after)).fetchone() or end, one) for one in lists)
        others = list(lists)
        others.remove(chosen)
        rows = db.execute(passing, (chosen, *after, *others, *unwanted))
        yield from sorted(map(Place._make, rows), reverse=descending)
        after = Place(*reached)
