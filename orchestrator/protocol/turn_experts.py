"""The routed experts of a turn's whole sequence. A turn stores only the rows that no earlier turn has for it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from orchestrator.protocol.experts import BLANK_BYTE, PackedExperts

_NO_END = 2**62


class ExpertRange(NamedTuple):
    """The rows of the positions from `start` up to `end`, which one turn has stored."""

    start: int
    end: int
    turn_id: str
    version: str | None
    """The label of the weights that computed them, if one version computed all of that turn."""
    stored: PackedExperts | None
    """All that turn's rows, unless the reader does not keep them."""
    offset: int
    """The position of the first row in `stored`."""


Ranges = Sequence[ExpertRange]
"""They are in order, and do not overlap."""


def within(ranges: Ranges, start: int, end: int) -> list[ExpertRange]:
    bounds = ((one, max(one.start, start), min(one.end, end)) for one in ranges)
    return [one._replace(start=first, end=last) for one, first, last in bounds if first < last]


def extended(saved: Ranges, more: Ranges) -> Ranges:
    """Add the rows that lie before or after those that are saved. A saved row is never replaced."""
    if not saved:
        return within(more, 0, _NO_END)
    return [*within(more, 0, saved[0].start), *saved, *within(more, saved[-1].end, _NO_END)]


def first_missing(ranges: Ranges, start: int) -> int:
    """Return the first position from `start` on that has no row."""
    for one in ranges:
        if one.start <= start < one.end:
            start = one.end
    return start


def gather(ranges: Ranges, start: int, end: int) -> np.ndarray:
    """Return the packed rows of these positions. They are blank where no range has one."""
    assert ranges[0].stored
    rows = np.full((end - start, *ranges[0].stored.shape[1:]), BLANK_BYTE, np.uint8)
    for one in within(ranges, start, end):
        assert one.stored
        rows[one.start - start : one.end - start] = one.stored.rows(one.start - one.offset, one.end - one.offset)
    return rows
