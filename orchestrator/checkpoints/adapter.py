"""Reads a LoRA adapter that PEFT saved, as three float32 tensors for each matrix that it adapts.

They are `<name>.lora_A.weight` [rank, inputs], `<name>.lora_B.weight` [outputs, rank] and `<name>.scale` [1]. For
experts, A and B have the number of experts as one more axis, at the start. The output gains `scale * B @ (A @ x)`.
"""

import itertools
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
from orchestrator.checkpoints.adapter_layout import (
    ADAPTS_EMBEDDINGS,
    NOT_A_HALF,
    Pair,
    adapted_pairs,
    linear_shapes,
    stored_rank,
)
from orchestrator.checkpoints.architecture import EMBEDDING, Architecture
from orchestrator.checkpoints.files import exists, open_file, read_json
from orchestrator.checkpoints.layout import ADAPTER_CONFIG, ADAPTER_FILE, adapter_folder
from orchestrator.checkpoints.names import SINGLE_EXPERT, own_name, single_experts
from orchestrator.checkpoints.reader import check_form, is_derived, unwrapped
from orchestrator.checkpoints.saves import Save, Written
from orchestrator.checkpoints.shard import Shard
from orchestrator.checkpoints.tensors import PIECE, Tensor, Tensors
from orchestrator.errors import InvalidCheckpoint

# A PEFT model's own state dict has the adapter's name before `weight`, and a saved adapter does not.
_HALF = re.compile(r"(?P<module>.+)\.(?P<half>lora_[AB])(?:\.(?P<adapter>[^.]+))?\.weight")
_WRAPPED = re.compile(r"\.base_layer\b")
_Read = Callable[[], Iterable[np.ndarray]]


@dataclass(frozen=True)
class PeftAdapter:
    """An adapter whose names and shapes have been checked against its config and the model."""

    halves: dict[str, Tensor]
    """Each A and B as PEFT saves it, in the type that it came in."""
    tensors: Tensors
    """The adapter as the store keeps it."""
    rank: int
    """The largest rank of its modules."""
    base_copies: dict[str, Tensor]
    """Tensors of the base model that came with it. PEFT saves the output head beside an adapter that targets it."""
    trained_on: str
    """The model that its config names, if any."""
    save: Save | None = None

    def check_base(self, source: Path | str, base: Tensors, label: str) -> None:
        """PEFT would load the copies over the base's own tensors, so they may differ from those only by rounding."""
        for name, copy in self.base_copies.items():
            if SINGLE_EXPERT.search(name):
                raise InvalidCheckpoint(f"{source} holds the base's {name} too; save it with save_pretrained")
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
    settings = AdapterConfig.read(config)
    halves, base_copies = _sorted_out(source, given, architecture)
    if not halves:
        raise InvalidCheckpoint(f"{source} has no lora_A or lora_B tensors for the text model")
    pairs = adapted_pairs(source, settings, architecture, dict.fromkeys(name.rsplit(".", 2)[0] for name in halves))
    for pair in pairs:
        _check_pair(source, pair, halves)
    shapes, tensors, ranks = linear_shapes(architecture), dict[str, Tensor](), []
    for name, group in itertools.groupby(pairs, lambda pair: pair.stored_as):
        parts = list(group)
        ranks.append(stored_rank(source, parts))
        tensors |= {tensor.name: tensor for tensor in _stored(name, shapes[name], ranks[-1], parts, halves)}
    return PeftAdapter(halves, tensors, max(ranks), base_copies, str(config.get("base_model_name_or_path") or ""))


def _check_pair(source: Path | str, pair: Pair, halves: Tensors) -> None:
    for name, shape in pair.shapes.items():
        if name not in halves:
            raise InvalidCheckpoint(f"{source}: missing tensor {name}")
        try:
            check_form(source, halves[name], shape)
        except InvalidCheckpoint as error:
            which = f"each of the {pair.experts} experts of {pair.stored_as}" if pair.experts > 1 else "it"
            raise InvalidCheckpoint(f"{error}; its config gives {which} rank {pair.rank}") from None


