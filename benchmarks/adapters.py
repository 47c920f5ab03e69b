"""What LoRA adapters cost through the whole stack, in tokens per second and in the time of an update."""

import shutil
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path

from benchmarks.servers import Server, regatta
from benchmarks.updates import FLAGS, WARM_UPS, make_new, post, started, timed
from benchmarks.workloads import WORKLOADS, Figures, Request, alternate, compare, settle, tokens_per_second
from orchestrator.checkpoints.adapter import linear_shapes
from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.hub import find_model
from orchestrator.settings import DEFAULT_MODEL
from tests.tiny import write_tiny_adapter

_RANK = 16
_FIXED_MODULES = [f"model.layers.{layer}.self_attn.q_proj" for layer in range(16)]
_FIXED_VALUES = 147_456
"""The adapter of a fixed size has this many values in each module: rank 128 on SmolLM2-135M, and 36 on SmolLM2-1.7B."""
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


def adapter_update(ours: Server, model: Path, scratch: Path, rounds: int) -> Figures:
    """Pause, update and resume with an adapter, against the same with the whole checkpoint.

    Beside any model but the default one, a second fleet serves that, and both get an adapter of the same size.
    """
    checkpoint = Path(shutil.copyfile(model / "model.safetensors", scratch / "full.safetensors"))
    sizes = {"full": checkpoint.stat().st_size}

    def cycle(server: Server, path: Path, file: Path) -> float:
        calls = ("/v1/pause", {"mode": "keep"}), ("/v1/update_weights", {"model_path": str(path)}), ("/v1/resume", None)
        return timed(partial(post, server, *calls), file)

    def full() -> float:
        make_new(checkpoint)
        return cycle(ours, checkpoint, checkpoint)

    def adapter(name: str, server: Server, base: Path, rank: int, **config: object) -> float:
        file = write_tiny_adapter(scratch / "adapter", base, next(_seeds), rank, **config) / "adapter_model.safetensors"
        sizes[name] = file.stat().st_size
        return cycle(server, file.parent, file)

    def fixed(name: str, server: Server, base: Path) -> float:
        rank = round(_FIXED_VALUES / sum(linear_shapes(Architecture.from_folder(base))[_FIXED_MODULES[0]]))
        return adapter(name, server, base, rank, target_modules=_FIXED_MODULES)

    contenders: dict[str, Callable[[], float]] = {
        "full": full,
        "adapter": partial(adapter, "adapter", ours, model, _RANK),
        "fixed size": partial(fixed, "fixed size", ours, model),
    }
    default, beside = find_model(DEFAULT_MODEL), "fixed size on the default model"
    with ExitStack() as servers:
        if model != default:
            small = servers.enter_context(started(regatta(scratch, "default-model", DEFAULT_MODEL, FLAGS)))
            contenders[beside] = partial(fixed, beside, small, default)
        alternate(WARM_UPS, **contenders)
        found = alternate(rounds, **contenders)
    post(ours, ("/v1/update_weights", {"model_path": str(model)}))  # Later measurements find no adapter.
    checkpoint.unlink()
    return {
        "MiB": {name: round(size / 2**20, 1) for name, size in sizes.items()},
        "seconds": {name: round(statistics.median(seconds), 2) for name, seconds in found.items()},
        "adapter against full": compare(found, "adapter", "full"),
    } | ({"against the default model": compare(found, "fixed size", beside)} if beside in found else {})
