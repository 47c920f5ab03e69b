"""The fleet in Redis: its leader, its state and its workers. lua/fleet.lua holds the transitions."""

import json
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Literal, NamedTuple

from more_itertools import constrained_batches

from orchestrator.checkpoints.hub import BASE_FILES
from orchestrator.errors import DeadlineExceeded, Unavailable
from orchestrator.ledger import formats
from orchestrator.ledger.backlog import ArchiveState, archive_state
from orchestrator.ledger.connection import CALL_BYTES, FORMAT, RETRY_INTERVAL, Connection, as_hash, explain_refusal
from orchestrator.ledger.script import DEFAULT_LIMITS
from orchestrator.ledger.tickets import Claim, ClaimLost
from orchestrator.protocol.policies import DEFAULT
from orchestrator.protocol.rollouts import LogprobsMode
from orchestrator.protocol.state import FleetState, ModelInfo, Stamp, WorkerReport

WAKE = "regatta:wake"
WAKE_ARCHIVER = "regatta:wake:archiver"
ACKS = "regatta:acks"
_CONFIG = "regatta:config"
_FILES = "regatta:files"
_RENEWAL_TIME = 1.0
_WRITE_COST = 2048
"""Saving an entry takes Redis about as long as receiving this many bytes."""


class Write(NamedTuple):
    """One entry for a rollout's log."""

    task_id: str
    claim_id: str
    log_index: int
    entry: bytes
    masks: tuple[int, int] | None = None
    """How many ids of sampling masks the log had room for when it was read, and how many the entry adds."""

    def script_fields(self) -> tuple[object, ...]:
        return (*self[:3], self.masks) if self.masks else self[:3]


class GivenBack(NamedTuple):
    """Samples that a worker leaves to others."""

    task_id: str
    claim_id: str
    samples: list[int]
    is_blank: bool
    """Whether none of them has a token."""


class Demand(NamedTuple):
    """What else wants the samples that wait on a worker, or their slots."""

    subqueues: Sequence[str] = ()
    """The names of the most urgent subqueues."""
    peers: Sequence[tuple[int, WorkerReport]] = ()
    """If no rollout is queued, a few workers with their numbers of free slots."""


class Synced(NamedTuple):
    """Redis's reply to a worker's sync. The status is `stateless` while Redis holds no fleet state."""

    status: Literal["synced", "stateless", "fenced"]
    state: FleetState | None = None
    """The fleet state, or `None` if the worker has it already."""
    lost: Sequence[str] = ()
    """The ids of the claims that were taken from this worker."""
    num_continued: int = 0
    """During a `wait` pause, the number of requeued rollouts that still need a worker. Otherwise it is 0."""
    lease: float = 0.0
    is_full: bool = False
    """Whether Redis is at its `maxmemory`, so that the worker must draw no more tokens for now."""
    demand: Demand = Demand()


class FleetView(NamedTuple):
    """What an operation reads while it waits for the workers."""

    state: FleetState
    workers: list[WorkerReport]
    overdue: bool
    """Whether the operation's deadline has passed."""

    @property
    def ready_workers(self) -> list[WorkerReport]:
        return [worker for worker in self.workers if worker.state != "starting"]


@dataclass(frozen=True)
class Snapshot:
    """The whole fleet at one instant."""

    state: FleetState | None
    model: ModelInfo | None
    rollout_timeout: float
    has_leader: bool
    workers: list[WorkerReport]
    queued: int
    queued_operations: int
    counters: dict[str, int]
    """Totals over all workers, including those that have left."""
    metrics: dict[str, str]
    archive: ArchiveState
    write_refusal: str | None = None
    """Why Redis refuses writes, if it does."""
    begun: int | None = None
    """At a policy's address, how many of its rollouts the workers have taken. Their reports count every policy's."""

    @property
    def max_model_len(self) -> int | None:
        """The longest sequence that every worker can hold."""
        limits = [worker.max_model_len for worker in self.workers if worker.max_model_len]
        return min(limits, default=self.model.max_positions if self.model else None)

    @property
    def logprobs_mode(self) -> LogprobsMode | None:
        return self.model.logprobs_mode if self.model else None

    def started(self) -> tuple[FleetState, ModelInfo]:
        """Return the state and the model, or raise `Unavailable` if no coordinator has announced them yet."""
        if self.state is None or self.model is None:
            raise Unavailable.not_started()
        return self.state, self.model

    def problem(self) -> str | None:
        if self.write_refusal:  # This comes first, because it makes leases expire too.
            return self.write_refusal
        if not self.has_leader or self.state is None:
            return "no coordinator is running"
        if all(worker.state == "starting" for worker in self.workers):
            return "no engine has loaded the model yet" if self.workers else "no engine is alive"
        return None


