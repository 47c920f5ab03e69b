"""How busy the fleet is, counted as if it were one engine. Trainers set their concurrency by it."""

from typing import NamedTuple, Self

from orchestrator.ledger.fleet import Snapshot
from orchestrator.protocol.state import WorkerReport


def share_in_use(worker: WorkerReport) -> float:
    """A worker is full once either its slots or its KV blocks are."""
    slots = (worker.running + worker.waiting) / worker.max_num_seqs if worker.max_num_seqs else 0.0
    return max(slots, worker.kv_blocks_used / worker.kv_blocks_total if worker.kv_blocks_total else 0.0)


class Load(NamedTuple):
    running: int
    waiting: int
    """Sequences that wait on a worker, and rollouts that wait for one."""
    kv_tokens_used: int
    kv_tokens: int

    @classmethod
    def of(cls, fleet: Snapshot) -> Self:
        workers = fleet.workers
        taken = sum(worker.running for worker in workers), sum(worker.waiting for worker in workers)
        running, waiting = taken if fleet.begun is None else (fleet.begun, 0)
        return cls(
            running,
            waiting + fleet.queued,
            sum(worker.kv_blocks_used * (worker.block_size or 0) for worker in workers),
            sum(worker.kv_blocks_total * (worker.block_size or 0) for worker in workers),
        )

    @property
    def kv_usage(self) -> float:
        return self.kv_tokens_used / self.kv_tokens if self.kv_tokens else 0.0
