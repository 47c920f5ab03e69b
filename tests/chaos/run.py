"""Runs a fleet of three workers and a trainer, and at random kills and freezes its processes and fills its Redis."""

import json
import random
import re
import signal
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

import psutil

from orchestrator.protocol.columns import BASIC
from tests.chaos.archive import Kept, read_archive
from tests.chaos.audit import Auditor, questions_of
from tests.chaos.orders import PATIENCE
from tests.chaos.placement import count_parts, redraw
from tests.chaos.stock_sender import lost_tasks
from tests.chaos.trainer import Notes, Trainer
from tests.chaos.transfers import Broadcaster, Transfers, leftovers
from tests.logs import samples_in
from tests.stack import Stack, free_port, until
from tests.tiny import write_tiny_adapter, write_tiny_model

LEASE = 2
TARGETS = ("engine", "rank", "consumer", "coordinator", "api", "redis", "trainer")
FAULTS = [*((target, kind) for target in TARGETS for kind in ("kill", "freeze")), ("redis", "fill")]
_EXIT = re.compile(r"the engine of worker \S+ (?!was killed by signal 9)")


@dataclass
class History:
    notes: Notes
    writes: list
    """(task id, record) for each write to a result record, from Redis's append-only file."""
    draws: list
    """(prompt, sample, position, version, when its step began) for each token that any engine drew."""
    faults: Counter
    tracebacks: list
    archive: Kept
    audits: list
    questions: set
    """The ids of the audits' own rollouts."""
    redrawn: dict
    """By prompt and sample, the ids and log-probabilities that one engine draws for a whole group."""
    transfers: Transfers


class Saboteur:
    """Each process has one fault at a time, but the faults of different processes overlap."""

    def __init__(self, stack, workers, plant, torch_python):
        self._stack, self._port = stack, free_port()
        self._api_flags = {"collective_python": torch_python, "collective_timeout": 30} if torch_python else {}
        self._worker_flags = {"engine": "tests.chaos.engine:RecordingEngine", "max_num_seqs": 6, "num_kv_blocks": 40}
        self._worker_flags |= {"env": {"PLANT": plant or ""}, "threads": 2}  # With one, no steps overlap.
        self._starters = {"redis": self._start_redis, "api": self._start_api}
        self._starters["coordinator"] = lambda: stack.start_coordinator(lease=LEASE)
        self._starters |= {f"worker {index}": self._start_worker for index in range(workers)}
        self._starters["worker 0"] = partial(self._start_worker, tensor_parallel_size=2)
        self._running = {name: start() for name, start in self._starters.items() if name != "redis"}
        self._running["redis"] = stack.redis_server
        self._pool, self._last = ThreadPoolExecutor(len(self._running) + 1), {}
        self.api_url = f"http://127.0.0.1:{self._port}"

    def start_side_trainer(self):
        stack = self._stack
        arguments = (stack.redis_url, self.api_url, stack.folder, len(stack.processes))
        self._running["trainer"] = trainer = stack.start_module("tests.chaos.side_trainer", *arguments)
        # Two take-overs that were sent at once could be accepted in either order.
        until(lambda: "has begun" in trainer.log() or trainer.poll() is not None, timeout=PATIENCE, interval=0.2)

    def stop_side_trainer(self):
        trainer = self._running["trainer"]
        assert trainer.poll() is None, f"the trainer exited by itself:\n{trainer.log()}"
        trainer.destroy()

    def strike(self, target, kind, worker, seconds):
        name = f"worker {worker}" if target in ("engine", "consumer") else target
        name = "worker 0" if target == "rank" else name
        if name in self._last:
            self._last[name].result()
        self._last[name] = self._pool.submit(self._fault, name, target, kind, seconds)

    def settle(self):
        for fault in self._last.values():
            fault.result()

    def _fault(self, name, target, kind, seconds):
        process = self._running[name]
        assert process.poll() is None, f"{name} exited by itself:\n{process.log()}"
        if kind == "fill":
            self._stack.redis.config_set("maxmemory", 1)
            time.sleep(seconds)
            self._stack.redis.config_set("maxmemory", 0)
            return
        if target == "trainer":
            self._replace_trainer(process, kind, seconds)
            return
        victim = until(lambda: self._serving_engine(process)) if target in ("engine", "rank") else process
        with suppress(psutil.NoSuchProcess):
            victim = (victim.children() or [victim])[-1] if target == "rank" else victim
            victim.send_signal(signal.SIGSTOP if kind == "freeze" else signal.SIGKILL)
            time.sleep(seconds if kind == "freeze" else seconds / 3)
            if kind == "freeze":
                victim.send_signal(signal.SIGCONT)
            elif target not in ("engine", "rank"):  # A consumer restarts its own.
                process.wait()
                self._running[name] = self._starters[name]()

    def _replace_trainer(self, process, kind, seconds):
        """A frozen trainer is taken for dead too. It wakes after its successor has taken over."""
        process.send_signal(signal.SIGSTOP if kind == "freeze" else signal.SIGKILL)
        time.sleep(seconds / 3)
        self.start_side_trainer()
        process.send_signal(signal.SIGCONT)
        process.wait(PATIENCE)

    def _serving_engine(self, consumer):
        """A consumer rightly gives up on an engine that dies at every start."""
        serving = [worker["pid"] for worker in self._stack.client.status()["workers"] if worker["state"] != "starting"]
        return next((child for child in consumer.children() if child.pid in serving), None)

    def _start_redis(self):
        self._stack.start_redis()
        return self._stack.redis_server

    def _start_api(self):
        return self._stack.start_role("api", port=self._port, **self._api_flags)

    def _start_worker(self, **flags):
        worker = self._stack.start_worker(**self._worker_flags, **flags)
        self._stack.steer("slow", workers=[worker])
        return worker


