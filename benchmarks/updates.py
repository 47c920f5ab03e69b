"""`python -m benchmarks.updates`: what an update costs, as ratios within one run. Prints JSON lines."""

import argparse
import json
import os
import shutil
import signal
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import psutil
from more_itertools import consume

from benchmarks.servers import Server, regatta
from benchmarks.workloads import Figures, alternate, compare, settle
from orchestrator import Client
from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.comparison import write_delta
from orchestrator.checkpoints.delta import DELTA_FILE
from orchestrator.checkpoints.hub import find_model
from orchestrator.checkpoints.layout import SINGLE_FILE
from orchestrator.checkpoints.shard import Shard
from orchestrator.checkpoints.tensors import DTYPES, bits
from orchestrator.client.state_dict import as_tensors
from orchestrator.discovery import private_url_file
from orchestrator.protocol.weights import Version
from orchestrator.settings import DEFAULT_MODEL
from orchestrator.store.upkeep import MIN_DELTAS
from orchestrator.store.versions import VersionStore
from tests.deltas import save_slime_delta
from tests.stack import Stack
from tests.tiny import write_tiny_model

FLAGS = "--max-model-len 2048 --num-kv-blocks 256 --no-flower"
WARM_UPS = 2
"""Updates before the timed ones. After two, a worker stages into memory that it has used, as in the rest of a run."""
_numbers = count(1)


def timed(work: Callable[[], object], source: Path | None = None) -> float:
    """`source` is read into the page cache first, where a trainer that has just written it would have left it."""
    if source:
        shutil.copyfile(source, os.devnull)
    os.sync()
    settle()
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def post(server: Server, *calls: tuple[str, object]) -> list[httpx.Response]:
    return [server.http.post(route, json=body).raise_for_status() for route, body in calls]


def make_new(checkpoint: Path) -> None:
    """Change the last values, so that the fleet has never seen these weights."""
    with checkpoint.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(np.array([next(_numbers), 1], "<u2").tobytes())


class Trainer:
    """A model's tensors, which are mapped from its checkpoint, so a step saves it too and takes no further memory."""

    def __init__(self, model: Path, folder: Path) -> None:
        self.folder = Path(shutil.copytree(model, folder, ignore=_other_weights))
        self.file = self.folder / SINGLE_FILE
        self.architecture = Architecture.from_folder(model)
        with self.file.open("rb", buffering=0) as file:
            stored = Shard(self.file, file).tensors
        self.state = {
            name: np.asarray(np.memmap(self.file, DTYPES[one.dtype], "r+", one.start, one.shape))
            for name, one in stored.items()
        }

    def step(self, share: float = 0.02) -> None:
        _train(self.state, share)


def _train(state: dict[str, np.ndarray], share: float = 0.02) -> None:
    """Give a random `share` of the values other random low bits: the whole mantissa, if they are bfloat16."""
    generator = np.random.default_rng(next(_numbers))
    for tensor in state.values():
        values = bits(tensor.reshape(-1))
        if share == 1:
            values ^= 1
            continue
        chosen = generator.geometric(share, int(len(values) * share * 1.05) + 99).cumsum() - 1
        chosen = chosen[: chosen.searchsorted(len(values))]
        values[chosen] ^= generator.integers(1, 128, len(chosen), values.dtype)


def _other_weights(_: str, names: list[str]) -> list[str]:
    return [name for name in names if name != SINGLE_FILE and not name.endswith((".json", ".txt", ".jinja"))]


