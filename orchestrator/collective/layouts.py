"""Which bytes of which tensors each of a trainer's broadcasts carries."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from orchestrator.collective.calls import Layout
from orchestrator.errors import InvalidRequest

ALIGNMENT = 16
_MOST_CHUNKS = 2**16


class Piece(NamedTuple):
    tensor: int
    """The tensor's index in the announcement."""
    first: int
    """The piece's first byte in that tensor."""
    start: int
    """The piece's first byte in the broadcast."""
    size: int


def length(broadcast: Sequence[Piece]) -> int:
    return broadcast[-1].start + broadcast[-1].size


def broadcasts(layout: Layout, sizes: Sequence[int], chunk_bytes: int) -> list[list[Piece]]:
    if layout == "split":
        if sum(sizes) > _MOST_CHUNKS * chunk_bytes:
            raise InvalidRequest(f"packed_buffer_size_bytes: a bucket may take at most {_MOST_CHUNKS} broadcasts")
        return list(_split(sizes, chunk_bytes - chunk_bytes % ALIGNMENT))
    return list(_whole(sizes, {"separate": -1, "flat": sum(sizes), "whole": chunk_bytes}[layout]))


def _whole(sizes: Sequence[int], limit: int) -> Iterator[list[Piece]]:
    """Tensors follow each other without gaps, and a broadcast ends with the one that takes it past the limit."""
    pieces: list[Piece] = []
    for index, size in enumerate(sizes):
        pieces.append(Piece(index, 0, length(pieces) if pieces else 0, size))
        if length(pieces) > limit or index == len(sizes) - 1:
            yield pieces
            pieces = []


def _split(sizes: Sequence[int], limit: int) -> Iterator[list[Piece]]:
    """Tensors are aligned in one stream, which is cut at each multiple of the limit. No broadcast ends in padding."""
    pieces: list[Piece] = []
    position = 0
    for index, size in enumerate(sizes):
        position += -position % ALIGNMENT
        first = 0
        while first < size:
            start = position % limit
            if start == 0 and pieces:
                yield pieces
                pieces = []
            taken = min(size - first, limit - start)
            pieces.append(Piece(index, first, start, taken))
            first, position = first + taken, position + taken
    if pieces:
        yield pieces
