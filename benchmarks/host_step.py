"""The host's time for a decoding step of 256 sequences, with the device's work left out, beside release 0.1's.

Each round runs this file once in each Python. Here the engine drives the real cuda back end, over a device that does
nothing. In the release it drives kernels that do nothing, so the release is not charged for dispatching its operators.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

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


def _current_engine(settings: Any, base: Path) -> tuple[Any, Callable[[], object]]:
    os.environ["TRITON_INTERPRET"] = "1"
    from workers.backends.cuda.tuning import Tuning
    from workers.engine import Engine
    from workers.model.weights import build_weights

    engine = Engine(settings(kernels="cuda"), base)
    backend: Any = engine.backend
    backend.tuning = Tuning.for_gpu(90, 132)
    device = backend.device
    device.queue_upload, device.capture, device.mark = _nothing, lambda _: _nothing, lambda: _nothing
    device.queue_download = lambda pinned, _: pinned.fill(7)
    model = engine.architecture
    shapes = model.tensor_shapes()
    weights = build_weights(lambda name: np.zeros(shapes[name], np.uint16), model, backend.begin_staging())
    engine.assign("", weights, None, "0", 0, keep_kv=False)
    return engine, engine.step_columns


def _released_engine(settings: Any, base: Path) -> tuple[Any, Callable[[], object]]:
    from workers.model.choice import Chosen

    from workers.engine import Engine

    def finish(_: object, choices: list[object]) -> list[Any]:
        return [Chosen(int(token), logprob, []) for token, logprob in np.full((len(choices), 2), 7.0).tolist()]

    engine: Any = Engine(settings(kernels="portable"), base)
    step = SimpleNamespace(finish=finish, **dict.fromkeys(("repeat", "linear", "norm", "logit_rows"), _nothing))
    engine._runner.kernels = SimpleNamespace(begin=lambda _: step, copy_block=_nothing)
    engine.assign("", SimpleNamespace(final_norm=None, head=None), None, "0", 0, keep_kv=False)
    return engine, engine.step


def measure(released: bool, context: int) -> float:
    """Milliseconds of processor time for a step."""
    from orchestrator.protocol.rollouts import Rollout
    from orchestrator.settings import EngineSettings

    def settings(kernels: Any) -> EngineSettings:
        blocks = (SEQUENCES // GROUP * context + 2 * SEQUENCES * STEPS) // 16
        return EngineSettings(device="cpu", kernels=kernels, max_num_seqs=SEQUENCES, num_kv_blocks=blocks)

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        engine, step = (_released_engine if released else _current_engine)(settings, Path(folder))
    for index in range(SEQUENCES // GROUP):
        prompt = np.random.default_rng(index).integers(1000, size=context).tolist()
        engine.add(str(index), Rollout(prompt_token_ids=prompt, n=GROUP, seed=index, ignore_eos=True))
    while engine.stats().waiting:
        step()
    for _ in range(20):
        step()
    tokens, start = engine.stats().generated_tokens, time.process_time()
    for _ in range(STEPS // 2):
        step()
    elapsed = time.process_time() - start
    assert engine.stats().generated_tokens - tokens == SEQUENCES * STEPS // 2
    return elapsed / (STEPS // 2) * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release-python", required=True, help="A Python in which release 0.1 is installed.")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--contexts", type=int, nargs="+", default=[512, 4000], help="The prompts' lengths.")
    asked = parser.parse_args()
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(python: str, released: bool, variables: dict[str, str] | None) -> list[float]:
        code = f"import runpy; measure = runpy.run_path({__file__!r})['measure']\n"
        code += f"print([measure({released}, context) for context in {asked.contexts}])"
        return list(json.loads(subprocess.check_output([python, "-P", "-c", code], env=variables)))

    rounds = [
        (run(sys.executable, False, None), run(asked.release_python, True, environment)) for _ in range(asked.rounds)
    ]
    for place, context in enumerate(asked.contexts):
        ours, theirs = ([one[side][place] for one in rounds] for side in (0, 1))
        ratios = [mine / other for mine, other in zip(ours, theirs, strict=True)]
        print(
            f"prompts of {context}: {statistics.median(ours):.2f} ms against {statistics.median(theirs):.2f} ms, "
            f"ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    main()
