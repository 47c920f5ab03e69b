"""A trainer that sends a third policy's weights over a process group, and breaks many of its transfers on purpose."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count, cycle

import httpx
import psutil

from orchestrator.protocol import operations
from tests.chaos.orders import PATIENCE, Orders
from tests.collective.trainer import ENDED, GROUP, GroupTrainer, Rank
from tests.stack import free_port

POLICY = "grouped"
WHOLE = ("whole", "whole, with an end")
KINDS = ("ended early", *WHOLE, *WHOLE, "died in mid-broadcast", *WHOLE, "ended early", *WHOLE, "too short")
"""Few of them end the group, because the next join has to import PyTorch."""


@dataclass
class Transfers:
    checksums: dict = field(default_factory=dict)
    """Each model's, from an update by path."""
    sent: dict = field(default_factory=dict)
    """By label, the transfer's kind and its model."""
    confirmed: set = field(default_factory=set)
    """The labels that a reply said were served."""
    left_behind: list = field(default_factory=list)

    @property
    def has_both_kinds(self):
        return bool(self.confirmed) and any(kind == "died in mid-broadcast" for kind, _ in self.sent.values())


class Broadcaster:
    def __init__(self, stack, api_url, python, models, seed):
        self.notes, self._models, self._chance = Transfers(), models[:2], random.Random(seed)
        self._orders = Orders(stack.client, api_url, self._chance)
        self._trainer = GroupTrainer(Rank(python), httpx.Client(base_url=api_url, timeout=PATIENCE, trust_env=False))
        self._trainer.http.params = {"policy": POLICY}
        self._stopping = threading.Event()
        self.running = ThreadPoolExecutor(1).submit(self._run)

    def stop(self):
        self._stopping.set()
        try:
            self.running.result()
        finally:
            self._trainer.rank.close()

    def _run(self):
        self._orders.take_over(POLICY)  # The default policy's take-overs then leave it alone.
        for model in self._models:
            update = self._orders.give(operations.UPDATE_WEIGHTS, policy=POLICY, model_path=str(model))
            self.notes.checksums[model] = update["checksum"]
        is_joined, kinds = False, cycle(KINDS)
        for label in map("transfer-{}".format, count()):
            if self._stopping.wait(self._chance.uniform(0.2, 1.5)):
                return
            was_joined, is_joined = is_joined, False
            with suppress(httpx.TransportError):  # The API has been killed, and its receiver with it.
                is_joined = self._send(label, next(kinds)) if was_joined else self._join()

    def _join(self):
        trainer, port = self._trainer, free_port()
        trainer.rank("leave")
        body = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": 2}
        body |= {"group_name": GROUP, "backend": "gloo"}
        return self._during("/init_weights_update_group", body, "join", port, GROUP)

    def _during(self, path, body, *work, **options):
        """Returns whether it succeeded. While the fleet is away and the rank still waits, the call is repeated.

        A rank is replaced if it has died, or waits in vain after a refusal.
        """
        trainer = self._trainer
        working = trainer.pool.submit(trainer.rank, *work, **options)
        try:
            while True:
                with suppress(httpx.ConnectError):
                    if (reply := self._post(path, **body)).status_code != 503:
                        return reply.is_success
                if wait([working], timeout=1).done or self._stopping.is_set():
                    return False
        finally:
            if not wait([working], timeout=5).done or working.result() == ENDED:
                trainer.rank.close()
                trainer.rank = Rank(trainer.rank.process.args[0])

    def _post(self, path, **body):
        reply = self._trainer.post(path, **body)
        assert reply.status_code != 500, reply.text
        if reply.is_success and (label := reply.json().get("weight_version")):
            self.notes.confirmed.add(label)
        return reply

    def _send(self, label, kind):
        """Returns whether the group can go on."""
        trainer, model = self._trainer, self._chance.choice(self._models)
        names = trainer.load(model)
        cut = self._chance.randrange(1, len(names) - 1)
        self.notes.sent[label] = kind, model

        def bucket(some, *work, **options):
            body = trainer.announcing(some, weight_version=label)
            return self._during("/update_weights_from_distributed", body, *work or ("send", some, GROUP), **options)

        goes_on = (kind == "whole" or self._post("/begin_weight_update").is_success) and bucket(names[:cut])
        if goes_on and kind == "died in mid-broadcast":
            goes_on = bucket(names[cut:], "send_and_die", names[cut:-1], GROUP)
        elif goes_on and kind != "ended early":
            goes_on = bucket(names[cut:], halved=kind == "too short")
        # Like TRL, this trainer ends a transfer whatever has happened to it.
        return (kind == "whole" or self._post("/end_weight_update").is_success or kind == "ended early") and goes_on


def transfer_problems(transfers, writes):
    results = (record["result"] for _, record in writes if record["status"] == "SUCCESS")
    made = {one["version"]: one["checksum"] for one in results if one.get("policy") == POLICY and "checksum" in one}
    for label, (kind, model) in transfers.sent.items():
        if kind not in WHOLE and (label in made or label in transfers.confirmed):
            yield f"{label} ({kind}) was broken, and yet became a version"
        elif label in made and made[label] != transfers.checksums[model]:
            yield f"{label} has other weights than were sent"
        elif label in transfers.confirmed and label not in made:
            yield f"{label} was confirmed, and is no version"
    yield from (f"a transfer left {what} behind" for what in transfers.left_behind)


def leftovers(stack):
    children = {child for process in stack.processes for child in process.children()}
    receivers = [one for one in psutil.process_iter(["cmdline"]) if one in children and "rank.py" in str(one.info)]
    return [*map(str, receivers), *map(str, stack.data_dir.glob("store/uploads/*.open/model.safetensors"))]
