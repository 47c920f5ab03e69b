"""The table of token columns. A column is one kind of value that each token has, such as its log-probability.

The log, its reader, results, continuation, episodes, the archive and `pad` all go through `COLUMNS`. So a new output
for each token is a new row there, and the code in the engine that produces its values.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import orjson

from orchestrator.errors import InvalidRequest
from orchestrator.protocol import json_pieces
from orchestrator.protocol.experts import NO_EXPERT, ExpertShape, PackedExperts, pack_rows
from orchestrator.protocol.masks import PackedMasks
from orchestrator.protocol.rollouts import Sampling

ID, LOGPROB = np.dtype("<i4"), np.dtype("<f8")

Placed = Sequence[tuple[int, slice, Any]]
"""Lists from results, each with the row and the positions that it takes in a padded batch."""


@dataclass(frozen=True)
class Column:
    """The values of some tokens are one array, with a row for each token. A result has them as a list."""

    name: str
    dtype: np.dtype[Any]
    """The type of a token's cell in a stored row."""
    axes: int = 0
    """The number of axes in one token's value."""
    asked_by: str | None = None
    """The sampling field that turns it on. Without one, every token has the column, and the archive keeps it."""
    is_always_listed: bool = True
    """Whether a result has the name even if the column was not asked for."""
    in_trajectories: bool = True
    pad_as: type | None = None
    """The type of its array in a `Batch`."""
    blank: int = 0
    """What a trajectory and a `Batch` have where no token was drawn."""

    def to_cells(self, values: Any) -> Any:
        return values

    def from_cells(self, cells: np.ndarray, words: bytes, order: np.ndarray) -> Any:
        """Return the values of the cells in this `order`. `words` are the bytes that follow a block's rows."""
        return cells.take(order, axis=0)

    def count(self, cells: np.ndarray) -> int:
        """Return how many items a result will list for these cells."""
        return cells.size

    def narrowed(self, values: Any, asked: int) -> Any:
        """Return what one rollout asked for, of values that were computed for several."""
        return values

    def join(self, parts: Sequence[Any]) -> Any:
        return np.concatenate(parts)

    def spread(self, parts: Sequence[tuple[int, Any]], length: int) -> Any:
        """Return a trajectory's values, from those of its turns. Each part has the position at which it starts."""
        values = np.full((length, *parts[0][1].shape[1:]), self.blank, self.dtype)
        for start, part in parts:
            values[start : start + len(part)] = part
        return values

    def to_json(self, values: Any) -> object:
        """Return a list for `json_pieces.encode`, in which NaN becomes `null`."""
        if values.size <= json_pieces.PIECE_ITEMS:
            return values
        return json_pieces.array(len(values), values.__getitem__, values[0].size)

    def parse(self, listed: Any, length: int, asked: int, vocab_size: int) -> Any:
        """Check the list that a result has for `length` tokens, and return its values."""
        values = numbers(self.name, listed, length, self.axes)
        if not np.isfinite(values).all():
            raise InvalidRequest(f"{self.name}: each must be a finite number")
        return self._ids(values, vocab_size) if self.dtype.kind == "i" else values

    def padded(self, placed: Placed, shape: tuple[int, int]) -> dict[str, np.ndarray]:
        """Return the column's arrays in a `Batch`, by their names."""
        if self.pad_as is None:
            return {}
        placed = [one for one in placed if one[1].start < one[1].stop]
        each = np.shape(placed[0][2][0]) if placed and self.axes else ()
        array: np.ndarray = np.full((*shape, *each), self.blank, self.pad_as)
        for row, positions, listed in placed:
            array[row, positions] = listed
        return {self.name: array}

    def _ids(self, values: np.ndarray, vocab_size: int) -> np.ndarray:
        if not ((values >= 0) & (values < vocab_size) & (values == values.round())).all():
            raise InvalidRequest(f"{self.name}: an id is outside the vocabulary of {vocab_size} tokens")
        return values.astype(ID)

    def _ragged(self, lists: Any, length: int, axes: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Return the length of each token's list, and their items end to end."""
        try:
            counts, items = list(map(len, lists)), list(chain.from_iterable(lists))
        except TypeError:
            raise InvalidRequest(f"{self.name}: must have a list for each token") from None
        return numbers(self.name, counts, length).astype(np.int64), numbers(self.name, items, len(items), axes)


class _TopLogprobs(Column):
    """A token's row has the likeliest tokens first. Minus infinity marks the empty places, which come last."""

    def empty(self, length: int, width: int) -> np.ndarray:
        return np.full((length, width), np.array((0, -np.inf), self.dtype))

    def from_cells(self, cells: np.ndarray, words: bytes, order: np.ndarray) -> np.ndarray:
        return as_bytes(cells).take(order, axis=0).view(self.dtype)

    def join(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate(list(map(as_bytes, parts))).view(self.dtype)

    def narrowed(self, values: np.ndarray, asked: int) -> np.ndarray:
        return values[:, :asked]

    def to_json(self, values: np.ndarray) -> object:
        def pairs(rows: slice) -> orjson.Fragment:
            # orjson writes an array of floats without making a Python object for each. Only an id is followed by a
            # comma inside a pair, so removing ".0" before commas turns the ids back into integers.
            part = values[rows]
            floats = np.stack([part["token_id"], part["logprob"]], axis=-1)
            empty = floats[..., 1] == -np.inf
            floats[empty] = np.nan
            text = orjson.dumps(floats, option=orjson.OPT_SERIALIZE_NUMPY).replace(b".0,", b",")
            if empty.any():
                text = text.replace(b",[null,null]", b"").replace(b"[null,null]", b"")
            return orjson.Fragment(text)

        return json_pieces.array(len(values), pairs, 2 * values.shape[1])

    def parse(self, listed: Any, length: int, asked: int, vocab_size: int) -> np.ndarray:
        width = min(asked, vocab_size)
        counts, pairs = self._ragged(listed, length, axes=1)
        if counts.max() > width or (pairs.size and pairs.shape[1] != 2):
            raise InvalidRequest(f"{self.name}: a token has at most {width} pairs of an id and a log-probability")
        values, filled, pairs = self.empty(length, width), np.arange(width) < counts[:, None], pairs.reshape(-1, 2)
        values["token_id"][filled], values["logprob"][filled] = self._ids(pairs[:, 0], vocab_size), pairs[:, 1]
        return values


class _SamplingMasks(Column):
    """The values are `PackedMasks`. Masks differ in size, so a cell holds only a mask's size, and not its words."""

    def to_cells(self, values: PackedMasks) -> np.ndarray:
        cells = np.empty(len(values.counts), self.dtype)
        cells["count"], cells["size"] = values.counts, values.sizes
        return cells

    def from_cells(self, cells: np.ndarray, words: bytes, order: np.ndarray) -> PackedMasks:
        return PackedMasks.of_sizes(cells["count"], cells["size"], np.frombuffer(words, PackedMasks.WORD)).take(order)

    def count(self, cells: np.ndarray) -> int:
        return int(cells["count"].sum())

    def join(self, parts: Sequence[PackedMasks]) -> PackedMasks:
        return PackedMasks.join(parts)

    def spread(self, parts: Sequence[tuple[int, PackedMasks]], length: int) -> PackedMasks:
        cells = super().spread([(start, self.to_cells(masks)) for start, masks in parts], length)
        return PackedMasks.of_sizes(cells["count"], cells["size"], np.concatenate([masks.words for _, masks in parts]))

    def to_json(self, values: PackedMasks) -> object:
        return json_pieces.ragged_array(values.counts, lambda rows: values[rows].unpack())

    def parse(self, listed: Any, length: int, asked: int, vocab_size: int) -> PackedMasks:
        counts, items = self._ragged(listed, length)
        ids, bounds = self._ids(items, vocab_size), np.concatenate([[0], counts.cumsum()])
        if not np.isin(np.flatnonzero(np.diff(ids) <= 0) + 1, bounds).all():
            raise InvalidRequest(f"{self.name}: each must have ascending ids")
        return PackedMasks.pack(ids, bounds)

    def padded(self, placed: Placed, shape: tuple[int, int]) -> dict[str, np.ndarray]:
        counts, ids = np.zeros(shape, np.int32), [np.empty(0, np.int32)]
        for row, positions, masks in placed:
            if isinstance(masks, PackedMasks):
                counts[row, positions] = masks.counts
                ids += masks.take(np.flatnonzero(masks.counts)).unpack()
            else:
                counts[row, positions] = list(map(len, masks)) or 0
                ids.append(np.fromiter(chain.from_iterable(masks), np.int32))
        return {self.name: np.concatenate(ids, dtype=np.int32, casting="unsafe"), f"{self.name}_counts": counts}


class _RoutedExperts(Column):
    """The values are `PackedExperts`. A list has the prompt's rows too, and ends with the token before the last."""

    def to_cells(self, values: PackedExperts) -> np.ndarray:
        return values.cells

    def from_cells(self, cells: np.ndarray, words: bytes, order: np.ndarray) -> PackedExperts:
        return PackedExperts(cells[order])

    def count(self, cells: np.ndarray) -> int:
        return math.prod(cells.shape[:3])

    def join(self, parts: Sequence[PackedExperts]) -> PackedExperts:
        return PackedExperts.join(parts)

    def to_json(self, values: PackedExperts) -> object:
        return json_pieces.array(values.num_rows, lambda rows: values.unpack(rows.start, rows.stop), values.row_size)

    def parse_rows(self, listed: Any, length: int, prompt_rows: int, model: ExpertShape) -> PackedExperts:
        """This takes the place of `parse`, since the list's shape depends on the prompt and the model."""
        layers, top_k, num_experts = model
        shape, experts = (prompt_rows + length - 1, layers, top_k), self._array(listed)
        if experts.shape != shape and not (experts.shape == (0,) == shape[:1]):
            raise InvalidRequest(f"{self.name}: must have the shape {list(shape)}, as it came")
        if experts.size and not NO_EXPERT <= experts.min() <= experts.max() < num_experts:
            raise InvalidRequest(f"{self.name}: an id is not among the model's {num_experts} experts")
        return PackedExperts.of_rows(pack_rows(experts.reshape(shape), num_experts), length)

    def padded(self, placed: Placed, shape: tuple[int, int]) -> dict[str, np.ndarray]:
        array = np.empty((*shape, 0, 0), np.int16)
        for row, positions, listed in placed:
            if not len(experts := self._array(listed)):
                continue
            if not array.size:
                array = np.full((*shape, *experts.shape[1:]), NO_EXPERT, np.int16)
            end = positions.stop - 1
            if experts.ndim != 3 or experts.shape[1:] != array.shape[2:] or len(experts) > end:
                raise InvalidRequest(f"{self.name}: the shape {list(experts.shape)} does not fit row {row}")
            array[row, end - len(experts) : end] = experts
        return {self.name: array}

    def _array(self, listed: Any) -> np.ndarray:
        if isinstance(listed, PackedExperts):
            return listed.unpack()
        with suppress(ValueError):  # The lists differ in length.
            experts = np.asarray(listed)
            if experts.dtype.kind in "iu" or not experts.size:
                return experts
        raise InvalidRequest(f"{self.name}: must be integers, as [tokens, layers, k]")


_PLACE, _MASK_SIZE = np.dtype([("token_id", ID), ("logprob", LOGPROB)]), np.dtype([("count", "<u4"), ("size", "<u4")])
TOP = _TopLogprobs("top_logprobs", _PLACE, axes=1, asked_by="logprobs", in_trajectories=False)
MASKS = _SamplingMasks("sampling_mask", _MASK_SIZE, asked_by="return_sampling_mask", is_always_listed=False)
EXPERTS = _RoutedExperts("routed_experts", np.dtype("u1"), asked_by="return_routed_experts", is_always_listed=False)
COLUMNS: dict[str, Column] = {
    column.name: column
    for column in (
        Column("token_ids", ID),
        Column("logprobs", LOGPROB, pad_as=np.float32),
        TOP,
        MASKS,
        EXPERTS,
    )
}
"""Stored rows have their cells in this order, so a new column goes at the end."""
BASIC = tuple(name for name, column in COLUMNS.items() if not column.asked_by)
"""The columns that every token has."""

Asked = tuple[tuple[str, int], ...]
"""The further columns that a rollout has asked for, each with the value of its sampling field."""


def asked_in(sampling: Sampling) -> Asked:
    values = ((name, getattr(sampling, column.asked_by)) for name, column in COLUMNS.items() if column.asked_by)
    return tuple((name, int(value)) for name, value in values if value)


def as_bytes(cells: np.ndarray) -> np.ndarray:
    """NumPy copies plain bytes ten times as fast as named fields."""
    return cells.view(f"V{cells.itemsize}")


def numbers(name: str, listed: object, length: int, axes: int = 0) -> np.ndarray:
    """NumPy checks a result's list, so that no token needs an object of its own."""
    try:
        array = np.asarray(listed, np.float64)
    except (TypeError, ValueError, OverflowError):
        raise InvalidRequest(f"{name}: must be numbers") from None
    if array.shape[:1] != (length,) or (length and array.ndim != 1 + axes):
        raise InvalidRequest(f"{name}: must have one entry for each token, as weight_versions counts them")
    return array
