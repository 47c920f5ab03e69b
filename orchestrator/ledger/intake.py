"""Accepting the tasks that stock Celery apps send. lua/intake.lua holds the transitions."""

import base64
import json
import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, compress
from types import SimpleNamespace
from typing import Any, NamedTuple

from kombu.transport.virtual import Channel, Message
from kombu.utils import json as kombu_json

from orchestrator.errors import InvalidRequest, Unavailable
from orchestrator.ledger import records
from orchestrator.ledger.connection import Connection
from orchestrator.ledger.envelope import ACCEPTED, Envelope, read_fleet_mode
from orchestrator.protocol.operations import ARGUMENTS, CONTROL, RECORD_SCORES, ROLLOUTS, queue_for

SEPARATOR = "\x06\x16"
"""Kombu puts this between a queue's name and a priority."""
CELERY_DEFAULT_QUEUE = "celery"
"""A stock app sends here when it names no queue. The user's own tasks wait here too."""
REFUSED = "regatta_refused"
"""The header of a task that only stands in for a message that cannot run. It holds the reason."""
POLL_INTERVAL = 0.25
_PAGE = 64
_PRIORITIES = {f"{SEPARATOR}{priority}" if priority else "": priority for priority in (0, 3, 6, 9)}
_DECODER = SimpleNamespace(decode_body=lambda body, codec: Channel.codecs[codec].decode(body) if codec else body)

logger = logging.getLogger(__name__)


class _Found(NamedTuple):
    """A message in the intake. Its `task` is `None` if it cannot run."""

    list_name: str
    raw: bytes
    task: Envelope | None


def _lists_of(*queues: str) -> list[str]:
    return [queue + suffix for queue in queues for suffix in _PRIORITIES]


def _open(raw: bytes) -> Envelope | None:
    """Return the task, if a consumer's Kombu could read its message. Any other would be resent for ever."""
    with suppress(Exception):  # Anything may have been pushed, and each decoder has errors of its own.
        if (task := Envelope.open(raw.decode())) and not Message(kombu_json.loads(raw), channel=_DECODER).errors:
            return task
    return None


def _refusal(raw: bytes) -> tuple[str | None, str]:
    """Return the id of a message that cannot run, if it has one, and the reason."""
    task_id, reason = None, "the message must be JSON in Celery's task protocol 2"
    with suppress(Exception):
        fields = json.loads(raw)
        if "task" not in (task := fields.get("headers") or {}):  # Protocol 1 keeps the id in the body.
            task = json.loads(_DECODER.decode_body(fields["body"], fields["properties"].get("body_encoding")))
        task_id = str(task["id"]).encode().decode()
        if task["task"] not in ARGUMENTS:
            reason = f"no task is called {task['task']!r:.200}; there are {', '.join(ARGUMENTS)}"
    return task_id, reason


def _stand_in(raw: bytes) -> Envelope | None:
    """Return a task to refuse in place of a message that cannot run, if a chain, a chord or an errback waits for that.

    Its ticket ensures that one consumer fails them, whichever process dies. It has the name of `record_scores`,
    because that task enters neither the history nor the archive.
    """
    with suppress(Exception):
        fields, (task_id, reason) = json.loads(raw), _refusal(raw)
        if "task" not in (headers := fields.get("headers") or {}):  # Protocol 1 keeps everything in the body.
            task = json.loads(_DECODER.decode_body(fields["body"], fields["properties"].get("body_encoding")))
            headers = {"group": task.get("taskset"), "group_index": task.get("group_index")}
            canvas = {name: task.get(name) for name in ("chord", "errbacks")}
            fields["body"] = base64.b64encode(json.dumps([[], {}, canvas]).encode()).decode()
        headers |= {"task": RECORD_SCORES, "id": task_id, REFUSED: reason}
        if (stand_in := _open(json.dumps(fields | {"headers": headers}).encode())) and stand_in.has_callbacks:
            return stand_in
    return None


