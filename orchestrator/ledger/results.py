"""A rollout's result: built from its log, stored in its record, and read back.

A result of up to `PLAIN_LOGPROBS` log-probabilities is stored as plain JSON, which any Celery app reads. An id in a
sampling mask counts as one too, and so does a routed expert. A larger result stays packed in the log, and its record
only says so. All the work here is done in pieces, so that it delays neither Redis nor the other threads of its process.
"""

import json
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from orchestrator.errors import DeadlineExceeded, InvalidRequest, RecordLost, RegattaError, RolloutFailed, Unavailable
from orchestrator.ledger import records
from orchestrator.ledger.connection import CALL_BYTES, Connection, explain_refusal, run_script
from orchestrator.ledger.envelope import STREAM, Envelope
from orchestrator.ledger.tickets import BATCH, Claim, ClaimLost, Tickets, refusal_of
from orchestrator.protocol import json_pieces
from orchestrator.protocol.columns import EXPERTS, asked_in
from orchestrator.protocol.deferred import Deferred, Later
from orchestrator.protocol.experts import PackedExperts
from orchestrator.protocol.log_format import MAX_ENTRY_BYTES, Header, block
from orchestrator.protocol.log_reader import LogReader
from orchestrator.protocol.operations import GENERATE
from orchestrator.protocol.rollouts import Labels, Rollout, Routing, Sampling
from orchestrator.protocol.samples import can_go_on
from orchestrator.protocol.tokens import Segment

PLAIN_LOGPROBS = 2**19
FOLLOWED_PLAIN_LOGPROBS = 2**14
"""The limit for a rollout whose caller reads the log, as the API does, and so has no use for the record."""
LEAN_ITEMS = 256
"""When Redis is short of memory, an aborted rollout's record holds at most this many log-probabilities, and ids."""
LEAN_TTL = 60
"""Seconds for which the log of such a rollout then waits for its reader."""
MAX_ENDINGS = 3

_PACKED_NOTE = "too large for a plain record; read it with orchestrator.Client().handle(task_id).result()"
_STOP_REASONS = {"timeout": "timeout", "unfit": "max_model_len", "arithmetic": "arithmetic"}
_STOP_REASONS["sampling_mask"] = "sampling_mask"

Pages = Iterable[list[bytes]]


class RolloutEnding(NamedTuple):
    """A rollout's result, ready to be stored."""

    result: dict[str, object]
    summary: dict[str, object]
    """A few figures for Flower."""
    last_entry: bytes
    """The log entry that ends the unfinished samples, so that a reader of the log needs nothing else."""
    version_lag: int | None
    ttl: int | None
    longest: int | None
    """The length of its longest sample, unless it was ended from outside."""


def is_packed(record: records.Record) -> bool:
    result = record.get("result")
    return isinstance(result, dict) and result.keys() - {"id"} == {"prompt_token_ids", "packed"}


def _can_go_on(log: LogReader) -> bool:
    return any(can_go_on(*ending) for ending in log.endings.values())


def _listed(sample: Segment, outline: dict[str, Any]) -> Any:
    return _as_lists(sample.to_json(outline))


def _listed_but_experts(sample: Segment, outline: dict[str, Any]) -> Any:
    """Lists of routed experts take over ten times the memory of their bytes, so they wait until they are read."""
    if not (experts := sample.tokens.experts):
        return _listed(sample, outline)
    others = _as_lists(sample.to_json(outline.keys() - {EXPERTS.name}))
    return Deferred(others | {EXPERTS.name: Later.of(lambda: experts, PackedExperts.tolist)})


def _plain_parts(
    log: LogReader, outline: dict[str, Any], render: Callable[[Segment, dict[str, Any]], object] = Segment.to_json
) -> dict[str, Any]:
    """Every sample must have its ending in the log."""
    parts: dict[str, Any] = {"samples": [render(sample, outline) for sample in log.take().values()]}
    if outline["prompt_logprobs"]:
        parts["prompt_logprobs"] = log.prompt and log.prompt.to_json()
    if "continuation" in outline and _can_go_on(log):
        first_commits = [log.first_commits.get(index) for index in range(outline["n"])]
        parts["continuation"] = outline["continuation"] | {"commits": [first_commits, log.last_commit]}
    return parts


