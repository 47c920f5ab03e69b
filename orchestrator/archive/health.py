"""The policy's health: sums for each version, which the writer's transactions update and which outlive the rollouts."""

import json
import sqlite3
import time
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, TypedDict

from orchestrator.archive.database import unpacking
from orchestrator.archive.records import Heading, Sums
from orchestrator.protocol.policies import DEFAULT, RESERVED_NAMES

MAX_VERSIONS = 20_000
BYTES_PER_VERSION = 8192
"""A small archive keeps one version for this much of its bound. A version's row takes a few hundred bytes."""
MAX_SCORE_NAMES = 16
"""A version has means of the first so many names. The rollouts themselves keep all their scores."""
NEWEST_POLICIES, NEWEST_VERSIONS = 16, 4
PAGE_VERSIONS = 1000
_RECENT_VERSIONS = 256
"""`newest` chooses among this many of the latest versions, so its cost does not grow with the history."""

_KEY = "policy, policy_id, run, version"
# `id` and `changed` are stamps from `_next_stamp`. `since` is the number of the first rollout that the row counts.
# `sums` and `scores` are JSON. A score's name has its exact sum, and its numbers of samples, groups and tied groups.
_TABLE = f"""CREATE TABLE IF NOT EXISTS health (
    id INTEGER PRIMARY KEY,
    changed INTEGER NOT NULL UNIQUE,
    since INTEGER NOT NULL,
    ended_at REAL NOT NULL,
    policy TEXT NOT NULL,
    policy_id TEXT NOT NULL,
    run INTEGER NOT NULL,
    version TEXT NOT NULL,
    sums TEXT NOT NULL,
    scores TEXT NOT NULL,
    UNIQUE ({_KEY})
)"""
_SHOWN = "changed, id, ended_at, policy, run, version, sums, scores"


class ScoreHealth(TypedDict):
    mean: float
    samples: int
    tied_share: float | None
    """The share of groups whose samples all got the same number."""


class VersionHealth(TypedDict):
    """A figure is `None` while there is nothing to take its mean over."""

    id: int
    """It orders the versions by their first rollout."""
    policy: str
    run: int
    version: str
    ended_at: float
    """When its latest rollout ended."""
    rollouts: int
    samples: int
    output_length: float | None
    cut_off_share: float | None
    negative_logprob: float | None
    alike_share: float | None
    version_lag: float | None
    scores: dict[str, ScoreHealth]


def prepare(db: sqlite3.Connection, max_bytes: int) -> None:
    """The table counts against the archive's `max_bytes`."""
    db.execute(_TABLE)
    db.execute("CREATE INDEX IF NOT EXISTS health_by_end ON health (ended_at)")
    _trim(db, max_bytes)


def add(db: sqlite3.Connection, heading: Heading, max_bytes: int) -> None:
    """Count a rollout that has ended, even if it is too large to keep."""
    if (key := _key_of(heading)) is None or heading.sums is None:
        return
    own = "SELECT coalesce((SELECT number FROM rollouts WHERE id = ?), (SELECT max(number) + 1 FROM rollouts), 1)"
    stamp, (number,) = _next_stamp(db), db.execute(own, (heading.id,)).fetchone()
    if row := db.execute(f"SELECT id, sums FROM health WHERE ({_KEY}) = (?, ?, ?, ?)", key).fetchone():
        changes = stamp, number, heading.ended_at, _total(row[1], heading.sums, 1), row[0]
        db.execute("UPDATE health SET changed = ?, since = min(since, ?), ended_at = ?, sums = ? WHERE id = ?", changes)
        return
    row = stamp, stamp, number, heading.ended_at, *key, json.dumps(heading.sums)
    db.execute("INSERT INTO health VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, '{}')", row)
    _trim(db, max_bytes)


def take_back(db: sqlite3.Connection, heading: Heading) -> None:
    """Stop counting a rollout whose later ending is about to be added."""
    if heading.sums and (row := _row_that_counts(db, heading, "sums")):
        changes = _next_stamp(db), _total(row[1], heading.sums, -1), row[0]
        db.execute("UPDATE health SET changed = ?, sums = ? WHERE id = ?", changes)


@unpacking()
def score(db: sqlite3.Connection, heading: Heading, name: str, old: Sequence[float], new: Sequence[float]) -> None:
    """Count the numbers `new` in place of `old`. Either may be empty."""
    if not (row := _row_that_counts(db, heading, "scores")):
        return
    scores = json.loads(row[1])
    if name not in scores and len(scores) >= MAX_SCORE_NAMES:
        return
    # Fractions are exact, so a huge score neither overflows the sum nor leaves a trace once it is replaced.
    total, *counts = scores.get(name, ("0", 0, 0, 0))
    shares = zip(counts, _counts_of(new), _counts_of(old), strict=True)
    total = Fraction(total) + sum(map(Fraction, new)) - sum(map(Fraction, old))
    scores[name] = str(total), *(before + added - removed for before, added, removed in shares)
    if scores[name][1] <= 0:
        del scores[name]
    changes = _next_stamp(db), json.dumps(scores), row[0]
    db.execute("UPDATE health SET changed = ?, scores = ? WHERE id = ?", changes)


