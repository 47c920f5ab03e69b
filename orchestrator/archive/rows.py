"""Puts one rollout or episode into the tables. The writer calls this inside its transactions."""

import sqlite3
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

from orchestrator.archive import eviction, groups, health, index, prefixes
from orchestrator.archive.episodes import EndedEpisode
from orchestrator.archive.index import Place
from orchestrator.archive.reader import find, scores_of
from orchestrator.archive.records import EVICTED, EndedRollout, Heading, key_of
from orchestrator.archive.scores import counted_names, put_scores
from orchestrator.archive.space import Space
from orchestrator.protocol.columns import ID
from orchestrator.protocol.samples import can_go_on


class Row(NamedTuple):
    """A rollout or an episode, packed for the table `rollouts`."""

    heading: Heading
    text: str
    tokens: tuple[str, bytes]
    """Its settings and its columns."""
    samples: Sequence[bytes] = ()
    """The samples that a turn and its episode share, which its columns leave out."""

    @classmethod
    def of(cls, rollout: EndedRollout | EndedEpisode, largest: int) -> Self:
        """A rollout that is larger than `largest` is kept without its tokens."""
        text = rollout.heading().pack()
        row = cls(Heading.unpack(text), text, *_packed(rollout))  # Eviction will find the terms of the stored text.
        return row if row.size <= largest else row._replace(tokens=EVICTED, samples=())

    @property
    def blocks(self) -> int:
        """The number of its prompt's blocks, which begin its columns."""
        return 0 if self.tokens == EVICTED else self.heading.prompt_length // prefixes.BLOCK_IDS

    @property
    def size(self) -> int:
        """The bytes that it takes if it shares nothing."""
        own = len((self.text + self.tokens[0]).encode()) + len(self.tokens[1])
        return own + sum(map(len, self.samples)) + (self.blocks + len(self.samples)) * prefixes.BLOCK_OVERHEAD

    @property
    def digest(self) -> int:
        """This identifies one ending of one task."""
        return index.digest(self.heading.task, self.heading.ended_at)

    def changed(self, **facts: Any) -> Self:
        heading = replace(self.heading, **facts)
        return self._replace(heading=heading, text=heading.pack())


def _packed(rollout: EndedRollout | EndedEpisode) -> tuple[tuple[str, bytes], Sequence[bytes]]:
    if isinstance(rollout, EndedEpisode):
        return rollout.log.pack_apart()
    (settings, columns), start = rollout.pack(), len(rollout.prompt_token_ids) * ID.itemsize
    if rollout.episode and len(columns) - start >= prefixes.LEAST_SAMPLE_BYTES:
        return (settings, columns[:start]), [columns[start:]]
    return (settings, columns), ()


def verdict(db: sqlite3.Connection, row: Row) -> bool | None:
    """Whether the rollout fitted when it came before, or `None` if it is new."""
    if seen := db.execute("SELECT fitted FROM last_batch WHERE digest = ?", (row.digest,)).fetchone():
        return bool(seen[0])
    new = row.heading
    for _, old in filter(None, (find(db, key_of(new.kind, name)) for name in {new.id, new.task})):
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


def _insert(db: sqlite3.Connection, space: Space, row: Row) -> tuple[bool, int]:
    written = eviction.make_room(db, space, row.size)
    found, new = find(db, row.heading.key), row.heading
    if found and new.task_id and found[1].samples and len(new.samples) != len(found[1].samples):
        # A continuation that failed leaves the rollout as it was, and is listed under its own task's id.
        row, found = row.changed(id=new.task_id, task_id=None), find(db, new.task_id)
    number, scores, counted = None, dict[str, list[float]](), set[str]()
    if found and _replaces(db, new, *found):
        number, old = found
        scores, counted = scores_of(db, number), counted_names(db, number)
        for name in counted:
            health.score(db, old, name, scores[name], ())
        health.take_back(db, old)
        written += eviction.remove(db, number) * space.page_size
        row = row.changed(request_id=old.request_id)
    elif found:  # Both are kept, and the id names the newer one from now on.
        old = replace(found[1], id=f"{new.id}~{found[0]}")
        db.execute("UPDATE rollouts SET id = ?, heading = ? WHERE number = ?", (old.id, old.pack(), found[0]))
    heading, terms = row.heading, index.terms_of(row.heading)
    (settings, columns), shared = row.tokens, row.blocks * prefixes.BLOCK_BYTES
    block, size = prefixes.store(db, columns[:shared])
    values = number, heading.key, row.text, settings, memoryview(columns)[shared:]
    number = db.execute("INSERT INTO rollouts VALUES (?, ?, ?, ?, ?)", values).lastrowid or 0
    size += len(settings) + len(columns) - shared + prefixes.store_samples(db, number, row.samples)
    index.post(db, terms, None, Place(0, number))
    if row.tokens != EVICTED:
        eviction.queue_tokens(db, number, size, block)
    health.add(db, heading, space.max_bytes)
    for name, numbers in scores.items() if heading.samples else ():
        put_scores(db, number, heading, {name: numbers}, counts=name in counted)
    pages = len(terms) * (1 + len(scores)) + (groups.join(db, number, heading) if heading.kind else 0)
    written += eviction.make_room(db, space, 0) + len(row.text) + size + pages * space.page_size
    return db.execute("SELECT 1 FROM rollouts WHERE number = ?", (number,)).fetchone() is not None, written


def _replaces(db: sqlite3.Connection, new: Heading, number: int, old: Heading) -> bool:
    """A stock Celery app may use an id again. A result continued twice may get other tokens than were scored."""
    if not new.task_id:
        return old.accepted_at == new.accepted_at
    is_stub = any(can_go_on(sample.finish_reason, sample.stop_reason) for sample in old.samples)
    return is_stub or (old.samples, old.sums) == (new.samples, new.sums) or not scores_of(db, number)
