"""The cache of a model that has windows or recurrent layers. It keeps every kind of state at the same position."""

from collections.abc import Container
from typing import Protocol

from workers.scheduling.blocks import BlockPool
from workers.scheduling.cache import KvCache
from workers.scheduling.plan import Copy
from workers.scheduling.pools import Pools
from workers.scheduling.sequence import Sequence
from workers.scheduling.states import States
from workers.scheduling.windows import Windows


class Kind(Protocol):
    """What windows and states have in common. `count` is a number of full blocks from the sequence's start."""

    pool: BlockPool

    def match(self, sequence: Sequence, count: int) -> int:
        """Return the largest count, up to this one, after which the sequence could resume from what is cached."""

    def may_resume(self, sequence: Sequence, count: int) -> bool:
        """Whether there is room to `resume`, and to compute at least one token."""

    def resume(self, sequence: Sequence, count: int) -> None: ...

    def may_fork(self, parent: Sequence) -> bool: ...

    def settle(self, sequence: Sequence) -> None:
        """The sequence's last step will not be rolled back."""

    def may_roll_back(self, sequence: Sequence, length: int) -> bool: ...

    def roll_back(self, sequence: Sequence, length: int) -> None: ...

    def free(self, sequence: Sequence) -> None: ...


class MixedCache(KvCache):
    """Every running sequence has a whole `block_table`, even if no layer keeps anything in those blocks.

    A sequence keeps what a roll-back would need until the next plan begins. It is then settled: each kind lets go of
    what lies behind it, and publishes its snapshots. So no step reads a snapshot that it writes.
    """

    def __init__(self, pool: BlockPool, block_size: int, windows: Windows | None, states: States | None) -> None:
        super().__init__(pool, block_size)
        self.windows, self.states = windows, states
        self._kinds: list[Kind] = [kind for kind in (windows, states) if kind]
        self._unsettled: dict[Sequence, None] = {}
        self._overlaps = False
        self._redrawable: Container[Sequence] = ()

    @property
    def sizes(self) -> Pools:
        return Pools(self.pool.end, *(kind.pool.end if kind else 0 for kind in (self.windows, self.states)))

    def has_room_to_overlap(self, running: int) -> bool:
        return not self.states or self.states.has_room_to_overlap(running)

    def room_for_drafts(self, wanted: int) -> int:
        return min(wanted, self.states.room_for_drafts()) if self.states else wanted

    def begin_plan(self, held: Container[Sequence], overlaps: bool, redrawable: Container[Sequence]) -> None:
        self._overlaps, self._redrawable = overlaps, redrawable
        for sequence in (planned := list(self._unsettled)):
            # The draw that a held sequence is waiting for may yet be void.
            if not (sequence in held and sequence.computed == len(sequence.tokens)):
                self._settle(sequence)
        if self.states:
            self.states.begin_plan(planned)

    def match(self, sequence: Sequence, limit: int) -> list[int] | None:
        """Each kind shortens the match to a number of blocks after which it can resume, until all agree."""
        blocks = self._cached_prefix(sequence, limit)
        count, before = len(blocks), None
        while count != before:
            before = count
            for kind in self._kinds:
                count = kind.match(sequence, count)
        if self.states and self.states.is_writing(sequence, range(count + 1, len(blocks) + 1)):
            return None
        # Where this sequence parts from an earlier one, as after a system prompt, others are likely to part too.
        counts = ((sequence.prompt_length - 1) // self._block_size, len(blocks), count)
        sequence.resume_points = tuple(count * self._block_size for count in counts)
        return blocks[:count]

    def allocate(self, sequence: Sequence, shared: list[int]) -> bool:
        has_room = all(kind.may_resume(sequence, len(shared)) for kind in self._kinds)
        if not (has_room and self._start(sequence, shared)):
            return False
        for kind in self._kinds:
            kind.resume(sequence, len(shared))
        return True

    def fork(self, parent: Sequence, child: Sequence, copies: list[Copy], window_copies: list[Copy]) -> bool:
        has_room = all(kind.may_fork(parent) for kind in self._kinds)
        if not (has_room and super().fork(parent, child, copies, window_copies)):
            return False
        if self.windows:
            window_copies += self.windows.fork(parent, child)
        if self.states:
            self.states.fork(parent, child)
        child.resume_points, self._unsettled[child] = parent.resume_points, None
        return True

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        return max(min(end, self.windows.reach(sequence)), sequence.computed + 1) if self.windows else end

    def advance(self, sequence: Sequence, end: int) -> bool:
        start, windows, states = sequence.computed, self.windows, self.states
        adds_drafts = sequence in self._unsettled
        if windows and end > windows.reach(sequence):
            return False
        if states and not (adds_drafts or states.may_advance(sequence)):
            return False
        if not self._grow(sequence, end):
            return False
        if windows:
            windows.advance(sequence, end)
        if states and adds_drafts:
            states.add_drafts(sequence, end)
        elif states:
            may_redraw = end >= len(sequence.tokens) and sequence in self._redrawable
            states.advance(sequence, end, (start,) * self._overlaps + (end - 1,) * may_redraw)
        self._unsettled[sequence] = None
        return super().advance(sequence, end)

    def roll_back(self, sequence: Sequence, length: int) -> bool:
        if length >= sequence.computed:
            length = sequence.computed
        elif not all(kind.may_roll_back(sequence, length) for kind in self._kinds):
            return False
        for kind in self._kinds:
            kind.roll_back(sequence, length)
        return super().roll_back(sequence, length)

    def free(self, sequence: Sequence) -> None:
        if sequence in self._unsettled:
            self._settle(sequence)
        for kind in self._kinds:
            kind.free(sequence)
        super().free(sequence)

    def unpublish(self, lane: str) -> None:
        super().unpublish(lane)
        for kind in self._kinds:
            kind.pool.unpublish(lane)

    def _settle(self, sequence: Sequence) -> None:
        del self._unsettled[sequence]
        if sequence.computed // self._block_size > sequence.published:
            self._publish(sequence)
        for kind in self._kinds:
            kind.settle(sequence)

    def _publish(self, sequence: Sequence) -> None:
        first = sequence.published
        super()._publish(sequence)
        if self.windows and not sequence.stale:
            self.windows.publish(sequence, range(first, sequence.published))
