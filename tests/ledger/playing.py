"""Lets a test play the part of a worker."""

from orchestrator.ledger.envelope import Envelope
from orchestrator.ledger.fleet import Write
from orchestrator.ledger.tickets import accepted_list
from orchestrator.protocol import operations
from orchestrator.protocol.state import WorkerReport
from tests.engine.chunks import Chunk
from tests.logs import encode_chunks

LISTS = [accepted_list(operations.CONTINUED), accepted_list(operations.ROLLOUTS)]


def sync(stack, worker, *writes, join=False, **options):
    return stack.client.fleet.sync(WorkerReport(id=worker, pid=1), known=None, join=join, writes=writes, **options)


def take(stack, worker, **options):
    """Claim the next rollout. A message that the coordinator took for lost and sent again is skipped, as workers do."""
    sync(stack, worker, join=True)
    claim = "dropped"
    while claim == "dropped":
        _, message = stack.redis.brpop(LISTS, 30)
        claim = stack.client.tickets.claim(Envelope.open(message), worker, **options)
    return claim


def entry(claim, index, finish_reason=None):
    chunk = Chunk(0, [index], [-1.0], [], "0", 0, finish_reason=finish_reason)
    return Write(claim.task_id, claim.claim_id, index, encode_chunks([chunk]))
