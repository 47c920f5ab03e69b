"""`python -m benchmarks.collective`: a real step over gloo, against its broadcast and its update by path together."""

import argparse
import json
import shlex
import signal
import tempfile
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from benchmarks.servers import Server, regatta
from benchmarks.updates import FLAGS, WARM_UPS, Trainer, post, started, timed
from benchmarks.workloads import Figures, alternate, compare
from orchestrator.checkpoints.hub import find_model
from orchestrator.settings import DEFAULT_MODEL
from tests.collective.trainer import GroupTrainer, Rank
from tests.stack import free_port
from tests.torch_python import TORCH_PYTHON

BUCKET_BYTES = 2**30
"""This is AReaL's default."""
BARE = "bare"


def real_step(ours: Server, sender: Rank, listener: Rank, model: Path, scratch: Path, rounds: int) -> Figures:
    """The bare broadcast goes to a second process, which takes each tensor into new memory as SGLang does."""
    steps = Trainer(model, scratch)
    state, checkpoint = steps.state, steps.file
    trainer, port = GroupTrainer(sender, ours.http), free_port()
    buckets: list[list[str]] = [[]]
    for name, tensor in state.items():
        if sum(state[one].nbytes for one in buckets[-1]) + tensor.nbytes > BUCKET_BYTES and buckets[-1]:
            buckets.append([])
        buckets[-1].append(name)

    def cycle(update: Callable[[], None]) -> None:
        post(ours, ("/pause_generation", {"mode": "retract"}))
        update()
        post(ours, ("/continue_generation", {}))

    def send() -> None:
        for names in buckets:
            trainer.bucket(names).raise_for_status()

    def over_gloo() -> float:
        steps.step()
        trainer.load(scratch)
        return timed(partial(cycle, send))

    def by_path() -> float:
        steps.step()
        update = partial(post, ours, ("/update_weights_from_disk", {"model_path": str(scratch)}))
        return timed(partial(cycle, update), checkpoint)

    def both(sent: tuple[object, ...], theirs: tuple[object, ...]) -> None:
        listening = trainer.pool.submit(listener, *theirs)
        assert [sender(*sent), listening.result()] == [{"result": None}] * 2

    trainer.join().raise_for_status()
    both(("join", port, BARE), ("join", port, BARE, 1))
    listener("load", str(model / "model.safetensors"))
    for _ in range(WARM_UPS):
        over_gloo()
    broadcast = partial(timed, partial(both, ("send", list(state), BARE), ("receive", list(state), BARE)))
    found = alternate(rounds, **{"over gloo": over_gloo, "by path": by_path, "broadcast": broadcast})
    found["together"] = [sum(pair) for pair in zip(found["by path"], found["broadcast"], strict=True)]
    return {"parts, s": compare(found, "by path", "broadcast"), "s": compare(found, "over gloo", "together")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a model whose weights are one file")
    parser.add_argument("--python", default=TORCH_PYTHON, help="a Python with PyTorch; `make trl` installs the default")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The servers are then stopped, as after a Ctrl-C.
    with (
        tempfile.TemporaryDirectory(prefix="regatta-benchmark-") as folder,
        closing(Rank(arguments.python)) as sender,
        closing(Rank(arguments.python)) as listener,
    ):
        flags, scratch = f"{FLAGS} --collective-python {shlex.quote(str(arguments.python))}", Path(folder, "step")
        with started(regatta(Path(folder), "regatta", arguments.model, flags)) as ours:
            figures = real_step(ours, sender, listener, find_model(arguments.model), scratch, arguments.rounds)
    print(json.dumps({"a real step over gloo": figures}))


if __name__ == "__main__":
    main()
