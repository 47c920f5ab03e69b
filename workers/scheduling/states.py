"""The states of the recurrent layers. They are shared and kept by reference, and never copied.

A state cannot be wound back, so a sequence can go on only from a position at which one was saved. A snapshot is a state
that the prefix cache can find. It lies at the end of a full block, and has that block's digest.
"""

import math
from collections import OrderedDict
from collections.abc import Iterable

from workers.scheduling.blocks import BlockPool
from workers.scheduling.sequence import NO_STATE, Sequence

LEAST_STATES = 2
"""A sequence that starts from a snapshot reads one state and writes another."""
_SNAPSHOT_INTERVAL = 256
"""A long prefill leaves a snapshot after every so many blocks."""
_REMEMBERED_PER_STATE = 16
_DRAFTS_SHARE = 1 / 8

_Key = tuple[str, bytes]
"""A lane and a digest."""


class States:
    """It is a `Kind` of `MixedCache`. Snapshots and return points take only the slots that no sequence needs."""

    def __init__(self, num_states: int, block_size: int) -> None:
        if num_states < LEAST_STATES:
            raise ValueError(f"a pool of recurrent states needs at least {LEAST_STATES}")
        self.pool = BlockPool(num_states)
        self._block_size = block_size
        self._output_ends: OrderedDict[_Key, None] = OrderedDict()
        """The latest snapshot of each recent output, whether or not it has been evicted."""
        self._being_written: set[_Key] = set()
        self._sharing: set[Sequence] = set()
        """These share their state and so cannot write in place. A free slot is kept for each."""

    def begin_plan(self, sequences: Iterable[Sequence]) -> None:
        self._being_written.clear()
        self._sharing = {sequence for sequence in sequences if self._sharers(sequence) > 1}

    def has_room_to_overlap(self, running: int) -> bool:
        """A sequence then holds two states. They must not crowd out its snapshot, which saves more time."""
        return 3 * running <= self.pool.total

    def match(self, sequence: Sequence, count: int) -> int:
        while count and self._find(sequence, count * self._block_size) is None:
            count -= 1
        return count

    def is_writing(self, sequence: Sequence, counts: range) -> bool:
        """Whether this plan writes a snapshot that the sequence could start from, after one of these many blocks."""
        keys = (self._key(sequence, count * self._block_size) for count in counts)
        return bool(self._being_written) and not self._being_written.isdisjoint(keys)

    def may_resume(self, sequence: Sequence, count: int) -> bool:
        source = self._find(sequence, count * self._block_size) if count else None
        return self._room > (source is not None and not self.pool.holders(source))

    def resume(self, sequence: Sequence, count: int) -> None:
        position = count * self._block_size
        if count and (source := self._find(sequence, position)) is not None:
            self.pool.share(source)
            sequence.states[position] = source
        # A prompt that goes on from an output is an episode's turn, so the next is likely to go on from this one's
        # output. Even its prompt's snapshot is then superseded, and the episode takes up one slot between turns.
        points = [point for point in sequence.resume_points if 0 < point < sequence.prompt_length]
        if not sequence.latest_snapshot and any(self._key(sequence, point) in self._output_ends for point in points):
            self._supersede(sequence, max(points))

    def may_fork(self, parent: Sequence) -> bool:
        return self._room >= 1 + (parent not in self._sharing)

    def fork(self, parent: Sequence, child: Sequence) -> None:
        self._sharing.update((parent, child))
        for position in (parent.computed - 1, parent.computed):
            if position in parent.states:
                child.states[position] = parent.states[position]
                self.pool.share(parent.states[position])

    def may_advance(self, sequence: Sequence) -> bool:
        return self.pool.free > 0 or self._sharers(sequence) == 1

    def advance(self, sequence: Sequence, end: int, return_points: tuple[int, ...]) -> None:
        """The step may be rolled back to the `return_points`, whose states are kept if there is room."""
        start, states, pool = sequence.computed, sequence.states, self.pool
        source = sequence.state_source = states.get(start, NO_STATE)
        is_worth_keeping = start in return_points or pool.is_published(source)
        # Writing in place spares a CPU much of its memory traffic.
        if pool.holders(source) == 1 and not (is_worth_keeping and self._room):
            pool.withdraw(source)
            states[end] = states.pop(start)
        else:
            states[end] = self.pool.allocate()
            self._sharing.discard(sequence)
        if end - start > 1:
            snapshots = self._snapshots(sequence, start, end)
            for position in (*return_points, *snapshots):
                if start < position and position not in states and self._room:
                    states[position] = self.pool.allocate()
            self._being_written.update(self._key(sequence, position) for position in snapshots if position in states)

    def room_for_drafts(self) -> int:
        """Each draft token takes a slot, which may evict a snapshot that saves far more time than the draft does."""
        return min(self._room, math.ceil(self.pool.total * _DRAFTS_SHARE))

    def add_drafts(self, sequence: Sequence, end: int) -> None:
        """Any draft may be the first that is rejected, so the state before each is saved."""
        states = sequence.states
        states[end] = states[sequence.computed]  # This may be the source, which only the last row may overwrite.
        for position in range(sequence.computed, end):
            states[position] = self.pool.allocate()

    def settle(self, sequence: Sequence) -> None:
        states, size = sequence.states, self._block_size
        for position in sorted(states):
            if position % size == 0 and position <= sequence.published * size and not sequence.stale:
                self._publish(sequence, position)
            if position != sequence.computed:
                self.pool.release((slot := states.pop(position),))
                if position < sequence.latest_snapshot < sequence.prompt_length:
                    self.pool.demote(slot)

    def may_roll_back(self, sequence: Sequence, length: int) -> bool:
        return not length or length in sequence.states

    def roll_back(self, sequence: Sequence, length: int) -> None:
        self.pool.release([sequence.states.pop(position) for position in list(sequence.states) if position > length])

    def free(self, sequence: Sequence) -> None:
        self.roll_back(sequence, 0)

    @property
    def _room(self) -> int:
        return max(self.pool.free - len(self._sharing), 0)

    def _sharers(self, sequence: Sequence) -> int:
        return self.pool.holders(sequence.states.get(sequence.computed, NO_STATE))

    def _snapshots(self, sequence: Sequence, start: int, end: int) -> list[int]:
        """The positions at which a prefill should leave a snapshot, the most useful first."""
        if sequence.stale:
            return []
        length, interval = len(sequence.tokens), _SNAPSHOT_INTERVAL * self._block_size
        periodic = range(end - end % interval, start, -interval)
        wanted = (*sequence.resume_points, length - length % self._block_size, *periodic)
        return [position for position in wanted if start < position <= end and self._find(sequence, position) is None]

    def _publish(self, sequence: Sequence, position: int) -> None:
        slot, is_output = sequence.states[position], position >= sequence.prompt_length
        is_periodic = position % (_SNAPSHOT_INTERVAL * self._block_size) == 0
        is_lasting = position in sequence.resume_points or (is_periodic and not is_output)
        if not (is_lasting or is_output) or self._find(sequence, position) is not None:
            return
        self.pool.publish(slot, *self._key(sequence, position))
        if not is_lasting:
            self._supersede(sequence, position)

    def _supersede(self, sequence: Sequence, position: int) -> None:
        """Make this position the sequence's latest snapshot. A prompt's stays for as long as there is room."""
        if 0 < (before := sequence.latest_snapshot) < position:
            self._output_ends.pop(self._key(sequence, before), None)
            if (slot := self._find(sequence, before)) is not None:
                (self.pool.demote if before < sequence.prompt_length else self.pool.withdraw)(slot)
        sequence.latest_snapshot = position
        self._output_ends[self._key(sequence, position)] = None
        if len(self._output_ends) > _REMEMBERED_PER_STATE * self.pool.total:
            self._output_ends.popitem(last=False)

    def _find(self, sequence: Sequence, position: int) -> int | None:
        return self.pool.find(*self._key(sequence, position))

    def _key(self, sequence: Sequence, position: int) -> _Key:
        return sequence.lane, sequence.digest(position // self._block_size - 1, self._block_size)
