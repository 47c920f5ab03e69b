"""Reads a Paddle, PyTorch or NumPy state dict as a checkpoint or an adapter, bit for bit, without importing them."""

import json
import math
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from orchestrator.checkpoints.adapter import as_adapter
from orchestrator.checkpoints.architecture import OUTPUT_HEAD, Architecture
from orchestrator.checkpoints.reader import as_model
from orchestrator.checkpoints.tensors import PIECE, TORCH_DTYPES, Tensors, regrouped
from orchestrator.checkpoints.weight_specs import ExpertMatmul, Shapes
from orchestrator.errors import InvalidCheckpoint, InvalidRequest

NAME = "the state dict"

_PROJECTIONS_FROM_HIDDEN = tuple(f"{name}_proj.weight" for name in ("q", "k", "v", "gate", "up"))
_LINEAR = re.compile(r"(_proj|in_proj_[a-z]+|_proj_with_mqa)\.weight$")
_GATE = re.compile(r"(gate|router|router\.layer)\.weight$")


@dataclass(frozen=True)
class _TrainerTensor:
    """It is converted only while it is read, so a model on a GPU passes through host memory a few tensors at a time."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    tensor: Any
    transposed: bool

    def pieces(self, into: np.ndarray | None = None) -> Iterator[np.ndarray]:
        if len(self.shape) == 3:
            return regrouped(self._slices(), self, PIECE, into)
        array = _as_array(self.tensor)
        values = np.ascontiguousarray(array.T if self.transposed else array).reshape(-1)
        if into is not None:
            into[:] = values
        return iter(np.split(values if into is None else into, range(PIECE, len(values), PIECE)))

    def _slices(self) -> Iterator[np.ndarray]:
        """A layer's fused experts may take gigabytes, so they leave the device a few at a time."""
        step = -(-PIECE // math.prod(self.shape[1:]))
        for first in range(0, self.shape[0], step):
            array = _as_array(self.tensor[first : first + step])
            yield (array.swapaxes(1, 2) if self.transposed else array).ravel()


def as_tensors(state: Mapping[str, Any], architecture: Architecture, *, merged: bool = False) -> Tensors:
    """Check the names, types and shapes, as the coordinator would for a checkpoint."""
    shapes = {name: tuple(tensor.shape) for name, tensor in state.items() if _is_tensor_of("paddle", tensor)}
    transposed = _paddle_linears(shapes) | _paddle_experts(shapes, architecture)
    return as_model(NAME, _trainer_tensors(state, transposed), architecture, merged=merged)


def adapter_tensors(state: Mapping[str, Any], config: Mapping[str, Any], architecture: Architecture) -> Tensors:
    """Check an adapter as the coordinator would, and return the tensors to send.

    A PEFT model's whole state dict also has the base. Only its vectors go along, as a cheap check of which base it is.
    """
    adapter = as_adapter(NAME, _trainer_tensors(state, set()), config, architecture)
    return adapter.halves | {name: copy for name, copy in adapter.base_copies.items() if len(copy.shape) == 1}


def plain_config(given: object) -> dict[str, Any]:
    """Turn a mapping, PEFT's `LoraConfig` or the `peft_config` of a model with one adapter into JSON's types."""
    if isinstance(given, Mapping) and len(given) == 1 and hasattr(only := next(iter(given.values())), "to_dict"):
        given = only
    fields = given.to_dict() if hasattr(given, "to_dict") else given
    if not isinstance(fields, Mapping):
        kind = type(given).__name__
        raise InvalidRequest(f"adapter_config: give PEFT's LoraConfig or a mapping, not {kind}", "adapter_config")
    # The order of the keys is kept, because the first of a rank_pattern that matches wins.
    config: dict[str, Any] = json.loads(json.dumps(dict(fields), default=_as_json, skipkeys=True))
    return config


def _as_json(value: Any) -> Any:
    if isinstance(value, set | frozenset | range):
        return list(value)
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _trainer_tensors(state: Mapping[str, Any], transposed: set[str]) -> list[_TrainerTensor]:
    tensors = []
    for name, tensor in state.items():
        if not name.endswith("_extra_state"):
            dtype, shape = _dtype(name, tensor), tuple(tensor.shape)
            flip = name in transposed
            tensors.append(_TrainerTensor(name, dtype, _flipped(shape) if flip else shape, tensor, flip))
    if not tensors:
        raise InvalidCheckpoint("the state dict is empty; a sharded model gathers its weights on one rank only")
    return tensors


def _is_tensor_of(framework: str, value: object) -> bool:
    """Check without importing the framework. If the trainer has not imported it, the value cannot be its tensor."""
    return isinstance(value, getattr(sys.modules.get(framework), "Tensor", ()))


def _dtype(name: str, tensor: Any) -> str:
    if _is_tensor_of("torch", tensor):
        if hasattr(tensor, "full_tensor") or tensor.is_meta:
            raise InvalidCheckpoint(f"tensor {name} is sharded or offloaded; gather a full state dict first")
    elif not (isinstance(tensor, np.ndarray) or _is_tensor_of("paddle", tensor)):
        kind = type(tensor).__name__
        raise InvalidCheckpoint(f"{name} is a {kind}, not a Paddle, PyTorch or NumPy tensor; pass model.state_dict()")
    spelled = str(tensor.dtype).rpartition(".")[2].lower()
    if spelled not in TORCH_DTYPES:
        raise InvalidCheckpoint(f"tensor {name} is {spelled}; convert it to float32, float16 or bfloat16")
    return TORCH_DTYPES[spelled]


def _as_array(tensor: Any) -> np.ndarray:
    if isinstance(tensor, np.ndarray):
        return tensor
    if _is_tensor_of("torch", tensor):
        torch, tensor = sys.modules["torch"], tensor.detach().cpu()
        array = (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()
    else:
        array = tensor.numpy()
    # Neither framework gives NumPy a bfloat16 array, so its bits come as 16-bit integers.
    if array.dtype.kind in "iu":
        array = array.view(ml_dtypes.bfloat16)
    return np.asarray(array)


def _flipped(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-2], *shape[-2:][::-1])


def _paddle_experts(shapes: Shapes, architecture: Architecture) -> set[str]:
    """Name the fused experts to transpose. Of a layer's two such tensors, at least one is not square."""
    stacks = (spec for spec in architecture.weights() if isinstance(spec, ExpertMatmul))
    wanted = {stack.shapes[stack.name] for stack in stacks}
    flipped = {name: shape for name, shape in shapes.items() if _flipped(shape) in wanted}
    return set(flipped) if set(flipped.values()) - wanted else set()


def _paddle_linears(shapes: Shapes) -> set[str]:
    """Name the weights to transpose. `paddle.nn.Linear` keeps (inputs, outputs), and checkpoints the reverse.

    A square matrix's shape does not show its layout, so it is taken to have the layout of the non-square ones.
    """
    hidden = next((shape[0] for name, shape in shapes.items() if name.endswith("input_layernorm.weight")), None)
    non_square = {name: shape for name, shape in shapes.items() if len(shape) == len(set(shape)) == 2}
    votes = {shape[0] == hidden for name, shape in non_square.items() if name.endswith(_PROJECTIONS_FROM_HIDDEN)}
    if hidden is not None and len(votes) != 1:
        raise InvalidCheckpoint(
            "the shapes do not show whether this model's linear weights are (inputs, outputs) or the reverse; "
            "publish NumPy arrays of (outputs, inputs)"
        )
    heads = {name for name, shape in non_square.items() if name.endswith(OUTPUT_HEAD) and shape[0] == hidden}
    # A router is a plain parameter in some models, so its own shape comes first.
    gates = {name for name in filter(_GATE.search, shapes) if shapes[name][:1] == (hidden,)}
    if votes != {True}:
        return heads | (gates & non_square.keys())
    return heads | gates | set(filter(_LINEAR.search, shapes))
