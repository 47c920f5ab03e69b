"""Puts one rollout, or one call's scores, into the tables. The writer calls this inside its transactions."""

import math
import sqlite3
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from orchestrator.archive import eviction, health, index
from orchestrator.archive.index import Place
from orchestrator.archive.reader import heading_of, number_of, scores_of
from orchestrator.archive.records import EVICTED, EndedRollout, Heading, Scores, mean
from orchestrator.archive.space import Space
from orchestrator.errors import InvalidRequest
from orchestrator.protocol.columns import LOGPROB
from orchestrator.protocol.samples import can_go_on

MAX_SCORES = 64
"""The most names of scores that one rollout can have."""


class Scoring(NamedTuple):
    """One call's scores. An episode's id means each of its turns that did not fail and is not `unanswered`."""

    id: str
    scores: Scores
    unanswered: Collection[str] = ()
    check: Callable[[Heading], None] = lambda _: None
    """This raises `Conflict` if the sender may not score that rollout."""


class Row(NamedTuple):
    """A rollout, packed for the table `rollouts`."""

    heading: Heading
    text: str
    tokens: tuple[str, bytes]
    """Its settings and its columns."""

    @classmethod
    def of(cls, rollout: EndedRollout, largest: int) -> Self:
        """A rollout that is larger than `largest` is kept without its tokens."""
        text = rollout.heading().pack()
        row = cls(Heading.unpack(text), text, rollout.pack())  # Eviction will find the terms of the stored text.
        return row if row.size <= largest else row._replace(tokens=EVICTED)

    @property
    def size(self) -> int:
        return len((self.text + self.tokens[0]).encode()) + len(self.tokens[1])

    @property
    def digest(self) -> int:
        """This identifies one ending of one task."""
        return index.digest(self.heading.task, self.heading.ended_at)

    def changed(self, **facts: Any) -> Self:
        heading = replace(self.heading, **facts)
        return self._replace(heading=heading, text=heading.pack())


def verdict(db: sqlite3.Connection, row: Row) -> bool | None:
    """Whether the rollout fitted when it came before, or `None` if it is new."""
    if seen := db.execute("SELECT fitted FROM last_batch WHERE digest = ?", (row.digest,)).fetchone():
        return bool(seen[0])
    new = row.heading
    for _, old in filter(None, (_find(db, name) for name in {new.id, new.task})):
        is_repeat = (old.task, old.ended_at) == (new.task, new.ended_at)
        if is_repeat or (new.leg < old.leg and new.ended_at <= old.ended_at):
            return True
    return None


def add(db: sqlite3.Connection, space: Space, row: Row) -> tuple[bool, int]:
    """Return whether the rollout fitted, and about how many bytes this call wrote."""
    if (fitted := verdict(db, row)) is not None:
        db.execute("INSERT OR IGNORE INTO last_batch VALUES (?, ?)", (row.digest, fitted))
        return fitted, 0
    db.execute("SAVEPOINT rollout")
    fitted, written = _insert(db, space, row) if row.size <= space.largest else (False, 0)
    if not fitted:  # It may have evicted even itself, so the others may as well stay.
        db.execute("ROLLBACK TO rollout")
        health.add(db, row.heading, space.max_bytes)
    db.execute("RELEASE rollout")
    db.execute("INSERT INTO last_batch VALUES (?, ?)", (row.digest, fitted))
    return fitted, written


def score(db: sqlite3.Connection, scoring: Scoring) -> int:
    """Refuse the scores before anything is written, or else return about how many pages they changed."""
    rollout_id, scores, unanswered, check = scoring
    turns = [(turn.number, heading_of(db, turn.number)) for turn in index.walk(db, [("episode", rollout_id)])]
    drawn = [(number, heading) for number, heading in turns if heading.samples]
    found = [(number, heading) for number, heading in drawn if heading.id not in unanswered] or drawn or turns
    if not found:
        found = [(number := number_of(db, rollout_id), heading_of(db, number))]
    for number, heading in found:
        check(heading)
        _check_scores(heading, scores_of(db, number), scores)
    # An episode counts once, under its last turn that drew a token, so a long one weighs no more than a short one.
    last = max(found, key=lambda one: (any(sample.length for sample in one[1].samples), one[0]))
    return sum(_score(db, *one, scores, counts=one is last) for one in found)


