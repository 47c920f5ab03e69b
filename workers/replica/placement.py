"""How much more an engine can take, and which of its waiting samples should go back to the queue."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from orchestrator.ledger.fleet import Demand
from orchestrator.ledger.tickets import priority_of
from orchestrator.protocol.state import WorkerReport
from workers.engine import EngineProtocol
from workers.engine.output import SampleKey
from workers.replica.jobs import Jobs

_UNFAIR = 2
"""A policy gives way to another of its priority when it runs this many times as many sequences as the other has."""
_HEADROOM = 1.5
"""A peer must have KV for this many times a sequence's length, so that the sequence does not move again at once."""
_HANDOVER = 0.02
"""Seconds that an engine waits at most for an urgent rollout that its consumer is still claiming."""


class Placement:
    def __init__(self, engine: EngineProtocol, jobs: Jobs) -> None:
        self._engine, self._jobs = engine, jobs
        self._kv_holds: int | None = None
        """The number of sequences that filled the KV pool when others were given back for lack of it."""
        self._steps_with_room: int | None = None
        """While a more urgent rollout is expected, the number of steps that have begun with a free slot."""

    def free_slots(self) -> int:
        stats = self._engine.stats()
        held = stats.running + stats.waiting
        if self._kv_holds is not None and held < self._kv_holds:
            self._kv_holds = None
        if stats.starved or self._jobs.is_blocked or self._kv_holds is not None:
            return 0
        return max(0, self._engine.max_num_seqs - held)

    def crowded(self) -> int | None:
        """Return the least urgent priority of its samples, if they keep the engine from taking others."""
        if self.free_slots() or self._jobs.is_blocked:
            return None
        return max(map(priority_of, self._jobs.counts), default=None)

    def note(self, demand: Demand, crowded: int | None) -> None:
        """Redis gives its `demand` only to a worker that was crowded."""
        if crowded is not None:
            self._steps_with_room = 0 if demand.subqueues and priority_of(demand.subqueues[0]) < crowded else None

    def note_arrival(self) -> None:
        self._steps_with_room = None

    def patience(self) -> float:
        """Return how long the next step should wait for a job. An urgent rollout must not miss a second step."""
        if self._steps_with_room is None or not self.free_slots():
            return 0.0
        self._steps_with_room = None if self._steps_with_room else 1
        return 0.0 if self._steps_with_room else _HANDOVER

    def give_back(self, demand: Demand) -> None:
        """Give back the waiting samples that stand in the way of others, or that a peer can start."""
        if not any(demand) or self.crowded() is None:
            return
        waiting, stats = self._engine.waiting(), self._engine.stats()
        # The others wait only for their turn to compute their prompts.
        num_stuck = len(waiting) if stats.starved else stats.running + stats.waiting - self._engine.max_num_seqs
        if demand.subqueues:
            keys = list(self._outranked(waiting, num_stuck, demand.subqueues))
        else:
            keys = list(self._startable_elsewhere(waiting, num_stuck, demand.peers))
            if keys and stats.starved:
                self._kv_holds = max(stats.running, 1)
        self._jobs.give_back(waiting, keys)

    def _outranked(
        self, waiting: Mapping[SampleKey, int], num_stuck: int, rivals: Sequence[str]
    ) -> Iterator[SampleKey]:
        """Yield enough to free a slot for a rival, and the rest of the last group too, so that it stays together."""
        held, priority = self._jobs.counts, priority_of(rivals[0])
        running = held - Counter(self._jobs[claim_id].subqueue for claim_id, _ in waiting)
        count, last = 0, None
        for key in reversed(list(waiting)):
            if count > num_stuck and key[0] != last:
                return
            job = self._jobs[key[0]]
            is_unfair = any(rival != job.subqueue and _UNFAIR * held[rival] < running[job.subqueue] for rival in rivals)
            if job.rollout.priority > priority or (job.rollout.priority == priority and is_unfair):
                count, last = count + 1, key[0]
                yield key

    def _startable_elsewhere(
        self, waiting: Mapping[SampleKey, int], num_stuck: int, peers: Sequence[tuple[int, WorkerReport]]
    ) -> Iterator[SampleKey]:
        stuck = dict.fromkeys(list(reversed(list(waiting)))[: max(num_stuck, 0)])
        for slots, peer in peers:
            tokens, prompts = _free_tokens(peer), set[str]()
            for key in list(stuck) if peer.dtype == self._engine.dtype else ():
                rollout = self._jobs[key[0]].rollout
                prompt = len(rollout.prompt_token_ids)
                longest = prompt + rollout.max_tokens if rollout.max_tokens else self._engine.max_model_len
                needed = _HEADROOM * (waiting[key] - prompt * (key[0] in prompts)) + (peer.block_size or 0)
                is_first = not (peer.running or peer.waiting or prompts)
                if slots and longest <= (peer.max_model_len or 0) and (is_first or needed <= tokens):
                    slots, tokens = slots - 1, tokens - needed
                    prompts.add(key[0])
                    del stuck[key]
                    yield key


def _free_tokens(worker: WorkerReport) -> float:
    if not worker.kv_blocks_total:
        return math.inf
    return (worker.kv_blocks_total - worker.kv_blocks_used) * (worker.block_size or 1)
