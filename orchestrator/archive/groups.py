"""Makes a group's episodes count as a rollout's samples do. An episode without a group is a group of one.

Episodes end and are scored one by one, in any order. A *tally* therefore holds one number for each episode so far, and
counts in the health of the version that drew the latest of their turns. A group also has a row, by which it is listed.
That row has the archived episodes in the order of their indexes, and NaN for one that lacks a score.
"""

import json
import math
import sqlite3
from bisect import insort
from collections.abc import Container
from dataclasses import replace
from typing import NamedTuple

from orchestrator.archive import eviction, health, index
from orchestrator.archive.index import Place
from orchestrator.archive.reader import Found, find, heading_of
from orchestrator.archive.records import EVICTED, Heading, key_of
from orchestrator.archive.scores import put_scores

_DRAWN = ""
"""The name of the tally that compares the episodes' tokens. No score has it."""


class Tally(NamedTuple):
    group: str
    name: str
    counted_at: Found
    """The turn under whose version it counts, and with whose row it is evicted."""
    numbers: dict[str, float]
    """By episode."""

    def add_to_health(self, db: sqlite3.Connection, sign: int) -> None:
        """Add the group to the policy's health, or with a `sign` of -1 take it back."""
        if len(self.numbers) > 1:
            is_tied = len(set(self.numbers.values())) == 1
            health.group(db, self.counted_at.heading, self.name or None, sign, is_tied=is_tied)


def lateness(turn: Found) -> tuple[bool, int]:
    """Orders turns by time, except that those without a token come first, since they have no version."""
    return not turn.heading.kind and any(sample.length for sample in turn.heading.samples), turn.number


def withdraw(db: sqlite3.Connection, group: str, name: str, turn: Found) -> Tally:
    """Take a tally out of the health, so that it can be changed for an episode whose last turn is `turn`."""
    row = db.execute("SELECT number, numbers FROM tallies WHERE group_id = ? AND name = ?", (group, name)).fetchone()
    if row is None:
        return Tally(group, name, turn, {})
    tally = Tally(group, name, Found(row[0], heading_of(db, row[0])), json.loads(row[1]))
    tally.add_to_health(db, -1)
    return tally._replace(counted_at=max(tally.counted_at, turn, key=lateness))


def enter(db: sqlite3.Connection, tally: Tally, episode_id: str, number: float) -> None:
    """Put back a withdrawn tally, with this number for the episode."""
    tally.numbers[episode_id] = number
    row = tally.group, tally.name, tally.counted_at.number, json.dumps(tally.numbers)
    db.execute("REPLACE INTO tallies VALUES (?, ?, ?, ?)", row)
    tally.add_to_health(db, 1)


def rank(db: sqlite3.Connection, group: str, names: Container[str]) -> int:
    """Give a group's row its episodes' numbers for these names. Returns about how many pages that changed."""
    if not (found := find(db, key_of("groups", group))):
        return 0
    members = found.heading.episodes or ()
    scores = {
        name: [numbers.get(one, math.nan) for one in members]
        for name, numbers in _tallies(db, group).items()
        if name in names and not numbers.keys().isdisjoint(members)
    }
    return put_scores(db, *found, scores, counts=False)


def join(db: sqlite3.Connection, number: int, episode: Heading) -> int:
    """Add an episode that has just got its row to its group. Returns about how many pages that changed."""
    group = episode.group or episode.id
    turns = index.walk(db, [("episode", episode.id)], descending=True)
    last = next((turn for _, one in turns if lateness(turn := Found(one, heading_of(db, one)))[0]), None)
    if episode.group and last and episode.drawn_digest is not None:
        enter(db, withdraw(db, group, _DRAWN, last), episode.id, episode.drawn_digest)
    tallies = _tallies(db, group)
    own = {name: [numbers[episode.id]] for name, numbers in tallies.items() if episode.id in numbers}
    pages = put_scores(db, number, episode, own, counts=False)

    heading = replace(episode, kind="groups", id=group, episodes=[episode.id], unanswered=None)
    if found := find(db, heading.key):
        pages += eviction.remove(db, found.number)
        # An episode comes again if Redis has lost its ending.
        samples = dict(zip(found.heading.episodes or (), found.heading.samples, strict=True))
        members, samples[episode.id] = [one for one in samples if one != episode.id], episode.samples[0]
        insort(members, episode.id, key=lambda one: _index_of(db, one))
        heading = replace(heading, episodes=members, samples=[samples[one] for one in members])
    row = found and found.number, heading.key, heading.pack(), *EVICTED
    place = Place(0, db.execute("INSERT INTO rollouts VALUES (?, ?, ?, ?, ?)", row).lastrowid or 0)
    index.post(db, terms := index.terms_of(heading), None, place)
    return pages + len(terms) + rank(db, group, tallies)


def _index_of(db: sqlite3.Connection, episode_id: str) -> int:
    found = find(db, key_of("episodes", episode_id))
    return (found and found.heading.index) or 0


def _tallies(db: sqlite3.Connection, group: str) -> dict[str, dict[str, float]]:
    rows = db.execute("SELECT name, numbers FROM tallies WHERE group_id = ? AND name != ?", (group, _DRAWN))
    return {name: json.loads(numbers) for name, numbers in rows}
