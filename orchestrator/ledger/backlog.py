"""The rollouts and episodes that wait for the archive, and the archive's state. lua/backlog.lua has the transitions."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypedDict

from orchestrator.ledger.connection import CALL_BYTES, Connection, as_hash
from orchestrator.ledger.envelope import Envelope
from orchestrator.ledger.tickets import BATCH, Tickets

MISS_CAUSES = ("backlog_full", "redis_memory", "too_large", "lost", "turned_off")


class ArchiveState(TypedDict):
    max_bytes: int
    """The bound in force. The archive is off if this is 0."""
    bytes: int
    rollouts: int
    backlog: int
    """The number of ended rollouts that wait in Redis."""
    backlog_bytes: int
    lag_seconds: float
    """How long the oldest of them has waited."""
    missed: dict[str, int]
    """By cause, the number of rollouts that were never archived."""
    error: str | None
    """Why the archive cannot be written now."""


def archive_state(
    max_bytes: int, published: str | None, backlog: int, backlog_bytes: int, lag_ms: int, missed: list[str]
) -> ArchiveState:
    size, rollouts, error = json.loads(published) if published and max_bytes else (0, 0, None)
    return ArchiveState(
        max_bytes=max_bytes,
        bytes=size,
        rollouts=rollouts,
        backlog=backlog,
        backlog_bytes=backlog_bytes,
        lag_seconds=max(lag_ms, 0) / 1000,
        missed={cause: int(count) for cause, count in as_hash(missed).items() if int(count) > 0},
        error=error,
    )


@dataclass(frozen=True)
class Entry:
    """An ended rollout, as the backlog has it."""

    id: str
    envelope: Envelope | None
    """It is `None` if Redis needed the memory after an archiver had read the entry."""
    accepted_at: float | None
    ended_at: float
    policy_id: str
    alias: str | None
    was_closed: bool
    """Whether it was ended from outside, as by an abort."""
    arithmetic: str | None
    """The compute dtype that drew it."""
    failure: str | None
    """The start of its record, if that is not a success."""
    pages: Iterator[list[bytes]]
    """Its log, which is read from Redis as it is needed."""


@dataclass(frozen=True)
class EpisodeEntry:
    """An ended episode, as the backlog has it."""

    id: str
    episode_id: str
    settings: str | None
    """Its JSON is `None` if Redis needed the memory after an archiver had read the entry."""
    ended_at: float
    expired: bool
    length: int
    """The number of entries in its log."""
    pages: Iterator[list[bytes]]


class Backlog:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._tickets = Tickets(connection)

    def oldest(self) -> tuple[list[Entry | EpisodeEntry], int]:
        """Return some of the oldest entries, which stay until they are acknowledged, and the backlog's length."""
        length, rows = self._connection.call("read_backlog", {"count": BATCH, "size": CALL_BYTES // 4}, binary=True)
        return [self._entry(*row) for row in rows], length

    def acknowledge(self, outcomes: Mapping[str, str | None]) -> None:
        """Remove rollouts from the backlog. Each id has `None` if it is archived, and otherwise the cause of a miss."""
        rows = [(task_id, cause) if cause else (task_id,) for task_id, cause in outcomes.items()]
        self._connection.call("acknowledge", {"outcomes": rows})

    def publish(self, size: int, rollouts: int, error: str | None) -> None:
        self._connection.write(("SET", "regatta:archive", json.dumps([size, rollouts, error])))

    def remembers(self, name: str) -> bool:
        """Return whether Redis shows that a rollout or an episode has had this id, even if the archive lacks it."""
        return bool(self._connection.call("remembers", {"id": name}))

    def _pages(self, name: str, page: list[bytes], more: int | None) -> Iterator[list[bytes]]:
        yield page
        start = len(page)
        while more:
            request = {"id": name, "start": start, "size": CALL_BYTES}
            page, more = self._connection.call("read_entry_log", request, binary=True)
            start += len(page)
            yield page

    def _entry(
        self, raw_id: bytes, flat: list[bytes], page: list[bytes], more: int | None = None
    ) -> Entry | EpisodeEntry:
        task_id, fields = raw_id.decode(), as_hash(flat)

        def text(name: str) -> str | None:
            return fields.get(name.encode(), b"").decode(errors="replace") or None

        ended_at, pages = int(fields[b"ended"]) / 1000, self._pages(task_id, page, more)
        if b"entries" in fields:
            episode_id, length = fields[b"alias"].decode(), int(fields[b"entries"])
            return EpisodeEntry(task_id, episode_id, text("message"), ended_at, bool(text("expired")), length, pages)
        envelope = Envelope(json.loads(fields[b"message"]), fields.get(b"prompt")) if b"message" in fields else None
        return Entry(
            id=task_id,
            envelope=envelope and envelope.settled(self._tickets.fleet_mode),
            accepted_at=int(fields[b"accepted"]) / 1000 if b"accepted" in fields else None,
            ended_at=ended_at,
            policy_id=text("policy") or "",
            alias=text("alias"),
            was_closed=b"closed" in fields,
            arithmetic=text("arithmetic"),
            failure=text("failure"),
            pages=pages,
        )
