"""Reads a checkpoint, however a trainer saved it, as exactly the tensors of an architecture."""

import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar

import numpy as np

from orchestrator.checkpoints.architecture import EMBEDDING, OUTPUT_HEAD, Architecture
from orchestrator.checkpoints.files import open_file
from orchestrator.checkpoints.layout import weight_files
from orchestrator.checkpoints.names import SINGLE_EXPERT, in_prediction_layers, own_name, single_experts
from orchestrator.checkpoints.shard import Shard, StoredParts, StoredTensor
from orchestrator.checkpoints.tensors import DTYPES, Joined, Tensor, Tensors, bits
from orchestrator.checkpoints.weight_specs import Shapes
from orchestrator.errors import InvalidCheckpoint

T = TypeVar("T", bound=Tensor)
NOT_TIED = f"tensor {OUTPUT_HEAD} differs from {EMBEDDING}, but the model has tie_word_embeddings"

# torch.compile, DDP, FSDP and activation checkpointing each add a level to the names of what they wrap.
_WRAPPERS = {"_orig_mod", "module", "_fsdp_wrapped_module", "_fpw_module", "_checkpoint_wrapped_module"}
_PEFT_LEVELS = re.compile(r"^base_model\.model\.|\.base_layer\b|\.modules_to_save\.[^.]+")
_DERIVED_BUFFERS = {"inv_freq", "original_inv_freq", "cos_cached", "sin_cached", "_extra_state"}


@contextmanager
def open_checkpoint(
    source: Path, architecture: Architecture, *, within: Path | None = None, merged: bool = False
) -> Iterator[dict[str, Tensor]]:
    """Every shard is opened first and stays open, so that the trainer may delete the folder meanwhile."""
    with ExitStack() as files:
        paths = weight_files(source, within, merged=merged)
        shards = [Shard(path, files.enter_context(open_file(path, within))) for path in paths]
        given = [tensor for shard in shards for tensor in shard.tensors.values()]
        yield as_model(source, given, architecture, merged=merged)
        for shard in shards:
            shard.check_unchanged()


def as_model(
    source: Path | str, given: Iterable[Tensor], architecture: Architecture, *, merged: bool = False
) -> dict[str, Tensor]:
    """Return exactly the architecture's tensors, in its order, or raise. Error messages begin with `source`."""
    found = by_canonical_name(source, given, architecture, merged=merged)
    spare_head = found.pop(OUTPUT_HEAD, None) if architecture.tied_embeddings else None
    if spare_head is not None:
        found.setdefault(EMBEDDING, spare_head)
    shapes = architecture.tensor_shapes()
    split = single_experts(architecture) if any(map(SINGLE_EXPERT.search, found)) else {}
    forms = {name: split[name] if name in split and name not in found else {name: shapes[name]} for name in shapes}
    _check_match(source, found, {part: shape for form in forms.values() for part, shape in form.items()})
    tensors = {
        name: _joined(name, shapes[name], [found[part] for part in form], name in architecture.float32_tensors)
        for name, form in forms.items()
    }
    if spare_head is not None and spare_head is not tensors[EMBEDDING]:
        _check_tied(source, spare_head, tensors[EMBEDDING])
    return tensors


def _joined(name: str, shape: tuple[int, ...], parts: list[Tensor], in_float32: bool) -> Tensor:
    first = parts[0]
    dtype = "F32" if in_float32 or any(part.dtype != first.dtype for part in parts) else first.dtype
    if (first.dtype, first.shape) == (dtype, shape):
        return first
    stored = [part for part in parts if isinstance(part, StoredTensor) and part.dtype == dtype]
    return StoredParts(name, dtype, shape, stored) if len(stored) == len(parts) else Joined(name, dtype, shape, parts)


def by_canonical_name(
    source: Path | str, given: Iterable[T], architecture: Architecture, *, merged: bool = False, whole: bool = True
) -> dict[str, T]:
    """Return the tensors that the text model needs, though experts may still be single. A delta is not `whole`.

    `merged` is the caller's promise that these are a PEFT model's tensors, after its `merge_adapter()`.
    """
    found: dict[str, T] = {}
    for tensor in given:
        parts = unwrapped(tensor.name)
        is_adapter = any(part.startswith("lora_") for part in parts)
        if is_adapter and not merged:
            raise InvalidCheckpoint(
                f"{source} holds a LoRA adapter (found tensor {tensor.name}), whose scale only its config gives; "
                "publish the folder that PEFT saves, or a state dict with adapter_config=model.peft_config['default'], "
                "or after merge_adapter(), publish with merged=True"
            )
        if merged:
            if is_adapter or "original_module" in parts:  # PEFT trains a copy of such a module, in modules_to_save.
                continue
            parts = _PEFT_LEVELS.sub("", ".".join(parts)).split(".")
        name = own_name(".".join(parts), architecture)
        if name is None or is_derived(name):
            continue
        if (twin := found.get(name)) is not None:
            raise InvalidCheckpoint(f"{source} has tensor {name} twice: as {_place(twin)} and as {_place(tensor)}")
        found[name] = tensor
    for name in in_prediction_layers(found, architecture, whole=whole):
        del found[name]
    return found


def unwrapped(name: str) -> list[str]:
    """Split a tensor's name into its levels, without those that wrappers add."""
    return [part for part in name.split(".") if part not in _WRAPPERS]


def is_derived(name: str) -> bool:
    """Return whether this names a buffer that follows from the config, and so is not a weight."""
    return name.rpartition(".")[2] in _DERIVED_BUFFERS


def _place(tensor: Tensor) -> str:
    return f"{tensor.name} in {tensor.shard.path.name}" if isinstance(tensor, StoredTensor) else tensor.name


def _check_match(source: Path | str, found: Tensors, shapes: Shapes) -> None:
    missing = [name for name in shapes if name not in found]
    # transformers saves a shared expert even where the config has none, as tensors without values.
    unexpected = [tensor.name for name, tensor in found.items() if name not in shapes and 0 not in tensor.shape]
    problems = [
        f"{problem} tensor {names[0]}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")
        for problem, names in (("missing", missing), ("unexpected", unexpected))
        if names
    ]
    if problems:
        raise InvalidCheckpoint(f"{source}: {'; '.join(problems)}")
    for name, shape in shapes.items():
        check_form(source, found[name], shape)


def check_form(source: Path | str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.dtype not in DTYPES:
        raise InvalidCheckpoint(
            f"{source}: tensor {tensor.name} has unsupported dtype {tensor.dtype} (only {', '.join(DTYPES)})"
        )
    if tensor.shape != shape:
        raise InvalidCheckpoint(f"{source}: tensor {tensor.name} has shape {list(tensor.shape)}, not {list(shape)}")


def _check_tied(source: Path | str, head: Tensor, embedding: Tensor) -> None:
    check_form(source, head, embedding.shape)
    for pair in zip(embedding.pieces(), head.pieces(), strict=True):
        ours, theirs = pair if head.dtype == embedding.dtype else (piece.astype(np.float32) for piece in pair)
        # Bits are compared, so that a NaN in both is not reported as a difference.
        if not np.array_equal(bits(ours), bits(theirs)):
            raise InvalidCheckpoint(f"{source}: {NOT_TIED}")
