"""Sequences that repeat parts of earlier ones, as an episode's prompts do, with each part held once."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

_PROBE = 64
"""A shorter match, in bytes, would save little more than it takes to describe."""

Copy = tuple[int, int, int, int]
"""Where it goes in the new sequence, the index of its base, and its start and end there. All count bytes."""


def common_length(one: np.ndarray, other: np.ndarray) -> int:
    """Return the length of the common start, in time that follows that length."""
    most, done = min(len(one), len(other)), 0
    while done < most:
        end = min(most, 4 * done + 1024)
        differs = one[done:end] != other[done:end]
        if differs[first := int(differs.argmax())]:
            return done + first
        done = end
    return most


def find_copies(new: bytes, bases: Sequence[bytes], item_size: int = 1) -> list[Copy]:
    """Find the parts of `new` that a base has too, in order. No copy splits an item."""
    ours, theirs = np.frombuffer(new, np.uint8), [np.frombuffer(base, np.uint8) for base in bases]
    copies: list[Copy] = []
    resume, done, at = [0] * len(bases), 0, 0
    while at + _PROBE <= len(new):
        probe, matches = new[at : at + _PROBE], []
        for index, base in enumerate(bases):
            # Text repeats itself, and the right match most likely follows the last one.
            if (start := base.find(probe, resume[index])) < 0:
                start = base.find(probe, 0, resume[index] + _PROBE)
            if start >= 0 and start % item_size == 0:
                matches.append((common_length(ours[at:], theirs[index][start:]), -index, start))
        if not matches:
            # Long new stretches are probed ever more thinly. A match is then followed back to where it begins.
            at += _PROBE * (1 + (at - done) // (4 * _PROBE))
            continue
        ahead, negated, start = max(matches)
        back = common_length(ours[done:at][::-1], theirs[-negated][:start][::-1])
        ahead, back = ahead - ahead % item_size, back - back % item_size
        copies.append((at - back, -negated, start - back, start + ahead))
        resume[-negated], done = start + ahead, at + ahead
        at = done
    return copies


def without(new: bytes, copies: Sequence[Copy]) -> bytes:
    """Return what the copies leave of a sequence."""
    starts = [0, *(at + end - start for at, _, start, end in copies)]
    ends = [*(copy[0] for copy in copies), len(new)]
    return b"".join(new[start:end] for start, end in zip(starts, ends, strict=True))


class Rope(NamedTuple):
    """A sequence of bytes, as ranges of a pool that only grows."""

    pool: bytearray
    ranges: np.ndarray = np.empty((0, 2), np.int64)
    """Each row is a start and an end."""

    @property
    def size(self) -> int:
        return int((self.ranges[:, 1] - self.ranges[:, 0]).sum())

    def read(self) -> bytes:
        return b"".join([self.pool[start:end] for start, end in self.ranges.tolist()])

    def cut(self, start: int, end: int) -> Self:
        sizes = self.ranges[:, 1] - self.ranges[:, 0]
        before = (sizes.cumsum() - sizes)[:, None]
        ranges = self.ranges[:, :1] + np.clip([start, end] - before, 0, sizes[:, None])
        return self._replace(ranges=ranges[ranges[:, 0] < ranges[:, 1]])

    def extended(self, rest: bytes | memoryview, copies: Sequence[Copy] = (), bases: Sequence[Self] = ()) -> Self:
        """Return a longer rope, from the copies and the `rest` that they left. Only that joins the pool."""
        used, done, parts = len(self.pool), 0, [self.ranges]
        self.pool.extend(rest)
        if not copies and len(self.ranges) == 1 and self.ranges[0, 1] == used:  # Most turns only append.
            return self._replace(ranges=np.array([[self.ranges[0, 0], len(self.pool)]]))
        for at, base, start, end in copies:
            parts += [np.array([[used, used + at - done]]), bases[base].cut(start, end).ranges]
            used, done = used + at - done, at + end - start
        ranges = np.concatenate([*parts, [[used, len(self.pool)]]])
        bounds = ranges[ranges[:, 0] < ranges[:, 1]].ravel()
        keeps = np.ones(len(bounds), np.bool_)
        keeps[1:-1] = (bounds[1:-1:2] != bounds[2::2]).repeat(2)  # Ranges that touch become one.
        return self._replace(ranges=bounds[keeps].reshape(-1, 2))
