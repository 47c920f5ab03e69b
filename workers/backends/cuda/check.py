"""The check at start. It runs the kernels on a small random model that has the served model's heads.

It runs in a child process, because after a CUDA fault a process can do nothing more on that device.
"""

import json
import math
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from orchestrator.checkpoints.architecture import Architecture
from workers.backends.cuda.backend import CudaBackend
from workers.backends.cuda.device import open_device
from workers.backends.portable.sampler import sample
from workers.backends.setup import Setup, Unsuitable
from workers.model.adapters import Adapter, Updates, group_by_target
from workers.model.batch import AdaptedRows, Batch
from workers.model.draws import MAX_TOP_LOGPROBS, PROCESSED, RAW, TEMPERED, Draws, greedy_draws
from workers.model.numpy_step import NumpyStaging, NumpyStep
from workers.model.weights import NamedTensors, Weights, build_weights
from workers.scheduling.pools import Pools
from workers.scheduling.scheduler import Scheduler
from workers.scheduling.sequence import Sequence

COMMAND = [sys.executable, "-P", "-m", "workers.backends.cuda.check"]
TIMEOUT = 300.0
_MARGIN, _FLOAT32_ERROR = 2, 1e-4
"""A log-probability may be off by this many times the most that rounding alone does to one, and by float32's error."""
_VOCAB = MAX_TOP_LOGPROBS
"""With so few tokens, a draw can list them all."""
_SEQUENCES, _BUDGET, _RANK = 8, 200, 20
_LISTED_ROWS = 5
"""The check reads the distributions at this many positions at the end of each chunk."""


class Mismatch(Exception):
    pass


class Finding(NamedTuple):
    error: float
    """The largest difference between a log-probability and the reference's in float32."""
    allowed: float
    has_equal_bits: bool

    def __str__(self) -> str:
        bits = "equal" if self.has_equal_bits else "NOT equal"
        return (
            f"log-probabilities differ from float32's by up to {self.error:.2g}, where the dtype allows "
            f"{self.allowed:.2g}; bits are {bits} alone, in a batch and scored as a prompt"
        )


class _Text(NamedTuple):
    tokens: tuple[int, ...]
    is_adapted: bool = False


def run(setup: Setup) -> Finding:
    """Raises `Unsuitable` if the kernels' results are wrong, or if there are none."""
    try:
        child = subprocess.run(COMMAND, input=pickle.dumps(setup), capture_output=True, timeout=TIMEOUT, check=False)
    except subprocess.TimeoutExpired:
        raise Unsuitable(f"its check did not end within {TIMEOUT:g} s") from None
    except OSError as error:
        raise Unsuitable(f"its check could not start: {error}") from None
    said = (child.stdout.strip() or child.stderr.strip()).decode(errors="replace").splitlines()
    if child.returncode:
        raise Unsuitable(f"its check ended with status {child.returncode}" + (f": {said[-1]}" if said else ""))
    return Finding(*json.loads(said[-1]))


