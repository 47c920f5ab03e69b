"""`make bench-gpu`: the cuda back end against the memory's bandwidth, cuBLAS and a peer's generation."""

import argparse
import gc
import statistics
import sys
import time
from collections.abc import Sequence
from itertools import count, cycle
from typing import Any

from benchmarks.gpu import models, peer
from benchmarks.gpu.models import INTERPRETED, prompt, rollout
from benchmarks.gpu.runs import bits_agree
from workers.backends.cuda.backend import CudaBackend
from workers.backends.cuda.kernels import matmul
from workers.backends.cuda.step import Part
from workers.backends.cuda.workspace import graph_rows
from workers.backends.geometry import KvGeometry
from workers.engine import Engine, Weights

# Under the interpreter the workloads only rehearse the code, and their figures mean nothing.
CONTEXT, STEPS, PROMPTS, REPEATS, ROWS = (20, 3, 2, 1, 64) if INTERPRETED else (512, 512, 32, 50, 2048)
LONG_PROMPT, LONG_GROUP, ADAPTERS = (140, 2, 2) if INTERPRETED else (4000, 16, 8)
GROUP = 8


def _run(engine: Engine) -> None:
    while engine.has_work:
        engine.step_columns()


def decoding(engine: Engine, sequences: int, bandwidth: float) -> str:
    model, steps = engine.architecture, min(STEPS, 100)
    for seed in range(sequences):
        engine.add(str(seed), rollout(prompt(CONTEXT, model.vocab_size, seed), max_tokens=2 * steps + 32))
    while len(engine.step_columns().samples) < sequences:
        pass
    engine.step_columns()
    start = time.perf_counter()
    drawn = sum(len(engine.step_columns().samples) for _ in range(steps))
    elapsed = time.perf_counter() - start
    for seed in range(sequences):
        engine.drop(str(seed))
    kv_values = sequences * (CONTEXT + steps / 2) * KvGeometry(model, 1, engine.dtype).block_values
    least = steps * 2 * (models.parameters(model) + kv_values) / bandwidth
    return f"{drawn / elapsed:,.0f} tokens/s, {least / elapsed:.0%} of what the bandwidth allows"


def groups(
    engine: Engine, prompts: list[list[int]], n: int, policies: Sequence[str | None] = (None,), **fields: Any
) -> float:
    """Tokens a second, with the prompts' time counted in."""
    start = time.perf_counter()
    for seed, (ids, policy) in enumerate(zip(prompts, cycle(policies))):
        engine.add(str(seed), rollout(ids, n=n, max_tokens=STEPS, seed=seed, **fields), lane=policy or "")
    _run(engine)
    return len(prompts) * n * STEPS / (time.perf_counter() - start)


def prefill_matmuls(backend: CudaBackend, weights: Weights) -> list[str]:
    """The four matmuls of a layer, as a step of `ROWS` tokens launches them, over the activations that it left."""
    launches = backend.launches(Part("layers", graph_rows(ROWS)), weights)
    lines, totals = [], [0.0, 0.0]
    for launch in [launch for launch in launches if launch.kernel is matmul.matmul][:4]:
        inputs, outputs = launch.constants["INPUTS"], launch.constants["OUTPUTS"]
        graph = backend.device.capture([launch] * REPEATS)
        rounds = []
        for _ in range(3):
            ours = peer.seconds(lambda graph=graph: (graph(), backend.device.mark()()), 1) / REPEATS
            rounds.append((ours, peer.matmul_seconds(ROWS, inputs, outputs, REPEATS)))
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        totals = [totals[0] + ours, totals[1] + theirs]
        rate = 2 * ROWS * inputs * outputs / ours / 1e12
        lines.append(f"  {inputs} inputs to {outputs} outputs: {rate:.0f} TFLOP/s, {theirs / ours:.0%}")
    return [f"Matmuls of {ROWS} rows: {totals[1] / totals[0]:.0%} of cuBLAS", *lines]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["Qwen3-8B", "Qwen3-0.6B"], default="Qwen3-8B")
    config = models.config_of(parser.parse_args().model)
    vocab, bandwidth = config["vocab_size"], peer.bandwidth()
    peer.give_back()
    print(f"Memory: {bandwidth / 1e9:,.0f} GB/s", flush=True)
    engine = models.start(
        config,
        max_num_batched_tokens=ROWS,
        max_model_len=2048 if INTERPRETED else 8192,
        num_kv_blocks=256 if INTERPRETED else None,
    )
    for sequences in (1, 4 if INTERPRETED else 64):
        print(f"Decoding {sequences}: {decoding(engine, sequences, bandwidth)}", flush=True)

    for seed in range(2):
        engine.add(str(seed), rollout(prompt(ROWS // 2, vocab, 1000 + seed), max_tokens=1))
    backend = engine.backend
    assert isinstance(backend, CudaBackend)
    # The step of `ROWS` tokens must be the last that the device runs.
    max_overlap_rows, backend.max_overlap_rows = backend.max_overlap_rows, 0
    _run(engine)
    backend.max_overlap_rows = max_overlap_rows
    print(*prefill_matmuls(backend, engine.lanes[""].weights), sep="\n", flush=True)

    bits = bits_agree(engine, 2 * CONTEXT + 77, min(STEPS, 32), crowd=min(PROMPTS, 30))
    print("Bits:", ", ".join(f"{name} {'equal' if equal else 'DIFFERENT'}" for name, equal in bits.items()), flush=True)

    seeds = count(2000)

    def new_prompts(number: int = PROMPTS, length: int = CONTEXT) -> list[list[int]]:
        return [prompt(length, vocab, next(seeds)) for _ in range(number)]

    prompts = new_prompts()
    ours = groups(engine, prompts, GROUP)
    print(f"Groups: {ours:,.0f} tokens/s", flush=True)
    print(f"Groups with top_p=0.9: {groups(engine, new_prompts(), GROUP, top_p=0.9) / ours:.0%} of that", flush=True)
    policies = [f"adapter {number}" for number in range(ADAPTERS)]
    for policy in policies:
        engine.assign(policy, engine.lanes[""].weights, models.random_adapter(engine, 16), "0", 0, keep_kv=False)
    print(
        f"Groups on {ADAPTERS} adapters: {groups(engine, new_prompts(), GROUP, policies) / ours:.0%} of that",
        flush=True,
    )
    print(f"Long groups: {groups(engine, new_prompts(LONG_GROUP, LONG_PROMPT), LONG_GROUP):,.0f} tokens/s", flush=True)
    engine.release(weights=True, kv_cache=True)
    gc.collect()
    name, seconds = peer.groups(config, prompts, GROUP, STEPS)
    theirs = PROMPTS * GROUP * STEPS / seconds
    print(f"Groups: {ours / theirs:.2f} times {name}, which gives {theirs:,.0f} tokens/s")
    sys.exit(not all(bits.values()))


if __name__ == "__main__":
    main()
