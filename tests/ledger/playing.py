"""Lets a test play the part of a worker."""

import json

from orchestrator.ledger.envelope import Envelope
from orchestrator.ledger.fleet import Write
from orchestrator.protocol import operations
from orchestrator.protocol.state import WorkerReport
from tests.engine.chunks import Chunk
from tests.logs import encode_chunks
from tests.stack import until

QUEUES = [operations.CONTINUED, operations.ROLLOUTS]


def sync(stack, worker, *writes, join=False, **options):
    return stack.client.fleet.sync(WorkerReport(id=worker, pid=1), known=None, join=join, writes=writes, **options)


def pop(stack, worker, held=None):
    """Return the next rollout's message, if there is one."""
    return stack.client.tickets.pop(worker, QUEUES, held or {})


def take(stack, worker, held=None, **options):
    """Claim the next rollout."""
    sync(stack, worker, join=True, room=options.get("room", 0))
    claim = "dropped"
    while claim == "dropped":
        claim = stack.client.tickets.claim(Envelope.open(until(lambda: pop(stack, worker, held))), worker, **options)
    return claim


def holders(stack, task_id):
    """Return the workers that have parts of a rollout, by claim id."""
    parts = json.loads(stack.redis.hget(f"regatta:ticket:{task_id}", "parts") or "{}")
    return {claim_id: part["holder"] for claim_id, part in parts.items()}


def entry(claim, index, finish_reason=None):
    chunk = Chunk(0, [index], [-1.0], [], "0", 0, finish_reason=finish_reason)
    return Write(claim.task_id, claim.claim_id, index, encode_chunks([chunk]))