class Intake:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._searched = dict.fromkeys(_lists_of(CELERY_DEFAULT_QUEUE), 0)
        self._adopting = threading.Lock()
        self._pages = 0

    def serve(self, stopping: threading.Event, watched: str | None, is_ready: Callable[[], bool]) -> None:
        """Adopt messages until `stopping`: at once if they come to the `watched` queue, and otherwise by polling."""
        while not (is_ready() or stopping.wait(POLL_INTERVAL / 5)):
            pass
        while not stopping.is_set():
            try:
                has_waited = watched and not self._await_message(watched, stopping)
                is_waiting = not self.adopt() and not has_waited  # A message stays while its queue is full.
            except Unavailable:
                is_waiting = True
            except Exception:
                logger.exception("could not accept a stock Celery app's tasks")
                is_waiting = True
            if is_waiting:
                stopping.wait(POLL_INTERVAL if watched else 4 * POLL_INTERVAL)

    def adopt(self) -> bool:
        """Adopt every message for which its queue has room. Return whether any thread adopted some meanwhile."""
        before = self._pages
        with self._adopting:
            while page := self._connection.call("read_intake", binary=True):
                messages = [_Found(name.decode(), raw, _open(raw) or _stand_in(raw)) for name, raw in page]
                # The default queue is searched only now and then, so an operation that is there is the earlier one.
                if messages[0].list_name in _lists_of(CONTROL):
                    self._adopt_all(CONTROL, _lists_of(CELERY_DEFAULT_QUEUE))
                self._adopt(messages, {"oldest": True})
                self._pages += 1
            return self._pages > before

    def adopt_waiting(self, queue: str) -> None:
        """Adopt every operation, or every call of `record_scores`, that has been sent so far."""
        self._adopt_all(queue, _lists_of(CELERY_DEFAULT_QUEUE, queue) if queue == CONTROL else _lists_of(queue))

    def reroute(self) -> None:
        """Adopt Regatta's tasks from Celery's default queue. A long queue of other tasks takes several calls."""
        for name, start in self._searched.items():
            found, end = self._search(name, start, lambda _: True, from_newest=False)
            self._adopt(found, {})
            self._searched[name] = 0 if end is None else end - len(found)

    def abort(self, is_wanted: Callable[[Envelope], bool]) -> list[str]:
        """Abort rollouts that have no ticket yet."""
        closed = []
        for name in _lists_of(ROLLOUTS, CELERY_DEFAULT_QUEUE):
            start: int | None = 0
            while start is not None:
                found, end = self._search(name, start, is_wanted, from_newest=True)
                closed += self._adopt(found, {"reason": "abort"})
                start = None if end is None else end - len(found)
        return closed

    def count_waiting(self, queue: str) -> int:
        return int(self._connection.call("count_waiting", {"queue": queue}))

    def _await_message(self, queue: str, stopping: threading.Event) -> bool:
        """Wait for a message without taking it, by moving it from the end of its list to that same end."""

        def peek(client: Any) -> bool:
            return client.blmove(queue, queue, POLL_INTERVAL, "RIGHT", "RIGHT") is not None

        try:
            return self._connection.attempt(peek, binary=True)
        except Unavailable:  # A full Redis refuses this, and still lets operations be adopted.
            return stopping.wait(POLL_INTERVAL)

    def _adopt_all(self, queue: str, lists: list[str]) -> None:
        """Adopt the tasks for this queue that are in these lists, oldest first."""
        for name in lists:
            waiting: list[_Found] = []
            start: int | None = 0
            while start is not None:
                found, start = self._search(name, start, lambda task: queue_for(task.name) == queue, from_newest=True)
                waiting += found
            self._adopt(waiting[::-1], {})

    def _search(
        self, name: str, start: int, is_wanted: Callable[[Envelope], bool], *, from_newest: bool
    ) -> tuple[list[_Found], int | None]:
        """Return the wanted tasks in one page of a list, and where the next page starts, if there is one.

        A search that must miss no task counts from the newest, since other processes remove messages at the other end.
        """
        request = {"list": name, "start": start, "from_newest": from_newest}
        page, end = self._connection.call("search_intake", request, binary=True)
        tasks = ((raw, task) for raw in page if (task := _open(raw)) and ACCEPTED not in task.headers)
        return [_Found(name, raw, task) for raw, task in tasks if is_wanted(task)], end

    def _adopt(self, messages: Sequence[_Found], how: dict[str, Any]) -> list[str]:
        """Return the ids that were closed. Messages share calls, since Redis would sync each 16 KB of a pipeline."""
        ids: list[str] = []
        rows: list[tuple[str | bytes, ...]] = []
        fleet_mode = self._connection.run(read_fleet_mode) if messages else None
        for name, raw, task in messages:
            request = how | {"list": name, "priority": _PRIORITIES.get(name[-3:], 0)}
            with suppress(Exception):  # One odd message must not block those behind it.
                if task:
                    task = replace(task, fleet_mode=fleet_mode)
                    fields = {key: value for key, value in (task.ticket() | request).items() if value is not None}
                    rows.append((json.dumps(fields, allow_nan=False, ensure_ascii=False).encode(), raw, *task.blobs()))
                    ids.append(task.id)
                    continue
            self._turn_away(request, raw)
        answers: list[int | None] = []
        while left := rows[len(answers) : len(answers) + _PAGE]:
            answers += self._connection.call("adopt", None, *chain(*left))
        return list(compress(ids, answers))

    def _turn_away(self, request: dict[str, Any], raw: bytes) -> None:
        task_id, reason = _refusal(raw)
        record = records.ending(task_id or "", InvalidRequest(reason))
        if self._connection.call("turn_away", request | {"id": task_id}, record, raw):
            logger.warning("refused the message %.80r in the queue %r: %s", task_id, request["list"], reason)