def compare(served: Setup) -> Finding:
    device = open_device(served.device)
    # Timing admits only tilings that give the bits of these. Small chunks give the sampler several.
    # With so few processors, a chunk of the long text takes a long prefill's way through attention.
    processors = -(-max(spec.num_heads for spec in served.architecture.attentions) // 2)
    device.tuning = replace(device.tuning.untimed(), chunk=_VOCAB // 2, processors=processors)
    length = device.tuning.split + 24
    backend = CudaBackend(_small_setup(served, length), device)
    model, blocks = backend.layout.architecture, _SEQUENCES * -(-length // backend.block_size)
    tensors, updates = list(_random_tensors(model, backend.dtype)), _random_updates(model)
    backend.allocate_kv(Pools(blocks))
    weights = build_weights(tensors, model, backend.begin_staging())
    backend.serve(weights)
    adapter = backend.stage_adapter(updates)

    long = _Text(tuple(np.random.default_rng(0).integers(_VOCAB, size=length).tolist()))
    short, adapted = _Text((3, 1, 4, 15)), _Text((9, 2, 6, 5, 35), is_adapted=True)
    # The crowd has a one-token prompt, an adapter, a chunked prefill, a fork, and a short tail after a prefix hit.
    crowd = [(short, 1), (adapted, 2), (long, length - 3), (long, length - 3), (long, length - 1)]
    found: dict[_Text, dict[int, list[np.ndarray]]] = {}
    for prompts in (crowd, [(short, 1)], [(adapted, len(adapted.tokens))], [(long, length)]):
        for text, position, logprobs in _follow(backend, weights, adapter, blocks, prompts):
            found.setdefault(text, {}).setdefault(position, []).append(logprobs)

    plain, errors, roundings = build_weights(tensors, model, NumpyStaging()), [], []
    for text, rows in found.items():
        exact, rounded = (
            NumpyStep(model, list(text.tokens), updates if text.is_adapted else {}, dtype).logprobs(plain)[list(rows)]
            for dtype in ("float32", backend.dtype)
        )
        errors += [np.abs(ways - expected).max() for ways, expected in zip(rows.values(), exact, strict=True)]
        roundings.append(np.abs(rounded - exact).max())
    equal = all(np.array_equal(*pair) for rows in found.values() for ways in rows.values() for pair in pairwise(ways))
    finding = Finding(float(np.max(errors)), _MARGIN * float(max(roundings)) + _FLOAT32_ERROR, equal)
    if not finding.error <= finding.allowed:
        raise Mismatch(finding)
    return finding


def _small_setup(served: Setup, length: int) -> Setup:
    # The model has one layer of each kind, and one more so that it has at least two.
    kinds = [replace(layer, mlp=replace(layer.mlp, intermediate_size=256)) for layer in served.architecture.layers]
    model = replace(served.architecture, layers=(kinds[0], *dict.fromkeys(kinds)), vocab_size=_VOCAB)
    limits = {"max_num_seqs": _SEQUENCES, "max_num_batched_tokens": _BUDGET, "max_model_len": length}
    settings: Any = SimpleNamespace(**vars(served.settings) | limits | {"weights_memory": None})
    return served._replace(architecture=model, settings=settings)


def _random_tensors(model: Architecture, dtype: str) -> NamedTensors:
    random = np.random.default_rng(0)
    for name, shape in model.tensor_shapes().items():
        noise = random.standard_normal(shape, np.float32)
        values = noise / shape[1] ** 0.5 if len(shape) == 2 else 0.2 * noise + name.endswith("norm.weight")
        yield name, np.asarray(values).astype(dtype)


def _random_updates(model: Architecture) -> Updates:
    """The adapter changes every LoRA target."""
    random, tensors = np.random.default_rng(1), {}
    for matmul in model.lora_targets:
        for name, outputs, _ in matmul.modules:
            a, b = (random.standard_normal(shape, np.float32) for shape in ((_RANK, matmul.inputs), (outputs, _RANK)))
            tensors[f"{name}.lora_A.weight"], tensors[f"{name}.lora_B.weight"] = a / matmul.inputs**0.5, b
            tensors[f"{name}.scale"] = np.full(1, 0.3 / _RANK**0.5, np.float32)
    return group_by_target(tensors, model)


def _follow(
    backend: CudaBackend, weights: Weights, adapter: Adapter, blocks: int, prompts: list[tuple[_Text, int]]
) -> Iterator[tuple[_Text, int, np.ndarray]]:
    """Prefill each text up to its prompt's length and decode the rest. Yield positions and their distributions."""
    scheduler = Scheduler(
        num_blocks=blocks, block_size=backend.block_size, max_num_seqs=_SEQUENCES, token_budget=_BUDGET
    )
    texts = {Sequence(list(text.tokens[:length]), length): text for text, length in prompts}
    for sequence in texts:
        scheduler.add(sequence)
    while (plan := scheduler.plan()).work:
        batch = Batch.from_plan(plan)
        chunks = [(texts[work[0]], *bounds) for work, bounds in zip(plan.work, pairwise(batch.bounds), strict=True)]
        listed = {row: text for text, start, end in chunks for row in range(start, end)[-_LISTED_ROWS:]}
        adapted = tuple(AdaptedRows(0, start, end) for text, start, end in chunks if text.is_adapted)
        logprobs = _distributions(backend, batch._replace(adapters=adapted), list(listed), weights, adapter)
        yield from zip(listed.values(), batch.positions[list(listed)].tolist(), logprobs, strict=True)
        following = [texts[sequence].tokens[len(sequence.tokens) :] for sequence in plan.drawing]
        scheduler.commit(plan, [tokens[0] if tokens else 0 for tokens in following])
        for sequence, tokens in zip(plan.drawing, following, strict=True):
            if not tokens:
                scheduler.remove(sequence)


def _distributions(
    backend: CudaBackend, batch: Batch, rows: list[int], weights: Weights, adapter: Adapter
) -> np.ndarray:
    """Run the batch, and return all the log-probabilities of these rows. The last row also tests the sampler."""
    listing = greedy_draws(len(rows))
    listing["source"], listing["num_top_logprobs"] = np.arange(len(rows)), _VOCAB
    draws = (Draws(np.array(rows), listing), _varied_draws(np.array(rows[-1:])))
    listed, drawn = backend.run(batch._replace(draws=draws), weights, [adapter] if batch.adapters else [])().drawn
    logprobs = np.take_along_axis(listed.top_logprobs, listed.top_ids.argsort(), 1)
    for ours, defined in zip(drawn.columns, sample(logprobs[-1:].astype(np.float32), draws[1]).columns, strict=True):
        if not np.allclose(ours, defined, rtol=0, atol=_FLOAT32_ERROR):
            raise Mismatch(f"the sampler gave {ours.tolist()}, and the portable one {defined.tolist()}")
    return logprobs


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
        print(json.dumps(compare(pickle.load(sys.stdin.buffer))), flush=True)
    except Exception as error:
        print(" ".join(f"{type(error).__name__}: {error}".split())[:500])
        sys.exit(1)
    os._exit(0)  # What the GPU's libraries do or print as they shut down must not count against the kernels.


if __name__ == "__main__":
    main()
