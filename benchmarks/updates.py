"""`python -m benchmarks.updates`: what an update costs, as ratios within one run. Prints JSON lines."""

import argparse
import hashlib
import json
import os
import shutil
import signal
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import psutil

from benchmarks.servers import Server, regatta
from benchmarks.workloads import Figures, alternate, compare, settle
from orchestrator import Client
from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.hub import find_model
from orchestrator.discovery import private_url_file
from orchestrator.settings import DEFAULT_MODEL
from tests.relay import Relay
from tests.stack import Stack
from tests.tiny import read_tensors, write_tiny_model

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


def post(server: Server, *calls: tuple[str, object]) -> None:
    for route, body in calls:
        server.http.post(route, json=body).raise_for_status()


def make_new(checkpoint: Path) -> None:
    """Change the last values, so that the fleet has never seen these weights and must compute their checksum."""
    with checkpoint.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(np.array([next(_numbers), 1], "<u2").tobytes())


def cycle(ours: Server, peer: Server | None, model: Path, scratch: Path, rounds: int) -> Figures:
    """Pause, update and resume, against vLLM's reload and against one synced write of the checkpoint."""
    checkpoint = Path(shutil.copyfile(model / "model.safetensors", scratch / "step.safetensors"))

    def update(new: bool) -> float:
        if new:
            make_new(checkpoint)
        body = {"model_path": str(checkpoint), "version": f"benchmark-{next(_numbers)}"}
        calls = ("/v1/pause", {"mode": "keep"}), ("/v1/update_weights", body), ("/v1/resume", None)
        return timed(partial(post, ours, *calls), checkpoint)

    def copy() -> None:
        with checkpoint.open("rb") as source, (scratch / "copy").open("wb") as target:
            shutil.copyfileobj(source, target, 4 << 20)
            target.flush()
            os.fsync(target.fileno())

    def write() -> float:
        seconds = timed(copy, checkpoint)
        (scratch / "copy").unlink()
        return seconds

    def sha256() -> None:
        with checkpoint.open("rb") as file:
            hashlib.file_digest(file, "sha256")

    contenders = {"new weights": partial(update, True), "kept weights": partial(update, False), "synced write": write}
    contenders["SHA-256"] = partial(timed, sha256, checkpoint)
    if peer:
        calls = ("/pause?mode=keep", None), ("/collective_rpc", {"method": "reload_weights"}), ("/resume", None)
        contenders["peer"] = partial(timed, partial(post, peer, *calls), model / "model.safetensors")
    for number in range(WARM_UPS):
        update(new=number == 0)
    found = alternate(rounds, **contenders)
    checkpoint.unlink()
    found["limit"] = [max(pair) for pair in zip(found["synced write"], found.get("peer", [0] * rounds), strict=True)]
    return {
        "seconds": {name: round(statistics.median(found[name]), 2) for name in contenders},
        "new weights against the limit": compare(found, "new weights", "limit"),
        "kept weights against the limit": compare(found, "kept weights", "limit"),
        "new weights against SHA-256": compare(found, "new weights", "SHA-256"),
    }


def _train(state: dict[str, np.ndarray], share: float = 0.02) -> None:
    """Give a random `share` of the values other random low bits: the whole mantissa, if they are bfloat16."""
    generator = np.random.default_rng(next(_numbers))
    for tensor in state.values():
        bits = tensor.reshape(-1).view(f"u{tensor.itemsize}")
        chosen = generator.geometric(share, int(len(bits) * share * 1.2) + 9).cumsum() - 1
        chosen = chosen[chosen < len(bits)]
        bits[chosen] ^= generator.integers(1, 128, len(chosen), bits.dtype)


def step(ours: Server, data_dir: Path, model: Path, rounds: int) -> Figures:
    """`publish` of a state dict after a step that changes 2% of its values: as a delta, and whole."""
    state = dict(read_tensors(model, Architecture.from_folder(model)))
    size, redis_url = sum(tensor.nbytes for tensor in state.values()), private_url_file(data_dir).read_text().strip()
    stored: list[float] = []

    def publish(client: Client, delta: bool) -> float:
        _train(state)
        before = _stored_files(data_dir)
        seconds = timed(lambda: client.publish(state, delta=delta))
        if delta:
            stored.append(sum(size for file, size in _stored_files(data_dir).items() if file not in before) / size)
        return seconds

    with Client(redis_url, on_progress=lambda _: None) as client:
        publish(client, False)
        found = alternate(rounds, delta=partial(publish, client, True), whole=partial(publish, client, False))
    figures = {"delta against whole, s": compare(found, "delta", "whole"), "share stored": round(max(stored), 4)}
    with (
        Relay(ours.http.base_url.port) as relay,
        Client(redis_url, api_url=relay.url, on_progress=lambda _: None) as remote,
    ):
        first, sent = publish(remote, True), relay.sent
        uploads = {"whole": round(first, 2), "delta": round(publish(remote, True), 2)}
        return figures | {"uploaded, s": uploads, "share sent": round((relay.sent - sent) / size, 4)}


def _stored_files(data_dir: Path) -> dict[Path, int]:
    return {path: path.stat().st_size for path in data_dir.glob("store/versions/*/*.safetensors")}


def growth(scratch: Path, rounds: int) -> Figures:
    """An update of a random model of about 100 MB, and of one with ten times its layers."""
    shape = {"dtype": "bfloat16", "hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
    with ExitStack() as running:
        stacks = {}
        for name, layers in (("small", 3), ("large", 30)):
            model = write_tiny_model(scratch / f"{name}-model", num_hidden_layers=layers, **shape)
            stacks[name] = running.enter_context(Stack(scratch / name, model))
            stacks[name].start(engine="workers.engine:Engine", num_kv_blocks=64)

        def update(stack: Stack) -> float:
            make_new(stack.model / "model.safetensors")
            return timed(lambda: stack.client.update_weights(stack.model))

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
    parser.add_argument("measures", nargs="+", choices=["cycle", "step", "growth"])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--peer-command", help="starts vLLM on 127.0.0.1, for cycle; {port} is filled in")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The servers are then stopped, as after a Ctrl-C.
    for name in arguments.measures:
        with tempfile.TemporaryDirectory(prefix="regatta-benchmark-") as scratch, ExitStack() as servers:
            folder, rounds = Path(scratch), arguments.rounds
            if name == "growth":
                figures = growth(folder, rounds)
            else:
                model, peer = find_model(arguments.model), None
                if name == "cycle" and arguments.peer_command:
                    peer = servers.enter_context(started(Server(folder, "peer", arguments.peer_command)))
                ours = servers.enter_context(started(regatta(folder, "regatta", arguments.model, FLAGS)))
                if name == "cycle":
                    figures = cycle(ours, peer, model, folder, rounds)
                else:
                    figures = step(ours, folder / "regatta", model, rounds)
            print(json.dumps({name: figures}), flush=True)


if __name__ == "__main__":
    main()
