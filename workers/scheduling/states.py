"""The states of the recurrent layers. They are shared and kept by reference, and never copied.

A state cannot be wound back, so a sequence can go on only from a position at which one was saved. A snapshot is a state
that the prefix cache can find. It lies at the end of a full block, and has that block's digest.
"""

from workers.scheduling.blocks import BlockPool
from workers.scheduling.sequence import NO_STATE, Sequence

LEAST_STATES = 2
"""A sequence that starts from a snapshot reads one state and writes another."""
_SNAPSHOT_INTERVAL = 256
"""A long prefill leaves a snapshot after every so many blocks."""


class States:
    """`MixedCache` calls these methods, and documents them."""

    def __init__(self, num_states: int, block_size: int) -> None:
        if num_states < LEAST_STATES:
            raise ValueError(f"a pool of recurrent states needs at least {LEAST_STATES}")
        self.pool = BlockPool(num_states)
        self._block_size = block_size
        self._of_outputs: set[int] = set()
        """The slots that were published as the latest snapshot of an output."""
        self._being_written: set[tuple[str, bytes]] = set()
        self._promised = 0
        """How many free slots the forks of this plan will need in the next."""

    def begin_plan(self) -> None:
        self._being_written.clear()
        self._promised = 0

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

    def may_fork(self, parent: Sequence) -> bool:
        return self._room >= self._cost_of_fork(parent)

    def fork(self, parent: Sequence, child: Sequence) -> None:
        self._promised += self._cost_of_fork(parent)
        for position in (parent.computed - 1, parent.computed):
            if position in parent.states:
                child.states[position] = parent.states[position]
                self.pool.share(parent.states[position])

    def may_advance(self, sequence: Sequence) -> bool:
        return self._room > 0 or self.pool.holders(sequence.states.get(sequence.computed, NO_STATE)) == 1

    def advance(self, sequence: Sequence, end: int, return_points: tuple[int, ...]) -> None:
        """The step may be rolled back to the `return_points`, whose states are kept if there is room."""
        start, states, pool = sequence.computed, sequence.states, self.pool
        source = sequence.state_source = states.get(start, NO_STATE)
        # Writing in place spares a CPU much of its memory traffic.
        if pool.holders(source) == 1 and not (self._room and (start in return_points or pool.is_published(source))):
            pool.withdraw(source)
            self._of_outputs.discard(source)
            states[end] = states.pop(start)
        else:
            states[end] = self._allocate()
        if end - start > 1:
            snapshots = self._snapshots(sequence, start, end)
            for position in (*return_points, *snapshots):
                if start < position and position not in states and self._room:
                    states[position] = self._allocate()
            self._being_written.update(self._key(sequence, position) for position in snapshots if position in states)

    def may_add_drafts(self, count: int) -> bool:
        return count <= self._room

    def add_drafts(self, sequence: Sequence, end: int) -> None:
        """Any draft may be the first that is rejected, so the state before each is saved."""
        states = sequence.states
        states[end] = states[sequence.computed]  # This may be the source, which only the last row may overwrite.
        for position in range(sequence.computed, end):
            states[position] = self._allocate()

    def settle(self, sequence: Sequence) -> None:
        states, size = sequence.states, self._block_size
        for position in sorted(states):
            if position % size == 0 and position <= sequence.published * size and not sequence.stale:
                self._publish(sequence, position)
            if position != sequence.computed:
                self.pool.release((slot := states.pop(position),))
                # An episode's turn has no more use for the state in which the turn before ended.
                if position < sequence.prompt_length and slot in self._of_outputs:
                    self.pool.demote(slot)

    def may_roll_back(self, sequence: Sequence, length: int) -> bool:
        return not length or length in sequence.states

    def roll_back(self, sequence: Sequence, length: int) -> None:
        self.pool.release([sequence.states.pop(position) for position in list(sequence.states) if position > length])

    def free(self, sequence: Sequence) -> None:
        self.roll_back(sequence, 0)

    @property
    def _room(self) -> int:
        return self.pool.free - self._promised

    def _cost_of_fork(self, parent: Sequence) -> int:
        """Everyone who shares a state needs another slot for the next one, and that includes the parent."""
        return 1 + (self.pool.holders(parent.states[parent.computed]) == 1)

    def _allocate(self) -> int:
        slot = self.pool.allocate()
        self._of_outputs.discard(slot)
        return slot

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
            superseded = self._find(sequence, sequence.latest_snapshot) if sequence.latest_snapshot else None
            if superseded is not None and superseded in self._of_outputs:
                self.pool.withdraw(superseded)
            sequence.latest_snapshot = position
            self._of_outputs.add(slot)

    def _find(self, sequence: Sequence, position: int) -> int | None:
        return self.pool.find(*self._key(sequence, position))

    def _key(self, sequence: Sequence, position: int) -> tuple[str, bytes]:
        return sequence.lane, sequence.digest(position // self._block_size - 1, self._block_size)