def _find(db: sqlite3.Connection, rollout_id: str) -> tuple[int, Heading] | None:
    found = db.execute("SELECT number FROM rollouts WHERE id = ?", (rollout_id,)).fetchone()
    return (found[0], heading_of(db, found[0])) if found else None


def _insert(db: sqlite3.Connection, space: Space, row: Row) -> tuple[bool, int]:
    written = eviction.make_room(db, space, row.size)
    found, new = _find(db, row.heading.id), row.heading
    if found and new.task_id and found[1].samples and len(new.samples) != len(found[1].samples):
        # A continuation that failed leaves the rollout as it was, and is listed under its own task's id.
        row, found = row.changed(id=new.task_id, task_id=None), _find(db, new.task_id)
    number, scores, counted = None, dict[str, list[float]](), set[str]()
    if found and _replaces(db, new, *found):
        number, old = found
        scores, counted = scores_of(db, number), _counted(db, number)
        for name in counted:
            health.score(db, old, name, scores[name], ())
        health.take_back(db, old)
        written += eviction.remove(db, number) * space.page_size
        row = row.changed(request_id=old.request_id)
    elif found:  # Both are kept, and the id names the newer one from now on.
        old = replace(found[1], id=f"{new.id}~{found[0]}")
        db.execute("UPDATE rollouts SET id = ?, heading = ? WHERE number = ?", (old.id, old.pack(), found[0]))
    heading, terms = row.heading, index.terms_of(row.heading)
    values = number, heading.id, row.text, *row.tokens
    number = db.execute("INSERT INTO rollouts VALUES (?, ?, ?, ?, ?)", values).lastrowid or 0
    index.post(db, terms, None, Place(0, number))
    if row.tokens != EVICTED:
        eviction.queue_tokens(db, number, sum(map(len, row.tokens)))
    health.add(db, heading, space.max_bytes)
    for name, numbers in scores.items() if heading.samples else ():
        _score(db, number, heading, {name: numbers}, counts=name in counted)
    written += eviction.make_room(db, space, 0) + row.size + len(terms) * (1 + len(scores)) * space.page_size
    return db.execute("SELECT 1 FROM rollouts WHERE number = ?", (number,)).fetchone() is not None, written


def _replaces(db: sqlite3.Connection, new: Heading, number: int, old: Heading) -> bool:
    """A stock Celery app may use an id again. A result continued twice may get other tokens than were scored."""
    if not new.task_id:
        return old.accepted_at == new.accepted_at
    is_stub = any(can_go_on(sample.finish_reason, sample.stop_reason) for sample in old.samples)
    return is_stub or (old.samples, old.sums) == (new.samples, new.sums) or not scores_of(db, number)


def _counted(db: sqlite3.Connection, number: int) -> set[str]:
    return {name for (name,) in db.execute("SELECT name FROM scores WHERE number = ? AND counts", (number,))}


def _score(db: sqlite3.Connection, number: int, heading: Heading, scores: Scores, *, counts: bool) -> int:
    before, counted, terms = scores_of(db, number), _counted(db, number), index.terms_of(heading)
    for name, numbers in scores.items():
        for (rank,) in db.execute("SELECT mean FROM scores WHERE number = ? AND name = ?", (number, name)).fetchall():
            index.withdraw(db, terms, name, Place(rank, number))
        rank, packed = mean(numbers), np.array(numbers, LOGPROB).tobytes()
        db.execute("REPLACE INTO scores VALUES (?, ?, ?, ?, ?)", (number, name, rank, packed, counts))
        index.post(db, terms, name, Place(rank, number))
        if counts or name in counted:
            health.score(db, heading, name, before[name] if name in counted else (), numbers if counts else ())
    return len(terms) * len(scores)


def _check_scores(heading: Heading, before: Scores, scores: Scores) -> None:
    if not heading.samples:
        raise InvalidRequest(f"the rollout {heading.id} failed, so it has no samples to score")
    if len({*before, *scores}) > MAX_SCORES:
        raise InvalidRequest(f"a rollout can have {MAX_SCORES} scores at most")
    for name, numbers in scores.items():
        if len(numbers) != len(heading.samples):
            raise InvalidRequest(f"{name}: {len(numbers)} numbers for {len(heading.samples)} samples", name)
        if not all(map(math.isfinite, numbers)):
            raise InvalidRequest(f"{name}: every number must be finite", name)
