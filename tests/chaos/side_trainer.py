"""The trainer of a second policy, in a process of its own so that it can be killed. It takes over whenever it starts.

One that was frozen meanwhile must have its next order refused, and then exits.
"""

import random
import sys
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

from orchestrator import Client
from orchestrator.errors import Conflict
from orchestrator.protocol import operations
from tests.chaos.orders import Orders, VersionNotes, named

SIDE = "side"


def train(orders, folder, chance):
    notes, taken = VersionNotes(folder), orders.take_over(SIDE)
    run, served = taken["run"], (taken["version"], taken["version_run"])
    print(f"run {run} has begun", flush=True)
    full = notes.read(SIDE, "weights")[named(*served)][0]
    for label in map(str, count(1)):
        time.sleep(chance.uniform(0.3, 2))
        mode = chance.choice([None, None, "keep", "keep", "wait", "abort"])
        if mode:
            assert orders.give(operations.PAUSE, policy=SIDE, mode=mode)["paused"]
        adapter = chance.choice(sorted(folder.glob("adapter-*"))) if chance.random() < 0.75 else None
        full = full if adapter else chance.choice(sorted(folder.glob("model-*")))
        notes.intend(SIDE, label, run, full, adapter)
        update = orders.give(operations.UPDATE_WEIGHTS, policy=SIDE, model_path=str(adapter or full), version=label)
        assert (update["version"], update["run"], update["previous_version"]) == (label, run, served[0]), update
        notes.replaced(SIDE, *served)
        served = label, run
        if mode:
            orders.give(operations.RESUME, policy=SIDE)


if __name__ == "__main__":
    redis_url, api_url, folder, seed = sys.argv[1:]
    with Client(redis_url) as client, suppress(Conflict):
        train(Orders(client, api_url, random.Random(seed)), Path(folder), random.Random(seed))
    print("an order was refused", flush=True)