@unpacking()
def group(db: sqlite3.Connection, turn: Heading, name: str | None, sign: int, *, is_tied: bool) -> None:
    """Count a group of episodes under one of its turns: by a score, or without a `name` by whether they drew alike."""
    column = "scores" if name else "sums"
    if not (row := _row_that_counts(db, turn, column)):
        return
    if name is None:
        packed = _total(row[1], Sums(*[0] * len(Sums._fields))._replace(groups=1, alike=is_tied), sign)
    elif name in (scores := json.loads(row[1])):
        total, samples, groups, tied = scores[name]
        packed = json.dumps(scores | {name: (total, samples, groups + sign, tied + sign * is_tied)})
    else:
        return
    db.execute(f"UPDATE health SET changed = ?, {column} = ? WHERE id = ?", (_next_stamp(db), packed, row[0]))


def _trim(db: sqlite3.Connection, max_bytes: int) -> None:
    max_versions = min(max(max_bytes // BYTES_PER_VERSION, NEWEST_VERSIONS), MAX_VERSIONS)
    first_unwanted = "SELECT changed FROM health ORDER BY changed DESC LIMIT 1 OFFSET ?"
    db.execute(f"DELETE FROM health WHERE changed <= ({first_unwanted})", (max_versions,))


def newest(db: sqlite3.Connection) -> list[VersionHealth]:
    """The versions that drew rollouts last: a few for each of the latest policies, and none twice under one name."""
    chosen: dict[tuple[str, int, str], VersionHealth] = {}
    counts: Counter[str] = Counter()
    for row in db.execute(f"SELECT {_SHOWN} FROM health ORDER BY ended_at DESC LIMIT {_RECENT_VERSIONS}"):
        policy, labels = row[3], row[3:6]
        has_room = counts[policy] < NEWEST_VERSIONS if policy in counts else len(counts) < NEWEST_POLICIES
        if has_room and labels not in chosen and (shown := _shown(*row[1:]))["rollouts"]:
            chosen[labels] = shown
            counts[policy] += 1
    return list(chosen.values())


def changes(db: sqlite3.Connection, after: int, policy: str | None = None) -> dict[str, Any]:
    """A page of the versions whose figures have changed since the page whose `next` was `after`."""
    rows = []
    column, wanted = ("policy_id", DEFAULT) if policy in RESERVED_NAMES else ("policy", policy)
    if db.execute("SELECT 1 FROM sqlite_master WHERE name = 'health'").fetchone():
        query = f"SELECT {_SHOWN} FROM health WHERE changed > ? AND {column} = coalesce(?, {column}) ORDER BY changed"
        rows = db.execute(f"{query} LIMIT {PAGE_VERSIONS}", (after, wanted)).fetchall()
    # A version whose rollouts were all continued under later ones is news only to a reader that has seen it.
    versions = [shown for row in rows if (shown := _shown(*row[1:]))["rollouts"] or after]
    return {"versions": versions, "next": rows[-1][0] if rows else after, "more": len(rows) == PAGE_VERSIONS}


def _key_of(heading: Heading) -> tuple[str, str, int, str] | None:
    """A whole rollout counts under the version that drew the last token of its longest sample, if it has a token."""
    longest = max(heading.samples, key=lambda sample: sample.length, default=None)
    if longest is None or not longest.weight_versions:
        return None
    span = longest.weight_versions[-1]
    return heading.policy, heading.policy_id, span.get("run", 0), span["version"]


def _row_that_counts(db: sqlite3.Connection, heading: Heading, column: str) -> tuple[int, str] | None:
    """A version's row may have been trimmed and begun again. It then has no share of this rollout to replace."""
    counts_it = f"({_KEY}) = (?, ?, ?, ?) AND since <= (SELECT number FROM rollouts WHERE id = ?)"
    key = _key_of(heading)
    return key and db.execute(f"SELECT id, {column} FROM health WHERE {counts_it}", (*key, heading.id)).fetchone()


@unpacking()
def _total(packed: str, sums: Sums, sign: int) -> str:
    return json.dumps([old + sign * new for old, new in zip(json.loads(packed), sums, strict=True)])


def _next_stamp(db: sqlite3.Connection) -> int:
    """Stamps always grow. They follow the clock, so that a reader's cursor also holds in a file that replaces this."""
    (latest,) = db.execute("SELECT coalesce(max(changed), 0) FROM health").fetchone()
    return max(int(latest) + 1, time.time_ns() // 1000)


def _counts_of(numbers: Sequence[float]) -> tuple[int, int, int]:
    """Return what one rollout's score adds to the numbers of samples, groups and tied groups."""
    is_group = len(numbers) > 1
    return len(numbers), int(is_group), int(is_group and min(numbers) == max(numbers))


def _ratio(total: float, count: int) -> float | None:
    return total / count if count else None


@unpacking()
def _shown(
    row_id: int, ended_at: float, policy: str, run: int, version: str, packed: str, scores: str
) -> VersionHealth:
    sums = Sums(*json.loads(packed))
    return VersionHealth(
        id=row_id,
        policy=policy,
        run=run,
        version=version,
        ended_at=ended_at,
        rollouts=sums.rollouts,
        samples=sums.samples,
        output_length=_ratio(sums.length, sums.samples),
        cut_off_share=_ratio(sums.cut_off, sums.samples),
        negative_logprob=_ratio(sums.negative_logprob, sums.tokens),
        alike_share=_ratio(sums.alike, sums.groups),
        version_lag=_ratio(sums.lag, sums.with_lag),
        scores={
            name: ScoreHealth(mean=float(Fraction(total) / samples), samples=samples, tied_share=_ratio(tied, groups))
            for name, (total, samples, groups, tied) in json.loads(scores).items()
        },
    )
