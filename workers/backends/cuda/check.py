"""Compares the cuda back end with the portable one, on a small random model that has the served model's heads.

It runs in a child process, because after a CUDA fault a process can do nothing more on that device.
"""

import math
import pickle
import signal
import subprocess
import sys
from dataclasses import replace
from itertools import starmap

import numpy as np

from orchestrator.checkpoints.architecture import Architecture
from workers.backends.cuda.backend import CudaBackend
from workers.backends.cuda.device import open_device
from workers.backends.portable.sampler import sample
from workers.backends.setup import Setup
from workers.model.adapters import Adapter, group_by_target
from workers.model.batch import AdaptedRows, Batch
from workers.model.draws import MAX_TOP_LOGPROBS, PROCESSED, RAW, TEMPERED, Draws, greedy_draws
from workers.model.interface import Backend
from workers.model.weights import Weights, build_weights
from workers.scheduling.scheduler import Scheduler
from workers.scheduling.sequence import Sequence

COMMAND = [sys.executable, "-P", "-m", "workers.backends.cuda.check"]
TIMEOUT = 300.0
_TOLERANCE = 0.08
"""The error allowed in a row of logits, relative to its norm. 16-bit rounding stays below it; a wrong mask does not."""
_VOCAB = MAX_TOP_LOGPROBS
"""With so few tokens, a draw can list them all."""
_SEQUENCES, _BUDGET, _STEPS, _RANK = 8, 200, 7, 20


class Mismatch(Exception):
    pass


def find_fault(setup: Setup) -> str | None:
    """Why the cuda back end must not be used, in one line."""
    try:
        child = subprocess.run(COMMAND, input=pickle.dumps(setup), capture_output=True, timeout=TIMEOUT, check=False)
    except subprocess.TimeoutExpired:
        return f"its check did not end within {TIMEOUT:g} s"
    except OSError as error:
        return f"its check could not start: {error}"
    if child.returncode == 0:
        return None
    said = (child.stdout.strip() or child.stderr.strip()).decode(errors="replace").splitlines()
    return f"its check ended with status {child.returncode}" + (f": {said[-1]}" if said else "")