def _stored(name: str, shape: tuple[int, ...], rank: int, pairs: list[Pair], halves: Tensors) -> list[Tensor]:
    """Return one matrix's A, B and scale. They are read and rearranged only when their values are needed."""
    *experts, outputs, inputs = shape
    a_shape, b_shape = (*experts, rank, inputs), (*experts, outputs, rank)
    a, b = (halves[half] for half in pairs[0].shapes)
    read_a: _Read = a.pieces
    read_b: _Read = b.pieces
    scale = pairs[0].scale
    if pairs[0].place:
        read_a, read_b = partial(_gathered_a, a_shape, pairs, halves), partial(_gathered_b, b_shape, pairs, halves)
        scale = 1.0
    elif experts:
        read_b = partial(_fused_b, b, experts[0])
    return [
        _Float32(f"{name}.lora_A.weight", a_shape, read_a),
        _Float32(f"{name}.lora_B.weight", b_shape, read_b),
        _Float32(f"{name}.scale", (1,), partial(np.full, (1, 1), scale)),
    ]


def _fused_b(b: Tensor, experts: int) -> list[np.ndarray]:
    """A has a block of rows for each expert, but B's columns go through the experts in turn."""
    return _in_pieces(_values(b).reshape(b.shape[0], -1, experts).transpose(2, 0, 1))


def _gathered_a(shape: tuple[int, ...], pairs: list[Pair], halves: Tensors) -> list[np.ndarray]:
    stack = np.zeros(shape, np.float32)
    for pair, expert, _, ranks in _places(pairs):
        stack[expert, ranks] = _values(halves[f"{pair.module}.lora_A.weight"])
    return _in_pieces(stack)


def _gathered_b(shape: tuple[int, ...], pairs: list[Pair], halves: Tensors) -> list[np.ndarray]:
    """Each expert's modules may have scales of their own, so B takes those in."""
    stack = np.zeros(shape, np.float32)
    for pair, expert, outputs, ranks in _places(pairs):
        with np.errstate(over="ignore", invalid="ignore"):
            stack[expert, outputs, ranks] = _values(halves[f"{pair.module}.lora_B.weight"]) * pair.scale
    return _in_pieces(stack)


def _places(pairs: list[Pair]) -> Iterator[tuple[Pair, int, slice, slice]]:
    """Yield each pair with its expert, its outputs and its ranks in a stack. What no pair fills stays zero."""
    used: dict[int, int] = {}
    for pair in pairs:
        expert, first_output = pair.place or (0, 0)
        first_rank = used.get(expert, 0)
        used[expert] = first_rank + pair.rank
        yield pair, expert, slice(first_output, first_output + pair.outputs), slice(first_rank, used[expert])


def _values(tensor: Tensor) -> np.ndarray:
    return np.concatenate([piece.astype(np.float32) for piece in tensor.pieces()]).reshape(tensor.shape)


def _in_pieces(array: np.ndarray) -> list[np.ndarray]:
    return np.split(array.ravel(), range(PIECE, array.size, PIECE))


def _sorted_out(
    source: Path | str, given: Iterable[Tensor], architecture: Architecture
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the adapter's halves and the copies of the base's tensors. Those of a vision tower are left out."""
    shapes = architecture.tensor_shapes() | architecture.head.shapes
    for parts in single_experts(architecture).values():
        shapes |= parts
    halves: dict[str, Tensor] = {}
    copies: dict[str, Tensor] = {}
    adapters = set()
    for tensor in given:
        name = ".".join(unwrapped(tensor.name)).removeprefix("base_model.model.")
        if (own := own_name(_WRAPPED.sub("", name), architecture)) is None or is_derived(own):
            continue
        if match := _HALF.fullmatch(name):
            name, found = f"{match['module']}.{match['half']}.weight", halves
            adapters.add(match["adapter"] or "default")
        elif own in shapes:
            check_form(source, tensor, shapes[own])
            name, found = own, copies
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
    if ".embed_tokens.lora_" in name:
        return ADAPTS_EMBEDDINGS
    if "lora_magnitude_vector" in name:
        return f"is DoRA's, which is not supported; {MERGE_INSTEAD}"
    return NOT_A_HALF


def _rounds_to(values: np.ndarray, rounded: np.ndarray) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(values.astype(np.float32).astype(rounded.dtype), rounded)


@dataclass(frozen=True)
class _Float32:
    name: str
    shape: tuple[int, ...]
    read: _Read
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
