"""Each kernel's time in real steps, and each candidate tiling's. A kernel that a step launches is found by itself."""

import gc
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any
from unittest.mock import patch

from benchmarks.gpu import models
from benchmarks.gpu.figures import adapter_lanes, decoding
from benchmarks.gpu.models import INTERPRETED, MIXTURES, rollout
from benchmarks.gpu.parts import Steps
from benchmarks.gpu.results import Values
from benchmarks.gpu.runs import finish
from benchmarks.gpu.workloads import DECODING, LONG_PROMPT, TAIL, TAIL_CONTEXT, new_prompts
from orchestrator.checkpoints.architecture import Architecture
from workers.backends.cuda import timing
from workers.backends.cuda.device import open_device
from workers.backends.cuda.launch import Launch
from workers.backends.cuda.tuning import Tiling
from workers.backends.cuda.workspace import Layout
from workers.backends.setup import Setup
from workers.engine import Engine

_LEAST_LAUNCHES = 1 if INTERPRETED else 32
"""A graph has at least this many launches, so that its own start does not count."""


_STEPS: dict[str, Callable[[Engine], Values]] = {
    **{f"decoding {count}": lambda engine, count=count: _decoding(engine, count) for count in DECODING},
    "prefill": lambda engine: _prefill(engine, 0, LONG_PROMPT),
    f"{TAIL} tokens after {TAIL_CONTEXT:,}": lambda engine: _prefill(engine, TAIL_CONTEXT, TAIL),
    "top_p": lambda engine: _decoding(engine, DECODING[-1], top_p=0.9),
    "adapters": lambda engine: _decoding(engine, DECODING[-1], lanes=adapter_lanes(engine)),
}


def steps(model: str) -> Steps:
    engine = _start(models.config_of(model))
    for name, step in _STEPS.items():
        yield name, partial(step, engine)


def mixtures(_model: str) -> Steps:
    """The same steps, and then the sweep, for four layers of each model with experts."""
    longest = {} if INTERPRETED else {"max_position_embeddings": 2 * TAIL_CONTEXT}
    configs = {name: models.config_of(name, num_hidden_layers=4, **more | longest) for name, more in MIXTURES.items()}
    engines: dict[str, Engine] = {}

    def run(model: str, step: Callable[[Engine], Values]) -> Values:
        if model not in engines:
            _drop(engines)
            engines[model] = _start(configs[model])
        return step(engines[model])

    for model, (name, step) in product(configs, _STEPS.items()):
        yield f"{model}, {name}", partial(run, model, step)
    _drop(engines)
    for model, config in configs.items():
        yield from ((f"{model}, {name}", step) for name, step in _sweep(config))


def _drop(engines: dict[str, Engine]) -> None:
    """An engine's pool takes most of the device."""
    engines.clear()
    gc.collect()


def _start(config: dict[str, Any]) -> Engine:
    engine = models.start(config)
    # Without overlap scheduling, the workspace is left with the inputs of the step that was recorded last.
    engine.backend.max_overlap_rows = 0
    return engine


def _decoding(engine: Engine, sequences: int, **more: Any) -> Values:
    with decoding(engine, sequences, **more):
        return _kernels_of_next_step(engine)


def _prefill(engine: Engine, cached: int, new: int) -> Values:
    (ids,) = new_prompts(engine.architecture.vocab_size, 1, cached + new)
    if cached:
        finish(engine, rollout(ids[: cached + 1], max_tokens=1))
    engine.add("prefill", rollout(ids, max_tokens=1))
    found = _kernels_of_next_step(engine)
    engine.drop("prefill")
    return found


def _kernels_of_next_step(engine: Engine) -> Values:
    """Run a step, and then each kernel's launches in it by themselves. They cover all layers, so L2 holds no weight."""
    backend, alike = engine.backend, defaultdict(list)
    with patch.object(backend, "_replay", wraps=backend._replay) as replay:
        engine.step_columns()
    for call in replay.call_args_list:
        for launch in backend.launches(*call.args):
            alike[_name(launch)].append(launch)
    graphs = [launches * -(-_LEAST_LAUNCHES // len(launches)) for launches in alike.values()]
    each = [seconds / len(graph) for seconds, graph in zip(timing.seconds(backend.device, graphs), graphs, strict=True)]
    times = sorted(
        ((seconds * len(alike[name]), name) for seconds, name in zip(each, alike, strict=True)), reverse=True
    )
    total = {"all, µs": sum(seconds for seconds, _ in times) * 1e6}
    return total | {f"{len(alike[name])} of {name}, µs": seconds * 1e6 for seconds, name in times}


def _name(launch: Launch) -> str:
    sizes = [str(launch.constants[name]) for name in ("INPUTS", "OUTPUTS", "WIDTH") if name in launch.constants]
    return f"{launch.kernel.__name__} {' to '.join(sizes)}".strip()


def sweep(model: str) -> Steps:
    """It needs no engine, so it also names a candidate whose fault keeps an engine from starting."""
    return _sweep(models.config_of(model))


def _sweep(config: dict[str, Any]) -> Steps:
    device = open_device("cpu" if INTERPRETED else "gpu:0")
    tuning, limits = device.tuning, {}
    if INTERPRETED:
        tuning = replace(tuning, candidates={kernel: 2 * tilings for kernel, tilings in tuning.candidates.items()})
        limits = {"max_num_seqs": 2, "max_num_batched_tokens": 40, "max_model_len": 40}
    with models.folder_of(config) as folder:
        layout = Layout.of(Setup(models.settings(**limits), Architecture.from_config(config), folder, "cpu"))
    for problem, run in timing.sweep(device, layout, tuning):
        yield f"{problem.kernel} {problem.shape}, {problem.height} rows", partial(_candidates, run)


def _candidates(run: Callable[[], timing.Trial]) -> Values:
    def name(tiling: Tiling) -> str:
        return " ".join(f"{field}={size}" for field, size in tiling._asdict().items() if size)

    trial = run()
    found: Values = {"fastest with equal bits": name(trial.results[trial.best].tiling)}
    # The first candidate is the reference, and is rejected only if it wrote nothing.
    rejected = " (other bits)" if trial.results[0].same_bits else " (not compared)"
    for tiling, seconds, same_bits in trial.results:
        if seconds is None:
            found[name(tiling)] = "cannot run here"
        else:
            found[f"{name(tiling)}{'' if same_bits else rejected}, µs"] = seconds * 1e6
    return found
