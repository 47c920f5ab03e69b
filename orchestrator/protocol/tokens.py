"""Tokens as NumPy columns, which is how they travel until a result or a reply needs JSON."""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from orchestrator.protocol.columns import BASIC, COLUMNS, EXPERTS, ID, MASKS, TOP
from orchestrator.protocol.experts import PackedExperts
from orchestrator.protocol.masks import PackedMasks
from orchestrator.protocol.samples import FinishReason, Span, StopReason

Layout = tuple[tuple[Any, ...], ...]
"""The columns that some tokens have beyond the basic ones. Each is its name, and then the shape of a token's cell."""


@cache
def cell_types(layout: Layout) -> list[tuple[str, np.dtype[Any], tuple[int, ...]]]:
    shapes = dict.fromkeys(BASIC, ()) | {name: tuple(shape) for name, *shape in layout}
    return [(name, COLUMNS[name].dtype, shape) for name, shape in shapes.items()]


@dataclass(slots=True)
class Tokens:
    """Consecutive tokens, as the values of each column that they have."""

    columns: dict[str, Any]

    @classmethod
    def unscored(cls, token_ids: Sequence[int] | np.ndarray) -> "Tokens":
        return cls({"token_ids": np.array(token_ids, ID), "logprobs": np.full(len(token_ids), np.nan)})

    @classmethod
    def of_draws(
        cls, token_ids: np.ndarray, logprobs: np.ndarray, top_ids: np.ndarray, top_logprobs: np.ndarray, **more: Any
    ) -> "Tokens":
        """`more` has further columns by their names, and `None` for those that were not computed."""
        columns = {"token_ids": token_ids, "logprobs": logprobs}
        if top_ids.shape[1]:
            top = columns[TOP.name] = np.empty(top_ids.shape, TOP.dtype)
            top["token_id"], top["logprob"] = top_ids, top_logprobs
        return cls(columns | {name: values for name, values in more.items() if values is not None})

    @classmethod
    def join(cls, parts: Sequence["Tokens"]) -> "Tokens":
        if len(parts) <= 1:
            return parts[0] if parts else NO_TOKENS
        if width := max(part.width for part in parts):
            parts = [part.with_width(width) for part in parts]
        found = {name: [part.columns[name] for part in parts if name in part.columns] for name in COLUMNS}
        return cls({name: COLUMNS[name].join(values) for name, values in found.items() if values})

    @classmethod
    def unpack(cls, packed: memoryview, length: int | None = None, layout: Layout = ()) -> "Tokens":
        """The inverse of `pack`. The columns are views of `packed`."""
        types = {name: np.dtype((dtype, shape)) for name, dtype, shape in cell_types(layout)}
        if length is None:
            length = len(packed) // sum(dtype.itemsize for dtype in types.values())
        columns: dict[str, Any] = {}
        offset = 0
        for name, dtype in types.items():
            columns[name] = np.frombuffer(packed, dtype, length, offset)
            offset += columns[name].nbytes
        rest = packed[offset:]
        if EXPERTS.name in columns:
            columns[EXPERTS.name], rest = PackedExperts.read(columns[EXPERTS.name], rest)
        if MASKS.name in columns:
            cells, words = columns[MASKS.name], np.frombuffer(rest, PackedMasks.WORD)
            columns[MASKS.name] = PackedMasks.of_sizes(cells["count"], cells["size"], words)
        return cls(columns)

    def pack(self) -> bytes:
        """Return each column, the prompt's routed experts and the masks' words, as episodes and the archive do."""
        types = cell_types(self.layout)
        cells = [np.asarray(COLUMNS[name].to_cells(self.columns[name]), dtype) for name, dtype, _ in types]
        prompt = self.experts.prompt_bytes() if self.experts else b""
        words = self.masks.words.tobytes() if self.masks else b""
        return b"".join([*(part.tobytes() for part in cells), prompt, words])

    def __len__(self) -> int:
        return len(self.columns["token_ids"])

    def __getitem__(self, rows: slice) -> "Tokens":
        columns = {}
        for name, values in self.columns.items():  # A stream calls this for each delta, and a loop is the fastest.
            columns[name] = values[rows]
        return Tokens(columns)

    @property
    def layout(self) -> Layout:
        further = (name for name in COLUMNS if name in self.columns and name not in BASIC)
        return tuple((name, *self.columns[name].shape[1:]) for name in further)

    @property
    def token_ids(self) -> np.ndarray:
        return np.asarray(self.columns["token_ids"])

    @property
    def logprobs(self) -> np.ndarray:
        """It is NaN for a token that has none, such as the first of a prompt."""
        return np.asarray(self.columns["logprobs"])

    @property
    def masks(self) -> PackedMasks | None:
        return self.columns.get(MASKS.name)

    @property
    def experts(self) -> PackedExperts | None:
        return self.columns.get(EXPERTS.name)

    @property
    def width(self) -> int:
        """The number of places for each token's top log-probabilities."""
        return self.columns[TOP.name].shape[1] if TOP.name in self.columns else 0

    def with_width(self, width: int) -> "Tokens":
        if width == self.width:
            return self
        columns, top = dict(self.columns), TOP.empty(len(self), width)
        if self.width:
            top[:, : self.width] = columns.pop(TOP.name)[:, :width]
        return Tokens(columns | {TOP.name: top} if width else columns)

    def top_logprobs(self) -> Iterator[tuple[list[int], list[float]]]:
        """Yield each token's top ids and their log-probabilities, without the empty places."""
        top = self.columns[TOP.name]
        for ids, logprobs in zip(top["token_id"].tolist(), top["logprob"].tolist(), strict=True):
            if logprobs[-1] == -math.inf:
                filled = logprobs.index(-math.inf)
                yield ids[:filled], logprobs[:filled]
            else:
                yield ids, logprobs

    def to_json(self, name: str) -> object:
        """Return one column for `json_pieces.encode`. A column that the tokens lack is an empty list."""
        return COLUMNS[name].to_json(self.columns[name]) if name in self.columns else []


NO_TOKENS = Tokens.unscored([])


class Segment(NamedTuple):
    """Consecutive tokens of one sample, and its ending if they are its last. Spans count from its first token."""

    tokens: Tokens = NO_TOKENS
    weight_versions: Sequence[Span] = ()
    finish_reason: FinishReason | None = None
    stop_reason: StopReason = None

    def to_json(self, asked: Container[str] = ()) -> dict[str, object]:
        """Return the sample's part of a result, for `json_pieces.encode`."""
        tokens, spans, finish_reason, stop_reason = self
        sample: dict[str, object] = {}
        for name, column in COLUMNS.items():
            if column.is_always_listed or name in asked:
                sample[name] = tokens.to_json(name)
        sample["weight_versions"], sample["finish_reason"], sample["stop_reason"] = spans, finish_reason, stop_reason
        return sample


class ScoredPrompt(NamedTuple):
    """The model's own log-probabilities of a prompt. There is a row for each token, and the first row is empty."""

    tokens: Tokens
    version: str
    run: int = 0

    def to_json(self) -> dict[str, object]:
        scores = {name: self.tokens.to_json(name) for name in ("logprobs", TOP.name)} | {"version": self.version}
        return scores | {"run": self.run} if self.run else scores