def _stamp_text(stamp: Stamp | None) -> str:
    return f"{stamp[0]}.{stamp[1]}" if stamp else ""


def _reports(texts: list[str]) -> list[WorkerReport]:
    return sorted((WorkerReport.model_validate_json(text) for text in texts), key=lambda report: report.id)


def _lane_fields(state: FleetState) -> dict[str, str]:
    """Return what the script needs to know of the lanes. lua/lanes.lua describes the fields."""
    fields = {f"line\n{lane.id}": "" for lane in state.lanes}
    if temporary := state.temporary_pin:
        fields |= {f"line\n{temporary.id}": "", f"policy\n{temporary.policy_name}": temporary.id}
    # Where a label names several lanes, the later entry wins: a pin over the served version, and that over a held one.
    for one in state.implicit_pins:
        fields[f"line\n{one.id}"] = ""
        fields |= {f"pin\n{one.policy_id}\n{run}\n{one.version.label}": one.id for run in (one.version.run, "")}
    fields |= {f"line\n{one.id}": "held" for one in state.held}
    fields |= {f"admits\n{policy_id}": admits for policy_id, admits in state.held_policies().items()}
    for name, policy in state.policies.items():
        if name != DEFAULT:
            fields[f"policy\n{name}"] = policy.id
        for pin in policy.pins:
            for run in (pin.version.run,) if pin.superseded else (pin.version.run, ""):
                fields[f"pin\n{policy.id}\n{run}\n{pin.version.label}"] = pin.id
    return fields


