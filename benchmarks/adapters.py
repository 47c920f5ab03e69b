"""What LoRA adapters cost through the whole stack, in tokens per second and in the time of an update."""

import shutil
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path

from benchmarks.servers import Server, regatta
from benchmarks.updates import FLAGS, WARM_UPS, make_new, post, started, timed
from benchmarks.workloads import WORKLOADS, Figures, Request, alternate, compare, settle, tokens_per_second
from orchestrator.checkpoints.adapter_layout import linear_shapes
from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.hub import find_model
from orchestrator.checkpoints.layout import ADAPTER_FILE
from orchestrator.settings import DEFAULT_MODEL
from tests.tiny import write_tiny_adapter

_RANK = 16
_FIXED_MODULES = [f"model.layers.{layer}.self_attn.q_proj" for layer in range(16)]
_FIXED_VALUES = 147_456
"""The adapter of a fixed size has this many values in each module: rank 128 on SmolLM2-135M, and 36 on SmolLM2-1.7B."""
_ADAPTERS_KEPT = 3
"""After this many adapters, the store has deleted the full versions from before them."""
_seeds = count()


def adapter_groups(ours: Server, model: Path, scratch: Path, rounds: int) -> Figures:
    """`groups` with another adapter for each of its prompts, against the base. They adapt all linear layers."""
    names = [f"adapter-{number}" for number in range(len(WORKLOADS["groups"]()))]
    for name in names:
        folder = write_tiny_adapter(scratch / "adapter", model, next(_seeds), _RANK)
        post(ours, ("/v1/update_weights", {"model_path": str(folder), "policy": name}))

    def adapted() -> list[Request]:
        return [request._replace(policy=name) for request, name in zip(WORKLOADS["groups"](), names, strict=True)]

    def rate(requests: Callable[[], list[Request]]) -> float:
        settle()
        return tokens_per_second(ours.http, requests())

    tokens_per_second(ours.http, adapted())
    found = alternate(rounds, adapters=partial(rate, adapted), base=partial(rate, WORKLOADS["groups"]))
    post(ours, *(("/v1/drop_policy", {"policy": name}) for name in names))
    return compare(found, "adapters", "base")


def _cycle(server: Server, path: Path, file: Path) -> float:
    body = {"model_path": str(path), "delta": False}
    calls = ("/v1/pause", {"mode": "keep"}), ("/v1/update_weights", body), ("/v1/resume", None)
    return timed(partial(post, server, *calls), file)


def _adapter_cycle(server: Server, base: Path, scratch: Path, rank: int, **config: object) -> float:
    folder = write_tiny_adapter(scratch / "adapter", base, next(_seeds), rank, **config)
    return _cycle(server, folder, folder / ADAPTER_FILE)


def _take_adapter_off(server: Server, model: Path) -> None:
    post(server, ("/v1/update_weights", {"model_path": str(model)}))


def adapter_update(ours: Server, model: Path, scratch: Path, rounds: int) -> Figures:
    """Pause, update and resume with an adapter, against the same with the whole checkpoint."""
    checkpoint = Path(shutil.copyfile(model / "model.safetensors", scratch / "full.safetensors"))

    def full() -> float:
        make_new(checkpoint)
        return _cycle(ours, checkpoint, checkpoint)

    contenders: dict[str, Callable[[], float]] = {
        "full": full,
        "adapter": partial(_adapter_cycle, ours, model, scratch, _RANK),
    }
    alternate(WARM_UPS, **contenders)
    found = alternate(rounds, **contenders)
    _take_adapter_off(ours, model)
    files = {"full": checkpoint, "adapter": scratch / "adapter" / ADAPTER_FILE}
    sizes = {name: round(file.stat().st_size / 2**20, 1) for name, file in files.items()}
    checkpoint.unlink()
    return {"MiB": sizes} | compare(found, "adapter", "full")


def adapter_growth(ours: Server, model: Path, scratch: Path, rounds: int) -> Figures:
    """The same with an adapter of a fixed size, against a second fleet that serves the default model.

    No whole checkpoint takes turns with these, because an update soon after one can take seconds longer.
    """

    def fixed(server: Server, base: Path) -> float:
        rank = round(_FIXED_VALUES / sum(linear_shapes(Architecture.from_folder(base))[_FIXED_MODULES[0]]))
        return _adapter_cycle(server, base, scratch, rank, target_modules=_FIXED_MODULES)

    with started(regatta(scratch, "default-model", DEFAULT_MODEL, FLAGS)) as small:
        contenders = {"model": partial(fixed, ours, model), "default": partial(fixed, small, find_model(DEFAULT_MODEL))}
        alternate(_ADAPTERS_KEPT, **contenders)
        found = alternate(rounds, **contenders)
    _take_adapter_off(ours, model)
    return compare(found, "model", "default")
