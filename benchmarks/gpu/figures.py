"""The speed of a whole engine with default settings."""

import statistics
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from itertools import cycle
from typing import Any

from benchmarks.gpu import models
from benchmarks.gpu.models import INTERPRETED, rollout
from benchmarks.gpu.parts import Steps
from benchmarks.gpu.results import Values
from benchmarks.gpu.runs import bits_agree
from benchmarks.gpu.workloads import (
    ADAPTERS,
    CONTEXT,
    DECODING,
    GROUP,
    LONG_GROUP,
    LONG_PROMPT,
    PROMPTS,
    RANK,
    TOKENS,
    new_prompts,
)
from orchestrator.checkpoints.architecture import Architecture
from workers.backends.geometry import KvGeometry
from workers.engine import Engine

_DECODING_STEPS, _PREFILLS = (2, 1) if INTERPRETED else (100, 5)


def steps(model: str) -> Steps:
    engine = models.start(models.config_of(model))
    yield "settings", partial(_settings, engine)
    for sequences in DECODING:
        yield f"decoding {sequences}", partial(_decoding, engine, sequences)
    yield "prefill", partial(_prefill, engine)
    yield "bits", partial(bits_agree, engine, 2 * CONTEXT + 77, min(TOKENS, 32), crowd=min(PROMPTS, 30))
    yield "groups", partial(_groups, engine)
    yield "adapters", lambda: _groups(engine, lanes=adapter_lanes(engine))
    yield "groups with top_p", partial(_groups, engine, top_p=0.9)
    yield "groups with a penalty", partial(_groups, engine, presence_penalty=0.5)
    yield "long groups", partial(_groups, engine, LONG_GROUP, LONG_PROMPT, LONG_GROUP)


def _settings(engine: Engine) -> Values:
    kv_tokens = engine.stats().kv_blocks_total * engine.block_size
    # An engine whose timing has once failed runs with no timed tiling, and its figures must show that.
    found = {"KV tokens": kv_tokens, "timed tilings": len(engine.backend.tuning.chosen), "Triton": version("triton")}
    return engine.backend.limits._asdict() | found


def adapter_lanes(engine: Engine) -> list[str]:
    lanes = [f"adapter {number}" for number in range(ADAPTERS)]
    for lane in lanes:
        if lane not in engine.lanes:
            engine.assign(lane, engine.lanes[""].weights, models.random_adapter(engine, RANK), "0", 0, keep_kv=False)
    return lanes


@contextmanager
def decoding(engine: Engine, sequences: int, lanes: Sequence[str] = ("",), **fields: Any) -> Iterator[int]:
    """Inside this block every step decodes all the sequences. It gives the tokens that they hold at its start."""
    preemptions, drawn = engine.stats().preemptions, Counter()
    for seed, (ids, lane) in enumerate(zip(new_prompts(engine.architecture.vocab_size, sequences), cycle(lanes))):
        engine.add(str(seed), rollout(ids, max_tokens=None, seed=seed, **fields), lane=lane)
    # A sequence's second token comes from a decoding step, so that step's graphs have been captured by then.
    for _ in range(2 * sequences):
        if drawn[str(sequences - 1), 0] < 2:
            drawn.update(engine.step_columns().samples)
    yield sequences * CONTEXT + drawn.total()
    if (stats := engine.stats()).running < sequences or stats.preemptions > preemptions:
        raise RuntimeError(f"{sequences} sequences did not all decode at once: {stats}")
    for seed in range(sequences):
        engine.drop(str(seed))


def _decoding(engine: Engine, sequences: int) -> Values:
    """`GB` is what a step must read: the weights once, and every sequence's KV."""
    model = engine.architecture
    with decoding(engine, sequences) as held:
        start = time.perf_counter()
        drawn = sum(len(engine.step_columns().samples) for _ in range(_DECODING_STEPS))
        seconds = (time.perf_counter() - start) * sequences / drawn
    tokens = held + (drawn - sequences) / 2
    read = 2 * models.parameters(model) + tokens * KvGeometry(model, 1, engine.dtype).unit_bytes.blocks
    return {"ms": seconds * 1e3, "tokens/s": sequences / seconds, "mean context": tokens / sequences, "GB": read / 1e9}


def prefill_operations(model: Architecture, length: int) -> int:
    """The layers' matmuls for every token, causal attention, and the head for the last token alone."""
    *layers, head = (2 * spec.inputs * spec.outputs for spec in model.lora_targets)
    pairs = length * (length + 1) // 2
    width = sum(layer.attention.num_heads * layer.attention.head_dim for layer in model.layers)
    return length * sum(layers) + head + 4 * pairs * width


def _prefill(engine: Engine) -> Values:
    prompts = new_prompts(engine.architecture.vocab_size, 1 + _PREFILLS, LONG_PROMPT)
    _, *seconds = (_generate(engine, [ids], max_tokens=1) for ids in prompts)
    return {
        "ms": statistics.median(seconds) * 1e3,
        "TFLOP": prefill_operations(engine.architecture, LONG_PROMPT) / 1e12,
    }


def _groups(engine: Engine, prompts: int = PROMPTS, length: int = CONTEXT, n: int = GROUP, **more: Any) -> Values:
    """The prompts' time counts too. A short run comes first, in which all samples meet, and captures the graphs."""
    for tokens in (min(TOKENS - 1, 32), TOKENS):
        ids = new_prompts(engine.architecture.vocab_size, prompts, length)
        seconds = _generate(engine, ids, n=n, max_tokens=tokens, **more)
    return {"tokens/s": prompts * n * TOKENS / seconds}


def _generate(engine: Engine, prompts: list[list[int]], lanes: Sequence[str] = ("",), **fields: Any) -> float:
    """Return the seconds that the steps took."""
    rollouts = [rollout(ids, seed=seed, **fields) for seed, ids in enumerate(prompts)]
    for one, lane in zip(rollouts, cycle(lanes)):
        engine.add(str(one.seed), one, lane=lane)
    missing, start = sum(one.n * one.max_tokens for one in rollouts), time.perf_counter()
    while engine.has_work:
        missing -= len(engine.step_columns().samples)
    if missing:
        raise RuntimeError(f"{missing} tokens were not drawn, as happens when logits are not finite")
    return time.perf_counter() - start