def compare(served: Setup) -> None:
    from workers.backends.portable.backend import PortableBackend  # Only the child process needs Paddle's operators.

    device = open_device(served.device)
    length = device.tuning.split + 2
    # The model has one layer of each kind, and one more so that it has at least two.
    kinds = [replace(layer, mlp=replace(layer.mlp, intermediate_size=256)) for layer in served.architecture.layers]
    model = replace(served.architecture, layers=(kinds[0], *dict.fromkeys(kinds)), vocab_size=_VOCAB)
    limits = {"max_num_seqs": _SEQUENCES, "max_num_batched_tokens": _BUDGET, "max_model_len": length + _STEPS}
    setup = served._replace(architecture=model, settings=served.settings.model_copy(update=limits))
    expected = _logits(PortableBackend(setup), setup, length)
    # With one processor to fill, even this small model gets the largest tiles. Small chunks give the sampler several.
    for processors in {device.tuning.processors, 1}:
        device.tuning = replace(device.tuning, processors=processors, chunk=_VOCAB // 2)
        ours = _logits(CudaBackend(setup, device), setup, length)
        error = (np.linalg.norm(ours - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()
        if not error < _TOLERANCE:
            raise Mismatch(f"logits differ from the portable back end's by {error:.0%}")


def _serve_random_weights(backend: Backend, setup: Setup, seed: int) -> Weights:
    random, shapes = np.random.default_rng(seed), setup.architecture.tensor_shapes()

    def tensor(name: str, shape: tuple[int, ...]) -> tuple[str, np.ndarray]:
        noise = random.standard_normal(shape, np.float32)
        values = noise / shape[1] ** 0.5 if len(shape) == 2 else 0.2 * noise + name.endswith("norm.weight")
        return name, np.asarray(values).astype(setup.weights_dtype)

    weights = build_weights(starmap(tensor, shapes.items()), setup.architecture, backend.begin_staging())
    backend.serve(weights)
    return weights


def _random_adapter(backend: Backend, model: Architecture) -> Adapter:
    """The adapter changes every LoRA target."""
    random, tensors = np.random.default_rng(0), {}
    for matmul in model.lora_targets:
        for name, outputs, _ in matmul.modules:
            a, b = (random.standard_normal(shape, np.float32) for shape in ((_RANK, matmul.inputs), (outputs, _RANK)))
            tensors[f"{name}.lora_A.weight"], tensors[f"{name}.lora_B.weight"] = a / matmul.inputs**0.5, b
            tensors[f"{name}.scale"] = np.full(1, 0.3 / _RANK**0.5, np.float32)
    return backend.stage_adapter(group_by_target(tensors, model))


def _logits(backend: Backend, setup: Setup, length: int) -> np.ndarray:
    """Run a one-token prompt, a chunked prefill, a fork, a prefix hit and decoding over two splits, after an update.

    In the last step, all rows but one have an adapter.
    """
    blocks = 4 * -(-(length + _STEPS) // backend.block_size)
    scheduler = Scheduler(
        num_blocks=blocks, block_size=backend.block_size, max_num_seqs=_SEQUENCES, token_budget=_BUDGET
    )
    long = [7 * index % _VOCAB for index in range(length)]
    for prompt in ([3], long, long, [*long[: length // 2], 1, 2, 3]):
        scheduler.add(Sequence(list(prompt), len(prompt)))
    backend.allocate_kv(blocks)
    for seed in range(2):
        weights = _serve_random_weights(backend, setup, seed)
    found, adapter = [], _random_adapter(backend, setup.architecture)
    for turn in range(_STEPS):
        plan = scheduler.plan()
        batch = Batch.from_plan(plan)
        if turn == _STEPS - 1:
            batch = batch._replace(adapters=(AdaptedRows(0, 1, len(batch.positions)),))
        listing = greedy_draws(len(plan.work))
        listing["source"], listing["num_top_logprobs"] = np.arange(len(listing)), _VOCAB
        draws = (Draws(batch.bounds[1:] - 1, listing), _varied_draws(batch.bounds[-1:] - 1))
        listed, drawn = backend.run(batch._replace(draws=draws), weights, [adapter] if batch.adapters else [])()
        logits = np.take_along_axis(listed.top_logprobs, listed.top_ids.argsort(), 1)
        for ours, defined in zip(drawn.columns, sample(logits[-1:].astype(np.float32), draws[1]).columns, strict=True):
            if not np.allclose(ours, defined, rtol=0, atol=1e-3):
                raise Mismatch(f"the sampler gave {ours.tolist()}, and the portable one {defined.tolist()}")
        found.append(logits - logits.mean(axis=1, keepdims=True))
        scheduler.commit(plan, range(10 * turn, 10 * turn + len(plan.draws)))
    return np.concatenate(found)


def _varied_draws(logit_rows: np.ndarray) -> Draws:
    table, penalised = greedy_draws(4), np.arange(0, _VOCAB, 2)
    table["uniform"], table["inverse_temperature"] = 0.37, [1, 0, 2, 3]
    table["reported"] = [PROCESSED, RAW, TEMPERED, PROCESSED]
    table["top_k"], table["top_p"], table["min_p"] = [0, 0, 9, 0], [1, 1, 1, 0.6], [0, 0, 0, 0.02]
    table["penalty_end"] = [0, len(penalised), len(penalised), 0]
    return Draws(logit_rows, table, penalised, np.full(len(penalised), 0.5, np.float32))


def main() -> None:
    signal.alarm(math.ceil(TIMEOUT))  # If the engine is stopped meanwhile, nothing else ends a check that hangs.
    try:
        compare(pickle.load(sys.stdin.buffer))
    except Exception as error:
        print(" ".join(f"{type(error).__name__}: {error}".split())[:500])
        sys.exit(1)


if __name__ == "__main__":
    main()
