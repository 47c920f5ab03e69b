"""Reads a LoRA adapter that PEFT saved, as three float32 tensors for each module that it adapts.

They are `<module>.lora_A.weight` [rank, inputs], `<module>.lora_B.weight` [outputs, rank] and `<module>.scale` [1].
The module's output gains `scale * B @ (A @ x)`.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.checkpoints.adapter_config import MERGE_INSTEAD, AdapterConfig
from orchestrator.checkpoints.architecture import EMBEDDING, Architecture
from orchestrator.checkpoints.files import exists, open_file, read_json
from orchestrator.checkpoints.layout import ADAPTER_CONFIG, ADAPTER_FILE, adapter_folder
from orchestrator.checkpoints.reader import check_form, is_derived, unwrapped
from orchestrator.checkpoints.saves import Save, Written
from orchestrator.checkpoints.shard import Shard
from orchestrator.checkpoints.tensors import Tensor, Tensors
from orchestrator.errors import InvalidCheckpoint

# A PEFT model's own state dict has the adapter's name before `weight`, and a saved adapter does not.
_HALF = re.compile(r"(?P<module>.+)\.(?P<half>lora_[AB])(?:\.(?P<adapter>[^.]+))?\.weight")
_PEFT_LEVELS = re.compile(r"^base_model\.model\.|\.base_layer\b")
_EMBEDDING_MODULE = EMBEDDING.removesuffix(".weight")


@dataclass(frozen=True)
class PeftAdapter:
    """An adapter whose names and shapes have been checked against its config and the model."""

    halves: dict[str, Tensor]
    """The A and B of each module under their canonical names, in the types that they came in."""
    scales: dict[str, float]
    rank: int
    """The largest rank of its modules."""
    base_copies: dict[str, Tensor]
    """Tensors of the base model that came with it. PEFT saves the output head beside an adapter that targets it."""
    trained_on: str
    """The model that its config names, if any."""
    save: Save | None = None

    @property
    def tensors(self) -> Tensors:
        """The adapter as the store keeps it."""
        tensors: dict[str, Tensor] = {}
        for module, scale in self.scales.items():
            for name in (f"{module}.lora_A.weight", f"{module}.lora_B.weight"):
                tensors[name] = _Float32(name, self.halves[name].shape, self.halves[name].pieces)
            tensors[f"{module}.scale"] = _Float32(f"{module}.scale", (1,), partial(np.full, (1, 1), scale))
        return tensors

    def check_base(self, source: Path | str, base: Tensors, label: str) -> None:
        """PEFT would load the copies over the base's own tensors, so they may differ from those only by rounding."""
        for name, copy in self.base_copies.items():
            original = base[name if name in base else EMBEDDING]
            for ours, theirs in zip(original.pieces(), copy.pieces(), strict=True):
                if not (_rounds_to(ours, theirs) or _rounds_to(theirs, ours)):
                    raise InvalidCheckpoint(
                        f"{source}: tensor {copy.name} differs from that of the base, version {label!r}, and an "
                        f"adapter cannot change it; name the right `base`, or {MERGE_INSTEAD}"
                    )


@contextmanager
def open_adapter(source: Path, architecture: Architecture, *, within: Path | None = None) -> Iterator[PeftAdapter]:
    if (folder := adapter_folder(source, within)) is None:
        folder = source
        open_file(folder / ADAPTER_FILE, within).close()  # This says so if there is no adapter at all.
    path = adapter_file(folder)
    with open_file(folder / ADAPTER_CONFIG, within) as file:
        opened = {folder / ADAPTER_CONFIG: Written.of(file, os.fstat(file.fileno()))}
    config = read_json(folder / ADAPTER_CONFIG, within)
    with open_file(path, within) as file:
        shard = Shard(path, file)
        adapter = as_adapter(folder, shard.tensors.values(), config, architecture)
        yield replace(adapter, save=Save.of(folder, opened | {path: Written.of(file, shard.opened_as)}))
        shard.check_unchanged()


def adapter_file(folder: Path) -> Path:
    """Return the file with a PEFT folder's tensors, or say what the folder lacks."""
    path = folder / ADAPTER_FILE
    if not exists(path) and exists(pickle := path.with_suffix(".bin")):
        raise InvalidCheckpoint(f"{pickle} is a pickle, which is never loaded; save the adapter as safetensors")
    for name in (ADAPTER_FILE, ADAPTER_CONFIG):
        if not exists(folder / name):
            raise InvalidCheckpoint(f"{folder} is a LoRA adapter that lacks its {name}; it may be half-written")
    return path