class Fleet:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._led_at: int | None = None

    def snapshot(self) -> Snapshot:
        """After a stall of Redis, leases look expired until their renewals are served. This then waits for those."""
        while True:
            *fleet, backlog = self._connection.call("status", {"database": self._connection.database})
            state, config, leader, texts, expired, queued, operations, metrics, refusal = fleet
            if (leader and not expired) or time.monotonic() > self._connection.stalled_at + _RENEWAL_TIME:
                break
            time.sleep(RETRY_INTERVAL)
        config, metrics, reports = as_hash(config), as_hash(metrics), _reports(texts)
        formats.refuse_newer(int(config.get("format", FORMAT)))
        counters = Counter({name[8:]: int(count) for name, count in metrics.items() if name.startswith("retired|")})
        for report in reports:
            counters.update(report.counters)
        return Snapshot(
            state=FleetState.model_validate_json(state) if state else None,
            model=ModelInfo.model_validate_json(config["model"]) if config else None,
            rollout_timeout=float(config.get("rollout_timeout", 0)),
            has_leader=bool(leader),
            workers=[report for report in reports if report.id not in expired],
            queued=queued,
            queued_operations=operations,
            counters=counters,
            metrics=metrics,
            archive=archive_state(int(config.get("archive_bytes", DEFAULT_LIMITS["archive_bytes"])), *backlog),
            write_refusal=refusal and explain_refusal(refusal),
        )

    def state(self) -> FleetState | None:
        text = self._connection.run(lambda client: client.hget("regatta:state", "json"))
        return FleetState.model_validate_json(text) if text else None

    def sync(
        self,
        report: WorkerReport,
        *,
        known: Stamp | None,
        join: bool,
        writes: Sequence[Write] = (),
        given_back: Sequence[GivenBack] = (),
        room: int = 0,
        crowded: int | None = None,
        isolated: str | None = None,
        announce: bool = False,
    ) -> Synced:
        """Renew a worker's lease, store its report and its new tokens, and return what has changed for it.

        `room` is its number of free slots. If it has none, `crowded` is the least urgent priority of its samples.
        `isolated` is the task id of the rollout that it is running alone. `announce` wakes the operations that wait
        for workers.
        """
        request: dict[str, Any] = {"worker": report.id, "stamp": _stamp_text(known), "join": join, "isolated": isolated}
        request |= {"room": room or None, "crowded": crowded, "given_back": given_back}
        request["unloaded"] = json.dumps(report.unloaded) if report.unloaded else None
        calls = constrained_batches(writes, CALL_BYTES, get_len=lambda one: len(one.entry) + _WRITE_COST, strict=False)
        *earlier, last = calls if writes else [writes]
        lost_earlier = [claim_id for group in earlier for claim_id in self._save(group)]
        request |= {"announce": announce, "writes": [write.script_fields() for write in last]}
        entries = (write.entry for write in last)
        status, *reply = self._connection.call("sync", request, report.model_dump_json(), *entries)
        if status == "fenced":
            return Synced(status)
        text, lost, num_continued, lease, is_full, (subqueues, peers) = reply
        state = FleetState.model_validate_json(text) if text else None
        demand = Demand(subqueues, [(slots, WorkerReport.model_validate_json(peer)) for slots, peer in peers])
        return Synced(status, state, lost_earlier + lost, num_continued, float(lease), bool(is_full), demand)

    def _save(self, writes: Sequence[Write]) -> list[str]:
        request = {"writes": [write.script_fields() for write in writes]}
        lost: list[str] = self._connection.call("save", request, *(write.entry for write in writes))
        return lost

    def hurry_archiver(self) -> None:
        """Have the archiver begin a pass now, because a reader waits for the backlog."""
        self._connection.run(lambda client: client.publish(WAKE_ARCHIVER, ""))

    def renew(self, worker: str) -> None:
        self._connection.call("renew", {"worker": worker})

    def evict(self, worker: str, *, crashed: bool) -> None:
        """Fence a worker and requeue its rollouts. If it `crashed`, their crash counts go up."""
        self._connection.call("evict", {"worker": worker, "crashed": crashed})

    def lead(self, term: str, lease: float, interval: float) -> tuple[Literal["taken", "kept", "standby"], list[str]]:
        """Take or renew the leadership, every `interval` seconds. Return the role, and the silent workers it fenced."""
        server = str(self._connection.run(lambda client: client.info("server")).get("run_id"))
        request = {"term": term, "lease": lease, "server": server, "interval": interval, "last": self._led_at}
        role, self._led_at, fenced = self._connection.call("lead", request)
        return role, fenced

    def release_leadership(self, term: str) -> None:
        self._connection.call("release_leadership", {"term": term})

    def configure(self, model: ModelInfo, limits: dict[str, float], files: dict[str, str]) -> None:
        formats.upgrade(self._connection)
        fields: dict[str, Any] = {"format": FORMAT, "model": model.model_dump_json(), "name": model.name, **limits}
        self._connection.write(
            ("DEL", _FILES), ("HSET", _FILES, *chain(*files.items())), ("HSET", _CONFIG, *chain(*fields.items()))
        )

    def awaits_upgrade(self) -> bool:
        """Whether an earlier release led last. The model's tokenizer files have not been normalised then."""
        return formats.stored_format(self._connection) < FORMAT

    def copy_base(self, folder: Path) -> None:
        """Write the model's configuration, tokenizer and chat template into a folder."""
        if self.awaits_upgrade() or not (files := self._connection.run(lambda client: client.hgetall(_FILES))):
            raise Unavailable.not_started()
        for name in files.keys() & BASE_FILES:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(files[name], "utf-8")

    def write_state(
        self,
        state: FleetState,
        *,
        expected: Stamp | None,
        term: str,
        claim: Claim | None = None,
        effect: dict[str, Any] | None = None,
        left_out: Sequence[str] = (),
    ) -> list[str]:
        """Replace the state. `effect` marks this as the write by which the claimed operation takes effect.

        If any of the lanes that are `left_out` of it are in use, this writes nothing, and returns those.
        """
        request: dict[str, Any] = {"term": term, "stamp": _stamp_text(state.stamp), "expected": _stamp_text(expected)}
        request |= {"admits": state.admits, "lanes": _lane_fields(state), **(claim.script_fields() if claim else {})}
        request["left_out"] = left_out
        if effect is not None:
            request["effect"] = json.dumps(effect)
        answer = self._connection.call("write_state", request, state.model_dump_json())
        if isinstance(answer, list):
            return answer
        if answer == "overdue":
            raise DeadlineExceeded("the operation timed out and did not take effect")
        if answer != "written":
            raise ClaimLost
        return []

    def hold(self, lane: str, holder: str, seconds: int) -> bool:
        """Keep a lane in use for that long, or with 0 no longer. Return whether the lane is still to be had."""
        return bool(self._connection.call("hold", {"lane": lane, "holder": holder, "ttl": seconds}))

    def in_use(self, lanes: Sequence[str]) -> list[str]:
        """Return those of the lanes that have an open rollout or a hold."""
        return self._connection.call("lanes_in_use", {"lanes": lanes}) if lanes else []

    def count_open(self, state: FleetState) -> Counter[str]:
        """Return the number of open rollouts of each policy, by its id."""
        total, by_lane = self._connection.run(
            lambda client: client.pipeline().zcard("regatta:open").hgetall("regatta:open_by_line").execute()
        )
        policy_ids = {pin.id: policy.id for policy in state.policies.values() for pin in policy.pins}
        policy_ids |= {pin.id: pin.policy_id for pin in state.implicit_pins}
        counts = Counter({DEFAULT: total - sum(map(int, by_lane.values()))})
        for lane, count in by_lane.items():
            counts[policy_ids.get(lane, lane)] += int(count)
        return counts

    def view(self, claim: Claim) -> FleetView:
        is_held, state, texts, is_overdue = self._connection.call("view", claim.script_fields())
        if not is_held or state is None:
            raise ClaimLost
        return FleetView(FleetState.model_validate_json(state), _reports(texts), bool(is_overdue))