def run_chaos(
    folder, faults, seed, model_type="llama", workers=3, plant=None, progress=lambda _: None, torch_python=None
):
    """The seed fixes the faults and the trainer's requests, though not how they interleave.

    With `torch_python`, another trainer sends weights over a process group.
    """
    chance, struck = random.Random(seed), Counter()
    models = [write_tiny_model(folder / f"model-{number}", seed=number, model_type=model_type) for number in range(5)]
    adapters = [write_tiny_adapter(folder / f"adapter-{rank}", models[0], rank, rank) for rank in range(1, 5)]
    with Stack(folder, models[0]) as stack:
        saboteur = Saboteur(stack, workers, plant, torch_python)
        stack.await_workers(workers)
        trainer = Trainer(stack.client, saboteur.api_url, model_type, models, adapters, folder, seed)
        counts, auditor = trainer.notes.counts, Auditor(stack.client, saboteur.api_url, seed)
        broadcaster = torch_python and Broadcaster(stack, saboteur.api_url, torch_python, models, seed)
        transfers = broadcaster.notes if broadcaster else Transfers()
        try:
            saboteur.start_side_trainer()
            deck = []
            for number in takewhile(lambda _: not trainer.has_failed, range(faults)):
                time.sleep(chance.uniform(0.3, 2.5))
                deck = deck or chance.sample(FAULTS, len(FAULTS))
                target, kind = deck.pop()
                saboteur.strike(target, kind, chance.randrange(workers), chance.uniform(0.1, 2 * LEASE))
                struck[f"{kind} {target}"] += 1
                progress(f"{number + 1}/{faults} {kind} {target}; {counts['updates']} updates so far")
        finally:
            saboteur.settle()
            updates = counts["updates"]
            with suppress(AssertionError):  # `stop` has the better message.
                until(lambda: counts["updates"] > updates + 3 or trainer.has_failed)
            if broadcaster:
                with suppress(AssertionError):
                    until(lambda: transfers.has_both_kinds or broadcaster.running.done(), timeout=PATIENCE)
                broadcaster.stop()
            auditor.stop()
            saboteur.stop_side_trainer()
            trainer.stop()
        audits = auditor.finish()
        with suppress(AssertionError):  # The checker names what is left.
            until(lambda: _is_at_rest(stack, trainer.notes.stock), timeout=60, interval=0.2)
        with suppress(AssertionError):
            until(lambda: not leftovers(stack), timeout=30)
        transfers.left_behind = leftovers(stack)
        archive = read_archive(stack)
        questions = questions_of(stack, archive)
        tracebacks = [process.log_path.name for process in stack.processes if _has_crashed(process.log(), struck)]
    counts.update(count_parts(stack))
    writes = _record_writes(stack)
    redrawn = redraw(models[0], trainer.notes, writes)
    draws = _draws(folder)
    return History(trainer.notes, writes, draws, struck, tracebacks, archive, audits, questions, redrawn, transfers)


def _has_crashed(log, struck):
    """An engine rightly exits when one of its ranks is killed."""
    excused = min(log.count("has died, so the engine ends"), struck["kill rank"])
    return "Traceback" in log or len(_EXIT.findall(log)) > excused


def _is_at_rest(stack, stock):
    # A stock app's task has no ticket until it is accepted.
    waiting = lost_tasks(stock, lambda task_id: (stack.client.tickets.record(task_id) or {}).get("status"))
    return not (any(waiting) or stack.redis.keys("regatta:ticket:*"))


def _record_writes(stack):
    """A large record is renamed from a draft, and a packed one gets its samples from the log."""
    drafts, logs, writes = defaultdict(dict), defaultdict(list), []
    for name, *arguments in stack.redis_writes():
        text = None
        match name.upper(), arguments:
            case b"SETRANGE", [key, offset, piece]:
                drafts[key][offset] = piece
            case b"RPUSH", [key, *entries] if key.startswith(b"regatta:log:"):
                logs[key.decode().removeprefix("regatta:log:")] += entries
            case b"RENAME", [draft, key]:
                text = b"".join(drafts.pop(draft).values())
            case b"SET", [key, text, *_]:
                pass
        if text and key.startswith(b"celery-task-meta-"):
            record = json.loads(text)
            for sample in (record["result"] or {}).get("samples", ()):
                del sample["top_logprobs"]  # They would take gigabytes.
            writes.append((key.decode().removeprefix("celery-task-meta-"), record))
    for task_id, record in writes:
        if packed := (record["result"] or {}).get("packed"):
            asked = packed.keys() & {"routed_experts"}
            record["result"]["samples"] = samples_in(logs[task_id], packed["n"], {*BASIC, *asked}, asked)
    return writes


def _draws(folder):
    lines = (line for path in folder.glob("draws-*") for line in path.read_text().splitlines(keepends=True))
    return [row for line in lines if line.endswith("\n") for row in json.loads(line)]