class Updates:
    """Each way makes a step, and returns the seconds that a pause, its update and a resume take."""

    def __init__(self, ours: Server, data_dir: Path, trainer: Trainer) -> None:
        self.client = Client(private_url_file(data_dir).read_text().strip(), on_progress=lambda _: None)
        self.store, self.trainer, self._ours = VersionStore(data_dir / "store"), trainer, ours
        self._deltas = trainer.folder.with_name("deltas")
        self.results: list[Mapping[str, Any]] = []

    @property
    def served(self) -> Version:
        return self.client.fleet.snapshot().started()[0].version

    def by_path(self, share: float = 0.02) -> float:
        self.trainer.step(share)
        return self._cycle(self.trainer.folder, self.trainer.file)

    def as_state_dict(self) -> float:
        def publish() -> None:
            with self.client.paused():
                self.results.append(self.client.publish(self.trainer.state))

        self.trainer.step()
        return timed(publish, self.trainer.file)

    def as_delta(self) -> float:
        self.trainer.step()
        self._deltas.mkdir(exist_ok=True)
        new, served = as_tensors(self.trainer.state, self.trainer.architecture), self.served
        with (self._deltas / DELTA_FILE).open("wb") as file, self.store.reader(served).open() as base:
            write_delta(file, new, base, served.checksum, lambda _: None)
        return self._cycle(self._deltas)

    def as_slimes(self, encoding: str) -> float:
        old = {name: tensor.copy() for name, tensor in self.trainer.state.items()}
        self.trainer.step()
        options = {"base": self.served.label, "encoding": encoding}
        folder = save_slime_delta(old, self.trainer.state, self._deltas, next(_numbers), **options)
        del old
        return self._cycle(folder)

    def _cycle(self, folder: Path, cached: Path | None = None) -> float:
        body = {"model_path": str(folder), "version": f"benchmark-{next(_numbers)}"}
        calls = ("/v1/pause", {"mode": "keep"}), ("/v1/update_weights", body), ("/v1/resume", None)
        return timed(lambda: self.results.append(post(self._ours, *calls)[1].json()["result"]), cached)


WAYS: dict[str, Callable[[Updates], float]] = {
    "path": Updates.by_path,
    "delta": Updates.as_delta,
    "state-dict": Updates.as_state_dict,
    "slime-xor": lambda updates: updates.as_slimes("xor"),
    "slime-overwrite": lambda updates: updates.as_slimes("overwrite"),
}


def cycle(updates: Updates, peer: Server | None, ways: list[str], rounds: int) -> Figures:
    """A step that changes 2% of the values, in each way that it can come, against vLLM's reload."""
    phases: dict[str, list[list[int]]] = {way: [] for way in ways}

    def update(way: str) -> float:
        seconds = WAYS[way](updates)
        phases[way].append([round(updates.results[-1][phase]) for phase in ("ingest_ms", "stage_ms")])
        return seconds

    contenders: dict[str, Callable[[], float]] = {way: partial(update, way) for way in ways}
    if peer:
        calls = ("/pause?mode=keep", None), ("/collective_rpc", {"method": "reload_weights"}), ("/resume", None)
        contenders["peer"] = partial(timed, partial(post, peer, *calls), updates.trainer.file)
    for _ in range(MIN_DELTAS):  # From then on there is a working copy, as in the rest of a run.
        updates.trainer.step()
        updates.client.update_weights(updates.trainer.folder)
    found = alternate(rounds, **contenders)
    figures: Figures = {"seconds": {name: round(statistics.median(found[name]), 3) for name in contenders}}
    figures["ingest and staging, ms"] = phases
    return figures | {f"{way} against the peer": compare(found, way, "peer") for way in (ways if peer else ())}


def dense(updates: Updates, rounds: int) -> Figures:
    """Weights that all differ, against one synced write of their checkpoint."""
    source, target = updates.trainer.file, updates.trainer.folder.with_name("copy")

    def copy() -> None:
        with source.open("rb") as reading, target.open("wb") as writing:
            shutil.copyfileobj(reading, writing, 4 << 20)
            writing.flush()
            os.fsync(writing.fileno())

    def write() -> float:
        seconds = timed(copy, source)
        target.unlink()
        return seconds

    for _ in range(WARM_UPS):
        updates.trainer.step(1)
        updates.client.update_weights(updates.trainer.folder)
    return compare(alternate(rounds, update=partial(updates.by_path, 1), write=write), "update", "write")


