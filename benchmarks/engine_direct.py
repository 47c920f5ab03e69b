"""Output tokens per second of the engine alone, with no Redis, Celery or HTTP."""

import argparse
import random
import time
from pathlib import Path

from huggingface_hub import snapshot_download

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.rollouts import Rollout
from orchestrator.settings import DEFAULT_MODEL, EngineSettings
from workers.engine import Engine

WORKLOADS = {
    "groups": {"prompts": 8, "length": 128, "n": 8, "max_tokens": 64},
    "groups-top-p": {"prompts": 8, "length": 128, "n": 8, "max_tokens": 64, "top_p": 0.9},
    "one-stream": {"prompts": 1, "length": 128, "n": 1, "max_tokens": 64},
    "long-groups": {"prompts": 4, "length": 1024, "n": 8, "max_tokens": 256},
}


def measure(engine: Engine, vocab_size: int, prompts: int, length: int, **fields: float) -> float:
    """The prompts are fresh each time, so that no round gains from the prefix cache."""
    started, before = time.perf_counter(), engine.stats().generated_tokens
    for index in range(prompts):
        prompt = random.choices(range(vocab_size), k=length)
        engine.add(str(index), Rollout.parse({"prompt_token_ids": prompt, "seed": index, "ignore_eos": True, **fields}))
    while engine.has_work:
        engine.step()
    return (engine.stats().generated_tokens - before) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Engine settings come from REGATTA_* variables.")
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="hub id or folder")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    folder = Path(arguments.model)
    if not folder.is_dir():
        folder = Path(snapshot_download(arguments.model, allow_patterns=["*.json", "*.safetensors"]))
    engine = Engine(EngineSettings(), folder)
    engine.swap(engine.load(folder), "0", 0, keep_kv=False)
    vocab_size = Architecture.from_folder(folder).vocab_size
    for name in arguments.workloads:
        rates = [measure(engine, vocab_size, **WORKLOADS[name]) for _ in range(arguments.rounds)]
        print(f"{name}: {', '.join(f'{rate:.1f}' for rate in rates)} tokens/s")


if __name__ == "__main__":
    main()
