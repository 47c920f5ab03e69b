"""The check at start. It runs the kernels on a small random model that has the served model's kinds of layer.

It runs in a child process, because after a CUDA fault a process can do nothing more on that device.
"""

import json
import math
import os
import pickle
import signal
import subprocess
import sys
from dataclasses import replace
from functools import partial
from itertools import pairwise
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.attention import Attention
from orchestrator.checkpoints.layers import LayerSpec
from orchestrator.checkpoints.mlps import Mixture, Mlp
from workers.backends.cuda.backend import CudaBackend
from workers.backends.cuda.device import open_device
from workers.backends.cuda.random_model import distributions, random_adapter
from workers.backends.portable.sampler import sample
from workers.backends.setup import Setup, Unsuitable
from workers.model.adapters import Adapter, Updates, group_by_target
from workers.model.batch import AdaptedRows, Batch
from workers.model.draws import MAX_TOP_LOGPROBS, PROCESSED, RAW, TEMPERED, Draws, greedy_draws
from workers.model.numpy_step import NumpyStaging, NumpyStep
from workers.model.weights import NamedTensors, Weights, build_weights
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
_SMALL_MLP, _EXPERT_SIZE = Mlp(256), 32
_REROUTED_SHARE = 0.03
"""This share of the tokens may have other experts than in float32, beyond `_MARGIN` times what rounding does."""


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
    processors = -(-max((spec.num_heads for spec in served.architecture.attentions), default=1) // 2)
    device.tuning = replace(device.tuning.untimed(), chunk=_VOCAB // 2, processors=processors)
    length = device.tuning.split + 24
    # At the end of the long text, this window reaches back over the start of the second split.
    backend = CudaBackend(_small_setup(served, length, window=length // 4), device)
    model, new_scheduler = backend.layout.architecture, partial(_scheduler, backend, length)
    tensors, updates = list(_random_tensors(model, backend.dtype)), _random_updates(model)
    backend.allocate_kv(new_scheduler().cache.sizes)
    weights = build_weights(tensors, model, backend.begin_staging())
    backend.serve(weights)
    adapter = backend.stage_adapter(updates)

    long = _Text(tuple(np.random.default_rng(0).integers(_VOCAB, size=length).tolist()))
    short, adapted = _Text((3, 1, 4, 15)), _Text((9, 2, 6, 5, 35), is_adapted=True)
    # The crowd has a one-token prompt, an adapter, a chunked prefill, a fork, and a short tail after a prefix hit.
    crowd = [(short, 1), (adapted, 2), (long, length - 3), (long, length - 3), (long, length - 1)]
    found: dict[tuple[_Text, int], list[np.ndarray]] = {}
    references = _References(model, build_weights(tensors, model, NumpyStaging()), updates, backend.dtype)
    for prompts in (crowd, [(short, 1)], [(adapted, len(adapted.tokens))], [(long, length)]):
        listed, routings = _follow(backend, weights, adapter, new_scheduler(), prompts)
        for text, position, logprobs in listed:
            found.setdefault((text, position), []).append(logprobs)
            references.compare(text, routings.get(text), position, logprobs)

    equal = all(np.array_equal(*pair) for ways in found.values() for pair in pairwise(ways))
    finding = Finding(float(np.max(references.errors)), _MARGIN * max(references.roundings) + _FLOAT32_ERROR, equal)
    if not finding.error <= finding.allowed:
        raise Mismatch(finding)
    ours, by_rounding = np.mean(references.rerouted or [(False, False)], axis=0)
    if ours > _MARGIN * by_rounding + _REROUTED_SHARE:
        raise Mismatch(
            f"{ours:.0%} of the tokens have other experts than in float32, and rounding moves {by_rounding:.0%}"
        )
    return finding


class _References:
    """What NumPy computes in float32, and with the compute dtype's rounding.

    Both replay the kernels' routing. Rounding may choose another expert, which would look like a large error.
    """

    def __init__(self, model: Architecture, weights: Weights, updates: Updates, dtype: str) -> None:
        self._model, self._weights, self._updates, self._dtype = model, weights, updates, dtype
        self._known: dict[tuple[_Text, bytes], list[np.ndarray]] = {}
        self.errors: list[float] = []
        self.roundings: list[float] = []
        self.rerouted: list[tuple[bool, bool]] = []
        """For each token and layer, whether the kernels chose other experts than float32, and whether rounding did."""

    def compare(self, text: _Text, routing: np.ndarray | None, position: int, logprobs: np.ndarray) -> None:
        if (key := (text, b"" if routing is None else routing.tobytes())) not in self._known:
            self._known[key] = self._compute(text, routing)
        exact, rounded = (rows[position] for rows in self._known[key])
        self.errors.append(float(np.abs(logprobs - exact).max()))
        self.roundings.append(float(np.abs(rounded - exact).max()))

    def _compute(self, text: _Text, routing: np.ndarray | None) -> list[np.ndarray]:
        updates = self._updates if text.is_adapted else {}
        exact, rounded = steps = [
            NumpyStep(self._model, list(text.tokens), updates, dtype, routing) for dtype in ("float32", self._dtype)
        ]
        logprobs = [step.logprobs(self._weights) for step in steps]
        for layer, expected in exact.routed_experts.items():
            assert routing is not None
            both = (routing[:, layer], rounded.routed_experts[layer])
            self.rerouted += zip(*((np.sort(chosen) != np.sort(expected)).any(1) for chosen in both), strict=True)
        return logprobs


def _small_setup(served: Setup, length: int, window: int) -> Setup:
    def shrunk(layer: LayerSpec) -> LayerSpec:
        attention, mlp = layer.attention, layer.mlp
        if isinstance(attention, Attention) and attention.window:
            attention = replace(attention, window=min(attention.window, window))
        if isinstance(mlp, Mixture):
            return LayerSpec(attention, replace(mlp, expert_size=_EXPERT_SIZE, shared=mlp.shared and _SMALL_MLP))
        return LayerSpec(attention, replace(_SMALL_MLP, bias=mlp.bias))

    # The model has one layer of each kind, and at least two layers.
    kinds = tuple(dict.fromkeys(map(shrunk, served.architecture.layers)))
    model = replace(served.architecture, layers=kinds if kinds[1:] else 2 * kinds, vocab_size=_VOCAB)
    limits = {"max_num_seqs": _SEQUENCES, "max_num_batched_tokens": _BUDGET, "max_model_len": length}
    settings: Any = SimpleNamespace(**vars(served.settings) | limits | {"weights_memory": None})
    return served._replace(architecture=model, settings=settings)


def _scheduler(backend: CudaBackend, length: int) -> Scheduler:
    units, blocks = backend.layout.kv.unit_bytes, _SEQUENCES * -(-length // backend.block_size)
    return Scheduler(
        num_blocks=blocks,
        block_size=backend.block_size,
        max_num_seqs=_SEQUENCES,
        token_budget=_BUDGET,
        window=backend.layout.architecture.window,
        num_window_blocks=blocks,
        num_states=4 * _SEQUENCES if units.states else 0,
        has_full_attention=units.blocks > 0,
    )


def _random_tensors(model: Architecture, dtype: str) -> NamedTensors:
    random, shapes = np.random.default_rng(0), model.tensor_shapes()
    for name, (mean, deviation) in distributions(model).items():
        yield name, (mean + deviation * random.standard_normal(shapes[name], np.float32)).astype(dtype)


def _random_updates(model: Architecture) -> Updates:
    """The adapter changes every LoRA target."""
    random = np.random.default_rng(1)
    tensors = random_adapter(model.lora_targets, _RANK, 0.3, lambda shape: random.standard_normal(shape, np.float32))
    return group_by_target(tensors, model)


def _follow(
    backend: CudaBackend, weights: Weights, adapter: Adapter, scheduler: Scheduler, prompts: list[tuple[_Text, int]]
) -> tuple[list[tuple[_Text, int, np.ndarray]], dict[_Text, np.ndarray]]:
    """Prefill each text up to its prompt's length and decode the rest.

    Return some positions with their distributions, and each text's routed experts if the model has any.
    """
    texts = {Sequence(list(text.tokens[:length]), length): text for text, length in prompts}
    for sequence in texts:
        scheduler.add(sequence)
    found: list[tuple[_Text, int, np.ndarray]] = []
    routings: dict[_Text, np.ndarray] = {}
    while (plan := scheduler.plan()).work:
        batch = Batch.from_plan(plan)
        chunks = [(texts[work[0]], *bounds) for work, bounds in zip(plan.work, pairwise(batch.bounds), strict=True)]
        listed = {row: text for text, start, end in chunks for row in range(start, end)[-_LISTED_ROWS:]}
        adapted = tuple(AdaptedRows(0, start, end) for text, start, end in chunks if text.is_adapted)
        batch = batch._replace(adapters=adapted, returns_routing=True)
        logprobs, routing = _distributions(backend, batch, list(listed), weights, adapter)
        found += zip(listed.values(), batch.positions[list(listed)].tolist(), logprobs, strict=True)
        if routing is not None:
            for text, start, end in chunks:
                whole = routings.setdefault(text, np.zeros((len(text.tokens), *routing.shape[1:]), routing.dtype))
                whole[batch.positions[start:end]] = routing[start:end]
        following = [texts[sequence].tokens[len(sequence.tokens) :] for sequence in plan.drawing]
        scheduler.commit(plan, [tokens[0] if tokens else 0 for tokens in following])
        for sequence, tokens in zip(plan.drawing, following, strict=True):
            if not tokens:
                scheduler.remove(sequence)
    return found, routings


def _distributions(
    backend: CudaBackend, batch: Batch, rows: list[int], weights: Weights, adapter: Adapter
) -> tuple[np.ndarray, np.ndarray | None]:
    """Run the batch, and return these rows' log-probabilities and its routing. The last row also tests the sampler."""
    listing = greedy_draws(len(rows))
    listing["source"], listing["num_top_logprobs"] = np.arange(len(rows)), _VOCAB
    draws = (Draws(np.array(rows), listing), _varied_draws(np.array(rows[-1:])))
    (listed, drawn), routing = backend.run(batch._replace(draws=draws), weights, [adapter] if batch.adapters else [])()
    logprobs = np.take_along_axis(listed.top_logprobs, listed.top_ids.argsort(), 1)
    for ours, defined in zip(drawn.columns, sample(logprobs[-1:].astype(np.float32), draws[1]).columns, strict=True):
        if not np.allclose(ours, defined, rtol=0, atol=_FLOAT32_ERROR):
            raise Mismatch(f"the sampler gave {ours.tolist()}, and the portable one {defined.tolist()}")
    return logprobs, routing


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
