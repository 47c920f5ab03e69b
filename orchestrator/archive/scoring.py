"""Records one call's scores, for a rollout, an episode or a group. The writer calls this inside its transactions."""

import sqlite3
from collections.abc import Callable, Collection
from typing import NamedTuple

from orchestrator.archive import groups, index
from orchestrator.archive.reader import Found, find, heading_of, number_of, scores_of
from orchestrator.archive.records import Heading, Scores, key_of
from orchestrator.archive.scores import check_scores, put_scores
from orchestrator.errors import InvalidRequest, NotFound


class Scoring(NamedTuple):
    """One call's scores. An episode's id means each of its turns that did not fail and is not `unanswered`."""

    id: str
    scores: Scores
    unanswered: Collection[str] = ()
    check: Callable[[Heading], None] = lambda _: None
    """This raises `Conflict` if the sender may not score that rollout."""
    group: str | None = None
    """The episode's group. The archive itself learns that only when the episode has ended."""
    within: str | None = None
    """The policy at whose address the scores were sent. No other's rollouts are found there."""


class _Plan(NamedTuple):
    """The checked scores of one rollout or episode."""

    id: str
    scores: Scores
    rows: list[Found]
    group: str | None
    """It is `None` for a rollout."""


def score(db: sqlite3.Connection, scoring: Scoring) -> int:
    """Refuse the scores before anything is written, or else return about how many pages they changed."""
    group = find(db, key_of("groups", scoring.id))
    parts = _by_episode(db, group.heading, scoring) if group and group.heading.group else [scoring]
    plans = [_plan(db, part) for part in parts]
    pages = sum(_write(db, plan) for plan in plans)
    return pages + (groups.rank(db, plans[0].group, scoring.scores) if plans[0].group else 0)


def _by_episode(db: sqlite3.Connection, group: Heading, scoring: Scoring) -> list[Scoring]:
    episodes = [found.heading for one in group.episodes or () if (found := find(db, key_of("episodes", one)))]
    if len(episodes) != group.group_size:
        raise InvalidRequest(
            f"id: the archive has {len(episodes)} of this group's {group.group_size} episodes; "
            "end them all, or score each by its own id",
            "id",
        )
    check_scores(group, {}, scoring.scores)
    return [
        scoring._replace(
            id=one.id, scores={name: [numbers[one.index or 0]] for name, numbers in scoring.scores.items()}
        )
        for one in episodes
    ]


def _plan(db: sqlite3.Connection, scoring: Scoring) -> _Plan:
    target, scores, unanswered, check, group, within = scoring
    if episode := find(db, key_of("episodes", target)):
        unanswered, group = episode.heading.unanswered or (), episode.heading.group
    turns = [Found(number, heading_of(db, number)) for _, number in index.walk(db, [("episode", target)])]
    drawn = [turn for turn in turns if turn.heading.samples]
    rows = [turn for turn in drawn if turn.heading.id not in unanswered] or drawn
    if rows := [*rows, episode] if episode else rows or turns:
        group = group or target
    else:
        rows, group = [Found(number := number_of(db, target, within=within), heading_of(db, number))], None
    for number, heading in rows:
        if within is not None and not index.is_within(heading, within):
            raise NotFound(f"the archive has no episode {target!r} at this address", "id")
        check(heading)
        check_scores(heading, scores_of(db, number), scores)
    return _Plan(target, scores, rows, group)


def _write(db: sqlite3.Connection, plan: _Plan) -> int:
    target, scores, rows, group = plan
    if group is None:
        return put_scores(db, *rows[0], scores, counts=True)
    # An episode counts once, under its last turn that drew a token, so a long one weighs no more than a short one.
    last = max(rows, key=groups.lateness)
    tallies = [groups.withdraw(db, group, name, last) for name in scores]
    pages = sum(put_scores(db, *row, scores, counts=row is last) for row in rows)
    for tally in tallies:
        groups.enter(db, tally, target, scores[tally.name][0])
    return pages + len(tallies)
