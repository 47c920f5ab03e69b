"""The host's time for a decoding step of 256 sequences. The real cuda back end runs over a device that does nothing."""

import argparse
import os
import statistics
import time
from typing import Any

from benchmarks.gpu import models
from workers.engine import Engine

SEQUENCES, GROUP, STEPS = 256, 16, 200
# The host's work depends on the size and grouping of the heads, which are Qwen3-8B's, and not on the other sizes.
CONFIG = {
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "vocab_size": 1000,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
}


def _nothing(*_: Any) -> None:
    pass


def _start(context: int) -> Engine:
    os.environ["TRITON_INTERPRET"] = "1"
    blocks = (SEQUENCES // GROUP * context + 2 * SEQUENCES * STEPS) // 16
    engine = models.start(CONFIG, device="cpu", num_kv_blocks=blocks)
    backend: Any = engine.backend
    backend.tuning = backend.tuning.for_gpu(90, 132)
    device = backend.device
    device.queue_upload, device.capture, device.mark = _nothing, lambda _: _nothing, lambda: _nothing
    device.queue_download = lambda pinned, _: pinned.fill(7)
    return engine


def measure(context: int) -> float:
    """Milliseconds of processor time for a step."""
    engine = _start(context)
    for index in range(SEQUENCES // GROUP):
        prompt = models.prompt(context, engine.architecture.vocab_size, index)
        engine.add(str(index), models.rollout(prompt, n=GROUP, seed=index, max_tokens=2 * STEPS))
    while engine.stats().waiting:
        engine.step_columns()
    for _ in range(20):
        engine.step_columns()
    tokens, start = engine.stats().generated_tokens, time.process_time()
    for _ in range(STEPS // 2):
        engine.step_columns()
    elapsed = time.process_time() - start
    assert engine.stats().generated_tokens - tokens == SEQUENCES * STEPS // 2
    return elapsed / (STEPS // 2) * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--contexts", type=int, nargs="+", default=[512, 4000], help="The prompts' lengths.")
    asked = parser.parse_args()
    for context in asked.contexts:
        times = [measure(context) for _ in range(asked.rounds)]
        print(f"prompts of {context}: {statistics.median(times):.2f} ms ({min(times):.2f} to {max(times):.2f})")


if __name__ == "__main__":
    main()
