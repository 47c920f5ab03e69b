"""The host's time for a decoding step of 256 sequences. The real cuda back end runs over a device that does nothing.

Every sample draws the tokens of one JSON text, which follows the schema of the constrained cases.
"""

import argparse
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch
from uuid import uuid4

import numpy as np

from benchmarks.constraints import CREW
from benchmarks.gpu import models
from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.hub import find_model
from orchestrator.settings import DEFAULT_MODEL
from orchestrator.text.tokenizer import Tokenizer
from tests.engine.driving import FreeRows
from workers.engine import Engine
from workers.engine.speculation import MOST_DRAFTS
from workers.model.batch import Batch

SEQUENCES, GROUP, STEPS = 256, 16, 200
# The host's work depends on the vocabulary, and on the size and grouping of the heads, which are Qwen3-8B's.
CONFIG = {
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
}
CASES: dict[str, Callable[[], dict[str, Any]]] = {
    "plain": dict,
    "one schema": lambda: {"structured_outputs": {"json": json.dumps(CREW)}},
    "a new schema for each group": lambda: {"structured_outputs": {"json": json.dumps(CREW | {"title": uuid4().hex})}},
    "penalised": lambda: {"frequency_penalty": 0.1, "repetition_penalty": 1.1},
}
"""Each returns the fields of one group's rollout."""
CLOCKS = {"engine's thread": time.thread_time, "all threads": time.process_time, "elapsed": time.perf_counter}
_PERSON = {
    "name": "Ada Byron",
    "age": 36,
    "role": "helm",
    "active": True,
    "note": "She knows every rock on this coast.",
}


def _nothing(*_: Any) -> None:
    pass


def _start(model: Path, context: int) -> Engine:
    os.environ["TRITON_INTERPRET"] = "1"
    blocks = (SEQUENCES // GROUP * context + 2 * SEQUENCES * STEPS) // 16
    config = CONFIG | {"vocab_size": Architecture.from_folder(model).vocab_size}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        shutil.copy(model / "tokenizer.json", folder)
        engine = Engine(models.settings(device="cpu", num_kv_blocks=blocks), Path(folder))
    engine.assign("", models.random_weights(engine, 0), None, "0", 0, keep_kv=False)
    tokenizer = Tokenizer.from_folder(model)
    assert tokenizer is not None
    script = np.array(tokenizer.encode(json.dumps([_PERSON] * 30, separators=(",", ":")), add_special_tokens=False))

    backend: Any = engine.backend
    device, begin, drawn = backend.device, backend.begin, [script]

    def noting_tokens(batch: Batch, *more: Any) -> Any:
        for draws in batch.draws:
            drawn[0] = script[batch.positions[draws.logit_rows[draws.table["source"].astype(int)]] + 1 - context]
        return begin(batch, *more)

    backend.tuning, backend.begin = backend.tuning.for_gpu(90, 132), noting_tokens
    device.queue_upload, device.capture, device.mark = _nothing, lambda _: _nothing, lambda: _nothing
    device.queue_download = lambda pinned, _: np.copyto(pinned.T, drawn[0])
    return engine


def _fill(engine: Engine, groups: int, context: int, fields: Callable[[], dict[str, Any]]) -> None:
    for index in range(groups):
        prompt = models.prompt(context, engine.architecture.vocab_size, index)
        rollout = models.rollout(prompt, n=GROUP, seed=index, max_tokens=2 * STEPS, **fields())
        engine.compile_grammar(rollout)
        engine.add(str(index), rollout)
    while engine.stats().waiting:
        engine.step_columns()


def measure(engine: Engine, context: int, fields: Callable[[], dict[str, Any]]) -> np.ndarray:
    """Return the milliseconds that a step takes by each of the clocks."""
    _fill(engine, SEQUENCES // GROUP, context, fields)
    for _ in range(20):
        engine.step_columns()
    tokens, start = engine.stats().generated_tokens, np.array([clock() for clock in CLOCKS.values()])
    for _ in range(STEPS):
        engine.step_columns()
    elapsed: np.ndarray = np.array([clock() for clock in CLOCKS.values()]) - start
    assert engine.stats().generated_tokens - tokens == SEQUENCES * STEPS
    for index in range(SEQUENCES // GROUP):
        engine.drop(str(index))
    return elapsed / STEPS * 1000


def measure_drafts(engine: Engine, context: int) -> np.ndarray:
    """Return a step's milliseconds, the drafter's part of them, and its draft tokens.

    A quarter of the slots are taken, and drafts fill the other rows. The text repeats, so every guess goes deep.
    """
    speculation, seconds, steps = engine._stepper._speculation, [], 2 * STEPS // (MOST_DRAFTS + 2)

    def timed(method: Callable[..., Any], *arguments: Any) -> Any:
        start, result = time.perf_counter(), method(*arguments)
        seconds.append(time.perf_counter() - start)
        return result

    timers = {name: partial(timed, getattr(speculation, name)) for name in ("drafts", "after_step")}
    with patch.multiple(speculation, cost=FreeRows(), **timers):
        _fill(engine, SEQUENCES // GROUP // 4, context, dict)
        seconds.clear()
        drafts, start = engine.stats().draft_tokens, time.perf_counter()
        for _ in range(steps):
            engine.step_columns()
        elapsed = time.perf_counter() - start
    for index in range(SEQUENCES // GROUP):
        engine.drop(str(index))
    return np.array([1000 * elapsed, 1000 * sum(seconds), engine.stats().draft_tokens - drafts]) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--contexts", type=int, nargs="+", default=[512, 4000], help="The prompts' lengths.")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="The model whose vocabulary is used.")
    asked = parser.parse_args()
    for context in asked.contexts:
        engine = _start(find_model(asked.model), context)
        times = np.array([[measure(engine, context, one) for one in CASES.values()] for _ in range(asked.rounds)])
        for (case, name), (clock, label) in product(enumerate(CASES), enumerate(CLOCKS)):
            ours, ratios = times[:, case, clock], times[:, case, clock] / times[:, 0, clock]
            spread = f", {np.median(ratios):.2f} of plain ({ratios.min():.2f} to {ratios.max():.2f})" if case else ""
            print(f"prompts of {context}, {name}, {label}: {np.median(ours):.2f} ms{spread}")
        whole, drafter, drafts = np.median([measure_drafts(engine, context) for _ in range(asked.rounds)], axis=0)
        print(f"prompts of {context}, {drafts:.0f} draft tokens: {whole:.2f} ms, of which {drafter:.2f} in the drafter")


if __name__ == "__main__":
    main()
