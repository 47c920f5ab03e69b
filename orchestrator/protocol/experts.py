"""Routed experts as a packed column. A row has the experts that each layer chose for one token.

Packed rows are bytes, as [tokens, layers, top_k, width]. The width is 1 wherever that can tell the experts apart. A
layer without experts has only bytes of 255. No real choice looks like that, since a token's experts are distinct.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

ExpertShape = tuple[int, int, int]
"""A model's number of layers, the number of experts that each chooses for a token, and the number that each has."""

NO_EXPERT = -1
BLANK_BYTE = 255
_COUNT = struct.Struct("<I")


def pack_rows(experts: np.ndarray, num_experts: int) -> np.ndarray:
    """`experts` is [tokens, layers, top_k], with `NO_EXPERT` for a dense layer."""
    fits_a_byte = num_experts <= (256 if experts.shape[2] > 1 else 255)
    return experts.astype("u1" if fits_a_byte else "<i2", order="C")[..., None].view(np.uint8)


def unpack_rows(packed: np.ndarray) -> np.ndarray:
    """The inverse of `pack_rows`, as int16."""
    if packed.shape[3] == 2:
        return np.ascontiguousarray(packed).view("<i2")[..., 0].copy()
    experts = packed[..., 0].astype(np.int16)
    experts[(packed[..., 0, 0] & packed[..., -1, 0]) == BLANK_BYTE] = NO_EXPERT
    return experts


@dataclass(slots=True)
class PackedExperts:
    """A token is drawn before it is computed, so its cell has the row of the token before it."""

    cells: np.ndarray
    prompt: np.ndarray | None = None
    """If the cells begin a sample, the prompt's rows from `routed_experts_start` on. A group's samples share them.

    They take the place of the first cell, which has the row of the prompt's last token.
    """

    @classmethod
    def join(cls, parts: Sequence["PackedExperts"]) -> "PackedExperts":
        return cls(np.concatenate([part.cells for part in parts]), parts[0].prompt) if len(parts) > 1 else parts[0]

    @classmethod
    def of_rows(cls, rows: np.ndarray, length: int) -> "PackedExperts":
        """The inverse of `rows`, for a sample of `length` tokens."""
        prompt = rows[: len(rows) - length + 1]
        first = prompt[-1:] if len(prompt) else np.full((1, *rows.shape[1:]), BLANK_BYTE, np.uint8)
        return cls(np.concatenate([first, rows[len(prompt) :]]), prompt)

    @classmethod
    def read(cls, cells: np.ndarray, data: memoryview) -> tuple["PackedExperts", memoryview]:
        """Take what `prompt_bytes` gave from the start of `data`, and return the rest of that too."""
        (count,) = _COUNT.unpack_from(data)
        prompt = np.frombuffer(data, np.dtype((np.uint8, cells.shape[1:])), count, _COUNT.size)
        return cls(cells, prompt), data[_COUNT.size + prompt.nbytes :]

    def prompt_bytes(self) -> bytes:
        assert self.prompt is not None
        return _COUNT.pack(len(self.prompt)) + self.prompt.tobytes()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.cells.shape

    @property
    def num_rows(self) -> int:
        return len(self.cells) if self.prompt is None else len(self.prompt) + len(self.cells) - 1

    @property
    def row_size(self) -> int:
        """The number of experts in a row."""
        return int(self.shape[1] * self.shape[2])

    def __getitem__(self, tokens: slice) -> "PackedExperts":
        cells = self.cells[tokens]
        return PackedExperts(cells, self.prompt if len(cells) and not tokens.start else None)

    def rows(self, start: int = 0, end: int | None = None) -> np.ndarray:
        """Return packed rows, counted as a result lists them."""
        if self.prompt is None:
            return self.cells[start:end]
        end, before = self.num_rows if end is None else end, len(self.prompt)
        return np.concatenate([self.prompt[start:end], self.cells[1:][max(start - before, 0) : max(end - before, 0)]])

    def unpack(self, start: int = 0, end: int | None = None) -> np.ndarray:
        return unpack_rows(self.rows(start, end))

    def tolist(self) -> list[list[list[int]]]:
        listed: list[list[list[int]]] = self.unpack().tolist()
        return listed
