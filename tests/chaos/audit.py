"""Audits the fleet again and again while a chaos run lasts, and once more at its end."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

from orchestrator.protocol.operations import AUDIT
from tests.chaos.orders import Orders

EVERY = 3.0
"""Seconds between two audits."""


class Auditor:
    def __init__(self, client, api_url, seed):
        self._orders, self._results = Orders(client, api_url, random.Random(f"{seed} audits")), []
        self._stopping = threading.Event()
        self._loop = ThreadPoolExecutor(1).submit(self._repeat)

    def stop(self):
        self._stopping.set()

    def finish(self):
        """Every audit's result. The last one is of the whole archive, so the fleet must be at rest."""
        self._loop.result()
        return [*self._results, self._orders.give(AUDIT, last=100_000)]

    def _repeat(self):
        while not self._stopping.wait(EVERY):
            self._results.append(self._orders.give(AUDIT, last=8, patience=2))


def questions_of(stack, kept):
    """The ids of the audits' own rollouts, which are the only ones that do not belong in the archive."""
    writes = (write for write in stack.redis_writes() if write[:2] == [b"ZADD", b"regatta:open"])
    return {write[-1].decode() for write in writes} - kept.accepted


def audit_problems(audits):
    for result in audits:
        # A fault may also kill every engine that takes one of an audit's rollouts.
        faults = () if result is audits[-1] else ("paused", "asleep", "no_worker", "busy", "refused", "score_failed")
        if result["worst"]:
            yield f"an audit found a difference: {result['worst']}"
        for skipped in result["skipped"]:
            if skipped["reason"] not in ("not_kept", "stale_kv", *faults):
                yield f"an audit skipped tokens: {skipped}"
    if not audits[-1]["checked"]["tokens"]:
        yield f"the last audit checked nothing: {audits[-1]}"