def as_adapter(
    source: Path | str, given: Iterable[Tensor], config: Mapping[str, Any], architecture: Architecture
) -> PeftAdapter:
    """Check an adapter's tensors against its config and the model. Error messages begin with `source`."""
    settings, linears = AdapterConfig.read(config), linear_shapes(architecture)
    halves, base_copies = _sorted_out(source, given, architecture)
    modules = [name for name in linears if f"{name}.lora_A.weight" in halves or f"{name}.lora_B.weight" in halves]
    if not modules:
        raise InvalidCheckpoint(f"{source} has no lora_A or lora_B tensors")
    if (targets := settings.targets([_EMBEDDING_MODULE, *linears])) is not None:
        _check_targets(source, modules, targets)
    layers = settings.layers(modules)
    for module, layer in layers.items():
        outputs, inputs = linears[module]
        for half, shape in (("lora_A", (layer.rank, inputs)), ("lora_B", (outputs, layer.rank))):
            if (tensor := halves.get(f"{module}.{half}.weight")) is None:
                raise InvalidCheckpoint(f"{source}: missing tensor {module}.{half}.weight")
            try:
                check_form(source, tensor, shape)
            except InvalidCheckpoint as error:
                raise InvalidCheckpoint(f"{error}; its config gives it rank {layer.rank}") from None
    scales = {module: layer.scale for module, layer in layers.items()}
    rank, trained_on = max(layer.rank for layer in layers.values()), config.get("base_model_name_or_path")
    return PeftAdapter(halves, scales, rank, base_copies, str(trained_on or ""))


def linear_shapes(architecture: Architecture) -> dict[str, tuple[int, ...]]:
    """Return (outputs, inputs) for each module that an adapter may change. A tied output head is one of them."""
    targets = architecture.lora_targets
    return {name: shape for matmul in targets for name, shape in matmul.adaptable.items()}


def _sorted_out(
    source: Path | str, given: Iterable[Tensor], architecture: Architecture
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the adapter's halves and the copies of the base's tensors, each by its canonical name."""
    shapes, linears = architecture.tensor_shapes() | architecture.head.shapes, linear_shapes(architecture)
    halves: dict[str, Tensor] = {}
    copies: dict[str, Tensor] = {}
    adapters = set()
    for tensor in given:
        name = _PEFT_LEVELS.sub("", ".".join(unwrapped(tensor.name)))
        if (match := _HALF.fullmatch(name)) and match["module"] in linears:
            name, found = f"{match['module']}.{match['half']}.weight", halves
            adapters.add(match["adapter"] or "default")
        elif name in shapes:
            check_form(source, tensor, shapes[name])
            found = copies
        elif is_derived(name):
            continue
        else:
            raise InvalidCheckpoint(f"{source}: tensor {tensor.name} {_why_unexpected(name)}")
        if len(adapters) > 1:
            raise InvalidCheckpoint(
                f"{source} holds the adapters {' and '.join(sorted(adapters))}; "
                "choose one with get_peft_model_state_dict(model, adapter_name=...)"
            )
        if (twin := found.setdefault(name, tensor)) is not tensor:
            raise InvalidCheckpoint(f"{source} has tensor {name} twice: as {twin.name} and as {tensor.name}")
    return halves, copies


def _why_unexpected(name: str) -> str:
    if name.startswith(f"{_EMBEDDING_MODULE}.lora_"):
        return f"adapts the embeddings, which is not supported; leave embed_tokens out, or {MERGE_INSTEAD}"
    if "lora_magnitude_vector" in name:
        return f"is DoRA's, which is not supported; {MERGE_INSTEAD}"
    return "is not the lora_A or lora_B weight of one of this model's linear layers"


def _check_targets(source: Path | str, modules: list[str], targets: set[str]) -> None:
    if _EMBEDDING_MODULE in targets:
        raise InvalidCheckpoint(f"{source}: its config {_why_unexpected(f'{_EMBEDDING_MODULE}.lora_')}")
    for problem, names in (
        ("has no tensors for {}, which its config targets", sorted(targets.difference(modules))),
        ("has tensors for {}, which its config does not target", [name for name in modules if name not in targets]),
    ):
        if names:
            which = names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
            raise InvalidCheckpoint(f"{source} {problem.format(which)}")


def _rounds_to(values: np.ndarray, rounded: np.ndarray) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(values.astype(np.float32).astype(rounded.dtype), rounded)


@dataclass(frozen=True)
class _Float32:
    name: str
    shape: tuple[int, ...]
    read: Callable[[], Iterable[np.ndarray]]
    """It gives the pieces in their own type."""
    dtype: str = "F32"

    def pieces(self, into: np.ndarray | None = None) -> Iterator[np.ndarray]:
        done = 0
        for piece in self.read():
            converted = np.empty(len(piece), np.float32) if into is None else into[done : done + len(piece)]
            with np.errstate(over="ignore"):  # Whoever reads the tensor refuses an infinity by name.
                converted[:] = piece
            done += len(piece)
            yield converted
