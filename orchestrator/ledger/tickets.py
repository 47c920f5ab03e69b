"""The life of a task in Redis. lua/tickets.lua, placement.lua and endings.lua hold the transitions."""

import json
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from orchestrator.errors import Conflict, InvalidRequest, NotFound, Overloaded, RegattaError, Unavailable
from orchestrator.ledger import records
from orchestrator.ledger.connection import CALL_BYTES, Connection, explain_refusal, run_script
from orchestrator.ledger.envelope import Envelope, read_fleet_mode, tag_digests
from orchestrator.ledger.intake import SEPARATOR, Intake
from orchestrator.protocol import earlier_formats
from orchestrator.protocol.operations import QUEUES, ROLLOUTS, queue_for

COORDINATOR = "coordinator"
BATCH = 200
"""The most tickets in one script call. A call blocks Redis, so long lists are split."""
_PAGE = 2000

Observations = Sequence[tuple[str, float]]


class ClaimLost(Exception):
    """The task was closed or given to another holder, so this process must not finish it."""


@dataclass(frozen=True)
class Part:
    """The samples of a rollout that one worker's claim covers."""

    samples: list[int]
    number: int
    """It is different for each part that the rollout has had."""
    is_blank: bool
    """Whether none of these samples has a saved token."""
    priority: int
    """The rollout's own, or a more urgent one if it has been outranked for long."""
    policy_id: str
    needs_isolation: bool
    """Whether engines keep crashing with this rollout, so that it must run alone."""
    peer_has_more_room: bool
    """Whether another worker now has more free slots than this one."""
    compute_dtype: str | None
    """The compute dtype of the rollout's tokens, unless release 0.1 saved them."""

    @classmethod
    def parse(cls, reply: list[Any]) -> "Part":
        samples, number, is_blank, priority, policy_id, isolated, peer_has_more_room, dtype = reply
        flags = bool(isolated), bool(peer_has_more_room)
        compute_dtype = dtype.decode() if dtype else None
        return cls(samples, number, bool(is_blank), int(priority), policy_id.decode(), *flags, compute_dtype)


@dataclass(frozen=True)
class Claim:
    """The exclusive right to write for one task, or for some of a rollout's samples."""

    envelope: Envelope
    claim_id: str
    order: int
    """The task's position in the order of acceptance."""
    closed: bool
    """Whether the task has been ended already, so that only its record and callbacks are left."""
    effect: dict[str, Any] | None
    """What the operation noted when it changed the fleet state, or `None` if it has not done so."""
    log_length: int
    """The number of entries in a rollout's log when it was claimed."""
    lane: str | None
    """The id of the policy or the pin that draws a rollout, or `None` for the default policy."""
    part: Part | None
    """It is `None` for the coordinator's claims."""
    age: float = 0.0
    """The seconds since a rollout was first claimed."""
    is_under_way: bool = False
    """Whether another holder has announced that the rollout started."""

    @property
    def task_id(self) -> str:
        return self.envelope.id

    def script_fields(self) -> dict[str, Any]:
        return {"id": self.task_id, "claim": self.claim_id}


def accepted_list(queue: str) -> str:
    """The list from which consumers pop a queue's messages, or the signals that rollouts wait."""
    return f"{queue}{SEPARATOR}accepted"


def subqueue_name(priority: int, policy_id: str) -> str:
    return f"{priority}:{policy_id}"


def priority_of(subqueue: str) -> int:
    return int(subqueue.partition(":")[0])


def offers_to(worker: str) -> str:
    """The list of the rollouts that are on offer to a worker, because it served their sessions last."""
    return f"{ROLLOUTS}{SEPARATOR}{worker}"


def refusal_of(reason: str, envelope: Envelope) -> RegattaError | None:
    """The error for a rollout that names weights which the fleet does not serve, if that is the script's `reason`."""
    if reason == "no policy":
        return NotFound.policy(envelope.arguments().policy)
    if reason == "not pinned":
        return InvalidRequest.not_loaded(envelope.arguments().weight_version, envelope.arguments().run)
    return None


