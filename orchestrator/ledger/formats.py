"""The format of the data in Redis, and what a new leader does with that of an earlier release.

In format 8, every checksum is a SHA-256, and no version is a delta of store format 5.
Format 7 also has no subqueues: its rollouts' messages wait in lists, each is claimed whole, and tickets lack tags.
Format 6 also has no routed experts. In format 5 an episode's keys also expire by themselves, and its log has no
messages, settings or copies. Format 4 also keeps accepted messages in the intake.
Format 3 also has no episodes, sessions, constraints or backlog, and format 2 has only the default policy. In format 1,
messages also hold their prompts, and log entries are JSON.
protocol/earlier_formats.py converts single documents as they are read.
"""

from functools import partial
from itertools import chain
from typing import Any

from more_itertools import chunked

from orchestrator.errors import StartupError
from orchestrator.ledger.connection import FORMAT, Connection
from orchestrator.ledger.envelope import ACCEPTED, Envelope, tag_digests
from orchestrator.ledger.tickets import accepted_list
from orchestrator.protocol.operations import CONTINUED, QUEUES, ROLLOUTS

_PAGE = 64


def refuse_newer(found: int) -> None:
    if found > FORMAT:
        raise StartupError(f"Redis holds format {found} from a newer Regatta; this one reads format {FORMAT}")


def stored_format(connection: Connection) -> int:
    """An empty Redis counts as having the current format."""
    return int(connection.run(lambda client: client.hget("regatta:config", "format")) or FORMAT)


def upgrade(connection: Connection) -> None:
    """Call this before writing the new format."""
    refuse_newer(found := stored_format(connection))
    if found < 5:
        _move_accepted(connection)
    if found < 6:
        _keep_episodes(connection)
    if found < 8:
        _sort_queued(connection)
        _note_tags(connection)


def _sort_queued(connection: Connection) -> None:
    """Each ticket has a copy of its message, so the lists can go."""
    for queue in (CONTINUED, ROLLOUTS):
        connection.write(("UNLINK", *(accepted_list(queue) + priority for priority in ("", ".3", ".6", ".9"))))
        start = 0
        while connection.call("sort_queued", {"queue": queue, "start": start, "count": _PAGE}):
            start += _PAGE


def _note_tags(connection: Connection) -> None:
    """An abort finds a rollout by the digests of its tags."""

    def read(keys: list[str], client: Any) -> Any:
        pipeline = client.pipeline(transaction=False)
        for key in keys:
            pipeline.hget(key, "message")
        return pipeline.execute()

    found = connection.run(lambda client: list(client.zscan_iter("regatta:open", count=_PAGE)))
    for keys in chunked((f"regatta:ticket:{task_id}" for task_id, _ in found), _PAGE):
        tasks = zip(keys, map(Envelope.open, connection.run(partial(read, keys))), strict=True)
        digests = {key: "".join(tag_digests(task.tags)) for key, task in tasks if task}
        connection.write(*(("HSET", key, "tags", tags) for key, tags in digests.items() if tags))


def _keep_episodes(connection: Connection) -> None:
    """An idle episode must still be there when the coordinator ends it, or it would never reach the archive."""
    for episode_id, _ in connection.run(lambda client: list(client.zscan_iter("regatta:episodes", count=_PAGE))):
        connection.write(*(("PERSIST", f"regatta:{kind}:{episode_id}") for kind in ("episode", "episode_log", "turns")))


def _move_accepted(connection: Connection) -> None:
    """Move accepted messages from the intake to the front of their queues."""
    for queue in QUEUES:
        skipped = 0
        while page := _newest(connection, queue, skipped):
            accepted = [raw for raw in page if f'"{ACCEPTED}":'.encode() in raw]
            moves = ((("LREM", queue, 1, raw), ("RPUSH", accepted_list(queue), raw)) for raw in accepted)
            connection.write(*chain(*moves))
            skipped += len(page) - len(accepted)


def _newest(connection: Connection, queue: str, start: int) -> list[bytes]:
    return connection.run(lambda client: list(client.lrange(queue, start, start + _PAGE - 1)), binary=True)