class Results:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._tickets = Tickets(connection)

    def pages(self, task_id: str, start: int = 0) -> Iterator[list[bytes]]:
        more = True
        while more:
            request = {"id": task_id, "start": start, "size": CALL_BYTES}
            entries, more = self._connection.call("read_log", request, binary=True)
            start += len(entries)
            yield entries

    @contextmanager
    def prefilled(self, task_id: str, entries: Sequence[bytes]) -> Iterator[None]:
        """Give a task that the block sends a log to begin with."""
        step = CALL_BYTES // MAX_ENTRY_BYTES
        try:
            for start in range(0, len(entries), step):
                request = {"id": task_id, "start": start}
                if self._connection.call("prefill", request, *entries[start : start + step]) is None:
                    raise Unavailable(explain_refusal("maxmemory"))
            yield
        except RegattaError:
            with suppress(Unavailable):  # The log also expires by itself.
                self._connection.call("drop_prefill", {"id": task_id})
            raise

    def outcome(self, claim: Claim) -> object:
        """Return what ends a claimed rollout or a closed operation: a `RolloutEnding` or an exception.

        Raises `ClaimLost` if the claim is gone, or if an open rollout has unfinished samples or other parts.
        """
        begun = self._connection.call("begin_ending", claim.script_fields())
        if begun is None:
            raise ClaimLost
        attempt, reason, lean, record_size, policy_id = begun
        if attempt == 0 or reason == "ended":  # An earlier record stands, so this is stored only if that one is gone.
            if record_size > CALL_BYTES:
                self._announce(claim.task_id)  # Its writer may have died before it did so.
            return RecordLost("the task's record was deleted")
        if attempt > MAX_ENDINGS:
            return RolloutFailed(
                f"its result could not be stored: {MAX_ENDINGS} processes died, froze or failed while they built it; "
                "the logs of the workers and the coordinator have the cause"
            )
        return self._build(claim.envelope, self.pages(claim.task_id), reason, lean=bool(lean), policy_id=policy_id)

    def store(self, task_id: str, ending: RolloutEnding, claim_id: str | None) -> bool:
        """Write a rollout's record. Returns False if an earlier ending stands."""
        record = records.rollout_ending(task_id, ending.result)
        request: dict[str, Any] = {"id": task_id, "claim": claim_id, "terminal": True, "ttl": ending.ttl}
        request |= {"keep_log": "packed" in ending.result, "longest": ending.longest}
        if ending.version_lag is not None:
            request["observations"] = [("version_lag", ending.version_lag)]
        is_large = len(record) > CALL_BYTES
        if is_large:
            request |= {"draft": self._draft(record), "size": len(record)}
        answer = self._connection.call("finish", request, b"" if is_large else record, ending.last_entry)
        if answer == "refused":
            raise ClaimLost
        if is_large:
            self._announce(task_id)
        return bool(answer == "stored")

    def ensure_ending(self, task_id: str) -> bool:
        """Close a task that is past its deadline, and return whether a closed task still waits for its record.

        The coordinator writes that record. If there is no coordinator, this call does.
        """
        answer = self._connection.call("expire_one", {"id": task_id}, binary=True)
        if answer and answer != b"coordinator":
            outcome = self._build_closed(answer[1:], self.pages(task_id))
            if isinstance(outcome, RolloutEnding):
                self.store(task_id, outcome, None)
            else:
                self._tickets.store(task_id, records.ending(task_id, outcome), terminal=True)
        return bool(answer)

    def settle_tokenless(self, ids: Sequence[str]) -> None:
        """Write the records of those aborted rollouts that have no tokens, many in each round trip.

        This only shortens their callers' waits. Each still comes through the queue of ended tasks, one at a time.
        """
        done = 0
        while done < len(ids):
            rows, count = self._connection.call("read_tokenless", {"ids": ids[done : done + BATCH]}, binary=True)
            done += count
            endings = []
            for task_id, *ticket in rows:
                if isinstance(ending := self._build_closed(ticket, ()), RolloutEnding):
                    record = records.rollout_ending(task_id.decode(), ending.result)
                    if len(record) <= CALL_BYTES:
                        endings.append((task_id.decode(), record, ending.last_entry))
            self._connection.run(partial(_finish_each, endings))

    def expand(self, record: records.Record) -> records.Record:
        """Return the record with its result as plain lists, reading the log if the result is packed."""
        if not is_packed(record):
            return record
        task_id, packed = record["task_id"], record["result"]["packed"]
        log = LogReader(packed["n"])
        for entries in self.pages(task_id):
            log.feed(entries)
        if log.unfinished:
            raise RecordLost(f"the tokens of task {task_id} are gone: Redis lost them, or they expired")
        parts = _plain_parts(log, packed, _listed_but_experts if log.counts[EXPERTS.name] > PLAIN_LOGPROBS else _listed)
        result = {name: value for name, value in record["result"].items() if name != "packed"}
        result["samples"] = parts.pop("samples")
        return record | {"result": result | _as_lists(parts)}

    def _build_closed(self, ticket: list[Any], pages: Pages) -> object:
        reason, message, prompt, lean, policy_id = ticket
        envelope = Envelope(json.loads(message), prompt).settled(self._tickets.fleet_mode)
        return self._build(envelope, pages, reason.decode(), lean=bool(lean), policy_id=(policy_id or b"").decode())

    def _build(self, envelope: Envelope, pages: Pages, reason: str | None, *, lean: bool, policy_id: str) -> object:
        try:
            arguments = envelope.arguments()
        except InvalidRequest as error:
            return error
        if reason == "poisoned":
            return RolloutFailed(
                "engines kept dying while they ran this rollout alone; the workers' logs have the cause"
            )
        if refusal := refusal_of(reason or "", envelope):
            return refusal
        if envelope.name != GENERATE:
            return DeadlineExceeded(f"{envelope.name} timed out after {arguments.timeout:g} s and did not take effect")
        return self._build_rollout(envelope, arguments, pages, reason, lean=lean, policy_id=policy_id)

    def _build_rollout(
        self, envelope: Envelope, rollout: Rollout, pages: Pages, reason: str | None, *, lean: bool, policy_id: str
    ) -> RolloutEnding:
        most = LEAN_ITEMS if lean else FOLLOWED_PLAIN_LOGPROBS if STREAM in envelope.headers else PLAIN_LOGPROBS
        log, is_large = LogReader(rollout.n), False
        summary: dict[str, object] = {"samples": rollout.n}
        for entries in pages:
            log.feed(entries)
            if is_large := log.counts.total() - log.counts["token_ids"] > most:
                log.forget_tokens()
                if reason is not None:  # The rest could change nothing, since a sample's first ending stands.
                    break
        else:
            summary |= {"tokens": sum(log.lengths.values()), "versions": sorted(log.versions)}
        unfinished = log.unfinished
        if unfinished and reason is None:
            raise ClaimLost
        last_entry = b""
        if unfinished:
            stop_reason = _STOP_REASONS.get(reason or "")
            last_entry = block(Header("", log.last_commit, (), [(index, "abort", stop_reason) for index in unfinished]))
            log.feed([last_entry])
        summary["finish_reasons"] = sorted({finish_reason for finish_reason, _ in log.endings.values()})
        prompt, outline = rollout.prompt_token_ids, self._outline(envelope.id, rollout, log, policy_id)
        result: dict[str, object] = {"prompt_token_ids": None if lean and len(prompt) > LEAN_ITEMS else prompt}
        result["id"] = rollout.id_in(envelope.id)
        result |= {"packed": outline | {"note": _PACKED_NOTE}} if is_large else _plain_parts(log, outline)
        lag, longest = (None, None) if reason else (log.version_lag, max(log.lengths.values(), default=None))
        ttl = LEAN_TTL if lean and "packed" in result else None
        return RolloutEnding(result, summary, last_entry, lag, ttl, longest)

    def _outline(self, task_id: str, rollout: Rollout, log: LogReader, policy_id: str) -> dict[str, Any]:
        """What a result needs besides its prompt and its log. A packed result holds this in place of its samples."""
        outline: dict[str, Any] = {"n": rollout.n, "prompt_logprobs": rollout.prompt_logprobs is not None}
        outline |= {name: True for name, _ in asked_in(rollout)}
        # An episode's turn is only what its agent got, and an audit asks its question again.
        if rollout.episode or rollout.rescore or not _can_go_on(log):
            return outline
        fields = rollout.seeded(task_id).arguments(Sampling, Routing, Labels)
        fields["continues"] = rollout.continues.model_dump(include={"leg", "mixes_arithmetic"}, exclude_defaults=True)
        if log.lengths:  # The later tokens are drawn in the same compute dtype, whichever worker goes on.
            dtype = self._connection.run(lambda client: client.hget(f"regatta:ticket:{task_id}", "arithmetic"))
            fields["continues"]["arithmetic"] = dtype or None
        # A policy's name may be dropped and used afresh, with the same labels. Its id tells the two apart.
        return outline | {"continuation": fields | {"policy_id": policy_id} if policy_id else fields}

    def _announce(self, task_id: str) -> None:
        """Publish a record for a stock Celery app, which waits for all of it on a channel of the record's name.

        The script does this itself for a record that fits in one call.
        """
        key = records.key(task_id)
        is_awaited = self._connection.run(lambda client: client.pubsub_numsub(key)[0][1])
        if is_awaited and (record := self._tickets.record_bytes(task_id)):
            self._connection.run(lambda client: client.publish(key, record))

    def _draft(self, record: bytes) -> str:
        name = uuid.uuid4().hex
        for offset in range(0, len(record), CALL_BYTES):
            if not self._connection.call(
                "draft", {"name": name, "offset": offset}, record[offset : offset + CALL_BYTES]
            ):
                raise ClaimLost
        return name


def _as_lists(document: object) -> Any:
    return json_pieces.decode(b"".join(json_pieces.encode(document)))


def _finish_each(endings: list[tuple[str, bytes, bytes]], client: Any) -> None:
    pipeline = client.pipeline(transaction=False)
    for task_id, record, last_entry in endings:
        run_script(pipeline, "finish", {"id": task_id, "terminal": True, "in_batch": True}, record, last_entry)
    pipeline.execute()