def accept(client: Any, envelope: Envelope, adopt_waiting: Callable[[str], None], *, bounded: bool) -> None:
    """Create the record and enqueue the message. A task id that is already known is left as it is.

    If the task could overtake one that a stock Celery app sent earlier, `adopt_waiting` gets their queue first.
    """
    envelope = envelope.settled(partial(read_fleet_mode, client))
    request, blobs = envelope.ticket() | {"bounded": bounded}, envelope.blobs()
    answer = run_script(client, "accept", request, *blobs)
    if answer == b"intake first":
        adopt_waiting(queue_for(envelope.name))
        answer = run_script(client, "accept", request | {"is_in_turn": True}, *blobs)
    if answer == b"full":
        raise Overloaded(f"the {queue_for(envelope.name)} queue is full; try again shortly")
    if answer == b"too many bytes":
        raise Overloaded("the queued rollouts take all of --max-queued-bytes; try again shortly")
    if answer == b"out of memory":
        raise Unavailable(explain_refusal("maxmemory"))
    if answer == b"log lost":
        raise Unavailable("Redis lost the tokens of the rollout to continue before it was accepted; try again")
    if answer == b"different":
        raise Conflict("this idempotency key or task id was used for a different request")
    if refusal := refusal_of(answer.decode(), envelope):
        raise refusal