def stored(updates: Updates, steps: int = 50) -> Figures:
    """What a run of steps stores, and how long a worker takes to read its last version, and the one before."""
    total, size = 0, updates.served.size

    def read(version: Version) -> float:
        return round(timed(lambda: consume(updates.store.reader(version).arrays())), 3)

    seconds = {"one file": read(updates.served)}
    for _ in range(steps):
        before = updates.served
        updates.trainer.step()
        total += updates.client.update_weights(updates.trainer.folder)["stored_bytes"]
    seconds |= {"working copy": read(updates.served), f"{len(before.files) - 1} deltas": read(before)}
    on_disk = sum(path.stat().st_size for path in updates.store.root.rglob("*") if path.is_file())
    return {
        "share of whole copies": round(total / steps / size, 4),
        "copies on disk": round(on_disk / size, 2),
        "read, s": seconds,
    }


def growth(scratch: Path, rounds: int) -> Figures:
    """An update of a random model of about 100 MB, and of one with ten times its layers."""
    shape = {"dtype": "bfloat16", "hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
    with ExitStack() as running:
        stacks, trainers = {}, {}
        for name, layers in (("small", 3), ("large", 30)):
            model = write_tiny_model(scratch / f"{name}-model", num_hidden_layers=layers, **shape)
            stacks[name] = running.enter_context(Stack(scratch / name, model))
            stacks[name].start(engine="workers.engine:Engine", num_kv_blocks=64)
            trainers[stacks[name]] = Trainer(model, scratch / f"{name}-step")

        def update(stack: Stack) -> float:
            trainers[stack].step()
            return timed(lambda: stack.client.update_weights(trainers[stack].folder))

        contenders = {name: partial(update, stack) for name, stack in stacks.items()}
        alternate(WARM_UPS, **contenders)
        measures: dict[str, Callable[[Stack], float]] = {
            "checkpoint, MiB": lambda stack: (stack.model / "model.safetensors").stat().st_size / 2**20,
            "coordinator's peak, MiB": lambda stack: _peak_mebibytes(stack.coordinator.pid),
            "engine's peak, MiB": lambda stack: _peak_mebibytes(stack.await_workers(1)[0]["pid"]),
        }
        figures = {"seconds": compare(alternate(rounds, **contenders), "large", "small")}
        for label, measure in measures.items():
            figures[label] = compare({name: [measure(stack)] for name, stack in stacks.items()}, "large", "small")
        return figures


def _peak_mebibytes(pid: int) -> float:
    status = Path(psutil.PROCFS_PATH, str(pid), "status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


@contextmanager
def started(server: Server) -> Iterator[Server]:
    try:
        server.start()
        yield server
    finally:
        server.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="+", choices=["cycle", "dense", "stored", "growth"])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--peer-command", help="starts vLLM on 127.0.0.1, for cycle; {model} and {port} are filled in")
    parser.add_argument("--ways", nargs="+", choices=list(WAYS), default=list(WAYS), help="what cycle times")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The servers are then stopped, as after a Ctrl-C.
    for name in arguments.measures:
        with tempfile.TemporaryDirectory(prefix="regatta-benchmark-") as scratch, ExitStack() as servers:
            folder, rounds = Path(scratch), arguments.rounds
            if name == "growth":
                figures = growth(folder, rounds)
            else:
                trainer, peer = Trainer(find_model(arguments.model), folder / "step"), None
                if name == "cycle" and arguments.peer_command:
                    command = arguments.peer_command.replace("{model}", str(trainer.folder))
                    peer = servers.enter_context(started(Server(folder, "peer", command)))
                ours = servers.enter_context(started(regatta(folder, "regatta", str(trainer.folder), FLAGS)))
                updates = Updates(ours, folder / "regatta", trainer)
                servers.enter_context(updates.client)
                if name == "cycle":
                    figures = cycle(updates, peer, arguments.ways, rounds)
                else:
                    figures = dense(updates, rounds) if name == "dense" else stored(updates)
            print(json.dumps({name: figures}), flush=True)


if __name__ == "__main__":
    main()