class Tickets:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.intake = Intake(connection)
        self.fleet_mode = partial(connection.run, read_fleet_mode)

    def pop(self, worker: str, queues: Sequence[str], held: Mapping[str, int]) -> dict[str, Any] | None:
        """Return the message of the rollout that a worker should claim next. `held` has its sequences by subqueue."""
        message = self._connection.call("pop", {"holder": worker, "queues": queues, "held": held})
        return json.loads(message) if message else None

    def claim(
        self,
        envelope: Envelope,
        holder: str,
        *,
        term: str | None = None,
        room: int | None = None,
        compute_dtype: str | None = None,
    ) -> Claim | str:
        """Claim the task of a message that was just popped. A worker gives the number of its free slots as `room`.

        If that fails, the answer is `returned` if the message went back to its queue because this holder may not take
        it now, or a peer has more room. It is `dropped` for a duplicate, and for a rollout that was parked or offered
        to its session's worker.
        """
        claim_id = uuid.uuid4().hex
        request = envelope.ticket() | {"holder": holder, "term": term, "claim": claim_id, "room": room}
        request |= {"compute_dtype": compute_dtype, "samples": envelope.num_samples}
        answer, *ticket = self._connection.call("claim", request, records.pending(envelope.id), binary=True)
        if answer != b"granted":
            return str(answer.decode())
        order, closed, effect, prompt, lane, (age_ms, is_under_way), log_length, part = ticket
        return Claim(
            replace(envelope.settled(self.fleet_mode), prompt=prompt),
            claim_id,
            int(order),
            bool(closed),
            earlier_formats.operation_effect(json.loads(effect)) if effect else None,
            log_length,
            lane and lane.decode(),
            part and Part.parse(part),
            age_ms / 1000,
            bool(is_under_way),
        )

    def finish(self, claim: Claim, outcome: object, observations: Observations = ()) -> records.Record:
        """Store a result or an exception, and return the task's record. An earlier terminal record wins."""
        record = records.ending(claim.task_id, outcome)
        request = claim.script_fields() | {"terminal": True, "observations": observations}
        answer = self._connection.call("finish", request, record)
        stored = json.loads(record) if answer == "stored" else self.record(claim.task_id) if answer == "kept" else None
        if stored is None:
            raise ClaimLost
        return stored

    def store(self, task_id: str, record: str, *, terminal: bool) -> None:
        """Write a record for somebody who holds no claim, such as a caller who revokes."""
        self._connection.call("finish", {"id": task_id, "terminal": terminal}, record)

    def release(self, claim: Claim) -> None:
        self._connection.call("release", claim.script_fields())

    def hand_back(self, claim: Claim, stranded: Literal["unfit", "arithmetic"] | None = None) -> bool:
        """Leave a rollout to other workers. `stranded` says why none of those in the fleet now can continue it.

        If that lasts for three leases, the rollout ends with the tokens that it has saved, and this returns true.
        """
        return bool(self._connection.call("hand_back", claim.script_fields() | {"reason": stranded}))

    def record(self, task_id: str) -> records.Record | None:
        text = self.record_bytes(task_id)
        return records.decode(text) if text else None

    def has_ended(self, task_id: str) -> bool:
        record = self.record(task_id)
        return record is None or record["status"] in records.TERMINAL

    def record_bytes(self, task_id: str) -> bytes | None:
        """Read a record. A large one comes in pieces, which is safe because only a terminal record is large."""
        key, pieces = records.key(task_id), list[bytes]()

        def read_piece(client: Any) -> Any:
            start = len(pieces) * CALL_BYTES
            pipeline = client.pipeline(transaction=False)
            return pipeline.getrange(key, start, start + CALL_BYTES - 1).strlen(key).execute()

        while True:
            piece, size = self._connection.run(read_piece, binary=True)
            if not piece:
                return None
            pieces.append(piece)
            if len(piece) < CALL_BYTES or len(pieces) * CALL_BYTES == size:
                return b"".join(pieces)

    def delivered(self, ids: Sequence[str], ttl: int) -> None:
        """Keep these rollouts' records for `ttl` seconds at most, counted from their release if that is to come."""
        for start in range(0, len(ids), BATCH):
            self._connection.call("delivered", {"ids": ids[start : start + BATCH], "ttl": ttl})

    def abort(
        self,
        ids: Sequence[str],
        *,
        aliases: bool = False,
        policy: str | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> tuple[list[str], int]:
        """Close rollouts, whose results the coordinator then builds. Returns their ids, and how many had begun.

        If `policy` is given, the rollouts of a policy with any other id are left alone. So are those that lack one
        of the `tags`.
        """
        closed: list[str] = []
        begun = done = 0
        choice = {"aliases": aliases, "policy": policy, "tags": tag_digests(tags) if tags else None}
        while done < len(ids):
            request = {"ids": ids[done : done + BATCH]} | choice
            newly_closed, newly_begun, newly_done = self._connection.call("abort", request)
            closed += newly_closed
            begun, done = begun + newly_begun, done + newly_done
        return closed, begun

    def open_rollouts(self, before: int, *, adopted: bool = False) -> tuple[list[str], list[str]]:
        """Return the open rollouts accepted up to position `before`, and the open rollouts that have begun.

        With `adopted`, the first list also has stock apps' later rollouts, which may have been sent before.
        """
        earlier, after = [], 0
        while after is not None:
            ids, after = self._connection.call("read_open", {"after": after, "before": before, "adopted": adopted})
            earlier += ids
        begun = self._connection.run(lambda client: set(client.sscan_iter("regatta:begun", count=_PAGE)))
        return earlier, list(begun)

    def count_begun(self, policy: str | None) -> int:
        """Return how many unfinished rollouts a worker has claimed at some point: of all, or of one policy's id."""
        return int(self._connection.call("count_begun", {"policy": policy}))

    def count_open(self, lanes: Sequence[str]) -> list[int]:
        """Return the number of open rollouts that each of these lanes draws. The default policy's is not counted."""
        counts = self._connection.run(lambda client: client.hmget("regatta:open_by_line", lanes)) if lanes else []
        return [int(count or 0) for count in counts]

    def park(self, policy: str) -> None:
        """If the policy with this id is paused, take its rollouts from the workers."""
        while self._connection.call("park", {"policy": policy}):
            pass

    def unpark(self) -> None:
        """Queue the parked rollouts of the policies that have resumed, and of the lanes that are loaded again."""
        while self._connection.call("unpark"):
            pass

    def expire(self) -> None:
        """Close every task that is past its deadline and has not taken effect."""
        while self._connection.call("expire"):
            pass

    def resend_lost(self, missed: list[str], *, at_once: bool = False) -> list[str]:
        """Resend the messages that consumers popped but never claimed.

        A message is resent only if the previous call missed it too, unless `at_once` is set. Pass the returned ids to
        the next call as `missed`.
        """
        request = {"missed": missed, "at_once": at_once}
        return [one for queue in QUEUES for one in self._connection.call("resend_lost", request | {"queue": queue})]
